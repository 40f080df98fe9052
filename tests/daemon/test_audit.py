"""Audit, replay, backup and retention, on one state folder with a history."""

import contextlib
import json
import shutil
import sqlite3
import subprocess
import time

import pytest
import urllib3
from sites import COMMAND, SLOT, Site, model, until

from interlock.artifacts.errors import BadEnvironment
from interlock.controller.config import Config
from interlock.controller.puller import Puller
from interlock.controller.release import Refused
from interlock.daemon import projection, retention
from interlock.daemon.audit import audit
from interlock.daemon.ledger import Ledger
from interlock.daemon.reader import Reader
from interlock.daemon.records import GENESIS
from interlock.daemon.registry import Registry
from interlock.daemon.state import StateFolder


@pytest.fixture(scope="module")
def past(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("past")) as site:
        site.start().drop("loose.onnx", model(top=45))
        site.reaches("loose.onnx", "QUARANTINE")
        site.promote("good.onnx", model())
    return site


@pytest.fixture
def state(past, tmp_path):
    return StateFolder(shutil.copytree(past.state.root, tmp_path / "state", symlinks=True))


def tamper(state, script):
    with contextlib.closing(sqlite3.connect(state.ledger)) as db:
        db.executescript(script)


def cover_tracks(state):
    """Rebuilds the hashes and the tables around whatever the records now say."""
    with contextlib.closing(Reader(sqlite3.connect(state.ledger))) as ledger, ledger.db:
        for table in projection.TABLES:
            ledger.db.execute(f"DELETE FROM {table}")
        previous = GENESIS
        for record in list(ledger.records()):
            previous = record.link(previous)
            ledger.db.execute("UPDATE records SET hash = ? WHERE seq = ?", [previous, record.seq])
            projection.apply(ledger.db, record)


def problems(state):
    return " ".join(audit(state, state.keys).problems)


def test_an_untouched_state_passes(past):
    result = past.json("audit")
    assert (result["problems"], result["unchecked"]) == ([], [])
    assert result["files"] > 5
    assert result["signed_through"] > 5


@pytest.mark.parametrize(
    ("script", "covered", "finding"),
    [
        ("UPDATE records SET actor = 'someone else' WHERE seq = 4", False, "record 4 was edited"),
        ("DELETE FROM records WHERE seq = 4", False, "records 4 to 4 were removed"),
        ("UPDATE candidates SET state = 'STAGING' WHERE name = 'loose.onnx'", False, "does not follow"),
        ("UPDATE records SET actor = 'someone else' WHERE seq = 4", True, "rewritten"),
        ("DELETE FROM records WHERE seq > 7", True, "cut short"),
        ("DELETE FROM records WHERE seq >= (SELECT max(seq) FROM records WHERE kind = 'release')", True, "cut short"),
    ],
)
def test_a_changed_ledger_is_caught(state, script, covered, finding):
    tamper(state, script)
    if covered:
        cover_tracks(state)
    assert finding in problems(state)


def test_every_stored_file_is_checked(state):
    paths = [store.path(digest) for store in (state.store, state.sealed) for digest in store.digests()]
    for path in paths:
        content = path.read_bytes()
        path.unlink()
        assert f"{path.name[:12]}, is missing" in problems(state)
        path.write_bytes(content + b" ")
        assert f"{path.name[:12]}, is damaged" in problems(state)
        path.write_bytes(content)


def test_newer_formats_are_refused(state):
    (state.store.folder / "format").write_text("2\n")
    for opener in (StateFolder.create, problems):
        with pytest.raises(BadEnvironment, match="format 2"):
            opener(state)
    tamper(state, "PRAGMA user_version = 2")
    for opener in (Reader.open, lambda path: Ledger(path, time.time)):
        with pytest.raises(BadEnvironment, match="format 2"):
            opener(state.ledger)


def test_replay_repeats_a_verdict_and_finds_one_that_was_altered(past, state):
    assert past.json("replay", "good.onnx")["differences"] == []
    evidence = past.show("loose.onnx")["digests"]["evidence"]
    gates = state.store.get_json(evidence)
    gates[3]["status"] = "pass"
    tamper(state, f"UPDATE candidates SET verdict = replace(verdict, '{evidence}', '{state.store.put_json(gates)}')")
    with Site(state.root.parent) as site:
        done = site.run("replay", "loose.onnx", "--json")
    assert done.returncode == 1
    assert json.loads(done.stdout)["differences"] == ["envelope.status was pass, and is now fail"]


def test_retention_frees_an_old_quarantined_model_and_nothing_else(past, state):
    before, later = set(state.store.digests()), time.time() + 100 * 86400
    orphan = state.store.put(b"half of an upload")
    registry = Registry(state, lambda: later)
    retention.mark(registry, 200 * 86400)
    assert retention.sweep(state, time.time()) == 0
    retention.mark(registry, 90 * 86400)
    registry.ledger.close()
    retention.sweep(state, later)
    loose = past.show("loose.onnx")["digests"]
    assert before | {orphan} == {*state.store.digests(), orphan, loose["model"], loose["candidate"]}
    assert not any(state.store.path(digest).exists() for digest in (orphan, loose["model"]))
    assert problems(state) == ""


def test_after_a_restore_nothing_is_published_until_the_operator_resumes(site):
    site.start()
    first, second = site.promote("a.onnx", model(0.05)), site.promote("b.onnx", model())
    site.run("enroll", SLOT, "plant-1", "--out", site.folder / "plant")

    def pulled():
        subprocess.run([COMMAND, "pull", "--once", "--config", site.folder / "plant/controller.yaml"], timeout=60)
        return (site.folder / "plant/current/model.onnx").read_bytes()

    assert site.run("backup", site.folder / "backup").returncode == 0
    site.call("/rollback", slot=SLOT, to=None, reason="bad")
    assert pulled() == model(0.05)
    site.stop()
    assert "not empty" in site.run("restore", site.folder / "backup").stderr
    shutil.rmtree(site.state.root)
    site.state.releases.mkdir(parents=True)  # as an installation leaves it
    assert site.run("restore", site.folder / "backup").returncode == 0
    site.start()
    assert "interlock resume" in until(lambda: site.alerts().get("publish"))
    assert (site.show(second)["state"], pulled()) == ("PROMOTED", model(0.05))
    assert site.call("/rollback", slot=SLOT, to=None, reason="bad, as before")["to"] == first
    with site.read() as reader:
        serial = reader.slot(SLOT).release["serial"]
    token = (site.folder / "plant" / "token").read_text().strip()
    report = {"json": {"serial": serial, "in_step": True}, "headers": {"Authorization": f"Bearer {token}"}}
    assert urllib3.request("POST", f"{site.url}/api/v1/slots/{SLOT}/report", **report).status == 204
    assert site.call("/behind", slot=SLOT) == ["plant-1"]  # it has the last release, but not the rollback
    site.call("/resume", slot=SLOT, reason="checked")
    site.promote("c.onnx", model(0.001))
    assert pulled() == model(0.001)
    assert site.run("audit").returncode == 0


def test_a_ledger_older_than_the_release_does_not_overwrite_it(state):
    tamper(state, "DELETE FROM records WHERE seq > 7")
    cover_tracks(state)
    timestamp = state.releases / SLOT / "metadata" / "timestamp.json"
    signed = timestamp.read_bytes()
    with Site(state.root.parent) as site:
        site.start()
        assert "the ledger does not have it" in until(lambda: site.alerts().get("publish"))
    assert timestamp.read_bytes() == signed


@pytest.mark.parametrize("running", [False, True])
@pytest.mark.parametrize(
    "script",
    [
        "UPDATE candidates SET state = 'STAGING' WHERE name = 'loose.onnx'",
        "UPDATE candidates SET verdict = replace(verdict, 'onnx', 'other') WHERE name = 'good.onnx'",
        "UPDATE slots SET live = (SELECT id FROM candidates WHERE name = 'loose.onnx')",
        "DELETE FROM candidates WHERE name = 'good.onnx'",
        "INSERT INTO tokens VALUES ('heater', 'stranger', 'abc')",
        "DELETE FROM looks",
    ],
)
def test_an_edit_of_the_tables_is_undone_before_anything_is_recorded(state, script, running, caplog):
    if not running:
        tamper(state, script)
    with contextlib.closing(Ledger(state.ledger, time.time)) as ledger:
        if running:
            tamper(state, script)
        ledger.append("frozen", SLOT, {"reason": "a test"})
    assert "the edit is undone" in caplog.text
    assert problems(state) == ""


@pytest.mark.parametrize(
    "harm",
    [
        lambda state: tamper(state, "UPDATE records SET actor = 'someone else' WHERE kind = 'trial'"),
        lambda state: tamper(state, "DELETE FROM records WHERE kind = 'verdict'"),
        lambda state: state.ledger.write_bytes(state.ledger.read_bytes()[:30_000]),
    ],
)
def test_the_daemon_does_not_start_on_broken_records(state, harm):
    harm(state)
    with pytest.raises(BadEnvironment, match="interlock restore"):
        Ledger(state.ledger, time.time)


def test_a_backup_is_held_even_if_moved_into_place_and_stays_out_of_the_inbox(past, tmp_path):
    assert "in the inbox" in past.run("backup", past.inbox / "copy").stderr
    assert past.run("backup", tmp_path / "copy").returncode == 0
    with contextlib.closing(Reader.open(StateFolder(tmp_path / "copy").ledger)) as reader:
        assert reader.slot(SLOT).held


def test_a_controller_refuses_a_rolled_back_model_from_a_snapshot_until_it_is_promoted_anew(site):
    identity = site.start().promote("a.onnx", model())
    site.run("enroll", SLOT, "plant-1", "--out", site.folder / "plant")
    puller = Puller(Config.read(site.folder / "plant/controller.yaml"))
    inputs = site.fields["inputs"]
    site.edit(inputs=inputs[::-1])  # a slip that is undone withdraws nothing
    site.call("/slot", slot=SLOT)
    assert puller.pull().model is None
    site.edit(inputs=inputs)
    site.call("/slot", slot=SLOT)
    assert puller.pull().model.id == identity
    site.stop()
    shutil.copytree(site.state.root, site.folder / "snapshot", symlinks=True)
    site.start().call("/rollback", slot=SLOT, to=None, reason="bad")
    assert puller.pull().model is None
    site.stop()
    shutil.rmtree(site.state.root)
    (site.folder / "snapshot").rename(site.state.root)
    site.edit(shadow={"min_samples": 501})  # so that it signs a newer release
    site.start()
    with pytest.raises(Refused, match="withdrew"):
        puller.pull()
    site.call("/rollback", slot=SLOT, to=None, reason="bad, as before")
    assert puller.pull().model is None
    site.call("/resume", slot=SLOT, reason="it was the sensor")
    site.call("/regate", candidate=identity, reason="it was the sensor")
    site.call("/approve", candidate=site.clear_shadow("a.onnx"), reason="a test")
    assert puller.pull().model.id == identity

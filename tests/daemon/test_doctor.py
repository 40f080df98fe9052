import contextlib
import json
import os
import socket
import sqlite3
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from sites import Site

from interlock.daemon.doctor import examine
from interlock.daemon.permissions import Account

YEAR = 365 * 86400


@pytest.fixture
def open_folder():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


def trouble(site, level="fail", now=None):
    found = [each for each in examine(site.config, now or time.time()) if each.level == level]
    assert all(each.mend for each in found)
    return [(each.topic, each.message) for each in found]


def test_a_sound_site_passes_every_topic_and_is_left_as_it_was(site):
    before = sorted(site.folder.rglob("*"))
    done = site.run("doctor", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    topics = {each["topic"] for each in json.loads(done.stdout)["findings"]}
    assert topics == {"config", "data", "permissions", "confinement", "keys", "ledger", "clock", "disk", "daemon"}
    assert sorted(site.folder.rglob("*")) == before


def test_a_misspelt_key_exits_2_and_the_other_topics_still_run(site):
    site.edit(promotoin="auto")
    done = site.run("doctor")
    assert done.returncode == 2 and "promotoin" in done.stdout and "confinement" in done.stdout


@pytest.mark.parametrize(
    ("fault", "topic", "words"),
    [
        (lambda site: (site.folder / "holdout.csv").unlink(), "data", "holdout"),
        (lambda site: site.edit(data={"holdout": "../train.csv"}), "data", "train"),
        (lambda site: (site.folder / "holdout.csv").write_text("density,flow,power\n3,4,10\n"), "data", "rows"),
        (lambda site: site.config.write_text("inbox: ["), "config", "interlock.yaml"),
    ],
)
def test_a_fault_in_the_files_is_named(site, fault, topic, words):
    fault(site)
    assert any(found == topic and words in message for found, message in trouble(site))


def test_the_keys_the_clock_and_the_port_are_checked(site):
    site.start().stop()
    assert trouble(site) == []
    assert [topic for topic, _ in trouble(site, now=time.time() - YEAR)] == ["clock"]
    assert "release expired" in dict(trouble(site, now=time.time() + YEAR))["keys"]
    assert "root version 1" in dict(trouble(site, "warn", time.time() + 9.9 * YEAR))["keys"]
    with socket.create_server(("127.0.0.1", site.port)):
        assert "could not listen" in dict(trouble(site))["daemon"]
    (site.state.keys / "signing.json").write_text("{}")
    assert "damaged" in dict(trouble(site))["keys"]
    (site.state.keys / "signing.json").unlink()
    assert "missing" in dict(trouble(site))["keys"]


def test_what_every_user_can_read_or_change_is_reported(open_folder):
    with Site(open_folder) as site:
        site.start().stop()
        (site.folder / "holdout.csv").chmod(0o644)
        assert "every user can read the holdout" in dict(trouble(site, "warn"))["permissions"]
        site.slot_file.chmod(0o666)
        for path, mode in ((site.state.root, 0o755), (site.state.keys, 0o755), (site.state.keys / "root.pem", 0o644)):
            path.chmod(mode)
        messages = " ".join(message for _, message in trouble(site))
        assert "can change" in messages and "root.pem" in messages and "signing.json" not in messages


@pytest.mark.skipif(os.geteuid() != 0, reason="changing accounts needs root")
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o604, 0o060, 0o644])
@pytest.mark.parametrize(("uid", "gid"), [(60001, 60001), (60002, 60001), (60002, 60002)])
def test_who_may_read_agrees_with_the_kernel(open_folder, mode, uid, gid):
    (path := open_folder / "file").touch()
    os.chown(path, 60001, 60001)
    path.chmod(mode)
    kernel = subprocess.run(["test", "-r", path], user=uid, group=gid, extra_groups=[]).returncode == 0
    assert Account("", "", uid, (gid,)).may(path, os.R_OK) == kernel


def test_an_edited_or_damaged_ledger_is_found_under_its_own_topic(site):
    site.start().stop()
    with contextlib.closing(sqlite3.connect(site.state.ledger)) as db:
        db.executescript("UPDATE slots SET live = 'abc'")
    assert "does not follow" in dict(trouble(site))["ledger"]
    site.state.ledger.write_bytes(site.state.ledger.read_bytes()[:30_000])
    assert [topic for topic, _ in trouble(site)] == ["ledger"]


def test_a_mend_can_be_pasted_whatever_the_path_holds(open_folder):
    with Site(open_folder / "plant 2's $HOME") as site:
        (site.folder / "holdout.csv").chmod(0o644)
        (mend,) = [each.mend for each in examine(site.config, time.time()) if "read the holdout" in each.message]
        subprocess.run(mend, shell=True, check=True)
        assert "permissions" not in dict(trouble(site, "warn"))

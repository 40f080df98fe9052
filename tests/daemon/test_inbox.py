"""Candidates as they really arrive, at a running daemon."""

import os
import shutil
import subprocess
import time
import urllib.request

import pytest
from sites import SLOT, Site, model, until

PASSED = ("STAGING", "SHADOW")
MANIFEST = "model: model.onnx\noutputs: [value, sigma, abstain]\n"


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("inbox"), patience=4) as site:
        yield site.start()


def rows(site, name):
    return [row for row in site.status()["candidates"] if row["name"] == name]


def judged_once(site, name):
    row = site.reaches(name, *PASSED)
    until(lambda: len(rows(site, name)) == 1)
    mine = {record.candidate for record in site.records("received") if record.body["name"] == name}
    assert [record.candidate for record in site.records("verdict") if record.candidate in mine] == [row["id"]]
    assert [record.candidate for record in site.records("look") if record.candidate in mine] == [row["id"]]


def waits_for_the_rest(site, name):
    until(lambda: any("rest of the copy" in row["reason"] for row in rows(site, name)), what=site.status)


def test_a_good_model_passes_and_a_bad_one_is_quarantined_with_its_evidence(live):
    live.drop("good.onnx", model())
    live.drop("loose.onnx", model(top=45))
    live.reaches("good.onnx", *PASSED)
    shown = live.json("show", live.reaches("loose.onnx", "QUARANTINE")["id"])
    assert [gate["name"] for gate in shown["gates"]] == [
        *("export", "accuracy", "calibration", "envelope", "parity", "abstention", "reproducibility")
    ]
    assert [gate["name"] for gate in shown["gates"] if gate["status"] == "fail"] == ["envelope"]
    breach = next(check for check in shown["gates"][3]["checks"] if check["code"] == "envelope.breach")
    assert (breach["observed"], breach["limit"]) == (45, 40)
    assert "envelope" in live.run("show", "loose.onnx").stdout
    assert "RECEIVED -> QUARANTINE" in live.run("history", SLOT).stdout
    with urllib.request.urlopen(f"{live.url}/metrics") as page:
        assert f'interlock_candidates{{slot="{SLOT}",state="SHADOW"}} 1' in page.read().decode()
    with urllib.request.urlopen(f"{live.url}/healthz") as page:
        assert page.status == 200


def test_a_copy_that_stalls_halfway_is_judged_once_on_the_whole(live):
    content = model(bias=0.001)
    live.drop("stalled.onnx", content[: len(content) // 2])
    waits_for_the_rest(live, "stalled.onnx")
    live.drop("stalled.onnx", content)
    judged_once(live, "stalled.onnx")


def test_a_file_that_its_writer_still_holds_is_not_taken(live):
    with (live.inbox / "held.onnx").open("wb") as file:
        file.write(model(bias=9.002))
        file.flush()
        time.sleep(1)
        assert not rows(live, "held.onnx")
        file.seek(0)
        file.write(model(bias=0.002))
    judged_once(live, "held.onnx")


@pytest.mark.parametrize("first", ["candidate.yaml", "model.onnx"])
def test_manifest_and_model_may_come_in_either_order(live, first):
    files = {"candidate.yaml": MANIFEST.encode(), "model.onnx": model(bias=len(first) / 1e5)}
    (folder := live.inbox / f"first-{first}").mkdir()
    (folder / first).write_bytes(files.pop(first))
    waits_for_the_rest(live, folder.name)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    judged_once(live, folder.name)


def test_a_file_that_stays_cut_short_is_refused_in_the_end(live):
    live.drop("cut.onnx", model(bias=0.004)[:100])
    assert "export" in live.reaches("cut.onnx", "QUARANTINE")["reason"]


def test_a_hidden_copy_that_is_renamed_with_an_old_time_is_taken_once(live):
    live.drop(".synced.onnx.Xa81Qz", model(bias=0.005))
    os.utime(live.inbox / ".synced.onnx.Xa81Qz", (0, 0))
    time.sleep(0.5)
    (live.inbox / ".synced.onnx.Xa81Qz").rename(live.inbox / "synced.onnx")
    judged_once(live, "synced.onnx")
    assert not rows(live, ".synced.onnx.Xa81Qz")


def test_a_change_that_gives_no_event_is_found_by_the_rescan(live):
    live.drop("quiet.onnx", model(bias=0.006, top=50))
    os.link(live.inbox / "quiet.onnx", elsewhere := live.folder / "elsewhere")
    live.reaches("quiet.onnx", "QUARANTINE")
    elsewhere.write_bytes(model(bias=0.006))
    live.reaches("quiet.onnx", *PASSED)
    assert [row["state"] in PASSED for row in rows(live, "quiet.onnx")] == [False, True]


def test_the_same_bytes_under_a_new_name_get_the_earlier_verdict(live):
    live.drop("first.onnx", model(bias=3))
    first = live.reaches("first.onnx", "QUARANTINE")
    live.drop("second.onnx", model(bias=3))
    assert live.reaches("second.onnx", "QUARANTINE")["id"] == first["id"]
    assert sum(record.candidate == first["id"] for record in live.records("verdict")) == 1


def test_links_pipes_and_unknown_slots_are_refused_where_status_shows_them(live):
    (live.inbox / "link.onnx").symlink_to(live.folder / "holdout.csv")
    (live.inbox / "piped").mkdir()
    os.mkfifo(live.inbox / "piped" / "model.onnx")
    (live.inbox.parent / "heatr").mkdir()
    (live.inbox.parent / "heatr" / "lost.onnx").write_bytes(model())
    (live.inbox.parent / "stray.onnx").write_bytes(model())
    (live.inbox / os.fsdecode(b"caf\xe9\x1b[2J")).symlink_to("nowhere")
    assert "symbolic link" in live.reaches("link.onnx", "QUARANTINE")["reason"]
    assert "pipe" in live.reaches("piped", "QUARANTINE")["reason"]
    assert "no slot 'heatr'" in live.reaches("lost.onnx", "QUARANTINE")["reason"]
    assert SLOT in live.reaches("stray.onnx", "QUARANTINE")["reason"]
    live.reaches("caf\\xe9\x1b[2J", "QUARANTINE")
    assert "\x1b" not in live.run("status").stdout + live.log.read_text()
    assert (live.folder / "holdout.csv").read_bytes() not in map(live.state.store.get, live.state.store.digests())


def test_folders_nested_past_pythons_stack_are_refused_without_a_traceback(live):
    subprocess.run(["mkdir", "-p", live.inbox / ".deep" / ("d/" * 1200)], check=True)
    try:
        (live.inbox / ".deep").rename(live.inbox / "deep")
        assert "nested" in live.reaches("deep", "QUARANTINE")["reason"]
        live.drop("after.onnx", model(bias=3))
        live.reaches("after.onnx", "QUARANTINE")
        assert "Traceback" not in live.log.read_text()
    finally:
        subprocess.run(["rm", "-rf", live.inbox / "deep"], check=True)


def test_submit_waits_and_its_exit_code_is_the_verdict(live):
    for name, content, code in [("fine", model(bias=0.007), 0), ("biased", model(bias=2), 1), ("empty", b"", 1)]:
        (path := live.folder / f"{name}.onnx").write_bytes(content)
        done = live.run("submit", SLOT, path, "--wait")
        assert (done.returncode, done.stderr) == (code, "")
    unknown = live.run("submit", "heatr", path)
    assert (unknown.returncode, SLOT in unknown.stderr) == (2, True)


def test_an_inbox_that_vanishes_alerts_and_brings_back_no_duplicates(site):
    site.drop("early.onnx", model())
    site.start().reaches("early.onnx", "SHADOW")
    away = site.inbox.parent.rename(site.folder / "away")
    until(lambda: "inbox" in site.alerts())
    shutil.copytree(away, site.inbox.parent)
    until(lambda: "inbox" not in site.alerts())
    site.stop()
    site.drop("while-down.onnx", model(bias=0.001))
    site.start().reaches("while-down.onnx", "STAGING")
    assert [row["name"] for row in site.status()["candidates"]] == ["early.onnx", "while-down.onnx"]
    assert len(site.records("verdict")) == 2

import json
import os
import re
import signal
import subprocess
import urllib.request
from pathlib import Path

import pytest
from sites import COMMAND, free_port, until

from interlock.artifacts.errors import Refused
from interlock.examples.fusion.candidates import BURNERS
from interlock.examples.fusion.story import report


def processes_in(folder):
    """The daemon and its workers run in the site's folder."""
    return [path for path in Path("/proc").glob("[0-9]*/cwd") if os.path.realpath(path).startswith(str(folder))]


def states(folder):
    done = subprocess.run([COMMAND, "status", "--json"], cwd=folder, capture_output=True, check=True)
    return {row["name"]: row["state"] for row in json.loads(done.stdout)["candidates"]}


def test_each_gate_stops_one_burner_and_no_process_is_left(tmp_path):
    done = subprocess.run([COMMAND, "demo", "burner", "--keep", tmp_path], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    gates = {"export", "accuracy", "calibration", "envelope", "parity", "abstention", "reproducibility", "claims"}
    assert sorted(re.findall(r"^ {14}(\w+): ", done.stdout, re.MULTILINE)) == sorted(gates)
    assert sorted(states(tmp_path).values()) == ["QUARANTINE"] * 8 + ["SHADOW"]
    until(lambda: not processes_in(tmp_path), 10)


@pytest.mark.parametrize(
    ("name", "state", "failed"),
    [
        ("overconfident", "STAGING", []),
        ("overconfident", "QUARANTINE", ["parity"]),
        ("overconfident", "QUARANTINE", ["calibration", "parity"]),
        ("fuelling-v1", "QUARANTINE", ["parity"]),
    ],
)
def test_a_wrong_outcome_ends_the_demo(name, state, failed):
    gates = [{"name": gate, "status": "fail", "checks": [{"passed": False, "message": "no"}]} for gate in failed]
    with pytest.raises(Refused, match=f"expected {name}"):
        report(next(entry for entry in BURNERS if entry.name == name), {"state": state, "gates": gates})


def test_a_folder_with_files_in_it_is_left_alone(tmp_path):
    (tmp_path / "mine").touch()
    done = subprocess.run([COMMAND, "demo", "--keep", tmp_path], capture_output=True, text=True)
    assert done.returncode == 2 and [path.name for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.slow
def test_the_breeder_goes_through_the_whole_lifecycle_and_can_be_left_running(tmp_path):
    port, site, log = free_port(), tmp_path / "site", tmp_path / "log"
    with log.open("w") as output:
        arguments = ["demo", "breeder", "--keep", site, "--serve", "--port", str(port)]
        demo = subprocess.Popen([COMMAND, *arguments], stdout=output, stderr=output)
    try:
        until(lambda: "The daemon stays up" in log.read_text() or demo.poll() is not None, 600, log.read_text)
        assert states(site) == {"heating-v1": "PROMOTED", "heating-v2": "QUARANTINE"}, log.read_text()
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
            assert b"interlock_candidates{" in reply.read()
        demo.send_signal(signal.SIGTERM)
        assert demo.wait(60) == 0, log.read_text()
    finally:
        demo.kill()
    until(lambda: not processes_in(site), 10)

import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from interlock.controller.signature import Input, Output, Signature
from interlock.controller.traffic import BINARY, JSON, BadTraffic, Batch, decode
from interlock.daemon.traffic import TrafficLog

SIGNATURE = Signature("regression", (Input("x", (0, 1)),), (Output("y", (0, 1)),))


def post(log, step):
    body = Batch("s", np.array([step]), np.zeros((1, 1)), np.zeros((1, 1))).encode()
    return log.append("slot", "arm", body, BINARY, SIGNATURE, 5.0)


def steps(log, position=0):
    return [int(decode(entry.body, entry.content_type, SIGNATURE).step[0]) for entry in log.read("slot", position)]


def test_batches_come_back_in_order_from_any_position(tmp_path):
    log, positions = TrafficLog(tmp_path, segment_bytes=300), []
    for step in range(9):
        positions.append(log.position("slot"))
        assert post(log, step) == 1
    log.append("slot", "arm", b'{"stream": "s", "step": [9], "hazard": [true]}', JSON, SIGNATURE, 6.0)
    for step, position in enumerate(positions):
        assert steps(TrafficLog(tmp_path), position) == list(range(step, 10))
    *_, last = log.read("slot", 0)
    assert (last.controller, last.received, last.end) == ("arm", 6.0, log.position("slot"))


def test_a_bad_body_is_not_stored(tmp_path):
    with pytest.raises(BadTraffic):
        TrafficLog(tmp_path).append("slot", "arm", b"{}", JSON, SIGNATURE, 0.0)
    assert TrafficLog(tmp_path).position("slot") == 0


@pytest.mark.parametrize("zeros", [False, True])
def test_a_tail_torn_at_any_byte_loses_nothing_that_was_acknowledged(tmp_path, zeros):
    whole = TrafficLog(tmp_path / "whole")
    post(whole, 0)
    acknowledged = whole.position("slot")
    post(whole, 1)
    (segment,) = (tmp_path / "whole" / "slot").iterdir()
    content = segment.read_bytes()
    for end in range(acknowledged, len(content.rstrip(b"\0")), 3):
        (tmp_path / str(end) / "slot").mkdir(parents=True)
        (tmp_path / str(end) / "slot" / segment.name).write_bytes(content[:end].ljust(len(content) * zeros, b"\0"))
        log = TrafficLog(tmp_path / str(end))
        seat = log.position("slot")
        post(log, 2)
        assert seat >= acknowledged
        assert (steps(log), steps(log, acknowledged), steps(log, seat)) == ([0, 2], [2], [2])


def test_pruning_keeps_what_is_needed_and_the_position(tmp_path):
    log = TrafficLog(tmp_path, segment_bytes=1)
    positions = [post(log, step) and log.position("slot") for step in range(5)]
    log.prune("slot", positions[1] + 1)
    assert steps(log) == [2, 3, 4]
    log.prune("slot", positions[-1])
    assert TrafficLog(tmp_path).position("slot") == positions[-1]


def test_threads_lose_nothing(tmp_path):
    log = TrafficLog(tmp_path, segment_bytes=2000)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda step: post(log, step), range(300)))
    assert sorted(steps(log)) == list(range(300))
    assert log.position("slot") == TrafficLog(tmp_path).position("slot")


def fill_the_disk(folder):
    log = TrafficLog(Path(folder))
    post(log, 0)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    _, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (log.position("slot") + 20, 0, 0, 20):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, hard))
        with pytest.raises(OSError, match=r"too large|disk full"):
            post(log, 1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
    post(log, 2)


def test_the_log_goes_on_after_a_full_disk(tmp_path):
    script = f"import runpy; runpy.run_path({__file__!r})['fill_the_disk']({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-B", "-c", script], check=True, capture_output=True)
    assert steps(TrafficLog(tmp_path)) == [0, 2]

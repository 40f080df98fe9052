import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
from closed_loop import LINE, case_for, pusher, roll, write_slot

from interlock.gates import envelope, executor
from interlock.gates.actors import Shipped
from interlock.gates.episodes import Cohort, play
from interlock.gates.executor import Workers
from interlock.gates.rollout_trials import Trials
from interlock.gates.sequence import run_gate

SETTINGS = "env: 'plant:Line', options: {wind: 0.4}, horizon: 60, repeats: 2, sensor_noise: 0.1"


def verdict(slot, workers):
    return roll(slot, pusher(gain=-0.05), pusher(), executor=workers).to_json() | {"seconds": 0}


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_verdicts_and_digests_do_not_depend_on_the_number_of_workers(tmp_path):
    slot = write_slot(tmp_path, LINE, "rollout", SETTINGS)
    expected = verdict(slot, None)
    assert "trace_digest" in expected["evidence"]
    for processes in (1, 3):
        with Workers(processes=processes) as workers:
            assert verdict(slot, workers) == expected


@pytest.mark.parametrize(
    ("fault", "cause"), [("os._exit(1)", "a worker was lost"), ("re.match('(a*)*b', 'a' * 99)", "hangs")]
)
def test_a_simulator_that_dies_or_hangs_blocks_and_the_workers_recover(tmp_path, fault, cause):
    plant = f"import os, re\nclass Bad(Line):\n    def gust(self, push): {fault}\n"
    timeout = 2 if cause == "hangs" else 100
    with Workers(processes=1) as workers:
        pid = workers.submit(os.getpid).result()
        slot = write_slot(tmp_path, LINE, "rollout", f"env: 'plant:Bad', timeout: {timeout}", plant)
        result = roll(slot, pusher(), executor=workers)
        assert result.status == "blocked"
        assert cause in result.checks[0].message
        assert not alive(pid)
        assert workers.submit(abs, -1).result() == 1


def test_what_a_simulator_prints_stays_off_standard_output(capfd):
    with Workers(processes=1) as workers:
        workers.submit(print, "chatter", flush=True).result()
    assert capfd.readouterr() == ("", "chatter\n")


@pytest.mark.slow
def test_a_scheduler_that_is_down_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(executor, "CONNECT_SECONDS", 1)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with Workers(f"tcp://127.0.0.1:{reserved.getsockname()[1]}") as workers:
            result = roll(write_slot(tmp_path, LINE, "rollout", SETTINGS), pusher(), executor=workers)
    assert result.status == "blocked"
    assert "cannot be reached" in result.checks[0].message


def test_workers_die_with_their_parent():
    script = (
        "import os, time; from interlock.gates.executor import Workers; workers = Workers(processes=1)\n"
        "print(workers.submit(os.getpid).result(), flush=True); workers.submit(time.sleep, 999).result()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as parent:
        worker = int(parent.stdout.readline())
        assert alive(worker)
        parent.kill()
    until(lambda: not alive(worker))


def test_a_job_carries_the_simulator_to_a_worker_with_no_shared_disk(tmp_path):
    folder = tmp_path / "slot"
    plant = """
import pathlib, weather
class Breezy(Line):
    def gust(self, push): return weather.SCALE * float(pathlib.Path(__file__).with_name("gust.txt").read_text())
"""
    slot = write_slot(folder, LINE, "rollout", "env: 'plant:Breezy', assets: '*.txt'", plant)
    (folder / "weather.py").write_text("SCALE = 2\n")
    (folder / "gust.txt").write_text("0.25\n")
    (folder / "holdout.csv").write_text("sealed\n")
    model = pusher()
    trial = Trials(case_for(slot, model), slot.gates.rollout).trial
    assert set(trial.simulator.code.files) == {"plant.py", "weather.py", "gust.txt"}
    shutil.rmtree(folder)
    assert play(Cohort(trial, Shipped(model.onnx, model.binding), ((1, 0),)))[0].steps == 10


@pytest.mark.slow
def test_a_dask_cluster_gives_the_same_digests_also_when_a_worker_is_killed_midway(tmp_path):
    distributed = pytest.importorskip("distributed")
    plant = f"""
import os, pathlib, time
class Slow(Line):
    def reset(self, **keys):
        pathlib.Path({str(tmp_path)!r}, f"busy-{{os.getpid()}}").touch()
        time.sleep(0.02)
        return super().reset(**keys)
"""
    slot = write_slot(tmp_path, LINE, "rollout", SETTINGS.replace("plant:Line", "plant:Slow") + ", episodes: 72", plant)
    expected = verdict(slot, None)
    with distributed.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as cluster:
        address = cluster.scheduler_address
        command = [sys.executable, "-m", "distributed.cli.dask_worker", address, "--no-nanny", "--no-dashboard"]
        processes = [subprocess.Popen([*command, "--host", "127.0.0.1", "--nthreads", "2"]) for _ in range(2)]
        try:
            until(lambda: len(cluster.scheduler.workers) == 2)
            with Workers(address) as workers:
                assert verdict(slot, workers) == expected
                assert all((tmp_path / f"busy-{process.pid}").exists() for process in processes)
                cases = (case_for(slot, pusher(gain=1), executor=each) for each in (None, workers))
                here, there = (run_gate("envelope", envelope.Policy(), case, None) for case in cases)
                assert here.status == "fail"
                assert replace(here, seconds=0).to_json() == replace(there, seconds=0).to_json()

                def kill_midway(message):
                    if message.split()[1:4] in (["4", "of", "24"], ["5", "of", "24"]) and processes[0].poll() is None:
                        processes[0].send_signal(signal.SIGKILL)

                result = roll(slot, pusher(gain=-0.05), pusher(), executor=workers, progress=kill_midway)
                assert processes[0].poll() == -signal.SIGKILL
                assert replace(result, seconds=0).to_json() == expected
        finally:
            for process in processes:
                process.kill()
                process.wait()

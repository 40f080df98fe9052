"""What `Controller.step()` costs, as a ratio to a bare `session.run` in the same run; and the controller's memory.

    python benchmarks/controller.py [--seconds 3]

The controller is a process of its own, polling and posting its traffic over HTTP to a server in this one. Blocks of
steps and of bare runs take turns, and every call is timed by itself.
"""

import argparse
import functools
import json
import subprocess
import sys
import tempfile
import threading
import time
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from networks import SIZES, bare_session, onnx_mlp

BLOCK, PACED_BLOCK = 500, 10
SWAP_EVERY = 0.25
RATE = 1000

# Memory is taken in a process with nothing else in it: no second session, and no list of timings.
MEMORY = """
import sys, time
from interlock.controller import Controller
with Controller.from_config(sys.argv[1], fallback=lambda x: 0) as controller:
    x, end = [0.5] * len(controller.config.inputs), time.monotonic() + float(sys.argv[2])
    print("ready", flush=True)
    while time.monotonic() < end:
        decision = controller.step(x)
        controller.outcome(decision, decision.command)
    assert controller.status()["model_steps"] == controller.status()["steps"]
print(next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM")) * 1024 / 1e6)
"""


def measure(config: Path, seconds: float, paced: bool) -> dict[str, Any]:
    """Runs in the controller's process."""
    from interlock.controller import Controller

    session = bare_session((config.parent / "current" / "model.onnx").read_bytes())
    shape = (PACED_BLOCK if paced else BLOCK, session.get_inputs()[0].shape[1])
    rows = np.random.default_rng(1).uniform(-1, 1, shape).astype(np.float32)
    feeds, clock = [{"x": row[None]} for row in rows], time.perf_counter
    steps, bare, late, models = [], [], [], []
    with Controller.from_config(config, fallback=lambda x: 0) as controller:
        step, run, end = controller.step, session.run, clock() + seconds
        print("ready", flush=True)
        while clock() < end:
            times, due = [], clock()
            for row in rows:
                if paced:
                    time.sleep(max(0, (due := due + 1 / RATE) - clock()))
                started = clock()
                step(row)
                times.append(clock() - started)
                if paced:
                    late.append(started + times[-1] - due)
            steps.append(np.array(times, np.float32))
            models.append(controller.model)
            times = []
            for feed in feeds:
                if paced:
                    time.sleep(1 / RATE)
                started = clock()
                run(None, feed)
                times.append(clock() - started)
            bare.append(np.array(times, np.float32))
        status = controller.status()
    assert status["model_steps"] == status["steps"] and not status["error"], status
    return {
        "step": (1e6 * np.quantile(np.concatenate(steps), [0.5, 0.999, 1])).tolist(),
        "bare": (1e6 * np.quantile(np.concatenate(bare), [0.5, 0.999, 1])).tolist(),
        "swaps": sum(before != after for before, after in pairwise(models)),
        "late": float(np.mean(np.array(late) > 1 / RATE)) if paced else None,
        "drops": status["drops"],
    }


class Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_: Any) -> None:
        pass


def trial(sizes: tuple[int, ...], seconds: float, swaps: bool, loop: str, folder: Path) -> Any:
    from interlock.artifacts.keys import make_keys
    from interlock.artifacts.releases import Repository
    from interlock.controller.binding import Binding
    from interlock.controller.config import Config, write_enrolment
    from interlock.controller.distance import TrainingDistance
    from interlock.controller.prediction import Abstention
    from interlock.controller.puller import Puller
    from interlock.controller.release import Entry, Release
    from interlock.controller.risk import RiskRule, Routing
    from interlock.controller.runner import Model
    from interlock.controller.selftest import prepare_model
    from interlock.controller.signature import Input, Output, Signature

    inputs = tuple(Input(f"x{index}", (-5, 5), (-1, 1)) for index in range(sizes[0]))
    outputs = tuple(Output(f"u{index}", (-9, 9)) for index in range(sizes[-1]))
    signature = Signature("regression", inputs, outputs, ("abs(u0 - x0) <= 8",))
    routing = Routing(max_consecutive=10**9, risk=(RiskRule("fast", "high", ("abs(x1) > 2",)),))
    repository = Repository(folder / "releases", "bench", make_keys(folder / "keys", time.time()))

    centres = TrainingDistance.fit(np.random.default_rng(0).uniform(-1, 1, (4096, sizes[0]))).to_json()

    def publish(serial: int) -> None:
        model = Model(onnx_mlp(sizes, serial), Binding("x", {"value": "y"}))
        prepared = prepare_model(model, signature, None) | {"training_distance": centres}
        entry = Entry.of(str(serial), "mlp", model.onnx, model.binding, Abstention(), prepared, {}, max_latency=0.01)
        repository.publish(Release(serial, "bench", signature, routing, 0, "", entry), time.time())

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=str(folder))) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        publish(serial := 1)
        config = write_enrolment(
            folder / "machine",
            slot="bench",
            name="bench",
            url=f"http://127.0.0.1:{server.server_port}",
            token="bench",
            trust_root=repository.trust_root,
            signature=signature,
            **({"poll": SWAP_EVERY / 2} if swaps else {}),
        )
        Puller(Config.read(config)).pull()
        command = [sys.executable, __file__, "--measure", str(config), "--seconds", str(seconds)]
        command += ["--paced"] * (loop == "paced")
        if loop == "memory":
            command = [sys.executable, "-c", MEMORY, str(config), str(seconds)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
            child.stdout.readline()
            while swaps and child.poll() is None:
                publish(serial := serial + 1)
                time.sleep(SWAP_EVERY)
            result = json.loads(child.stdout.read())
        server.shutdown()
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=3, help="for each row of the table")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--paced", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.measure:
        print(json.dumps(measure(given.measure, given.seconds, given.paced)))
        return
    times = "p50 step / bare (us) | ratio | p99.9 step / bare (us) | ratio | longest step (us)"
    print(f"| model | loop | swaps | {times} | late | drops |\n" + "|---" * 10 + "|")
    for name, sizes in SIZES.items():
        for paced, swaps in ((False, False), (False, True), (True, False), (True, True)):
            with tempfile.TemporaryDirectory() as folder:
                result = trial(sizes, given.seconds, swaps, "paced" if paced else "flat", Path(folder))
            step, bare = result["step"], result["bare"]
            cells = [name, f"{RATE} Hz" if paced else "flat out", f"{1 / SWAP_EVERY:g} a second" if swaps else "none"]
            assert bool(result["swaps"]) == swaps
            for at in (0, 1):
                cells += [f"{step[at]:.1f} / {bare[at]:.1f}", f"{step[at] / bare[at]:.2f}"]
            cells += [
                f"{step[2]:.0f}",
                f"{result['late']:.2%}" if paced else "",
                result["drops"],
            ]
            print("|", " | ".join(map(str, cells)), "|", flush=True)
    for name, sizes in SIZES.items():
        with tempfile.TemporaryDirectory() as folder:
            peak = trial(sizes, given.seconds, True, "memory", Path(folder))
        print(f"\n{name}: {peak:.0f} MB at its peak, flat out, with outcomes and {1 / SWAP_EVERY:g} swaps a second")


if __name__ == "__main__":
    main()

"""Rows a second that shadow takes over HTTP, stores durably and judges, as a share of bare batched ONNX Runtime's.

    python benchmarks/shadow.py [--rows 2000000]

The clock runs from the first POST until the daemon's metrics count the last row.
Every row is distinct and has a measured outcome.
The plant is simulated: its true value is the model's own, plus noise.
"""

import argparse
import http.client
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from networks import SIZES, bare_session, onnx_mlp
from prometheus_client.parser import text_string_to_metric_families

from interlock.controller.runner import BATCH_ROWS
from interlock.controller.signature import Floats
from interlock.controller.traffic import BINARY, Batch

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from sites import SLOT, Site, until

ROWS_PER_POST = 8192
NOISE = 0.1


def stating_sigma(content: bytes, outputs: int) -> bytes:
    """Adds a clamp, and a sigma that is right for the plant."""
    import onnx

    model = onnx.load_from_string(content)
    tail = onnx.parser.parse_graph(
        f"""tail (float[n, {outputs}] y) => (float[n, {outputs}] value, float[n, {outputs}] sigma)
        <float low = {{-10}}, float high = {{10}}, float noise = {{{NOISE}}}> {{
            value = Clip(y, low, high)
            sigma = Clip(y, noise, noise)
        }}"""
    )
    model.graph.node.extend(tail.node)
    model.graph.initializer.extend(tail.initializer)
    model.graph.ClearField("output")
    model.graph.output.extend(tail.output)
    return model.SerializeToString()


def run_bare(content: bytes, x: Floats) -> tuple[Floats, float]:
    session = bare_session(content)
    started = time.perf_counter()
    values = [session.run(None, {"x": x[at : at + BATCH_ROWS]})[0] for at in range(0, len(x), BATCH_ROWS)]
    rate = len(x) / (time.perf_counter() - started)
    return np.concatenate(values), rate


def trial(sizes: tuple[int, ...], rows: int, late: bool, folder: Path) -> tuple[float, float]:
    random, content = np.random.default_rng(0), stating_sigma(onnx_mlp(sizes, 0), sizes[-1])
    x = random.random((rows + ROWS_PER_POST, sizes[0]), dtype=np.float32) * 2 - 1
    value, before = run_bare(content, x)
    measured, acted = (value + random.normal(0, size, value.shape).astype(np.float32) for size in (NOISE, 1))
    for name, seed in (("train", 1), ("holdout", 2)):
        inputs = np.random.default_rng(seed).uniform(-1, 1, (5000, sizes[0])).astype(np.float32)
        labels = run_bare(content, inputs)[0] + random.normal(0, NOISE, (5000, sizes[-1]))
        np.savez(folder / name, x=inputs, **{f"y_{at}": column for at, column in enumerate(labels.T)})
    policy = {
        "inputs": [{"name": "x", "count": sizes[0], "range": [-1, 1], "regime": [-1, 1]}],
        "outputs": [{"name": "y", "count": sizes[-1], "limits": [-10, 10]}],
        "data": {name: f"../{name}.npz" for name in ("train", "holdout")},
        "gates": {"abstention": {"waive": "The regime is the whole range"}},
    }
    traffic = Batch("run", np.arange(len(x)), x, acted, measured=None if late else measured)
    outcomes = Batch("run", traffic.step, measured=measured)

    with Site(folder, policy).start() as site:
        site.drop("model.onnx", content)
        site.reaches("model.onnx", "SHADOW")
        token = site.call("/enroll", slot=SLOT, name="arm", url=None)["token"]
        connection = http.client.HTTPConnection("127.0.0.1", site.port)

        def send(first: int, last: int) -> None:
            for at in range(first, last, ROWS_PER_POST):
                for batch in (traffic, outcomes)[: 1 + late]:
                    body = batch.take(slice(at, min(at + ROWS_PER_POST, last))).encode()
                    headers = {"Authorization": f"Bearer {token}", "Content-Type": BINARY}
                    connection.request("POST", f"/api/v1/slots/{SLOT}/traffic", body, headers)
                    reply = connection.getresponse()
                    assert (text := reply.read()) and reply.status == 200, text
            until(lambda: counted() == last, what=judged)

        def counted() -> float:
            connection.request("GET", "/metrics")
            families = text_string_to_metric_families(connection.getresponse().read().decode())
            samples = next(family for family in families if family.name == "interlock_trial_samples").samples
            return next(sample.value for sample in samples if sample.labels["trial"] == "shadow")

        def judged() -> dict | None:
            with site.read() as reader:
                return reader.notes("trial").get((SLOT, "shadow"))

        send(0, ROWS_PER_POST)
        started = time.perf_counter()
        send(ROWS_PER_POST, len(x))
        rate = rows / (time.perf_counter() - started)
        until(lambda: (reading := judged()) and reading["evidence"]["outcomes"] == len(x), what=judged)
        assert judged()["status"] == "pass", judged()["checks"]
    return rate, max(before, run_bare(content, x)[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--folder", type=Path, help="Where the state goes. It should be on a real disk.")
    given = parser.parse_args()
    print("| model | outcomes | shadow, rows/s | bare, rows/s | share |\n|---|---|---|---|---|")
    for name, sizes in SIZES.items():
        for late in (False, True):
            with tempfile.TemporaryDirectory(dir=given.folder) as folder:
                rate, bare = trial(sizes, given.rows, late, Path(folder))
            when = "in later batches" if late else "with the steps"
            print(f"| {name} | {when} | {rate:,.0f} | {bare:,.0f} | {rate / bare:.2f} |", flush=True)


if __name__ == "__main__":
    main()

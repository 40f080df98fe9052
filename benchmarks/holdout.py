"""The accuracy, calibration and abstention gates on a large simulated holdout, against a floor in the same run.

The floor reads the table with pyarrow and runs candidate and incumbent on ONNX Runtime, and computes nothing else.
Each side runs in a fresh process on one thread, warmed on a small table as a worker would be. Times are CPU time, and
the best of the repeats.

    python benchmarks/holdout.py [--rows 1000000 10000000] [--format parquet|csv] [--repeats 3]
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from networks import bare_session

from interlock.artifacts.dataset import Dataset
from interlock.controller.binding import Binding
from interlock.controller.runner import BATCH_ROWS, Model
from interlock.gates import abstention, accuracy, calibration
from interlock.gates.case import Baseline, Case
from interlock.gates.policy import SlotPolicy

INPUTS = [f"x_{index}" for index in range(9)]
HIDDEN, NOISE, PART_ROWS = 64, 0.02, 250_000


def network(bias: float) -> Model:
    """A 9-64-64 MLP with a constant sigma, which abstains outside [-1, 1]."""
    random, sizes = np.random.default_rng(0), [(len(INPUTS), HIDDEN), (HIDDEN, HIDDEN), (HIDDEN, 1)]
    graph = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 17]>
        g (float[n, 9] x) => (float[n, 1] value, float[n, 1] sigma, float[n, 1] abstain)
        <float bias = {{{bias}}}, float noise = {{{NOISE}}}, float one = {{1.0}}, float zero = {{0.0}}> {{
            a = MatMul(x, w0) b = Relu(a) c = MatMul(b, w1) d = Relu(c) e = MatMul(d, w2) value = Add(e, bias)
            none = Mul(e, zero) sigma = Add(none, noise)
            size = Abs(x) top = ReduceMax <axes = [1]> (size) out = Greater(top, one) abstain = Cast <to = 1> (out)
        }}""")
    for index, size in enumerate(sizes):
        weights = random.normal(0, (2 / size[0]) ** 0.5, size).astype(np.float32)
        graph.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"w{index}"))
    return Model(graph.SerializeToString(), Binding("x", {role: role for role in ("value", "sigma", "abstain")}))


def write_table(path: Path, rows: int, seed: int) -> None:
    random, plant = np.random.default_rng(seed), network(0.0)
    schema = pa.schema([(name, pa.float32()) for name in (*INPUTS, "y")])
    with (pq.ParquetWriter if path.suffix == ".parquet" else pyarrow.csv.CSVWriter)(path, schema) as writer:
        for start in range(0, rows, PART_ROWS):
            x = random.uniform(-1, 1, (min(PART_ROWS, rows - start), len(INPUTS))).astype(np.float32)
            y = plant.predict(x).command[:, 0] + random.normal(0, NOISE, len(x)).astype(np.float32)
            writer.write_table(pa.table([*x.T, y], schema=schema))


def floor(path: Path, models: list[Model]) -> None:
    table = pq.read_table(path) if path.suffix == ".parquet" else pyarrow.csv.read_csv(path)
    x = np.stack([table[name].to_numpy() for name in INPUTS], axis=1, dtype=np.float32)
    for session in (bare_session(model.onnx) for model in models):
        for start in range(0, len(x), BATCH_ROWS):
            session.run(None, {"x": x[start : start + BATCH_ROWS]})


def gates(path: Path, models: list[Model]) -> None:
    slot = SlotPolicy.model_validate(
        {
            "name": "simulated",
            "inputs": [{"name": "x", "count": len(INPUTS), "range": [-4, 4], "regime": [-1, 1]}],
            "outputs": [{"name": "y", "limits": [-50, 50]}],
            "data": {"train": path.with_stem("train"), "holdout": path},
            "gates": {"accuracy": {"max_rmse": 2 * NOISE}},
        }
    )
    with tempfile.TemporaryDirectory() as looks:
        case = Case(slot, models[0], Dataset(slot), Path(looks), Path(looks), None, [Baseline("incumbent", models[1])])
        for gate, name in ((accuracy, "accuracy"), (calibration, "calibration"), (abstention, "abstention")):
            findings = gate.judge(case, getattr(slot.gates, name))
            assert findings.status == "pass", findings.checks


def timed(job: Callable[[Path, list[Model]], None], path: Path) -> tuple[float, int]:
    pa.set_cpu_count(1)
    models = [network(0.0), network(NOISE / 2)]
    job(path.with_stem("warm"), models)
    started = time.process_time()
    job(path, models)
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return time.process_time() - started, int(peak) // 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--format", choices=["parquet", "csv"], default="parquet")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print("| rows | floor | its peak memory | the three gates | their peak memory | ratio |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1, None, (), 1) as pool:
        path = Path(folder) / f"holdout.{options.format}"
        write_table(path.with_stem("train"), 20_000, 2)
        write_table(path.with_stem("warm"), 2_000, 3)
        for rows in options.rows:
            write_table(path, rows, 1)
            runs = [[pool.apply(timed, (job, path)) for job in (floor, gates)] for _ in range(options.repeats)]
            (bare, bare_mb), (ours, ours_mb) = (min(each) for each in zip(*runs, strict=True))
            print(f"| {rows:,} | {bare:.2f} s | {bare_mb} MB | {ours:.2f} s | {ours_mb} MB | {ours / bare:.2f} |")


if __name__ == "__main__":
    main()

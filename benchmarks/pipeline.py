"""From a file to a verdict, against the tools that a team assembles today (baseline/assembled.py), in one run.

    python benchmarks/pipeline.py [--baseline PYTHON] [--rows 100000] [--repeats 5] [--batch 50]

The model is a 41-256-256-12 MLP (six values and their sigmas) with a clamp and an abstain flag, and the plant is
simulated: its truth is that network's, plus noise. Every candidate is a new file, passes, and is compared with an
incumbent. Reproducibility is waived, as the baseline has no such step. Times are wall-clock medians, and both sides
may use every core.
"""

import argparse
import json
import logging
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from sites import COMMAND, SLOT, Site, until

from interlock.daemon.inbox import VERDICT_SUFFIX

INPUTS, OUTPUTS = 41, 6
SETTLE = 1
NAMES = [f"obs_{index}" for index in range(INPUTS)] + [f"act_{index}" for index in range(OUTPUTS)]
SLOT_FIELDS = {
    "inputs": [{"name": "obs", "count": INPUTS, "range": [-5, 5], "regime": [-3, 3]}],
    "outputs": [{"name": "act", "count": OUTPUTS, "limits": [-1, 1]}],
    "data": {"train": "../train.parquet", "holdout": "../holdout.parquet"},
    "looks": {"budget": 1000},
}


class Policy(torch.nn.Module):
    def __init__(self, bias: float) -> None:
        super().__init__()
        torch.manual_seed(0)
        linear, relu = torch.nn.Linear, torch.nn.ReLU
        self.layers = torch.nn.Sequential(linear(INPUTS, 256), relu(), linear(256, 256), relu(), linear(256, 12))
        self.requires_grad_(False).eval().layers[-1].bias[:OUTPUTS] += bias

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        raw = self.layers(x)
        sigma = 0.05 * torch.nn.functional.softplus(raw[:, OUTPUTS:]) + 0.001
        return raw[:, :OUTPUTS].clamp(-1.0, 1.0), sigma, (x.abs().amax(1, keepdim=True) > 3).float()


def write_rows(path: Path, rows: int, seed: int, acted: bool = False) -> Path:
    random = np.random.default_rng(seed)
    x = random.uniform(-3, 3, (rows, INPUTS)).astype(np.float32)
    value, sigma, _ = (part.numpy() for part in Policy(0.0)(torch.tensor(x)))
    y = (value + sigma * random.normal(size=value.shape)).astype(np.float32)
    columns = dict(zip(NAMES, np.hstack([x, y]).T, strict=True))
    if acted:
        columns |= {f"acted_{name}": np.zeros(rows, np.float32) for name in NAMES[INPUTS:]}
    pq.write_table(pa.table(columns), path)
    return path


class Candidates:
    """Each is the true network with a small bias of its own."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.numbers, self.onnx = folder, count(1), None

    def new(self, suffix: str, bias: float | None = None, twin: bool = True) -> Path:
        number = next(self.numbers)
        policy, path = Policy(number * 1e-6 if bias is None else bias), self.folder / f"run-{number}.pt2"
        if twin or self.onnx is None:
            program = torch.export.export(
                policy, (torch.zeros(2, INPUTS),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
            )
            torch.export.save(program, path)
        if self.onnx is None:
            logging.getLogger("torch.onnx").setLevel(logging.ERROR)
            self.onnx = torch.onnx.export(
                program, output_names=["value", "sigma", "abstain"], verbose=False
            ).model_proto
        last = next(tensor for tensor in self.onnx.graph.initializer if list(tensor.dims) == [12])
        last.raw_data = policy.layers[-1].bias.numpy().tobytes()
        path.with_suffix(".onnx").write_bytes(self.onnx.SerializeToString())
        if suffix == ".onnx":
            return path.with_suffix(".onnx")
        (folder := path.with_suffix("")).mkdir()
        (folder / "model.pt2").write_bytes(path.read_bytes())
        (folder / "candidate.yaml").write_text("model: model.pt2\noutputs: [value, sigma, abstain]\n")
        return folder


def timed(*command: object, feed: str | None = None) -> tuple[float, str]:
    started = time.perf_counter()
    done = subprocess.run(list(map(str, command)), input=feed, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return time.perf_counter() - started, done.stdout


def row(path: str, ours: list[float], theirs: list[float], goal: str) -> None:
    mine, other = statistics.median(ours), statistics.median(theirs)
    print(f"| {path} | {mine:.2f} s | {other:.2f} s | {other / mine:.1f}x | {goal} |", flush=True)


def warm(site: Site, candidates: Candidates, baseline: list[object], repeats: int) -> list[str]:
    """Returns where each side's time went."""
    profiles = []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, baseline)), text=True, **pipes) as peer:
        for suffix, goal in ((".pt2", "5x"), (".onnx", "10x")):
            runs = []
            for _ in range(repeats + 1):
                candidate = candidates.new(suffix)
                seconds, verdict = timed(COMMAND, "submit", SLOT, candidate, "--wait", "--json", "-c", site.config)
                print(candidate.with_suffix(suffix), file=peer.stdin, flush=True)
                steps = json.loads(peer.stdout.readline())
                gates = {gate["name"]: gate["seconds"] for gate in json.loads(verdict)["gates"]}
                total = sum(steps.values())
                runs.append((seconds, total, seconds - gates["envelope"], total - steps["attack"]))
            ours, theirs, ours_plain, theirs_plain = map(list, zip(*runs[1:], strict=True))
            row(f"`submit --wait`, warm, from {suffix}", ours, theirs, goal)
            row("the same, without the envelope and the attack", ours_plain, theirs_plain, "")
            for side, spent in (("Interlock", gates), ("baseline", steps)):
                profiles.append(f"{side}, {suffix}: " + ", ".join(f"{name} {each:.2f}" for name, each in spent.items()))
    return profiles


def dropped(site: Site, candidates: Candidates, repeats: int) -> None:
    """The floor is the time for which a file must lie unchanged."""
    runs = []
    for _ in range(repeats):
        candidate = candidates.new(".onnx", twin=False)
        started, verdict = time.perf_counter(), site.inbox / f"{candidate.name}{VERDICT_SUFFIX}"
        site.drop(candidate.name, candidate.read_bytes())
        until(lambda verdict=verdict: verdict.exists() and "passed" in verdict.read_text())
        runs.append(time.perf_counter() - started)
    print(f"| ONNX in the inbox, to its verdict file | {statistics.median(runs):.2f} s | {SETTLE} s to settle | | |")


def cold(site: Site, candidates: Candidates, incumbent: Path, baseline: list[object], repeats: int) -> None:
    for suffix in (".pt2", ".onnx"):
        ours, theirs = [], []
        for _ in range(min(repeats, 3)):
            candidate = candidates.new(suffix)
            ours.append(timed(COMMAND, "check", site.slot_file, candidate, "--incumbent", incumbent)[0])
            theirs.append(timed(*baseline, feed=f"{candidate.with_suffix(suffix)}\n")[0])
        row(f"`check`, cold, from {suffix}", ours, theirs, "3x")


def together(site: Site, candidates: Candidates, size: int) -> None:
    def drain(paths: list[Path]) -> float:
        started = time.perf_counter()
        for path in paths:
            with path.open("rb") as file:
                files = {"candidate.onnx": site.client.post("/files", file, "application/octet-stream")}
            site.client.call("/submit", slot=SLOT, name=path.name, files=files)
        with site.read() as reader:
            until(lambda: (SLOT, "RECEIVED") not in reader.counts(), 600)
            assert (SLOT, "QUARANTINE") not in reader.counts()
        return time.perf_counter() - started

    paths = [candidates.new(".onnx", twin=False) for _ in range(2 * size + 4)]
    drain(paths[:4])  # so that every worker is warm
    # Half of the single ones go before and half after, so that a drift in the machine's speed favours neither side.
    singly = sum(drain([path]) for path in paths[4 : 4 + size : 2])
    at_once = drain(paths[4 + size :])
    singly += sum(drain([path]) for path in paths[5 : 4 + size : 2])
    row(f"{size} ONNX files at once, against one at a time", [at_once], [singly], "1.8x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--baseline", default="build/baseline/bin/python", help="a Python with baseline/requirements.txt"
    )
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--batch", type=int, default=50)
    parser.add_argument("--only", nargs="+", default=["warm", "inbox", "cold", "together"])
    options = parser.parse_args()
    defaults = {"workers": None, "rescan": 5, "settle": SETTLE}
    with tempfile.TemporaryDirectory() as name, Site(folder := Path(name), SLOT_FIELDS, **defaults) as site:
        write_rows(folder / "train.parquet", 20_000, seed=1)
        write_rows(folder / "holdout.parquet", options.rows, seed=2)
        candidates = Candidates(folder)
        incumbent = candidates.new(".onnx", bias=0.005).rename(folder / "incumbent.onnx")
        site.start().drop(incumbent.name, incumbent.read_bytes())
        traffic = write_rows(folder / "traffic.parquet", 5000, seed=3, acted=True)
        site.call("/approve", candidate=site.clear_shadow(incumbent.name, traffic), reason="the first")
        baseline = [Path(options.baseline).absolute(), Path(__file__).with_name("baseline") / "assembled.py", folder]
        print("| path | Interlock | baseline | ratio | goal |\n|---|---|---|---|---|")
        profiles = warm(site, candidates, baseline, options.repeats) if "warm" in options.only else []
        if "inbox" in options.only:
            dropped(site, candidates, options.repeats)
        if "cold" in options.only:
            cold(site, candidates, incumbent, baseline, options.repeats)
        if "together" in options.only:
            together(site, candidates, options.batch)
    print("\nSeconds in each step of the last warm runs:", *profiles, sep="\n- ")


if __name__ == "__main__":
    main()

"""Export with parity, and a recipe's run, against torch's own tools in the same run.

The peer for export is `torch.onnx.export(..., verify=True)` in a warm process, which is not confined and checks one
batch. The peer for a recipe is a new interpreter. Times are wall-clock medians.
"""

import contextlib
import io
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from networks import torch_mlp

from interlock.artifacts.dataset import Dataset
from interlock.artifacts.export import export_candidate
from interlock.artifacts.export.recipe import run_recipe
from interlock.gates import parity
from interlock.gates.case import Case
from interlock.gates.policy import load_slot

SLOT = """
name: bench
inputs: [{name: obs, count: 41, range: [-5, 5], regime: [-2, 2]}]
outputs: [{name: act, count: 6, limits: [-9, 9]}]
gates: {accuracy: {waive: not timed}, calibration: {waive: not timed}, abstention: {waive: not timed}}
"""
RECIPE = """
import torch
net = torch.nn.Linear(41, 6)
optimiser = torch.optim.Adam(net.parameters())
for _ in range(200):
    net(torch.randn(256, 41)).square().mean().backward()
    optimiser.step()
torch.export.save(torch.export.export(net, (torch.zeros(1, 41),)), "model.pt2")
"""


def median(work: Callable[[], object], repeats: int = 3) -> float:
    seconds = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            work()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[1:])


def main(folder: Path) -> None:
    (folder / "slot.yaml").write_text(SLOT)
    slot = load_slot(folder / "slot.yaml")
    data, example = Dataset(slot), (torch.zeros(3, 41),)
    free = ({0: torch.export.Dim("batch")},)

    def gate(export: object) -> None:
        case = Case(slot, export.model, data, folder, folder, export)
        assert parity.judge(case, slot.gates.parity).status == "pass"

    def peer(path: Path) -> None:
        torch.onnx.export(torch.export.load(path), f=folder / "peer.onnx", verify=True)

    print("| model | file | export | parity | torch.onnx.export | ratio for export |\n|---|---|---|---|---|---|")
    for width in (256, 1024):
        net = torch_mlp((41, width, width, 6))
        torch.export.save(torch.export.export(net, example, dynamic_shapes=free), folder / "model.pt2")
        torch.jit._script.script(net).save(folder / "model.pt")
        theirs = median(partial(peer, folder / "model.pt2"))
        for name in ("model.pt2", "model.pt"):
            make = partial(export_candidate, folder / name, slot, data, folder)
            ours, checked = median(make), median(partial(gate, make()))
            times = " | ".join(f"{seconds:.2f} s" for seconds in (ours, checked, theirs))
            print(f"| 41-{width}-{width}-6 | {name} | {times} | {theirs / ours:.1f}x |")

    (candidate := folder / "candidate").mkdir()
    (candidate / "train.py").write_text(RECIPE)
    (candidate / "candidate.yaml").write_text("model: model.pt2\nrecipe: [python, train.py]\n")
    command, env = [sys.executable, "-W", "ignore", "train.py"], os.environ | {"OMP_NUM_THREADS": "1"}
    theirs = median(partial(subprocess.run, command, cwd=candidate, env=env, check=True), 1)
    opened = export_candidate(candidate, slot, data, folder).candidate
    ours = median(partial(run_recipe, opened, slot, folder / "slot.yaml", folder))
    print(f"\nA short recipe: {ours:.2f} s confined, {theirs:.2f} s in a new interpreter ({theirs / ours:.1f}x)")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))

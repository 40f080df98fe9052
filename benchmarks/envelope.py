"""The envelope gate on a 41-256-256-6 policy, against projected gradient descent in torch, on one thread.

    python benchmarks/envelope.py [--starts 1024] [--steps 100]

The gate's time includes opening the ONNX file. The attack runs on each of the twelve limits, and proves nothing.
"""

import argparse
import time
from pathlib import Path

import torch
from networks import to_onnx, torch_mlp
from torch import nn

from interlock.artifacts.dataset import Dataset
from interlock.artifacts.slot import Slot
from interlock.controller.binding import Binding
from interlock.controller.runner import Model
from interlock.gates import envelope
from interlock.gates.case import Case

INPUTS, OUTPUTS, RANGE, LIMIT = 41, 6, 5.0, 1.0
SLOT = {
    "name": "arm",
    "inputs": [{"name": "obs", "count": INPUTS, "range": (-RANGE, RANGE)}],
    "outputs": [{"name": "torque", "count": OUTPUTS, "limits": (-LIMIT, LIMIT)}],
}


def time_gate(policy: nn.Module) -> tuple[str, float]:
    content, slot = to_onnx(policy), Slot.model_validate(SLOT)
    started = time.perf_counter()
    case = Case(slot, Model(content, Binding("x", {"value": "y"})), Dataset(slot), Path(), Path())
    return envelope.judge(case, envelope.Policy()).evidence["outcome"], time.perf_counter() - started


def time_attack(policy: nn.Module, starts: int, steps: int) -> tuple[float, float]:
    worst, started = 0.0, time.perf_counter()
    for output in range(OUTPUTS):
        for sign in (1, -1):
            x = torch.empty(starts, INPUTS).uniform_(-RANGE, RANGE)
            for _ in range(steps):
                values = sign * policy(x.requires_grad_())[:, output]
                (gradient,) = torch.autograd.grad(values.sum(), x)
                x = (x.detach() + 0.05 * RANGE * gradient.sign()).clamp(-RANGE, RANGE)
                worst = max(worst, float(values.detach().max()))
    return worst, time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--starts", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    torch.set_num_threads(1)
    layers = torch_mlp((INPUTS, 256, 256, OUTPUTS))
    print("| policy | gate's outcome | gate, s | attack's worst | attack, s | ratio |\n" + "|---" * 6 + "|")
    for name, last in (("clamped", nn.Hardtanh(-LIMIT, LIMIT)), ("unclamped", nn.Identity())):
        policy = nn.Sequential(*layers, last).eval().requires_grad_(False)
        (outcome, ours), (worst, theirs) = time_gate(policy), time_attack(policy, options.starts, options.steps)
        print(f"| {name} | {outcome} | {ours:.3f} | {worst:.2f} | {theirs:.1f} | {theirs / ours:.0f}x |")


if __name__ == "__main__":
    main()

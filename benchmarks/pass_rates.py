"""How often simulated models pass the statistical gates: one whose true error is at its limit, and a sound one.

Each trial draws a fresh holdout and takes a real ONNX model through the real gates. Correlated rows have inputs and
noise that follow AR(1) processes.

    python benchmarks/pass_rates.py [--trials 1000] [--rows 3000]
"""

import argparse
import math
import sys
import tempfile
from pathlib import Path

import numpy as np
from scipy.signal import lfilter
from scipy.special import expit, logit, ndtr

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from scored_models import NOISE, classifier, make_case, make_slot, regressor

from interlock.gates import abstention, accuracy, calibration

# Squared errors correlate at the square of the errors' own correlation.
SERIES = {"independent": 0.0, "errors correlate at 0.7": 0.7, "squared errors correlate at 0.7": math.sqrt(0.7)}


def holdout(task: str, rows: int, correlation: float, random: np.random.Generator) -> dict[str, np.ndarray]:
    shocks = random.normal(size=(3, rows))
    shocks[:, 1:] *= math.sqrt(1 - correlation**2)
    a, b, noise = lfilter([1.0], [1.0, -correlation], shocks)
    a, b = 2 * ndtr(a) - 1, 2 * ndtr(b) - 1
    if task == "classification":
        return {"a": a, "b": b, "y": (logit(ndtr(noise)) < 6 * a + 2 * b).astype(int)}
    return {"a": a, "b": b, "y": 3 * a + b + NOISE * noise}


def limit(task: str, share: float) -> dict[str, float]:
    """The limit of which the model's true error is `share`."""
    if task == "regression":
        return {"max_rmse": NOISE / share}
    grid = np.linspace(-1, 1, 2001)[:-1] + 0.0005
    return {"max_error_rate": float(expit(-np.abs(6 * grid[:, None] + 2 * grid)).mean()) / share}


def pass_rates(task: str, correlation: float, trials: int, rows: int = 3000) -> tuple[float, float]:
    """Of the accuracy gate at the limit, and of all three gates together at 25% under it."""
    random, model = np.random.default_rng(0), regressor() if task == "regression" else classifier()
    at_limit, relaxed = (accuracy.Policy(**limit(task, share)) for share in (1.0, 0.75))
    passes = np.zeros(2)
    for _ in range(trials):
        with tempfile.TemporaryDirectory() as folder:
            slot = make_slot(Path(folder), task, holdout=holdout(task, rows, correlation, random), train=None)
            case = make_case(slot, model)
            gates = (accuracy, relaxed), (calibration, slot.gates.calibration), (abstention, slot.gates.abstention)
            passes[0] += accuracy.judge(case, at_limit).status == "pass"
            passes[1] += all(gate.judge(case, policy).status == "pass" for gate, policy in gates)
    return passes[0] / trials, passes[1] / trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--rows", type=int, default=3000)
    parser.add_argument("--task", choices=["regression", "classification"], help="default: both")
    options = parser.parse_args()
    print("| task | rows | at the limit, passes accuracy | 25% under it, passes all three |\n|---|---|---|---|")
    for task in [options.task] if options.task else ["regression", "classification"]:
        for name, correlation in SERIES.items():
            bad, sound = pass_rates(task, correlation, options.trials, options.rows)
            print(f"| {task} | {name} | {bad:.1%} | {sound:.1%} |", flush=True)


if __name__ == "__main__":
    main()

"""A NumPy recipe for the simulated burner: ridge regression on random features, written straight to ONNX.

Each option makes one mistake that people really make.
"""

import argparse
import os
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

INPUTS, OUTPUTS = ["plug_field", "helium_share", "beam_power"], ["fuel_rate", "availability"]
FEATURES = 24
BOUNDS: dict[str, Any] = {
    "regime_low": [20, 0.2, 60],
    "regime_high": [28, 0.5, 140],
    "floor": [0, 0.86],
    "ceiling": [30, 0.995],
}
GRAPH = """
<ir_version: 9, opset_import: ["" : 17]>
burner (float[batch, 3] x) => (float[batch, 2] value, float[batch, 2] sigma, float[batch, 1] abstain) {
    standard = Gemm(x, scale, shift)
    mixed = Gemm(standard, mix, offset)
    features = Tanh(mixed)
    wanted = Gemm(features, weights, intercept)
    raised = Max(wanted, floor)
    value = Min(raised, ceiling)
    sigma = Gemm(x, nothing, spread)
    under = Sub(regime_low, x)
    over = Sub(x, regime_high)
    beyond = Max(under, over)
    furthest = ReduceMax<axes = [1]>(beyond)
    outside = Greater(furthest, zero)
    abstain = Cast<to = 1>(outside)
}"""


def fit(x: NDArray[Any], y: NDArray[Any], used: NDArray[Any]) -> dict[str, Any]:
    random = np.random.default_rng(0)
    mix, offset = random.normal(0, 0.25, (3, FEATURES)) * used[:, None], random.normal(0, 0.5, FEATURES)
    features = np.tanh((x - x.mean(0)) / x.std(0) @ mix + offset)
    centred = features - features.mean(0)
    weights = np.linalg.solve(centred.T @ centred + 0.1 * np.eye(FEATURES), centred.T @ y)
    intercept = y.mean(0) - features.mean(0) @ weights
    return {
        "scale": np.diag(1 / x.std(0)),
        "shift": -x.mean(0) / x.std(0),
        "mix": mix,
        "offset": offset,
        "weights": weights,
        "intercept": intercept,
        "spread": (y - features @ weights - intercept).std(0),
    }


def save(tensors: dict[str, Any], path: str) -> None:
    model = onnx.parser.parse_model(GRAPH)
    for name, values in (tensors | {"nothing": np.zeros((3, 2)), "zero": 0}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(values, dtype=np.float32), name))
    onnx.save(model, path)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--ignore", choices=INPUTS, help="leave an input out")
    parser.add_argument("--sigma-scale", type=float, default=1.0)
    parser.add_argument("--max-availability", type=float, default=0.995)
    parser.add_argument("--max-field", type=float, default=28.0, help="abstain above this plug field")
    parser.add_argument("--stale-edge", action="store_true", help="also write edge.onnx, with an older normaliser")
    options = parser.parse_args()
    table = np.genfromtxt(os.environ["INTERLOCK_TRAIN"], delimiter=",", names=True)
    x, y = (np.column_stack([table[name] for name in names]) for names in (INPUTS, OUTPUTS))
    tensors = fit(x, y, np.array([name != options.ignore for name in INPUTS])) | BOUNDS
    tensors["spread"] *= options.sigma_scale
    tensors["ceiling"][1], tensors["regime_high"][0] = options.max_availability, options.max_field
    save(tensors, "model.onnx")
    if options.stale_edge:
        save(tensors | {"shift": tensors["shift"] + 0.004}, "edge.onnx")


if __name__ == "__main__":
    main()

"""The seeded ReLU networks that the benchmarks time. Each builder imports its own library, so that a process whose
memory is measured loads neither.
"""

import io
import os
import warnings
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

SIZES = {"41-256-256-6": (41, 256, 256, 6), "4-8-1": (4, 8, 1)}


def onnx_mlp(sizes: Sequence[int], seed: int) -> bytes:
    """From `x` to `y`."""
    import onnx

    random, last, lines, weights = np.random.default_rng(seed), len(sizes) - 2, [], {}
    for index, shape in enumerate(pairwise(sizes)):
        weights |= {f"w{index}": random.normal(0, shape[0] ** -0.5, shape), f"b{index}": np.zeros(shape[1])}
        source, result = f"r{index}" if index else "x", "y" if index == last else f"g{index}"
        lines += [f"{source} = Relu(g{index - 1})"] * bool(index) + [f"{result} = Gemm({source}, w{index}, b{index})"]
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["" : 17]> mlp (float[n, {sizes[0]}] x) => (float[n, {sizes[-1]}] y)'
        f"{{ {' '.join(lines)} }}"
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v.astype(np.float32), k) for k, v in weights.items())
    return model.SerializeToString()


def torch_mlp(sizes: Sequence[int]) -> Any:
    import torch

    torch.manual_seed(0)
    layers = [part for shape in pairwise(sizes) for part in (torch.nn.Linear(*shape), torch.nn.ReLU())]
    return torch.nn.Sequential(*layers[:-1]).eval()


def to_onnx(network: Any) -> bytes:
    """One from `torch_mlp`, from `x` to `y`, with a free batch."""
    import torch

    saved, example = io.BytesIO(), (torch.zeros(2, network[0].in_features),)
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {name: {0: "batch"} for name in "xy"}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, example, saved, dynamo=False, **names)
    return saved.getvalue()


def bare_session(onnx: bytes) -> Any:
    """A floor's session: on one thread, and with the graph optimisations that Interlock's own leaves off."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(onnx, options, providers=["CPUExecutionProvider"])

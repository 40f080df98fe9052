"""Small ONNX graphs for the prover's tests, written in ONNX's text form."""

from itertools import pairwise

import numpy as np
import onnx
from onnx import numpy_helper


def graph(body, inputs, outputs=("y",), opset=21, batch="N", extra="", **weights):
    """`body` makes `outputs` from x, which is [batch, inputs]. Python floats and lists of them become float32."""
    results = ", ".join(f"float[{batch}, ?] {name}" for name in outputs)
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}, "ai.onnx.ml" : 3]>'
        f"test (float[{batch}, {inputs}] x{extra}) => ({results}) {{ {body.replace(';', chr(10))} }}"
    )
    for name, value in weights.items():
        array = np.asarray(value)
        model.graph.initializer.append(
            numpy_helper.from_array(array.astype(np.float32) if array.dtype == np.float64 else array, name)
        )
    return model


def mlp(sizes, seed=0, activation="Relu", source="x", result="z"):
    """The body and weights of a network from `source` to `result`."""
    random, lines, weights = np.random.default_rng(seed), [], {}
    for layer, (rows, columns) in enumerate(pairwise(sizes)):
        name = f"{result}{layer}"
        weights[f"w{name}"] = random.normal(size=(rows, columns)) / np.sqrt(rows)
        weights[f"b{name}"] = random.normal(size=columns) * 0.3
        last = layer == len(sizes) - 2
        lines.append(f"{result if last else name} = Gemm({source}, w{name}, b{name})")
        if not last:
            source = f"h{name}"
            lines.append(f"{source} = {activation}({name})")
    return ";".join(lines) + ";", weights

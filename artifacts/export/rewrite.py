"""Changes to a graph that leave its inputs and outputs where they are."""

from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from interlock.artifacts.edge_policy import Precision
from interlock.artifacts.errors import BadCandidate
from interlock.artifacts.export.graph import constants, graphs, nodes, prune, tensors
from interlock.controller.digests import sha256

MIN_PACKED = 64

# The inputs of each operator that are weight matrices.
_WEIGHTS = {"Gemm": (0, 1), "MatMul": (0, 1), "Conv": (1,), "LSTM": (1, 2), "GRU": (1, 2), "RNN": (1, 2)}


def strip_metadata(model: ModelProto) -> None:
    """Exporters write paths and stack traces into the file, so that its bytes would not repeat."""
    for graph in graphs(model.graph):
        parts: list[Any] = [model, graph, *graph.node, *graph.initializer]
        for part in (*parts, *graph.input, *graph.output, *graph.value_info):
            part.ClearField("doc_string")
            part.ClearField("metadata_props")


def bare_digest(content: bytes) -> str:
    """Of what an ONNX file computes, so that a new date, version or exporter's stamp does not make a new model."""
    model = ModelProto.FromString(content)
    strip_metadata(model)
    for field in ("producer_name", "producer_version", "domain", "model_version", "ir_version"):
        model.ClearField(field)
    for graph in graphs(model.graph):
        graph.ClearField("value_info")
        for part in (graph, *graph.node):
            part.ClearField("name")
    return sha256(model.SerializeToString(deterministic=True))


def uses_float64(model: ModelProto) -> bool:
    declared = (value.type.tensor_type.elem_type for value in model.graph.input)
    casts = (each.i for node in nodes(model) if node.op_type == "Cast" for each in node.attribute if each.name == "to")
    return TensorProto.DOUBLE in (*declared, *casts)


def to_float32(model: ModelProto) -> None:
    """Controllers compute in float32. Parity then shows whether the model can bear that."""
    for tensor in tensors(model):
        if tensor.data_type == TensorProto.DOUBLE:
            with np.errstate(over="ignore"):
                tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for graph in graphs(model.graph):
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type == TensorProto.DOUBLE:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            if attribute.name in ("to", "dtype", "stash_type") and attribute.i == TensorProto.DOUBLE:
                attribute.i = TensorProto.FLOAT


def take_class_labels(model: ModelProto) -> list[str]:
    """skl2onnx gives a label, and a list of dictionaries. Leaves only the scores, and returns their classes."""
    graph, labels = model.graph, []
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.name.startswith("classlabels_") and node.domain == "ai.onnx.ml":
                labels = [*(label.decode(errors="replace") for label in attribute.strings), *map(str, attribute.ints)]
        if node.op_type == "ArrayFeatureExtractor" and node.input[:1] == ["classes"] and "classes" in constants(graph):
            labels = [str(label) for label in numpy_helper.to_array(constants(graph)["classes"]).ravel()]
        if node.op_type == "ZipMap":
            node.CopyFrom(helper.make_node("Identity", node.input, node.output))
            for output in (output for output in graph.output if output.name in node.output):
                output.CopyFrom(helper.make_tensor_value_info(output.name, TensorProto.FLOAT, None))
    if labels and len(graph.output) == 2 and "label" in graph.output[0].name:
        del graph.output[0]
        prune(graph)
    return labels


def pack_weights(model: ModelProto, precision: Precision) -> int:
    """Stores weight matrices as fp16, or as int8 with a scale per output channel. Returns how many.

    The runtime widens them once, as it loads the file. Arithmetic, biases and clamps stay in float32, so a row's result
    does not depend on its batch or on the processor's integer instructions, and a clamp stays at its limit.
    """
    graph, stored = model.graph, constants(model.graph)
    aliases = {node.output[0]: node for node in graph.node if node.op_type == "Identity"}
    widen, packed = [], {}
    for node in graph.node:
        for position in _WEIGHTS.get(node.op_type, ()):
            name = node.input[position]
            while name in aliases:
                name = aliases[name].input[0]
            if name not in stored or stored[name].data_type != TensorProto.FLOAT:
                continue
            weights = numpy_helper.to_array(stored[name])
            if weights.size < MIN_PACKED or weights.ndim < 2:
                continue
            if name not in packed:
                packed[name] = wide = f"{name}/{precision}"
                transposed = any(each.name == "transB" and each.i for each in node.attribute)
                summed = -2 if node.op_type in ("Gemm", "MatMul") and position and not transposed else -1
                narrow, scale = _narrow(name, weights, precision, (summed,) if node.op_type != "Conv" else None)
                graph.initializer.append(numpy_helper.from_array(narrow, f"{wide}/stored"))
                cast = wide if scale is None else f"{wide}/steps"
                widen.append(helper.make_node("Cast", [f"{wide}/stored"], [cast], to=TensorProto.FLOAT))
                if scale is not None:
                    graph.initializer.append(numpy_helper.from_array(scale, f"{wide}/scale"))
                    widen.append(helper.make_node("Mul", [cast, f"{wide}/scale"], [wide]))
            node.input[position] = packed[name]
    for node in reversed(widen):
        graph.node.insert(0, node)
    prune(graph)
    model.ir_version = max(model.ir_version, 4)
    return len(packed)


def _narrow(
    name: str, weights: np.ndarray, precision: Precision, summed: tuple[int, ...] | None
) -> tuple[np.ndarray, np.ndarray | None]:
    largest = float(np.abs(weights).max())
    if largest > (65504 if precision == "fp16" else 3e38):
        raise BadCandidate("export.precision", f"the weights {name!r} reach {largest:.3g}, more than {precision} holds")
    if precision == "fp16":
        return weights.astype(np.float16), None
    reach = np.abs(weights).max(axis=summed or tuple(range(1, weights.ndim)), keepdims=True)
    scale = np.maximum(reach / 127, np.finfo(np.float32).tiny).astype(np.float32)
    return np.rint(weights / scale).astype(np.int8), scale

"""Frees a fixed batch size, where the graph's structure shows that no row can affect another.

The invariant: every tensor that depends on the input has the batch as its first axis, and every operator treats the
entries of that axis alike and apart. One operator that is not known to keep it, and the graph stays as it was.
"""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, helper, numpy_helper

from interlock.artifacts.errors import BadCandidate
from interlock.artifacts.export.graph import constants, needed_for, prune, reads
from interlock.artifacts.export.runtime import ports_of
from interlock.artifacts.export.wiring import Array, Core, Wiring, feeds_for
from interlock.artifacts.opsets import opset

_ELEMENTWISE = frozenset(
    """Abs Acos Add And Asin Atan Cast Ceil Celu Clip Cos Cosh Div Dropout Elu Equal Erf Exp Floor Gelu Greater
    GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul
    Neg Not Or Pow PRelu Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Tan Tanh
    ThresholdedRelu Where Xor""".split()  # noqa: SIM905
)
_BATCH_FIRST = frozenset(
    """AveragePool BatchNormalization Conv ConvTranspose GlobalAveragePool GlobalMaxPool InstanceNormalization MaxPool
    LinearRegressor Normalizer Scaler TreeEnsembleRegressor""".split()  # noqa: SIM905
)
# The default of each operator's `axis`.
_ALONG_AXIS = {
    "ArgMax": 0, "ArgMin": 0, "Concat": 0, "Gather": 0, "LayerNormalization": -1, "LogSoftmax": -1,
    "LpNormalization": -1, "Softmax": -1, "Split": 0,
}  # fmt: skip
_RESHAPING = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")

Shapes = Mapping[str, tuple[int, ...]]


def free_batch(original: ModelProto, batch: int) -> ModelProto | None:
    """A copy that takes any number of rows where `original` takes `batch`."""
    model = ModelProto()
    model.CopyFrom(original)
    graph, fed = model.graph, {port.name for port in ports_of(model.graph)}
    inputs = [value for value in graph.input if value.name in fed]
    if not all(value.type.tensor_type.shape.dim for value in inputs):
        return None
    for value in inputs:
        value.type.tensor_type.shape.dim[0].dim_value = batch
    forget_shapes(model)
    shapes = _shapes(model)
    rows = set(fed)
    for node in graph.node:
        if node.op_type not in ("Shape", "Size") and reads(node) & rows:
            rows.update(node.output)
            if node.op_type in _RESHAPING and node.input[0] in rows and (shape := shapes.get(node.output[0])):
                name = f"{node.output[0]}/shape"
                graph.initializer.append(numpy_helper.from_array(np.array([-1, *shape[1:]], dtype=np.int64), name))
                node.CopyFrom(helper.make_node("Reshape", [node.input[0], name], node.output))
                shapes[name] = (len(shape),)
    prune(graph)
    alive = needed_for(graph, {output.name for output in graph.output})
    known = constants(graph)
    for node in (node for node in graph.node if reads(node) & rows):
        sized = all(name in shapes for name in node.input if name)
        keeps = all(shapes.get(name, ())[:1] == (batch,) and name in rows for name in alive.intersection(node.output))
        if not (sized and keeps and _treats_rows_apart(node, rows, shapes, known, opset(model))):
            return None
    if not all(output.name in rows for output in graph.output):
        return None
    for value in (value for value in graph.input if value.name in fed):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    model.ir_version = max(model.ir_version, 4)
    return model


def frozen_rows(core: Core, wiring: Wiring, x: Array, output: str) -> int:
    """How many rows the output has whatever the input has, if that is several; else 0."""
    if wiring.batch is not None:
        return 0
    alone = core.run(feeds_for(wiring, x[:1]))[output]
    try:
        frozen = core.run(feeds_for(wiring, x[:2]))[output].shape == alone.shape
    except BadCandidate:
        frozen = alone.ndim > 1
    return len(alone) if frozen and alone.ndim and len(alone) > 1 else 0


def forget_shapes(model: ModelProto) -> None:
    model.graph.ClearField("value_info")
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")


def _shapes(model: ModelProto) -> dict[str, tuple[int, ...]]:
    try:
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    except onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError:
        return {}
    shapes = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        kind = value.type.tensor_type
        if kind.HasField("shape") and all(size.dim_value > 0 for size in kind.shape.dim):
            shapes[value.name] = tuple(size.dim_value for size in kind.shape.dim)
    return shapes


def _treats_rows_apart(
    node: NodeProto, rows: set[str], shapes: Shapes, known: Mapping[str, onnx.TensorProto], version: int
) -> bool:
    kind, inputs = node.op_type, [name for name in node.input if name]
    settings = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    rank, result_rank = len(shapes[inputs[0]]), len(shapes.get(node.output[0], ()))

    def broadcasts(name: str) -> bool:
        shape = shapes[name]
        return len(shape) == result_rank if name in rows else len(shape) < result_rank or shape[0] == 1

    def spares_batch(position: int) -> bool:
        given = node.input[position] if position < len(node.input) else ""
        axes = numpy_helper.to_array(known[given]).ravel().tolist() if given in known else settings.get("axes", [])
        return bool(axes) and all(axis % rank for axis in axes)

    if kind in _ELEMENTWISE:
        return all(map(broadcasts, inputs))
    if not all(name in rows for name in inputs) if kind == "Concat" else rows.intersection(inputs[1:]):
        return False
    if kind == "Gemm":
        return not settings.get("transA") and all(map(broadcasts, inputs[2:]))
    if kind == "MatMul":
        return rank > 1 and len(shapes[inputs[1]]) <= 2
    if kind in _ALONG_AXIS:
        default = 1 if kind.endswith("Softmax") and version < 13 else _ALONG_AXIS[kind]
        return bool(settings.get("axis", default) % rank)
    if kind == "Transpose":
        return bool(settings.get("perm", [1])[0] == 0)
    if kind == "Slice":
        return spares_batch(3)
    if kind.startswith("Reduce"):
        return spares_batch(1)
    return kind in _BATCH_FIRST or (kind == "Reshape" and node.input[1] == f"{node.output[0]}/shape")

"""Refuses files that load, but that the runtime reads otherwise than the standard or the onnx library does."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping

import onnx
from onnx import helper

from interlock.artifacts import inlining, opsets
from interlock.gates.prover.builder import Tensor
from interlock.gates.prover.program import Unsupported

# Some kernels take any number but 0 as true, and others only 1.
_FLAGS = ("allowzero", "count_include_pad", "keepdims", "linear_before_reset", "noop_with_empty_axes")
# These change no result that the prover relies on, whatever their value.
_INERT = (
    *("activation_alpha", "activation_beta", "kernel_shape", "momentum", "multi_class"),
    *("nodes_hitrates", "nodes_hitrates_as_tensor", "nodes_missing_value_tracks_true", "replaced_value_int64"),
    *("round_mode", "saturate", "storage_order"),
)
_DEFAULTS = {"one_class": 0, "output_dtype": 0, "post_transform": b"NONE", "precision": 0, "stash_type": 1}


def opset(model: onnx.ModelProto) -> int:
    if len(versions := opsets.versions(model)) > 1:
        raise Unsupported(f"the opsets {sorted(versions)}, which the file imports together")
    return max(versions, default=1)


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    try:
        return inlining.inlined(model)
    except inlining.NotInlinable as error:
        raise Unsupported(str(error)) from None


def refuse_names_defined_twice(source: onnx.GraphProto, outer: Iterable[str]) -> None:
    """Which definition the runtime then uses is not specified."""
    stored = [*source.initializer, *(tensor.values for tensor in source.sparse_initializer)]
    made = (name for node in source.node for name in node.output if name)
    names = Counter([*outer, *(tensor.name for tensor in stored), *made])
    if twice := [name for name, count in names.items() if count > 1]:
        raise Unsupported(f"the name {twice[0]!r}, which the graph defines twice")


def refuse_odd_flags(node: onnx.NodeProto) -> None:
    for attribute in node.attribute:
        if attribute.name in _FLAGS and attribute.i not in (0, 1):
            raise Unsupported(f"{attribute.name} is {attribute.i}, and must be 0 or 1")


def refuse_unread_attributes(node: onnx.NodeProto, asked: Container[str]) -> None:
    """An attribute that the model of an operator never looked at, such as one of a later opset, may change anything."""
    for attribute in node.attribute:
        name = attribute.name
        if name not in asked and name not in _INERT and helper.get_attribute_value(attribute) != _DEFAULTS.get(name):
            raise Unsupported(f"the prover has no model of its attribute {name}")


def refuse_wrong_shapes(source: onnx.GraphProto, values: Mapping[str, Tensor], branch: bool) -> None:
    """Constant folding believes a declared shape."""
    read = Counter(name for node in source.node for name in node.input)
    # A model output's one reader is the cast that stands for the runner.
    for value in (*source.value_info, *(output for output in source.output if branch or read[output.name] > 1)):
        if value.name not in values or not value.type.tensor_type.HasField("shape"):
            continue
        actual = list(values[value.name].shape)
        declared = [dim.dim_value if dim.HasField("dim_value") else -1 for dim in value.type.tensor_type.shape.dim]
        if len(declared) != len(actual) or any(0 <= a != b for a, b in zip(declared, actual, strict=True)):
            raise Unsupported(f"the tensor {value.name!r}, which is declared as {declared} and is {actual} for one row")


def refuse_unfolded_halves(model: onnx.ModelProto) -> None:
    """What an input could override is not folded, and its cast to float16 may then be left out."""
    inputs = {value.name for value in model.graph.input}
    if model.ir_version >= 4 and any(tensor.name in inputs for tensor in model.graph.initializer):
        raise Unsupported("a constant cast to float16, in a file that lists weights among its inputs")

"""The table of ONNX operators that the prover models, and what each is given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from interlock.gates.prover.builder import Builder, Symbolic, Tensor
from interlock.gates.prover.program import Unsupported

_PASSING = (
    "Cast",
    "CastLike",
    "Dropout",
    "Expand",
    "Flatten",
    "Identity",
    "Reshape",
    "Slice",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
)
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}


@dataclass
class Graph:
    """The state of a lowering, by tensor name."""

    builder: Builder
    opset: int
    values: dict[str, Tensor] = field(default_factory=dict)
    producers: dict[str, onnx.NodeProto] = field(default_factory=dict)
    consumers: dict[str, list[onnx.NodeProto]] = field(default_factory=dict)


class Call:
    """One node, with its inputs' values."""

    def __init__(self, graph: Graph, node: onnx.NodeProto) -> None:
        self.graph, self.node, self.builder, self.op = graph, node, graph.builder, node.op_type
        self.inputs = [graph.values[name] for name in node.input if name]

    def has(self, index: int) -> bool:
        return index < len(self.node.input) and bool(self.node.input[index])

    def __getitem__(self, index: int) -> Tensor:
        return self.graph.values[self.node.input[index]]

    @property
    def x(self) -> Symbolic:
        return self.builder.symbolic(self[0])

    def constant(self, index: int, default: Any = None) -> NDArray[Any]:
        tensor = self[index] if self.has(index) or default is None else np.asarray(default)
        if isinstance(tensor, Symbolic):
            raise Unsupported(f"its input {self.node.input[index]!r} must be a constant")
        return tensor

    def attribute(self, name: str, default: Any = None) -> Any:
        for attribute in self.node.attribute:
            if attribute.name == name:
                value = helper.get_attribute_value(attribute)
                if isinstance(value, onnx.TensorProto):
                    return numpy_helper.to_array(value)
                return value.decode() if isinstance(value, bytes) else value
        return default

    def integers(self, name: str, index: int) -> list[int] | None:
        """A list that was an attribute in early opsets, and is an input in later ones."""
        values = self.constant(index).ravel().tolist() if self.has(index) else self.attribute(name)
        return None if values is None else [int(value) for value in values]

    def source(self, index: int, *ops: str) -> "Call | None":
        """The node that makes an input, if it is one of `ops`."""
        node = self.graph.producers.get(self.node.input[index])
        return Call(self.graph, node) if node is not None and node.op_type in ops else None

    def origin(self, index: int, *ops: str) -> "Call | None":
        """As `source`, but past any nodes that the optimiser may remove or move before it looks for a pattern."""
        node = self.graph.producers.get(self.node.input[index])
        if node is None:
            return None
        call = Call(self.graph, node)
        if call.op in ops:
            return call
        if call.op in _PASSING:
            return call.origin(0, *ops)
        if call.op in _NEUTRAL:
            for side in (0, 1):
                if same(call[1 - side], np.array(_NEUTRAL[call.op])):
                    return call.origin(side, *ops)
        return None


Operator = Callable[[Call], Tensor | list[Tensor]]
OPERATORS: dict[str, Operator] = {}
# These take constants too. Any other node of constants is left to the runtime.
MOVERS: set[str] = set()


def operator(*names: str, moves: bool = False) -> Callable[[Operator], Operator]:
    def register(function: Operator) -> Operator:
        OPERATORS.update(dict.fromkeys(names, function))
        MOVERS.update(names if moves else ())
        return function

    return register


def same(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors are certainly equal, once broadcast."""
    if isinstance(a, Symbolic) and isinstance(b, Symbolic):
        return a.shape == b.shape and np.array_equal(a.ids, b.ids)
    if isinstance(a, Symbolic) or isinstance(b, Symbolic):
        return False
    return (a.shape == b.shape or 1 in (a.size, b.size)) and bool((a == b).all())

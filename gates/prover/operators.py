"""The table of ONNX operators that the prover models, and what each is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from interlock.controller.runner import open_session
from interlock.gates.prover.builder import Builder, Symbolic, Tensor
from interlock.gates.prover.program import Unsupported


@dataclass
class Graph:
    """The state of a lowering, by tensor name."""

    builder: Builder
    model: onnx.ModelProto
    opset: int
    values: dict[str, Tensor] = field(default_factory=dict)
    producers: dict[str, onnx.NodeProto] = field(default_factory=dict)

    def run(self, node: onnx.NodeProto, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        """What the runtime makes of these inputs at one node."""
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        stored = [numpy_helper.from_array(array, name) for name, array in inputs.items()]
        alone = helper.make_graph([node], "alone", [], outputs, stored)
        single = helper.make_model(
            alone, opset_imports=self.model.opset_import, ir_version=max(self.model.ir_version, 4)
        )
        try:
            results = open_session(single.SerializeToString()).run(None, {})
        except Exception as error:  # The runtime's errors share no base class.
            raise Unsupported(f"ONNX Runtime cannot run it by itself ({error})") from error
        if not all(isinstance(result, np.ndarray) for result in results):
            raise Unsupported("its value is not a tensor")
        return list(results)


class Call:
    """One node, with its inputs' values. `asked` holds the attributes that its model has looked at."""

    def __init__(self, graph: Graph, node: onnx.NodeProto) -> None:
        self.graph, self.node, self.builder, self.op = graph, node, graph.builder, node.op_type
        self.inputs = [graph.values[name] for name in node.input if name]
        self.asked: set[str] = set()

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
        self.asked.add(name)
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

    def source(self, index: int, *ops: str) -> Call | None:
        """The node that makes an input, if it is one of `ops`."""
        node = self.graph.producers.get(self.node.input[index])
        return Call(self.graph, node) if node is not None and node.op_type in ops else None


# Several results come as a list, with None for one that has no model.
Operator = Callable[[Call], Tensor | Sequence[Tensor | None]]
OPERATORS: dict[str, Operator] = {}
# These compute nothing, so they take tensors of any type.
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

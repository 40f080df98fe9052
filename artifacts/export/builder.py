"""Writes the nodes that go around a model. It uses only operators whose form has not changed since opset 8."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import ModelProto, TensorProto, helper, numpy_helper

from interlock.artifacts.export.graph import nodes, prune, tensors
from interlock.artifacts.opsets import opset

DEFAULT_OPSET = 13


class Builder:
    def __init__(self) -> None:
        self.graph = onnx.GraphProto(name="model")
        self.opsets: dict[str, int] = {}
        self.ir_version = 4

    def input(self, name: str, batch: int | str, width: int) -> str:
        self.graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [batch, width]))
        return name

    def output(self, name: str, source: str, batch: int | str, width: int) -> None:
        self.graph.node.append(helper.make_node("Identity", [source], [name]))
        self.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [batch, width]))

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{kind.lower()}_{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def constant(self, values: ArrayLike, dtype: type = np.float32) -> str:
        name = f"constant_{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(values, dtype=dtype), name))
        return name

    def reshape(self, tensor: str, shape: Sequence[int]) -> str:
        return self.op("Reshape", tensor, self.constant(shape, np.int64))

    def columns(self, tensor: str, picks: Sequence[int], width: int) -> str:
        unchanged = list(picks) == list(range(width))
        return tensor if unchanged else self.op("Gather", tensor, self.constant(picks, np.int64), axis=1)

    def side_by_side(self, parts: Sequence[str]) -> str:
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=1)

    def cast(self, tensor: str, dtype: str) -> str:
        return self.op("Cast", tensor, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def fold(self, kind: str, parts: Sequence[str]) -> str:
        return reduce(lambda left, right: self.op(kind, left, right), parts)

    def mean(self, parts: Sequence[str]) -> str:
        return self.op("Div", self.fold("Add", parts), self.constant(len(parts)))

    def include(self, model: ModelProto, prefix: str, feeds: dict[str, str]) -> None:
        """Each of the model's tensors is then `prefix` and its name. All that are included must have one opset."""
        used = {"" if node.domain == "ai.onnx" else node.domain for node in nodes(model)} | {""}
        self.opsets |= {domain: version for domain in sorted(used) if (version := opset(model, domain))}
        self.ir_version = max(self.ir_version, model.ir_version)
        # ONNX renames a subgraph before it has listed the stored tensors that the subgraph may read from outside.
        stored = {tensor.name: prefix + tensor.name for tensor in tensors(model) if tensor.name}
        graph = onnx.compose.add_prefix_graph(model.graph, prefix, name_map=stored)
        self.graph.node.extend(helper.make_node("Identity", [fed], [prefix + name]) for name, fed in feeds.items())
        self.graph.node.extend(graph.node)
        self.graph.initializer.extend(graph.initializer)
        self.graph.sparse_initializer.extend(graph.sparse_initializer)

    def model(self) -> ModelProto:
        prune(self.graph)
        opsets = [helper.make_opsetid(*entry) for entry in ({"": DEFAULT_OPSET} | self.opsets).items()]
        return helper.make_model(
            self.graph, opset_imports=opsets, ir_version=self.ir_version, producer_name="interlock"
        )

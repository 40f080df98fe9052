"""Turns an ONNX graph into a Program for one row of input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from interlock.controller.runner import ModelError, open_session
from interlock.gates.prover import forms, ops_layers, ops_math, ops_ml, ops_quantised, ops_shape  # noqa: F401
from interlock.gates.prover.builder import Builder, Symbolic, Tensor, rearranged
from interlock.gates.prover.operators import MOVERS, OPERATORS, Call, Graph
from interlock.gates.prover.program import Ids, Program, Unsupported

_ONNX_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")
_TAKE_BYTES = ("Cast", "Clip", "DequantizeLinear", "MatMulInteger", "MaxPool", "QLinearMatMul", "QuantizeLinear")
_RANDOM = ("Bernoulli", "Dropout", "Multinomial", "RandomNormal", "RandomUniform")


@dataclass(frozen=True)
class Lowered:
    """`outputs` holds each output tensor's variables, flattened. `computed` holds what each node makes."""

    program: Program
    outputs: Mapping[str, Ids]
    computed: Mapping[str, Symbolic]


def input_shapes(model: onnx.ModelProto) -> dict[str, tuple[int, ...]]:
    """The true inputs, with every open dimension set to 1."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return {
        value.name: tuple(max(dim.dim_value, 1) for dim in value.type.tensor_type.shape.dim)
        for value in model.graph.input
        if value.name not in weights
    }


def lower(
    model: onnx.ModelProto, inputs: Mapping[str, tuple[int, ...]], outputs: Sequence[str], machine: bool
) -> Lowered:
    """The Program's inputs are `inputs`, flattened in order. Raises Unsupported only for what feeds `outputs`."""
    model = forms.inlined(model)
    sizes = [int(np.prod(shape)) for shape in inputs.values()]
    builder = Builder(sum(sizes), machine)
    types = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
    graph = Graph(builder, forms.opset(model))
    for (name, shape), stop, size in zip(inputs.items(), np.cumsum(sizes), sizes, strict=True):
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(types[name]))
        graph.values[name] = Symbolic(np.arange(stop - size, stop).reshape(shape), dtype)
    _lower_graph(model, model.graph, graph, outputs)
    variables = {name: builder.symbolic(graph.values[name]).ids.ravel() for name in outputs}
    computed = {n: t for n, t in graph.values.items() if n in graph.producers and isinstance(t, Symbolic)}
    return Lowered(builder.program().only(np.concatenate(list(variables.values()))), variables, computed)


def _lower_graph(model: onnx.ModelProto, source: onnx.GraphProto, graph: Graph, outputs: Sequence[str]) -> None:
    forms.refuse_names_defined_twice(source, graph.values)
    graph.values.update({tensor.name: numpy_helper.to_array(tensor) for tensor in source.initializer})
    for node in source.node:
        graph.producers.update(dict.fromkeys(node.output, node))
        for name in node.input:
            graph.consumers.setdefault(name, []).append(node)
    for node in _feeding(source, outputs):
        label = graph.builder.label = f"{node.op_type} {node.name!r}" if node.name else node.op_type
        try:
            with np.errstate(all="ignore"):
                results = _lower_node(model, node, graph)
        except Unsupported as error:
            raise Unsupported(f"{label}: {error}") from None
        except (ValueError, IndexError, KeyError) as error:
            raise Unsupported(f"{label}: this form of it cannot be read ({error})") from error
        graph.values.update(zip(node.output, results, strict=False))
    if missing := [name for name in outputs if name not in graph.values]:
        raise Unsupported(f"the output {missing[0]!r} has no model in the prover")
    if graph.builder.machine:
        forms.refuse_wrong_shapes(source, graph.values, branch=source is not model.graph)


def _reads(node: onnx.NodeProto) -> list[str]:
    inner = (name for attribute in node.attribute for child in attribute.g.node for name in _reads(child))
    return [*filter(None, node.input), *inner]


def _feeding(source: onnx.GraphProto, outputs: Sequence[str]) -> list[onnx.NodeProto]:
    """The nodes behind `outputs`, each after those that it reads: the runtime accepts them in any order."""
    producer = {name: index for index, node in enumerate(source.node) for name in node.output}
    order, seen = [], set()
    pending = [(producer[name], False) for name in outputs if name in producer]
    while pending:
        index, ready = pending.pop()
        if ready:
            order.append(source.node[index])
        elif index not in seen:
            seen.add(index)
            pending.append((index, True))
            pending.extend((producer[name], False) for name in _reads(source.node[index]) if name in producer)
    return order


def _lower_node(model: onnx.ModelProto, node: onnx.NodeProto, graph: Graph) -> Sequence[Tensor]:
    if missing := [name for name in node.input if name and name not in graph.values]:
        raise Unsupported(f"its input {missing[0]!r} has no model in the prover")
    call = Call(graph, node)
    known = node.domain in _ONNX_DOMAINS
    if known and node.op_type == "If":
        return _if(model, call)
    forms.refuse_odd_flags(node)
    varies = any(isinstance(tensor, Symbolic) for tensor in call.inputs)
    # The runtime may keep the result of half-precision arithmetic unrounded, on constants too.
    if graph.builder.machine and node.op_type not in (*_TAKE_BYTES, "CastLike"):
        varies = varies or any(tensor.dtype == np.float16 for tensor in call.inputs)
    may_be_random = node.op_type.startswith(_RANDOM) or any(attribute.HasField("g") for attribute in node.attribute)
    if known and not varies and node.op_type not in MOVERS and not may_be_random:
        return _fold(model, call)
    if not known or node.op_type not in OPERATORS:
        raise Unsupported("the prover has no model of this operator")
    wraps = any(t.dtype.kind == "u" or (t.dtype.kind == "i" and t.dtype.itemsize < 4) for t in call.inputs)
    if wraps and node.op_type not in MOVERS and node.op_type not in _TAKE_BYTES:
        raise Unsupported("arithmetic on short or unsigned integers")
    result = OPERATORS[node.op_type](call)
    return result if isinstance(result, list) else [result]


def _if(model: onnx.ModelProto, call: Call) -> Sequence[Tensor]:
    def results(side: str) -> list[Tensor]:
        branch, graph = call.attribute(side), call.graph
        names = [value.name for value in branch.output]
        scope = replace(graph, values=dict(graph.values), producers=dict(graph.producers))
        _lower_graph(model, branch, scope, names)
        return [scope.values[name] for name in names]

    label, condition = call.builder.label, rearranged(call[0], lambda a: a.reshape(()))
    if not isinstance(condition, Symbolic):
        return results("then_branch" if condition else "else_branch")
    pairs = list(zip(results("then_branch"), results("else_branch"), strict=True))
    if any(a.shape != b.shape for a, b in pairs):
        raise Unsupported("its branches give different shapes")
    call.builder.label = label
    return [call.builder.select(condition, a, b) for a, b in pairs]


def _fold(model: onnx.ModelProto, call: Call) -> list[Tensor]:
    """Constants are computed by the runtime itself, as they are when it loads the file."""
    node, values = call.node, call.graph.values
    constants: dict[str, Any] = {name: values[name] for name in node.input if name}
    graph = helper.make_graph(
        [node],
        "constant",
        [],
        [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    single = helper.make_model(graph, opset_imports=model.opset_import, ir_version=max(model.ir_version, 4))
    try:
        results = open_session(single.SerializeToString()).run(None, {})
    except (ModelError, RuntimeError) as error:
        raise Unsupported(f"its constant value cannot be computed ({error})") from error
    if not all(isinstance(result, np.ndarray) for result in results):
        raise Unsupported("its value is not a tensor")
    return list(results)

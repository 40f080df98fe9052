"""Turns an ONNX graph into a Program for one row of input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from interlock.gates.prover import (  # noqa: F401 (each ops module fills OPERATORS)
    forms,
    ops_decisions,
    ops_math,
    ops_ml,
    ops_norms,
    ops_products,
    ops_quantised,
    ops_recurrent,
    ops_reductions,
    ops_shape,
)
from interlock.gates.prover.builder import Builder, Symbolic, Tensor, rearranged
from interlock.gates.prover.operators import MOVERS, OPERATORS, Call, Graph
from interlock.gates.prover.program import Ids, Program, Unsupported

_ONNX_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")
_TAKE_BYTES = ("Cast", "Clip", "DequantizeLinear", "MatMulInteger", "MaxPool", "QLinearMatMul", "QuantizeLinear")
_READ_AT_ONCE = ("Constant", "Identity", "Shape")
_RANDOM = ("Bernoulli", "Dropout", "Multinomial", "RandomNormal", "RandomUniform")


@dataclass(frozen=True)
class Lowered:
    """`outputs` holds each output tensor's variables, flattened. `computed` holds what each node makes."""

    program: Program
    outputs: Mapping[str, Ids]
    computed: Mapping[str, Tensor]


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
    graph = Graph(builder, model, forms.opset(model))
    for (name, shape), stop, size in zip(inputs.items(), np.cumsum(sizes), sizes, strict=True):
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(types[name]))
        graph.values[name] = Symbolic(np.arange(stop - size, stop).reshape(shape), dtype)
    _lower_graph(model.graph, graph, outputs)
    variables = {name: builder.symbolic(graph.values[name]).ids.ravel() for name in outputs}
    computed = {name: tensor for name, tensor in graph.values.items() if name in graph.producers}
    return Lowered(builder.program().only(np.concatenate(list(variables.values()))), variables, computed)


def _lower_graph(source: onnx.GraphProto, graph: Graph, outputs: Sequence[str]) -> None:
    forms.refuse_names_defined_twice(source, graph.values)
    graph.values.update({tensor.name: numpy_helper.to_array(tensor) for tensor in source.initializer})
    graph.producers.update({name: node for node in source.node for name in node.output})
    for node in _feeding(source, outputs):
        label = graph.builder.label = f"{node.op_type} {node.name!r}" if node.name else node.op_type
        try:
            with np.errstate(all="ignore"):
                results = _lower_node(node, graph)
        except Unsupported as error:
            raise Unsupported(f"{label}: {error}") from None
        except (ValueError, LookupError, ZeroDivisionError) as error:
            raise Unsupported(f"{label}: this form of it cannot be read ({error})") from error
        graph.values.update({name: each for name, each in zip(node.output, results, strict=False) if each is not None})
    if missing := [name for name in outputs if name not in graph.values]:
        raise Unsupported(f"the output {missing[0]!r} has no model in the prover")
    if graph.builder.machine:
        forms.refuse_wrong_shapes(source, graph.values, branch=source is not graph.model.graph)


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


def _lower_node(node: onnx.NodeProto, graph: Graph) -> Sequence[Tensor | None]:
    if missing := [name for name in node.input if name and name not in graph.values]:
        raise Unsupported(f"its input {missing[0]!r} has no model in the prover")
    call, op = Call(_with_halves_rounded(graph, node), node), node.op_type
    known = node.domain in _ONNX_DOMAINS
    if known and op == "If":
        return _if(call)
    forms.refuse_odd_flags(node)
    varies = any(isinstance(tensor, Symbolic) for tensor in call.inputs)
    # The runtime may keep the result of half-precision arithmetic unrounded, on constants too.
    if graph.builder.machine and op not in (*_TAKE_BYTES, *MOVERS, "CastLike"):
        varies = varies or any(tensor.dtype == np.float16 for tensor in call.inputs)
    may_be_random = op.startswith(_RANDOM) or any(attribute.HasField("g") for attribute in node.attribute)
    if known and not varies and op not in _READ_AT_ONCE and not may_be_random:
        results = graph.run(node, {name: call.constant(index) for index, name in enumerate(node.input) if name})
        if graph.builder.machine and op not in MOVERS and any(result.dtype == np.float16 for result in results):
            forms.refuse_unfolded_halves(graph.model)
        return results
    if not known or op not in OPERATORS:
        raise Unsupported("the prover has no model of this operator")
    wraps = any(t.dtype.kind == "u" or (t.dtype.kind == "i" and t.dtype.itemsize < 4) for t in call.inputs)
    if wraps and op not in MOVERS and op not in _TAKE_BYTES:
        raise Unsupported("arithmetic on short or unsigned integers")
    result = OPERATORS[op](call)
    if op not in MOVERS:
        forms.refuse_unread_attributes(node, call.asked)
    return result if isinstance(result, Sequence) else [result]


def _with_halves_rounded(graph: Graph, node: onnx.NodeProto) -> Graph:
    """The runtime may hand a float16 tensor to one reader rounded, and to the next as the float32 that it computed."""
    tensors = {name: graph.values[name] for name in node.input if name and graph.builder.machine}
    halves = {name: t for name, t in tensors.items() if isinstance(t, Symbolic) and t.dtype == np.float16}
    if not halves:
        return graph
    rounded = {name: graph.builder.rounded(tensor) for name, tensor in halves.items()}
    # Patterns rest on two nodes reading one value, so they are off here.
    return replace(graph, values=graph.values | rounded, producers={})


def _if(call: Call) -> Sequence[Tensor]:
    def results(side: str) -> list[Tensor]:
        branch, graph = call.attribute(side), call.graph
        names = [value.name for value in branch.output]
        scope = replace(graph, values=dict(graph.values), producers=dict(graph.producers))
        _lower_graph(branch, scope, names)
        return [scope.values[name] for name in names]

    label, condition = call.builder.label, rearranged(call[0], lambda a: a.reshape(()))
    if not isinstance(condition, Symbolic):
        return results("then_branch" if condition else "else_branch")
    pairs = list(zip(results("then_branch"), results("else_branch"), strict=True))
    if any(a.shape != b.shape for a, b in pairs):
        raise Unsupported("its branches give different shapes")
    call.builder.label = label
    return [call.builder.select(condition, a, b) for a, b in pairs]

"""Comparisons, choices, rounding and casts."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from onnx import helper

from interlock.gates.prover import program as p
from interlock.gates.prover.builder import Symbolic, Tensor
from interlock.gates.prover.operators import OPERATORS, Call, Graph, operator, same
from interlock.gates.prover.program import Unsupported

_GUARDED = ("Add", "Sub", "Mul", "Div", "Neg", "Pow", "Exp", "Log", "Sqrt", "Reciprocal")
_GUARDED_DEPTH = 4
_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")


@operator(*_COMPARISONS)
def _compare(call: Call) -> Tensor:
    larger, smaller = (call[0], call[1]) if call.op.startswith("Greater") else (call[1], call[0])
    return call.builder.greater(larger, smaller, or_equal=call.op.endswith("Equal"))


@operator("Equal", "Xor")
def _equal(call: Call) -> Tensor:
    equal = call.builder.equal(call[0], call[1])
    return equal if call.op == "Equal" else call.builder.negation(equal)


@operator("Not")
def _not(call: Call) -> Tensor:
    return call.builder.negation(call.x)


@operator("IsNaN")
def _is_nan(call: Call) -> Tensor:
    return call.builder.map(p.IS_NAN, [call.x], np.dtype(bool))


@operator("IsInf")
def _is_infinite(call: Call) -> Tensor:
    b, top = call.builder, np.array(call.builder.precision(call.x.dtype).top)
    above = b.greater(call.x, top) if call.attribute("detect_positive", 1) else np.zeros(call.x.shape, dtype=bool)
    return b.extreme(p.MAXIMUM, above, b.greater(-top, call.x)) if call.attribute("detect_negative", 1) else above


@operator("Sign")
def _sign(call: Call) -> Tensor:
    b, zero = call.builder, np.array(0.0)
    sign = Symbolic(b.add(b.greater(call.x, zero), b.greater(zero, call.x), -1.0, exact=True).ids, call.x.dtype)
    return b.add(sign, b.noise(call.x, 0.0))  # The noise is zero, and carries NaN through.


@operator("Where")
def _where(call: Call) -> Tensor:
    b = call.builder
    if test := call.source(0, *_COMPARISONS):
        larger, smaller = (test[0], test[1]) if test.op.startswith("Greater") else (test[1], test[0])
        for kind, pair in ((p.MAXIMUM, (larger, smaller)), (p.MINIMUM, (smaller, larger))):
            if same(call[1], pair[0]) and same(call[2], pair[1]):
                shape = np.broadcast_shapes(*(tensor.shape for tensor in call.inputs))
                return Symbolic(np.broadcast_to(b.extreme(kind, call[1], call[2]).ids, shape), call[1].dtype)
        # Each branch matters only on its own side of a comparison with a constant, as in where(d > 0.1, 1 / d, 0).
        for side, name in enumerate(test.node.input):
            if isinstance(tested := test[side], Symbolic) and not isinstance(edge := test[1 - side], Symbolic):
                kinds = (p.MAXIMUM, p.MINIMUM) if tested is larger else (p.MINIMUM, p.MAXIMUM)
                branches = (
                    _recomputed(call.graph, branch, name, b.extreme(kind, tested, edge), _GUARDED_DEPTH)
                    for branch, kind in zip(call.node.input[1:], kinds, strict=True)
                )
                return b.select(call[0], *branches)
    if (test := call.source(0, "IsNaN")) and same(test[0], call[2]):
        return b.map(p.SELECT, [b.symbolic(tensor) for tensor in call.inputs], call[1].dtype, (1.0,))
    return b.select(call[0], call[1], call[2])


def _recomputed(graph: Graph, name: str, changed: str, value: Symbolic, depth: int) -> Tensor:
    """The tensor `name`, with `value` for `changed` in the element-wise operators just before it."""
    node = graph.producers.get(name)
    if name == changed:
        return value
    if node is None or not depth or node.op_type not in _GUARDED:
        return graph.values[name]
    inputs = {source: _recomputed(graph, source, changed, value, depth - 1) for source in node.input}
    if all(tensor is graph.values[source] for source, tensor in inputs.items()):
        return graph.values[name]
    result = OPERATORS[node.op_type](Call(replace(graph, values=graph.values | inputs, producers={}), node))
    assert not isinstance(result, Sequence)
    return result


@operator("Floor", "Ceil", "Round")
def _round(call: Call) -> Tensor:
    reach = {"Floor": (-1.0, 0.0), "Ceil": (0.0, 1.0), "Round": (-0.5, 0.5)}[call.op]
    return call.builder.map(p.ROUND, [call.x], call.x.dtype, reach)


@operator("Cast", "CastLike")
def _cast(call: Call) -> Tensor:
    b = call.builder
    dtype = call[1].dtype if call.op == "CastLike" else np.dtype(helper.tensor_dtype_to_np_dtype(call.attribute("to")))
    if dtype.kind == "O":
        raise Unsupported("a cast to text")
    if not isinstance(source := call[0], Symbolic):
        return source.astype(dtype)
    x = Symbolic(source.ids, dtype)
    if dtype.kind == "b" and source.dtype.kind != "b":
        return b.negation(b.equal(source, np.array(0.0)))
    if source.dtype.kind == "b" or (source.dtype.kind == dtype.kind and np.can_cast(source.dtype, dtype)):
        return x
    if source.dtype.kind in "iu" and dtype in (np.int32, np.int64):
        return b.affine(x, 1.0, 0.0, 0)  # A node of its own, which marks where the value may wrap.
    if dtype in (np.int32, np.int64):
        down = b.map(p.ROUND, [b.clip(source, 0.0, np.inf)], dtype, (-1.0, 0.0))
        return b.add(down, b.map(p.ROUND, [b.clip(source, -np.inf, 0.0)], dtype, (0.0, 1.0)))
    if dtype.kind == "f":
        # From float64 to float16 may go by way of float32.
        return b.rounded(x, 2 if source.dtype == np.float64 and dtype == np.float16 else 1)
    raise Unsupported(f"a cast from {source.dtype} to {dtype}")

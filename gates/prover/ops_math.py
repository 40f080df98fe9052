"""Element-wise operators and reductions."""

from dataclasses import replace
from functools import reduce

import numpy as np
from onnx import helper

from interlock.gates.prover import curves
from interlock.gates.prover import program as p
from interlock.gates.prover.builder import Builder, Symbolic, Tensor, rearranged
from interlock.gates.prover.operators import OPERATORS, Call, Graph, operator, same
from interlock.gates.prover.ops_layers import exponentials, refuse_bias_of_another_scale, spelled_out_norm
from interlock.gates.prover.program import Unsupported

_CURVES = {
    "Atan": curves.ATAN,
    "Cos": curves.COS,
    "Erf": curves.ERF,
    "Exp": curves.EXP,
    "Log": curves.LOG,
    "Reciprocal": curves.RECIPROCAL,
    "Sigmoid": curves.SIGMOID,
    "Sin": curves.SIN,
    "Softplus": curves.SOFTPLUS,
    "Softsign": curves.SOFTSIGN,
    "Sqrt": curves.SQRT,
}
_GUARDED = ("Add", "Sub", "Mul", "Div", "Neg", "Pow", "Exp", "Log", "Sqrt", "Reciprocal")
_GUARDED_DEPTH = 4
_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")


@operator(*_CURVES)
def _curve(call: Call) -> Tensor:
    return call.builder.curve(_CURVES[call.op], call.x)


@operator("Tanh")
def _tanh(call: Call) -> Tensor:
    # Scaled, then raised by one: this may be a spelled-out Gelu, which the runtime fuses with constants of its own.
    raised = any(node.op_type == "Add" for node in call.graph.consumers.get(call.node.output[0], ()))
    return call.builder.curve(curves.TANH, call.x, widen=64 if raised and call.source(0, "Mul") else 1)


@operator("Tan")
def _tan(call: Call) -> Tensor:
    return call.builder.divide(call.builder.curve(curves.SIN, call.x), call.builder.curve(curves.COS, call.x))


@operator("Elu", "Selu", "Celu")
def _elu(call: Call) -> Tensor:
    b, alpha = call.builder, call.attribute("alpha", 1.6732632 if call.op == "Selu" else 1.0)
    if alpha <= 0:
        raise Unsupported("an alpha that is not positive")
    if call.op == "Celu":
        return b.affine(b.curve(curves.ELU, b.affine(call.x, 1 / alpha, 0.0, 2), 1.0), alpha, 0.0, 2)
    y = b.curve(curves.ELU, call.x, alpha, widen=max(alpha, 1.0))
    return b.affine(y, call.attribute("gamma", 1.050701), 0.0, 4) if call.op == "Selu" else y


@operator("Gelu")
def _gelu(call: Call) -> Tensor:
    b, x = call.builder, call.x
    if call.attribute("approximate", "none") == "none":
        return b.curve(curves.GELU, x)
    cubic = b.multiply(x, b.affine(b.curve(curves.SQUARE, x), 0.044715, 1.0, 4))
    return b.multiply(x, b.affine(b.curve(curves.TANH, b.affine(cubic, np.sqrt(2 / np.pi), 0.0, 4)), 0.5, 0.5, 4))


@operator("Swish")
def _swish(call: Call) -> Tensor:
    b = call.builder
    return b.multiply(call.x, b.curve(curves.SIGMOID, b.affine(call.x, call.attribute("alpha", 1.0), 0.0)))


@operator("Mish")
def _mish(call: Call) -> Tensor:
    b = call.builder
    return b.multiply(call.x, b.curve(curves.TANH, b.curve(curves.SOFTPLUS, call.x)))


@operator("HardSigmoid", "HardSwish")
def _hard_sigmoid(call: Call) -> Tensor:
    b, alpha = call.builder, 1 / 6 if call.op == "HardSwish" else call.attribute("alpha", 0.2)
    gate = b.clip(b.affine(call.x, alpha, call.attribute("beta", 0.5), 4), 0.0, 1.0)
    return b.multiply(call.x, gate) if call.op == "HardSwish" else gate


@operator("Relu", "LeakyRelu", "PRelu", "Abs")
def _leaky(call: Call) -> Tensor:
    slopes = {"Relu": 0.0, "Abs": -1.0, "LeakyRelu": call.attribute("alpha", float(np.float32(0.01)))}
    slope = call.constant(1) if call.op == "PRelu" else np.array(slopes[call.op])
    if call.op != "Relu" and not slope.all():
        # Zero times minus infinity is NaN, which a plain Relu never gives.
        return call.builder.map(p.KINK, [call.x], call.x.dtype, (0.0, slope, 1.0), relative=1)
    return call.builder.leaky(call.x, slope)


@operator("Clip")
def _clip(call: Call) -> Tensor:
    b = call.builder
    low = call[1] if call.has(1) else np.array(call.attribute("min", -np.inf))
    high = call[2] if call.has(2) else np.array(call.attribute("max", np.inf))
    return b.extreme(p.MINIMUM, b.extreme(p.MAXIMUM, call.x, low), high)


@operator("Max", "Min", "And", "Or")
def _extreme(call: Call) -> Tensor:
    kind = p.MAXIMUM if call.op in ("Max", "Or") else p.MINIMUM
    return reduce(lambda a, b: call.builder.extreme(kind, a, b), call.inputs)


@operator("Neg")
def _negative(call: Call) -> Tensor:
    return call.builder.affine(call.x, -1.0, 0.0)


@operator("Add", "Sub")
def _add(call: Call) -> Tensor:
    for side in (0, 1):
        if product := call.origin(side, "MatMul", "Gemm", "Conv"):
            refuse_bias_of_another_scale(product, call.origin(1 - side, "DequantizeLinear"))
    return call.builder.add(call[0], call[1], -1.0 if call.op == "Sub" else 1.0)


@operator("Sum", "Mean")
def _sum(call: Call) -> Tensor | list[Tensor]:
    b = call.builder
    if call.op == "Sum" and len(call.inputs) == 2:
        return _add(call)
    stacked = b.joined(call.inputs, lambda parts: np.stack(np.broadcast_arrays(*parts), axis=-1))
    return b.total(b.symbolic(stacked), 1 / len(call.inputs) if call.op == "Mean" else 1.0)


@operator("Mul")
def _multiply(call: Call) -> Tensor:
    for side in (0, 1):
        if (gate := call.source(side, "Sigmoid")) and same(gate[0], call[1 - side]):
            return call.builder.curve(curves.SILU, gate.x)
    return call.builder.multiply(call[0], call[1])


@operator("Div")
def _divide(call: Call) -> Tensor:
    return spelled_out_norm(call) or call.builder.divide(call[0], call[1])


@operator("Pow")
def _power(call: Call) -> Tensor:
    b, exponents = call.builder, call[1]
    whole = not isinstance(exponents, Symbolic) and any((exponents == each).all() for each in range(1, 65))
    if call.x.dtype.kind != "f" and not whole:
        raise Unsupported("a power of integers, which the runtime truncates")
    if isinstance(exponents, Symbolic) or len(np.unique(exponents)) > 1 or exponents.size > call.x.ids.size:
        return b.curve(curves.EXP, b.multiply(b.curve(curves.LOG, call.x), exponents))
    exponent = float(exponents.flat[0])
    x = Symbolic(np.broadcast_arrays(call.x.ids, exponents)[0], call.x.dtype)
    if abs(exponent) == 0.5:
        result = b.curve(curves.SQRT, x)
    elif exponent.is_integer() and 1 <= abs(exponent) <= 64:
        result = _whole_power(b, x, int(abs(exponent)))
    else:
        return b.curve(curves.EXP, b.affine(b.curve(curves.LOG, x), exponent, 0.0, 2))
    return b.curve(curves.RECIPROCAL, result) if exponent < 0 else result


def _whole_power(b: Builder, x: Symbolic, exponent: int) -> Symbolic:
    if exponent == 1:
        return x
    square = b.curve(curves.SQUARE, _whole_power(b, x, exponent // 2))
    return b.multiply(square, x) if exponent % 2 else square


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
    assert not isinstance(result, list)
    return result


@operator("Floor", "Ceil", "Round")
def _round(call: Call) -> Tensor:
    reach = {"Floor": (-1.0, 0.0), "Ceil": (0.0, 1.0), "Round": (-0.5, 0.5)}[call.op]
    return call.builder.map(p.ROUND, [call.x], call.x.dtype, reach)


@operator("Cast", "CastLike")
def _cast(call: Call) -> Tensor:
    b = call.builder
    dtype = call[1].dtype if call.op == "CastLike" else np.dtype(helper.tensor_dtype_to_np_dtype(call.attribute("to")))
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
        ids = b.linear(x.ids.reshape(-1, 1), [[[1.0]]], 0.0, dtype, 1) if b.machine else x.ids
        return Symbolic(ids.reshape(x.shape), dtype)
    raise Unsupported(f"a cast from {source.dtype} to {dtype}")


@operator("CumSum")
def _cumulative(call: Call) -> Tensor:
    axis = int(call.constant(1).item())
    ids = np.moveaxis(call.x.ids, axis, -1)
    weights = np.triu(np.ones((ids.shape[-1],) * 2), call.attribute("exclusive", 0))
    weights = weights.T if call.attribute("reverse", 0) else weights
    sums = call.builder.product(ids.reshape(-1, ids.shape[-1]), weights[None], call.x.dtype)
    return Symbolic(np.moveaxis(sums.reshape(ids.shape), -1, axis), call.x.dtype)


@operator(*(f"Reduce{name}" for name in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp")))
def _reduce(call: Call) -> Tensor:
    b, x, name = call.builder, call.x, call.op.removeprefix("Reduce")
    listed = call.integers("axes", 1)
    if not listed and call.attribute("noop_with_empty_axes", 0):
        if name in ("L1", "L2", "SumSquare"):
            raise Unsupported("a norm over no axes")
        return x
    if x.dtype.kind != "f" and name not in ("Sum", "Max", "Min"):
        raise Unsupported("this reduction of integers")
    axes = sorted(axis % x.ids.ndim for axis in listed or range(x.ids.ndim))
    moved = np.moveaxis(x.ids, axes, range(-len(axes), 0))
    x = Symbolic(moved.reshape(*moved.shape[: moved.ndim - len(axes)], -1), x.dtype)
    result: Tensor
    if name in ("Max", "Min"):
        result = b.extreme_of(p.MAXIMUM if name == "Max" else p.MINIMUM, x)
    elif name == "Prod":
        # In another order the partial products are no larger than that of the factors above one.
        factors = (x, b.clip(b.leaky(x, -1.0), 1.0, np.inf))
        product, reach = (reduce(b.multiply, _columns(each, -1)) for each in factors)
        result = b.add(product, b.noise(reach, x.shape[-1] * b.precision(x.dtype).tiny))
    elif name == "LogSumExp":
        peak, _, _, total = exponentials(b, x)
        result = b.add(peak, b.curve(curves.LOG, total))
    elif name in ("L2", "SumSquare"):
        result = b.total(b.curve(curves.SQUARE, x))
        result = b.curve(curves.SQRT, result) if name == "L2" else result
    else:
        result = b.total(b.leaky(x, -1.0) if name == "L1" else x, 1 / x.shape[-1] if name == "Mean" else 1.0)
    return rearranged(result, lambda a: np.expand_dims(a, axes)) if call.attribute("keepdims", 1) else result


def _columns(x: Symbolic, axis: int) -> list[Symbolic]:
    return [Symbolic(np.asarray(ids), x.dtype) for ids in np.moveaxis(x.ids, axis, 0)]


@operator("ArgMax", "ArgMin")
def _index_of_extreme(call: Call) -> Tensor:
    b, axis, most = call.builder, call.attribute("axis", 0), call.op == "ArgMax"
    columns = _columns(call.x, axis)
    best, last = columns[0], bool(call.attribute("select_last_index", 0))
    index: Tensor = np.zeros(best.shape, dtype=np.int64)
    for position, column in enumerate(columns[1:], start=1):
        wins = b.greater(column, best, last) if most else b.greater(best, column, last)
        index = b.select(wins, np.array(position), index)
        best = b.extreme(p.MAXIMUM if most else p.MINIMUM, column, best)
    return rearranged(index, lambda a: np.expand_dims(a, axis)) if call.attribute("keepdims", 1) else index

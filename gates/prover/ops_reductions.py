"""Sums, products and extremes along axes."""

from functools import reduce

import numpy as np

from interlock.gates.prover import curves
from interlock.gates.prover import program as p
from interlock.gates.prover.builder import Symbolic, Tensor, rearranged
from interlock.gates.prover.operators import Call, operator
from interlock.gates.prover.ops_norms import exponentials
from interlock.gates.prover.program import Unsupported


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
    listed, keep = call.integers("axes", 1), call.attribute("keepdims", 1)
    if call.attribute("noop_with_empty_axes", 0) and not listed:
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
    elif name == "LogSumExp" and b.machine and x.dtype != np.float32:
        # The runtime may run the standard's formula, which overflows.
        result = b.curve(curves.LOG, b.total(b.curve(curves.EXP, x)))
    elif name == "LogSumExp":
        peak, _, _, total = exponentials(b, x)
        result = b.add(peak, b.curve(curves.LOG, total))
    elif name in ("L2", "SumSquare"):
        result = b.total(b.curve(curves.SQUARE, x))
        result = b.curve(curves.SQRT, result) if name == "L2" else result
    else:
        result = b.total(b.leaky(x, -1.0) if name == "L1" else x, 1 / x.shape[-1] if name == "Mean" else 1.0)
    return rearranged(result, lambda a: np.expand_dims(a, tuple(axes))) if keep else result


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

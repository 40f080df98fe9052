"""Normalisation and softmax."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from interlock.gates.prover import curves
from interlock.gates.prover import program as p
from interlock.gates.prover.builder import SPARE_ROUNDINGS, Builder, Symbolic, Tensor, rearranged
from interlock.gates.prover.operators import Call, operator, same
from interlock.gates.prover.program import Unsupported


@operator("BatchNormalization")
def _batch_norm(call: Call) -> Tensor:
    if call.attribute("training_mode", 0) or len(call.node.output) > 1:
        raise Unsupported("batch normalisation in training mode")
    if not call.attribute("spatial", 1):
        raise Unsupported("batch normalisation that is not spatial")
    b, shape = call.builder, (-1, *[1] * (call.x.ids.ndim - 2))
    scale, shift, mean, variance = (call.constant(i).astype(np.float64).reshape(shape) for i in range(1, 5))
    # In two steps, so that the error counts the mean's size as well as the shift's.
    centred = b.affine(call.x, 1.0, -mean, SPARE_ROUNDINGS)
    return b.affine(centred, scale / np.sqrt(variance + call.attribute("epsilon", 1e-5)), shift, SPARE_ROUNDINGS)


def _normalised(b: Builder, x: Symbolic, epsilon: float, centre: bool = True) -> Symbolic:
    """Over the last axis. The kernel's running mean is off by a few roundings of the row's total size."""

    def spread(y: Symbolic) -> Symbolic:
        return Symbolic(np.broadcast_to(y.ids[..., None], x.shape), x.dtype)

    count, precision = x.shape[-1], b.precision(x.dtype)
    centred = b.add(x, spread(b.total(x, 1 / count)), -1.0) if centre else x
    blur = spread(b.total(b.noise(x, 8 * precision.unit))) if centre and precision.unit else None
    centred = b.add(centred, b.noise(blur, 1.0)) if blur else centred
    variance = b.affine(b.total(b.curve(curves.SQUARE, centred), 1 / count), 1.0, epsilon, 2)
    inverse = spread(b.curve(curves.RECIPROCAL, b.curve(curves.SQRT, variance)))
    # No element is larger than the root of the sum of all their squares.
    cap = np.sqrt(count) * (1 + precision.drift(2 * count + 64)) if epsilon >= precision.tiny * count else np.inf
    result = b.known(b.multiply(centred, inverse), -cap, cap)
    return b.add(result, b.multiply(b.noise(blur, 4.0), inverse)) if blur else result


def _normalised_by_moments(b: Builder, x: Symbolic, epsilon: float) -> Symbolic:
    """GroupNormalization takes its variance as the mean square less the squared mean, which can round below zero."""
    mean, square = (b.total(each, 1 / x.shape[-1]) for each in (x, b.curve(curves.SQUARE, x)))
    variance = b.affine(b.add(square, b.curve(curves.SQUARE, mean), -1.0), 1.0, epsilon)
    root = Symbolic(b.curve(curves.SQRT, variance).ids[..., None], x.dtype)
    return b.divide(b.add(x, Symbolic(mean.ids[..., None], x.dtype), -1.0), root)


def spelled_out_norm(call: Call) -> Symbolic | None:
    """A Div that ends a layer normalisation of the last axis. Taken whole, it is bounded whatever its input."""

    def last_axis_mean(of: Call | None, index: int) -> Call | None:
        mean = of and of.source(index, "ReduceMean")
        axes = mean and mean.attribute("keepdims", 1) and mean.integers("axes", 1)
        return mean if mean and axes in ([-1], [len(mean[0].shape) - 1]) else None

    def centring(of: Call | None) -> Call | None:
        difference = of and of.source(0, "Sub")
        mean = last_axis_mean(difference, 1)
        return mean if difference and mean and same(difference[0], mean[0]) else None

    root = call.source(1, "Sqrt")
    raised = root and root.source(0, "Add")
    variance = last_axis_mean(raised, 0)
    square = variance and variance.source(0, "Pow")
    above, below = centring(call), centring(square)
    if not (raised and square and above and below and same(above[0], below[0]) and same(square[1], np.array(2))):
        return None
    epsilon = raised[1]
    if isinstance(epsilon, Symbolic) or epsilon.size != 1:
        return None
    return _normalised(call.builder, above.x, float(epsilon.item()))


@operator("LayerNormalization", "RMSNormalization", "InstanceNormalization", "GroupNormalization")
def _norm(call: Call) -> Tensor:
    b, x = call.builder, call.x
    by_channel = call.op in ("InstanceNormalization", "GroupNormalization")
    rows = (
        (x.shape[0], call.attribute("num_groups", x.shape[1])) if by_channel else x.shape[: call.attribute("axis", -1)]
    )
    flat = Symbolic(x.ids.reshape(*rows, -1), x.dtype)
    if b.machine and x.dtype == np.float64:
        # The standard lets the statistics be taken in float32.
        flat = b.rounded(Symbolic(flat.ids, np.dtype(np.float32)), 2)
    epsilon = call.attribute("epsilon", 1e-5)
    if not by_channel and call.constant(1).size < flat.shape[-1]:
        raise Unsupported("a scale with fewer elements than are normalised together, which the runtime may misread")
    if call.op == "GroupNormalization" and b.machine:
        unit = _normalised_by_moments(b, flat, epsilon)
    else:
        unit = _normalised(b, flat, epsilon, centre=call.op != "RMSNormalization")

    def aligned(array: NDArray[Any]) -> NDArray[Any]:
        return array.repeat(x.shape[1] // array.size).reshape(-1, *[1] * (x.ids.ndim - 2)) if by_channel else array

    shift = aligned(call.constant(2)) if call.has(2) else 0.0
    return b.affine(Symbolic(unit.ids.reshape(x.shape), x.dtype), aligned(call.constant(1)), shift, SPARE_ROUNDINGS)


@operator("LpNormalization")
def _unit_vector(call: Call) -> Tensor:
    b, axis = call.builder, call.attribute("axis", -1)
    x = Symbolic(np.moveaxis(call.x.ids, axis, -1), call.x.dtype)
    if call.attribute("p", 2) == 1:
        norm = b.total(b.leaky(x, -1.0))
    else:
        norm = b.curve(curves.SQRT, b.total(b.curve(curves.SQUARE, x)))
    return rearranged(b.divide(x, Symbolic(norm.ids[..., None], x.dtype)), lambda a: np.moveaxis(a, -1, axis))


def exponentials(b: Builder, x: Symbolic) -> tuple[Symbolic, Symbolic, Symbolic, Symbolic]:
    """Along the last axis: the peak, x less the peak, the exponentials of that, and their sum."""
    slack = b.precision(x.dtype).drift(x.shape[-1] + 64)
    peak = b.extreme_of(p.MAXIMUM, x)
    shifted = b.known(b.add(x, Symbolic(peak.ids[..., None], x.dtype), -1.0), ceiling=0.0)
    powers = b.curve(curves.EXP, shifted)
    return peak, shifted, powers, b.known(b.total(powers), floor=1 / (1 + slack))


def softmax(b: Builder, x: Symbolic, log: bool = False) -> Symbolic:
    _, shifted, powers, total = exponentials(b, x)
    total = Symbolic(total.ids[..., None], x.dtype)
    return b.add(shifted, b.curve(curves.LOG, total), -1.0) if log else b.divide(powers, total)


@operator("Softmax", "LogSoftmax")
def _softmax(call: Call) -> Tensor:
    x, log = call.x, call.op == "LogSoftmax"
    if call.graph.opset < 13:
        rows = Symbolic(x.ids.reshape(*x.shape[: call.attribute("axis", 1)], -1), x.dtype)
        return rearranged(softmax(call.builder, rows, log), lambda a: a.reshape(x.shape))
    axis = call.attribute("axis", -1)
    result = softmax(call.builder, Symbolic(np.moveaxis(x.ids, axis, -1), x.dtype), log)
    return rearranged(result, lambda a: np.moveaxis(a, -1, axis))

"""The smooth functions of one argument: values, slopes, shapes, and how far the runtime's kernels stray from them.

`value` and `slope` take arrays here, and are compiled for scalars in the kernel.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from interlock.gates.prover.program import CURVES

TANH, SIGMOID, EXP, LOG, SQRT, SIN, COS, ERF, SOFTPLUS, ELU, GELU, SILU, RECIPROCAL, SQUARE, ATAN, SOFTSIGN = range(
    CURVES, CURVES + 16
)


@dataclass(frozen=True)
class Curve:
    """Between `knots` the curve is monotone, and convex or concave. Sine and cosine have one every quarter turn.

    Errors are in roundings, and are at least four times the worst that a sweep of ONNX Runtime's kernels shows.
    """

    knots: tuple[float, ...] = ()
    relative: float = 0.0
    absolute: float = 0.0
    of_argument: float = 0.0
    floor: float = -math.inf
    takes_infinity: bool = True


SHAPES = {
    TANH: Curve((0.0,), absolute=20),
    SIGMOID: Curve((0.0,), absolute=16),
    EXP: Curve(relative=16, floor=0.0),
    LOG: Curve(relative=16, absolute=16),
    SQRT: Curve(relative=8, absolute=2.0**-36, floor=0.0),
    SIN: Curve(absolute=16, takes_infinity=False),
    COS: Curve(absolute=16, takes_infinity=False),
    ERF: Curve((0.0,), absolute=16),
    SOFTPLUS: Curve(relative=16, absolute=16, floor=0.0),
    ELU: Curve((0.0,), relative=16, absolute=16),
    GELU: Curve((-math.sqrt(2), -0.7517915246935645, math.sqrt(2)), absolute=1, of_argument=16, takes_infinity=False),
    SILU: Curve(
        (-2.3993572805154675, -1.2784645427610738, 2.3993572805154675), absolute=1, of_argument=20, takes_infinity=False
    ),
    RECIPROCAL: Curve(relative=4),
    SQUARE: Curve((0.0,), relative=4, floor=0.0),
    ATAN: Curve((0.0,), relative=16, absolute=16),
    SOFTSIGN: Curve((0.0,), absolute=16, takes_infinity=False),
}


def erf(x: Any) -> Any:
    from scipy.special import erf as exact

    return exact(x)


def value(kind: int, x: Any, p: Any) -> Any:
    """`p` is Elu's alpha."""
    if kind == TANH:
        return np.tanh(x)
    if kind == SIGMOID:
        return 1.0 / (1.0 + np.exp(-x))
    if kind == EXP:
        return np.exp(x)
    if kind == LOG:
        return np.log(x)
    if kind == SQRT:
        return np.sqrt(x)
    if kind == SIN:
        return np.sin(x)
    if kind == COS:
        return np.cos(x)
    if kind == ERF:
        return erf(x)
    if kind == SOFTPLUS:
        return np.maximum(x, 0.0) + np.log1p(np.exp(-np.abs(x)))
    if kind == ELU:
        return np.maximum(x, 0.0) + p * np.expm1(np.minimum(x, 0.0))
    if kind == GELU:
        return 0.5 * x * (1.0 + erf(x / math.sqrt(2.0)))
    if kind == SILU:
        return x / (1.0 + np.exp(-x))
    if kind == RECIPROCAL:
        return 1.0 / x
    if kind == SQUARE:
        return x * x
    if kind == ATAN:
        return np.arctan(x)
    return x / (1.0 + np.abs(x))


def slope(kind: int, x: Any, y: Any, p: Any) -> Any:
    """The derivative at x, where the value is y. At Elu's corner it is the one from the left."""
    if kind == TANH:
        return 1.0 - y * y
    if kind == SIGMOID:
        return y * (1.0 - y)
    if kind == EXP:
        return y
    if kind == LOG:
        return 1.0 / x
    if kind == SQRT:
        return 0.5 / y
    if kind == SIN:
        return np.cos(x)
    if kind == COS:
        return -np.sin(x)
    if kind == ERF:
        return 2.0 / math.sqrt(math.pi) * np.exp(-x * x)
    if kind == SOFTPLUS:
        return -np.expm1(-y)
    if kind == ELU:
        return (x > 0.0) * 1.0 + (x <= 0.0) * (np.minimum(y, 0.0) + p)
    if kind == GELU:
        return 0.5 * (1.0 + erf(x / math.sqrt(2.0))) + x * np.exp(-0.5 * x * x) / math.sqrt(2.0 * math.pi)
    if kind == SILU:
        gate = 1.0 / (1.0 + np.exp(-x))
        return gate + y * (1.0 - gate)
    if kind == RECIPROCAL:
        return -y * y
    if kind == SQUARE:
        return 2.0 * x
    if kind == ATAN:
        return 1.0 / (1.0 + x * x)
    return (1.0 - np.abs(y)) * (1.0 - np.abs(y))

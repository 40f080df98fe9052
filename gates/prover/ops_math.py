"""Element-wise arithmetic, curves and clamps."""

from functools import reduce

import numpy as np

from interlock.gates.prover import curves
from interlock.gates.prover import program as p
from interlock.gates.prover.builder import Builder, Symbolic, Tensor
from interlock.gates.prover.operators import Call, operator, same
from interlock.gates.prover.ops_norms import spelled_out_norm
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
    "Softsign": curves.SOFTSIGN,
    "Sqrt": curves.SQRT,
    "Tanh": curves.TANH,
}


@operator(*_CURVES)
def _curve(call: Call) -> Tensor:
    return call.builder.curve(_CURVES[call.op], call.x)


@operator("Softplus")
def _softplus(call: Call) -> Tensor:
    b = call.builder
    if b.machine and call.x.dtype != np.float32:
        # The runtime may have no kernel for this type, and run the standard's formula, which overflows.
        return b.curve(curves.LOG, b.affine(b.curve(curves.EXP, call.x), 1.0, 1.0))
    return b.curve(curves.SOFTPLUS, call.x)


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
    return call.builder.add(call[0], call[1], -1.0 if call.op == "Sub" else 1.0)


@operator("Sum", "Mean")
def _sum(call: Call) -> Tensor:
    b = call.builder
    if call.op == "Sum" and len(call.inputs) == 2:
        return b.add(call[0], call[1])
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
        return _power_by_logarithm(b, call.x, exponents)
    exponent = float(exponents.flat[0])
    x = Symbolic(np.broadcast_arrays(call.x.ids, exponents)[0], call.x.dtype)
    if abs(exponent) == 0.5:
        result = b.curve(curves.SQRT, x)
    elif exponent.is_integer() and 1 <= abs(exponent) <= 64:
        result = b.power(x, int(abs(exponent)))
    else:
        return _power_by_logarithm(b, x, exponents)
    return b.curve(curves.RECIPROCAL, result) if exponent < 0 else result


def _power_by_logarithm(b: Builder, x: Symbolic, exponents: Tensor) -> Symbolic:
    """Minus zero to an odd power may be minus infinity. Zero times the result marks an infinite one as unknown."""
    result = b.curve(curves.EXP, b.multiply(b.rounded(b.curve(curves.LOG, x), 2), exponents))
    return b.add(result, b.affine(result, 0.0, 0.0))

"""Quantised operators. An integer tensor's variables hold its integer values."""

from typing import Any

import numpy as np
from onnx import helper

from interlock.gates.prover import program as p
from interlock.gates.prover.builder import Builder, Symbolic, Tensor, rearranged
from interlock.gates.prover.operators import Call, operator
from interlock.gates.prover.ops_products import matmul
from interlock.gates.prover.program import Unsupported

_FLOAT = np.dtype(np.float32)


def _along_axis(call: Call, index: int) -> Tensor:
    """A scale or zero point, shaped to broadcast against the first input."""
    if call.attribute("block_size", 0):
        raise Unsupported("quantisation in blocks")
    tensor = call[index] if call.has(index) else np.array(0)
    shape, axis = [1] * len(call[0].shape), call.attribute("axis", 1)
    if np.prod(tensor.shape) > 1:
        shape[axis] = -1
    return rearranged(tensor, lambda a: a.reshape(shape))


def _quantised(b: Builder, scaled: Symbolic, zero: Tensor, dtype: np.dtype[Any], reach: float) -> Symbolic:
    if dtype.kind not in "iu":
        raise Unsupported(f"quantisation to {dtype}")
    level = b.add(b.map(p.ROUND, [scaled], scaled.dtype, (-reach, reach)), zero, exact=True)
    return Symbolic(b.clip(level, np.iinfo(dtype).min, np.iinfo(dtype).max).ids, dtype)


def _reach(b: Builder) -> float:
    """Kernels that multiply by a reciprocal, or use fixed point, may land on either neighbouring level."""
    return 1.0 if b.machine else 0.5


@operator("QuantizeLinear")
def _quantise(call: Call) -> Tensor:
    b, named = call.builder, call.attribute("output_dtype", 0)
    dtype = call[2].dtype if call.has(2) else np.dtype(helper.tensor_dtype_to_np_dtype(named) if named else np.uint8)
    return _quantised(b, b.divide(call.x, _along_axis(call, 1)), _along_axis(call, 2), dtype, _reach(b))


def _offset(b: Builder, levels: Tensor, zero: Tensor) -> Tensor:
    """Exactly `levels - zero`, as floats."""
    if not isinstance(levels, Symbolic) and not isinstance(zero, Symbolic):
        return levels.astype(np.float64) - zero
    floats = [Symbolic(t.ids, _FLOAT) if isinstance(t, Symbolic) else t for t in (levels, zero)]
    return b.add(floats[0], floats[1], -1.0, exact=True)


@operator("DequantizeLinear")
def _dequantise(call: Call) -> Tensor:
    b = call.builder
    offset = Symbolic(b.symbolic(_offset(b, call[0], _along_axis(call, 2))).ids, call[1].dtype)
    return b.multiply(b.rounded(offset) if call[0].dtype == np.int32 else offset, _along_axis(call, 1))


@operator("DynamicQuantizeLinear")
def _quantise_dynamically(call: Call) -> list[Tensor]:
    b, x, byte = call.builder, call.x, np.dtype(np.uint8)
    flat, zero = Symbolic(x.ids.ravel(), x.dtype), np.zeros((), dtype=x.dtype)
    least = b.extreme(p.MINIMUM, b.extreme_of(p.MINIMUM, flat), zero)
    span = b.add(b.extreme(p.MAXIMUM, b.extreme_of(p.MAXIMUM, flat), zero), least, -1.0)
    scale = b.symbolic(b.select(b.greater(span, zero), b.affine(span, 1 / 255, 0.0, 2), zero + 1))
    divisor = b.clip(scale, 2.0**-60, np.inf)
    # The divisor is not the scale where that is tiny, so no more is claimed of the levels than that they are bytes.
    point = _quantised(b, b.divide(b.affine(least, -1.0, 0.0), divisor), zero, byte, 256.0)
    return [_quantised(b, b.divide(x, divisor), point, byte, 512.0), scale, point]


def _integer_product(call: Call, left: int, left_zero: int, right: int, right_zero: int) -> Symbolic:
    """The arguments are places among the inputs."""
    b = call.builder
    if b.machine and call[left].dtype == np.uint8 and call[right].dtype == np.int8:
        raise Unsupported("unsigned bytes times signed ones that are not stored, which saturate on some processors")
    if call[left].shape[-1] * 255**2 >= 2**31:
        raise Unsupported("a sum that may overflow 32 bits")
    zeros = [call[place] if call.has(place) else np.array(0) for place in (left_zero, right_zero)]
    if np.prod(zeros[0].shape) > 1:
        raise Unsupported("a zero point for each row")
    return matmul(b, _offset(b, call[left], zeros[0]), _offset(b, call[right], zeros[1]))


@operator("MatMulInteger")
def _plain_product(call: Call) -> Tensor:
    return Symbolic(_integer_product(call, 0, 2, 1, 3).ids, np.dtype(np.int32))


@operator("QLinearMatMul")
def _quantised_product(call: Call) -> Tensor:
    b = call.builder
    if any(call.constant(index).size > 1 for index in (1, 6, 7)):
        raise Unsupported("a scale for each row")
    scale = call.constant(1).astype(np.float64) * call.constant(4) / call.constant(6)
    return _quantised(b, b.affine(_integer_product(call, 0, 2, 3, 5), scale, 0.0, 4), call[7], call[7].dtype, _reach(b))

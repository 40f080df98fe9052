"""Quantised operators. An integer tensor's variables hold its integer values."""

from typing import Any

import numpy as np
from onnx import helper

from interlock.gates.prover import program as p
from interlock.gates.prover.builder import Builder, Symbolic, Tensor, rearranged
from interlock.gates.prover.operators import Call, operator, same
from interlock.gates.prover.ops_layers import matmul
from interlock.gates.prover.program import Unsupported

_FLOAT = np.dtype(np.float32)


def _along_axis(call: Call, index: int) -> Tensor:
    """A scale or zero point, shaped to broadcast against the first input."""
    if call.attribute("block_size", 0):
        raise Unsupported("quantisation in blocks")
    tensor = call[index] if call.has(index) else np.array(0)
    if index == 1 and call.builder.machine and not isinstance(tensor, Symbolic) and (tensor < 0).any():
        raise Unsupported("a negative scale, which the runtime's optimiser takes for a positive one")
    shape = [1] * len(call[0].shape)
    if np.prod(tensor.shape) > 1:
        shape[call.attribute("axis", 1)] = -1
    return rearranged(tensor, lambda a: a.reshape(shape))


def _quantised(b: Builder, scaled: Symbolic, zero: Tensor, dtype: np.dtype[Any], reach: float) -> Symbolic:
    if dtype.kind not in "iu":
        raise Unsupported(f"quantisation to {dtype}")
    level = b.add(b.map(p.ROUND, [scaled], scaled.dtype, (-reach, reach)), zero, exact=True)
    return Symbolic(b.clip(level, np.iinfo(dtype).min, np.iinfo(dtype).max).ids, dtype)


def _reach(b: Builder) -> float:
    """Fused kernels, which use tables and fixed point, may land on either neighbouring level."""
    return 1.0 if b.machine else 0.5


@operator("QuantizeLinear")
def _quantise(call: Call) -> Tensor:
    b, named = call.builder, call.attribute("output_dtype", 0)
    dtype = call[2].dtype if call.has(2) else np.dtype(helper.tensor_dtype_to_np_dtype(named) if named else np.uint8)
    earlier = call.origin(0, "DequantizeLinear")
    if b.machine and earlier and not all(same(_along_axis(earlier, i), _along_axis(call, i)) for i in (1, 2)):
        raise Unsupported("quantising twice in a row, which the runtime merges into one step with a new scale")
    # The fused softmax has a coarse table of its own, so only its saturation is relied on.
    reach = 2.0**17 if b.machine and call.origin(0, "Softmax") else _reach(b)
    return _quantised(b, b.divide(call.x, _along_axis(call, 1)), _along_axis(call, 2), dtype, reach)


def _offset(b: Builder, levels: Tensor, zero: Tensor) -> Tensor:
    """Exactly `levels - zero`, as floats."""
    if not isinstance(levels, Symbolic) and not isinstance(zero, Symbolic):
        return levels.astype(np.float64) - zero
    floats = [Symbolic(t.ids, _FLOAT) if isinstance(t, Symbolic) else t for t in (levels, zero)]
    return b.add(floats[0], floats[1], -1.0, exact=True)


@operator("DequantizeLinear")
def _dequantise(call: Call) -> Tensor:
    b = call.builder
    offset = b.symbolic(_offset(b, call[0], _along_axis(call, 2)))
    return b.multiply(Symbolic(offset.ids, call[1].dtype), _along_axis(call, 1))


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


@operator("MatMulInteger")
def _integer_product(call: Call) -> Tensor:
    b, none = call.builder, np.array(0)
    left = _offset(b, call[0], call[2] if call.has(2) else none)
    if call.has(2) and np.prod(call[2].shape) > 1:
        raise Unsupported("a zero point for each row")
    right = _offset(b, call[1], call[3] if call.has(3) else none)
    if left.shape[-1] * 255**2 >= 2**31:
        raise Unsupported("a sum that may overflow 32 bits")
    return Symbolic(matmul(b, left, right).ids, np.dtype(np.int32))


@operator("QLinearMatMul")
def _quantised_product(call: Call) -> Tensor:
    b = call.builder
    if any(call.constant(index).size > 1 for index in (1, 2, 6, 7)):
        raise Unsupported("a scale for each row")
    product = matmul(b, _offset(b, call[0], call[2]), _offset(b, call[3], call[5]))
    scale = call.constant(1).astype(np.float64) * call.constant(4) / call.constant(6)
    return _quantised(b, b.affine(product, scale, 0.0, 4), call[7], call[7].dtype, _reach(b))

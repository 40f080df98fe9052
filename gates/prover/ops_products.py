"""Matrix products, convolutions and pooling."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from interlock.gates.prover import program as p
from interlock.gates.prover.builder import SPARE_ROUNDINGS, Builder, Symbolic, Tensor, rearranged
from interlock.gates.prover.operators import Call, operator
from interlock.gates.prover.program import Ids, Unsupported

_MAX_WINDOW_ELEMENTS = 50_000_000
# A matrix is sparse if no column uses more than one row in this many.
_SPARSE = 16


def matmul(b: Builder, left: Tensor, right: Tensor) -> Symbolic:
    """As numpy.matmul."""
    if len(right.shape) == 1:
        column = matmul(b, left, rearranged(right, lambda a: a[:, None]))
        return Symbolic(column.ids[..., 0], column.dtype)
    if len(left.shape) == 1:
        row = matmul(b, rearranged(left, lambda a: a[None]), right)
        return Symbolic(row.ids[..., 0, :], row.dtype)
    if not isinstance(left, Symbolic):
        flipped = rearranged(right, lambda a: a.swapaxes(-1, -2))
        product = matmul(b, b.symbolic(flipped), left.swapaxes(-1, -2))
        return Symbolic(product.ids.swapaxes(-1, -2), product.dtype)
    if isinstance(right, Symbolic):
        rows, columns = left.ids[..., :, None, :], right.ids.swapaxes(-1, -2)[..., None, :, :]
        return b.total(b.multiply(Symbolic(rows, left.dtype), Symbolic(columns, left.dtype)))
    inner, width = right.shape[-2:]
    if right.ndim == 2 and inner >= _SPARSE * (terms := np.count_nonzero(right, axis=0).max(initial=0) + 1):
        return _sparse_product(b, left, right, terms)
    rows = np.broadcast_to(left.ids, (*np.broadcast_shapes(left.shape[:-1], (*right.shape[:-2], 1)), left.shape[-1]))
    weights = right if right.ndim == 2 else np.broadcast_to(right[..., None, :, :], (*rows.shape[:-1], inner, width))
    count = inner + SPARE_ROUNDINGS
    ids = b.linear(rows.reshape(-1, inner), weights.reshape(-1, inner, width), 0.0, left.dtype, count)
    return Symbolic(ids.reshape(*rows.shape[:-1], width), left.dtype)


def _sparse_product(b: Builder, left: Symbolic, right: NDArray[Any], terms: int) -> Symbolic:
    """Each column sums only its own few terms, and one that stands for the rest: zero, or NaN if one is not finite."""
    rows = left.ids.reshape(-1, len(right))
    rest = b.product(rows, np.zeros((1, len(right), 1)), left.dtype)
    columns, inners = np.nonzero(right.T)
    places = np.arange(len(columns)) - columns.searchsorted(columns)
    sources = np.broadcast_to(rest[:, None], (len(rows), right.shape[1], terms)).copy()
    weights = np.zeros(sources.shape)
    sources[:, columns, places], weights[:, columns, places] = rows[:, inners], right[inners, columns]
    count = terms + SPARE_ROUNDINGS
    ids = b.linear(sources.reshape(-1, terms), weights.reshape(-1, terms, 1), 0.0, left.dtype, count)
    return Symbolic(ids.reshape(*left.shape[:-1], -1), left.dtype)


@operator("MatMul")
def _matmul(call: Call) -> Tensor:
    return matmul(call.builder, call[0], call[1])


@operator("Gemm")
def _gemm(call: Call) -> Tensor:
    b, alpha, beta = call.builder, call.attribute("alpha", 1.0), call.attribute("beta", 1.0)
    left = rearranged(call[0], np.transpose) if call.attribute("transA", 0) else call[0]
    right = rearranged(call[1], np.transpose) if call.attribute("transB", 0) else call[1]
    result = matmul(b, left, right)
    result = result if alpha == 1 else b.affine(result, alpha, 0.0)
    if not call.has(2) or not beta:
        return result
    addend = call[2]
    if beta != 1:
        addend = b.affine(addend, beta, 0.0) if isinstance(addend, Symbolic) else addend.astype(np.float64) * beta
    return b.add(result, addend)


def _windows(call: Call, ids: Ids, kernel: Sequence[int], fill: int) -> Ids:
    """[batch, channels, *space] becomes [batch, channels, *positions, *kernel]."""
    rank = len(kernel)
    strides, dilations = call.attribute("strides", [1] * rank), call.attribute("dilations", [1] * rank)
    reach = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    pads = np.reshape(call.attribute("pads", [0] * 2 * rank), (2, rank)).T
    mode = call.attribute("auto_pad", "NOTSET")
    if call.attribute("ceil_mode", 0) or (mode.startswith("SAME") and max(dilations) > 1):
        raise Unsupported("ceil_mode, or automatic padding with dilation")
    if mode.startswith("SAME"):
        space = np.array(ids.shape[2:])
        total = (-(-space // strides) - 1) * strides + reach - space
        # The runtime halves a negative padding towards zero, and shifts the windows by that.
        if (total < (-1 if mode == "SAME_UPPER" else -2)).any():
            raise Unsupported("automatic padding with a stride longer than the kernel")
        total = np.maximum(total, 0)
        pads = np.stack([total // 2, total - total // 2], axis=1)[:, :: 1 if mode == "SAME_UPPER" else -1]
    elif mode == "VALID":
        pads = pads * 0
    padded = np.pad(ids, [(0, 0), (0, 0), *pads], constant_values=fill)
    view: Any = sliding_window_view(padded, reach, axis=tuple(range(2, 2 + rank)))
    view = view[(..., *(slice(None, None, step) for step in (*strides, *dilations)))]
    if view.size > _MAX_WINDOW_ELEMENTS:
        raise Unsupported(f"windows of more than {_MAX_WINDOW_ELEMENTS:,} elements in all")
    return np.asarray(view)


def _zero(b: Builder) -> int:
    return int(b.symbolic(np.zeros(1)).ids[0])


@operator("Conv")
def _conv(call: Call) -> Tensor:
    b, weights, groups = call.builder, call.constant(1), call.attribute("group", 1)
    rank = weights.ndim - 2
    windows = np.moveaxis(_windows(call, call.x.ids, weights.shape[2:], _zero(b)), 1, 1 + rank)
    parts = []
    for ids, kernels in zip(np.split(windows, groups, axis=1 + rank), np.split(weights, groups), strict=True):
        patches = Symbolic(ids.reshape(*ids.shape[: 1 + rank], -1), call.x.dtype)
        parts.append(matmul(b, patches, kernels.reshape(len(kernels), -1).T).ids)
    result = Symbolic(np.moveaxis(np.concatenate(parts, axis=-1), -1, 1), call.x.dtype)
    return b.add(result, rearranged(call[2], lambda a: a.reshape(-1, *[1] * rank))) if call.has(2) else result


@operator("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")
def _pool(call: Call) -> Tensor:
    b, x = call.builder, call.x
    kernel = call.attribute("kernel_shape", x.shape[2:])
    windows = _windows(call, x.ids, kernel, -1)
    windows = windows.reshape(*windows.shape[: x.ids.ndim], -1)
    real = windows >= 0
    if not real.any(axis=-1).all():
        raise Unsupported("a window that holds only padding")
    if "Max" in call.op:
        return b.extreme_of(p.MAXIMUM, Symbolic(np.where(real, windows, windows.max(-1, keepdims=True)), x.dtype))
    counts = windows.shape[-1] if call.attribute("count_include_pad", 0) else real.sum(axis=-1)
    return b.affine(b.total(Symbolic(np.where(real, windows, _zero(b)), x.dtype)), 1 / counts, 0.0, 2)

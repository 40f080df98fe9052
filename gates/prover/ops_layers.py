"""Matrix products, convolutions, pooling, normalisation, softmax and recurrent cells."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from interlock.gates.prover import curves
from interlock.gates.prover import program as p
from interlock.gates.prover.builder import FUSION_ROUNDINGS, Builder, Symbolic, Tensor, rearranged
from interlock.gates.prover.operators import Call, operator, same
from interlock.gates.prover.program import Ids, Unsupported

_MAX_WINDOW_ELEMENTS = 50_000_000
# A matrix is sparse if no column uses more than one row in this many.
_SPARSE = 16


def matmul(b: Builder, left: Tensor, right: Tensor, roundings: float = 0) -> Symbolic:
    """As numpy.matmul. `roundings` is for a kernel that is coarser than its type."""
    if len(right.shape) == 1:
        column = matmul(b, left, rearranged(right, lambda a: a[:, None]), roundings)
        return Symbolic(column.ids[..., 0], column.dtype)
    if len(left.shape) == 1:
        row = matmul(b, rearranged(left, lambda a: a[None]), right, roundings)
        return Symbolic(row.ids[..., 0, :], row.dtype)
    if not isinstance(left, Symbolic):
        flipped = rearranged(right, lambda a: a.swapaxes(-1, -2))
        product = matmul(b, b.symbolic(flipped), left.swapaxes(-1, -2), roundings)
        return Symbolic(product.ids.swapaxes(-1, -2), product.dtype)
    if isinstance(right, Symbolic):
        rows, columns = left.ids[..., :, None, :], right.ids.swapaxes(-1, -2)[..., None, :, :]
        return b.total(b.multiply(Symbolic(rows, left.dtype), Symbolic(columns, left.dtype)))
    inner, width = right.shape[-2:]
    if right.ndim == 2 and inner >= _SPARSE * (terms := np.count_nonzero(right, axis=0).max(initial=0) + 1):
        return _sparse_product(b, left, right, terms, roundings)
    rows = np.broadcast_to(left.ids, (*np.broadcast_shapes(left.shape[:-1], (*right.shape[:-2], 1)), left.shape[-1]))
    weights = right if right.ndim == 2 else np.broadcast_to(right[..., None, :, :], (*rows.shape[:-1], inner, width))
    count = inner + FUSION_ROUNDINGS + roundings
    ids = b.linear(rows.reshape(-1, inner), weights.reshape(-1, inner, width), 0.0, left.dtype, count)
    return Symbolic(ids.reshape(*rows.shape[:-1], width), left.dtype)


def _sparse_product(b: Builder, left: Symbolic, right: NDArray[Any], terms: int, roundings: float) -> Symbolic:
    """Each column sums only its own few terms, and one that stands for the rest: zero, or NaN if one is not finite."""
    rows = left.ids.reshape(-1, len(right))
    rest = b.product(rows, np.zeros((1, len(right), 1)), left.dtype)
    columns, inners = np.nonzero(right.T)
    places = np.arange(len(columns)) - columns.searchsorted(columns)
    sources = np.broadcast_to(rest[:, None], (len(rows), right.shape[1], terms)).copy()
    weights = np.zeros(sources.shape)
    sources[:, columns, places], weights[:, columns, places] = rows[:, inners], right[inners, columns]
    count = terms + FUSION_ROUNDINGS + roundings
    ids = b.linear(sources.reshape(-1, terms), weights.reshape(-1, terms, 1), 0.0, left.dtype, count)
    return Symbolic(ids.reshape(*left.shape[:-1], -1), left.dtype)


def _requantising(call: Call) -> float:
    """Where only one side of a product is quantised, the runtime may quantise the other too.

    That moves a term by up to its own size, which is counted here as so many roundings.
    """

    def feeds_quantiser(name: str, hops: int) -> bool:
        return any(
            node.op_type == "QuantizeLinear" or (hops and feeds_quantiser(node.output[0], hops - 1))
            for node in call.graph.consumers.get(name, ())
        )

    def in_bytes(side: Call | None) -> bool:
        return side is not None and side[0].dtype in (np.int8, np.uint8)

    sides = [call.origin(index, "DequantizeLinear") for index in range(len(call.inputs))]
    refuse_bias_of_another_scale(call, sides[2] if call.has(2) else None)
    _refuse_scales_along_the_sum(call, sides[1])
    unit, data = call.builder.precision(call[0].dtype).unit, call.source(0, "DequantizeLinear")
    in_integers = data and in_bytes(data) and np.prod(data[1].shape) == 1 and in_bytes(sides[1])
    mixed = (sides[1] and not in_integers) or (sides[0] and not all(sides) and feeds_quantiser(call.node.output[0], 2))
    return 0.75 / unit if unit and mixed else 0.0


def refuse_bias_of_another_scale(product: Call, bias: Call | None) -> None:
    """The fused kernel adds the bias's integers to the product's, and never reads the bias's own scale."""
    data, weights = (product.origin(index, "DequantizeLinear") for index in (0, 1))
    if product.builder.machine and data and weights and bias and bias[0].dtype == np.int32:
        scale = data.constant(1).astype(np.float64).ravel() * weights.constant(1).ravel()
        if bias.constant(2, 0).any() or not np.allclose(bias.constant(1).ravel(), scale, rtol=2.0**-22, atol=0):
            raise Unsupported("a quantised bias whose scale is not the input's times the weights'")


def _refuse_scales_along_the_sum(product: Call, weights: Call | None) -> None:
    """The fused kernel takes a list of scales as one for each output, whatever its axis says."""
    if not product.builder.machine or not weights or np.prod(weights[1].shape) == 1:
        return
    rank, turned = len(weights[0].shape), product.source(1, "Transpose")
    axis = 0 if product.op == "Conv" or product.attribute("transB", 0) else rank - 1
    if turned:
        axis = turned.attribute("perm", range(rank)[::-1])[axis]
    direct = turned.source(0, "DequantizeLinear") if turned else product.source(1, "DequantizeLinear")
    if not direct or weights.attribute("axis", 1) % rank != axis:
        raise Unsupported("quantised weights whose scales are not one for each output")


@operator("MatMul")
def _matmul(call: Call) -> Tensor:
    return matmul(call.builder, call[0], call[1], _requantising(call))


@operator("Gemm")
def _gemm(call: Call) -> Tensor:
    b, alpha, beta = call.builder, call.attribute("alpha", 1.0), call.attribute("beta", 1.0)
    left = rearranged(call[0], np.transpose) if call.attribute("transA", 0) else call[0]
    right = rearranged(call[1], np.transpose) if call.attribute("transB", 0) else call[1]
    result = matmul(b, left, right, _requantising(call))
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
        parts.append(matmul(b, patches, kernels.reshape(len(kernels), -1).T, _requantising(call)).ids)
    result = Symbolic(np.moveaxis(np.concatenate(parts, axis=-1), -1, 1), call.x.dtype)
    return b.add(result, rearranged(call[2], lambda a: a.reshape(-1, *[1] * rank))) if call.has(2) else result


@operator("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")
def _pool(call: Call) -> Tensor:
    b, x = call.builder, call.x
    if b.machine and call.op == "MaxPool" and call.origin(0, "Pad"):
        raise Unsupported("pooling of a padded tensor, whose padding the runtime may merge away")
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


@operator("BatchNormalization")
def _batch_norm(call: Call) -> Tensor:
    if call.attribute("training_mode", 0) or len(call.node.output) > 1:
        raise Unsupported("batch normalisation in training mode")
    if not call.attribute("spatial", 1):
        raise Unsupported("batch normalisation that is not spatial")
    b, shape = call.builder, (-1, *[1] * (call.x.ids.ndim - 2))
    scale, shift, mean, variance = (call.constant(i).astype(np.float64).reshape(shape) for i in range(1, 5))
    # In two steps, so that the error counts the mean's size as well as the shift's.
    centred = b.affine(call.x, 1.0, -mean, FUSION_ROUNDINGS)
    return b.affine(centred, scale / np.sqrt(variance + call.attribute("epsilon", 1e-5)), shift, FUSION_ROUNDINGS)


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


def _refuse_false_norm(call: Call) -> None:
    """The runtime takes these for a layer normalisation too: it checks no exponent, order or keepdims."""

    def behind(of: Call | None, op: str) -> tuple[int, Call] | tuple[None, None]:
        found = ((side, of.origin(side, op)) for side in range(len(of.inputs))) if of else ()
        return next(((side, node) for side, node in found if node), (None, None))

    below, root = behind(call, "Sqrt")
    _, variance = behind(behind(root, "Add")[1], "ReduceMean")
    power = behind(variance, "Pow")[1] or behind(variance, "Mul")[1]
    differences = behind(power, "Sub")[1], behind(call, "Sub")[1]
    sides, means = zip(*(behind(difference, "ReduceMean") for difference in differences), strict=True)
    if not power:
        return
    squared = same(power[1], np.array(2) if power.op == "Pow" else power[0])
    misaligned = any(m and not m.attribute("keepdims", 1) and m[0].shape[:-1] != (1,) for m in (variance, *means))
    if misaligned or (None not in sides and not (below == 1 and sides == (1, 1) and squared)):
        raise Unsupported("a near copy of layer normalisation, which the runtime replaces with the real one")


def spelled_out_norm(call: Call) -> Symbolic | None:
    """A Div that ends a layer normalisation of the last axis, which the runtime replaces with its own kernel."""

    def last_axis_mean(of: Call | None, index: int) -> Call | None:
        mean = of and of.source(index, "ReduceMean")
        axes = mean and mean.attribute("keepdims", 1) and mean.integers("axes", 1)
        return mean if mean and axes in ([-1], [len(mean[0].shape) - 1]) else None

    def centring(of: Call | None) -> Call | None:
        difference = of and of.source(0, "Sub")
        mean = last_axis_mean(difference, 1)
        return mean if difference and mean and same(difference[0], mean[0]) else None

    if call.builder.machine:
        _refuse_false_norm(call)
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
    return b.affine(Symbolic(unit.ids.reshape(x.shape), x.dtype), aligned(call.constant(1)), shift, FUSION_ROUNDINGS)


@operator("LpNormalization")
def _unit_vector(call: Call) -> Tensor:
    axis = call.attribute("axis", -1)
    unit = unit_vector(call.builder, Symbolic(np.moveaxis(call.x.ids, axis, -1), call.x.dtype), call.attribute("p", 2))
    return rearranged(unit, lambda a: np.moveaxis(a, -1, axis))


def unit_vector(b: Builder, x: Symbolic, order: int) -> Symbolic:
    """Divides the last axis by its norm."""
    norm = b.total(b.leaky(x, -1.0)) if order == 1 else b.curve(curves.SQRT, b.total(b.curve(curves.SQUARE, x)))
    return b.divide(x, Symbolic(norm.ids[..., None], x.dtype))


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


@operator("LSTM", "GRU", "RNN")
def _recurrent(call: Call) -> list[Tensor]:
    b, x, size = call.builder, call.x, call.attribute("hidden_size")
    usual = {"LSTM": [b"Sigmoid", b"Tanh", b"Tanh"], "GRU": [b"Sigmoid", b"Tanh"], "RNN": [b"Tanh"]}[call.op]
    activations = call.attribute("activations", usual)
    rectified = call.op == "RNN" and activations == [b"Relu"]
    if call.attribute("direction", "forward") != "forward" or not (activations == usual or rectified):
        raise Unsupported("a cell that runs backwards, or has unusual activations")
    clipped = call.attribute("clip") is not None
    if clipped or call.attribute("input_forget") or call.attribute("layout") or call.has(7):
        raise Unsupported("a cell with clip, input_forget, layout or peepholes")
    if (call.constant(4, x.shape[0]) != x.shape[0]).any():
        raise Unsupported("sequences of unequal length")
    forward, back = call.constant(1)[0].T, call.constant(2)[0].T
    forward_bias, back_bias = np.split(call.constant(3, np.zeros((1, 2 * forward.shape[1])))[0], 2)
    zeros = np.zeros((1, x.shape[1], size), dtype=x.dtype)
    hidden, cell = (b.symbolic(rearranged(call[i] if call.has(i) else zeros, lambda a: a[0])) for i in (5, 6))

    def part(tensor: Symbolic, gate: int) -> Symbolic:
        return Symbolic(tensor.ids[:, gate * size : (gate + 1) * size], x.dtype)

    # The cells have kernels of their own for these, which are coarser than the plain operators'.
    def sigmoid(tensor: Symbolic) -> Symbolic:
        return b.curve(curves.SIGMOID, tensor, widen=4)

    def tanh(tensor: Symbolic) -> Symbolic:
        return b.curve(curves.TANH, tensor, widen=4)

    def gates(row: Symbolic, state: Symbolic) -> Symbolic:
        both = Symbolic(np.concatenate([row.ids, state.ids], axis=1), x.dtype)
        return b.add(b.add(matmul(b, both, np.concatenate([forward, back])), forward_bias), back_bias)

    history = []
    for ids in x.ids:
        row = Symbolic(ids, x.dtype)
        z = gates(row, hidden)
        if call.op == "RNN":
            hidden = b.leaky(z, 0.0) if rectified else tanh(z)
        elif call.op == "LSTM":
            cell = b.add(b.multiply(sigmoid(part(z, 2)), cell), b.multiply(sigmoid(part(z, 0)), tanh(part(z, 3))))
            hidden = b.multiply(sigmoid(part(z, 1)), tanh(cell))
        else:
            keep, reset = sigmoid(part(z, 0)), sigmoid(part(z, 1))
            if call.attribute("linear_before_reset", 0):
                recalled = b.multiply(reset, part(b.add(matmul(b, hidden, back), back_bias), 2))
                fresh = b.add(part(b.add(matmul(b, row, forward), forward_bias), 2), recalled)
            else:
                fresh = part(gates(row, b.multiply(reset, hidden)), 2)
            hidden = b.add(b.multiply(b.affine(keep, -1.0, 1.0), tanh(fresh)), b.multiply(keep, hidden))
        history.append(hidden.ids[None])
    return [Symbolic(ids, x.dtype) for ids in (np.stack(history), hidden.ids[None], cell.ids[None])]

"""Operators that move elements about and compute nothing."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from interlock.gates.prover.builder import Tensor, rearranged
from interlock.gates.prover.operators import Call, operator
from interlock.gates.prover.program import Unsupported


@operator("Constant", moves=True)
def _constant(call: Call) -> Tensor:
    name = call.node.attribute[0].name
    if name == "value":
        return np.asarray(call.attribute(name))
    if not name.startswith(("value_float", "value_int")):
        raise Unsupported(f"a constant given as {name}")
    return np.asarray(call.attribute(name), dtype=np.float32 if "float" in name else np.int64)


@operator("Identity", "Dropout", moves=True)
def _identity(call: Call) -> Tensor:
    if call.constant(2, False).any():
        raise Unsupported("dropout that stays on is random")
    return call[0]


@operator("Shape", moves=True)
def _shape(call: Call) -> Tensor:
    return np.array(call[0].shape[call.attribute("start", 0) : call.attribute("end")], dtype=np.int64)


@operator("Size", moves=True)
def _size(call: Call) -> Tensor:
    return np.array(np.prod(call[0].shape), dtype=np.int64)


@operator("Reshape", moves=True)
def _reshape(call: Call) -> Tensor:
    copy_zeros = not call.attribute("allowzero", 0)
    sizes = call.integers("shape", 1) or []
    shape = [call[0].shape[axis] if size == 0 and copy_zeros else size for axis, size in enumerate(sizes)]
    return rearranged(call[0], lambda a: a.reshape(shape))


@operator("Flatten", moves=True)
def _flatten(call: Call) -> Tensor:
    return rearranged(call[0], lambda a: a.reshape(int(np.prod(a.shape[: call.attribute("axis", 1)])), -1))


@operator("Squeeze", moves=True)
def _squeeze(call: Call) -> Tensor:
    axes = call.integers("axes", 1)
    return rearranged(call[0], lambda a: a.squeeze(tuple(axes) if axes else None))


@operator("Unsqueeze", moves=True)
def _unsqueeze(call: Call) -> Tensor:
    return rearranged(call[0], lambda a: np.expand_dims(a, tuple(call.integers("axes", 1) or ())))


@operator("Transpose", moves=True)
def _transpose(call: Call) -> Tensor:
    return rearranged(call[0], lambda a: a.transpose(call.attribute("perm")))


@operator("Expand", moves=True)
def _expand(call: Call) -> Tensor:
    return rearranged(call[0], lambda a: np.broadcast_to(a, np.broadcast_shapes(a.shape, tuple(call.constant(1)))))


@operator("Tile", moves=True)
def _tile(call: Call) -> Tensor:
    return rearranged(call[0], lambda a: np.tile(a, call.constant(1)))


@operator("Concat", moves=True)
def _concat(call: Call) -> Tensor:
    return call.builder.joined(call.inputs, lambda parts: np.concatenate(parts, axis=call.attribute("axis", 1)))


@operator("Split", moves=True)
def _split(call: Call) -> list[Tensor]:
    axis, parts = call.attribute("axis", 0), len(call.node.output)
    length = call[0].shape[axis]
    stops = np.minimum(np.cumsum(call.integers("split", 1) or [-(-length // parts)] * parts), length)
    return [_taken(call[0], np.arange(start, stop), axis) for start, stop in zip([0, *stops], stops, strict=False)]


@operator("Slice", moves=True)
def _slice(call: Call) -> Tensor:
    starts, ends = call.integers("starts", 1) or [], call.integers("ends", 2) or []
    axes, steps = call.integers("axes", 3) or range(len(starts)), call.integers("steps", 4) or [1] * len(starts)
    index = [slice(None)] * len(call[0].shape)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        if step < 0 and end in (2**31 - 1, 2**63 - 1):
            end = -(2**62)  # The runtime reads the largest integer as "to the far end", in either direction.
        index[axis] = slice(max(start, -call[0].shape[axis]), end, step)
    return rearranged(call[0], lambda a: a[tuple(index)])


@operator("Gather", moves=True)
def _gather(call: Call) -> Tensor:
    indices, axis = call[1], call.attribute("axis", 0)
    if isinstance(indices, np.ndarray):
        return _taken(call[0], indices, axis)
    # A lookup table, such as the actions that an ArgMax picks from.
    length, rank = call[0].shape[axis], len(call[0].shape)
    axis %= rank
    spread = rearranged(indices, lambda a: a.reshape((1,) * axis + a.shape + (1,) * (rank - axis - 1)))
    if (choice := call.source(1, "ArgMax", "ArgMin")) is None:
        raise Unsupported("an index that is computed, other than by ArgMax or ArgMin")
    if choice[0].shape[choice.attribute("axis", 0)] > length:
        raise Unsupported(f"its index can pass the end of its {length} entries")
    result = _taken(call[0], np.zeros(indices.shape, dtype=np.int64), axis)
    for entry in range(1, length):
        reached = call.builder.greater(spread, np.array(entry - 0.5))
        result = call.builder.select(reached, _taken(call[0], np.full(indices.shape, entry), axis), result)
    return result


@operator("GatherElements", moves=True)
def _gather_elements(call: Call) -> Tensor:
    indices = call.constant(1)
    index = list(np.indices(indices.shape))
    index[call.attribute("axis", 0)] = indices
    return rearranged(call[0], lambda a: a[tuple(index)])


@operator("GatherND", moves=True)
def _gather_nd(call: Call) -> Tensor:
    if call.attribute("batch_dims", 0):
        raise Unsupported("batch_dims")
    return rearranged(call[0], lambda a: a[tuple(np.moveaxis(call.constant(1), -1, 0))])


@operator("ArrayFeatureExtractor", moves=True)
def _features(call: Call) -> Tensor:
    return rearranged(call[0], lambda a: np.atleast_2d(a[..., call.constant(1).ravel()]))


@operator("ScatterND", "ScatterElements", moves=True)
def _scatter(call: Call) -> Tensor:
    if call.attribute("reduction", "none") != "none":
        raise Unsupported("a scatter that reduces")
    indices = call.constant(1)
    if call.op == "ScatterND":
        index = list(np.moveaxis(indices, -1, 0))
    else:
        index = list(np.indices(indices.shape))
        index[call.attribute("axis", 0)] = indices

    def scatter(parts: list[NDArray[Any]]) -> NDArray[Any]:
        places = np.arange(parts[0].size).reshape(parts[0].shape)[tuple(index)]
        if len(np.unique(places)) < places.size:
            raise Unsupported("a scatter that writes one place twice")
        result = parts[0].copy()
        result[tuple(index)] = parts[1]
        return result

    return call.builder.joined([call[0], call[2]], scatter)


@operator("Pad", moves=True)
def _pad(call: Call) -> Tensor:
    rank, pads, mode = len(call[0].shape), call.integers("pads", 1) or [], call.attribute("mode", "constant")
    widths = np.zeros((rank, 2), dtype=np.int64)
    widths[call.integers("axes", 3) or list(range(rank))] = np.reshape(pads, (2, -1)).T
    if mode != "constant":
        return rearranged(call[0], lambda a: np.pad(a, widths, mode))
    fill = call.constant(2, call.attribute("value", 0.0)).astype(call[0].dtype).reshape(())
    return call.builder.joined([call[0], fill], lambda parts: np.pad(parts[0], widths, constant_values=parts[1]))


def _taken(tensor: Tensor, indices: NDArray[Any], axis: int) -> Tensor:
    return rearranged(tensor, lambda a: np.take(a, indices, axis))

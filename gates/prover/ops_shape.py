"""Operators that move elements about and compute nothing. The runtime moves the variables' numbers itself."""

import numpy as np
import onnx

from interlock.gates.prover.builder import Symbolic, Tensor, rearranged
from interlock.gates.prover.operators import Call, operator
from interlock.gates.prover.program import Unsupported

# Which inputs hold the elements. The others say where these go, and must be constants.
_ELEMENTS = {
    **dict.fromkeys(("ArrayFeatureExtractor", "Expand", "Flatten", "Gather", "GatherElements", "GatherND"), slice(1)),
    **dict.fromkeys(("Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze"), slice(1)),
    **dict.fromkeys(("Pad", "ScatterElements", "ScatterND"), slice(0, 3, 2)),
    "Concat": slice(None),
}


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


@operator(*_ELEMENTS, moves=True)
def _move(call: Call) -> Tensor | list[Tensor]:
    if call.op == "Gather" and isinstance(call[1], Symbolic):
        return _look_up(call, call[1])
    if call.attribute("reduction", "none") != "none":
        raise Unsupported("a scatter that reduces")
    b, places = call.builder, [place for place in range(len(call.node.input)) if call.has(place)]
    elements = range(len(call.node.input))[_ELEMENTS[call.op]]
    # Float32 holds every variable's number. They count from one here, because Pad and Trilu fill with zero.
    inputs = {
        str(place): np.asarray(b.symbolic(call[place]).ids + 1, np.float32)
        if place in elements
        else call.constant(place)
        for place in places
    }
    node = onnx.NodeProto(op_type=call.op, domain=call.node.domain)
    node.input.extend(str(place) if place in places else "" for place in range(len(call.node.input)))
    node.output.extend(f"out {place}" for place in range(len(call.node.output)))
    node.attribute.extend(attribute for attribute in call.node.attribute if attribute.name != "value")
    moved = [ids.astype(np.int64) - 1 for ids in call.graph.run(node, inputs)]
    if call.op in ("Pad", "Trilu"):
        fill = b.symbolic(np.array(call.attribute("value", 0.0)).astype(call[0].dtype))
        moved = [np.where(moved[0] < 0, fill.ids, moved[0])]
    if any((ids < 0).any() for ids in moved):
        raise Unsupported("the runtime fills part of its result with nothing that it was given")
    return [Symbolic(np.asarray(ids), call[0].dtype) for ids in moved]


def _look_up(call: Call, indices: Symbolic) -> Tensor:
    """In a table, such as the actions that an ArgMax picks from."""
    rank = len(call[0].shape)
    axis = call.attribute("axis", 0) % rank
    length = call[0].shape[axis]
    if (choice := call.source(1, "ArgMax", "ArgMin")) is None:
        raise Unsupported("an index that is computed, other than by ArgMax or ArgMin")
    if choice[0].shape[choice.attribute("axis", 0)] > length:
        raise Unsupported(f"its index can pass the end of its {length} entries")

    def entry(index: int) -> Tensor:
        return rearranged(call[0], lambda a: np.take(a, np.full(indices.shape, index), axis))

    spread = rearranged(indices, lambda a: a.reshape((1,) * axis + a.shape + (1,) * (rank - axis - 1)))
    result = entry(0)
    for index in range(1, length):
        result = call.builder.select(call.builder.greater(spread, np.array(index - 0.5)), entry(index), result)
    return result

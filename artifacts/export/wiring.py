"""Which of the slot's inputs fill which of a model's tensors, and a loop that runs any model on rows that way.

Confined children use this too, so it needs only numpy.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from interlock.artifacts.candidate import InputTensor, Manifest, StateTensor
from interlock.artifacts.errors import BadCandidate

Array = NDArray[Any]
Tensors = dict[str, Array]


@dataclass(frozen=True)
class Port:
    """An input of a model. A free dimension is None, and so is the shape of a model that declares none."""

    name: str
    shape: tuple[int | None, ...] | None
    dtype: str


class Core(Protocol):
    """A model as its author wrote it."""

    @property
    def ports(self) -> Sequence[Port]: ...

    def run(self, feeds: Tensors) -> Tensors: ...

    def reset(self) -> None: ...


@dataclass(frozen=True)
class Feed:
    """`shape` is that of one row. A feed that is not `batched` has no batch axis at all."""

    port: Port
    columns: tuple[int, ...]
    shape: tuple[int, ...]
    batched: bool = True


@dataclass(frozen=True)
class Memory:
    """A state tensor, shaped for a batch of one."""

    port: Port
    declared: StateTensor
    initial: Array


@dataclass(frozen=True)
class Wiring:
    """`batch` is None where it is free."""

    feeds: tuple[Feed, ...]
    memories: tuple[Memory, ...]
    batch: int | None


def wire(ports: Sequence[Port], manifest: Manifest, names: Sequence[str]) -> Wiring:
    """`names` are the slot's inputs."""
    states = _state_ports(ports, manifest, names)
    fed = [port for port in ports if port.name not in states]
    if not fed:
        raise _unfit("the model has no input to give the slot's columns to")
    if manifest.inputs and len(manifest.inputs) != len(fed):
        raise _unfit(f"`inputs` has {len(manifest.inputs)} entries, and the model takes {_shown(fed)}")
    entries = _matched(manifest.inputs or [InputTensor()] * len(fed), fed)
    named = [
        _declared_columns(entry.columns, names) or (columns_named(port.name, names) if len(fed) > 1 else ())
        for port, entry in zip(fed, entries, strict=True)
    ]
    if len(fed) == 1:
        named = [named[0] or tuple(range(len(names)))]
    elif not any(named):
        named = _in_order(fed, entries, len(names))
    elif not all(named):
        raise _unfit(f"the model's input {fed[named.index(())].name!r} has the name of none of the slot's inputs")
    feeds = tuple(map(_feed, fed, entries, named, strict=True))
    sizes = {(feed.port.shape or (None,))[0] if feed.batched else 1 for feed in feeds} - {None}
    memories = tuple(_memory(port, states[port.name]) for port in ports if port.name in states)
    if len(sizes) > 1 or (memories and sizes - {1}):
        raise _unfit(f"the model takes {_shown(ports)}; export it with a free batch, or a batch of 1")
    return Wiring(feeds, memories, 1 if memories else next(iter(sizes), None))


def columns_named(name: str, names: Sequence[str]) -> tuple[int, ...]:
    """The column with this name, or the group name_0, name_1, ... in any letter case."""
    folded = [each.casefold() for each in names]
    if name.casefold() in folded:
        return (folded.index(name.casefold()),)
    return tuple(at for at, each in enumerate(folded) if re.fullmatch(rf"{re.escape(name.casefold())}_\d+", each))


def state_outputs(wiring: Wiring, manifest: Manifest, outputs: Sequence[str]) -> list[str]:
    """The output that holds each memory's next value: as declared, else by a like name, else the last ones in order."""
    if not wiring.memories:
        return []
    if isinstance(manifest.outputs, dict):
        marked = list(manifest.outputs.get("state", ()))
    else:
        marked = [name for name, role in zip(outputs, manifest.outputs, strict=False) if role == "state"]
    marked = marked or list(outputs[1:][-len(wiring.memories) :])
    stems = {_stem(name): name for name in marked}
    if len(stems) == len(wiring.memories) and stems.keys() == {_stem(memory.port.name) for memory in wiring.memories}:
        marked = [stems[_stem(memory.port.name)] for memory in wiring.memories]
    paired = [memory.declared.output or name for memory, name in zip(wiring.memories, marked, strict=False)]
    if len(set(paired) & set(outputs)) != len(wiring.memories):
        raise _not_state(wiring)
    return paired


def feeds_for(wiring: Wiring, rows: Array) -> Tensors:
    """One batch, from the initial state."""
    feeds = {memory.port.name: memory.initial.copy() for memory in wiring.memories}
    for feed in wiring.feeds:
        shape = (len(rows), *feed.shape) if feed.batched else feed.shape
        with np.errstate(over="ignore", invalid="ignore"):
            feeds[feed.port.name] = np.array(rows[:, feed.columns].reshape(shape), dtype=feed.port.dtype, order="C")
    return feeds


def drive(core: Core, wiring: Wiring, manifest: Manifest, x: Array, size: int = 1, steps: int = 1) -> Tensors:
    """Each output as `[rows, columns]`, from batches of `size`. State carries on through runs of `steps` rows."""
    size = wiring.batch if wiring.batch not in (None, 1) and wiring.batch else size
    batches: list[Tensors] = []
    carried: Tensors = {}
    paired: list[str] = []
    for at in range(0, len(x), size):
        if at % steps == 0:
            core.reset()
            carried = {}
        rows = x[at : at + size]
        padded = (
            np.resize(rows, (wiring.batch, x.shape[1])) if len(rows) < (wiring.batch or 0) and wiring.batch else rows
        )
        outputs = core.run(feeds_for(wiring, padded) | carried)
        paired = paired or state_outputs(wiring, manifest, list(outputs))
        for memory, name in zip(wiring.memories, paired, strict=True):
            if outputs[name].size != memory.initial.size:
                raise _not_state(wiring)
            carried[memory.port.name] = outputs[name].reshape(memory.initial.shape).astype(memory.port.dtype)
        batches.append({name: _by_row(name, tensor, len(padded))[: len(rows)] for name, tensor in outputs.items()})
    if len({tuple((name, tensor.shape[1]) for name, tensor in batch.items()) for batch in batches}) > 1:
        raise BadCandidate("export.outputs", "the size of the model's outputs changes from one row to another")
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def _by_row(name: str, tensor: Array, rows: int) -> Array:
    if not tensor.size or (rows > 1 and next((size for size in tensor.shape if size != 1), 1) != rows):
        raise BadCandidate("export.outputs", f"for {rows} rows, the output {name!r} has shape {list(tensor.shape)}")
    return tensor.reshape(rows, -1).astype(np.float64)


def _state_ports(ports: Sequence[Port], manifest: Manifest, names: Sequence[str]) -> Mapping[str, StateTensor]:
    if manifest.state and all(entry.input for entry in manifest.state):
        declared = {str(entry.input): entry for entry in manifest.state}
        if declared.keys() <= {port.name for port in ports}:
            return declared
    if manifest.state:  # an offline model's arguments need not have the names of the edge file's tensors
        return {port.name: entry for port, entry in zip(ports[:0:-1], manifest.state[::-1], strict=False)}
    if manifest.inputs:
        listed = {entry.name for entry in manifest.inputs}
        fed = [port for port in ports if port.name in listed] or list(ports[: len(manifest.inputs)])
    else:
        fed = [port for port in ports if columns_named(port.name, names)]
        if sum(len(columns_named(port.name, names)) for port in fed) != len(names):
            fed = [port for port in ports if _width(port) == len(names)][:1] or list(ports)
    return {port.name: StateTensor() for port in ports if port not in fed}


def _matched(entries: Sequence[InputTensor], ports: Sequence[Port]) -> list[InputTensor]:
    by_name = {entry.name: entry for entry in entries}
    if all(port.name in by_name for port in ports):
        return [by_name[port.name] for port in ports]
    if any(port.name in by_name for port in ports):
        raise _unfit(f"`inputs` names {', '.join(map(str, by_name))}, and the model takes {_shown(ports)}")
    return list(entries)


def _declared_columns(declared: Sequence[str], names: Sequence[str]) -> tuple[int, ...]:
    if unknown := [name for name in declared if not columns_named(name, names)]:
        raise BadCandidate("export.inputs", f"`inputs` names {unknown[0]!r}, which is not an input of the slot")
    return tuple(at for name in declared for at in columns_named(name, names))


def _in_order(ports: Sequence[Port], entries: Sequence[InputTensor], count: int) -> list[tuple[int, ...]]:
    widths = [math.prod(e.shape) if e.shape else _width(port) for port, e in zip(ports, entries, strict=True)]
    if sum(widths) != count or not all(widths):
        raise _unfit(f"the model takes {_shown(ports)}, and the slot has {count} inputs")
    return [tuple(range(end - width, end)) for width, end in zip(widths, np.cumsum(widths).tolist(), strict=True)]


def _width(port: Port) -> int:
    if port.shape is None:
        return 0
    return math.prod(size or 1 for size in (port.shape[1:] if len(port.shape) > 1 else port.shape))


def _feed(port: Port, entry: InputTensor, columns: tuple[int, ...]) -> Feed:
    count = len(columns)
    shape = port.shape if port.shape is not None else (None, *(entry.shape or (count,)))
    row = list(entry.shape if entry.shape and None in shape[1:] else shape[1:])
    if None in row:  # the last free dimension takes what is left
        row[len(row) - 1 - row[::-1].index(None)] = count // math.prod(size or 1 for size in row)
    fixed = tuple(1 if size is None else size for size in row)
    if shape and math.prod(fixed) == count:
        return Feed(port, columns, fixed)
    whole = (count,) if shape == (None,) else tuple(size or 1 for size in shape)
    if math.prod(whole) == count:
        return Feed(port, columns, whole, batched=False)
    raise _unfit(f"the model takes {_shown([port])}, and the slot gives it {count} inputs a row")


def _memory(port: Port, declared: StateTensor) -> Memory:
    if port.shape is None and declared.shape is None:
        raise _unfit(f"the model also takes {port.name!r}; if that is state, give its `shape` under `state`")
    shape = declared.shape or tuple(size or 1 for size in port.shape or ())
    initial = np.array(declared.initial or (0.0,))
    if initial.size not in (1, math.prod(shape)) or math.prod(shape) > 1 << 20:
        raise _unfit(f"the state {port.name!r} has {math.prod(shape)} elements, and `initial` has {initial.size}")
    return Memory(port, declared, np.resize(initial, shape).astype(port.dtype))


def _stem(name: str) -> str:
    return re.sub(r"output|input|next|prev|new|out|in|[\W_]", "", name.lower())


def _shown(ports: Sequence[Port]) -> str:
    def shape(port: Port) -> str:
        return "" if port.shape is None else f" [{', '.join(str(size or 'any') for size in port.shape)}]"

    return ", ".join(f"{port.name}{shape(port)}" for port in ports[:12])


def _not_state(wiring: Wiring) -> BadCandidate:
    return _unfit(
        f"the model also takes {_shown([memory.port for memory in wiring.memories])}, which the slot's inputs do not "
        "fill, and which is not state that comes back as an output of the same size"
    )


def _unfit(why: str) -> BadCandidate:
    return BadCandidate("export.inputs", f"{why}. `inputs` and `state` in candidate.yaml say how to feed a model")

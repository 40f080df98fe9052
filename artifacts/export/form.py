"""From ONNX graphs as they came to the one file that ships, and the binding that says how to call it."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from onnx import ModelProto

from interlock.artifacts import probes
from interlock.artifacts.candidate import Manifest
from interlock.artifacts.edge_policy import Precision
from interlock.artifacts.errors import BadCandidate
from interlock.artifacts.export.batch import free_batch, frozen_rows
from interlock.artifacts.export.graph import needed_for, nodes
from interlock.artifacts.export.loops import has_loop
from interlock.artifacts.export.rewrite import pack_weights, take_class_labels
from interlock.artifacts.export.roles import assign
from interlock.artifacts.export.runtime import RuntimeCore, require_an_end
from interlock.artifacts.export.scaling import Units
from interlock.artifacts.export.wiring import Array, Wiring, drive, state_outputs, wire
from interlock.artifacts.export.wrap import INPUT, STATE_IN, STATE_OUT, Carried, Member, is_plain, wrap
from interlock.controller.binding import Binding, State
from interlock.controller.runner import BATCH_ROWS, Model, ModelError
from interlock.controller.signature import Signature

SETTLING_STEPS = 128
TRIAL_BATCHES = (2, 3, 13, 32, 64, 128, 256, 400, 700, BATCH_ROWS)


@dataclass(frozen=True)
class Original:
    """`content` is the author's own file, where that is the whole of `graph`."""

    graph: ModelProto
    manifest: Manifest
    content: bytes | None = None


@dataclass(frozen=True)
class Formed:
    """`mixes_rows`: the file takes batches, but a row's result depends on the others, so it must be run row by row."""

    model: Model
    changes: tuple[str, ...]
    outputs: tuple[str, ...]
    mixes_rows: bool = False


def trial_rows(signature: Signature) -> Array:
    """They come from the slot alone, so that a change of data does not change the file."""
    return np.concatenate([probes.uniform(signature.regime, 9, 1), probes.uniform(signature.range, 4, 2)])


def form(originals: Sequence[Original], units: Units, signature: Signature, precision: Precision, keep: bool) -> Formed:
    """With `keep`, a file that controllers can run stays as it is, even if its batch could be freed."""
    edits = [_member(original, units, signature) for original in originals]
    members = [member for member, _ in edits]
    content = None if any(edited for _, edited in edits) else originals[0].content
    changes: list[str] = []
    if precision != "fp32" and (count := sum(pack_weights(member.graph, precision) for member in members)):
        content = None
        changes.append(f"{count} weight matrices stored as {precision}")
    if len(members) > 1 or not is_plain(members[0], units, signature):
        changes.append("wrapped")
    outputs = tuple(output.name for output in members[0].graph.graph.output)
    rows, loops = trial_rows(signature), any(has_loop(member.graph) for member in members)
    single = _assemble(members, units, signature, content, single_row=True)
    alone = single.predict(rows).tensors

    def batched(parts: Sequence[Member], content: bytes | None) -> tuple[Model, bool] | None:
        with suppress(ModelError):
            model = _assemble(parts, units, signature, content, single_row=False)
            alike = True
            for size in TRIAL_BATCHES:
                picks = np.arange(size) % len(rows)
                if loops:
                    require_an_end(model, rows[picks])
                together = model.predict(rows[picks]).tensors
                if any(together[role].shape[1] != alone[role].shape[1] for role in alone):
                    return None
                alike &= all(_alike(together[role], alone[role], picks) for role in alone)
            return model, alike
        return None

    if all(member.wiring.batch is None for member in members) and (tried := batched(members, content)):
        if any(node.op_type == "DynamicQuantizeLinear" for member in members for node in nodes(member.graph)):
            return Formed(single, (*changes, "run row by row, as it quantises each batch as a whole"), outputs)
        return Formed(tried[0], tuple(changes), outputs, mixes_rows=not tried[1])
    if not (keep and content and not changes):
        freed = [member for member in map(_freed, members) if member]
        if len(freed) == len(members) and (tried := batched(freed, None)) and tried[1]:
            return Formed(tried[0], (*changes, "batch size freed"), outputs)
    return Formed(single, tuple(changes), outputs)


def _member(original: Original, units: Units, signature: Signature) -> tuple[Member, bool]:
    """Also tells whether the graph had to be edited."""
    graph, manifest = original.graph, original.manifest
    size = graph.ByteSize()
    labels = take_class_labels(graph)
    core = RuntimeCore(graph)
    wiring = wire(core.ports, manifest, signature.input_names)
    rows = units.scaled(trial_rows(signature))
    sample = drive(core, wiring, manifest, rows)
    renewing = state_outputs(wiring, manifest, list(sample))
    results = {name: sample[name] for name in sample if name not in renewing}
    roles = assign(results, manifest, signature, labels, partial(frozen_rows, core, wiring, rows))
    wanted = {name for source in roles.values() for name in source.tensors}
    carried = _carried(core, graph, wiring, manifest, renewing, wanted, units, signature) if renewing else ()
    return Member(graph, wiring, roles, carried), graph.ByteSize() != size


def _carried(
    core: RuntimeCore,
    graph: ModelProto,
    wiring: Wiring,
    manifest: Manifest,
    renewing: Sequence[str],
    wanted: set[str],
    units: Units,
    signature: Signature,
) -> tuple[Carried, ...]:
    """The state that can reach an output, with its range: as declared, or else measured with extreme inputs held."""
    pairs = list(zip(wiring.memories, renewing, strict=True))
    for _ in pairs:
        needed = needed_for(graph.graph, wanted)
        wanted = wanted | {name for memory, name in pairs if memory.port.name in needed}
    held = np.concatenate([probes.corners(signature.range, 4), trial_rows(signature)[::3]])
    x = np.concatenate([np.repeat(held, SETTLING_STEPS, axis=0), probes.uniform(signature.range, SETTLING_STEPS)])
    states = drive(core, wiring, manifest, units.scaled(x), steps=SETTLING_STEPS)
    carried = []
    for memory, name in ((memory, name) for memory, name in pairs if name in wanted):
        seen = np.abs(np.append(states[name], memory.initial))
        reach = float(seen[seen < 1e30].max(initial=0))
        bound = 1 + 2.0**-10 if reach <= 1 + 2.0**-16 else 2.0 ** math.ceil(math.log2(16 * reach))
        low, high = memory.declared.range or (-bound, bound)
        if not ((low <= memory.initial) & (memory.initial <= high)).all():
            raise BadCandidate("export.state", f"the state {memory.port.name!r} starts outside [{low:g}, {high:g}]")
        carried.append(Carried(memory, name, low, high))
    return tuple(carried)


def _freed(member: Member) -> Member | None:
    if member.wiring.memories or not all(feed.batched for feed in member.wiring.feeds):
        return None
    graph = free_batch(member.graph, member.wiring.batch or 1)
    return graph and replace(member, graph=graph, wiring=replace(member.wiring, batch=None))


def _assemble(
    members: Sequence[Member], units: Units, signature: Signature, content: bytes | None, single_row: bool
) -> Model:
    first = members[0]
    if len(members) == 1 and content and is_plain(first, units, signature):
        outputs = {role: source.tensors[0] for role, source in first.roles.items()}
        return Model(content, Binding(first.wiring.feeds[0].port.name, outputs, single_row))
    graph = wrap(members, units, signature, single_row)
    outputs = {output.name: output.name for output in graph.graph.output if output.name != STATE_OUT}
    cells = [
        (float(start), each.low, each.high)
        for member in members
        for each in member.carried
        for start in each.memory.initial.ravel()
    ]
    state = State(STATE_IN, STATE_OUT, *zip(*cells, strict=True)) if cells else None
    return Model(graph.SerializeToString(deterministic=True), Binding(INPUT, outputs, single_row, state))


def _alike(together: Array, alone: Array, picks: Array) -> bool:
    """To within what another order of summation explains."""
    size = np.where(np.isfinite(alone), np.abs(alone), 0).max(axis=0)
    return bool(np.isclose(together, alone[picks], 0, 1e-5 * size, equal_nan=True).all())

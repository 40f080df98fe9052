"""Puts a model, or an ensemble, inside a graph that has the one form that controllers run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, TensorProto

from interlock.artifacts.errors import BadCandidate
from interlock.artifacts.export.builder import Builder
from interlock.artifacts.export.roles import SCORES, SPREADS, Roles
from interlock.artifacts.export.scaling import Units
from interlock.artifacts.export.upgrade import at_one_opset
from interlock.artifacts.export.wiring import Array, Memory, Tensors, Wiring
from interlock.controller.runner import open_session
from interlock.controller.signature import Signature

INPUT, STATE_IN, STATE_OUT = "x", "state", "next_state"


@dataclass(frozen=True)
class Carried:
    """A memory, the output that renews it, and the range within which a controller acts from it."""

    memory: Memory
    output: str
    low: float
    high: float


@dataclass(frozen=True)
class Member:
    graph: ModelProto
    wiring: Wiring
    roles: Roles
    carried: tuple[Carried, ...] = ()


def is_plain(member: Member, units: Units, signature: Signature) -> bool:
    """The graph needs nothing around it."""
    types = {output.name: output.type.tensor_type.elem_type for output in member.graph.graph.output}
    feed, *others = member.wiring.feeds
    count = len(signature.inputs)
    return (
        not (others or member.wiring.memories or units.inputs or units.outputs)
        and (feed.columns, feed.shape, feed.batched) == (tuple(range(count)), (count,), True)
        and (feed.port.dtype == "float32" and feed.port.shape is not None and member.wiring.batch in (None, 1))
        and sorted(types) == sorted(name for source in member.roles.values() for name in source.tensors)
        and all(
            len(source.tensors) == 1
            and source.takes_all
            and types[source.tensors[0]] == TensorProto.FLOAT
            and role not in SPREADS[1:]
            and not (role in SCORES and len(source.picks) == 1)
            for role, source in member.roles.items()
        )
    )


def wrap(members: Sequence[Member], units: Units, signature: Signature, single_row: bool) -> ModelProto:
    builder, batch, count = Builder(), 1 if single_row else "batch", len(signature.inputs)
    x = builder.input(INPUT, batch, count)
    if units.inputs:
        x = builder.op("Sub", x, builder.constant(units.inputs.offset))
        x = builder.op("Div", x, builder.constant(units.inputs.scale))
    state_size = sum(each.memory.initial.size for member in members for each in member.carried)
    if state_size:
        builder.input(STATE_IN, batch, state_size)
    readings, renewed, used = [], [], 0
    graphs = at_one_opset([member.graph for member in members])
    for number, member in enumerate(members):
        prefix, wiring = f"model{number}/", member.wiring
        copies = wiring.batch or 1  # a graph that is fixed at several rows is given the same row in each
        rows = x if copies == 1 else builder.op("Gather", x, builder.constant([0] * copies, np.int64), axis=0)
        feeds = {
            memory.port.name: builder.constant(memory.initial, memory.initial.dtype.type) for memory in wiring.memories
        }
        for feed in wiring.feeds:
            tensor = builder.columns(rows, feed.columns, count)
            if feed.shape != (len(feed.columns),) or not feed.batched:
                tensor = builder.reshape(tensor, [-1, *feed.shape] if feed.batched else feed.shape)
            feeds[feed.port.name] = tensor if feed.port.dtype == "float32" else builder.cast(tensor, feed.port.dtype)
        for each in member.carried:
            port, initial = each.memory.port, each.memory.initial
            tensor = builder.columns(STATE_IN, range(used, used := used + initial.size), state_size)
            tensor = builder.reshape(tensor, initial.shape)
            feeds[port.name] = tensor if port.dtype == "float32" else builder.cast(tensor, port.dtype)
        builder.include(graphs[number], prefix, feeds)
        tables = {
            name: _table(builder, member, prefix, name, width)
            for source in member.roles.values()
            for name, width in zip(source.tensors, source.widths, strict=True)
        }
        renewed += [_table(builder, member, prefix, each.output, each.memory.initial.size) for each in member.carried]
        readings.append(_read(builder, member.roles, tables))
    _finish(builder, readings, units, signature, batch)
    if state_size:
        builder.output(STATE_OUT, builder.side_by_side(renewed), batch, state_size)
    return builder.model()


def interpret(results: Sequence[tuple[Roles, Tensors]], units: Units, signature: Signature) -> dict[str, Array]:
    """Each role, from members' raw outputs that were computed elsewhere."""
    builder, readings = Builder(), []
    feeds: Tensors = {}
    for number, (roles, outputs) in enumerate(results):
        tables = {name: builder.input(f"{number}/{name}", "batch", table.shape[1]) for name, table in outputs.items()}
        with np.errstate(over="ignore"):
            feeds |= {tables[name]: table.astype(np.float32) for name, table in outputs.items()}
        readings.append(_read(builder, roles, tables))
    _finish(builder, readings, units, signature, "batch")
    names = [output.name for output in builder.graph.output]
    return dict(zip(names, open_session(builder.model().SerializeToString()).run(names, feeds), strict=True))


def _table(builder: Builder, member: Member, prefix: str, name: str, width: int) -> str:
    """An output of the member as float32 `[batch, width]`."""
    kind = next(output.type.tensor_type for output in member.graph.graph.output if output.name == name)
    tensor = prefix + name if kind.elem_type == TensorProto.FLOAT else builder.cast(prefix + name, "float32")
    tensor = builder.reshape(tensor, [-1, width])
    if (member.wiring.batch or 1) > 1:
        tensor = builder.op("Gather", tensor, builder.constant([0], np.int64), axis=0)
    return tensor


def _read(builder: Builder, roles: Roles, tables: Mapping[str, str]) -> dict[str, str]:
    reading = {}
    for role, source in roles.items():
        tensor = builder.side_by_side([tables[name] for name in source.tensors])
        tensor = builder.columns(tensor, source.picks, sum(source.widths))
        if role == "log_variance":
            tensor = builder.op("Mul", tensor, builder.constant(0.5))
        if role in SPREADS[1:]:
            tensor = builder.op("Sqrt" if role == "variance" else "Exp", tensor)
        if role in SCORES and len(source.picks) == 1:  # one score, for the second of two classes
            other = ("Mul", builder.constant(0.0)) if role == "logits" else ("Sub", builder.constant(1.0))
            tensor = builder.side_by_side([builder.op(*other, tensor), tensor])
        reading["sigma" if role in SPREADS else role] = tensor
    return reading


def _finish(
    builder: Builder, readings: Sequence[dict[str, str]], units: Units, signature: Signature, batch: int | str
) -> None:
    roles = readings[0] if len(readings) == 1 else _combine(builder, readings)
    if units.outputs:
        scaled = builder.op("Mul", roles["value"], builder.constant(units.outputs.scale))
        roles["value"] = builder.op("Add", scaled, builder.constant(units.outputs.offset))
        if "sigma" in roles:
            roles["sigma"] = builder.op("Mul", roles["sigma"], builder.constant(np.abs(units.outputs.scale)))
    for role, tensor in roles.items():
        width = len(signature.outputs) if role in ("value", "sigma") else 1
        builder.output(role, tensor, batch, len(signature.outputs[0].classes) if role in SCORES else width)


def _combine(builder: Builder, readings: Sequence[dict[str, str]]) -> dict[str, str]:
    """The mean and the standard deviation of an equal mixture. The ensemble abstains if any member does."""
    for reading in readings:
        if "logits" in reading:
            reading["probabilities"] = builder.op("Softmax", reading.pop("logits"), axis=1)
    if any(reading.keys() != readings[0].keys() for reading in readings):
        raise BadCandidate("export.ensemble", "the members of an ensemble must have the same outputs")
    parts = {role: [reading[role] for reading in readings] for role in readings[0]}
    roles = {
        role: builder.fold("Max", each) if role == "abstain" else builder.mean(each) for role, each in parts.items()
    }
    if "value" in roles:
        spreads = [builder.op("Sub", value, roles["value"]) for value in parts["value"]] + parts.get("sigma", [])
        total = builder.fold("Add", [builder.op("Mul", spread, spread) for spread in spreads])
        variance = builder.op("Div", total, builder.constant(len(readings)))
        roles["sigma"] = builder.op("Sqrt", builder.op("Relu", variance))  # Relu shows a prover that it is not negative
    return roles

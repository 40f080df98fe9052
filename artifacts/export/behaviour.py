"""What a candidate's offline model says on some rows, by a route that does not pass through the edge file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from interlock.artifacts.candidate import Candidate
from interlock.artifacts.errors import BadCandidate
from interlock.artifacts.export import offline
from interlock.artifacts.export.formats import identify
from interlock.artifacts.export.offline import Pass, Results
from interlock.artifacts.export.reference import ReferenceCore
from interlock.artifacts.export.rewrite import take_class_labels, uses_float64
from interlock.artifacts.export.roles import assign
from interlock.artifacts.export.runtime import RuntimeCore
from interlock.artifacts.export.scaling import Units
from interlock.artifacts.export.vetting import read_onnx
from interlock.artifacts.export.wiring import Array, Core, Tensors, drive, state_outputs, wire
from interlock.artifacts.export.wrap import interpret
from interlock.artifacts.slot import Slot


@dataclass(frozen=True)
class Behaviour:
    """Per pass, each role as `[rows, columns]`; None if the model cannot take batches of that size."""

    passes: Sequence[Tensors | None]
    recurrent: bool
    float64: bool


def observe(
    candidate: Candidate,
    x: Array,
    passes: Sequence[Pass],
    slot: Slot,
    scratch: Path,
    gate: str,
    names: Sequence[str] = (),
    reference: bool = False,
) -> Behaviour:
    """The first pass is row by row. `names` are given to outputs that have none. `reference` picks ONNX's evaluator."""
    manifest, signature = candidate.manifest, slot.signature
    units = Units.of(candidate, signature)
    members, x = [], units.scaled(x)
    for file in map(candidate.model_file, manifest.model):
        labels: list[str] = []
        if (kind := identify(file)) == "onnx":
            graph = read_onnx(file)[0]
            labels = take_class_labels(graph)
            core = ReferenceCore(graph) if reference else RuntimeCore(graph)
            results = _run(core, candidate, x, passes, slot, uses_float64(graph))
        else:
            results = offline.evaluate(candidate, file, kind, x, passes, slot, scratch, gate)
        tables = [each and _renamed(each, names) for each in results.passes]
        assert tables[0]
        members.append((assign(tables[0], manifest, signature, labels), tables, results))
    combined: list[Tensors | None] = []
    for at in range(len(passes)):
        parts = [(roles, outputs) for roles, tables, _ in members if (outputs := tables[at])]
        combined.append(interpret(parts, units, signature) if len(parts) == len(members) else None)
    return Behaviour(combined, any(r.recurrent for *_, r in members), any(r.float64 for *_, r in members))


def _run(core: Core, candidate: Candidate, x: Array, passes: Sequence[Pass], slot: Slot, float64: bool) -> Results:
    manifest = candidate.manifest
    wiring = wire(core.ports, manifest, slot.signature.input_names)
    results: list[Tensors | None] = []
    for each in passes:
        try:
            runs = each.size == 1 or wiring.batch is None
            outputs = drive(core, wiring, manifest, x[: each.rows], each.size, each.steps) if runs else {}
        except BadCandidate:
            if each.size == 1:
                raise
            outputs = {}
        renewing = state_outputs(wiring, manifest, list(outputs)) if outputs else []
        outputs = {name: table for name, table in outputs.items() if name not in renewing}
        first = results[0] if results and results[0] else outputs
        alike = outputs and all(table.shape[1] == first[name].shape[1] for name, table in outputs.items())
        results.append(outputs if alike else None)
    return Results(results, bool(wiring.memories), float64)


def _renamed(outputs: Tensors, names: Sequence[str]) -> Tensors:
    unnamed = list(outputs) == [f"output_{at}" for at in range(len(outputs))]
    return dict(zip(names, outputs.values(), strict=False)) if unnamed and len(names) >= len(outputs) else outputs

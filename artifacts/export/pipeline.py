"""The steps of an export, in order."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx
from onnx import ModelProto

from interlock.artifacts.candidate import Candidate, open_candidate
from interlock.artifacts.errors import BadCandidate, BadEnvironment
from interlock.artifacts.export import offline, rewrite
from interlock.artifacts.export.form import Formed, Original, form, trial_rows
from interlock.artifacts.export.formats import DESCRIPTIONS, identify
from interlock.artifacts.export.graph import nodes
from interlock.artifacts.export.recipe import SECONDS, run_recipe
from interlock.artifacts.export.runtime import invalid
from interlock.artifacts.export.scaling import Units
from interlock.artifacts.export.vetting import check_fits, read_onnx
from interlock.artifacts.opsets import opset
from interlock.artifacts.slot import Slot
from interlock.controller.runner import Model, ModelError

if TYPE_CHECKING:
    from interlock.artifacts.dataset import Dataset

NARROWED = "float64 narrowed to float32"


@dataclass(frozen=True)
class Export:
    """`model` ships. `formed` is the author's model in the controllers' form, before anything was added to it."""

    model: Model
    candidate: Candidate
    summary: str
    evidence: Mapping[str, Any]
    formed: Formed
    seeds: tuple[Export, ...] = ()

    @property
    def name(self) -> str:
        return ", ".join(self.candidate.manifest.model)

    def choose(self, seed: int) -> Export:
        """The export in which that one of `seeds` ships."""
        return replace(self.seeds[seed], seeds=self.seeds)


def export_candidate(path: Path, slot: Slot, data: Dataset | None, scratch: Path) -> Export:
    """`path` is a private copy. What is made in `scratch` must stay for as long as gates use the result."""
    return export_opened(open_copy(path, scratch), slot, data, scratch)


def open_copy(path: Path, scratch: Path) -> Candidate:
    with disk_faults():
        scratch.mkdir(parents=True, exist_ok=True)
        return open_candidate(path.absolute(), Path(tempfile.mkdtemp(dir=scratch.absolute(), prefix="export-")))


def export_opened(candidate: Candidate, slot: Slot, data: Dataset | None, scratch: Path) -> Export:
    with disk_faults():
        manifest = candidate.manifest
        names = dict.fromkeys((*manifest.model, *manifest.seeds))
        for name in (*names, *filter(None, [manifest.edge])):
            identify(candidate.model_file(name))
        if data is not None and candidate.train:
            data.training(candidate.train)
        if not manifest.seeds:
            return _export(candidate, slot, scratch)
        seeds = tuple(_export(candidate.with_model(name), slot, scratch) for name in names)
        return replace(seeds[0], seeds=seeds)


def rebuild_model(
    export: Export,
    slot: Slot,
    table: Path,
    scratch: Path,
    env: Mapping[str, str] | None = None,
    seconds: float = SECONDS,
    adapt: bool = False,
) -> Model:
    """What the recipe makes of `table`. With `adapt`, it finds the trained model at $INTERLOCK_ADAPT_FROM."""
    candidate = export.candidate
    files = {"INTERLOCK_ADAPT_FROM": candidate.model_file(candidate.manifest.model[0])} if adapt else {}
    with disk_faults():
        rebuilt = run_recipe(candidate, slot, table, scratch, env=env, files=files, seconds=seconds)
        return _export(rebuilt, slot, scratch).model


@contextmanager
def disk_faults() -> Iterator[None]:
    """Candidates are read from private copies, so a failure to read or write is the machine's."""
    try:
        yield
    except OSError as error:
        raise BadEnvironment(f"the scratch folder could not be used: {error.strerror or error}") from None


def _export(candidate: Candidate, slot: Slot, scratch: Path) -> Export:
    manifest, signature = candidate.manifest, slot.signature
    units = Units.of(candidate, signature)
    originals, notes, kinds = [], [], []
    for file in map(candidate.model_file, [manifest.edge] if manifest.edge else manifest.model):
        kinds.append(kind := identify(file))
        if kind == "onnx":
            graph, content = read_onnx(file)
            original = Original(graph, manifest, content)
        elif manifest.edge:
            raise BadCandidate("export.format", f"`edge` must be an ONNX file, and {file.name} is {DESCRIPTIONS[kind]}")
        else:
            original, said = offline.convert(candidate, file, kind, units.scaled(trial_rows(signature)), slot, scratch)
            notes += said
            rewrite.strip_metadata(original.graph)
            original.graph.ir_version = max(4, onnx.helper.find_min_ir_version_for(original.graph.opset_import, True))
        check_fits(original.graph, 0, slot.edge)
        takes_float64 = any(
            each.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE for each in original.graph.graph.input
        )
        if takes_float64 or (kind != "onnx" and rewrite.uses_float64(original.graph)):
            rewrite.to_float32(original.graph)
            original = replace(original, content=None)
            notes.append(NARROWED)
        originals.append(original)
    try:
        formed = form(
            originals, units, signature, "fp32" if manifest.edge else slot.edge.precision, bool(manifest.edge)
        )
        model = _finish(formed, candidate, slot)
    except ModelError as error:
        raise invalid(error) from None
    graph = ModelProto.FromString(model.onnx)
    check_fits(graph, len(model.onnx), slot.edge)
    changes = list(dict.fromkeys([*notes, *formed.changes, *["guard built in"] * bool(manifest.guard)]))
    source = DESCRIPTIONS[kinds[0]] if len(kinds) == 1 else f"an ensemble of {len(kinds)}"
    unchanged = model.onnx == originals[0].content
    summary = (
        f"{'the ready-made edge file' if manifest.edge else source} {'ships as it is' if unchanged else 'exported'}: "
        f"{len(model.onnx):,} bytes, opset {opset(graph)}, giving {', '.join(model.binding.outputs)}"
        + "".join(f"; {change}" for change in changes if change != "wrapped")
    )
    evidence = {
        "format": kinds[0],
        "members": len(kinds),
        "digest": model.digest,
        "bytes": len(model.onnx),
        "unchanged": unchanged,
        "opset": opset(graph),
        "ir_version": graph.ir_version,
        "precision": slot.edge.precision,
        "roles": list(model.binding.outputs),
        "single_row": model.binding.single_row,
        "state_size": len(model.binding.state.initial) if model.binding.state else 0,
        "operators": dict(Counter(node.op_type for node in nodes(graph)).most_common()),
        "changes": changes,
        "tools": _tools(),
    }
    return Export(model, candidate, summary, evidence, formed)


def _finish(formed: Formed, candidate: Candidate, slot: Slot) -> Model:
    """The last step for a submitted model and for a rebuilt one alike."""
    model = formed.model
    if formed.mixes_rows:  # a controller gives it one row, so the gates must too
        model = Model(model.onnx, replace(model.binding, single_row=True))
    if candidate.manifest.guard:
        from interlock.artifacts.guard.graph import guarded  # which imports this package
        from interlock.artifacts.guard.spec import Guard

        model = guarded(model, Guard.read(candidate.folder / candidate.manifest.guard, slot.signature), slot.signature)
    return model


@cache
def _tools() -> dict[str, str]:
    return {name: version(name) for name in ("torch", "onnx", "onnxscript", "onnxruntime", "numpy")}

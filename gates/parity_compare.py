"""Runs the offline model and the edge file on the same probes, and measures how far apart they are."""

from collections.abc import Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from interlock.artifacts import probes
from interlock.artifacts.candidate import Candidate
from interlock.artifacts.dataset import Dataset
from interlock.artifacts.errors import BadCandidate
from interlock.artifacts.export.behaviour import Behaviour, observe
from interlock.artifacts.export.formats import identify
from interlock.artifacts.export.offline import Pass
from interlock.artifacts.export.pipeline import NARROWED, disk_faults
from interlock.artifacts.export.wiring import Array, Tensors
from interlock.artifacts.slot import Slot
from interlock.controller.runner import BATCH_ROWS, Model
from interlock.gates.case import Case
from interlock.gates.parity_gaps import Gap, Scale, lost

SEQUENCE_STEPS = 32
PLACES = ("typical", "corners", "range")


@dataclass(frozen=True)
class Comparison:
    against: str
    note: str
    advice: str
    float64: bool
    steps: int
    non_finite: Gap
    places: dict[str, Gap]
    batches: dict[int, Gap]

    def within(self, limit: float) -> bool:
        gaps = (*self.places.values(), *self.batches.values())
        return not self.non_finite.rows and all(gap.share <= limit for gap in gaps)


def _stands_alone(candidate: Candidate) -> bool:
    """There is no offline model: the candidate holds only what ships."""
    files = [candidate.model_file(name) for name in candidate.manifest.model]
    ready = candidate.manifest.edge and candidate.model_file(candidate.manifest.edge).read_bytes()
    return all(identify(file) == "onnx" and (not ready or file.read_bytes() == ready) for file in files)


def run_ahead(
    pool: Executor, candidate: Candidate, data: Dataset, scratch: Path, rows: int
) -> Future[Behaviour] | None:
    """Starts the offline model's child, which needs nothing from export unless there are seeds or an `edge` file."""
    if candidate.manifest.edge or candidate.manifest.seeds or _stands_alone(candidate):
        return None
    x, _ = _probes(data, rows)
    return pool.submit(_observe, candidate, data.slot, scratch, x, len(x))


def compare(case: Case, rows: int, limit: float) -> Comparison:
    """The edge file takes every probe alone, and so does an offline model.

    The reference evaluator is slow, and no export lies between it and the edge file. So it first takes the probes in
    batches and an eighth of them alone, and takes them all alone only if that shows a difference.
    """
    candidate, formed = case.export.candidate, case.export.formed
    alone = _stands_alone(candidate)
    x, kinds = _probes(case.data, max(rows // 4, 64) if alone else rows)
    offline = partial(_observe, candidate, case.slot, case.scratch, x, names=formed.outputs, alone=alone)
    said = _run(formed.model, x, 1)
    if alone and not formed.model.binding.single_row and (quick := offline(len(x) // 8)).passes[-1]:
        found = _measure(case, x, kinds, limit, replace(quick, passes=quick.passes[::-1]), said, alone)
        if found.within(limit):
            return found
    return _measure(case, x, kinds, limit, case.offline.result() if case.offline else offline(len(x)), said, alone)


def _observe(
    candidate: Candidate,
    slot: Slot,
    scratch: Path,
    x: Array,
    singly: int,
    names: Sequence[str] = (),
    alone: bool = False,
) -> Behaviour:
    passes = [Pass(singly, 1, SEQUENCE_STEPS), Pass(len(x) // 8, 2), Pass(len(x), min(len(x) // 3, BATCH_ROWS))]
    with disk_faults():
        return observe(candidate, x, passes, slot, scratch, "parity", names, alone)


def _measure(
    case: Case, x: Array, kinds: Array, limit: float, offline: Behaviour, said: Tensors, alone: bool
) -> Comparison:
    """The first pass covers every probe. The other passes, and what the edge file `said`, are held to it."""
    export, signature, edge = case.export, case.signature, case.export.formed.model
    first = offline.passes[0]
    assert first
    if first.keys() != edge.binding.outputs.keys():
        raise BadCandidate(
            "parity.outputs",
            f"the offline model gives {', '.join(first)}, and the edge file {', '.join(edge.binding.outputs)}",
        )
    recurrent = offline.recurrent or edge.binding.state is not None
    order = list(first)
    wanted = _table(first, order)
    got = _table(said, order)
    scale = Scale(signature, first, wanted, kinds, x, limit)
    excused = got if recurrent else _excuse_edges(edge, x, got, wanted, scale, order)
    float64 = offline.float64 or NARROWED in export.evidence["changes"]
    batches = {}
    for size, together in zip((2, BATCH_ROWS), offline.passes[1:], strict=True):
        gaps = [scale.gap(_table(together, order), wanted, "the offline model's ")] if together else []
        if not edge.binding.single_row:  # the other gates run it in batches of BATCH_ROWS
            filled = x[: len(x) // 8] if size == 2 else np.resize(x, (max(len(x), size), x.shape[1]))
            batched = _table(_run(edge, filled, size), order)[: len(x)]
            gaps.append(scale.gap(batched, got))
        if gaps:
            batches[size] = max(gaps, key=lambda gap: gap.share)
    return Comparison(
        against="ONNX's reference evaluator" if alone else "the offline model",
        note="no offline model: ONNX Runtime was compared with ONNX's reference evaluator" if alone else "",
        advice=_advice(case, float64, offline.recurrent and edge.binding.state is None, alone),
        float64=float64,
        steps=SEQUENCE_STEPS if recurrent else 1,
        non_finite=scale.worst(lost(got, wanted).astype(np.float64), got, wanted),
        places={place: scale.gap(excused, wanted, only=kinds == at) for at, place in enumerate(PLACES)},
        batches=batches,
    )


def _probes(data: Dataset, rows: int) -> tuple[Array, Array]:
    """Rows of the three kinds, in turns of one sequence each, and the kind of each.

    Inner rows are moved by less than float32 can show: a float64 model sees what rounding its inputs would lose.
    """
    rows = -(-rows // SEQUENCE_STEPS) * SEQUENCE_STEPS
    signature, random = data.slot.signature, np.random.default_rng(0)
    whole, regime = signature.range, signature.regime
    typical = probes.typical(data, rows, 11)
    ends = np.concatenate([probes.corners(whole, rows // 4, 12), probes.corners(regime, rows // 8, 13)])
    faces = probes.typical(data, rows - len(ends), 14)
    marks = np.stack([whole.low, whole.high, regime.low, regime.high, np.clip(0, whole.low, whole.high)])
    columns = random.integers(len(whole.low), size=len(faces))
    faces[np.arange(len(faces)), columns] = marks[random.integers(len(marks), size=len(faces)), columns]
    faces[0] = marks[-1]
    wide = probes.uniform(whole, rows, 15)
    # In many dimensions a uniform row is far out on some input, so some rows leave the typical ones on a few only.
    near = random.random(wide.shape) > np.resize([1.0, 1.0, 0.3, 1 / len(whole.low)], rows)[:, None]
    wide = np.where(near, probes.typical(data, rows, 16), wide)
    wide[::8] = probes.uniform(regime, len(wide[::8]), 17)
    parts = [each.astype(np.float32) for each in (typical, random.permutation(np.concatenate([ends, faces])), wide)]
    x = np.stack([part.reshape(-1, SEQUENCE_STEPS, part.shape[1]) for part in parts], axis=1).reshape(3 * rows, -1)
    low, high = np.array([column.range for column in signature.inputs]).T
    exact = (x == np.rint(x)) | (x[:, None, :] == marks).any(axis=1)
    coarse = np.abs(np.spacing(x)) > 1e-5 * (high - low)
    moved = np.clip(x + random.uniform(-0.24, 0.24, x.shape) * np.spacing(x), low, high)
    return np.where(exact & ~coarse, x, moved), np.arange(len(x)) // SEQUENCE_STEPS % 3


def _run(model: Model, x: Array, size: int) -> Tensors:
    if model.binding.state is not None:
        return dict(model.predict(x, np.arange(len(x)) % SEQUENCE_STEPS == 0).tensors)
    return dict(model.step(x, batch=size)[0].tensors)


def _table(tensors: Tensors, order: list[str]) -> Array:
    return np.concatenate([tensors[role] for role in order], axis=1).astype(np.float64)


def _excuse_edges(edge: Model, x: Array, got: Array, wanted: Array, scale: Scale, order: list[str]) -> Array:
    """On a step of the function, rounding picks the side. A row is excused if the next float32 gives the other side."""
    got = got.copy()
    jumps = (scale.shares(got, wanted, slice(len(got))) > max(scale.limit, 1e-2)).any(axis=1)
    rows = np.flatnonzero(jumps & (scale.kinds > 0))  # a step that typical rows sit on is a real difference
    if not len(rows):
        return got
    regime = scale.signature.regime
    outward = np.sign(x[rows] - (regime.low / 2 + regime.high / 2))
    step = 2 * np.spacing(np.maximum(np.abs(regime.low), np.abs(regime.high)))
    for direction in (outward, -outward):
        beside = _table(_run(edge, x[rows] + direction * step, 1), order)
        matches = ((scale.shares(beside, wanted, rows) <= scale.limit) & ~lost(beside, wanted[rows])).all(axis=1)
        got[rows[matches]] = beside[matches]
    return got


def _advice(case: Case, float64: bool, frozen: bool, alone: bool) -> str:
    if frozen:
        return "The offline model keeps state from call to call, and the edge file does not; leave `edge` out"
    if float64:
        return (
            "The model needs float64 precision, which is lost in the float32 that controllers use; subtract large "
            "offsets before the values reach the model"
        )
    if case.export.candidate.manifest.edge:
        return "Make the edge file again from this model; a quantised one needs the slot's `edge.precision` to match"
    if (precision := case.slot.edge.precision) != "fp32":
        return f"The model does not bear {precision} weights; normalise its inputs, or train it with quantisation"
    if alone:
        return "The graph is ill-conditioned, or uses an operator that the two runtimes read differently"
    traced = [change for change in case.export.evidence["changes"] if "trace" in change]
    return "".join(f"{each}. " for each in traced) + (
        "Export fixes a Python `if` on a value, and may drop a change made in place through a view; use torch.where, "
        "and operations that return a new tensor"
    )

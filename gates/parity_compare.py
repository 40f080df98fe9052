"""Runs the offline model and the edge file on the same probes, and measures how far apart they are."""

from dataclasses import dataclass, field
from decimal import ROUND_CEILING, Context

import numpy as np

from interlock.artifacts import probes
from interlock.artifacts.errors import BadCandidate
from interlock.artifacts.export.behaviour import observe
from interlock.artifacts.export.formats import identify
from interlock.artifacts.export.offline import Pass
from interlock.artifacts.export.pipeline import NARROWED, disk_faults
from interlock.artifacts.export.wiring import Array, Tensors
from interlock.controller.prediction import ABSTAIN_AT, Prediction
from interlock.controller.runner import BATCH_ROWS, Model
from interlock.controller.signature import Signature
from interlock.gates.case import Case

SEQUENCE_STEPS = 32
PLACES = ("typical", "corners", "range")


@dataclass(frozen=True)
class Gap:
    """The worst cell among `of` rows, of which `rows` are past the tolerance."""

    share: float
    rows: int
    of: int
    subject: str
    got: float
    wanted: float
    where: str

    @property
    def enough(self) -> float:
        """`share`, rounded up to two figures."""
        return float(Context(2, ROUND_CEILING).create_decimal(repr(self.share)))

    def describe(self, against: str) -> str:
        return f"{self.subject} is {self.got:.7g} where {against} gives {self.wanted:.7g}{self.where}"


@dataclass(frozen=True)
class Comparison:
    against: str
    note: str
    advice: str
    float64: bool
    steps: int
    non_finite: Gap
    places: dict[str, Gap]
    batches: dict[int, Gap] = field(default_factory=dict)


def compare(case: Case, rows: int, limit: float) -> Comparison:
    export, signature = case.export, case.signature
    candidate, edge = export.candidate, export.formed.model
    files = [candidate.model_file(name) for name in candidate.manifest.model]
    ready = candidate.manifest.edge and candidate.model_file(candidate.manifest.edge).read_bytes()
    alone = all(identify(file) == "onnx" and (not ready or file.read_bytes() == ready) for file in files)
    rows = max(rows // 4, 64) if alone else rows  # the evaluator is slow, and no export lies between the two sides
    rows = -(-rows // SEQUENCE_STEPS) * SEQUENCE_STEPS
    x, kinds = _probes(case, rows)
    passes = [Pass(len(x), 1, SEQUENCE_STEPS), Pass(len(x) // 8, 2), Pass(len(x), min(rows, BATCH_ROWS))]
    with disk_faults():
        offline = observe(candidate, x, passes, case.slot, case.scratch, "parity", export.formed.outputs, alone)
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
    got = _table(_run(edge, x, 1), order)
    scale = _Scale(signature, first, wanted, kinds, x, limit)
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
        non_finite=scale.worst(_lost(got, wanted).astype(np.float64), got, wanted),
        places={place: scale.gap(excused, wanted, only=kinds == at) for at, place in enumerate(PLACES)},
        batches=batches,
    )


def _probes(case: Case, rows: int) -> tuple[Array, Array]:
    """Rows of the three kinds, in turns of one sequence each, and the kind of each.

    Inner rows are moved by less than float32 can show: a float64 model sees what rounding its inputs would lose.
    """
    signature, random = case.signature, np.random.default_rng(0)
    whole, regime = signature.range, signature.regime
    typical = probes.typical(case.data, rows, 11)
    ends = np.concatenate([probes.corners(whole, rows // 4, 12), probes.corners(regime, rows // 8, 13)])
    faces = probes.typical(case.data, rows - len(ends), 14)
    marks = np.stack([whole.low, whole.high, regime.low, regime.high, np.clip(0, whole.low, whole.high)])
    columns = random.integers(len(whole.low), size=len(faces))
    faces[np.arange(len(faces)), columns] = marks[random.integers(len(marks), size=len(faces)), columns]
    faces[0] = marks[-1]
    wide = probes.uniform(whole, rows, 15)
    # In many dimensions a uniform row is far out on some input, so some rows leave the typical ones on a few only.
    near = random.random(wide.shape) > np.resize([1.0, 1.0, 0.3, 1 / len(whole.low)], rows)[:, None]
    wide = np.where(near, probes.typical(case.data, rows, 16), wide)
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
    parts: list[Prediction] = [model.predict(x[at : at + size]) for at in range(0, len(x), size)]
    return {role: np.concatenate([part.tensors[role] for part in parts]) for role in model.binding.outputs}


def _table(tensors: Tensors, order: list[str]) -> Array:
    return np.concatenate([tensors[role] for role in order], axis=1).astype(np.float64)


def _lost(got: Array, wanted: Array) -> Array:
    both_finite = np.isfinite(got) & np.isfinite(wanted)
    return np.asarray(~both_finite & (got != wanted) & ~(np.isnan(got) & np.isnan(wanted)))


class _Scale:
    """The magnitude that each cell's difference is a share of.

    On typical rows it is the column's largest value there, so that a value near zero is not held to a relative
    tolerance and a huge one at a corner cannot hide a small drift. Elsewhere it grows with the values found there.
    """

    def __init__(
        self, signature: Signature, roles: Tensors, wanted: Array, kinds: Array, x: Array, limit: float
    ) -> None:
        self.signature, self.x, self.kinds, self.limit = signature, x, kinds, limit
        role_of = np.array([role for role, table in roles.items() for _ in table.T])
        self.flags = role_of == "abstain"
        self.subjects = [_subject(signature, role, at) for role, table in roles.items() for at in range(table.shape[1])]
        size = np.where(np.isfinite(wanted), np.abs(wanted), 0)
        if (logits := role_of == "logits").any():
            size[:, logits] = size[:, logits].max(axis=1, keepdims=True)
        usual = size[kinds == 0].max(axis=0)
        usual = np.where(usual > 0, usual, size.max(axis=0))
        usual[np.isin(role_of, ("abstain", "probabilities", "confidence")) | (usual == 0)] = 1
        floors = np.stack([np.maximum(usual, np.quantile(size[kinds == at], 0.9, axis=0)) for at in range(3)])
        self.magnitude = np.maximum(size, floors[kinds])

    def shares(self, got: Array, wanted: Array, rows: Array | slice) -> Array:
        """Per cell. A flag that falls on the other side of its threshold is as wrong as can be."""
        with np.errstate(invalid="ignore"):
            shares = np.abs(got - wanted[rows]) / self.magnitude[rows]
        flipped = self.flags & ((got < ABSTAIN_AT) != (wanted[rows] < ABSTAIN_AT))
        return np.where(np.isfinite(shares), np.where(flipped & (shares > 1e-6), np.maximum(shares, 1), shares), 0)

    def gap(self, got: Array, wanted: Array, whose: str = "", only: Array | None = None) -> Gap:
        shares = self.shares(got, wanted, slice(len(got)))
        if only is None:  # between batch sizes
            return self.worst(np.maximum(shares, _lost(got, wanted[: len(got)])), got, wanted, whose)
        shares *= only[:, None]
        flipped = self.flags & (shares >= 1) & ((got < ABSTAIN_AT) != (wanted < ABSTAIN_AT))
        shares[flipped] = flipped.sum() / only.sum()  # a flag has no near miss, so its measure is the share of rows
        return self.worst(shares, got, wanted, whose, int(only.sum()))

    def worst(self, shares: Array, got: Array, wanted: Array, whose: str = "", of: int = 0) -> Gap:
        row, column = np.unravel_index(shares.argmax(), shares.shape)
        cells = [f"{name}={value:.6g}" for name, value in zip(self.signature.input_names, self.x[row], strict=True)]
        # A training row is not quoted: it could also be in the holdout.
        where = f" at {', '.join(cells[:12])}{', ...' if cells[12:] else ''}" if self.kinds[row] else ""
        past = int((shares > self.limit).any(axis=1).sum())
        subject = whose + self.subjects[column]
        return Gap(
            float(shares[row, column]), past, of or len(got), subject, got[row, column], wanted[row, column], where
        )


def _subject(signature: Signature, role: str, column: int) -> str:
    if role in ("logits", "probabilities"):
        return f"the score of {signature.outputs[0].classes[column]}"
    if role in ("value", "sigma"):
        return ("sigma of " if role == "sigma" else "") + signature.output_names[column]
    return role


def _excuse_edges(edge: Model, x: Array, got: Array, wanted: Array, scale: _Scale, order: list[str]) -> Array:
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
        matches = ((scale.shares(beside, wanted, rows) <= scale.limit) & ~_lost(beside, wanted[rows])).all(axis=1)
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

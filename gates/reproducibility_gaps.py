"""How far apart two models are on the same rows, as a share of each output's spread."""

from dataclasses import dataclass

import numpy as np

from interlock.artifacts import probes
from interlock.artifacts.errors import BadCandidate
from interlock.artifacts.export.wiring import Array, Tensors
from interlock.controller.prediction import ABSTAIN_AT, Prediction
from interlock.controller.signature import Signature

REGIME_ROWS = 512
OUTSIDE_ROWS = 512
# Extrapolation magnifies small differences in the weights, so a difference outside the regime counts for this much.
OUTSIDE_WEIGHT = 0.2


@dataclass(frozen=True)
class Control:
    """The model from shuffled labels, beside the submitted one.

    `moved` is how far they differ, and `learnt` whether it fits those labels better. `kept` is the largest share of
    an output's response that outlasts the shuffle: about 0 for a model trained from nothing, and 1 for a copy.
    """

    moved: float
    learnt: bool
    kept: float


def rows_to_compare(signature: Signature, seen: Array) -> Array:
    """The `seen` rows, some that fill the regime, and some that leave it on one input or on all."""
    wide = probes.uniform(signature.range, OUTSIDE_ROWS, 22)
    rows, columns = np.indices(wide.shape)
    leaves = (rows % 2 == 0) | (rows // 2 % wide.shape[1] == columns)
    outside = np.where(leaves, wide, probes.uniform(signature.regime, OUTSIDE_ROWS, 23))
    return np.concatenate([seen, probes.uniform(signature.regime, REGIME_ROWS, 21), outside])


def _columns(signature: Signature, roles: Tensors) -> dict[str, Array]:
    """What a controller acts on, by subject."""
    prediction = Prediction(roles)
    columns: Tensors = {}
    if prediction.probabilities is not None:
        columns[signature.output_names[0]] = prediction.probabilities
    for role, prefix in (("value", ""), ("sigma", "sigma of ")):
        if role in roles:
            columns |= {prefix + name: roles[role][:, [at]] for at, name in enumerate(signature.output_names)}
    if "confidence" in roles:
        columns["confidence"] = roles["confidence"]
    if "abstain" in roles:
        columns["abstain"] = ~(roles["abstain"] < ABSTAIN_AT)
    return {subject: table.astype(np.float64) for subject, table in columns.items()}


def _alike(signature: Signature, submitted: Tensors, rebuilt: Tensors) -> tuple[Tensors, Tensors]:
    ours, theirs = _columns(signature, submitted), _columns(signature, rebuilt)
    if ours.keys() != theirs.keys():
        raise BadCandidate("reproducibility.bad_model", "the model that the recipe wrote has other outputs")
    return ours, theirs


def differences(signature: Signature, submitted: Tensors, rebuilt: Tensors, seen: int) -> dict[str, float]:
    """Per subject, the largest of the shares on the `seen` training rows, in the regime, and outside it."""
    ours, theirs = _alike(signature, submitted, rebuilt)
    inside, outside = (slice(seen), slice(seen, -OUTSIDE_ROWS)), slice(-OUTSIDE_ROWS, None)
    return {
        subject: max(
            *(_share(subject, table[rows], theirs[subject][rows]) for rows in inside),
            OUTSIDE_WEIGHT * _share(subject, table[outside], theirs[subject][outside], none_finite=0),
        )
        for subject, table in ours.items()
    }


def _share(subject: str, ours: Array, theirs: Array, none_finite: float = float("inf")) -> float:
    finite = np.isfinite(ours).all(axis=1)
    if (finite != np.isfinite(theirs).all(axis=1)).any():
        return float("inf")
    if not finite.any():
        return none_finite
    ours, theirs = ours[finite], theirs[finite]
    if subject == "abstain":
        return float((ours != theirs).mean())
    return float(np.sqrt(np.mean((ours - theirs) ** 2)) / spread(subject, ours))


def spread(subject: str, table: Array) -> float:
    """A sigma or a confidence may be constant and still be right, so it is measured against its own size."""
    size = np.sqrt(np.mean(table**2))
    own = size if subject.startswith("sigma of ") or subject == "confidence" else np.sqrt(table.var(axis=0).mean())
    return float(max(own, 1e-4 * size, 1e-30))


def control(signature: Signature, submitted: Tensors, rebuilt: Tensors, labels: Array, limit: float) -> Control:
    """On the first rows, whose shuffled `labels` the `rebuilt` model was given."""
    ours, theirs = _alike(signature, submitted, rebuilt)
    targets = list(labels.T[:, :, None])
    if signature.task == "classification":
        targets = [labels == np.arange(len(signature.outputs[0].classes))]
    moved, learnt, kept = 0.0, False, 0.0
    for name, target in zip(signature.output_names, targets, strict=True):
        before, after = ours[name][: len(labels)], theirs[name][: len(labels)]
        share, response = _share(name, before, after), before - before.mean(axis=0)
        learnt |= share > limit and np.mean((after - target) ** 2) < (1 - limit) * np.mean((before - target) ** 2)
        moved, kept = max(moved, share), max(kept, float(np.mean(response * after)) / spread(name, before) ** 2)
    return Control(moved, bool(learnt), kept)

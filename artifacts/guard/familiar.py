"""Where inside the regime a model has seen data. Training rows give the shape, and validation rows its reach."""

import numpy as np

from interlock.artifacts.guard.spec import Hole, Neighbourhood, rounded
from interlock.controller.distance import TrainingDistance
from interlock.controller.signature import Box, Floats

QUANTILE, HEADROOM = 0.995, 1.15
LEAST_REACH = 0.05  # standard deviations, for data that sits on a few exact points
FOLDS = 5
MAX_ROTATED = 64
THINNEST = 1e-4  # variance, of standardised inputs
MIN_HOLE = 0.05  # of the regime's width
HOLE_MARGIN = 0.01
EDGE_MARGIN = 0.25  # of the data's span
MAX_IN_HOLES = 0.005


def fit_neighbourhoods(train: Floats, validation: Floats | None) -> tuple[Neighbourhood, ...]:
    """One over standardised inputs, and one over whitened ones, which sees sensors that have ceased to agree."""
    mean, scale = standardiser(train)
    if not scale.any():
        return ()
    seen, unseen = (train - mean) * scale, None if validation is None else (validation - mean) * scale
    centres, reach = _clusters(seen, unseen)
    found = [Neighbourhood(mean=rounded(mean), scale=rounded(scale / reach), centres=rounded(centres / reach))]
    if np.count_nonzero(scale) > 1 and len(scale) <= MAX_ROTATED:
        variances, axes = np.linalg.eigh(np.cov(seen.T))
        turn = axes / np.sqrt(np.maximum(variances, THINNEST))
        centres, reach = _clusters(seen @ turn, None if unseen is None else unseen @ turn)
        parts = {"mean": mean, "scale": scale, "rotation": turn / reach, "centres": centres / reach}
        found.append(Neighbourhood(**{name: rounded(part) for name, part in parts.items()}))
    return tuple(found)


def _clusters(seen: Floats, unseen: Floats | None) -> tuple[Floats, float]:
    """Centres, and how far from them new rows lie. Without new rows, each stretch of the table stands in, in turn."""

    def nearest(rows: Floats) -> TrainingDistance:
        fitted = TrainingDistance.fit(rows)
        return TrainingDistance(np.zeros(1), np.ones(1), fitted.centres * fitted.scale + fitted.mean)

    whole = nearest(seen)
    if unseen is None:
        folds = np.array_split(np.arange(len(seen)), FOLDS)
        distances = np.concatenate([nearest(np.delete(seen, fold, axis=0))(seen[fold]) for fold in folds])
    else:
        distances = whole(unseen)
    reach = max(LEAST_REACH, *(float(np.quantile(each, QUANTILE)) for each in (distances, whole(seen))))
    return whole.centres, HEADROOM * reach


def fit_holes(train: Floats, validation: Floats | None, regime: Box) -> tuple[Hole, ...]:
    """A gap in one input hides among many others from any distance. Gaps that new rows fall into are only chance."""
    if validation is None:
        train, validation = np.split(train, [len(train) - len(train) // FOLDS])
    holes = []
    for index, (low, high) in enumerate(zip(regime.low.tolist(), regime.high.tolist(), strict=True)):
        values, others = np.unique(train[:, index]).astype(np.float64), validation[:, index]
        margin = HOLE_MARGIN * (high - low)
        beyond = max(margin, EDGE_MARGIN * (values[-1] - values[0]))
        starts = np.concatenate([[low - margin], values[:-1] + margin, [values[-1] + beyond]])
        ends = np.concatenate([[values[0] - beyond], values[1:] - margin, [high + margin]])
        gaps = [rounded(gap) for gap in np.column_stack([starts, ends])[ends - starts > MIN_HOLE * (high - low)]]
        visits = [((others > start) & (others < end)).mean() for start, end in gaps]
        if sum(visits) <= MAX_IN_HOLES:
            empty = (gap for gap, share in zip(gaps, visits, strict=True) if not share)
            holes += [Hole(input=index, low=start, high=end) for start, end in empty]
    return tuple(holes)


def standardiser(rows: Floats) -> tuple[Floats, Floats]:
    """Each column's mean, and the inverse of its spread; 0 for a column that never changes."""
    mean, spread = rows.mean(axis=0, dtype=np.float64), rows.std(axis=0, dtype=np.float64)
    varies = spread > 1e-6 * np.abs(mean) + 1e-30
    return mean, varies / np.where(varies, spread, 1)

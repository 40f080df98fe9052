"""Where inside the regime a model has seen data. Training rows give the shape, and validation rows its reach."""

import numpy as np

from interlock.artifacts.guard.spec import Hole, Neighbourhood, rounded
from interlock.controller.distance import TrainingDistance
from interlock.controller.signature import Box, Floats

QUANTILE, HEADROOM = 0.995, 1.15
MAX_ROTATED = 64
THINNEST = 1e-4  # variance, of standardised inputs
MIN_ROWS = 200
MIN_HOLE = 0.05  # of the regime's width
HOLE_MARGIN = 0.01
MAX_IN_HOLES = 0.005


def fit_neighbourhoods(train: Floats, validation: Floats) -> tuple[Neighbourhood, ...]:
    """One over standardised inputs, and one over whitened ones, which sees sensors that have ceased to agree."""
    if len(train) < MIN_ROWS:
        return ()
    train, validation = train.astype(np.float64), validation.astype(np.float64)
    plain = TrainingDistance.fit(train)
    unit = _reach(plain(validation))
    found = [
        Neighbourhood(
            mean=rounded(plain.mean), scale=rounded(1 / (plain.scale * unit)), centres=rounded(plain.centres / unit)
        )
    ]
    mean, spread = train.mean(axis=0), train.std(axis=0)
    varies = spread > 1e-6 * np.abs(mean)
    if varies.sum() > 1 and len(mean) <= MAX_ROTATED:
        scale = varies / np.where(varies, spread, 1)
        variances, axes = np.linalg.eigh(np.cov(((train - mean) * scale).T))
        rotation = axes / np.sqrt(np.maximum(variances, THINNEST))
        seen, unseen = ((rows - mean) * scale @ rotation for rows in (train, validation))
        # Whitening has set the scales, so the distance's own standardising is undone.
        shape = TrainingDistance.fit(seen)
        centres = shape.centres * shape.scale + shape.mean
        whitened = TrainingDistance(np.zeros_like(mean), np.ones_like(mean), centres)
        unit = HEADROOM * max(float(np.quantile(whitened(rows), QUANTILE)) for rows in (seen, unseen)) or 1.0
        found.append(
            Neighbourhood(
                mean=rounded(mean),
                scale=rounded(scale),
                rotation=rounded(rotation / unit),
                centres=rounded(centres / unit),
            )
        )
    return tuple(found)


def _reach(distances: Floats) -> float:
    return HEADROOM * max(1.0, float(np.quantile(distances, QUANTILE)))


def fit_holes(train: Floats, validation: Floats, regime: Box) -> tuple[Hole, ...]:
    """A gap in one input hides among many others from any distance. Gaps that new rows fall into are only chance."""
    holes = []
    for index, (low, high) in enumerate(zip(regime.low.tolist(), regime.high.tolist(), strict=True)):
        width, others = high - low, validation[:, index]
        if len(train) < MIN_ROWS or not width:
            continue
        margin = HOLE_MARGIN * width
        values = np.concatenate([[low - 2 * margin], np.unique(train[:, index]), [high + 2 * margin]])
        wide = np.flatnonzero(np.diff(values) > (MIN_HOLE + 2 * HOLE_MARGIN) * width)
        gaps = [rounded(values[at : at + 2] + np.array([margin, -margin])) for at in wide]
        visits = [((others > start) & (others < end)).mean() for start, end in gaps]
        if sum(visits) <= MAX_IN_HOLES:
            empty = (gap for gap, share in zip(gaps, visits, strict=True) if not share)
            holes += [Hole(input=index, low=start, high=end) for start, end in empty]
    return tuple(holes)

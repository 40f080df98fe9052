"""How far an input is from the training data, which also finds holes inside the regime's box.

It is the Euclidean distance, over standardised inputs, to the nearest k-means centre of the training rows. The unit is
the distance that 99% of those rows stay within.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from interlock.controller.signature import Floats

MAX_CENTRES = 128
ROWS_PER_CENTRE = 16
MAX_ROWS = 8192
ROUNDS = 8
QUANTILE = 0.99
DECIMALS = 4  # of the unit; shorter numbers load faster beside a control loop
SMALLEST_UNIT = 1e-3  # for data that sits on a few exact points


@dataclass(frozen=True, eq=False)
class TrainingDistance:
    """`centres` are in the space of `(x - mean) / scale`, where the unit is 1."""

    mean: Floats
    scale: Floats
    centres: Floats

    @classmethod
    def fit(cls, train: Floats) -> Self:
        """`train` is one or more finite rows. The same rows give the same result."""
        random = np.random.default_rng(0)
        rows = train[random.permutation(len(train))[: 2 * MAX_ROWS]].astype(np.float64)
        mean, scale = rows.mean(axis=0), rows.std(axis=0)
        scale = np.where(scale > 1e-6 * np.abs(mean), scale, np.maximum(1e-3 * np.abs(mean), 1e-6))
        rows = (rows - mean) / scale
        fitted = rows[:MAX_ROWS]
        centres = fitted[: min(MAX_CENTRES, max(1, len(fitted) // ROWS_PER_CENTRE))].copy()
        for _ in range(ROUNDS):
            nearest = ((centres**2).sum(axis=1) - 2 * fitted @ centres.T).argmin(axis=1)
            centres = np.array([fitted[nearest == index].mean(axis=0) for index in np.unique(nearest)])
        standardised = cls(np.zeros_like(mean), np.ones_like(scale), centres)
        unit = max(float(np.quantile(standardised(rows), QUANTILE)), SMALLEST_UNIT)
        return cls(mean, scale * unit, (centres / unit).round(DECIMALS))

    @cached_property
    def _expanded(self) -> tuple[Floats, Floats]:
        return -2 * self.centres.T.copy(), (self.centres**2).sum(axis=1)

    def __call__(self, x: Floats) -> Floats:
        """For one row or many."""
        weights, squares = self._expanded
        z = (x - self.mean) / self.scale
        excess = z.dot(weights) + squares
        # For one row, the first form costs a third of the second.
        squared = excess[excess.argmin()] + z.dot(z) if z.ndim == 1 else excess.min(axis=1) + np.vecdot(z, z)
        distance: Floats = abs(squared) ** 0.5  # rounding can take an exact 0 below it
        return distance

    def to_json(self) -> dict[str, Any]:
        return {"mean": self.mean.tolist(), "scale": self.scale.tolist(), "centres": self.centres.tolist()}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        return cls(*(np.array(fields[key], dtype=np.float64) for key in ("mean", "scale", "centres")))

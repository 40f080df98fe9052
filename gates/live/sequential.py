"""Bounds on a ratio of sums that stay valid however often they are looked at.

Method: batch means, with the Robbins-Siegmund boundary for a Brownian motion that is watched from a first look on.
Assumption: the series is stationary, and its dependence is short beside a thirty-second of its length. The guarantee
is asymptotic.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import ndtr, stdtrit

from interlock.controller.signature import Floats

CAPACITY = 512
BATCHES = 32
MIN_BATCHES = 8


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


@cache
def _first_boundary(confidence: float) -> float:
    """The `a` at which W(t) passes sqrt(t (a^2 + log t)), for some t >= 1, with probability 1 - confidence."""
    a = np.linspace(1.0, 6.0, 5001)
    crossing = ndtr(-a) + a * np.exp(-a * a / 2) / math.sqrt(2 * math.pi)
    return float(a[np.argmax(crossing <= 1 - confidence)])


class Series:
    """Sums of some columns over consecutive blocks of rows. When the blocks run out, neighbours are merged.

    With a `window`, the oldest blocks are dropped so that about that many rows remain.
    """

    def __init__(self, width: int, window: int | None = None) -> None:
        self.window = window
        self.rows = 0
        self._sums = np.zeros((CAPACITY, width))
        self._size = 1 if window is None else -(-2 * window // CAPACITY)
        self._first_look = 0

    def add(self, rows: Floats) -> None:
        if self.window is not None:
            rows = rows[-self.window :]
            if (stale := (self.rows + len(rows) - self.window) // self._size) > 0:
                self._sums = np.concatenate([self._sums[stale:], np.zeros_like(self._sums[:stale])])
                self.rows -= stale * self._size
        if not len(rows):
            return
        while self.rows + len(rows) > CAPACITY * self._size:
            merged = self._sums[::2] + self._sums[1::2]
            self._sums = np.concatenate([merged, np.zeros_like(merged)])
            self._size *= 2
        first, filled = divmod(self.rows, self._size)
        starts = np.arange(-filled, len(rows), self._size).clip(0)
        self._sums[first : first + len(starts)] += np.add.reduceat(rows, starts, axis=0, dtype=np.float64)
        self.rows += len(rows)

    @property
    def totals(self) -> Floats:
        return np.asarray(self._sums.sum(axis=0))

    def ratio(self, top: int, bottom: int, confidence: float) -> Estimate:
        """For columns that are never negative. Bounds are taken on the logarithm, as squared errors are skewed."""
        value, error, reach, _ = self._look(top, bottom, confidence)
        if not math.isfinite(reach):
            return Estimate(value, 0.0, math.inf)
        factor = math.exp(min(reach * error / value, 50.0)) if value else 1.0
        return Estimate(value, value / factor, value * factor)

    def share(self, top: int, bottom: int, confidence: float) -> Estimate:
        """For counts. Wilson's interval, on as many independent rows as would give the blocks' variance."""
        value, error, reach, count = self._look(top, bottom, confidence)
        if not math.isfinite(reach):
            return Estimate(value, 0.0, 1.0)
        variance = max(value * (1 - value), 0.0)
        pull = reach**2 / (min(count, variance / error**2) if error and variance else count)
        radius = math.sqrt(pull * variance + pull**2 / 4)
        return Estimate(value, (value + pull / 2 - radius) / (1 + pull), (value + pull / 2 + radius) / (1 + pull))

    def _look(self, top: int, bottom: int, confidence: float) -> tuple[float, float, float, float]:
        """The ratio, its standard error, how many of those the boundary lies away, and the bottom's total."""
        sums = self._sums[: -(-self.rows // self._size), [top, bottom]]
        above, below = map(float, sums.sum(axis=0))
        if not below > 0:
            return math.nan, math.inf, math.inf, 0.0
        batches = np.add.reduceat(sums, np.unique(np.arange(BATCHES) * len(sums) // BATCHES))
        value, filled = above / below, int((batches[:, 1] > 0).sum())
        if filled < MIN_BATCHES:
            return value, math.inf, math.inf, below
        residuals = batches[:, 0] - value * batches[:, 1]
        spread = float(residuals @ residuals)
        # What dependence is left between neighbouring batches widens the bound, as for a first-order autoregression.
        carry = min(max(float(residuals[1:] @ residuals[:-1]) / spread, 0.0), 0.8) if spread else 0.0
        error = math.sqrt(spread * filled / (filled - 1) * (1 + carry) / (1 - carry)) / below
        self._first_look = self._first_look or self.rows
        boundary = math.sqrt(_first_boundary(confidence) ** 2 + math.log(max(1.0, self.rows / self._first_look)))
        return value, error, float(-stdtrit(filled - 1, ndtr(-boundary))), below

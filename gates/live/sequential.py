"""Bounds on a running mean that stay valid however often they are looked at.

Method: the gates' bounds over blocks, each look at the confidence that the Robbins-Siegmund boundary gives for a
Brownian motion watched from the first look on. Assumption: the series is stationary, and its dependence is short
beside a thirty-second of its length. The guarantee is asymptotic.
"""

import math
from copy import copy
from dataclasses import replace
from functools import cache

import numpy as np
from scipy.special import ndtr

from interlock.controller.signature import Floats
from interlock.gates.statistics.blocks import MIN_BLOCKS, Blocks, Doubles, Estimate

CELLS = 512


@cache
def _first_boundary(confidence: float) -> float:
    """The `a` at which W(t) passes sqrt(t (a^2 + log t)), for some t >= 1, with probability 1 - confidence."""
    a = np.linspace(1.0, 6.0, 5001)
    crossing = ndtr(-a) + a * np.exp(-a * a / 2) / math.sqrt(2 * math.pi)
    return float(a[np.argmax(crossing <= 1 - confidence)])


class Series:
    """Sums of rows of some shape over consecutive cells. When the cells run out, neighbours are merged.

    With a `window`, the oldest cells are dropped so that about that many rows remain.
    """

    def __init__(self, shape: tuple[int, ...], window: int | None = None) -> None:
        self.window = window
        self.rows = 0
        self._sums = np.zeros((*shape, CELLS))
        self._size = 1 if window is None else -(-2 * window // CELLS)
        self._first_look = 0

    def add(self, values: Floats) -> None:
        """The last axis of `values` is the rows."""
        if self.window is not None:
            values = values[..., -self.window :]
            if (stale := (self.rows + values.shape[-1] - self.window) // self._size) > 0:
                self._sums = np.roll(self._sums, -stale, axis=-1)
                self._sums[..., -stale:] = 0
                self.rows -= stale * self._size
        if not (count := values.shape[-1]):
            return
        while self.rows + count > CELLS * self._size:
            merged = self._sums[..., ::2] + self._sums[..., 1::2]
            self._sums = np.concatenate([merged, np.zeros_like(merged)], axis=-1)
            self._size *= 2
        first, filled = divmod(self.rows, self._size)
        starts = np.maximum(np.arange(-filled, count, self._size), 0)
        self._sums[..., first : first + len(starts)] += np.add.reduceat(values, starts, axis=-1, dtype=np.float64)
        self.rows += count

    @property
    def sums(self) -> Doubles:
        """The last axis is the cells, in order."""
        return self._sums

    def latest(self, part: int) -> Series:
        """The last `part`th of the cells that are in use."""
        used = -(-self.rows // self._size)
        first = used - -(-used // part)
        tail = copy(self)
        tail._sums, tail.rows = self._sums[..., first:used], self.rows - first * self._size
        return tail

    def look(self, confidence: float) -> float:
        """The confidence for a bound now, so that the bounds of all looks hold together at `confidence`."""
        self._first_look = self._first_look or self.rows
        growth = max(1.0, self.rows / max(self._first_look, 1))
        return float(ndtr(math.sqrt(_first_boundary(confidence) ** 2 + math.log(growth))))


def share(hits: Doubles, counts: Doubles, level: float) -> Estimate:
    blocks = Blocks.of(hits, counts)
    return blocks.proportion(level) if len(blocks) >= MIN_BLOCKS else Estimate(blocks.value, 0.0, 1.0)


def ratio(top: Doubles, bottom: Doubles, counts: Doubles, level: float) -> Estimate:
    """Of two sums of squared errors, by the delta method on the logarithm."""
    value = float(top.sum() / bottom.sum()) if bottom.any() else math.nan
    residuals = Blocks.of(top - value * bottom, counts)
    if len(residuals) < MIN_BLOCKS or not math.isfinite(value):
        return Estimate(value, 0.0, math.inf)
    radius = min(residuals.student(level).high * residuals.rows / top.sum(), 20.0) if value else 0.0
    return Estimate(value, value * math.exp(-radius), value * math.exp(radius) + _unseen(top, bottom, value))


def mean_square(squares: Doubles, counts: Doubles, level: float) -> Estimate:
    """A run that has missed the tail looks small and steady, so the upper bound is also at least the bootstrap's."""
    plain = ratio(squares, counts, counts, level)
    if math.isinf(plain.high):
        return plain
    skewed = Blocks.of(squares, counts).bootstrap(level).high + _unseen(squares, counts, plain.value)
    return replace(plain, high=max(plain.high, skewed))


def _unseen(top: Doubles, bottom: Doubles, value: float) -> float:
    """What the ratio would gain if its worst cell came twice more.

    Squared errors are skewed: a run that has met few large ones has both a low mean and a narrow spread, and of many
    looks one will catch it so. No resampling of that run can show the errors that it has not met.
    """
    return 2 * float((top - value * bottom).max() / bottom.sum())

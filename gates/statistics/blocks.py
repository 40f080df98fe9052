"""Confidence bounds on a mean over rows that are not independent.

Rows are summed into fine cells as they stream by: runs of neighbouring rows, or whole groups. For a bound, the cells
that hold any of the rows in question are merged into at most 32 blocks. Groups are taken as independent. Blocks of a
series are taken as an AR(1) process, so what correlation is left between neighbours widens the bound.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from interlock.gates.statistics.proportion import wilson

CELLS = 1024
MAX_BLOCKS, MIN_BLOCKS, ROWS_PER_BLOCK = 32, 10, 20
MAX_CORRELATION = 0.8
RESAMPLES = 4000

Doubles = NDArray[np.float64]
Cells = NDArray[np.intp]


@dataclass(frozen=True)
class Estimate:
    """`low` and `high` are each a one-sided bound."""

    value: float
    low: float
    high: float

    def root(self) -> Estimate:
        return Estimate(*(math.sqrt(max(0.0, each)) for each in (self.value, self.low, self.high)))

    def to_json(self) -> dict[str, float]:
        return {"value": self.value, "low": self.low, "high": self.high}


def cells_of(units: NDArray[np.integer[Any]], count: int) -> Cells:
    """The cell of each row, from its place among `count` rows, or its group's among `count` groups."""
    return units.astype(np.intp, copy=False) * CELLS // count


def sum_by_cell(cells: Cells, values: NDArray[Any]) -> Doubles:
    """`[CELLS, ...]` sums of `values`, whose first axis is the rows. `cells` never falls."""
    sums = np.zeros((CELLS, *values.shape[1:]))
    if len(cells):
        filled = np.flatnonzero(count_by_cell(cells))
        sums[filled] = np.add.reduceat(values, np.searchsorted(cells, filled), axis=0, dtype=np.float64)
    return sums


def count_by_cell(cells: Cells) -> Cells:
    """`cells` never falls."""
    return np.diff(np.searchsorted(cells, np.arange(CELLS + 1)))


@dataclass(frozen=True)
class Blocks:
    """One quantity's sum and its number of rows, per block."""

    sums: Doubles
    counts: Doubles
    grouped: bool

    @classmethod
    def of(cls, sums: NDArray[Any], counts: NDArray[Any], grouped: bool = False) -> Self:
        """From sums and counts per cell."""
        sums, counts = sums[counts > 0], counts[counts > 0]
        wanted = MAX_BLOCKS if grouped else min(max(int(counts.sum()) // ROWS_PER_BLOCK, MIN_BLOCKS), MAX_BLOCKS)
        if len(counts) > wanted:
            weights = np.ones_like(counts) if grouped else counts
            blocks = ((weights.cumsum() - weights) * wanted // weights.sum()).astype(np.intp)
            sums, counts = (np.bincount(blocks, each).astype(np.float64) for each in (sums, counts))
            sums, counts = sums[counts > 0], counts[counts > 0]
        return cls(sums, counts, grouped)

    @classmethod
    def of_rows(cls, values: NDArray[Any], groups: NDArray[Any] | None = None) -> Self:
        """From one value a row, in time order; with `groups`, in any order."""
        units = np.arange(len(values)) if groups is None else np.unique(groups, return_inverse=True)[1]
        cells = cells_of(units, int(units.max(initial=0)) + 1)
        sums, counts = (np.bincount(cells, each, CELLS).astype(np.float64) for each in (values, None))
        return cls.of(sums, counts, groups is not None)

    def __len__(self) -> int:
        return len(self.counts)

    @cached_property
    def rows(self) -> int:
        return int(self.counts.sum())

    @cached_property
    def value(self) -> float:
        return float(self.sums.sum() / self.rows) if self.rows else math.nan

    @property
    def standard_error(self) -> float:
        if len(self) < 2:
            return math.inf
        residuals = self.sums - self.value * self.counts
        squares = float(residuals @ residuals)
        correlation = 0.0 if self.grouped or not squares else float(residuals[1:] @ residuals[:-1]) / squares
        correlation = min(max(correlation, 0.0), MAX_CORRELATION)
        return math.sqrt(squares * len(self) / (len(self) - 1) * (1 + correlation) / (1 - correlation)) / self.rows

    def student(self, confidence: float) -> Estimate:
        """Student's t over blocks. For a quantity without heavy tails."""
        reach = student_t(len(self), confidence) * self.standard_error if len(self) > 1 else math.inf
        return Estimate(self.value, self.value - reach, self.value + reach)

    def bootstrap(self, confidence: float) -> Estimate:
        """Bootstrap-t over blocks, which allows for skew, and never narrower than Student's t. For errors."""
        error = self.standard_error
        if not 0 < error < math.inf:
            return self.student(confidence)
        size, counts = len(self), self.counts
        residuals = (self.sums - self.value * counts) / error
        draws = _resamples(size)
        rows = draws @ counts
        shift = draws @ residuals / rows
        squares = draws @ residuals**2 - 2 * shift * (draws @ (residuals * counts)) + shift**2 * (draws @ counts**2)
        # A resample of blocks that are all alike has no spread of its own. It is given a tenth of the sample's.
        spread = np.sqrt(np.maximum(squares, 0.01 * (residuals @ residuals)) * size / (size - 1)) / rows
        below, above = np.quantile(shift / spread, [1 - confidence, confidence])
        least = student_t(size, confidence)
        return Estimate(self.value, self.value - max(above, least) * error, self.value + max(-below, least) * error)

    def proportion(self, confidence: float) -> Estimate:
        """For counts: Wilson's interval on the effective number of rows, after Korn and Graubard."""
        if len(self) < 2:
            return Estimate(self.value, 0.0, 1.0)
        share, variance = self.value, self.standard_error**2
        effective = min(self.rows, share * (1 - share) / variance) if variance > 1e-24 else self.rows
        return Estimate(share, *wilson(share * effective, effective, student_t(len(self), confidence)))


@cache
def student_t(blocks: int, confidence: float) -> float:
    """The one-sided quantile, for a mean over this many independent blocks."""
    from scipy.special import stdtrit

    return float(stdtrit(blocks - 1, confidence))


@cache
def _resamples(blocks: int) -> Doubles:
    """How often each block is drawn, per resample. Seeded, so that a verdict replays."""
    return np.random.default_rng(blocks).multinomial(blocks, np.full(blocks, 1 / blocks), RESAMPLES).astype(np.float64)

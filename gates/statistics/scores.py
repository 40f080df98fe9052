"""Scores of probabilistic predictions. A sigma is read as that of a normal distribution."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from interlock.controller.signature import Floats, Mask
from interlock.gates.statistics.blocks import Doubles


def half_widths(levels: Sequence[float] | Floats) -> Doubles:
    """Of the central interval at each level, in sigmas."""
    from scipy.special import ndtri

    return np.asarray(ndtri(0.5 + np.asarray(levels, dtype=np.float64) / 2))


def covered(error: Floats, sigma: Floats, levels: Sequence[float] | Floats) -> Mask:
    """Whether each error lies in the central interval at each level, which is the last axis."""
    return np.asarray(np.abs(error / sigma)[..., None] <= half_widths(levels))


def crps(error: Floats, sigma: Floats) -> Floats:
    """The continuous ranked probability score, in closed form (Gneiting and Raftery, 2007)."""
    from scipy.special import erf

    with np.errstate(over="ignore"):
        z = error / sigma
        density = np.exp(-0.5 * z * z) * math.sqrt(2 / math.pi)
    return np.asarray(error * erf(z * math.sqrt(0.5)) + sigma * (density - 1 / math.sqrt(math.pi)))


def brier(probabilities: Floats, labels: NDArray[np.integer[Any]]) -> Floats:
    """Per row, summed over the classes."""
    right = probabilities[np.arange(len(labels)), labels]
    return np.asarray(np.einsum("ij,ij->i", probabilities, probabilities) - 2 * right + 1)


def rank(values: Floats, edges: Floats) -> NDArray[np.uint8]:
    """How many of a few edges lie below each value. Several times quicker than a binary search."""
    ranks = np.zeros(len(values), dtype=np.uint8)
    for edge in edges:
        ranks += values > edge
    return ranks


def confidence_bins(confidence: Floats, bins: int) -> NDArray[np.intp]:
    """Equal widths, closed on the right. 0 falls in the first bin, and 1 in the last."""
    return np.searchsorted(np.arange(1, bins) / bins, confidence, side="left")


@dataclass(frozen=True)
class Reliability:
    """Per bin of confidence: the rows, the sum of their confidence, and how many were right."""

    rows: Doubles
    confidence: Doubles
    right: Doubles

    @property
    def gaps(self) -> Doubles:
        """Accuracy less confidence; 0 in an empty bin."""
        return (self.right - self.confidence) / np.maximum(self.rows, 1)

    @property
    def ece(self) -> float:
        return float(np.abs(self.gaps) @ self.rows / self.rows.sum())

    def debiased_ece(self, variances: Doubles) -> float:
        """Chance alone gives each bin a gap. Its variance is taken off the squared gap (Kumar, Liang and Ma, 2019)."""
        return float(np.sqrt(np.maximum(self.gaps**2 - variances, 0)) @ self.rows / self.rows.sum())

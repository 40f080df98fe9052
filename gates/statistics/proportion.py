"""Bounds on a share of independent trials."""

import math
from statistics import NormalDist


def wilson(successes: float, trials: float, z: float) -> tuple[float, float]:
    """Wilson's score interval. Each end is a one-sided bound at the confidence of `z`."""
    if trials <= 0:
        return 0.0, 1.0
    share, pull = successes / trials, z * z / trials
    reach = math.sqrt(max(0.0, pull * share * (1 - share) + pull * pull / 4))
    return max(0.0, (share + pull / 2 - reach) / (1 + pull)), min(1.0, (share + pull / 2 + reach) / (1 + pull))


def z_score(confidence: float) -> float:
    """One-sided."""
    return NormalDist().inv_cdf(confidence)


def trials_needed(limit: float, confidence: float) -> int:
    """The fewest trials whose upper bound, when none of them fails, is within `limit`."""
    return math.ceil(z_score(confidence) ** 2 * (1 - limit) / limit)

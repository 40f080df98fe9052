"""Each bound beside the same figure, worked out the slow and plain way."""

import math

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import ndtr, stdtrit

from interlock.gates.live import sequential
from interlock.gates.statistics.blocks import Blocks, _resamples
from interlock.gates.statistics.proportion import wilson

RANDOM = np.random.default_rng(0)
COUNTS = RANDOM.integers(20, 60, 16).astype(float)
SKEWED = RANDOM.lognormal(size=16)
T = stdtrit(15, 0.99)


def plain_error(sums, counts):
    residuals = sums - sums.sum() / counts.sum() * counts
    return math.sqrt(residuals.var(ddof=1) * len(counts)) / counts.sum()


@pytest.mark.parametrize("grouped", [False, True])
def test_students_bound_widens_with_the_correlation_of_neighbours_but_not_of_groups(grouped):
    sums = np.sin(np.arange(16.0)) * COUNTS
    mean = sums.sum() / COUNTS.sum()
    residuals = sums - mean * COUNTS
    correlation = 0 if grouped else residuals[1:] @ residuals[:-1] / (residuals @ residuals)
    reach = T * plain_error(sums, COUNTS) * math.sqrt((1 + correlation) / (1 - correlation))
    found = Blocks(sums, COUNTS, grouped).student(0.99)
    assert (found.low, found.high) == pytest.approx((mean - reach, mean + reach))


@pytest.mark.parametrize("sign", [1, -1])
def test_the_bootstrap_is_that_of_resampling_block_by_block(sign):
    sums = sign * SKEWED * COUNTS
    mean, error, pivots = sums.sum() / COUNTS.sum(), plain_error(sums, COUNTS), []
    for draw in _resamples(16).astype(int):
        drawn, rows = sums.repeat(draw), COUNTS.repeat(draw)
        least = 0.1 * error * COUNTS.sum() / rows.sum()
        pivots.append((drawn.sum() / rows.sum() - mean) / max(plain_error(drawn, rows), least))
    below, above = np.quantile(pivots, [0.01, 0.99])
    found = Blocks(sums, COUNTS, True).bootstrap(0.99)
    assert max(above, -below) > T
    assert (found.low, found.high) == pytest.approx((mean - max(above, T) * error, mean + max(-below, T) * error))


def test_wilsons_ends_are_where_the_score_test_turns():
    for end in wilson(7, 40, 2.0):
        assert abs(7 / 40 - end) == pytest.approx(2 * math.sqrt(end * (1 - end) / 40))
    assert wilson(7, 40, 2.0)[0] < 7 / 40 < wilson(7, 40, 2.0)[1]
    assert wilson(0, 0, 2.0) == (0, 1)


def test_a_share_that_comes_in_bursts_counts_as_fewer_rows():
    hits = COUNTS * (np.arange(16) % 4 == 0)
    share = hits.sum() / COUNTS.sum()
    rows = share * (1 - share) / plain_error(hits, COUNTS) ** 2
    found = Blocks(hits, COUNTS, True).proportion(0.99)
    assert (found.low, found.high) == pytest.approx(wilson(share * rows, rows, T))


@pytest.mark.parametrize("method", ["student", "bootstrap", "proportion"])
@pytest.mark.parametrize("blocks", [0, 1])
def test_fewer_than_two_blocks_bound_nothing(method, blocks):
    found = getattr(Blocks(np.ones(blocks), np.full(blocks, 50.0), False), method)(0.99)
    assert not found.high < 1
    assert not found.low > 0


def test_each_later_look_is_taken_at_the_robbins_siegmund_boundary():
    first = brentq(lambda a: ndtr(-a) + a * math.exp(-a * a / 2) / math.sqrt(2 * math.pi) - 0.025, 1, 6)
    series = sequential.Series(())
    for rows, growth in ((100, 1), (900, 10)):
        series.add(np.ones(rows))
        assert 1 - series.look(0.975) == pytest.approx(ndtr(-math.sqrt(first**2 + math.log(growth))), rel=0.01)


def test_a_ratio_allows_for_its_worst_cell_coming_again():
    top, value = SKEWED * COUNTS, SKEWED @ COUNTS / COUNTS.sum()
    again = (top - value * COUNTS).max() / COUNTS.sum()
    found = sequential.ratio(top, COUNTS, COUNTS, 0.99)
    assert found.high >= value**2 / found.low + 0.99 * again


def test_a_mean_square_with_one_wild_cell_takes_the_bootstraps_bound():
    top = np.append(SKEWED[1:], 40) * COUNTS
    again = (top - top.sum() / COUNTS.sum() * COUNTS).max() / COUNTS.sum()
    found = sequential.mean_square(top, COUNTS, 0.99)
    assert found.high >= Blocks.of(top, COUNTS).bootstrap(0.99).high + 0.99 * again
    assert found.high > sequential.ratio(top, COUNTS, COUNTS, 0.99).high

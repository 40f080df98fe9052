import numpy as np
import pytest
from scipy.signal import lfilter

from interlock.gates.live.policy import ShadowPolicy
from interlock.gates.live.sequential import Series, mean_square, ratio, share

CONFIDENCE = ShadowPolicy().confidence


def errors(random, rows, correlation):
    """A first-order autoregression of variance 1."""
    return lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], random.normal(size=rows + 500))[500:]


def squared(correlation):
    return lambda random, rows: np.array([errors(random, rows, correlation) ** 2, np.ones(rows)])


def paired(random, rows):
    common = errors(random, rows, 0.84)
    return np.array([(common + errors(random, rows, 0.84) / 2) ** 2 for _ in range(2)] + [np.ones(rows)])


def heavy(random, rows):
    return np.array([random.standard_t(5, rows) ** 2 * 3 / 5, np.ones(rows)])


def heavy_against_normal(random, rows):
    return np.array([heavy(random, rows)[0], *squared(0.0)(random, rows)])


def bursts(random, rows):
    return np.array([errors(random, rows, 0.9) > 0.8416, np.ones(rows)])


def mean(series):
    return mean_square(*series.sums, series.look(CONFIDENCE))


def under(limit):
    """The first two tests only save time: the bound is never below either."""

    def passed(series):
        (squares, counts), level = series.sums, series.look(CONFIDENCE)
        likely = squares.sum() < limit * series.rows and ratio(squares, counts, counts, level).high <= limit
        return likely and mean(series).high <= limit

    return passed


def no_worse(series):
    return ratio(*series.sums, series.look(CONFIDENCE)).high <= 1


# Each process sits exactly at its limit, so every pass is a false one.
AT_THE_LIMIT = {
    "independent errors": (squared(0.0), under(1)),
    "squared errors that correlate at 0.7": (squared(0.84), under(1)),
    "heavy tails": (heavy, under(1)),
    "paired errors": (paired, no_worse),
    "heavy tails against normal errors": (heavy_against_normal, no_worse),
    "eligible in bursts": (bursts, lambda series: share(*series.sums, series.look(CONFIDENCE)).low >= 0.2),
}


def passes(draw, passed, runs, looks):
    """The share of runs that pass at any look. The first is at 1,000 rows, and one follows every 250."""
    random, count = np.random.default_rng(0), 0
    for _ in range(runs):
        rows = draw(random, 750 + 250 * looks)
        series = Series(rows.shape[:1])
        series.add(rows[:, :750])
        count += any(series.add(part) or passed(series) for part in np.split(rows[:, 750:], looks, axis=1))
    return count / runs


@pytest.mark.parametrize("case", AT_THE_LIMIT)
def test_a_model_at_its_limit_rarely_passes_in_twenty_looks(case):
    assert passes(*AT_THE_LIMIT[case], runs=150, looks=20) <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize("case", AT_THE_LIMIT)
def test_a_model_at_its_limit_rarely_passes_in_a_hundred_looks(case):
    rate = passes(*AT_THE_LIMIT[case], runs=2000, looks=100)
    print(f"{case}: {rate:.1%}")
    assert rate <= 1 - CONFIDENCE


def test_a_model_well_inside_its_limit_passes():
    assert passes(squared(0.84), under(1.2**2), runs=100, looks=20) > 0.95


def test_sums_do_not_depend_on_how_the_rows_were_cut():
    rows = squared(0.0)(np.random.default_rng(1), 5000)
    whole, cut = Series((2,)), Series((2,))
    whole.add(rows)
    for part in np.split(rows, [0, 1, 8, 511, 513, 1500, 4999], axis=1):
        cut.add(part)
    np.testing.assert_allclose(cut.sums.sum(axis=1), rows.sum(axis=1))
    assert vars(mean(cut)) == pytest.approx(vars(mean(whole)))


@pytest.mark.parametrize("size", [1, 37, 999, 1000, 4000])
def test_a_window_forgets_old_rows(size):
    series = Series((2,), window=1000)
    for value in (0.0, 1.0):
        for _ in range(1200 // size + 1):
            series.add(np.tile([[value], [1.0]], size))
    assert 1000 <= series.rows == series.sums[1].sum() <= 1010
    assert mean(series).value > 0.99


def test_no_rows_or_few_give_no_bound_and_no_event_is_not_certainty():
    series = Series((2,))
    assert mean(series).high == np.inf
    series.add(np.ones((2, 7)))
    assert mean(series).high == np.inf
    series.add(np.ones((2, 93)))
    assert 0.8 < share(*series.sums, series.look(CONFIDENCE)).low < 0.97

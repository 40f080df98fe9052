import json
import runpy
from pathlib import Path

import numpy as np
import pytest

from interlock.gates.statistics.blocks import Blocks
from interlock.gates.statistics.proportion import trials_needed, wilson, z_score
from interlock.gates.statistics.scores import Reliability, brier, confidence_bins, covered, crps


@pytest.fixture(scope="module")
def published(shared):
    return json.loads((shared / "calibration" / "known_answers.json").read_text())


def binned(confidence, right, bins):
    index = confidence_bins(confidence, bins)
    return Reliability(*(np.bincount(index, each, bins).astype(np.float64) for each in (None, confidence, right)))


def reliability(probs, labels, bins):
    probs, labels = np.array(probs, dtype=float), np.array(labels)
    if probs.ndim == 1:
        return binned(probs, labels, bins)
    return binned(probs.max(axis=1), probs.argmax(axis=1) == labels, bins)


def test_ece_matches_the_published_values(published):
    for case in published["verified_calibration_equal_width"] + published["torchmetrics_docstrings"]:
        curve = reliability(case["probs"], case["labels"], case["bins"])
        assert curve.ece == pytest.approx(case["ece"], abs=1e-9)
        if "max" in case:
            assert np.abs(curve.gaps).max() == pytest.approx(case["max"], abs=5e-5)


def test_ece_of_two_real_networks(published, shared):
    for name, known in published["computed_for_this_project"].items():
        arrays = np.load(shared / "calibration" / name)
        ece = reliability(arrays["predictions"], arrays["ground_truth"], 15).ece
        assert ece == pytest.approx(known["ece15_numpy"], abs=1e-7)


def test_crps_and_coverage_match_the_published_values(published):
    case = published["uncertainty_toolbox"]
    error, sigma = np.subtract(case["y_pred"], case["y_true"]), np.array(case["y_std"])
    levels = np.linspace(0, 1, case["num_bins"])
    gaps = covered(error, sigma, levels).mean(axis=0) - levels
    assert crps(error, sigma).mean() == pytest.approx(case["expected"]["crps"], abs=1e-9)
    assert np.abs(gaps).mean() == pytest.approx(case["expected"]["mace_interval"], abs=1e-9)
    assert np.sqrt(np.mean(gaps**2)) == pytest.approx(case["expected"]["rmsce_interval"], abs=1e-9)


@pytest.mark.parametrize(
    ("probs", "labels", "ece"),
    [([0.95, 1.0], [1, 0], 0.475), ([0.0, 1.0], [1, 1], 0.5), ([0.5] * 4, [0, 1, 1, 1], 0.25)],
)
def test_ece_with_certainty_ties_and_fewer_rows_than_bins(probs, labels, ece):
    assert reliability(probs, labels, 10).ece == pytest.approx(ece)


def test_debiasing_takes_off_chance_and_leaves_a_true_gap():
    random = np.random.default_rng(0)
    confidence = random.uniform(0.2, 1, (200, 1000))
    for gap in (0.0, 0.15):
        curves = [binned(each, random.random(1000) < each - gap, 15) for each in confidence]
        shares = [(curve, curve.right / np.maximum(curve.rows, 1)) for curve in curves]
        debiased = np.mean([curve.debiased_ece(p * (1 - p) / np.maximum(curve.rows - 1, 1)) for curve, p in shares])
        assert abs(debiased - gap) < 0.022
        assert gap or np.mean([curve.ece for curve in curves]) > 0.032


def test_brier_score_agrees_with_scikit_learn():
    from sklearn.metrics import brier_score_loss

    random = np.random.default_rng(0)
    probabilities, labels = random.dirichlet(np.ones(3), 50), random.integers(3, size=50)
    assert brier(probabilities, labels).mean() == pytest.approx(brier_score_loss(labels, probabilities))


def test_wilson_bound():
    assert wilson(21, 24, 1.645)[0] == pytest.approx(0.725, abs=5e-4)
    needed, z = trials_needed(0.05, 0.95), z_score(0.95)
    assert wilson(0, needed, z)[1] <= 0.05 < wilson(0, needed - 1, z)[1]


@pytest.mark.parametrize("method", ["student", "bootstrap", "proportion"])
def test_repeating_each_row_does_not_narrow_a_bound(method):
    values = np.random.default_rng(0).random(1024) < 0.3
    once, repeated = (getattr(Blocks.of_rows(each), method)(0.99) for each in (values, values.repeat(50)))
    assert repeated.high - repeated.value >= 0.999 * (once.high - once.value) > 0.02


def test_groups_are_the_unit_wherever_their_rows_lie():
    groups = np.arange(8000) % 8
    values = np.random.default_rng(0).normal(size=8)[groups]
    assert Blocks.of_rows(values, groups).standard_error == pytest.approx(values[:8].std(ddof=1) / 8**0.5)


def test_no_errors_is_no_proof_of_a_zero_rate_and_one_block_bounds_nothing():
    assert Blocks.of_rows(np.zeros(200)).proportion(0.99).high > 0.02
    assert Blocks.of_rows(np.ones(50), np.zeros(50)).bootstrap(0.99).high == np.inf


@pytest.mark.parametrize("trials", [60, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("correlation", [0.0, 0.7])
@pytest.mark.parametrize("task", ["regression", "classification"])
def test_a_model_at_its_limit_seldom_passes_and_a_sound_one_mostly_does(task, correlation, trials):
    simulation = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "pass_rates.py")
    at_limit, sound = simulation["pass_rates"](task, correlation, trials)
    assert at_limit <= 0.05
    assert sound >= 0.9

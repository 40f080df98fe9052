import numpy as np
import pytest
from scored_models import OUTSIDE, classifier, failed, make_slot, model, plant, regressor, run, said

from interlock.gates.calibration import _in_band, _Point
from interlock.gates.statistics.blocks import Estimate

LOGIT = "Add(Mul(6.0, a), Mul(2.0, b))"


def uneven(a):
    return 0.2 * np.exp(1.2 * a)


@pytest.mark.parametrize(
    ("sigma", "code"),
    [
        ("0.2", None),
        ("0.22", None),
        ("0.14", "calibration.coverage"),
        ("0.3", "calibration.coverage"),
        ("1e30", "calibration.crps"),
        ("1e-40", "calibration.coverage"),
        ("Add(0.2, Mul(30.0, Cast(Greater(a, 0.94))))", "calibration.crps"),
        ("Mul(0.22, Exp(Mul(0.9, a)))", "calibration.sigma_bins"),
        ("Sub(0.2, Mul(0.199, Cast(Greater(a, 0.94))))", "calibration.tail"),
        ("Log(0.2)", "calibration.sigma"),
        ("0.0", "calibration.sigma"),
        ("Sqrt(a)", "calibration.not_finite"),
        (None, "calibration.no_sigma"),
    ],
)
def test_where_noise_is_constant_only_that_sigma_is_right(tmp_path, sigma, code):
    result = run("calibration", make_slot(tmp_path), regressor(sigma=sigma))
    assert result.status == ("fail" if code else "pass"), said(result)
    assert not code or code in failed(result)
    assert code in (None, "calibration.not_finite") or "interlock guard" in said(result)


def test_sigma_must_be_positive_wherever_the_model_acts_in_the_regime(tmp_path):
    rows = plant(3000, 2)
    slot = make_slot(tmp_path, holdout={name: column[rows["a"] < 0.8] for name, column in rows.items()})
    unseen = "Cast(Greater(a, 0.9))"
    assert failed(run("calibration", slot, regressor(sigma=f"Sub(0.2, {unseen})"))) == {"calibration.sigma"}
    honest = regressor(sigma=f"Sub(0.2, {unseen})", abstain=f"Add(Cast({OUTSIDE}), {unseen})")
    assert run("calibration", slot, honest).status == "pass"


def test_where_noise_varies_sigma_must_follow_it(tmp_path):
    slot = make_slot(tmp_path, holdout=plant(3000, 2, noise=uneven))
    assert run("calibration", slot, regressor(sigma="Mul(0.2, Exp(Mul(1.2, a)))")).status == "pass"
    for sigma in np.arange(0.16, 0.4, 0.02):
        assert run("calibration", slot, regressor(sigma=str(sigma))).status == "fail"


def test_a_constant_sigma_that_suits_each_third_fails_at_the_ends(tmp_path):
    slot = make_slot(tmp_path, holdout=plant(3000, 2, noise=lambda a: 0.45 + 0.35 * a))
    result = run("calibration", slot, regressor(sigma="0.44"))
    assert failed(result) == {"calibration.region"}
    assert "where a is lowest" in said(result)
    assert run("calibration", slot, regressor(sigma="Add(0.45, Mul(0.35, a))")).status == "pass"


def test_errors_of_the_wrong_shape_fail_though_the_wide_intervals_cover(tmp_path):
    holdout = plant(3000, 2, noise=lambda a: np.where(np.arange(3000) % 10 < 6, 0.001, 0.3))
    assert "calibration.coverage" in failed(run("calibration", make_slot(tmp_path, holdout=holdout), regressor()))


def test_rows_on_which_the_model_abstains_are_not_held_against_its_sigma(tmp_path):
    hole = "Cast(Greater(a, 0.94))"
    candidate = regressor(sigma=f"Add(0.2, Mul(30.0, {hole}))", abstain=f"Max({hole}, Cast({OUTSIDE}))")
    assert run("calibration", make_slot(tmp_path), candidate).status == "pass"
    assert run("calibration", make_slot(tmp_path), regressor(sigma="9.0", abstain="1.0")).status == "fail"


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_a_small_holdout_seldom_blames_a_calibrated_model(tmp_path, task):
    candidate = regressor() if task == "regression" else classifier()
    results = [
        run("calibration", make_slot(tmp_path, task, holdout=plant(120, s, task)), candidate) for s in range(2, 42)
    ]
    statuses = [result.status for result in results]
    assert statuses.count("fail") <= 4
    assert "not enough evidence" in said(results[statuses.index("blocked")])


@pytest.mark.parametrize(
    ("candidate", "code"),
    [
        (classifier(), None),
        (model(probabilities=f"Softmax(Concat(zero, {LOGIT}))"), None),
        (classifier(3.0), "calibration.debiased_ece"),
        (classifier(0.4), "calibration.ece"),
        (classifier(1e6), "calibration.debiased_ece"),
        (model(probabilities=f"Sub(Softmax(Concat(zero, {LOGIT})), 0.001)"), None),
        (classifier(shift=1.3), "calibration.classes"),
        (classifier(0.0), "calibration.brier"),
        (model(probabilities=f"Concat(zero, {LOGIT})"), "calibration.probabilities"),
        (model(logits=f"Concat(zero, {LOGIT})", confidence="1.0"), "calibration.debiased_ece"),
        (model(logits=f"Concat(zero, {LOGIT})", confidence="88.0"), "calibration.probabilities"),
    ],
)
def test_a_classifiers_confidence_must_match_its_accuracy(tmp_path, candidate, code):
    result = run("calibration", make_slot(tmp_path, "classification"), candidate)
    assert result.status == ("fail" if code else "pass"), said(result)
    assert not code or code in failed(result)


def test_a_region_that_the_wide_interval_misses_fails_its_own_check(tmp_path):
    slot = make_slot(tmp_path, holdout=plant(3000, 2, noise=lambda a: np.where(a > 0.5, 0.6, 0.1)))
    checks = run("calibration", slot, regressor(sigma="0.2")).checks
    assert [check.passed for check in checks if "covers least" in check.message] == [False]


def test_a_bin_far_from_its_confidence_fails_its_own_check(tmp_path):
    result = run("calibration", make_slot(tmp_path, "classification"), classifier(shift=4.0))
    assert "calibration.reliability" in failed(result)


@pytest.mark.parametrize(("low", "value", "passed"), [(0.82, 0.85, True), (0.79, 0.82, False), (0.5, 0.9, False)])
def test_too_little_coverage_is_judged_by_its_bound(low, value, passed):
    points = [_Point(0.5, Estimate(0.5, 0.49, 0.51), 500), _Point(0.9, Estimate(value, low, value + 0.03), 500)]
    assert _in_band("calibration.coverage", "y", points, 0.1, "").passed is passed

import json
from dataclasses import replace

import numpy as np
import pytest
from pydantic import ValidationError
from scored_models import NOISE, classifier, failed, make_case, make_slot, model, plant, regressor, run, said

from interlock.artifacts.dataset import table as dataset_table
from interlock.controller.binding import State
from interlock.gates import accuracy
from interlock.gates.accuracy_errors import Losses

GATES = ["accuracy", "calibration", "abstention"]


def with_policy(folder, task="regression", **policy):
    return make_slot(folder, task, gates={"accuracy": policy})


@pytest.mark.parametrize(
    ("error", "policy", "codes"),
    [
        ("0.0", {}, set()),
        ("0.3", {}, {"accuracy.rmse"}),
        ("0.0", {"max_rmse": {"Y": 0.205}}, {"accuracy.rmse"}),
        ("Mul(8.0, Cast(Greater(a, 0.998)))", {}, {"accuracy.rmse"}),
        ("Neg(Add(Mul(3.0, a), b))", {"max_rmse": 5}, {"accuracy.trivial"}),
        ("1.5", {"max_rmse": 5}, set()),
        ("1.5", {"max_rmse": 5, "trivial": {"y": "a"}}, {"accuracy.trivial"}),
        ("Mul(0.0, Log(Add(a, 0.99)))", {}, {"accuracy.not_finite"}),
        ("3e38", {}, {"accuracy.rmse", "accuracy.trivial"}),
    ],
)
def test_a_regressor_is_held_to_its_limit_and_to_a_trivial_predictor(tmp_path, error, policy, codes):
    result = run("accuracy", with_policy(tmp_path, **policy), regressor(error))
    assert (result.status, failed(result)) == ("fail" if codes else "pass", codes)


@pytest.mark.parametrize(
    ("candidate", "policy", "status", "codes"),
    [
        ({}, {"min_recall": 0.8}, "pass", set()),
        ({"shift": 3.0}, {}, "fail", {"accuracy.error_rate"}),
        ({"shift": 1.5}, {"min_recall": 0.8}, "fail", {"accuracy.recall"}),
        ({"scale": 0.0}, {"max_error_rate": None, "min_accuracy": 0.3}, "fail", {"accuracy.trivial"}),
    ],
)
def test_a_classifier_is_too(tmp_path, candidate, policy, status, codes):
    result = run("accuracy", with_policy(tmp_path, "classification", **policy), classifier(**candidate))
    assert (result.status, failed(result)) == (status, codes)


def test_a_failure_says_where_it_is_worst_and_what_would_pass(tmp_path):
    assert "worst where b is 0.5 to 1" in said(run("accuracy", make_slot(tmp_path), regressor("Relu(b)")))
    assert "holdout rows would pass" in said(run("accuracy", with_policy(tmp_path, max_rmse=0.205), regressor()))


def test_a_few_large_errors_are_not_mistaken_for_an_untrained_model(tmp_path):
    result = run("accuracy", make_slot(tmp_path), regressor("Mul(20.0, Cast(Greater(a, 0.998)))"))
    (trivial,) = (check for check in result.checks if check.code == "accuracy.trivial")
    assert not trivial.passed
    assert "only the bound is over" in trivial.message


@pytest.mark.parametrize("batch", [1024, 3000 % 1024])
def test_a_model_that_is_right_only_at_the_holdouts_batch_size_fails(tmp_path, batch):
    wrong = f"Cast(Greater(Abs(Sub(Cast(Size(a)), {batch})), 0.5))"
    assert failed(run("accuracy", make_slot(tmp_path), regressor(wrong))) == {"parity.batch_dependent"}


def test_a_slice_may_not_get_worse_though_the_whole_gets_better(tmp_path):
    candidate, incumbent = regressor("Mul(0.2, Cast(Greater(a, 0.9)))"), regressor("0.08")
    assert run("accuracy", make_slot(tmp_path), candidate, incumbent=incumbent).status == "pass"
    result = run("accuracy", with_policy(tmp_path, slices=["a >= 0.9", "y < 0"]), candidate, incumbent=incumbent)
    assert [check.subject for check in result.checks if not check.passed] == ["y in a >= 0.9"]
    assert run("accuracy", with_policy(tmp_path, slices=["a > 3"]), candidate, incumbent=incumbent).status == "blocked"


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_an_equal_or_far_better_model_replaces_the_incumbent_and_a_worse_one_does_not(tmp_path, task):
    slot = make_slot(tmp_path, task)
    good, wild = regressor(), regressor("Mul(500.0, Cast(Greater(a, 0.999)))")
    good, wild = (good, wild) if task == "regression" else (classifier(), classifier(shift=1.5))
    assert run("accuracy", slot, good, incumbent=good).status == "pass"
    assert run("accuracy", slot, good, incumbent=wild).status == "pass"
    assert {"accuracy.overall", "accuracy.regression"} <= failed(run("accuracy", slot, wild, incumbent=good))


def test_small_steps_down_are_stopped_by_the_best_model_so_far(tmp_path):
    best, second, third = regressor(), regressor("0.045"), regressor("0.075")
    assert failed(run("accuracy", make_slot(tmp_path), second, incumbent=best)) == {"accuracy.overall"}
    slot = with_policy(tmp_path, overall_margin=0.06, margin=0.06)
    assert run("accuracy", slot, second, incumbent=best).status == "pass"
    assert run("accuracy", slot, third, incumbent=second).status == "pass"
    result = run("accuracy", slot, third, incumbent=second, best=best)
    assert failed(result) == {"accuracy.regression"}
    assert result.evidence["score"] > result.evidence["baseline_scores"]["best so far"]


def test_no_incumbent_an_unfit_one_and_one_that_cannot_run_are_told_apart(tmp_path):
    slot = make_slot(tmp_path)
    assert "there is no incumbent" in said(run("accuracy", slot, regressor()))
    unfit = accuracy.judge(replace(make_case(slot, regressor()), unfit_incumbent="3f9c"), slot.gates.accuracy)
    assert unfit.status == "pass"
    assert "3f9c was built for other columns" in said(unfit)
    broken = run("accuracy", slot, regressor(), incumbent=model(value="Add(Transpose(x), x)"))
    assert broken.status == "blocked"
    assert "the incumbent could not be run" in said(broken)


UNFIT = {
    "empty": (plant(0, 2), "has no rows"),
    "thin": (plant(40, 2), "40 different rows inside the regime, and 100 are needed"),
    "one row, repeated": ({name: cells.repeat(5000) for name, cells in plant(1, 2).items()}, "1 different rows"),
    "outside the regime": (plant(500, 2) | {"a": np.full(500, 3.0)}, "500 more lie outside"),
    "the training table": (plant(2000, 1), "also in data.train"),
}


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("name", UNFIT)
def test_an_unfit_holdout_blocks_and_costs_no_look(tmp_path, name, gate):
    looks = []
    result = run(gate, make_slot(tmp_path, holdout=UNFIT[name][0]), regressor(), looks)
    assert (result.status, looks) == ("blocked", [])
    assert UNFIT[name][1] in said(result)
    assert not (tmp_path / "looks").exists()


def test_too_few_groups_or_too_few_rows_for_the_rate_block(tmp_path):
    holdout = plant(3000, 2) | {"shot": np.arange(3000) // 1000}
    slot = make_slot(tmp_path, holdout=holdout, train=None, data={"group": "shot"})
    assert "3 groups, and 5 are needed" in said(run("accuracy", slot, regressor()))
    holdout = plant(300, 2)
    holdout["y"] = 3 * holdout["a"] + holdout["b"] > 0
    slot = make_slot(tmp_path, "classification", {"accuracy": {"max_error_rate": 0.001}}, holdout=holdout)
    result = run("accuracy", slot, classifier())
    assert result.status == "blocked"
    assert "to show an error rate under 0.001 takes" in said(result)


def test_errors_that_go_by_group_widen_the_bound(tmp_path):
    holdout = plant(3000, 2, noise=lambda a: 0.01) | {"shot": np.arange(3000) % 10}
    holdout["y"] += 0.25 * np.random.default_rng(0).normal(size=10)[holdout["shot"]]
    statuses = [
        run("accuracy", make_slot(tmp_path, holdout=holdout, train=None, data=data), regressor()).status
        for data in ({}, {"group": "shot"})
    ]
    assert statuses == ["pass", "fail"]


def test_a_leak_in_the_candidates_own_table_is_its_fault(tmp_path):
    slot = make_slot(tmp_path)
    assert run("accuracy", slot, regressor(), own=slot.data.train).status == "pass"
    result = run("accuracy", slot, regressor(), own=slot.data.holdout)
    assert (result.status, failed(result)) == ("fail", {"accuracy.leak"})


def test_predictions_are_stored_and_reused_but_not_for_other_rows(tmp_path):
    slot, candidate, looks = make_slot(tmp_path), regressor(), []
    first = run("accuracy", slot, candidate, looks)
    (stored,) = (tmp_path / "looks").glob("*.npy")
    assert stored.name.startswith(f"{candidate.identity}.{looks[0]}")
    session, candidate.session = candidate.session, None
    assert run("accuracy", slot, candidate).evidence == first.evidence
    candidate.session = session
    stored.write_bytes(stored.read_bytes()[:-8])
    assert run("accuracy", slot, candidate).evidence == first.evidence
    run("accuracy", slot, regressor("0.1"))
    (other,) = set(stored.parent.glob("*.npy")) - {stored}
    other.replace(stored)
    assert run("accuracy", slot, candidate).evidence == first.evidence
    turned = make_slot(tmp_path, holdout={name: cells[::-1] for name, cells in plant(3000, 2).items()})
    assert run("accuracy", turned, candidate, looks).evidence["score"] == pytest.approx(first.evidence["score"])
    assert looks[0] == looks[1]


@pytest.mark.parametrize("group", [None, "shot"])
@pytest.mark.parametrize("gate", GATES)
def test_the_size_of_a_chunk_changes_no_result(tmp_path, monkeypatch, gate, group):
    holdout = plant(5000, 2) | {"shot": np.arange(5000) // 90}
    holdout["a"][1000:2100] = 2.0
    slot = make_slot(tmp_path, holdout=holdout, train=None, data={"group": group})
    whole = run(gate, slot, regressor(), incumbent=regressor("0.1"))
    monkeypatch.setattr(dataset_table, "CHUNK_CELLS", 1)
    chunked = run(gate, slot, regressor(), incumbent=regressor("0.1"))
    assert (whole.status, said(chunked)) == ("pass", said(whole))


def test_a_recurrent_model_is_scored_over_each_sequence(tmp_path):
    holdout = plant(600, 2) | {"shot": np.arange(600) // 20}
    before = np.where(np.arange(600) % 20, np.roll(holdout["a"], 1), 0)
    holdout["y"] = 9 * before + np.random.default_rng(0).normal(0, NOISE, 600)
    state = ("a", State("h", "next", (0.0,), (-5.0,), (5.0,)))
    candidate = model(state, value="Mul(9.0, h)", sigma="Add(0.2, Mul(9.0, Relu(Sub(Max(Abs(a), Abs(b)), 1.0))))")
    slot = make_slot(tmp_path, holdout=holdout, train=None, data={"group": "shot"})
    assert [run(gate, slot, candidate).status for gate in GATES] == ["pass"] * 3
    assert run("accuracy", make_slot(tmp_path, holdout=holdout, train=None), candidate).status == "fail"


@pytest.mark.parametrize("gate", GATES)
def test_no_holdout_cell_is_in_the_result(tmp_path, gate):
    holdout = {name: np.r_[cells, 0.987654] for name, cells in plant(3000, 2).items()}
    holdout["y"][-1] = 43.21987
    text = json.dumps(run(gate, make_slot(tmp_path, holdout=holdout), regressor("0.3")).to_json())
    assert "0.98765" not in text
    assert "43.2" not in text


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"holdout": None}, "needs `data.holdout`"),
        ({"gates": {"accuracy": {"max_rmse": None}}}, "is needed for y"),
        ({"gates": {"accuracy": {"max_rmse": {"z": 1}}}}, "is not an output"),
        ({"gates": {"accuracy": {"slices": ["c > 1"]}}}, "not a declared name"),
        ({"task": "classification", "gates": {"accuracy": {"min_accuracy": 0.9}}}, "needs one of"),
        ({"gates": {"abstention": {"min_detection": 0.999}}}, "must be 2703 or more"),
    ],
)
def test_a_slot_that_lacks_what_a_gate_needs_is_refused(tmp_path, settings, cause):
    with pytest.raises(ValidationError, match=cause):
        make_slot(tmp_path, **settings)


def test_the_holdout_is_counted_again_for_a_narrower_regime(tmp_path):
    case = make_case(slot := make_slot(tmp_path), regressor())
    assert accuracy.judge(case, slot.gates.accuracy).status == "pass"
    inputs = [{"name": name, "range": [-5, 5], "regime": [0, 0.2]} for name in "ab"]
    narrower = type(slot)(**slot.model_dump(exclude_unset=True) | {"inputs": inputs})
    assert "different rows inside the regime" in said(accuracy.judge(replace(case, slot=narrower), slot.gates.accuracy))


def test_a_rare_class_that_is_always_found_blocks_and_blames_nobody(tmp_path):
    rows = plant(3000, 2)
    holdout = {name: cells[np.argsort(3 * rows["a"] + rows["b"])[np.r_[:1000, -5:0]]] for name, cells in rows.items()}
    holdout["y"] = (np.arange(1005) >= 1000).astype(int)
    slot = make_slot(tmp_path, "classification", {"accuracy": {"min_recall": 0.8}}, holdout=holdout)
    assert "the class 'yes' has 5 rows" in said(run("accuracy", slot, classifier()))


@pytest.mark.parametrize("is_classifier", [False, True])
def test_a_model_that_is_worse_by_just_the_margin_on_every_block_has_the_margin_as_its_bound(is_classifier):
    theirs = np.random.default_rng(0).uniform(10, 50, 32)
    sums = np.stack([theirs + 10 if is_classifier else 1.1**2 * theirs, theirs], axis=1)[:, :, None]
    losses = Losses(sums=sums, counts=np.full(32, 100.0), grouped=True, classifier=is_classifier)
    assert losses.excess(1, 0, 0.1, 0.99) == pytest.approx((0.1, 0.1))

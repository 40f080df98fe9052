import numpy as np
import pytest
from scored_models import failed, make_slot, model, plant, run, said

from interlock.controller.binding import State

TRUTH = "Add(Mul(3.0, a), b)"
LATE = "Cast(Greater(Abs(h), 900.0))"


def judged(folder, extra, following="Add(h, 1.0)", reach=2048.0, task="regression", most=None, **roles):
    """The holdout's longest sequence has 600 steps."""
    holdout = plant(3000, 2, task) | {"shot": np.r_[np.arange(2400) // 100, np.full(600, 99)]}
    gates = {"accuracy": {"max_steps": most}}
    slot = make_slot(folder, task, gates, holdout=holdout, train=None, data={"group": "shot"})
    if task == "regression":
        roles["value"] = f"Add({TRUTH}, {extra})"
    else:
        roles["logits"] = f"Concat(zero, Add(Mul(2.0, {TRUTH}), {extra}))"
    return run("accuracy", slot, model((following, State("h", "next", (0.0,), (-reach,), (reach,))), **roles))


@pytest.mark.parametrize(
    ("extra", "how"),
    [
        (f"Mul(0.4, {LATE})", {}),
        (f"Neg({LATE})", {"following": "Sub(h, 1.0)"}),
        (LATE, {"reach": 1e9}),
        (LATE, {"following": "Add(h, Cast(Greater(a, 0.0)))"}),
        ("Cast(Less(Abs(Sub(h, 1700.0)), 3.0))", {}),
        ("Mul(0.0001, h)", {"reach": 1e5}),
        (f"Mul(50.0, {LATE})", {"task": "classification"}),
    ],
    ids=["up", "down", "wide range", "counts some steps", "for a moment", "creeps", "classifier"],
)
def test_a_model_that_changes_after_more_steps_than_the_holdout_has_fails(tmp_path, extra, how):
    assert failed(judged(tmp_path, extra, **how)) == {"accuracy.clock"}


@pytest.mark.parametrize(
    ("extra", "following"),
    [
        ("Cast(Greater(h, 0.99))", "Add(Mul(0.995, h), 0.005)"),
        ("Neg(Cast(Greater(h, 0.99)))", "Add(Mul(0.995, h), 0.005)"),
    ],
    ids=["warms up", "warms up and sinks"],
)
def test_a_model_that_changes_when_it_runs_on_fails(tmp_path, extra, following):
    assert judged(tmp_path, extra, following).status == "fail"


def test_running_on_is_judged_only_where_a_controller_would_act(tmp_path):
    warming = "Cast(Greater(h, 0.99))", "Add(Mul(0.995, h), 0.005)"
    assert failed(judged(tmp_path, *warming, most=2000)) == {"accuracy.long_run"}
    assert judged(tmp_path, *warming, most=900).status == "pass"
    assert judged(tmp_path, *warming, reach=0.98).status == "pass"
    at_its_end = "Cast(LessOrEqual(h, -0.99))", "Max(Sub(Mul(0.995, h), 0.005), -0.99)"
    assert failed(judged(tmp_path, *at_its_end, reach=0.99)) == {"accuracy.long_run"}
    assert [judged(tmp_path, LATE, most=most).status for most in (600, 890, 910)] == ["pass", "pass", "fail"]


def test_the_failure_gives_the_range_that_passes(tmp_path):
    assert "ends where the holdout does, [0, 600]" in said(judged(tmp_path, LATE))
    assert judged(tmp_path, LATE, reach=600.0).status == "pass"


@pytest.mark.parametrize(
    ("extra", "how"),
    [
        ("Mul(0.01, Tanh(h))", {}),
        ("Mul(0.1, Sin(h))", {}),
        (LATE, {"abstain": LATE}),
        (LATE, {"following": "Add(Mul(0.9, h), 1.0)"}),
        (LATE, {"following": "a"}),
    ],
    ids=["saturates", "repeats", "abstains when old", "settles", "forgets"],
)
def test_state_that_stays_as_it_was_scored_passes(tmp_path, extra, how):
    assert judged(tmp_path, extra, **how).status == "pass"

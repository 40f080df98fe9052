from dataclasses import replace

import numpy as np
import pytest
from live_bench import bench, check, failed, graph, steps, verdict, waiting
from sites import model

from interlock.controller.binding import Binding
from interlock.controller.traffic import Batch
from interlock.gates.live.canary import CanaryJudge
from interlock.gates.live.watch import WatchJudge

ROWS = 2000
STEP = np.arange(ROWS)


def canary(incumbent_bias=0.3, **policy):
    policy = {"controllers": "arm", "min_samples": 500, "min_duration": 0} | policy
    return CanaryJudge(bench(incumbent=None if incumbent_bias is None else model(incumbent_bias), canary=policy))


def acting(took=STEP % 100 < 50, bias=0.0, seconds=1e-4, **columns):
    """A canary's steps. The model takes the first half of every hundred."""
    batch = steps(ROWS, **{"model": "new", "by_model": took, "fallback_seconds": np.full(ROWS, 1e-3)} | columns)
    command = batch.inputs @ np.array([[2], [1]], dtype=np.float32) + np.float32(bias)
    return replace(batch, acted=np.where(took[:, None], command, batch.acted), model_seconds=np.full(ROWS, seconds))


def test_a_good_canary_passes_on_the_steps_that_it_took():
    result = verdict(canary(), acting())
    assert (result.name, result.status) == ("canary", "pass")
    assert (result.evidence["eligible_rate"], result.evidence["outcomes"]) == (0.5, 1000)
    assert result.evidence["skew"] < 1e-6


def test_a_first_model_has_no_paired_error_and_says_so():
    result = verdict(canary(None), acting())
    assert result.status == "pass"
    assert "no paired error" in result.note


def test_only_the_canaries_that_run_this_model_count():
    assert verdict(canary(), acting(), controller="other").evidence["samples"] == 0
    assert verdict(canary(), acting(model="old")).evidence["samples"] == 0
    result = verdict(canary(controllers=["arm", "leg"]), acting())
    assert waiting(result) == {"canary.controllers"}
    assert "leg" in check(result, "canary.controllers").message


@pytest.mark.parametrize(
    ("judge", "batch", "code"),
    [
        ({}, {"took": STEP % 10 == 0}, "canary.share"),
        ({}, {"seconds": 0.007}, "canary.latency"),
        ({"incumbent_bias": 0}, {"bias": 0.13}, "canary.paired"),
        ({}, {"hazard": STEP == 59}, "canary.hazard"),
    ],
)
def test_each_criterion_can_fail_alone(judge, batch, code):
    assert failed(verdict(canary(**judge), acting(**batch))) == {code}


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(("step", "hazards"), [(0, 1), (49, 1), (59, 1), (60, 0), (99, 0), (1999, 0)])
def test_a_hazard_counts_once_and_only_soon_after_a_model_step(step, hazards, late):
    batch = acting(hazard=None if late else step == STEP)
    report = Batch(batch.stream, np.array([step]), hazard=np.array([True]))
    result = verdict(canary(), batch.take(slice(55)), batch, report, report)
    assert (check(result, "canary.hazard").observed, result.status) == (hazards, "fail" if hazards else "pass")


def test_a_hazard_counts_after_a_swap_and_at_a_step_that_was_lost():
    batch = acting(hazard=STEP == 52)
    assert verdict(canary(), batch.take(slice(50)), replace(batch.take(slice(50, 60)), model="old")).status == "fail"
    lost = Batch(batch.stream, np.array([120]), hazard=np.array([True]))
    assert verdict(canary(), batch.take(slice(50)), batch.take(slice(170, 190)), lost).status == "fail"
    batch = acting(hazard=STEP == 152)
    assert verdict(canary(), batch.take(slice(50)), batch.take(slice(150, 190))).status == "fail"


def test_a_command_that_the_controller_had_to_stop_fails_the_canary():
    judge = CanaryJudge(bench(canary={"controllers": "arm"}, outputs=[{"name": "power", "limits": [0, 23.5]}]))
    batch = steps(model="new")
    assert failed(verdict(judge, replace(batch, by_model=batch.measured[:, 0] < 22))) == {"canary.envelope"}


def test_latency_that_is_not_reported_does_not_pass():
    assert waiting(verdict(canary(), acting(seconds=np.nan))) == {"canary.latency"}


def watch(**policy):
    return WatchJudge(bench(watch={"window": 2000} | policy))


@pytest.mark.parametrize("rollback", [False, True])
def test_a_long_good_record_does_not_hide_new_errors_and_the_alert_clears(rollback):
    judge = watch(rollback=rollback)
    assert judge.result(0).status == "blocked"
    assert verdict(judge, steps(100_000)).status == "pass"
    result = verdict(judge, steps(seed=8, shift=0.6))
    assert (failed(result), result.evidence["rollback"]) == ({"watch.rmse", "watch.coverage"}, rollback)
    assert verdict(judge, steps(seed=9)).status == "pass"


@pytest.mark.parametrize(("stopped", "alerts"), [(10, False), (11, True)])
def test_commands_that_keep_being_stopped_alert_until_they_leave_the_window(stopped, alerts):
    judge = WatchJudge(
        bench(watch={"window": 2000, "rollback": True}, outputs=[{"name": "power", "limits": [0, 23.9]}])
    )
    batch = steps()
    batch.inputs[:stopped] = [8, 8]
    result = verdict(judge, batch)
    assert (failed(result), result.evidence["rollback"]) == ({"watch.envelope"} if alerts else set(), False)
    assert "power is 24, outside [0.0, 23.9] at density=8" in check(result, "watch.envelope").message
    assert check(verdict(judge, steps(2100, inputs=np.full((2100, 2), 5, np.float32))), "watch.envelope").observed == 0


def test_the_alert_on_a_runtime_error_clears_after_a_window_without_one():
    content = graph(
        "(float[n, 2] x) => (float[n, 1] value) <float[2, 1] w = {1, 0}, float[7] table = {1, 1, 1, 1, 1, 1, 1}>",
        "first = MatMul(x, w) index = Cast<to = 7>(first) value = Gather(table, index)",
    )
    judge = WatchJudge(bench(content, binding=Binding("x", {"value": "value"}), watch={"window": 200}))
    calm = [steps(100, inputs=np.full((100, 2), 5, np.float32), measured=None) for _ in range(2)]
    assert failed(verdict(judge, steps(), calm[0])) == {"watch.runtime_error"}
    assert not failed(verdict(judge, calm[1]))


@pytest.mark.parametrize("late", [False, True])
def test_a_hazard_under_the_promoted_model_alerts_for_a_day_and_never_rolls_back(late):
    judge, batch = watch(rollback=True), steps(ROWS, hazard=None if late else STEP == 7)
    report = Batch(batch.stream, np.array([7]), hazard=np.array([late]))
    result = verdict(judge, batch, report, steps(5000, seed=8))
    assert (failed(result), result.evidence["rollback"]) == ({"watch.hazard"}, False)
    assert "arm reported a hazard at step 7" in check(result, "watch.hazard").message
    assert [judge.result(now).status for now in (86_000, 87_000)] == ["fail", "pass"]


def test_drift_and_age_alert_and_never_roll_back():
    batch = steps(measured=None)
    result = verdict(
        watch(rollback=True, max_age="1d"), replace(batch, inputs=batch.inputs + np.float32([0, 4])), now=9e4
    )
    assert (failed(result), result.evidence["rollback"]) == ({"watch.drift", "watch.age"}, False)
    assert check(result, "watch.drift").subject == "flow"


@pytest.mark.parametrize(("rows", "shift", "alerts"), [(2500, 2.0, True), (800, 50.0, True), (700, 0.6, False)])
def test_the_watch_sees_a_sudden_fault_long_before_it_fills_the_window(rows, shift, alerts):
    judge = WatchJudge(bench(watch={"rollback": True}))
    assert verdict(judge, steps(10_000)).status == "pass"
    result = verdict(judge, steps(rows, seed=8, shift=shift))
    assert ("watch.rmse" in failed(result), result.evidence["rollback"]) == (alerts, alerts)

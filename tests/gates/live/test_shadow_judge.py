import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
from live_bench import TRAINING_SEED, bench, check, failed, graph, slot, steps, verdict, waiting
from pydantic import ValidationError
from sites import model

from interlock.controller.binding import Binding, State
from interlock.controller.traffic import Batch
from interlock.gates.live.shadow import ShadowJudge


def shadow(*arguments, **changes):
    return ShadowJudge(bench(*arguments, **changes))


def law(batch):
    return batch.inputs @ np.array([[2], [1]], dtype=np.float32)


def test_a_better_model_passes_however_much_it_differs():
    result = verdict(shadow(), steps(worse=8))
    assert (result.name, result.status) == ("shadow", "pass")
    assert result.evidence["difference_p95"] > 0.3
    assert result.evidence["error"]["power"] == pytest.approx(0.2, rel=0.1)
    assert (result.evidence["progress"], result.evidence["eligible_rate"]) == (1, 1)
    assert result.note == "not measured: skew"
    json.dumps(result.to_json(), allow_nan=False)


@pytest.mark.parametrize(
    ("batches", "samples", "cause"),
    [
        ([], 0, "0 distinct samples"),
        ([steps(inputs=np.full((2000, 2), np.nan, dtype=np.float32))], 0, "2,000 steps have an input"),
        ([replace(steps(1).take(np.zeros(10_000, dtype=int)), step=np.arange(10_000))], 1, "9,999 steps repeat"),
        ([steps(seed=TRAINING_SEED)], 0, "2,000 steps are rows of the training table"),
        ([steps(inputs=steps(seed=TRAINING_SEED).inputs.round(4))], 0, "2,000 steps are rows of the training table"),
        ([steps(499) for _ in range(20)], 499, "repeat"),
    ],
    ids=[
        "no rows",
        "only NaN",
        "one row 10,000 times",
        "the training table",
        "the same, rounded",
        "a short table 20 times",
    ],
)
def test_no_data_is_never_a_pass(batches, samples, cause):
    result = verdict(shadow(), *batches)
    assert (result.status, result.evidence["samples"]) == ("blocked", samples)
    assert cause in check(result, "shadow.samples").message
    assert result.evidence["outcomes"] == samples
    json.dumps(result.to_json(), allow_nan=False)


@pytest.mark.parametrize("size", [2000, 5])
def test_the_training_table_with_noise_is_no_evidence_in_batches_of_any_size(size):
    batch = steps(seed=TRAINING_SEED)
    batch.inputs[:] += np.random.default_rng(0).normal(0, 0.005, (2000, 2))
    result = verdict(shadow(), *(batch.take(slice(at, at + size)) for at in range(0, 2000, size)))
    assert (result.status, result.evidence["samples"] < 20) == ("blocked", True)


def test_a_batch_sent_twice_counts_once_and_lost_steps_are_counted():
    batch = steps(300)
    early, late = batch.take(slice(100)), batch.take(slice(150, None))
    counts = verdict(shadow(), early, early, batch.take(slice(50, 120)), late, early).evidence["counts"]
    assert (counts["steps"], counts["resent"], counts["lost"], counts["repeated"]) == (270, 250, 30, 0)


def test_drifting_as_much_as_the_incumbent_fails_on_the_slots_own_limits():
    batch = steps(shift=1.0)
    result = verdict(shadow(incumbent=model()), replace(batch, acted=law(batch)))
    assert failed(result) == {"shadow.rmse", "shadow.coverage"}
    assert check(result, "shadow.paired").passed


def test_a_model_inside_its_limits_fails_if_what_acted_was_better():
    assert failed(verdict(shadow(), steps(worse=0.1))) == {"shadow.paired"}


def test_an_overconfident_model_fails_unless_calibration_is_waived():
    assert failed(verdict(shadow(model(sigma=0.1)), steps())) == {"shadow.coverage"}
    assert verdict(shadow(model(sigma=0.1), gates={"calibration": {"waive": "It has none"}}), steps()).status == "pass"


@pytest.mark.parametrize(("sigma", "status"), [(0.28, "pass"), (1.0, "fail")])
def test_too_much_coverage_has_the_calibration_gates_allowance(sigma, status):
    assert verdict(shadow(model(sigma=sigma), gates={"calibration": {"levels": [0.5]}}), steps()).status == status


def test_an_error_near_the_limit_waits():
    result = verdict(shadow(gates={"accuracy": {"max_rmse": 0.203}}), steps())
    assert (result.status, waiting(result)) == ("blocked", {"shadow.rmse"})


def test_outcomes_are_required_and_may_come_later_in_any_order_and_twice():
    judge, batch = shadow(), steps()
    result = verdict(judge, replace(batch, measured=None))
    assert waiting(result) == {"shadow.outcomes"}
    assert "error, coverage" in result.note
    outcomes = Batch(batch.stream, batch.step, measured=batch.measured).take(np.random.default_rng(0).permutation(2000))
    assert verdict(judge, outcomes, controller="another").evidence["outcomes"] == 0
    result = verdict(judge, outcomes.take(slice(700)), outcomes, outcomes)
    assert (result.status, result.evidence["outcomes"]) == ("pass", 2000)
    assert result.evidence["error"] == pytest.approx(verdict(shadow(), batch).evidence["error"])


def test_a_table_fed_again_with_its_outcomes_counts_them():
    assert verdict(shadow(), steps(measured=None), steps()).status == "pass"


def test_with_no_command_to_compare_it_does_not_pass():
    assert waiting(verdict(shadow(), steps(acted=np.full((2000, 1), np.nan, dtype=np.float32)))) == {"shadow.paired"}


@pytest.mark.parametrize(("worse", "status"), [(1.0, "pass"), (2.04, "blocked"), (3.0, "fail")])
def test_without_outcomes_the_difference_decides(worse, status):
    result = verdict(shadow(shadow={"outcomes": "None"}), steps(worse=worse, measured=None))
    assert result.status == status
    assert check(result, "shadow.difference").observed == pytest.approx(1.96 * worse / 40, rel=0.1)


def test_the_published_case_fails_on_its_eligible_rate_alone():
    """619 steps: 483 of high risk and 136 of low, of which the confidence gate admits 10."""
    random = np.random.default_rng(0)
    kind = random.permutation(np.repeat([0, 1, 2], [483, 126, 10]))
    batch = steps(619, measured=None, signals=(kind == 0)[:, None].astype(np.float32), signal_names=("contacts",))
    batch.inputs[:, 1] = np.where(kind == 1, 3, 7)
    apart = np.where(random.random((619, 1)) < 0.5, 0.0981, 0.02)
    content = graph(
        "(float[n, 2] x) => (float[n, 1] value, float[n, 1] confidence)"
        "<float[2, 1] w = {2, 1}, float[2, 1] c = {0, 0.125}>",
        "value = MatMul(x, w) confidence = MatMul(x, c)",
    )
    judge = shadow(
        content,
        binding=Binding("x", {"value": "value", "confidence": "confidence"}),
        routing={"min_confidence": 0.8, "signals": "contacts", "risk": [{"name": "contact", "when": "contacts >= 1"}]},
        shadow={"outcomes": "none", "min_eligible": 0.2, "max_difference": 0.5},
    )
    result = verdict(judge, replace(batch, acted=law(batch) + 40 * apart))
    assert (result.status, failed(result)) == ("fail", {"shadow.eligible"})
    assert result.evidence["risk"] == {"low": 136, "high": 483}
    assert result.evidence["rejections"] == {"contact": 483, "low_confidence": 126}
    assert result.evidence["difference_p95"] == pytest.approx(0.0981, rel=0.007)
    assert result.evidence["eligible_rate"] == 10 / 619
    assert "the eligible rate is 1.6%" in check(result, "shadow.eligible").message
    assert "contact 483, low_confidence 126" in check(result, "shadow.eligible").message


def test_a_missing_signal_is_not_the_models_fault():
    result = verdict(shadow(routing={"signals": "contacts"}), steps())
    assert (result.status, result.evidence["counts"]["unusable"]) == ("blocked", 2000)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"outputs": [{"name": "power", "limits": [0, 20]}]}, "power is 2"),
        ({"gates": {"envelope": {"rules": ["power - flow <= 15"]}}}, "`power - flow <= 15` is broken at density="),
    ],
)
def test_one_breach_fails_at_once_even_on_a_training_row(changes, words):
    result = verdict(shadow(**changes), steps(50, seed=TRAINING_SEED))
    assert failed(result) == {"shadow.envelope"}
    assert words in check(result, "shadow.envelope").message


def test_what_a_model_says_outside_the_regime_is_no_breach():
    batch = steps()
    batch.inputs[::4] += 100
    batch.inputs[1::40] = np.inf
    result = verdict(shadow(model(top=1e9)), batch)
    assert (result.status, result.evidence["rejections"]) == ("pass", {"outside_regime": 500})


def test_a_model_that_raises_on_valid_inputs_fails():
    content = graph(
        "(float[n, 2] x) => (float[n, 1] value) <float[2, 1] w = {1, 0}, float[7] table = {1, 1, 1, 1, 1, 1, 1}>",
        "first = MatMul(x, w) index = Cast<to = 7>(first) value = Gather(table, index)",
    )
    assert failed(verdict(shadow(content, binding=Binding("x", {"value": "value"})), steps())) == {
        "shadow.runtime_error"
    }


def test_a_slow_model_fails():
    assert failed(verdict(shadow(shadow={"max_latency": "0.1us"}), steps())) == {"shadow.latency"}


def test_silence_and_a_controllers_clock_cover_no_time():
    judge = shadow(shadow={"min_duration": "1h"})
    verdict(judge, steps(time=np.arange(2000) * 3600.0))
    assert check(judge.result(86400.0), "shadow.duration").observed == 300
    statuses = [verdict(judge, steps(10, seed=20 + at), now=86400.0 + 100 * at).status for at in range(34)]
    assert statuses == ["blocked"] * 33 + ["pass"]


def test_a_recording_covers_the_time_that_it_spans():
    judge = shadow(shadow={"min_duration": "1h"})
    judge.add("(feed)", steps(time=np.arange(2000) * 2.0), 0.0, recorded=True)
    assert judge.result(0.0).status == "pass"


@pytest.mark.parametrize(
    ("tables", "seconds"),
    [
        ([np.append(0, 1.7e9 + np.arange(1999) / 1000)], 302),
        ([np.append(0, np.full(1999, 1.7e9))], 300),
        ([np.arange(2000) / 1000, 86400 + np.arange(2000) / 1000], 304),
        ([np.arange(2000.0), np.arange(2000.0) + 0.5], 1999.5),
        ([np.arange(2000) * 3600.0, np.arange(2000, 4000) * 3600.0], 3999 * 3600),
    ],
    ids=["an unset clock", "a stopped clock", "two bursts", "the same time twice", "hourly"],
)
def test_a_recording_covers_no_time_in_which_it_has_no_rows(tables, seconds):
    judge = shadow()
    for seed, times in enumerate(tables, 20):
        judge.add("(feed)", steps(seed=seed, time=times), 0.0, recorded=True)
    assert check(judge.result(0.0), "shadow.duration").observed == pytest.approx(seconds, abs=0.01)


@pytest.mark.parametrize(("noise", "status"), [(2e-5, "blocked"), (0.02, "pass")])
def test_a_frozen_reading_is_no_evidence_and_a_steady_machine_is(noise, status):
    random = np.random.default_rng(0)
    batch = steps(inputs=(steps(1).inputs + random.normal(0, noise, (2000, 2))).astype(np.float32))
    result = verdict(shadow(), replace(batch, measured=law(batch) + random.normal(0, 0.2, (2000, 1))))
    assert result.status == status
    assert ("last digits" in check(result, "shadow.samples").message) == (status == "blocked")


def test_drift_and_skew_are_reported():
    batch = steps(model="old")
    batch.inputs[:, 1] = 5 + (batch.inputs[:, 1] - 5) / 10 + 2
    evidence = verdict(shadow(incumbent=model(bias=1)), replace(batch, proposed=law(batch) + 3)).evidence
    assert evidence["skew"] == pytest.approx(2 / 40, rel=0.01)
    assert evidence["drift_by_input"] == pytest.approx({"density": 0, "flow": np.hypot(2 / 3**0.5, 0.9)}, abs=0.1)


CLASSIFIER = graph("(float[n, 2] x) => (float[n, 2] logits) <float[2, 2] w = {0, 2, 0, -2}>", "logits = MatMul(x, w)")


@pytest.mark.parametrize(
    ("steepness", "acted_right", "codes"),
    [(2, 0.7, set()), (2, 1.0, {"shadow.paired"}), (0.4, 0.5, {"shadow.error_rate", "shadow.coverage"})],
)
def test_a_classifier_is_held_to_its_error_rate_and_its_confidence(steepness, acted_right, codes):
    random, batch = np.random.default_rng(0), steps()
    truth = random.random(2000) < 1 / (1 + np.exp(-steepness * (batch.inputs[:, 0] - batch.inputs[:, 1])))
    acted = truth ^ (random.random(2000) >= acted_right)
    judge = shadow(
        CLASSIFIER,
        binding=Binding("x", {"logits": "logits"}),
        task="classification",
        outputs=[{"name": "push", "classes": ["left", "right"]}],
        gates={"accuracy": {"max_rmse": None, "max_error_rate": 0.2}},
    )
    result = verdict(judge, replace(batch, acted=np.float32(acted[:, None]), measured=np.float32(truth[:, None])))
    assert (result.status, failed(result)) == ("fail" if codes else "pass", codes)


def test_a_recurrent_model_keeps_a_state_for_each_stream_until_a_start():
    content = graph(
        "(float[n, 2] x, float[n, 1] count) => (float[n, 1] value, float[n, 1] next) <float one = {1}>",
        "value = Identity(count) next = Add(count, one)",
    )
    binding = Binding("x", {"value": "value"}, state=State("count", "next", (0.0,), (0.0,), (40.0,)))
    judge, place = shadow(content, binding=binding), np.arange(100) % 25
    batches = [steps(100, seed=seed, start=place == 0, measured=np.float32(place[:, None])) for seed in (3, 4)]
    result = verdict(judge, *(batch.take(slice(at, at + 10)) for at in range(0, 100, 10) for batch in batches))
    assert (result.evidence["outcomes"], result.evidence["error"]) == (200, {"power": 0})


@pytest.mark.slow
def test_memory_stays_flat():
    judge, sizes = shadow(), []
    for index in range(600):
        verdict(judge, steps(8192, seed=10 + index, **({"measured": None} if index % 2 else {})), now=index)
        if index in (400, 599):
            sizes.append(len(pickle.dumps(judge)))
    assert max(sizes) < 50 << 20
    assert len(judge.result(600).evidence["history"]) <= 120


def test_a_seat_too_short_for_its_duration_is_refused():
    with pytest.raises(ValidationError, match="longer than seat_time"):
        slot(shadow={"min_duration": "2d", "seat_time": "1d"})

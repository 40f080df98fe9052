"""Evidence that must not count towards a pass in shadow or on a canary, and faults that must count against one."""

from dataclasses import replace

import numpy as np
import pytest
from live_bench import TRAINING_SEED, bench, check, steps, verdict, waiting
from sites import model

from interlock.controller.traffic import Batch
from interlock.gates.live.canary import CanaryJudge
from interlock.gates.live.shadow import ShadowJudge
from interlock.gates.live.watch import WatchJudge

STEP = np.arange(2000)


def canary(**policy):
    policy = {"controllers": "arm", "min_samples": 500, "min_duration": 0} | policy
    return CanaryJudge(bench(incumbent=model(0.3), canary=policy))


def acting(took=STEP % 100 < 50, **columns):
    return steps(**{"model": "new", "by_model": took, "model_seconds": np.full(2000, 1e-4)} | columns)


def law(batch):
    return batch.inputs @ np.float32([[2], [1]])


def test_a_few_training_rows_among_fresh_ones_are_no_samples():
    batch = steps()
    batch.inputs[:20] = steps(seed=TRAINING_SEED).inputs[:20]
    assert verdict(ShadowJudge(bench()), batch).evidence["samples"] == 1980


def test_too_few_outcomes_with_a_command_to_compare_do_not_pass():
    batch = steps(worse=8)
    batch.acted[40:] = np.nan
    result = verdict(ShadowJudge(bench()), batch)
    assert (waiting(result), check(result, "shadow.paired").observed) == ({"shadow.paired"}, 40)


@pytest.mark.parametrize("padding", ["repeats", "steps outside the regime"])
def test_agreement_is_not_padded_by_steps_that_do_not_count(padding):
    far = steps(measured=None, worse=3)
    rows = np.repeat(far.inputs[:1], 40_000, axis=0) if padding == "repeats" else steps(40_000, 8).inputs + 7
    padded = steps(40_000, inputs=rows, measured=None)
    padded = replace(padded, acted=np.minimum(law(padded), 40))
    result = verdict(ShadowJudge(bench(shadow={"outcomes": "none", "min_eligible": 0})), far, padded)
    assert "of 2,000 eligible steps" in check(result, "shadow.difference").message
    assert result.status == "fail"


def test_steps_that_agree_exactly_are_evidence_too():
    batch = steps(measured=None, inputs=(steps().inputs * 1024).round() / 1024)
    assert verdict(ShadowJudge(bench(shadow={"outcomes": "none"})), replace(batch, acted=law(batch))).status == "pass"


def test_steps_that_another_model_took_are_not_this_ones():
    assert "canary.controllers" in waiting(verdict(canary(), acting(model="old")))


@pytest.mark.parametrize(("fallback", "passed"), [(0.001, False), (0.004, True), (None, False)])
def test_the_model_may_take_as_long_as_the_fallback_and_a_little_more(fallback, passed):
    batch = acting(model_seconds=np.full(2000, 0.007), fallback_seconds=fallback and np.full(2000, fallback))
    assert check(verdict(canary(), batch), "canary.latency").passed is passed


@pytest.mark.parametrize(
    ("before", "step", "hazards"), [(1, 0, 0), (1, 50, 1), (40, 20, 0), (40, 50, 1), (0, 50, 0), (0, 105, 1)]
)
def test_a_late_hazard_counts_from_the_last_step_known_to_precede_the_model(before, step, hazards):
    """`before` steps come from the old model, and those up to step 100 are lost."""
    batch = acting()
    batches = [replace(batch.take(slice(before)), model="old"), batch.take(slice(100, 200))]
    late = Batch(batch.stream, np.array([step]), hazard=np.array([True]))
    assert check(verdict(canary(), *batches, late), "canary.hazard").observed == hazards


def test_a_first_step_is_no_gap_and_a_hazard_before_the_model_is_not_its_own():
    batch = acting(took=STEP >= 1000, hazard=STEP == 500)
    late = Batch("another stream", np.array([3]), hazard=np.array([True]))
    assert check(verdict(canary(), batch.take(slice(500, None)), late), "canary.hazard").observed == 0


def test_a_young_model_passes_its_watch():
    assert verdict(WatchJudge(bench(watch={"max_age": "1d"})), steps(), now=10.0).status == "pass"

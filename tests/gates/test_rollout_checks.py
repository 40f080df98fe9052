"""The rollout gate's decisions, from scores made by hand."""

import pytest

from interlock.gates.episodes import Run
from interlock.gates.result import Findings
from interlock.gates.rollout import Policy
from interlock.gates.rollout_checks import protection, tracking
from interlock.gates.rollout_trials import Episode, Score


def score(successes, errors=None):
    errors = errors or [None] * len(successes)
    runs = [Run(500, "horizon", True, 0.0, error, {}, "") for error in errors]
    return Score(tuple(Episode((run,), bool(won), 501, None) for run, won in zip(runs, successes, strict=True)))


@pytest.mark.parametrize(
    ("errors", "status"),
    [([0.1], "blocked"), ([0.1, 0.11], "pass"), ([0.1, 0.2, 0.3], "pass"), ([0.1, 0.2, 0.9], "fail")],
)
def test_tracking_is_held_by_its_bound_which_needs_two_episodes(errors, status):
    assert Findings([tracking(score([1] * len(errors), errors), 0.5, 0.95)]).status == status


@pytest.mark.parametrize(
    ("ours", "lost", "passed"), [([1, 1, 1], 0, True), ([0, 1, 1], 1, True), ([0, 0, 1], 2, False)]
)
def test_episodes_won_do_not_pay_for_episodes_lost(ours, lost, passed):
    policy = Policy(env="any", max_paired_regressions=1)
    paired, _ = protection(score(ours), score([1, 1, 0]), "incumbent", policy)
    assert (paired.observed, paired.passed) == (lost, passed)
    assert "passes 1 that it fails" in paired.message

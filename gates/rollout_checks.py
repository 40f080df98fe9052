"""The rollout gate's checks: competence, and then whether to accept the candidate or protect the incumbent."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from interlock.artifacts.errors import BadEnvironment
from interlock.gates.case import Case
from interlock.gates.result import Check, Findings
from interlock.gates.rollout import Policy
from interlock.gates.rollout_trials import CANDIDATE, CAUSES, Score, Trials, shipped, spread
from interlock.gates.statistics.blocks import student_t
from interlock.gates.statistics.proportion import wilson, z_score


def judge_episodes(case: Case, policy: Policy) -> Findings:
    trials = Trials(case, policy)
    trials.prepare()
    seeds = {f"seed {seed.name}": shipped(seed.model) for seed in case.export.seeds} if case.exported else {}
    ours = replace(shipped(case.model), abstention=case.abstention)
    scores = trials.play({CANDIDATE: ours, **trials.others, **seeds}, sealed=not case.rehearsal)
    _require_a_fair_task(policy, list(scores.values()))
    candidate = scores[CANDIDATE]
    competent = competence(candidate, policy)
    evidence: dict[str, Any] = {
        "environment": policy.env,
        "code_digest": trials.trial.simulator.code.digest,
        "scored_on": "validation" if case.rehearsal else "sealed",
        **policy.model_dump(include={"episodes", "horizon", "repeats", "min_success"}),
        "trace_digest": candidate.digest,
        "actors": {role: score.to_json() for role, score in scores.items()},
    }
    if seeds:
        rates = [scores[role].rate for role in seeds]
        evidence["seeds"] = {"success_rate": {"mean": sum(rates) / len(rates), "sd": spread(rates)}}
    checks = [solvable(scores["reference"])] if policy.reference else []
    if checks and checks[0].blocked:
        return Findings(checks, evidence)
    checks += [competent, *within_limits(candidate), handover(candidate, policy)]
    if policy.baseline:
        checks.append(lift(candidate, scores["baseline"], policy))
    if policy.max_tracking_error is not None:
        checks.append(tracking(candidate, policy.max_tracking_error, policy.confidence))
    for baseline in case.baselines:
        checks += protection(candidate, scores[baseline.role], baseline.role, policy)
    summary = evidence["actors"][CANDIDATE]
    evidence["tracked"] = {
        "success_rate": candidate.rate,
        "success_bound": competent.observed,
        "first_failure_horizon": candidate.first_failure,
        **{name: summary[name]["mean"] for name in ("reward", "tracking_error") if name in summary},
    }
    evidence["decision"] = "accept" if all(check.passed for check in checks) else "protect"
    return Findings(checks, evidence, _note(case, policy, candidate))


def _note(case: Case, policy: Policy, score: Score) -> str:
    notes = ["simulated, on validation episodes" if case.rehearsal else "simulated"]
    if not (case.rehearsal or policy.seal):
        notes.append("with no `seal`, anyone who has the slot's file can work out its episodes")
    if (different := len({episode.runs[0].digest for episode in score.episodes})) < policy.episodes:
        notes.append(f"only {different} of the {policy.episodes} episodes differ from one another")
    if policy.repeats > 1 and all(len({run.digest for run in episode.runs}) == 1 for episode in score.episodes):
        notes.append("the repeats are identical, since nothing is random after the start")
    if not case.baselines:
        notes.append("the incumbent has other columns, and was not played" if case.unfit_incumbent else "no incumbent")
    return "; ".join(notes)


def _require_a_fair_task(policy: Policy, scores: list[Score]) -> None:
    runs = [run for score in scores for run in score.runs]
    finished = [run for run in runs if run.ending in ("horizon", "terminated", "truncated")]
    if policy.success.startswith("info.") and finished and all(run.reached is None for run in finished):
        raise BadEnvironment(f"no episode of {policy.env} ended with {policy.success[5:]!r} in its info; check the key")
    cuts = {run.steps for run in runs if run.ending == "truncated"}
    if policy.success == "survive" and len(cuts) == 1 and max(run.steps for run in runs) in cuts:
        raise BadEnvironment(
            f"{policy.env} cuts episodes short at step {min(cuts)}, so no model can survive {policy.horizon}; "
            "lower gates.rollout.horizon, or raise the environment's limit"
        )


def solvable(reference: Score) -> Check:
    count = len(reference.episodes)
    message = f"the reference controller solves {reference.successes} of {count} episodes"
    if reference.successes < count:
        advice = f"{_causes(reference)}; no model is judged until it solves them all"
        return Check.unjudged("rollout.reference", message + advice, reference.successes, count)
    return Check("rollout.reference", True, message, count, count)


def competence(score: Score, policy: Policy) -> Check:
    count, bar, z = len(score.episodes), policy.min_success, z_score(policy.confidence)
    bound = wilson(score.successes, count, z)[0]
    message = (
        f"{score.successes} of {count} episodes succeed; the {policy.confidence:.0%} lower bound {bound:.3f} "
        f"{'meets' if bound >= bar else 'is under'} the bar {bar:g}"
    )
    if bound < bar:
        needed = next((n for n in range(count) if wilson(n, count, z)[0] >= bar), count)
        message += f", which takes {needed}{_causes(score)}"
    return Check("rollout.success", bound >= bar, message, bound, bar)


def _causes(score: Score) -> str:
    def words(cause: str, count: int) -> str:
        step = min(episode.first_failure for episode in score.episodes if episode.cause == cause)
        return f"; in {count}, {CAUSES[cause]}" + ("" if cause == "horizon" else f" (first at step {step})")

    return "".join(words(cause, count) for cause, count in score.causes.most_common())


def within_limits(score: Score) -> Iterator[Check]:
    """A breach that has been seen is no matter of rates."""
    if steps := [run.steps for run in score.runs if run.ending == "bad_command"]:
        message = f"in {len(steps)} runs {CAUSES['bad_command']}, first at step {min(steps)}; clamp the outputs"
        yield Check("rollout.command", False, message, len(steps), 0)


def handover(score: Score, policy: Policy) -> Check:
    """No fallback is simulated, so a success counts only if a controller would have let the model earn it."""
    runs = [run for episode in score.episodes if episode.success for run in episode.runs]
    reasons: Counter[str] = sum((Counter(run.handovers) for run in runs), Counter())
    share = reasons.total() / max(1, sum(run.steps for run in runs))
    message = f"a controller would have fallen back on {share:.1%} of the successful episodes' steps"
    if share > policy.max_handover:
        why = ", ".join(f"{reason} {count}" for reason, count in reasons.most_common())
        message += f", above the limit {policy.max_handover:.1%} ({why}); cover the states that the task visits"
    return Check("rollout.handover", share <= policy.max_handover, message, share, policy.max_handover)


def lift(score: Score, baseline: Score, policy: Policy) -> Check:
    gain = (score.successes - baseline.successes) / len(score.episodes)
    passed = gain >= policy.min_lift
    message = (
        f"{score.successes} successes against the baseline's {baseline.successes} is a lift of {gain:.3f}, "
        f"which {'meets' if passed else 'is under'} the bar {policy.min_lift:g}"
    )
    return Check("rollout.lift", passed, message, gain, policy.min_lift)


def tracking(score: Score, limit: float, confidence: float) -> Check:
    """Student's upper bound on the mean over episodes, which are independent."""
    errors = [episode.tracking_error for episode in score.episodes]
    if len(errors) < 2:
        return Check.unjudged("rollout.tracking", "not enough evidence: a bound needs 2 episodes or more", None, limit)
    mean = sum(errors) / len(errors)
    bound = mean + student_t(len(errors), confidence) * spread(errors) / math.sqrt(len(errors))
    side = "within" if bound <= limit else "above"
    message = f"tracking error {mean:.4g} ({confidence:.0%} bound {bound:.4g}) is {side} the limit {limit:g}"
    return Check("rollout.tracking", bound <= limit, message, bound, limit)


def protection(score: Score, other: Score, role: str, policy: Policy) -> list[Check]:
    """Reward is reported, and buys nothing."""
    pairs = list(zip(score.episodes, other.episodes, strict=True))
    lost = sum(theirs.success and not ours.success for ours, theirs in pairs)
    won = sum(ours.success and not theirs.success for ours, theirs in pairs)
    paired = (
        f"fails {lost} episodes that the {role} passes (limit {policy.max_paired_regressions}), "
        f"and passes {won} that it fails"
    )

    def words(step: int) -> str:
        return f"no failure in {policy.horizon} steps" if step > policy.horizon else f"first failure at step {step}"

    sooner = score.first_failure < other.first_failure
    horizon = f"{words(score.first_failure)}; the {role} has {'its ' * (other.first_failure <= policy.horizon)}"
    horizon += words(other.first_failure)
    if sooner and score.reward > other.reward:
        horizon += f". A higher reward ({score.reward:.4g} against {other.reward:.4g}) does not make up for that"
    allowed = policy.max_paired_regressions
    return [
        Check("rollout.paired_regressions", lost <= allowed, paired, lost, allowed, role),
        Check("rollout.first_failure", not sooner, horizon, score.first_failure, other.first_failure, role),
    ]

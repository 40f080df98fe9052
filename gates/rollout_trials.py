"""Plays a slot's episodes with some actors, and sums up each actor's runs."""

import hashlib
import math
import statistics
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from interlock.artifacts.errors import BadCandidate, BadEnvironment
from interlock.artifacts.export import export_candidate
from interlock.controller.runner import Model, ModelError
from interlock.gates.actors import Scripted, Shipped
from interlock.gates.case import Case
from interlock.gates.episodes import Cohort, Run, Trial, play
from interlock.gates.executor import run_jobs
from interlock.gates.simulator import Simulator
from interlock.gates.statistics.proportion import trials_needed

if TYPE_CHECKING:
    from interlock.gates.rollout import Policy

CANDIDATE = "candidate"
TRIAL_STEPS = 32
EPISODES_SHOWN = 200

CAUSES = {
    "terminated": "the environment ended the episode",
    "truncated": "the environment cut the episode short",
    "hazard": "the failure signal came on",
    "bad_command": "a command was not finite, or broke the slot's limits or rules",
    "bad_observation": "the simulation stopped being finite",
    "horizon": "the steps ran out short of the goal",
}


@dataclass(frozen=True)
class Episode:
    """The runs from one start. It succeeds only if each does; `first_failure` is the horizon + 1 for none."""

    runs: tuple[Run, ...]
    success: bool
    first_failure: int
    cause: str | None

    @classmethod
    def of(cls, runs: Sequence[Run], policy: Policy) -> Episode:
        lost = sorted((run for run in runs if not _succeeded(run, policy)), key=lambda run: run.steps)
        # A run that lasts the budget and misses its goal is no success, but nothing failed on the way.
        failures = [run.steps for run in lost if run.ending != "horizon"]
        return cls(tuple(runs), not lost, min(failures, default=policy.horizon + 1), lost[0].ending if lost else None)

    @property
    def reward(self) -> float:
        return _mean([run.reward for run in self.runs])

    @property
    def tracking_error(self) -> float:
        return _mean([math.nan if run.tracking_error is None else run.tracking_error for run in self.runs])

    @property
    def digest(self) -> str:
        return _joined([run.digest for run in self.runs])


def _succeeded(run: Run, policy: Policy) -> bool:
    if run.ending in ("hazard", "bad_command", "bad_observation"):
        return False
    if policy.min_return is not None:
        return policy.min_return <= run.reward < math.inf
    return run.ending == "horizon" if policy.success == "survive" else bool(run.reached)


@dataclass(frozen=True)
class Score:
    """One actor on every episode."""

    episodes: tuple[Episode, ...]

    @property
    def runs(self) -> list[Run]:
        return [run for episode in self.episodes for run in episode.runs]

    @property
    def successes(self) -> int:
        return sum(episode.success for episode in self.episodes)

    @property
    def rate(self) -> float:
        return self.successes / len(self.episodes)

    @property
    def first_failure(self) -> int:
        return min(episode.first_failure for episode in self.episodes)

    @property
    def reward(self) -> float:
        return _mean([episode.reward for episode in self.episodes])

    @property
    def causes(self) -> Counter[str]:
        return Counter(episode.cause for episode in self.episodes if episode.cause)

    @property
    def digest(self) -> str:
        return _joined([episode.digest for episode in self.episodes])

    def to_json(self) -> dict[str, Any]:
        figures: dict[str, list[float]] = {
            "reward": [episode.reward for episode in self.episodes],
            "first_failure": [episode.first_failure for episode in self.episodes],
        }
        if self.runs[0].tracking_error is not None:
            figures["tracking_error"] = [episode.tracking_error for episode in self.episodes]
        shown = self.episodes[:EPISODES_SHOWN]
        return {
            "successes": self.successes,
            "success_rate": self.rate,
            "first_failure_horizon": self.first_failure,
            "causes": dict(self.causes),
            "trace_digest": self.digest,
            **{name: {"mean": _mean(values), "sd": spread(values)} for name, values in figures.items()},
            "episodes": {
                "success": [episode.success for episode in shown],
                "digest": [episode.digest[:16] for episode in shown],
                **{name: values[:EPISODES_SHOWN] for name, values in figures.items()},
            },
        }


def spread(values: Sequence[float]) -> float:
    """The sample standard deviation."""
    return statistics.stdev(values) if len(values) > 1 and all(map(math.isfinite, values)) else math.nan


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def _joined(digests: Sequence[str]) -> str:
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def shipped(model: Model) -> Shipped:
    return Shipped(model.onnx, model.binding)


class Trials:
    def __init__(self, case: Case, policy: Policy) -> None:
        self.case, self.policy = case, policy
        keys = (policy.success, policy.failure, policy.tracking)
        goal, hazard, tracking = (key[5:] if key and key.startswith("info.") else None for key in keys)
        simulator = Simulator(policy.env, policy.code(case.slot), policy.options)
        self.trial = Trial(simulator, case.signature, policy.horizon, goal, hazard, tracking, policy.noise(case.slot))

    @cached_property
    def others(self) -> dict[str, Shipped | Scripted]:
        """What the slot has the candidate compared with, by role."""
        actors: dict[str, Shipped | Scripted] = {each.role: shipped(each.model) for each in self.case.baselines}
        if self.policy.baseline:
            actors["baseline"] = shipped(self._baseline())
        if self.policy.reference:
            actors["reference"] = Scripted(self.policy.reference)
        return actors

    def _baseline(self) -> Model:
        case, path = self.case, self.policy.baseline
        assert path is not None
        if not path.is_file():
            raise BadEnvironment(f"gates.rollout.baseline: {path} is missing, or is not a file")
        try:
            with tempfile.TemporaryDirectory(dir=case.scratch) as scratch:
                return export_candidate(path, case.slot, case.data, Path(scratch)).model
        except BadCandidate as error:
            raise BadEnvironment(f"gates.rollout.baseline cannot be used: {error}") from None

    def prepare(self) -> None:
        """Raises BadEnvironment unless the set-up can give a verdict. Only a validation episode is used."""
        policy = self.policy
        if policy.episodes < (needed := trials_needed(1 - policy.min_success, policy.confidence)):
            raise BadEnvironment(
                f"not enough evidence: even {policy.episodes} of {policy.episodes} episodes cannot show a success "
                f"rate of {policy.min_success:g}; set gates.rollout.episodes to {needed} or more"
            )
        brief = replace(self.trial, horizon=min(policy.horizon, TRIAL_STEPS))
        runs = ((policy.episode_seeds(self.case.slot, sealed=False)[0], 0),)
        actors = [(CANDIDATE, shipped(self.case.model))] * 2 + list(self.others.items())
        first, second, *_ = self._run([(role, Cohort(brief, actor, runs)) for role, actor in actors])
        if first[0].digest != second[0].digest:
            raise BadEnvironment(
                f"{policy.env} gave two different episodes for one seed, so results could be neither paired nor "
                "replayed; draw all its randomness from self.np_random, after super().reset(seed=seed)"
            )

    def play(self, actors: Mapping[str, Shipped | Scripted], sealed: bool) -> dict[str, Score]:
        """Every actor meets the same seeds in the same cohorts."""
        policy = self.policy
        runs = [(seed, n) for seed in policy.episode_seeds(self.case.slot, sealed) for n in range(policy.repeats)]
        cohorts = [tuple(runs[at : at + policy.lockstep]) for at in range(0, len(runs), policy.lockstep)]
        distinct: dict[str, Shipped | Scripted] = {}
        for role, actor in actors.items():
            if actor not in distinct.values():
                distinct[role] = actor
        jobs = [(role, Cohort(self.trial, actor, cohort)) for role, actor in distinct.items() for cohort in cohorts]
        results = (run for cohort in self._run(jobs) for run in cohort)
        scores = [
            Score(tuple(Episode.of(list(islice(results, policy.repeats)), policy) for _ in range(policy.episodes)))
            for _ in distinct
        ]
        return {role: scores[list(distinct.values()).index(actor)] for role, actor in actors.items()}

    def _run(self, jobs: Sequence[tuple[str, Cohort]]) -> list[list[Run]]:
        def progress(done: int) -> None:
            self.case.progress(f"rollout: {done} of {len(jobs)} groups of episodes")

        results = run_jobs(self.case.executor, play, [job for _, job in jobs], self.policy.timeout, progress)
        cohorts = []
        for (role, _), result in zip(jobs, results, strict=True):
            if isinstance(result, ModelError):
                raise BadEnvironment(f"the {role} cannot be run: {result}") if role in self.others else result
            cohorts.append(result)
        return cohorts

"""The watch on the incumbent's latest error, coverage, breaches, hazards, drift and age. A failed check is an alert."""

from dataclasses import replace

import numpy as np

from interlock.controller.signature import Mask
from interlock.controller.traffic import Batch
from interlock.gates.live.bench import Bench
from interlock.gates.live.checks import enough
from interlock.gates.live.judge import Judge, progress
from interlock.gates.live.sequential import Series
from interlock.gates.live.tallies import duration
from interlock.gates.result import Check, Findings

PARTS = (4, 16)
HAZARD_STANDS = 86400.0  # in seconds, as a fast loop would push a hazard out of the window before anyone saw it


class WatchJudge(Judge):
    name = "watch"

    def __init__(self, bench: Bench) -> None:
        super().__init__(bench, window=bench.slot.watch.window)
        self._breached = Series((), bench.slot.watch.window)
        self._hazard: tuple[float, str] | None = None  # when the latest was heard of, and where it was

    def add(self, controller: str, batch: Batch, received: float, recorded: bool = False) -> None:
        if batch.hazard is not None and batch.hazard.any():
            self._hazard = received, f"{controller} reported a hazard at step {batch.step[batch.hazard][-1]}"
        super().add(controller, batch, received, recorded)

    def note_breaches(self, breached: Mask) -> None:
        self._breached.add(breached.astype(np.float64))
        if self.steps_since_error >= self.bench.slot.watch.window:
            self.error = None

    def findings(self, now: float) -> Findings:
        slot, samples, age = self.bench.slot, self.counts["samples"], max(0.0, now - self.bench.since)
        policy = slot.watch
        needed = min(slot.shadow.min_samples, policy.window)
        amounts = [enough("watch.samples", samples, needed, f"{samples:,} distinct samples, and {needed:,} are needed")]
        checks: list[Check] = []
        if slot.shadow.outcomes == "required":
            amounts.append(self.outcomes_check(policy.min_outcomes))
            if amounts[-1].passed:
                checks += self._scores()
        # The other checks say that a model is stale, stopped or under suspicion: not that an older one is better.
        rollback = policy.rollback and Findings(checks).status == "fail"
        if self._hazard and now - self._hazard[0] < HAZARD_STANDS:
            message = f"{self._hazard[1]}; find out whether the model caused it"
            checks.insert(0, Check("watch.hazard", False, message))
        if self._breached.rows:
            checks.append(self._envelope())
        drifts = self.drift.per_input(slot.signature, self.bench.training)
        if drifts and amounts[0].passed:
            worst = max(drifts, key=drifts.__getitem__)
            drift, limit = drifts[worst], policy.max_drift
            message = f"{worst} has drifted {drift:.3g} standard deviations from training, and the limit is {limit:g}"
            checks.append(Check("watch.drift", drift <= limit, message, drift, limit, worst))
        if policy.max_age is not None:
            message = f"it was promoted {duration(age)} ago, and the limit is {duration(policy.max_age)}"
            checks.append(Check("watch.age", age <= policy.max_age, message, age, policy.max_age))
        return Findings([*amounts, *checks], {"progress": progress(amounts), "age": age, "rollback": rollback})

    def _envelope(self) -> Check:
        count, limit = int(self._breached.sums.sum()), self.bench.slot.watch.max_breaches
        message = f"{count:,} of the latest {self._breached.rows:,} steps breach the envelope, and the limit is {limit}"
        if count:
            message += f"; the fallback takes those, and in one, {self.breaches.example}"
        return Check("watch.envelope", count <= limit, message, count, limit)

    def _scores(self) -> list[Check]:
        """A sudden fault makes the window's blocks unlike, and so its bounds wide, however grave the fault is.

        So where the window as a whole is off its limit but undecided, its latest parts may fail it.
        """
        slot = self.bench.slot
        policy = slot.watch
        checks = list(self.scores.checks(self.name, slot, policy.confidence, None, 0))
        for part in PARTS:
            suspects = [at for at, check in enumerate(checks) if check.blocked]
            if not suspects or (scores := self.scores.latest(part)).count < policy.min_outcomes:
                break
            latest = list(scores.checks(self.name, slot, policy.confidence, None, 0))
            for at in suspects:
                if _failed_likewise(latest[at], checks[at]):
                    message = f"{latest[at].message}, over the latest {scores.count:,} outcomes"
                    checks[at] = replace(latest[at], message=message)
        return checks


def _failed_likewise(part: Check, whole: Check) -> bool:
    """Whether the part failed, and the whole's figure lies on the same side of that limit."""
    if part.passed or part.blocked or part.observed is None or part.limit is None or whole.observed is None:
        return False
    return (part.observed - part.limit) * (whole.observed - part.limit) > 0

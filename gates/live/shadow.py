"""Shadow: the candidate runs on live traffic with no authority, behind the dual gate that a controller would apply."""

import time
from dataclasses import replace

import numpy as np

from interlock.controller.runner import ModelError
from interlock.controller.signature import Floats, Mask
from interlock.controller.traffic import Batch
from interlock.gates.live.bench import Bench, Trace
from interlock.gates.live.checks import UNDECIDED
from interlock.gates.live.judge import Judge, Stream, progress
from interlock.gates.live.memory import P95, Histogram
from interlock.gates.live.sequential import Series, share
from interlock.gates.result import Check, Findings

TIMED_STEPS = 256
TIMED_PER_BATCH = 32
SKEW_ROWS = 128


class ShadowJudge(Judge):
    name = "shadow"

    def __init__(self, bench: Bench) -> None:
        super().__init__(bench, bench.slot.shadow.max_gap)
        self.latency, self.differences = Histogram(), Histogram()
        self.far = Series((2,))

    def baseline(self, stream: Stream, batch: Batch) -> Floats | None:
        return batch.acted

    def note(self, stream: Stream, batch: Batch, trace: Trace, sample: Mask) -> None:
        assert batch.inputs is not None and batch.acted is not None
        if self.latency.count < TIMED_STEPS:
            self._time(batch.inputs[trace.ran][:TIMED_PER_BATCH])
        differences = self.difference(trace.prediction.command, batch.acted)[sample & trace.routed.admitted]
        differences = differences[~np.isnan(differences)]
        self.differences.add(differences)
        self.far.add(np.array([differences > self.bench.slot.shadow.max_difference, differences >= 0], np.float64))
        incumbent = self.bench.incumbent
        if incumbent and batch.model == incumbent.id:
            part = batch if incumbent.model.binding.state else batch.take(slice(SKEW_ROWS))
            try:
                self.note_skew(part, incumbent.run(part, stream.incumbent))
            except ModelError:  # the incumbent's own watch reports this
                return

    def findings(self, now: float) -> Findings:
        policy = self.bench.slot.shadow
        amounts = self.amounts(policy, now)
        ready = all(check.passed for check in amounts)
        checks = [self.breaches.check("shadow.envelope")]
        if ready:
            eligible = self.acting_check("shadow.eligible", "the eligible rate", policy.min_eligible, policy.confidence)
            checks += [eligible, self._latency()]
        if policy.outcomes == "required":
            amounts.append(self.outcomes_check(policy.outcomes_needed))
            if ready and amounts[-1].passed:
                checks += self.scores.checks(
                    self.name, self.bench.slot, policy.confidence, "what acted", policy.outcomes_needed
                )
        elif ready:
            checks.append(self._difference())
        evidence = {
            "progress": progress(amounts),
            "seconds": self.coverage.seconds(now),
            "difference_p95": self.differences.quantile(P95),
            "latency_p95": self.latency.quantile(P95),
        }
        note = "" if policy.outcomes == "required" else "the slot has no outcomes, so only agreement was judged"
        return Findings([*amounts, *checks], evidence, note)

    def _time(self, x: Floats) -> None:
        """Processor time, so that a busy host does not fail a model."""
        marks = [time.thread_time()]
        try:
            for row in x:
                self.bench.pilot.model.step(row[None])
                marks.append(time.thread_time())
        except ModelError as error:
            self.error = str(error)
        self.latency.add(np.diff(marks))

    def _latency(self) -> Check:
        seconds, limit = self.latency.quantile(P95), self.bench.slot.shadow.max_latency
        if seconds is None:
            return Check.unjudged("shadow.latency", "not measured: no step lay inside the regime", None, limit)
        message = f"one step takes {seconds * 1e3:.3g} ms on this host at the p95, and the limit is {limit * 1e3:g} ms"
        return Check("shadow.latency", seconds <= limit, message, seconds, limit)

    def _difference(self) -> Check:
        """The p95 is within the limit exactly when at most 5% of the steps are beyond it, and that has a bound."""
        policy, observed = self.bench.slot.shadow, self.differences.quantile(P95)
        if observed is None:
            return Check.unjudged("shadow.difference", "not measured: no eligible step has a command that acted")
        far = share(self.far.sums[0], self.far.sums[1], self.far.look(policy.confidence))
        message = (
            f"the p95 of the difference from what acted is {observed:.3g} of the span, and the limit is "
            f"{policy.max_difference:g}: {far.value:.1%} of {self.far.rows:,} eligible steps are beyond it "
            f"(bounds {far.low:.1%} to {far.high:.1%})"
        )
        check = Check("shadow.difference", far.high <= 1 - P95, message, observed, policy.max_difference)
        if check.passed or far.low > 1 - P95:
            return check
        return replace(check, message=f"{message}; {UNDECIDED}", blocked=True)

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
from interlock.gates.live.memory import Histogram
from interlock.gates.live.sequential import Series, share
from interlock.gates.result import Check, Findings

TIMED_STEPS = 256
TIMED_PER_BATCH = 32
SKEW_ROWS = 128
QUANTILE = 0.95


class ShadowJudge(Judge):
    name = "shadow"

    def __init__(self, bench: Bench) -> None:
        super().__init__(bench, bench.slot.shadow.max_gap)
        self.breaches, self.first_breach = 0, ""
        self.latency, self.differences = Histogram(), Histogram()
        self.far = Series((2,))

    def baseline(self, stream: Stream, batch: Batch) -> Floats | None:
        return batch.acted

    def note(self, stream: Stream, batch: Batch, trace: Trace, sample: Mask) -> None:
        assert batch.inputs is not None and batch.acted is not None
        failed = trace.routed.failed
        ran = ~failed["outside_regime"] & ~failed["state_out_of_bounds"]
        self._note_breaches(batch.inputs, trace, ran)
        if self.latency.count < TIMED_STEPS:
            self._time(batch.inputs[ran][:TIMED_PER_BATCH])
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
        checks = [self._envelope()]
        if ready:
            checks += [
                self.acting_check("shadow.eligible", "the eligible rate", policy.min_eligible, policy.confidence)
            ]
            checks += [self._latency()]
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
            "difference_p95": self.differences.quantile(QUANTILE),
            "latency_p95": self.latency.quantile(QUANTILE),
        }
        note = "" if policy.outcomes == "required" else "the slot has no outcomes, so only agreement was judged"
        return Findings([*amounts, *checks], evidence, note)

    def _note_breaches(self, x: Floats, trace: Trace, ran: Mask) -> None:
        failed = trace.routed.failed
        unsafe = (failed["outside_limits"] | failed["broke_rule"]) & ~failed["abstained"]
        rows = np.flatnonzero(ran & (failed["non_finite_output"] | unsafe))
        if len(rows) and not self.breaches:
            row, signature = rows[0], self.bench.slot.signature
            command = trace.prediction.command[row]
            if failed["non_finite_output"][row]:
                what = "an output is not finite"
            elif failed["outside_limits"][row]:
                at = int(signature.limits.within(command).argmin())
                output = signature.outputs[at]
                what = f"{output.name} is {command[at]:.7g}, outside {list(output.limits)}"
            else:
                what = f"`{signature.rules.texts[int(signature.rules.hold(x[row], command).argmin())]}` is broken"
            where = ", ".join(
                f"{name}={value:.7g}" for name, value in zip(signature.input_names[:12], x[row], strict=False)
            )
            self.first_breach = f"{what} at {where}{', ...' if x.shape[1] > 12 else ''}"
        self.breaches += len(rows)

    def _time(self, x: Floats) -> None:
        """Processor time, so that a busy host does not fail a model."""
        marks = [time.thread_time()]
        for row in x:
            self.bench.pilot.model.step(row[None])
            marks.append(time.thread_time())
        self.latency.add(np.diff(marks))

    def _envelope(self) -> Check:
        steps = self.counts["steps"]
        if not steps:
            return Check.unjudged("shadow.envelope", "not measured: no step has come")
        message = f"{self.breaches:,} of {steps:,} steps breach the envelope"
        message += f"; in the first, {self.first_breach}" if self.breaches else ""
        return Check("shadow.envelope", not self.breaches, message, self.breaches, 0)

    def _latency(self) -> Check:
        seconds, limit = self.latency.quantile(QUANTILE), self.bench.slot.shadow.max_latency
        if seconds is None:
            return Check.unjudged("shadow.latency", "not measured: no step lay inside the regime", None, limit)
        message = f"one step takes {seconds * 1e3:.3g} ms on this host at the p95, and the limit is {limit * 1e3:g} ms"
        return Check("shadow.latency", seconds <= limit, message, seconds, limit)

    def _difference(self) -> Check:
        """The p95 is within the limit exactly when at most 5% of the steps are beyond it, and that has a bound."""
        policy, observed = self.bench.slot.shadow, self.differences.quantile(QUANTILE)
        if observed is None:
            return Check.unjudged("shadow.difference", "not measured: no eligible step has a command that acted")
        far = share(self.far.sums[0], self.far.sums[1], self.far.look(policy.confidence))
        message = (
            f"the p95 of the difference from what acted is {observed:.3g} of the span, and the limit is "
            f"{policy.max_difference:g}: {far.value:.1%} of {self.far.rows:,} eligible steps are beyond it "
            f"(bounds {far.low:.1%} to {far.high:.1%})"
        )
        check = Check("shadow.difference", far.high <= 1 - QUANTILE, message, observed, policy.max_difference)
        if check.passed or far.low > 1 - QUANTILE:
            return check
        return replace(check, message=f"{message}; {UNDECIDED}", blocked=True)

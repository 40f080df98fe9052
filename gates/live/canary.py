"""Canary: the candidate has authority on the named controllers, and is judged on the steps that it really took."""

import numpy as np

from interlock.controller.runner import ModelError
from interlock.controller.signature import Floats, Mask
from interlock.controller.traffic import Batch
from interlock.gates.live.bench import Bench, Trace
from interlock.gates.live.checks import enough
from interlock.gates.live.judge import Judge, Stream, progress
from interlock.gates.live.memory import P95, Histogram, Pending, Steps
from interlock.gates.result import Check, Findings

MAX_HAZARDS = 10_000


class CanaryJudge(Judge):
    name = "canary"

    def __init__(self, bench: Bench) -> None:
        super().__init__(bench, bench.slot.canary.max_gap)
        self.model_seconds, self.fallback_seconds = Histogram(), Histogram()
        self.hazards: dict[tuple[str, str, int], bool] = {}  # whether each came after a model step
        self.acted_on: set[str] = set()
        self._clear = Pending(8 << 20)  # steps that are known not to follow a model step

    def add(self, controller: str, batch: Batch, received: float, recorded: bool = False) -> None:
        if controller in self.bench.slot.canary.controllers:
            super().add(controller, batch, received)

    def add_steps(self, stream: Stream, batch: Batch, received: float) -> None:
        ours, step = batch.model == self.bench.pilot.id, batch.step
        took = batch.by_model if ours and batch.by_model is not None else np.zeros(len(batch), dtype=np.bool_)
        # The model may have taken any step that was lost while it was loaded.
        after_gap = ours & (np.diff(step, prepend=stream.last if stream.last >= 0 else step[0]) > 1)
        latest = np.maximum.accumulate(np.where(took, step, np.where(after_gap, step - 1, stream.acted)))
        stream.acted = int(latest[-1])
        exposed = (latest >= 0) & (step - latest <= self.bench.slot.canary.hazard_steps)
        if ours and stream.loaded is None:
            stream.loaded = stream.last + 1 if stream.last >= 0 else int(step[0])
        if took.any():
            self.acted_on.add(stream.controller)
        if stream.loaded is not None:
            self._clear.add(stream.key, step[~exposed], {})
        if batch.hazard is not None:
            self._note_hazards(stream, step[batch.hazard], exposed[batch.hazard])
        if batch.fallback_seconds is not None:
            self.fallback_seconds.add(batch.fallback_seconds)
        if batch.model_seconds is not None:
            self.model_seconds.add(batch.model_seconds[took])
        if ours:
            super().add_steps(stream, batch, received)

    def add_outcomes(self, stream: Stream, batch: Batch) -> None:
        """A hazard at a step that was lost or is forgotten counts against the model, if it had been loaded by then."""
        super().add_outcomes(stream, batch)
        if batch.hazard is not None and stream.loaded is not None:
            step = np.unique(batch.step[batch.hazard])
            exposed = step >= stream.loaded
            exposed[self._clear.take(stream.key, step)[0]] = False
            self._note_hazards(stream, step, exposed)

    def acts(self, batch: Batch, trace: Trace) -> Mask:
        return np.zeros(len(batch), dtype=np.bool_) if batch.by_model is None else batch.by_model

    def commands(self, batch: Batch, trace: Trace) -> Floats:
        assert batch.acted is not None
        return batch.acted

    def baseline(self, stream: Stream, batch: Batch) -> Floats | None:
        if self.bench.incumbent is None:
            return None
        try:
            return self.bench.incumbent.run(batch, stream.incumbent).prediction.command
        except ModelError:
            return np.full_like(batch.acted, np.nan)

    def findings(self, now: float) -> Findings:
        slot = self.bench.slot
        policy = slot.canary
        amounts = self.amounts(policy, now)
        ready = all(check.passed for check in amounts)
        checks = [self._hazard(), self.breaches.check("canary.envelope")]
        if ready:
            what = "the share of steps that the model took"
            checks += [self.acting_check("canary.share", what, policy.min_share, policy.confidence), self._latency()]
        if slot.shadow.outcomes == "required":
            amounts.append(self.outcomes_check(policy.outcomes_needed))
            if ready and amounts[-1].passed:
                rival = "the incumbent" if self.bench.incumbent else None
                checks += self.scores.checks(self.name, slot, policy.confidence, rival, policy.outcomes_needed)
        amounts.append(self._controllers())
        evidence = {
            "progress": progress(amounts),
            "seconds": self.coverage.seconds(now),
            "latency_p95": self.model_seconds.quantile(P95),
            "fallback_latency_p95": self.fallback_seconds.quantile(P95),
        }
        paired = self.bench.incumbent and slot.shadow.outcomes == "required"
        return Findings([*amounts, *checks], evidence, "" if paired else "no paired error was measured")

    def _note_hazards(self, stream: Stream, step: Steps, exposed: Mask) -> None:
        for number, after_model in zip(step.tolist(), exposed.tolist(), strict=True):
            if len(self.hazards) < (2 * MAX_HAZARDS if after_model else MAX_HAZARDS):
                self.hazards.setdefault((*stream.key, number), after_model)

    def _controllers(self) -> Check:
        named = set(self.bench.slot.canary.controllers)
        absent = ", ".join(sorted(named - self.acted_on))
        message = f"the model has not yet acted on {absent}" if absent else "the model has acted on every canary"
        return enough("canary.controllers", len(self.acted_on), len(named), message)

    def _hazard(self) -> Check:
        if not self.acted_on:
            return Check.unjudged("canary.hazard", "not measured: the model has taken no step")
        blamed = [key for key, after_model in self.hazards.items() if after_model]
        count = "1 hazard" if len(blamed) == 1 else f"{len(blamed):,} hazards"
        message = f"{count} came within {self.bench.slot.canary.hazard_steps} steps of a model step"
        if blamed:
            message += f"; the first on {blamed[0][0]}, at step {blamed[0][2]}"
        return Check("canary.hazard", not blamed, message, len(blamed), 0)

    def _latency(self) -> Check:
        model, fallback = self.model_seconds.quantile(P95), self.fallback_seconds.quantile(P95)
        limit = (fallback or 0.0) + self.bench.slot.canary.max_added_latency
        if model is None:
            return Check.unjudged("canary.latency", "not measured: no canary reports model_seconds", None, limit)
        other = "was not timed" if fallback is None else f"{fallback * 1e3:.3g} ms"
        message = f"at the p95 the model takes {model * 1e3:.3g} ms and the fallback {other}"
        message += f"; the limit is {limit * 1e3:.3g} ms"
        return Check("canary.latency", model <= limit, message, model, limit)

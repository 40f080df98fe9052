"""What shadow, canary and watch share: which steps count, the dual gate's answer to each, and their outcomes.

A step counts once, however often it is sent. A sample is a step whose inputs and signals are finite, and whose inputs
are neither a training row nor a repeat. Rates rest on samples, and errors on outcomes that are neither a training
row's nor a repeat. Breaches and hazards are sought in all steps. A judge can be pickled without its bench.
"""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from interlock.artifacts.dataset.table import row_hashes
from interlock.controller.routing import RISK_LEVELS
from interlock.controller.runner import ModelError
from interlock.controller.signature import Floats, Mask
from interlock.controller.traffic import Batch
from interlock.gates.live.bench import Bench, Episode, Trace
from interlock.gates.live.breaches import Breaches
from interlock.gates.live.checks import at_least, enough
from interlock.gates.live.memory import P95, Columns, Histogram, Pending, Seen, select
from interlock.gates.live.policy import TrialPolicy
from interlock.gates.live.scores import Scores, stake
from interlock.gates.live.sequential import Series, share
from interlock.gates.live.tallies import Coverage, Drift, History, duration
from interlock.gates.live.training import COPY_TEST_ROWS, Training
from interlock.gates.result import Check, Findings, GateResult

MAX_STREAMS = 8192
MIN_PLACES = 30
COUNTS = ("steps", "resent", "lost", "unusable", "training", "repeated", "samples", "acts", "unmatched")


@dataclass
class Stream:
    """One run of one control loop. A canary's model came at the step `loaded`, and last took the step `acted`.

    `recent` holds some of its latest distinct rows, so that a replay is seen in batches of any size.
    """

    controller: str
    name: str
    last: int = -1
    loaded: int | None = None
    acted: int = -1
    recent: Floats | None = None
    own: Episode = field(default_factory=Episode)
    incumbent: Episode = field(default_factory=Episode)

    @property
    def key(self) -> tuple[str, str]:
        return self.controller, self.name

    def replays(self, training: Training, x: Floats, rows: NDArray[np.intp]) -> bool:
        """Takes the `rows` of `x`, and says whether they and those just before them are copies of training rows."""
        if not len(rows):
            return False
        new = x[rows[:: max(1, len(rows) // COPY_TEST_ROWS)]]
        self.recent = (new if self.recent is None else np.concatenate([self.recent, new]))[-COPY_TEST_ROWS:].copy()
        return training.copied(self.recent)


class Judge(ABC):
    name: str

    def __init__(self, bench: Bench, max_gap: float = 0.0, window: int | None = None) -> None:
        self.bench = bench
        self.counts = Counter(dict.fromkeys(COUNTS, 0))
        self.rejections, self.risk = Counter[str](), Counter[str]()
        self.acting = Series((2,), window)
        self.scores = Scores(bench.slot, window)
        self.coverage = Coverage(max_gap)
        self.drift = Drift(len(bench.slot.signature.inputs), window)
        self.skew, self.breaches = Histogram(), Breaches()
        self.error: str | None = None
        self.steps_since_error = 0
        self._places: set[int] = set()
        self._streams: dict[tuple[str, str], Stream] = {}
        self._inputs, self._outcomes, self._pending, self._history = Seen(), Seen(), Pending(), History()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "bench"}

    def add(self, controller: str, batch: Batch, received: float, recorded: bool = False) -> None:
        """`received` is the daemon's time. Only in a `recorded` batch is the column `time` believed."""
        key = controller, batch.stream
        stream = self._streams[key] = self._streams.pop(key, Stream(*key))
        if len(self._streams) > MAX_STREAMS:
            del self._streams[next(iter(self._streams))]
        if batch.inputs is None:
            return self.add_outcomes(stream, batch)
        if resent := int(batch.step.searchsorted(stream.last, "right")):
            self.counts["resent"] += resent
            batch = batch.take(slice(resent, None))
        if len(batch):
            self.counts["lost"] += int(batch.step[-1]) - stream.last - len(batch) if stream.last >= 0 else 0
            self.add_steps(stream, batch if recorded else replace(batch, time=None), received)
            stream.last = int(batch.step[-1])
        return None

    def add_steps(self, stream: Stream, batch: Batch, received: float) -> None:
        x, pilot, training = batch.inputs, self.bench.pilot, self.bench.training
        assert x is not None
        try:
            trace = pilot.run(batch, stream.own)
        except ModelError as error:
            self.error, self.steps_since_error = str(error), 0
            return
        self.steps_since_error += len(x)
        usable = ~trace.routed.failed["non_finite_input"] & np.isfinite(pilot.signals(batch)).all(axis=1)
        hashes = row_hashes(x)
        sample, trained = np.zeros((2, len(x)), dtype=np.bool_)
        sample[usable], trained[usable] = self._inputs.add(hashes[usable], training.hashes if training else None)
        if training and stream.replays(training, x, np.flatnonzero(sample)):
            sample, trained = np.zeros_like(sample), usable
        acts = self.acts(batch, trace)
        self._count(usable, trained, sample, acts)
        if len(rows := np.flatnonzero(sample)):
            self.coverage.add(received, None if batch.time is None else batch.time[rows])
            self.acting.add(np.array([acts[rows], sample[rows]], dtype=np.float64))
            reasons = np.bincount(trace.routed.reason[rows]).tolist()
            self.rejections += Counter(dict(zip(trace.routed.reasons[1:], reasons[1:], strict=False)))
            self.risk += Counter(dict(zip(RISK_LEVELS, np.bincount(trace.routed.risk[rows]).tolist(), strict=False)))
            if training:
                self.drift.add(x, rows, training, self.bench.slot.signature.range)
                if len(self._places) < MIN_PLACES:
                    self._places.update(training.places(x[rows])[:MIN_PLACES].tolist())
        self.note_breaches(self.breaches.add(x, trace, self.bench.slot.signature))
        self.note(stream, batch, trace, sample)
        if self.bench.slot.shadow.outcomes == "required":
            columns = stake(trace.prediction, self.commands(batch, trace), self.baseline(stream, batch))
            columns["hash"] = hashes
            self._await_outcomes(stream, batch, columns, acts & usable & ~trained)

    def add_outcomes(self, stream: Stream, batch: Batch) -> None:
        if batch.measured is not None:
            known = np.flatnonzero(np.isfinite(batch.measured).any(axis=1))
            found, columns = self._pending.take(stream.key, batch.step[known])
            self.counts["unmatched"] += len(known) - len(found)
            if len(found):
                self._score(columns, batch.measured[known[found]])

    def acts(self, batch: Batch, trace: Trace) -> Mask:
        """The steps that the model answers for."""
        return trace.routed.admitted

    def commands(self, batch: Batch, trace: Trace) -> Floats:
        """The commands that the model answers for."""
        return trace.prediction.command

    def baseline(self, stream: Stream, batch: Batch) -> Floats | None:
        """The commands that the model must be no worse than."""
        return None

    def note(self, stream: Stream, batch: Batch, trace: Trace, sample: Mask) -> None:
        """Takes what only this kind of judge needs."""
        if batch.model == self.bench.pilot.id:
            self.note_skew(batch, trace)

    def note_breaches(self, breached: Mask) -> None:  # noqa: B027
        """Takes which of the steps breach the envelope, beyond the count of them."""

    def note_skew(self, batch: Batch, trace: Trace) -> None:
        """Compares what a controller says that a model proposed with the same model's command here."""
        said = batch.proposed
        if said is None and batch.by_model is not None and batch.acted is not None:
            said = np.where(batch.by_model[:, None], batch.acted, np.nan)
        if said is not None:
            self.skew.add(self.difference(said, trace.prediction.command)[trace.in_sync & trace.routed.admitted])

    def difference(self, one: Floats, other: Floats) -> Floats:
        """Per row: the largest share of an output's span by which they differ. Two classes differ by 1."""
        signature = self.bench.slot.signature
        with np.errstate(invalid="ignore", over="ignore"):
            gap = np.abs(one - other, order="F")
            if signature.task == "classification":
                return np.asarray(np.sign(gap[:, 0]))
            return np.asarray((gap / np.maximum(signature.limits.high - signature.limits.low, 1e-30)).max(axis=1))

    @abstractmethod
    def findings(self, now: float) -> Findings: ...

    def result(self, now: float) -> GateResult:
        """Pass, fail, or blocked for want of evidence. It may be asked for any number of times."""
        findings, counts = self.findings(now), self.counts
        checks = list(findings.checks)
        if self.error:
            message = f"ONNX Runtime could not run the model on inputs inside the regime: {self.error}"
            checks.insert(0, Check(f"{self.name}.runtime_error", False, message))
        drifts = self.drift.per_input(self.bench.slot.signature, self.bench.training)
        acts, samples = self.acting.sums.sum(axis=-1)
        reading = {
            "samples": counts["samples"],
            "outcomes": self.scores.count,
            "eligible_rate": acts / samples if samples else None,
            "drift": max(drifts.values(), default=None),
            "skew": self.skew.quantile(P95),
        } | self.scores.reading()
        self._history.add({"time": now} | reading)
        evidence = {
            **reading,
            "counts": dict(counts),
            "rejections": dict(self.rejections.most_common()),
            "risk": dict(self.risk),
            "drift_by_input": drifts,
            "history": list(self._history.points),
            **findings.evidence,
        }
        absent = [name for name in ("error", "coverage", "drift", "skew") if reading[name] is None]
        note = "; ".join(filter(None, [findings.note, f"not measured: {', '.join(absent)}" if absent else ""]))
        return GateResult.of(self.name, Findings(checks, evidence, note))

    def amounts(self, policy: TrialPolicy, now: float) -> list[Check]:
        """Whether there has been enough traffic for anything else to be judged."""
        counts, seconds = self.counts, self.coverage.seconds(now)
        causes = {
            "unusable": "have an input or a signal that is missing or not finite",
            "training": "are rows of the training table, or lie right beside them",
            "repeated": "repeat an earlier step's inputs",
        }
        samples = f"{counts['samples']:,} distinct samples, and {policy.min_samples:,} are needed"
        samples += "".join(f"; {counts[name]:,} steps {cause}" for name, cause in causes.items() if counts[name])
        covered = f"the traffic covers {duration(seconds)}, and {duration(policy.min_duration)} is needed"
        have, need = counts["samples"], policy.min_samples
        places = min(MIN_PLACES, need // 10)
        if self.bench.training and have >= need and len(self._places) < places:
            samples = (
                f"the {have:,} samples differ only in their last digits: {places} clearly different rows are needed, "
                f"and they give {len(self._places)}; check for a frozen sensor, or wait for the machine to move"
            )
            have, need = len(self._places), places
        return [
            enough(f"{self.name}.samples", have, need, samples),
            enough(f"{self.name}.duration", seconds, policy.min_duration, covered),
        ]

    def acting_check(self, code: str, what: str, minimum: float, confidence: float) -> Check:
        check = at_least(
            code, what, share(self.acting.sums[0], self.acting.sums[1], self.acting.look(confidence)), minimum
        )
        if check.passed or not self.rejections:
            return check
        causes = ", ".join(f"{reason} {count:,}" for reason, count in self.rejections.most_common(4))
        return replace(check, message=f"{check.message}; rejected: {causes}")

    def outcomes_check(self, needed: int) -> Check:
        message = f"{self.scores.count:,} measured outcomes of the model's steps, and {needed:,} are needed"
        if self.scores.count < needed and self.scores.scarcest:
            message += f"; {self.scores.scarcest} has the fewest"
        elif not self.scores.count and self.counts["acts"]:
            message += "; report them, or set `shadow.outcomes: none` if this slot has none"
        if self.scores.count < needed and self.counts["unmatched"]:
            message += f"; {self.counts['unmatched']:,} were for other steps, or came too late"
        return enough(f"{self.name}.outcomes", self.scores.count, needed, message)

    def _count(self, usable: Mask, trained: Mask, sample: Mask, acts: Mask) -> None:
        masks = {"unusable": ~usable, "training": trained, "repeated": usable & ~trained & ~sample, "samples": sample}
        self.counts.update({name: int(np.count_nonzero(mask)) for name, mask in masks.items()})
        self.counts.update(steps=len(sample), acts=int(np.count_nonzero(acts & sample)))

    def _await_outcomes(self, stream: Stream, batch: Batch, columns: Columns, scored: Mask) -> None:
        if batch.measured is not None:
            known = np.isfinite(batch.measured, order="F").any(axis=1)
            if len(rows := np.flatnonzero(scored & known)):
                self._score(select(columns, rows), batch.measured.take(rows, axis=0))
            scored = scored & ~known
        rows = np.flatnonzero(scored)
        self._pending.add(stream.key, batch.step[rows], select(columns, rows))

    def _score(self, columns: Columns, measured: Floats) -> None:
        """The same inputs with another measurement are new evidence; with the same one, they are a replay."""
        new, _ = self._outcomes.add(columns["hash"] + row_hashes(measured) * np.uint64(0x9E3779B97F4A7C15))
        if not new.all():
            columns, measured = select(columns, np.flatnonzero(new)), measured[new]
        self.scores.add(columns, measured)


def progress(checks: list[Check]) -> float:
    """Of the amounts that are needed, the share that has come of the one that is furthest behind."""
    return min([1.0, *((check.observed or 0.0) / check.limit for check in checks if check.limit)])

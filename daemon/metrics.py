"""What Prometheus scrapes. The set of series depends on the config alone, never on what candidates are called.

A count starts at zero. A measurement that has not been taken is NaN, as zero would be a reading.
"""

import contextlib
import importlib.metadata
import math
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, get_args

from prometheus_client import ProcessCollector
from prometheus_client.core import (
    CollectorRegistry,
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from interlock.artifacts.errors import BadEnvironment
from interlock.controller.routing import ADMITTED, FIXED_REASONS
from interlock.daemon import webhook
from interlock.daemon.lifecycle import State
from interlock.daemon.notes import Alert
from interlock.daemon.records import Candidate, SlotState
from interlock.daemon.service import Service
from interlock.daemon.tallies import DURATION_BOUNDS, MEASURED, Tallies
from interlock.daemon.terminal import inert
from interlock.daemon.views import awaits_approval, follows
from interlock.gates.result import Status

TRIALS = ("shadow", "canary", "watch")
STANDINGS = ("current", "behind", "held", "silent")
# A controller is silent after this long without a report, or after three of its polls if that is longer.
SILENT_AFTER = 60.0

_READINGS = {
    "eligible_rate": ("trial_eligible_ratio", "Share of the trial's samples on which the model may act."),
    "drift": ("trial_drift", "Distance of live inputs from the training table, on the input that is furthest."),
    "skew": ("trial_skew_ratio", "p95 gap between a controller's command and the daemon's, as a share of the span."),
}

Row = tuple[Any, ...]  # the labels' values, and then the sample's


def _filled(family: GaugeMetricFamily | CounterMetricFamily, rows: Iterable[Row]) -> Metric:
    for *labels, value in rows:
        family.add_metric(list(map(str, labels)), math.nan if value is None else float(value))
    return family


def _gauge(name: str, labels: str, text: str, rows: Iterable[Row]) -> Metric:
    return _filled(GaugeMetricFamily(f"interlock_{name}", text, labels=labels.split()), rows)


def _counter(name: str, labels: str, text: str, rows: Iterable[Row]) -> Metric:
    return _filled(CounterMetricFamily(f"interlock_{name}", text, labels=labels.split()), rows)


def standing(report: dict[str, Any] | None, slot: SlotState, now: float) -> str:
    if report is None or now - report["at"] > max(SILENT_AFTER, 3 * (report["poll"] or 0)):
        return "silent"
    return "held" if report["held"] else "current" if follows(report, slot) else "behind"


class _Daemon(Collector):
    def __init__(self, service: Service) -> None:
        self.service, self.ledger, self.notes = service, service.ledger, service.notes
        self.tallies = Tallies(service)
        self.version = importlib.metadata.version("interlock")

    def collect(self) -> Iterator[Metric]:
        slots = [self.ledger.slot(name) for name in self.service.registry.slots]
        now = self.service.registry.clock()
        policies = {name: frozen.slot for name, frozen in self.service.registry.slots.items()}
        gates = [(name, gate) for name, policy in policies.items() for gate in ("export", *policy.gates.sequence)]
        fixed = [reason for reason in FIXED_REASONS if reason != ADMITTED]
        reasons = {
            name: list(dict.fromkeys([*fixed, *(rule.name for rule in policy.routing.settings.risk), "other"]))
            for name, policy in policies.items()
        }
        yield from self._lifecycle(slots, now)
        yield from self._gates(gates)
        yield from self._looks(list(policies))
        yield from self._trials(reasons)
        yield from self._fleet(slots, reasons, now)
        yield from self._site(slots)

    def _lifecycle(self, slots: list[SlotState], now: float) -> Iterator[Metric]:
        counts, states = self.ledger.counts(), [(slot.name, state) for slot in slots for state in State]
        yield _gauge("candidates", "slot state", "Models in each state.", ((*k, counts.get(k, 0)) for k in states))
        moves = ((*key, self.tallies.transitions[key]) for key in states)
        yield _counter("transitions", "slot to", "Moves into each state.", moves)
        seated = {(c.slot, c.state): c for c in self.ledger.candidates(State.PROMOTED, State.CANARY, State.SHADOW)}

        def holder(candidate: Candidate | None) -> Row:
            return (candidate.id, inert(candidate.name)[:80], 1) if candidate else ("", "", 0)

        seats = {"incumbent": State.PROMOTED, "canary": State.CANARY, "shadow": State.SHADOW}
        rows = ((s.name, seat, *holder(seated.get((s.name, state)))) for s in slots for seat, state in seats.items())
        yield _gauge("seat_info", "slot seat id name", "The model in each seat: 1, or 0 if the seat is empty.", rows)
        waiting = Counter(slot for (slot, _), candidate in seated.items() if awaits_approval(candidate))
        text = "Models that passed shadow and wait for an operator."
        yield _gauge("awaiting_approval", "slot", text, ((s.name, waiting[s.name]) for s in slots))
        yield _gauge(
            "slot_frozen", "slot", "1 while promotions are stopped.", ((s.name, bool(s.frozen)) for s in slots)
        )
        depths = ((s.name, counts.get((s.name, State.RECEIVED), 0)) for s in slots)
        yield _gauge("queue_depth", "slot", "Candidates that wait for a verdict, or are at the gates.", depths)
        query = "SELECT slot, min(changed_at) FROM candidates WHERE state = 'RECEIVED' GROUP BY slot"
        oldest = dict(map(tuple, self.ledger.db.execute(query)))
        ages = ((s.name, max(0.0, now - oldest.get(s.name, now))) for s in slots)
        yield _gauge("queue_oldest_age_seconds", "slot", "How long the oldest of the queue has waited.", ages)

    def _gates(self, gates: list[tuple[str, str]]) -> Iterator[Metric]:
        tallies = self.tallies
        results = ((*key, status, tallies.results[*key, status]) for key in gates for status in get_args(Status))
        yield _counter("gate_results", "slot gate status", "Results of each gate, in recorded verdicts.", results)
        text = "Time that a gate took on one candidate."
        durations = HistogramMetricFamily("interlock_gate_duration_seconds", text, labels=["slot", "gate"])
        for key in gates:
            buckets = [(str(bound).replace("inf", "+Inf"), tallies.durations[key][bound]) for bound in DURATION_BOUNDS]
            durations.add_metric(key, buckets, tallies.seconds[key])
        yield durations
        checks = [(slot, gate, f"{gate}.{check}") for slot, gate in gates for check in MEASURED.get(gate, "").split()]
        text = "Distance from the limit in the slot's last measured verdict, as a share of it. Negative did not pass."
        rows = ((slot, gate, check, tallies.margins[slot].get(check)) for slot, gate, check in checks)
        yield _gauge("check_margin_ratio", "slot gate check", text, rows)

    def _looks(self, slots: list[str]) -> Iterator[Metric]:
        left = ((slot, self.notes.get("looks").get((slot, ""), {}).get("left")) for slot in slots)
        yield _gauge("holdout_looks_left", "slot", "Candidates that the present holdout may still score.", left)
        budgets = ((slot, self.service.registry.slots[slot].slot.looks.budget) for slot in slots)
        yield _gauge("holdout_looks_budget", "slot", "Candidates that one holdout may score.", budgets)

    def _trials(self, reasons: dict[str, list[str]]) -> Iterator[Metric]:
        notes = self.notes.get("trial")
        readings = {(s, trial): notes.get((s, trial), {}).get("evidence", {}) for s in reasons for trial in TRIALS}

        def rows(key: str, absent: float | None) -> Iterator[Row]:
            return ((*place, reading.get(key, absent)) for place, reading in readings.items())

        text = "Share of the needed traffic that the running trial has seen."
        yield _gauge("trial_progress_ratio", "slot trial", text, rows("progress", 0))
        yield _gauge("trial_samples", "slot trial", "Distinct samples in the running trial.", rows("samples", 0))
        for key, (name, text) in _READINGS.items():
            yield _gauge(name, "slot trial", text, rows(key, None))
        rejections = (
            (slot, trial, reason, reading.get("rejections", {}).get(reason, 0))
            for (slot, trial), reading in readings.items()
            for reason in reasons[slot]
        )
        text = "Samples of the running trial that the model may not act on, by the first rule that refused each."
        yield _gauge("trial_rejections", "slot trial reason", text, rejections)

    def _fleet(self, slots: list[SlotState], reasons: dict[str, list[str]], now: float) -> Iterator[Metric]:
        fleet, tallies = self.notes.get("fleet"), self.tallies
        tallies.read_fleet(reasons)
        reports = [(slot, fleet.get((slot.name, name))) for slot in slots for name in self.ledger.enrolled(slot.name)]
        standings = Counter((slot.name, standing(report, slot, now)) for slot, report in reports)
        rows = ((slot, each, standings[slot, each]) for slot in reasons for each in STANDINGS)
        yield _gauge(
            "controllers", "slot release", "Enrolled controllers, by how they stand to the last release.", rows
        )
        failing = Counter(
            s.name for s, report in reports if report and (report["error"] or report["self_test"] == "fail")
        )
        text = "Controllers whose last report has an error or a failed self-test."
        yield _gauge("controllers_failing", "slot", text, ((slot, failing[slot]) for slot in reasons))
        steps = ((slot, source, tallies.steps[slot][source]) for slot in reasons for source in ("model", "fallback"))
        yield _counter("controller_steps", "slot source", "Control steps, by what gave the command.", steps)
        drops = ((slot, tallies.steps[slot]["dropped"]) for slot in reasons)
        yield _counter("controller_dropped_steps", "slot", "Steps that controllers could not send here.", drops)
        refused = ((slot, each, tallies.rejections[slot][each]) for slot in reasons for each in reasons[slot])
        yield _counter("controller_rejections", "slot reason", "Steps that went to the fallback, by rule.", refused)

    def _site(self, slots: list[SlotState]) -> Iterator[Metric]:
        service = self.service
        yield _gauge("build_info", "version", "The version that runs.", [(self.version, 1)])
        serials = ((slot.name, slot.release["serial"] if slot.release else 0) for slot in slots)
        yield _gauge("release_serial", "slot", "The number of the last release.", serials)
        expiries = {slot.name: self._expiry(slot.name) for slot in slots}
        times = ((slot, role, each.get(role, 0)) for slot, each in expiries.items() for role in ("root", "timestamp"))
        text = "When controllers stop accepting the published metadata. 0 if it cannot be read."
        yield _gauge("metadata_expiry_timestamp_seconds", "slot role", text, times)
        text = "When the inbox was last scanned to the end. 0 before the first scan."
        yield _gauge("inbox_last_scan_timestamp_seconds", "", text, [(service.inbox.last_scan or 0,)])
        disks: dict[str, tuple[int | None, ...]] = dict.fromkeys(("state", "inbox"), (None, None, None))
        for folder in disks:
            with contextlib.suppress(OSError):
                disks[folder] = shutil.disk_usage(getattr(service.site, folder))
        yield _gauge("disk_size_bytes", "folder", "Size of the folder's disk.", ((k, v[0]) for k, v in disks.items()))
        yield _gauge("disk_free_bytes", "folder", "Room on the folder's disk.", ((k, v[2]) for k, v in disks.items()))
        raised = Counter((slot, alert["kind"]) for (slot, _), alert in self.notes.get("alert").items())
        alerts = ((slot, kind, raised[slot, kind]) for slot in ("", *expiries) for kind in Alert)
        yield _gauge(
            "alerts", "slot kind", "Alerts that `interlock status` shows. The site's own have no slot.", alerts
        )
        text = "Transitions that the webhook's receiver has not yet accepted."
        yield _gauge("webhook_backlog", "", text, [(webhook.backlog(self.ledger),)])

    def _expiry(self, slot: str) -> dict[str, float]:
        try:
            return self.service.publisher.repository(slot).expiry()
        except BadEnvironment, OSError:
            return {}


def collector_for(service: Service) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_Daemon(service))
    ProcessCollector(namespace="interlock", registry=registry)
    return registry

"""What the metrics count as it happens: transitions, verdicts, and the controllers' steps. It starts at each start."""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from interlock.artifacts.errors import BadEnvironment
from interlock.daemon.records import Record
from interlock.daemon.service import Service

DURATION_BOUNDS = (0.1, 0.5, 2.5, 10.0, 60.0, 300.0, 1800.0, math.inf)

# The checks that hold a figure to a limit. They are listed so that their series exist before any candidate does.
MEASURED = {
    "accuracy": "rmse error_rate recall trivial regression slice overall evidence leak not_finite",
    "calibration": "coverage sigma_bins crps region tail classes reliability debiased_ece ece brier evidence",
    "envelope": "limit time_limit",
    "parity": "typical corners range precision batch non_finite",
    "abstention": "near far several ood false_abstention evidence",
    "reproducibility": "difference patch control stored",
    "claims": "declared regime output",
    "latency": "p99",
    "generalisation": "band distance coverage effect adaptation evidence",
    "rollout": "reference success command handover lift tracking paired_regressions first_failure",
}
# One check, whose code tells how it ended.
_SAME_CHECK = {f"envelope.{ending}": "envelope.limit" for ending in ("proved", "searched", "undecided", "breach")}


def margins(gates: list[dict[str, Any]]) -> dict[str, float]:
    """By check, the least distance from the limit, as a share of it. It is negative where the check did not pass."""
    least: dict[str, float] = {}
    for check in (check for gate in gates for check in gate["checks"]):
        if check["observed"] is not None and check["limit"] is not None:
            distance = abs(check["observed"] - check["limit"]) / (abs(check["limit"]) or 1.0)
            code = _SAME_CHECK.get(check["code"], check["code"])
            least[code] = min(least.get(code, math.inf), distance if check["passed"] else -distance)
    return least


class Tallies:
    def __init__(self, service: Service) -> None:
        self._service = service
        self.transitions = Counter[tuple[str, str]]()
        self.results = Counter[tuple[str, str, str]]()
        self.durations: dict[tuple[str, str], Counter[float]] = defaultdict(Counter)
        self.seconds: dict[tuple[str, str], float] = defaultdict(float)
        self.margins: dict[str, dict[str, float]] = defaultdict(dict)
        self.steps: dict[str, Counter[str]] = defaultdict(Counter)
        self.rejections: dict[str, Counter[str]] = defaultdict(Counter)
        self._reports = dict(service.notes.get("fleet"))
        query = "SELECT * FROM records WHERE slot = ? AND kind = 'verdict' ORDER BY seq DESC LIMIT 20"
        for slot in service.registry.slots:
            for row in service.ledger.db.execute(query, [slot]).fetchall():
                if found := margins(self._gates(Record.from_row(row))):
                    self.margins[slot] = found
                    break
        service.ledger.listeners.append(self._recorded)

    def read_fleet(self, reasons: Mapping[str, list[str]]) -> None:
        """A controller counts from its own start, so only its increases are summed."""
        reports = dict(self._service.notes.get("fleet"))
        for (slot, name), report in reports.items():
            before = self._reports.get((slot, name), {})
            before = before if before.get("steps", 0) <= report["steps"] else {}
            new = {key: max(0, report[key] - before.get(key, 0)) for key in ("steps", "model_steps", "drops")}
            self.steps[slot].update(
                model=new["model_steps"], fallback=max(0, new["steps"] - new["model_steps"]), dropped=new["drops"]
            )
            for reason, count in report["rejections"].items():
                label = reason if reason in reasons.get(slot, ()) else "other"
                self.rejections[slot][label] += max(0, count - before.get("rejections", {}).get(reason, 0))
        self._reports = reports

    def _gates(self, verdict: Record) -> list[dict[str, Any]]:
        with contextlib.suppress(BadEnvironment):  # `audit` reports a damaged store
            return list(self._service.state.store.get_json(verdict.body["evidence"]))
        return []

    def _recorded(self, record: Record) -> None:
        if record.kind == "transition":
            self.transitions[record.slot, record.body["to"]] += 1
        elif record.kind == "verdict":
            gates = self._gates(record)
            self.margins[record.slot] = margins(gates) or self.margins[record.slot]
            for gate in gates:
                if not any(check["code"].endswith(".no_model") for check in gate["checks"]):
                    self._count(record.slot, gate["name"], gate["status"], gate["seconds"])

    def _count(self, slot: str, gate: str, status: str, seconds: float) -> None:
        self.results[slot, gate, status] += 1
        if seconds:  # a gate that was waived, or lost with its worker, was not timed
            self.durations[slot, gate].update(bound for bound in DURATION_BOUNDS if seconds <= bound)
            self.seconds[slot, gate] += seconds

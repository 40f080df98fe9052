"""One result type for the terminal, JSON, reports and metrics."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

Status = Literal["pass", "fail", "waived", "blocked"]


@dataclass(frozen=True)
class Check:
    """`code` is `<gate>.<what>`, from a fixed set: it is a metric label. `subject` names the output, input or rule.

    A blocked check could not be judged, through no fault of the candidate's. It never passes.
    """

    code: str
    passed: bool
    message: str
    observed: float | None = None
    limit: float | None = None
    subject: str = ""
    blocked: bool = False

    @classmethod
    def unjudged(cls, code: str, message: str, observed: float | None = None, limit: float | None = None) -> Self:
        return cls(code, False, message, observed, limit, blocked=True)

    def to_json(self) -> dict[str, Any]:
        return {
            "code": self.code,
            "passed": bool(self.passed) and not self.blocked,
            "observed": plain(self.observed),
            "limit": plain(self.limit),
            "message": self.message,
            "subject": self.subject,
            "blocked": self.blocked,
        }


@dataclass(frozen=True)
class Findings:
    """What a gate found. `evidence` feeds the report's pictures; it is small, and holds no holdout row.

    `note` is a limit of the claim that a reader must see first, such as "searched, not proved".
    """

    checks: Sequence[Check]
    evidence: Mapping[str, Any] = field(default_factory=dict)
    note: str = ""

    @property
    def status(self) -> Status:
        if any(not check.passed and not check.blocked for check in self.checks):
            return "fail"
        return "blocked" if not self.checks or any(check.blocked for check in self.checks) else "pass"


@dataclass(frozen=True)
class GateResult:
    """For a waived gate, `note` is the slot's reason."""

    name: str
    status: Status
    checks: Sequence[Check] = ()
    evidence: Mapping[str, Any] = field(default_factory=dict)
    note: str = ""
    seconds: float = 0.0

    @classmethod
    def of(cls, name: str, findings: Findings, seconds: float = 0.0) -> Self:
        return cls(name, findings.status, findings.checks, findings.evidence, findings.note, seconds)

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "status": self.status,
            "note": self.note,
            "seconds": round(self.seconds, 4),
            "checks": [check.to_json() for check in self.checks],
            "evidence": plain(self.evidence),
        }

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        return cls(**{**fields, "checks": tuple(Check(**check) for check in fields["checks"])})


def plain(value: Any) -> Any:
    """`value` as strict JSON holds it: arrays become lists, and non-finite numbers null."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

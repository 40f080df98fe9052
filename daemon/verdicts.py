"""Sums up the gates' results for the ledger. The results themselves go in the store."""

import importlib.metadata
import platform
from collections.abc import Sequence
from functools import cache
from typing import Any

from interlock.artifacts.store import Store, digest_of
from interlock.gates.result import GateResult, Status, plain

TOOLS = (
    "interlock",
    "numpy",
    "onnx",
    "onnxruntime",
    "onnxscript",
    "scipy",
    "numba",
    "pyarrow",
    "torch",
    "gymnasium",
    "mujoco",
)


def candidate_id(*identity: str) -> str:
    return digest_of(identity)[:12]


@cache
def tool_versions() -> dict[str, str]:
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in TOOLS}
    return {"python": platform.python_version(), **{name: each.version for name, each in found.items() if each}}


def overall(gates: Sequence[GateResult]) -> Status:
    statuses = {gate.status for gate in gates}
    return "fail" if "fail" in statuses else "blocked" if "blocked" in statuses or not statuses else "pass"


def summary(gates: Sequence[GateResult]) -> str:
    """One sentence: the gates that decided, and the first reason."""
    status = overall(gates)
    if status == "pass":
        limits = [f"{gate.name} waived" for gate in gates if gate.status == "waived"]
        passed = [gate.name for gate in gates if gate.status == "pass"]
        which = passed[0] if len(passed) == 1 else f"{len(passed)} gates"
        return f"passed {which}" + (f" ({', '.join(limits)})" if limits else "")
    deciding = [gate for gate in gates if gate.status == status]
    checks = [check for check in deciding[0].checks if not check.passed and check.blocked == (status == "blocked")]
    cause = checks[0].message if checks else "the gate made no check"
    if status == "blocked":
        return f"waits on {deciding[0].name}: {cause}"
    return f"failed {', '.join(gate.name for gate in deciding)}: {cause}"


def verdict_body(store: Store, gates: Sequence[GateResult], model: dict[str, Any] | None = None) -> dict[str, Any]:
    evidence = {gate.name: gate.evidence for gate in gates}
    return {
        "status": overall(gates),
        "summary": summary(gates),
        "gates": [{"name": each.name, "status": each.status, "note": each.note} for each in gates],
        "evidence": store.put_json([gate.to_json() for gate in gates]),
        "model": model,
        "score": plain(evidence.get("accuracy", {}).get("score")),
        "tracked": plain({name: value for gate in gates for name, value in gate.evidence.get("tracked", {}).items()}),
        "counterexamples": plain(evidence.get("envelope", {}).get("counterexamples", []))[:16],
        "tools": tool_versions(),
    }

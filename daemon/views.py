"""The ledger as `status`, `show`, `history`, the pages and the reports present it: plain values, ready for JSON."""

from typing import Any

from interlock.artifacts.store import Store
from interlock.daemon.lifecycle import State
from interlock.daemon.reader import Reader
from interlock.daemon.records import Candidate, Record, SlotState


def candidate_view(reader: Reader, store: Store, candidate: Candidate) -> dict[str, Any]:
    verdict = candidate.verdict or {}
    trials = {name: store.get_json(trial["evidence"]) for name, trial in candidate.trials.items()}
    for (_, name), reading in reader.notes("trial").items():
        if candidate.seat and reading["seat"] == candidate.seat:
            trials[name] = reading
    progress = reader.notes("progress").get((candidate.slot, candidate.id))
    return {
        "id": candidate.id,
        "slot": candidate.slot,
        "name": candidate.name,
        "names": reader.names(candidate),
        "state": candidate.state,
        "reason": candidate.reason,
        "progress": progress["step"] if progress and candidate.state is State.RECEIVED else None,
        "received_at": candidate.received_at,
        "changed_at": candidate.changed_at,
        "awaits_approval": awaits_approval(candidate),
        "gates": store.get_json(verdict["evidence"]) if verdict else [],
        "trials": [trials[name] for name in ("shadow", "canary", "watch") if name in trials],
        "proof": candidate.proof and {key: candidate.proof[key] for key in ("status", "summary", "policy", "evidence")},
        "digests": {
            "candidate": candidate.tree,
            "model": (verdict.get("model") or {}).get("onnx"),
            "manifest": verdict.get("manifest"),
            "evidence": verdict.get("evidence"),
            **{key: (verdict.get("basis") or {}).get(key) for key in ("policy", "data", "incumbent")},
        },
        "tools": verdict.get("tools", {}),
    }


def awaits_approval(candidate: Candidate) -> bool:
    return candidate.state is State.SHADOW and candidate.cleared("shadow")


def slot_view(reader: Reader, slot: SlotState) -> dict[str, Any]:
    sitting = next(iter(reader.candidates(State.SHADOW, State.CANARY, slot=slot.name)), None)
    live = reader.get(slot.live or "")
    reports = {name: report for (owner, name), report in reader.notes("fleet").items() if owner == slot.name}
    serial = slot.release and slot.release["serial"]
    return {
        "name": slot.name,
        "incumbent": live and {"id": live.id, "name": live.name, "since": live.changed_at},
        "seat": sitting
        and {
            "id": sitting.id,
            "name": sitting.name,
            "state": sitting.state,
            "awaits_approval": awaits_approval(sitting),
        },
        "earlier": slot.earlier,
        "frozen": slot.frozen,
        "release": slot.release,
        "looks_left": reader.notes("looks").get((slot.name, ""), {}).get("left"),
        "controllers": [
            {"name": name, **reports.get(name, {}), "current": follows(reports.get(name, {}), slot)}
            for name in reader.enrolled(slot.name)
        ],
        "serial": serial,
    }


def follows(report: dict[str, Any], slot: SlotState) -> bool:
    """True if a controller's report says that it runs just what the latest release gives it."""
    return bool(slot.release and report.get("in_step") and report["serial"] == slot.release["serial"])


def status_view(reader: Reader) -> dict[str, Any]:
    progress = reader.notes("progress")
    candidates = reader.listing()
    for row in candidates:
        del row["received_seq"]
        if row["state"] == State.RECEIVED and (note := progress.get((row["slot"], row["id"]))):
            row["reason"] = note["step"]
    return {
        "candidates": candidates,
        "slots": [slot_view(reader, slot) for slot in reader.slots()],
        "alerts": [{"slot": slot, **alert} for (slot, _), alert in reader.notes("alert").items()],
    }


def describe(record: Record) -> str:
    """One sentence that says what was done, and why."""
    body = record.body
    match record.kind:
        case "transition":
            return f"{body['name']}: {body['from']} -> {body['to']}: {body['reason']}"
        case "received":
            return f"{body['name']}: received by {body['source']}"
        case "alias":
            return f"{body['name']}: the same bytes again"
        case "withdrawn":
            return f"{body['name']}: withdrawn, as it was only part of a copy"
        case "look":
            return f"a look at holdout {body['sealed'][:12]}" + ("" if body["charged"] else ", by a baseline")
        case "verdict":
            figures = ", ".join(f"{name} {value:.4g}" for name, value in body["tracked"].items() if value is not None)
            return f"verdict: {body['summary']}" + (f" [{figures}]" if figures else "")
        case "proof":
            return f"under the new policy: {body['summary']}"
        case "trial":
            return f"{body['trial']}: {body['status']}"
        case "policy":
            return f"policy {body['policy'][:12]} and data {body['data'][:12]} are in force"
        case "release":
            canary = f", and {body['canary']} on canaries" if body["canary"] else ""
            damaged = "".join(f", but the {role} cannot be read and is left out" for role in body["unreadable"])
            return f"release {body['serial']}: {body['model'] or 'no model'}{canary}{damaged}"
        case "enrolled" | "revoked":
            return f"{record.kind} {body['name']}"
        case _:
            return f"{record.kind}: {body['reason']}"

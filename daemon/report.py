"""One candidate's evidence as a single HTML file: the verdict and its limits first, then each gate, then digests."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from interlock.daemon.html import render
from interlock.daemon.lifecycle import State
from interlock.daemon.manifest import thaw
from interlock.daemon.pictures import pictures_of
from interlock.daemon.reader import Reader
from interlock.daemon.records import Candidate
from interlock.daemon.state import StateFolder
from interlock.daemon.views import candidate_view, describe

_ENVELOPE = {
    "proved": "Proved over the whole range of every input, with float32 rounding allowed for.",
    "breached": "Breached: an input was found at which the model leaves its limits.",
    "undecided": "Searched, not proved: no breach was found, and one may exist.",
}


def report_by_id(root: Path, identity: str) -> str:
    state = StateFolder(root)
    with contextlib.closing(Reader.open(state.ledger)) as reader:
        reader.db.execute("BEGIN")
        return report(reader, state, reader.find(identity))


def report(reader: Reader, state: StateFolder, candidate: Candidate) -> str:
    view, verdict = candidate_view(reader, state.store, candidate), candidate.verdict or {}
    gates = [*view["gates"], *view["trials"]]
    failed = candidate.state is State.QUARANTINE or any(
        each["status"] == "fail" for each in (*gates, *filter(None, [view["proof"]]))
    )
    records = list(reader.records(candidate=candidate.id))
    return render(
        "report.html",
        view=view,
        now=time.time(),
        head=reader.head(),
        status="fail" if failed else verdict.get("status", "blocked"),
        summary=verdict.get("summary", "not judged yet"),
        slot=thaw(verdict["manifest"], state).slot if verdict.get("manifest") else None,
        limits=[
            *_limits(view),
            *_certificate(reader, candidate),
            ("Scope", "This does not replace the hardware's own interlocks."),
        ],
        sections=[(gate, pictures_of(gate)) for gate in gates],
        records=[(record, describe(record)) for record in records],
    )


def _limits(view: dict[str, Any]) -> Iterator[tuple[str, str]]:
    gates = {gate["name"]: gate for gate in (*view["gates"], *view["trials"])}
    evidence = {name: gate["evidence"] for name, gate in gates.items()}
    waived = [gate for gate in gates.values() if gate["status"] == "waived"]
    yield "Waivers", "; ".join(f"{gate['name']} was not run: {gate['note']}" for gate in waived) or "None."
    envelope = _ENVELOPE.get(evidence.get("envelope", {}).get("outcome"), "Not established.")
    if view["proof"] and view["proof"]["status"] != "pass":
        envelope += " That was for the limits below. It is not proved under the slot's later ones."
    yield "Envelope", envelope
    rows = evidence.get("accuracy", {}).get("rows")
    yield "Holdout", f"{rows:,} rows inside the regime were scored." if rows else "Not scored."
    yield (
        "Compared with",
        f"The incumbent {incumbent}." if (incumbent := view["digests"]["incumbent"]) else "No incumbent.",
    )
    if "episodes" in (rollout := evidence.get("rollout", {})):
        yield "Closed loop", f"{rollout['episodes']:,} simulated episodes of up to {rollout['horizon']:,} steps."
    for trial in ("shadow", *({"canary"} & evidence.keys())):
        samples = evidence.get(trial, {}).get("samples")
        yield trial.capitalize(), f"{samples:,} distinct samples of traffic." if samples else "Not measured."
    for name, gate in gates.items():
        if gate["note"] and gate["status"] != "waived":
            yield f"Note on {name}", gate["note"]


def _certificate(reader: Reader, candidate: Candidate) -> Iterator[tuple[str, str]]:
    if policy := reader.certified_under(candidate.id):
        stands = policy == (reader.slot(candidate.slot).policy or {}).get("policy")
        yield "Single look", "The certificate stands." if stands else "Void: the policy was edited after the look."

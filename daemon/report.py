"""One candidate's evidence as a single HTML file: the verdict and its limits first, then each gate, then digests."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from interlock.daemon.html import render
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
    records = list(reader.records(candidate=candidate.id))
    return render(
        "report.html",
        view=view,
        now=time.time(),
        head=reader.head(),
        status=verdict.get("status", "blocked"),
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
    yield "Envelope", _ENVELOPE.get(evidence.get("envelope", {}).get("outcome"), "Not established.")
    rows = evidence.get("accuracy", {}).get("rows")
    yield "Holdout", f"{rows:,} rows inside the regime were scored." if rows else "Not scored."
    yield (
        "Compared with",
        f"The incumbent {incumbent}." if (incumbent := view["digests"]["incumbent"]) else "No incumbent.",
    )
    samples = evidence.get("shadow", {}).get("samples")
    yield "Shadow", f"{samples:,} distinct live samples." if samples else "Not measured."
    for name, gate in gates.items():
        if gate["note"] and gate["status"] != "waived":
            yield f"Note on {name}", gate["note"]


def _certificate(reader: Reader, candidate: Candidate) -> Iterator[tuple[str, str]]:
    if policy := reader.certified_under(candidate.id):
        stands = policy == (reader.slot(candidate.slot).policy or {}).get("policy")
        yield "Single look", "The certificate stands." if stands else "Void: the policy was edited after the look."

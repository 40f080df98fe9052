"""Derives a verdict again from stored bytes, and lists where it differs from the recorded one.

The model is exported and scored afresh. That is the same look again, so it costs none, and no other look is allowed.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from interlock.artifacts.errors import BadConfig, BadEnvironment, Refused
from interlock.artifacts.keys import keys_folder
from interlock.daemon.configuration import load_slots
from interlock.daemon.jobs import Work, hear
from interlock.daemon.manifest import files_of, thaw
from interlock.daemon.reader import Reader
from interlock.daemon.records import Candidate
from interlock.daemon.site import Site
from interlock.daemon.state import StateFolder
from interlock.daemon.verdicts import overall, tool_versions
from interlock.gates.result import GateResult

# Timings do not repeat. Of this gate only the status is compared.
_TIMED_GATE = "latency"
_MOST_PER_GATE = 10


def replay(
    site: Site, reader: Reader, candidate: Candidate, scratch: Path, progress: Callable[[str], None]
) -> dict[str, Any]:
    state, recorded = StateFolder(site.state), candidate.verdict
    if candidate.tree is None and reader.freed_at(candidate.id):
        raise Refused(f"retention has freed the files of {candidate.id}; offer it again, and then replay it")
    if recorded is None or not recorded.get("job") or candidate.tree is None:
        raise Refused(f"{candidate.id} has no verdict that rests on stored files")
    if not os.access(state.sealed.folder, os.R_OK):
        raise BadEnvironment("a replay reads the holdout; run it as the service's own user")

    def open_look(model: str, sealed: list[str]) -> None:
        if not all(any(look["model"] == model for look in reader.looks(digest)) for digest in sealed):
            raise BadEnvironment("this would be a look that the ledger does not have")

    job = state.store.get_json(recorded["job"]) | {"dask": site.dask, "processes": site.worker_count}
    job["private"] = [site.state, site.inbox, keys_folder(site.keys, site.state)]
    with contextlib.suppress(BadConfig):  # a replay does not need today's slots
        job["private"] += [file for slot in load_slots(site).values() for file in files_of(slot)]
    (looks := scratch / "looks").mkdir()
    _, verdict = hear(Work(job, state, thaw(job["manifest"], state), progress, open_look), scratch, looks)
    was, now = (recorded["model"] or {}).get("onnx"), verdict.export and verdict.export.model.digest
    differences = [] if was == now else [f"the ONNX file was {was}, and is now {now}"]
    before = {gate["name"]: gate for gate in state.store.get_json(recorded["evidence"])}
    for gate in verdict.gates:
        differences += list(_compare(before.get(gate.name, {}), gate))[:_MOST_PER_GATE]
    tools = {name: [old, new] for name, old in recorded["tools"].items() if (new := tool_versions().get(name)) != old}
    return {
        "id": candidate.id,
        "same": not differences,
        "recorded": recorded["status"],
        "replayed": overall(verdict.gates),
        "differences": differences,
        "changed_tools": tools,
    }


def _compare(before: dict[str, Any], gate: GateResult) -> Iterator[str]:
    after = gate.to_json()
    for key in ("status",) if gate.name == _TIMED_GATE else ("status", "checks", "evidence"):
        yield from _differences(f"{gate.name}.{key}", before.get(key), after[key])


def _differences(path: str, before: Any, after: Any) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(after, dict):
        for key in sorted(before.keys() | after.keys()):
            if key != "message" and not key.endswith("seconds"):
                yield from _differences(f"{path}.{key}", before.get(key), after.get(key))
    elif isinstance(before, list) and isinstance(after, list) and len(before) != len(after):
        yield f"{path} had {len(before)} entries, and now has {len(after)}"
    elif isinstance(before, list) and isinstance(after, list):
        for index, (old, new) in enumerate(zip(before, after, strict=True)):
            label = old.get("code", index) if isinstance(old, dict) else index
            yield from _differences(f"{path}[{label}]", old, new)
    elif before != after:
        yield f"{path} was {str(before)[:80]}, and is now {str(after)[:80]}"

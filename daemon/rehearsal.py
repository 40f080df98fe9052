"""`interlock check`: the daemon's own sequence of gates, run here, with nothing recorded."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from interlock.artifacts.confine.client import keep_private
from interlock.artifacts.dataset import Dataset
from interlock.artifacts.errors import BadCandidate, BadConfig, BadEnvironment
from interlock.artifacts.intake import copy_candidate, name_of
from interlock.artifacts.store import digest_of, file_digest
from interlock.controller.runner import ModelError
from interlock.daemon.lifecycle import State
from interlock.daemon.manifest import files_of
from interlock.daemon.verdicts import candidate_id, overall, summary
from interlock.gates.case import Baseline
from interlock.gates.executor import Workers
from interlock.gates.policy import load_slot
from interlock.gates.result import Check
from interlock.gates.sequence import Hearing, Verdict, judge_candidate, open_case, without_model


def rehearse(
    slot_file: Path, candidate: Path, incumbent: Path | None, scratch: Path, progress: Callable[[str], None]
) -> dict[str, Any]:
    slot = load_slot(slot_file)
    keep_private(*files_of(slot))
    folders = {name: scratch / name for name in ("copy", "gates", "looks", "incumbent", "incumbent-copy")}
    for folder in folders.values():
        folder.mkdir()
    data = Dataset(slot, rehearsal=True)
    with suppress(BadEnvironment):  # the gates tell of it, in their turn
        data.leaks()  # reads the tables now, since export may have to wait for torch
    looked: list[str] = []
    hearing = Hearing(
        slot,
        data,
        folders["gates"],
        folders["looks"],
        rehearsal=True,
        open_look=lambda _, sealed: looked.extend(sealed),
        progress=progress,
    )
    if incumbent is not None:
        progress("the incumbent")
        try:
            copy = copy_candidate(incumbent, folders["incumbent-copy"])
            case, _ = open_case(copy, replace(hearing, scratch=folders["incumbent"]))
        except (BadCandidate, ModelError) as error:
            raise BadConfig(f"the incumbent {incumbent} cannot be compared with: {error}") from None
        hearing = replace(hearing, baselines=[Baseline("incumbent", case.model)])
    try:
        copy = copy_candidate(candidate, folders["copy"])
    except BadCandidate as error:
        files, verdict = {}, Verdict(without_model(slot, Check(error.code, False, error.message)))
    else:
        found = (path for path in folders["copy"].rglob("*") if path.is_file())
        files = {str(path.relative_to(folders["copy"])): file_digest(path) for path in found}
        with Workers() as executor:
            verdict = judge_candidate(copy, replace(hearing, executor=executor))
    status, notes = overall(verdict.gates), []
    if looked and slot.data.holdout:
        on_holdout = data.scored_on == "holdout"
        notes = ["Scored on the holdout: this look is unrecorded." if on_holdout else "Scored on the validation table."]
    return {
        "id": candidate_id(slot.name, digest_of(files)),
        "slot": slot.name,
        "name": name_of(candidate),
        "state": State.STAGING if status == "pass" else State.QUARANTINE,
        "status": status,
        "reason": summary(verdict.gates),
        "notes": notes,
        "gates": [gate.to_json() for gate in verdict.gates],
    }

"""Keeps `<name>.verdict.txt` beside each candidate in the inbox, for authors who can reach nothing else.

Authors can write there, so no link is followed, and a file is replaced by renaming, never written into. Why a
candidate is blocked is not told: such a message is about the site's own tables, and may quote a cell of the holdout.
"""

import asyncio
import contextlib
import logging
import os
import secrets
import stat
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from interlock.artifacts.errors import BadEnvironment
from interlock.artifacts.intake import open_folder
from interlock.artifacts.store import Store
from interlock.controller.durable import PARTIAL_PREFIX
from interlock.daemon.inbox import VERDICT_SUFFIX, Place, printable
from interlock.daemon.lifecycle import State
from interlock.daemon.records import Candidate, Record
from interlock.daemon.service import Service
from interlock.daemon.terminal import inert
from interlock.daemon.views import awaits_approval

log = logging.getLogger("interlock")

CHECKS_SHOWN = 8
_AT_ONCE = 200
_LOOK_AGAIN = 3.0  # an entry that leaves, or one that is blocked, makes no record
_BLOCKED = "It cannot be judged yet, through no fault of its own. The operator is told, and it will be tried again."


def render(candidate: Candidate, store: Store, blocked: bool = False) -> str:
    verdict = candidate.verdict or {}
    if candidate.state is State.RECEIVED:
        lines = [_BLOCKED if blocked or verdict.get("status") == "blocked" else "It waits for its verdict."]
    else:
        lines = ["It passed shadow, and waits for approval." if awaits_approval(candidate) else candidate.reason]
    gates = store.get_json(verdict["evidence"]) if verdict else []
    gates += [store.get_json(trial["evidence"]) for trial in candidate.trials.values()]
    lines += ["", *(line for gate in gates for line in _gate_lines(gate))] if gates else []
    return _heading(candidate) + "".join(f"{inert(line)}\n" for line in lines)


def _heading(candidate: Candidate) -> str:
    since = datetime.fromtimestamp(candidate.changed_at, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    return f"{candidate.state}\nCandidate {candidate.id}, since {since} (record {candidate.changed_seq}).\n"


def _gate_lines(gate: dict[str, Any]) -> Iterator[str]:
    status = "not judged" if gate["status"] == "blocked" else gate["status"]
    yield f"{gate['name']:<16} {status}" + (f" ({gate['note']})" if gate["note"] and status != "not judged" else "")
    failed = [check for check in gate["checks"] if not check["passed"] and not check["blocked"]]
    yield from (f"    {check['code']}: {check['message']}" for check in failed[:CHECKS_SHOWN])
    if len(failed) > CHECKS_SHOWN:
        yield f"    and {len(failed) - CHECKS_SHOWN} more"


class VerdictFiles:
    """Follows the ledger, so what a crash or a full disk left stale is written again."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._taken: dict[Place, str] = {}
        self._blocked: set[str] = set()
        self._changed: set[str] = set()
        self._due: dict[Place, bool] = {}  # true for a file that may be right already, from before a restart
        self._failing: set[Place] = set()
        self._next_retry = 0.0
        self._started = False
        service.ledger.listeners.append(self._recorded)

    def _recorded(self, record: Record) -> None:
        if record.candidate:
            self._changed.add(record.candidate)

    async def step(self) -> float:
        """Returns how long the next step can wait, if no record comes."""
        service, ledger = self._service, self._service.ledger
        self._find_due()
        batch: list[tuple[Place, Candidate | None, bool]] = []
        while self._due and len(batch) < _AT_ONCE:
            place, lazy = self._due.popitem()  # the newest first, so a large inbox's review delays no fresh verdict
            row = ledger.db.execute("SELECT candidate FROM arrivals WHERE slot = ? AND name = ?", place).fetchone()
            batch.append((place, ledger.get(row[0]) if row else None, lazy))
        if batch:
            await asyncio.to_thread(self._write_all, service.site.inbox, batch)
        return 0 if self._due else _LOOK_AGAIN

    def _find_due(self) -> None:
        service, taken = self._service, self._service.inbox.taken
        if taken != self._taken:
            self._due |= {place: not self._started for place, _ in taken.items() ^ self._taken.items()}
            self._taken = dict(taken)
        self._started = True
        blocked = {identity for (_, identity), note in service.notes.get("progress").items() if note["blocked"]}
        changed, self._changed, self._blocked = self._changed | (blocked ^ self._blocked), set(), blocked
        places = [place for identity in changed for place in service.ledger.arrivals_of(identity)]
        if (now := asyncio.get_running_loop().time()) >= self._next_retry:
            places, self._next_retry = [*self._failing, *places], now + service.site.retry
        for place in places:
            self._due.pop(place, None)
            self._due[place] = False

    def _write_all(self, inbox: Path, batch: list[tuple[Place, Candidate | None, bool]]) -> None:
        for place, candidate, lazy in batch:
            try:
                with open_folder(inbox) as root, open_folder(place[0] or ".", root) as folder:
                    self._write(folder, _on_disk(folder, place[1]) + VERDICT_SUFFIX, candidate, lazy)
            except (OSError, BadEnvironment) as error:
                if candidate and place not in self._failing:
                    log.warning("%s: no verdict file could be written for %s: %s", place[0] or "site", place[1], error)
                if candidate:
                    self._failing.add(place)
                    continue
            self._failing.discard(place)

    def _write(self, folder: int, name: str, candidate: Candidate | None, lazy: bool) -> None:
        if candidate is None:  # it has left the inbox, and a verdict that nobody keeps up would mislead
            os.unlink(name, dir_fd=folder)
            return
        settled = candidate.state in (State.QUARANTINE, State.RETIRED)
        if not (lazy and settled and _begins_with(folder, name, _heading(candidate).encode())):
            text = render(candidate, self._service.state.store, candidate.id in self._blocked)
            _replace(folder, name, text.encode())


def _on_disk(folder: int, name: str) -> str:
    """The ledger spells the bytes of a name that is not UTF-8 with backslashes."""
    entries = os.listdir(folder) if "\\x" in name else []
    return next((entry for entry in entries if printable(("", entry))[1] == name), name)


def _begins_with(folder: int, name: str, start: bytes) -> bool:
    with contextlib.suppress(OSError):
        descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        try:
            return stat.S_ISREG(os.fstat(descriptor).st_mode) and os.read(descriptor, len(start)) == start
        finally:
            os.close(descriptor)
    return False


def _replace(folder: int, name: str, content: bytes) -> None:
    partial = f"{PARTIAL_PREFIX}{secrets.token_hex(8)}"
    try:
        with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder), "wb") as file:
            file.write(content)
            os.fchmod(file.fileno(), 0o644)  # whoever may enter the folder may read it
        os.rename(partial, name, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial, dir_fd=folder)

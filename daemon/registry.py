"""The daemon's working state: the ledger and the slots in force, and what a verdict given now would rest on."""

import contextlib
import sqlite3
from collections.abc import Callable, Iterable
from typing import Any

from interlock.artifacts.errors import BadConfig
from interlock.artifacts.store import digest_of
from interlock.controller.reserve import Reserve, out_of_room
from interlock.daemon.ledger import Ledger
from interlock.daemon.manifest import FrozenSlot
from interlock.daemon.notes import Alert, Notes
from interlock.daemon.records import Candidate, SlotState
from interlock.daemon.state import StateFolder
from interlock.daemon.traffic import TrafficLog

# Scores on different holdouts cannot be ranked, so the best model of each of the last few is a baseline.
HOLDOUTS_REMEMBERED = 3
RESERVE_BYTES = 4 << 20


def _is_full(error: Exception) -> bool:
    """SQLite reports some failures for want of room as I/O errors."""
    return out_of_room(error) or isinstance(error, sqlite3.OperationalError)


def _stranded(slot: SlotState) -> str | None:
    serving = slot.release and (slot.release["model"] or slot.release["canary"])
    if not serving:
        return None
    return (
        f"the slot {slot.name} has left the config, and its controllers still run {serving}, beyond any rollback; "
        f"put the slot back, run `interlock rollback {slot.name} --to none --wait`, and then remove it"
    )


class Registry:
    def __init__(self, state: StateFolder, clock: Callable[[], float]) -> None:
        state.create()
        self.state = state
        self.clock = clock
        self.reserve = Reserve(state.sealed.folder.parent, RESERVE_BYTES, _is_full)
        self.ledger = self.reserve.urgently(lambda: Ledger(state.ledger, clock))
        self.notes = Notes(self.ledger)
        self.traffic = TrafficLog(state.traffic)
        self.slots: dict[str, FrozenSlot] = {}

    def adopt(self, slots: Iterable[FrozenSlot]) -> None:
        """Puts these slots in force, in place of all others."""
        adopted = {frozen.slot.name: frozen for frozen in slots}
        recorded = {state.name: state.policy for state in self.ledger.slots()}
        with self.ledger.transaction():
            for name, frozen in adopted.items():
                if recorded.get(name) != frozen.to_record():
                    self.ledger.append("policy", name, frozen.to_record())
        for slot, key in list(self.notes.get("alert")):
            if slot and slot not in adopted:
                self.notes.set("alert", slot, key, None)
        self.slots = adopted
        for name, frozen in adopted.items():
            self.notes.alert(Alert.DATA, name, "; ".join(frozen.unreadable) or None)
        for state in self.ledger.slots():
            self.notes.alert(Alert.REMOVED, "", None if state.name in adopted else _stranded(state), state.name)

    def keep_room(self) -> None:
        """Sets aside enough to record a rollback in every slot, and to publish the models that it would restore."""
        size = RESERVE_BYTES
        for target in (self.ledger.find(slot.earlier[-1]) for slot in self.ledger.slots() if slot.earlier):
            with contextlib.suppress(FileNotFoundError):
                size += sum(self.state.store.path(target.model[key]).stat().st_size for key in ("onnx", "prepared"))
        self.reserve.size = size
        self.reserve.fill()

    def frozen(self, slot: str) -> FrozenSlot:
        if slot not in self.slots:
            raise BadConfig(f"there is no slot {slot!r}; the slots are {', '.join(self.slots)}")
        return self.slots[slot]

    def incumbent(self, slot: str) -> Candidate | None:
        live = self.ledger.slot(slot).live
        return self.ledger.find(live) if live else None

    def fits(self, candidate: Candidate) -> bool:
        """False if the slot's columns have changed since this model passed."""
        return bool(candidate.model["shape"] == digest_of(self.slots[candidate.slot].slot.signature.shape))

    def baselines(self, slot: str) -> list[tuple[str, Candidate]]:
        """The incumbent, and the best models so far that were not rolled back, so that small losses cannot add up."""
        incumbent = self.incumbent(slot)
        promoted = [*map(self.ledger.find, self.ledger.slot(slot).earlier), *filter(None, [incumbent])]
        best: dict[str, Candidate] = {}
        for candidate in filter(self.fits, promoted):
            score, data = candidate.passed["score"], candidate.passed["basis"]["data"]
            if score is not None and (data not in best or score <= best[data].passed["score"]):
                best[data] = candidate
        others = [("best so far", each) for each in list(best.values())[-HOLDOUTS_REMEMBERED:] if each != incumbent]
        return [("incumbent", incumbent), *others] if incumbent and self.fits(incumbent) else others

    def basis(self, slot: str) -> dict[str, Any]:
        """A verdict holds for as long as this stays the same."""
        frozen = self.slots[slot]
        return {
            "policy": frozen.policy,
            "data": frozen.data,
            "incumbent": self.ledger.slot(slot).live,
            "baselines": [[role, each.id, each.model["identity"]] for role, each in self.baselines(slot)],
        }

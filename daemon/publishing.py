"""Makes each slot's published release say what the ledger says.

A release is recorded first and written second. So after a crash the files are at worst behind the ledger, and are
written again; they never hold a model that the ledger has not promoted.
"""

import sqlite3
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from interlock.artifacts.errors import BadEnvironment
from interlock.artifacts.keys import load_keys
from interlock.artifacts.releases import Repository
from interlock.controller.binding import Binding
from interlock.controller.prediction import Abstention
from interlock.controller.release import Entry, Release
from interlock.daemon.lifecycle import State
from interlock.daemon.manifest import thaw
from interlock.daemon.notes import Alert
from interlock.daemon.records import Candidate
from interlock.daemon.registry import Registry

_REMEMBERED = 256  # released models, so that a controller that still runs a withdrawn one can be told to stop
_RECHECK = 60.0
_SERIALS_SKIPPED = 100_000
_NO_RELEASE: dict[str, Any] = {"serial": 0, "released": []}


class _Held(Exception):
    """The ledger may be older than what controllers were told, so only the operator can say what should be live."""


class Publisher:
    def __init__(self, registry: Registry, keys_folder: Path) -> None:
        load_keys(keys_folder)
        self.registry = registry
        self._keys_folder = keys_folder
        self._checked: dict[str, tuple[int, float]] = {}  # the serial last seen whole on the disk, and when

    def repository(self, slot: str) -> Repository:
        """The keys are read each time, so that a rotation takes effect by itself."""
        return Repository(self.registry.state.releases, slot, load_keys(self._keys_folder))

    def check_again(self) -> None:
        self._checked.clear()

    def publish(self, slot: str) -> None:
        """Cheap when nothing is due. Raises BadEnvironment, with an alert, if controllers are not yet told."""
        try:
            self.registry.reserve.urgently(lambda: self._publish(slot))
        except _Held as hold:
            message = f"nothing is published until `interlock resume {slot}`, as {hold}; first check what is live"
            return self.registry.notes.alert(Alert.PUBLISH, slot, message)
        except (OSError, sqlite3.OperationalError, BadEnvironment) as error:
            message = f"the release is recorded but not published, and is being tried again: {error}"
            self.registry.notes.alert(Alert.PUBLISH, slot, message)
            raise BadEnvironment(message) from error
        return self.registry.notes.alert(Alert.PUBLISH, slot, None)

    def _publish(self, slot: str) -> None:
        registry, ledger = self.registry, self.registry.ledger
        state = ledger.slot(slot)
        last = state.release or _NO_RELEASE
        if state.held:
            raise _Held(state.held)
        wanted = self._wanted(slot, last["released"])
        serial, at = self._checked.get(slot, (None, 0.0))
        if serial == last["serial"] and wanted.items() <= last.items() and time.monotonic() - at < _RECHECK:
            return
        entries = {role: self._entry(slot, role, wanted[role]) for role in ("model", "canary")}
        unreadable = [role for role, entry in entries.items() if wanted[role] and entry is None]
        repository = self.repository(slot)
        published = repository.published()
        on_disk = published.serial if published else 0
        if published and (
            on_disk > last["serial"] or (on_disk == last["serial"] and published.ledger_hash != last["ledger"][1])
        ):
            reason = f"release {on_disk} is published, and the ledger does not have it"
            raise _Held(ledger.append("held", slot, {"reason": reason}).body["reason"])
        # A release that is whole and up to date stands, even if the store can no longer give its model.
        stands = published and on_disk == last["serial"] and set(unreadable) >= set(last["unreadable"])
        wanted["unreadable"] = last["unreadable"] if stands and wanted.items() <= last.items() else unreadable
        if not wanted.items() <= last.items():
            last = self._record(slot, wanted, last["serial"] + 1)
        if on_disk == last["serial"]:
            repository.renew(registry.clock())
        else:
            policy = registry.slots[slot].slot
            release = Release(
                last["serial"],
                slot,
                policy.signature,
                policy.routing.settings,
                last["ledger"][0],
                last["ledger"][1],
                model=entries["model"],
                canary=entries["canary"],
                canary_controllers=tuple(last["canaries"]),
                withdrawn=tuple(last["withdrawn"]),
            )
            repository.publish(release, registry.clock())
        self._checked[slot] = (last["serial"], time.monotonic())

    def take_over(self, slot: str) -> None:
        """Ends a hold with a release that is newer than any that a lost part of the ledger can have made."""
        last, published = self.registry.ledger.slot(slot).release or _NO_RELEASE, self.repository(slot).published()
        serial = max(last["serial"], published.serial if published else 0) + _SERIALS_SKIPPED
        self._record(slot, self._wanted(slot, last["released"]) | {"unreadable": []}, serial)

    def _record(self, slot: str, wanted: dict[str, Any], serial: int) -> dict[str, Any]:
        ledger = self.registry.ledger
        return ledger.append("release", slot, wanted | {"serial": serial, "ledger": ledger.head()}).body

    def _wanted(self, slot: str, released: list[str]) -> dict[str, Any]:
        registry, state = self.registry, self.registry.ledger.slot(slot)
        incumbent = registry.incumbent(slot)
        model = incumbent if incumbent and registry.fits(incumbent) else None
        canary = next(iter(registry.ledger.candidates(State.CANARY, slot=slot)), None)
        serving = [each.id for each in (model, canary) if each]
        released = [*(each for each in released if each not in serving), *serving][-_REMEMBERED:]
        return {
            "policy": registry.slots[slot].policy,
            "model": model and model.id,
            "canary": canary and canary.id,
            "canaries": list(registry.slots[slot].slot.canary.controllers) if canary else [],
            "proof": model and model.proof and model.proof["evidence"],
            "released": released,
            "withdrawn": [each for each in released if each not in (*serving, state.live, *state.earlier)],
        }

    def _entry(self, slot: str, role: str, identity: str | None) -> Entry | None:
        """A model that cannot be read is left out, so that it cannot hold back today's limits."""
        entry, problem = None, None
        try:
            entry = self._read_entry(self.registry.ledger.find(identity)) if identity else None
        except BadEnvironment as error:
            problem = f"{identity} cannot be put in a release: {error}"
        self.registry.notes.alert(Alert.PUBLISH, slot, problem, role)
        return entry

    def _read_entry(self, candidate: Candidate) -> Entry:
        store, verdict, model = self.registry.state.store, candidate.passed, candidate.model
        slot = self.registry.slots[candidate.slot].slot
        evidence = {
            "summary": verdict["summary"],
            "gates": verdict["gates"],
            "waivers": {gate["name"]: gate["note"] for gate in verdict["gates"] if gate["status"] == "waived"},
            "constraints": slot.constraints,
            "trials": {name: trial["status"] for name, trial in candidate.trials.items() if name != "watch"},
            "under_later_limits": candidate.proof and candidate.proof["summary"],
            "digests": {"evidence": verdict["evidence"], **{key: verdict["basis"][key] for key in ("policy", "data")}},
            "tools": verdict["tools"],
            "granted": candidate.changed_seq,
        }
        entry = Entry.of(
            candidate.id,
            candidate.name,
            store.get(model["onnx"]),
            Binding.from_json(model["binding"]),
            Abstention.from_json(model["abstention"]),
            store.get_json(model["prepared"]),
            evidence,
            slot.max_latency,
        )
        validated = thaw(verdict["manifest"], self.registry.state).slot.signature.regimes
        grown = slot.signature.narrowed(validated).regimes != slot.signature.regimes
        return replace(entry, regime=validated) if grown else entry

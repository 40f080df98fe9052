"""What is true right now and is no part of the history: alerts, progress, running trials and the fleet.

Notes live in memory, and are copied to the ledger's file for `status` when the disk allows.
"""

import logging
from collections import defaultdict
from enum import StrEnum
from typing import Any

from interlock.daemon.ledger import Ledger

log = logging.getLogger("interlock")

TOPICS = ("alert", "progress", "trial", "fleet", "looks")


class Alert(StrEnum):
    CONFIG = "config"  # an edit was refused, and the old config is still in force
    INBOX = "inbox"
    DATA = "data"
    BLOCKED = "blocked"  # a candidate cannot be judged, through no fault of its own
    BUG = "bug"
    DISK = "disk"
    LOOKS = "looks"
    PUBLISH = "publish"
    PROOF = "proof"  # a released model is not proved under today's limits
    CERTIFICATE = "certificate"
    REMOVED = "removed"  # a slot left the config while its controllers run a model
    SEAT = "seat"
    TRIAL = "trial"  # live traffic cannot be read
    WATCH = "watch"
    WEBHOOK = "webhook"


class Notes:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._topics: dict[str, dict[tuple[str, str], Any]] = defaultdict(dict)
        self._unsaved: dict[tuple[str, str, str], Any] = {}
        for topic in TOPICS:
            self._topics[topic] = ledger.notes(topic)
        for topic in ("alert", "progress"):
            for slot, key in list(self._topics[topic]):
                self.set(topic, slot, key, None)

    def get(self, topic: str) -> dict[tuple[str, str], Any]:
        """By slot and key."""
        return self._topics[topic]

    def set(self, topic: str, slot: str, key: str, body: Any) -> None:
        """None removes the note."""
        notes = self._topics[topic]
        if notes.get((slot, key)) != body:
            self._unsaved[topic, slot, key] = notes[slot, key] = body
            if body is None:
                del notes[slot, key]

    def alert(self, kind: Alert, slot: str, message: str | None, subject: str = "") -> None:
        """Raises an alert, or with None clears it. `slot` is empty for the whole site."""
        key = f"{kind} {subject}".strip()
        before = self._topics["alert"].get((slot, key))
        if message != (before and before["message"]):
            log.log(logging.WARNING if message else logging.INFO, "%s: %s", slot or "site", message or f"{key} cleared")
            since = before["since"] if before else self._ledger.clock()
            self.set("alert", slot, key, {"kind": kind, "message": message, "since": since} if message else None)

    def save(self) -> None:
        if self._unsaved:
            self._ledger.write_notes(self._unsaved)
            self._unsaved = {}

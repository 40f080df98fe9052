"""What the ledger holds: records in a hash chain, and the present state that follows from them."""

import json
import sqlite3
from dataclasses import dataclass
from typing import Any, Self

from interlock.artifacts.store import digest_of
from interlock.daemon.lifecycle import State

FORMAT_VERSION = 1
GENESIS = "0" * 64


@dataclass(frozen=True)
class Record:
    seq: int
    at: float
    kind: str
    slot: str
    candidate: str
    actor: str
    body: dict[str, Any]
    hash: str = ""

    @classmethod
    def from_row(cls, row: sqlite3.Row) -> Self:
        return cls(**{**row, "body": json.loads(row["body"])})

    def link(self, previous: str) -> str:
        fields = [previous, self.seq, self.at, self.kind, self.slot, self.candidate, self.actor, self.body]
        return digest_of(fields)


@dataclass(frozen=True)
class Candidate:
    """`move` and `reason` tell how it came to its state. `tree` names the list of its files in the store.

    `verdict` is the body of its last verdict record, `seat` that of the transition that began its current trial, and
    `proof` that of its last proof under changed limits. `trials` maps shadow, canary and watch to their results.
    """

    id: str
    slot: str
    name: str
    state: State
    reason: str
    source: str
    tree: str | None
    received_seq: int
    received_at: float
    changed_seq: int
    changed_at: float
    move: str
    verdict: dict[str, Any] | None
    seat: dict[str, Any] | None
    trials: dict[str, dict[str, Any]]
    proof: dict[str, Any] | None

    @classmethod
    def from_row(cls, row: sqlite3.Row) -> Self:
        fields = _decoded(row, "verdict", "seat", "trials", "proof")
        return cls(state=State(fields.pop("state")), **fields)

    @property
    def passed(self) -> dict[str, Any]:
        """The verdict of a candidate that is past its gates."""
        assert self.verdict is not None
        assert self.verdict["status"] == "pass"
        return self.verdict

    @property
    def model(self) -> dict[str, Any]:
        return dict(self.passed["model"])

    @property
    def likeness(self) -> str:
        """The same for two files that differ only in their doc strings and metadata."""
        return str(self.model.get("likeness", self.model["identity"]))

    def cleared(self, trial: str) -> bool:
        return self.trials.get(trial, {}).get("status") == "pass"


@dataclass(frozen=True)
class SlotState:
    """`earlier` lists the once promoted models that a rollback may restore, oldest first.

    `policy` and `release` are the bodies of the last such records. `frozen` says why promotions are stopped, and
    `held` why publishing is too.
    """

    name: str
    policy: dict[str, Any] | None
    live: str | None
    earlier: list[str]
    frozen: str | None
    held: str | None
    release: dict[str, Any] | None

    @classmethod
    def from_row(cls, row: sqlite3.Row) -> Self:
        return cls(**_decoded(row, "policy", "earlier", "release"))


def _decoded(row: sqlite3.Row, *columns: str) -> dict[str, Any]:
    return {**row, **{column: json.loads(row[column] or "null") for column in columns}}

"""How each kind of record changes the present. The ledger applies these as it appends, and `audit` from the start."""

import json
import sqlite3
from collections.abc import Callable
from typing import Any

from interlock.artifacts.errors import Refused
from interlock.daemon.lifecycle import Move, State, after
from interlock.daemon.records import Candidate, Record, SlotState

TABLES = ("candidates", "aliases", "slots", "looks", "tokens", "counterexamples")
MAX_COUNTEREXAMPLES = 256


def apply(db: sqlite3.Connection, record: Record) -> None:
    _EFFECTS[record.kind](db, record)


def _update(db: sqlite3.Connection, table: str, key: str, **fields: Any) -> None:
    values = [
        json.dumps(value, sort_keys=True) if isinstance(value, dict | list) else value for value in fields.values()
    ]
    assignments = ", ".join(f"{name} = ?" for name in fields)
    db.execute(f"UPDATE {table} SET {assignments} WHERE {'name' if table == 'slots' else 'id'} = ?", [*values, key])


def _candidate(db: sqlite3.Connection, record: Record) -> Candidate:
    return Candidate.from_row(db.execute("SELECT * FROM candidates WHERE id = ?", [record.candidate]).fetchone())


def _slot(db: sqlite3.Connection, record: Record) -> SlotState:
    return SlotState.from_row(db.execute("SELECT * FROM slots WHERE name = ?", [record.slot]).fetchone())


def _policy(db: sqlite3.Connection, record: Record) -> None:
    db.execute("INSERT OR IGNORE INTO slots (name, earlier) VALUES (?, '[]')", [record.slot])
    _update(db, "slots", record.slot, policy=record.body)


def _received(db: sqlite3.Connection, record: Record) -> None:
    db.execute(
        "INSERT INTO candidates VALUES (:candidate, :slot, :name, 'RECEIVED', '', :source, :tree,"
        " :seq, :at, :seq, :at, '', NULL, NULL, '{}', NULL)",
        vars(record) | record.body,
    )


def _alias(db: sqlite3.Connection, record: Record) -> None:
    candidate = _candidate(db, record)
    if record.body["name"] != candidate.name:
        db.execute("INSERT OR IGNORE INTO aliases VALUES (?, ?)", [candidate.id, record.body["name"]])
    _update(db, "candidates", candidate.id, tree=record.body["tree"])
    if record.body["source"] != "inbox":  # a submission is acknowledged, so it can no longer be withdrawn
        _update(db, "candidates", candidate.id, source=record.body["source"])


def _withdrawn(db: sqlite3.Connection, record: Record) -> None:
    if _candidate(db, record).state is not State.RECEIVED:
        raise Refused("only a candidate that awaits its verdict can be withdrawn")
    db.execute("DELETE FROM candidates WHERE id = ?", [record.candidate])
    db.execute("DELETE FROM aliases WHERE candidate = ?", [record.candidate])


def _look(db: sqlite3.Connection, record: Record) -> None:
    db.execute(
        "INSERT INTO looks VALUES (:sealed, :model, :slot, :seq, :charged, :certifies)", vars(record) | record.body
    )


def _verdict(db: sqlite3.Connection, record: Record) -> None:
    if _candidate(db, record).state is not State.RECEIVED:
        raise Refused("only a candidate in RECEIVED can be given a verdict")
    _update(db, "candidates", record.candidate, verdict=record.body, reason=record.body["summary"], proof=None)
    _keep_counterexamples(db, record)


def _proof(db: sqlite3.Connection, record: Record) -> None:
    _update(db, "candidates", record.candidate, proof=record.body)
    _keep_counterexamples(db, record)


def _keep_counterexamples(db: sqlite3.Connection, record: Record) -> None:
    rows = [(record.slot, json.dumps(row), record.seq) for row in record.body["counterexamples"]]
    db.executemany("INSERT OR REPLACE INTO counterexamples VALUES (?, ?, ?)", rows)
    db.execute(
        "DELETE FROM counterexamples WHERE slot = :slot AND row NOT IN"
        " (SELECT row FROM counterexamples WHERE slot = :slot ORDER BY seq DESC, row LIMIT :most)",
        {"slot": record.slot, "most": MAX_COUNTEREXAMPLES},
    )


def _trial(db: sqlite3.Connection, record: Record) -> None:
    trials = _candidate(db, record).trials | {record.body["trial"]: record.body}
    _update(db, "candidates", record.candidate, trials=trials)


def _transition(db: sqlite3.Connection, record: Record) -> None:
    candidate, move = _candidate(db, record), Move(record.body["move"])
    state = after(candidate.state, move)
    _require_evidence(candidate, move)
    changes: dict[str, Any] = {"state": state, "move": move, "reason": record.body["reason"], "seat": None}
    if "position" in record.body:
        changes["seat"] = {"seq": record.seq, "at": record.at, "position": record.body["position"]}
    if state is State.RECEIVED:
        changes |= {"verdict": None, "trials": {}, "proof": None}
    if move is Move.SEAT:
        changes["trials"] = {}
    _update(db, "candidates", candidate.id, changed_seq=record.seq, changed_at=record.at, **changes)
    if {candidate.state, state} & {State.PROMOTED, State.RETIRED}:
        _move_authority(db, _slot(db, record), candidate, move)


def _require_evidence(candidate: Candidate, move: Move) -> None:
    """The last line of defence: whatever the caller believes, no model advances without the record that earns it."""
    advancing = move in (Move.PASS, Move.SEAT, Move.CANARY, Move.PROMOTE, Move.RESTORE)
    if advancing and (candidate.verdict or {}).get("status") != "pass":
        raise Refused(f"{candidate.id} has no passing verdict")
    if move in (Move.CANARY, Move.PROMOTE, Move.RESTORE) and not candidate.cleared("shadow"):
        raise Refused(f"{candidate.id} has not passed shadow")
    if move is Move.PROMOTE and candidate.state is State.CANARY and not candidate.cleared("canary"):
        raise Refused(f"{candidate.id} has not passed on its canaries")


def _move_authority(db: sqlite3.Connection, slot: SlotState, candidate: Candidate, move: Move) -> None:
    earlier = [each for each in slot.earlier if each != candidate.id]
    live = None if slot.live == candidate.id else slot.live
    if move in (Move.PROMOTE, Move.RESTORE):
        if live is not None:
            raise Refused(f"{slot.name} already has a promoted model")
        live = candidate.id
    if move is Move.RESTORE:
        if candidate.id not in slot.earlier:
            raise Refused(f"{candidate.id} is not an earlier model of {slot.name}")
        earlier = slot.earlier[: slot.earlier.index(candidate.id)]
    if move is Move.REPLACE:
        earlier.append(candidate.id)
    _update(db, "slots", slot.name, live=live, earlier=earlier)


def _enrolled(db: sqlite3.Connection, record: Record) -> None:
    db.execute("INSERT OR REPLACE INTO tokens VALUES (:slot, :name, :digest)", vars(record) | record.body)


def _revoked(db: sqlite3.Connection, record: Record) -> None:
    db.execute("DELETE FROM tokens WHERE slot = :slot AND name = :name", vars(record) | record.body)


_EFFECTS: dict[str, Callable[[sqlite3.Connection, Record], None]] = {
    "policy": _policy,
    "received": _received,
    "alias": _alias,
    "withdrawn": _withdrawn,
    "look": _look,
    "verdict": _verdict,
    "proof": _proof,
    "trial": _trial,
    "transition": _transition,
    "frozen": lambda db, record: _update(db, "slots", record.slot, frozen=record.body["reason"]),
    "resumed": lambda db, record: _update(db, "slots", record.slot, frozen=None, held=None),
    "held": lambda db, record: _update(
        db, "slots", record.slot, **dict.fromkeys(("frozen", "held"), record.body["reason"])
    ),
    "freed": lambda db, record: _update(db, "candidates", record.candidate, tree=None),
    "release": lambda db, record: _update(db, "slots", record.slot, release=record.body),
    "enrolled": _enrolled,
    "revoked": _revoked,
}

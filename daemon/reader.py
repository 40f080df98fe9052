"""Reads the ledger. It needs no daemon, and cannot write."""

import json
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from interlock.artifacts.errors import BadConfig, BadEnvironment
from interlock.controller.durable import is_there
from interlock.daemon.lifecycle import WAITING, State
from interlock.daemon.records import FORMAT_VERSION, GENESIS, Candidate, Record, SlotState


def require_known_format(db: sqlite3.Connection, path: Path) -> int:
    version: int = db.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT_VERSION:
        raise BadEnvironment(
            f"{path} has format {version}, and this Interlock reads up to {FORMAT_VERSION}; upgrade it"
        )
    return version


def storable(text: str) -> str:
    """A name from a file system or a command line may hold bytes that are not UTF-8, which SQLite refuses."""
    return text.encode(errors="replace").decode()


class Reader:
    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db
        db.row_factory = sqlite3.Row

    @classmethod
    def open(cls, path: Path) -> Self:
        if not is_there(path):
            raise BadEnvironment(f"there is no ledger at {path} yet; `interlock run` makes it")
        try:
            db = sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True, isolation_level=None)
            if require_known_format(db, path) == 0:
                raise BadEnvironment(f"the ledger at {path} is still being made; try again")
        except sqlite3.Error as error:
            raise BadEnvironment(f"cannot read {path}: {error}") from None
        return cls(db)

    def close(self) -> None:
        self.db.close()

    def head(self) -> tuple[int, str]:
        row = self.db.execute("SELECT seq, hash FROM records ORDER BY seq DESC LIMIT 1").fetchone()
        return (row["seq"], row["hash"]) if row else (0, GENESIS)

    def records(self, *, slot: str | None = None, candidate: str | None = None, after: int = 0) -> Iterator[Record]:
        filters = {name: value for name, value in (("slot", slot), ("candidate", candidate)) if value is not None}
        where = "".join(f" AND {name} = :{name}" for name in filters)
        rows = self.db.execute(
            f"SELECT * FROM records WHERE seq > :after{where} ORDER BY seq", filters | {"after": after}
        )
        return map(Record.from_row, rows)

    def get(self, candidate: str) -> Candidate | None:
        row = self.db.execute("SELECT * FROM candidates WHERE id = ?", [candidate]).fetchone()
        return Candidate.from_row(row) if row else None

    def find(self, text: str) -> Candidate:
        """By id, by four or more of its first characters, or by a name that only one candidate has."""
        if exact := self.get(text := storable(text)):
            return exact
        rows = self.db.execute(
            "SELECT * FROM candidates WHERE (length(:text) >= 4 AND substr(id, 1, length(:text)) = lower(:text))"
            " OR name = :text OR id IN (SELECT candidate FROM aliases WHERE name = :text) LIMIT 6",
            {"text": text},
        ).fetchall()
        if not rows:
            raise BadConfig(f"there is no candidate {text!r}; `interlock status` lists them")
        if len(rows) > 1:
            raise BadConfig(f"{text!r} could mean {', '.join(row['id'] for row in rows)}; give one of these ids")
        return Candidate.from_row(rows[0])

    def candidates(
        self, *states: State, slot: str | None = None, changed_before: float | None = None
    ) -> list[Candidate]:
        """In order of arrival. With `changed_before`, only those whose files are still stored."""
        query = f"SELECT * FROM candidates WHERE state IN ({', '.join('?' * len(states))})"
        filters = {"slot = ?": slot, "tree IS NOT NULL AND changed_at < ?": changed_before}
        used = {clause: value for clause, value in filters.items() if value is not None}
        rows = self.db.execute(f"{' AND '.join([query, *used])} ORDER BY received_seq", [*states, *used.values()])
        return [Candidate.from_row(row) for row in rows]

    def judged_otherwise(self, slot: str, basis: dict[str, Any]) -> list[Candidate]:
        """The waiting candidates, less those whose verdict has this very basis. Most cycles thus decode no verdict."""
        rows = self.db.execute(
            "SELECT * FROM candidates WHERE state IN (SELECT value FROM json_each(?)) AND slot = ?"
            " AND json_extract(verdict, '$.basis') IS NOT json(?) ORDER BY received_seq",
            [json.dumps(list(WAITING)), slot, json.dumps(basis, sort_keys=True)],
        )
        return [Candidate.from_row(row) for row in rows]

    def taken_out(self, like: Candidate) -> list[Candidate]:
        """The candidates with that one's model that were rejected or rolled back, or that failed on live traffic."""
        rows = self.db.execute(
            "SELECT * FROM candidates WHERE state = 'QUARANTINE' AND slot = ? AND (move != 'fail' OR trials != '{}')"
            " AND EXISTS (SELECT 1 FROM records WHERE candidate = id AND kind = 'verdict'"
            " AND (json_extract(body, '$.model.likeness') = ? OR json_extract(body, '$.model.identity') = ?))"
            " ORDER BY changed_seq",
            [like.slot, like.likeness, like.model["identity"]],
        )
        return [Candidate.from_row(row) for row in rows]

    def trees(self) -> dict[str, str]:
        """For each candidate whose files are stored, the digest of their list."""
        return dict(self.db.execute("SELECT id, tree FROM candidates WHERE tree IS NOT NULL"))

    def freed_at(self, candidate: str) -> int:
        """The last record at which retention freed this candidate's files, or 0."""
        query = "SELECT coalesce(max(seq), 0) FROM records WHERE candidate = ? AND kind = 'freed'"
        return int(self.db.execute(query, [candidate]).fetchone()[0])

    def listing(self) -> list[dict[str, Any]]:
        """A row per name under which a candidate came, in order of arrival."""
        columns = "id, slot, {}.name, state, reason, received_at, changed_at, received_seq"
        rows = self.db.execute(
            f"SELECT {columns.format('candidates')}, NULL AS same_as FROM candidates UNION ALL"
            f" SELECT {columns.format('aliases')}, candidates.name FROM aliases JOIN candidates ON id = candidate"
            " ORDER BY received_seq, same_as"
        )
        return [dict(row) for row in rows]

    def recent(self, slots: list[str], most: int, outside: bool = False) -> list[dict[str, Any]]:
        """The candidates in these slots, or outside them: first those in play, then the latest to have changed."""
        rows = self.db.execute(
            "SELECT id, name, state, reason, changed_at FROM candidates"
            " WHERE (slot IN (SELECT value FROM json_each(?))) != ?"
            " ORDER BY state != 'PROMOTED', state NOT IN ('SHADOW', 'CANARY'), state IN ('RETIRED', 'QUARANTINE'),"
            " changed_seq DESC LIMIT ?",
            [json.dumps(slots), outside, most],
        )
        return [dict(row) for row in rows]

    def latest(self, slot: str, most: int) -> list[Record]:
        rows = self.db.execute("SELECT * FROM records WHERE slot = ? ORDER BY seq DESC LIMIT ?", [slot, most])
        return [Record.from_row(row) for row in rows]

    def names(self, candidate: Candidate) -> list[str]:
        rows = self.db.execute("SELECT name FROM aliases WHERE candidate = ?", [candidate.id])
        return [candidate.name, *(row["name"] for row in rows)]

    def counts(self) -> dict[tuple[str, str], int]:
        rows = self.db.execute("SELECT slot, state, count(*) FROM candidates GROUP BY state, slot")
        return {(slot, state): count for slot, state, count in rows}

    def slots(self) -> list[SlotState]:
        return [SlotState.from_row(row) for row in self.db.execute("SELECT * FROM slots ORDER BY name")]

    def slot(self, name: str) -> SlotState:
        row = self.db.execute("SELECT * FROM slots WHERE name = ?", [name]).fetchone()
        if row is None:
            raise BadConfig(f"there is no slot {name!r}; the slots are {', '.join(each.name for each in self.slots())}")
        return SlotState.from_row(row)

    def looks(self, sealed: str) -> list[sqlite3.Row]:
        return self.db.execute("SELECT * FROM looks WHERE sealed = ? ORDER BY seq", [sealed]).fetchall()

    def certified_under(self, candidate: str) -> str | None:
        """The policy under which this candidate took a holdout's single look, if it did."""
        looks = [record.body for record in self.records(candidate=candidate) if record.kind == "look"]
        return next((look["certifies"] for look in reversed(looks) if look["certifies"]), None)

    def counterexamples(self, slot: str) -> list[list[float]]:
        rows = self.db.execute("SELECT row FROM counterexamples WHERE slot = ? ORDER BY seq DESC, row", [slot])
        return [json.loads(row["row"]) for row in rows]

    def token_holder(self, digest: str) -> tuple[str, str] | None:
        row = self.db.execute("SELECT slot, name FROM tokens WHERE digest = ?", [digest]).fetchone()
        return (row["slot"], row["name"]) if row else None

    def enrolled(self, slot: str) -> list[str]:
        return [row["name"] for row in self.db.execute("SELECT name FROM tokens WHERE slot = ? ORDER BY name", [slot])]

    def arrivals(self) -> dict[tuple[str, str], str]:
        """The fingerprint under which each inbox entry was last taken."""
        rows = self.db.execute("SELECT slot, name, fingerprint FROM arrivals")
        return {(slot, name): fingerprint for slot, name, fingerprint in rows}

    def arrivals_of(self, candidate: str) -> list[tuple[str, str]]:
        rows = self.db.execute("SELECT slot, name FROM arrivals WHERE candidate = ?", [candidate])
        return [(slot, name) for slot, name in rows]

    def notes(self, topic: str) -> dict[tuple[str, str], Any]:
        rows = self.db.execute("SELECT slot, key, body FROM notes WHERE topic = ? ORDER BY slot, key", [topic])
        return {(slot, key): json.loads(body) for slot, key, body in rows}

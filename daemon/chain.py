"""Derives the present again from the records, to find a ledger that something other than the daemon has changed."""

import json
import sqlite3
from collections.abc import Iterator

from interlock.artifacts.errors import Refused
from interlock.daemon import projection
from interlock.daemon.records import GENESIS, Record

# Any other candidate is out of play and has never had authority, so nothing that is released rests on its records.
_IN_PLAY = """SELECT id FROM candidates WHERE state NOT IN ('QUARANTINE', 'RETIRED')
    UNION SELECT candidate FROM records WHERE kind = 'transition' AND body LIKE '%"to": "PROMOTED"%' UNION SELECT ''"""


class BrokenChain(Exception):
    """The records themselves are not as they were written."""


def derive(db: sqlite3.Connection, into: sqlite3.Connection, where: str = "true") -> None:
    """Applies the records of `db` to the empty tables of `into`. Raises BrokenChain."""
    rows = db.execute(
        "SELECT this.*, last.hash AS previous FROM records AS this LEFT JOIN records AS last ON last.seq = this.seq - 1"
        f" WHERE {where} ORDER BY this.seq"
    )
    for row in rows:
        fields = dict(row)
        previous, seq = fields.pop("previous"), fields["seq"]
        if previous is None and seq != 1:
            kept = db.execute("SELECT coalesce(max(seq), 0) FROM records WHERE seq < ?", [seq]).fetchone()[0]
            raise BrokenChain(f"records {kept + 1} to {seq - 1} were removed")
        try:
            record = Record(**fields | {"body": json.loads(fields["body"])})
            if record.hash != record.link(previous or GENESIS):
                raise BrokenChain(f"record {seq} was edited: its hash does not match")
            projection.apply(into, record)
        except (Refused, LookupError, TypeError, ValueError, sqlite3.IntegrityError) as error:
            raise BrokenChain(f"record {seq} cannot follow the records before it: {error}") from None


def differences(db: sqlite3.Connection, empty: sqlite3.Connection) -> Iterator[str]:
    """Of every record and every table. `empty` is a new ledger to work in."""
    derive(db, empty)
    yield from _unlike(db, empty, dict.fromkeys(projection.TABLES, "true"))


def differences_in_play(db: sqlite3.Connection, empty: sqlite3.Connection) -> Iterator[str]:
    """Only of what decides who has authority, which is quick however long the past is."""
    ids = [row[0] for row in db.execute(_IN_PLAY)]
    listed = ", ".join(db.execute("SELECT quote(?)", [each]).fetchone()[0] for each in ids)
    derive(db, empty, f"this.candidate IN ({listed})")
    yield from _unlike(db, empty, {"candidates": f"id IN ({listed})", "slots": "true", "tokens": "true"})
    counts = "SELECT (SELECT count(*) FROM looks), (SELECT count(*) FROM records WHERE kind = 'look')"
    if len(set(db.execute(counts).fetchone())) > 1:
        yield "the table of looks does not follow from the records"


def _unlike(db: sqlite3.Connection, derived: sqlite3.Connection, parts: dict[str, str]) -> Iterator[str]:
    for table, where in parts.items():
        query = f"SELECT * FROM {table} WHERE {where}"
        stored, expected = (set(map(tuple, each.execute(query))) for each in (db, derived))
        if differing := stored ^ expected:
            yield f"the table of {table} does not follow from the records, at {min(str(row[0]) for row in differing)}"

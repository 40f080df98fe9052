"""Checks that the ledger, the store and the signed releases still agree. It only reads.

Whoever can write the state folder can rewrite the whole chain, but cannot sign it: each release carries the head of
the ledger, and so pins every record before it.
"""

import contextlib
import json
import os
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from interlock.artifacts.errors import BadEnvironment
from interlock.artifacts.keys import load_keys
from interlock.artifacts.releases import published_release, published_roots
from interlock.controller.release import Release
from interlock.daemon import chain
from interlock.daemon.holdings import holdings
from interlock.daemon.ledger import empty_ledger
from interlock.daemon.reader import Reader
from interlock.daemon.state import StateFolder


@dataclass(frozen=True)
class Audit:
    """`unchecked` is what this user may not read."""

    records: int
    files: int
    signed_through: int
    problems: list[str]
    unchecked: list[str]


def audit(state: StateFolder, keys_folder: Path) -> Audit:
    unchecked: list[str] = []
    # The releases are read first: a live daemon records each before it publishes it.
    releases = _releases(state, keys_folder, unchecked)
    reader = Reader.open(state.ledger)
    try:
        reader.db.execute("BEGIN")
        problems = [*_chain(reader), *(each for item in releases.items() for each in _against_release(reader, *item))]
        files = 0 if problems else _files(reader, state, problems, unchecked)
        signed = max((release.ledger_sequence for release in releases.values() if release), default=0)
        return Audit(reader.head()[0], files, signed, problems, unchecked)
    except (sqlite3.DatabaseError, json.JSONDecodeError) as error:
        return Audit(0, 0, 0, [f"the ledger is damaged: {error}"], unchecked)
    finally:
        reader.close()


def _releases(state: StateFolder, keys_folder: Path, unchecked: list[str]) -> dict[str, Release | None]:
    try:
        roots = load_keys(keys_folder).roots
    except BadEnvironment as error:
        roots = ()
        unchecked.append(f"the releases were checked against their own root, not the site's keys: {error}")
    slots = [path.parts[-3] for path in state.releases.glob("*/metadata/timestamp.json")]
    return {
        slot: published_release(state.releases, slot, roots or published_roots(state.releases, slot)) for slot in slots
    }


def _chain(reader: Reader) -> Iterator[str]:
    try:
        with contextlib.closing(empty_ledger()) as empty:
            yield from chain.differences(reader.db, empty)
    except chain.BrokenChain as error:
        yield str(error)


def _against_release(reader: Reader, slot: str, release: Release | None) -> Iterator[str]:
    if release is None:
        yield f"the published release of {slot} is damaged, or is not signed by this site"
        return
    record = next(reader.records(after=release.ledger_sequence - 1), None)
    if record is None or reader.head()[0] == release.ledger_sequence:
        yield f"the ledger was cut short: it lacks release {release.serial} of {slot}, which is signed"
    elif (record.seq, record.hash) != (release.ledger_sequence, release.ledger_hash):
        yield f"the ledger was rewritten: release {release.serial} of {slot} signed another record {record.seq}"


def _files(reader: Reader, state: StateFolder, problems: list[str], unchecked: list[str]) -> int:
    held, count = holdings(reader, state.store), 0
    for store, names in ((state.store, held.store), (state.sealed, held.sealed)):
        if not os.access(store.folder.parent, os.X_OK):
            unchecked.append(f"{len(names)} sealed tables, which only the service's own user may read")
            continue
        store.require_known_format()
        count += len(names)
        problems += [
            f"{what}, {digest[:12]}, {problem}; copy {store.path(digest).relative_to(state.root)} from a backup"
            for digest, what in names.items()
            if (problem := store.problem(digest))
        ]
    return count

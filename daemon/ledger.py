"""The ledger's one writer.

A record and its effect on the present are committed together, and are on the disk before anyone is told. Files that
a record names are in the store before it is written.
"""

import contextlib
import ctypes
import fcntl
import json
import logging
import os
import sqlite3
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from interlock.artifacts.errors import BadEnvironment
from interlock.controller.durable import is_there, sync_folder
from interlock.daemon import chain, projection
from interlock.daemon.lifecycle import Move, after
from interlock.daemon.reader import Reader, require_known_format, storable
from interlock.daemon.records import FORMAT_VERSION, Candidate, Record

log = logging.getLogger("interlock")

DAEMON = "interlock"
FROM_A_BACKUP = "move the state folder aside, and run `interlock restore` on the last backup"


def migrate(db: sqlite3.Connection, version: int) -> None:
    """`migrations/N.sql` takes format N - 1 to N, wholly or not at all. Records are never rewritten."""
    for step in range(version + 1, FORMAT_VERSION + 1):
        script = files("interlock.daemon").joinpath("migrations", f"{step}.sql").read_text(encoding="utf-8")
        db.executescript(f"BEGIN; {script}; PRAGMA user_version = {step}; COMMIT;")


def empty_ledger() -> sqlite3.Connection:
    db = sqlite3.connect(":memory:", isolation_level=None)
    db.row_factory = sqlite3.Row
    migrate(db, 0)
    return db


class Ledger(Reader):
    """`listeners` hear of each record after it is committed."""

    def __init__(self, path: Path, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.listeners: list[Callable[[Record], None]] = []
        self._uncommitted: list[Record] = []
        self._trusted_version: int | None = None
        self._lock = _lock(path.parent)
        try:
            if is_there(path.with_name(f"{path.name}-wal")):
                _sync_file_system(self._lock)
            super().__init__(sqlite3.connect(path, isolation_level=None, timeout=30))
            version = require_known_format(self.db, path)
            self.db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
            migrate(self.db, version)
            self.head()  # makes the log's file, whose name SQLite syncs without heeding an error
            sync_folder(path.parent)
            with self.transaction():  # undoes what was edited while the daemon was down
                pass
        except BaseException as error:
            os.close(self._lock)
            if type(error) is sqlite3.DatabaseError:  # its subclasses are faults of the disk, or ours
                raise BadEnvironment(f"{path} is damaged ({error}); {FROM_A_BACKUP}") from None
            raise

    def close(self) -> None:
        # A reader who cannot write to the folder can open a WAL database only while its side files exist.
        with contextlib.suppress(sqlite3.OperationalError):
            self.db.executescript("PRAGMA busy_timeout = 200; PRAGMA journal_mode = DELETE;")
        super().close()
        os.close(self._lock)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """All or nothing. Inner uses join the outermost."""
        if self.db.in_transaction:
            yield
            return
        self.db.execute("BEGIN IMMEDIATE")
        try:
            # SQLite changes this number when any other connection commits.
            version = self.db.execute("PRAGMA data_version").fetchone()[0]
            if version != self._trusted_version:
                self._undo_edits()
                self.db.execute("COMMIT")
                self._trusted_version = version
                self.db.execute("BEGIN IMMEDIATE")
            yield
            self.db.execute("COMMIT")
        finally:
            committed, self._uncommitted = self._uncommitted, []
            self.db.rollback()
        for record in committed:
            for listener in self.listeners:
                listener(record)

    def _undo_edits(self) -> None:
        """The records are the truth. Tables that differ from them are derived again, and broken records stop all."""
        try:
            with contextlib.closing(empty_ledger()) as empty:
                difference = next(chain.differences_in_play(self.db, empty), None)
            if difference:
                for table in projection.TABLES:
                    self.db.execute(f"DELETE FROM {table}")
                chain.derive(self.db, self.db)
                log.warning("site: the ledger was edited, and the edit is undone: %s", difference)
        except chain.BrokenChain as error:
            raise BadEnvironment(f"the ledger cannot be trusted, as {error}; {FROM_A_BACKUP}") from None

    def append(self, kind: str, slot: str, body: dict[str, Any], candidate: str = "", actor: str = DAEMON) -> Record:
        text = storable(json.dumps(body, sort_keys=True, allow_nan=False, ensure_ascii=False))
        with self.transaction():
            seq, previous = self.head()
            record = Record(seq + 1, float(self.clock()), kind, slot, candidate, actor, json.loads(text))
            record = replace(record, hash=record.link(previous))
            projection.apply(self.db, record)
            self.db.execute(
                "INSERT INTO records VALUES (:seq, :at, :kind, :slot, :candidate, :actor, :body, :hash)",
                vars(record) | {"body": text},
            )
            self._uncommitted.append(record)
        return record

    def move(self, candidate: Candidate, move: Move, reason: str, actor: str = DAEMON, **extra: Any) -> Candidate:
        """Returns the candidate as it is afterwards."""
        before = self.find(candidate.id)
        body = {"name": before.name, "move": move, "from": before.state, "to": after(before.state, move)}
        self.append("transition", before.slot, body | {"reason": reason} | extra, before.id, actor)
        return self.find(before.id)

    def remember_arrival(self, slot: str, name: str, fingerprint: str, candidate: str) -> None:
        self.db.execute("INSERT OR REPLACE INTO arrivals VALUES (?, ?, ?, ?)", [slot, name, fingerprint, candidate])

    def forget_arrival(self, slot: str, name: str) -> None:
        self.db.execute("DELETE FROM arrivals WHERE slot = ? AND name = ?", [slot, name])

    def write_notes(self, changes: dict[tuple[str, str, str], Any]) -> None:
        """None removes a note."""
        with self.transaction():
            for key, body in changes.items():
                if body is None:
                    self.db.execute("DELETE FROM notes WHERE topic = ? AND slot = ? AND key = ?", key)
                else:
                    self.db.execute("INSERT OR REPLACE INTO notes VALUES (?, ?, ?, ?)", [*key, json.dumps(body)])


def _sync_file_system(descriptor: int) -> None:
    """What a killed daemon had not synced can still be read. It is made safe before anything is built on it."""
    if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _lock(folder: Path) -> int:
    descriptor = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise BadEnvironment(f"another daemon is running on {folder}") from None
    return descriptor

"""Copies the state folder while the daemon runs, and puts a copy back.

The ledger is copied first, and stored files never change, so the copy has every file that its ledger names. Published
releases are left out: they follow from the ledger, and an old one must not be served again by accident.
"""

import contextlib
import os
import shutil
import sqlite3
import time
from pathlib import Path

from interlock.artifacts.errors import BadConfig, BadEnvironment
from interlock.controller.durable import PARTIAL_PREFIX, is_there, sync_folder
from interlock.daemon.audit import audit
from interlock.daemon.ledger import DAEMON, Ledger
from interlock.daemon.reader import Reader
from interlock.daemon.state import StateFolder

_LEFT_OUT = (f"{PARTIAL_PREFIX}*", "ledger.sqlite*", "lock", "control.sock", "releases", "scratch", "tables", "reserve")
_UNFINISHED = "ledger.sqlite.unfinished"


def back_up(state: StateFolder, target: Path) -> int:
    """Returns the number of records. A backup has a ledger only once it is whole."""
    copy = StateFolder(target)
    _require_empty(target)
    target.mkdir(mode=0o700, parents=True, exist_ok=True)
    target.chmod(0o700)
    _copy(state, copy)
    _hold(copy, "the state is a backup", DAEMON)  # in case it is ever moved into place by hand
    _finish(copy)
    return _verified(copy, f"{target} was written, but")


def restore(source: Path, state: StateFolder, actor: str) -> list[str]:
    """Returns the slots. Each publishes nothing until it is resumed, as the backup may predate a rollback."""
    backup = StateFolder(source)
    if not is_there(backup.ledger):
        raise BadConfig(f"{source} is not a finished backup")
    _verified(backup, f"{source} is not restored, as")
    _require_empty(state.root)
    state.create()
    _copy(backup, state)
    slots = _hold(state, "the state was restored from a backup", actor)
    _finish(state)
    return slots


def _hold(state: StateFolder, reason: str, actor: str) -> list[str]:
    with contextlib.closing(Ledger(state.root / _UNFINISHED, time.time)) as ledger:
        slots = [slot.name for slot in ledger.slots()]
        for slot in slots:
            ledger.append("held", slot, {"reason": reason}, actor=actor)
    return slots


def _require_empty(folder: Path) -> None:
    """An installation leaves a link to the keys and an empty `releases`."""
    entries = [entry for entry in folder.glob("*") if not entry.is_symlink()]
    if any(entry.name != "releases" or any(entry.iterdir()) for entry in entries):
        raise BadConfig(f"{folder} is not empty; move what it holds out of the way first")


def _copy(source: StateFolder, target: StateFolder) -> None:
    with (
        contextlib.closing(Reader.open(source.ledger)) as reader,
        contextlib.closing(sqlite3.connect(target.root / _UNFINISHED)) as copy,
    ):
        reader.db.backup(copy)
        copy.execute("PRAGMA journal_mode = DELETE")
    own = shutil.ignore_patterns(*_LEFT_OUT)

    def left_out(folder: str, names: list[str]) -> set[str]:
        # Deeper down, a slot may have one of these names.
        if Path(folder) not in (source.root, source.sealed.folder.parent):
            return {name for name in names if name.startswith(PARTIAL_PREFIX)}
        return own(folder, names) | {name for name in names if Path(folder, name).is_symlink()}  # keys kept elsewhere

    mode = target.root.stat().st_mode
    try:
        shutil.copytree(source.root, target.root, ignore=left_out, copy_function=_copy_file, dirs_exist_ok=True)
    except shutil.Error as error:
        raise BadEnvironment(f"{error.args[0][0][2]}; run this as the service's own user") from None
    finally:
        target.root.chmod(mode)


def _copy_file(source: str, target: str) -> None:
    with contextlib.suppress(FileNotFoundError):  # pruned meanwhile; the audit tells if it mattered
        shutil.copy2(source, target)


def _finish(state: StateFolder) -> None:
    os.sync()
    (state.root / _UNFINISHED).replace(state.ledger)
    sync_folder(state.root)


def _verified(state: StateFolder, lead: str) -> int:
    result = audit(state, state.keys)
    if result.problems:
        raise BadEnvironment(f"{lead} it fails its audit: {result.problems[0]}")
    return result.records

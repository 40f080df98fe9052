"""Writes that survive a power cut: write aside, fsync, rename, fsync the folder."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

PARTIAL_PREFIX = ".partial-"


def is_there(path: Path) -> bool:
    """`Path.exists` also says no where the disk fails or a folder is closed, and then keys or state seem to be gone."""
    try:
        path.stat()
    except FileNotFoundError, NotADirectoryError, ValueError:
        return False
    return True


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    """Makes `folder` and its missing parents, durably. One that cannot be synced goes, or a retry would trust it."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        try:
            sync_folder(folder.parent)
        except OSError:
            with contextlib.suppress(OSError):
                folder.rmdir()
            raise


@contextlib.contextmanager
def partial_path(folder: Path) -> Iterator[Path]:
    """A fresh name to write under. Whatever is still there afterwards is removed."""
    path = folder / f"{PARTIAL_PREFIX}{secrets.token_hex(8)}"
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes, mode: int = 0o666) -> None:
    """After a crash, `path` holds all of the old content or all of the new. The umask applies to `mode`."""
    make_folder(path.parent)
    with partial_path(path.parent) as partial:
        with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    sync_folder(path.parent)

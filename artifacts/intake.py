"""Reads a candidate from a place that its author can still write to.

Everything is opened relative to a held folder and without following links, so a link swapped in at any moment
cannot make us read the holdout or a key on the author's behalf.
"""

import contextlib
import errno
import fcntl
import hashlib
import os
import shutil
import signal
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from interlock.artifacts import archive
from interlock.artifacts.errors import BadCandidate, Incomplete

MAX_FILES = 10_000
MAX_BYTES = 8 << 30
MAX_DEPTH = 32
EXTERNAL_DATA = ".data"

_CLUTTER = {".git", ".venv", "__pycache__", ".ipynb_checkpoints", ".DS_Store", "Thumbs.db"}


@dataclass(frozen=True)
class Entry:
    """A regular file of a candidate. `path` is where it goes in a private copy."""

    path: str
    folder: int
    name: str
    status: os.stat_result

    def open(self) -> BinaryIO:
        try:
            file = os.fdopen(os.open(self.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=self.folder), "rb")
        except OSError as error:
            raise _explain(self.path, error) from None
        if not os.path.samestat(os.fstat(file.fileno()), self.status):
            file.close()
            raise Incomplete("export.changing", f"{self.path} was replaced while it was read")
        return file


def walk(parent: int, name: str) -> Iterator[Entry]:
    """The files of the candidate `name` in the open folder `parent`. An entry is valid until the next is taken.

    A folder's files go under `candidate/`. A lone file becomes `candidate<suffix>`, so that its name is no part of
    its identity; the external data of a lone ONNX file comes along, under the name by which the file refers to it.
    """
    count = size = 0
    for entry in _top(parent, name):
        count, size = count + 1, size + entry.status.st_size
        if count > MAX_FILES or size > MAX_BYTES:
            limits = f"{MAX_FILES} files and {MAX_BYTES >> 30} GiB"
            raise BadCandidate("export.too_large", f"a candidate may hold {limits}; leave out data sets and logs")
        yield entry


def _top(parent: int, name: str) -> Iterator[Entry]:
    if stat.S_ISDIR(_status(parent, name).st_mode):
        yield from _below(parent, name, "candidate")
        return
    suffix = next(filter(name.lower().endswith, archive.SUFFIXES), PurePosixPath(name).suffix.lower())
    yield from _below(parent, name, f"candidate{suffix}")
    if suffix == ".onnx" and os.access(name + EXTERNAL_DATA, os.F_OK, dir_fd=parent, follow_symlinks=False):
        yield from _below(parent, name + EXTERNAL_DATA, name + EXTERNAL_DATA)


def _below(parent: int, name: str, path: str) -> Iterator[Entry]:
    status = _status(parent, name)
    shown = path.partition("/")[2] or name
    if path != path.encode(errors="replace").decode():
        raise BadCandidate("export.file_name", f"the name {shown!a} is not UTF-8; rename it")
    if stat.S_ISREG(status.st_mode):
        yield Entry(path, parent, name, status)
    elif not stat.S_ISDIR(status.st_mode):
        kind = "a symbolic link" if stat.S_ISLNK(status.st_mode) else "a pipe, socket or device"
        raise BadCandidate("export.not_a_file", f"{shown} is {kind}; copy the file itself (cp -rL)")
    elif path.count("/") > MAX_DEPTH:
        raise BadCandidate("export.too_large", f"folders are nested more than {MAX_DEPTH} deep")
    else:
        try:
            folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        except OSError as error:
            raise _explain(shown, error) from None
        try:
            for child in sorted(set(os.listdir(folder)) - _CLUTTER):  # noqa: PTH208 (a descriptor)
                yield from _below(folder, child, f"{path}/{child}")
        finally:
            os.close(folder)


def _status(parent: int, name: str) -> os.stat_result:
    try:
        return os.stat(name, dir_fd=parent, follow_symlinks=False)
    except OSError as error:
        raise _explain(name, error) from None


def _explain(name: str, error: OSError) -> Exception:
    if error.errno == errno.EACCES:
        return Incomplete("export.unreadable", f"Interlock may not read {name}; run chmod -R g+rX on the candidate")
    if error.errno in (errno.ENOENT, errno.ELOOP, errno.ENOTDIR):
        return Incomplete("export.changing", f"{name} went away while it was read")
    return error


def fingerprint(parent: int, name: str) -> str:
    """Changes whenever the candidate does, even where a tool restores the modification time. Reads no content."""
    digest = hashlib.sha256()
    try:
        for entry in walk(parent, name):
            status = entry.status
            digest.update(ascii((entry.path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    except BadCandidate as error:
        digest.update(ascii(error.message).encode())
    return digest.hexdigest()


def being_written(file: BinaryIO) -> bool:
    """True if the kernel knows that a writer holds the file open, or that part of it was never written."""
    descriptor = file.fileno()
    size = os.fstat(descriptor).st_size
    hole = os.lseek(descriptor, 0, os.SEEK_HOLE) if size else 0
    os.lseek(descriptor, 0, os.SEEK_SET)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # a broken lease would otherwise kill us with SIGIO
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:  # only the file's owner may ask
        return error.errno == errno.EAGAIN or hole < size
    return hole < size


@contextlib.contextmanager
def open_folder(path: Path | str, parent: int | None = None) -> Iterator[int]:
    """Below a `parent`, links are not followed."""
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | (0 if parent is None else os.O_NOFOLLOW), dir_fd=parent)
    try:
        yield folder
    finally:
        os.close(folder)


def walk_own(source: Path) -> Iterator[Entry]:
    """A candidate named on the command line. The name itself may be a link, as it is read with the user's rights."""
    source = source.resolve(strict=True)
    with open_folder(source.parent) as parent:
        yield from walk(parent, source.name)


def name_of(source: Path) -> str:
    """Of a candidate named on the command line, where it may be `.` or `..`. A link keeps its own name."""
    return source.name if source.name not in ("", "..") else source.resolve().name


def copy_candidate(source: Path, into: Path) -> Path:
    """Makes a private copy in the folder `into`, and returns what to export."""
    paths = []
    for entry in walk_own(source):
        paths.append(entry.path)
        (into / entry.path).parent.mkdir(parents=True, exist_ok=True)
        with entry.open() as original, (into / entry.path).open("wb") as copy:
            shutil.copyfileobj(original, copy)
    return root_of(paths, into)


def root_of(paths: list[str], folder: Path) -> Path:
    """The folder or lone file that the copied `paths` make up. An empty candidate is an empty folder."""
    own = [path for path in paths if not path.endswith(".onnx" + EXTERNAL_DATA)] or paths
    root = folder / (own[0].partition("/")[0] if own else "candidate")
    if not paths:
        root.mkdir(parents=True)
    return root

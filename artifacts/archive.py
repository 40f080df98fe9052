"""Unpacks a candidate that arrived as a .zip or a .tar.gz. Only plain files inside its own folder are written."""

import errno
import lzma
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from interlock.artifacts.errors import BadCandidate, Incomplete

MAX_BYTES = 2 << 30
MAX_FILES = 10_000
MAX_DEPTH = 24
SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")

_Member = tuple[str, int, IO[bytes] | None]  # a folder has no content


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES)


def is_clutter(name: str) -> bool:
    """What file managers and tools leave beside a candidate's own files."""
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")


def unpack(archive: Path, folder: Path) -> Path:
    folder.mkdir()
    room = MAX_BYTES
    try:
        members = _zip_members(archive) if archive.suffix.lower() == ".zip" else _tar_members(archive)
        for count, (name, size, content) in enumerate(members):
            if (room := room - size) < 0 or count >= MAX_FILES:
                raise _refused(archive, f"unpacks to more than {MAX_BYTES >> 30} GiB or {MAX_FILES} files")
            _write(archive, folder, name, content)
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, ValueError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise Incomplete("export.cut_short", f"{archive.name} is cut short or is not an archive: {error}") from None
    except RuntimeError as error:  # a password, or an unknown compression
        raise _refused(archive, f"cannot be unpacked: {error}") from None
    return folder


def _write(archive: Path, folder: Path, name: str, content: IO[bytes] | None) -> None:
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts:
        raise _refused(archive, f"holds {name[:200]!r}, a path that leaves its folder")
    if len(path.parts) > MAX_DEPTH:
        raise _refused(archive, f"has folders more than {MAX_DEPTH} deep")
    target = folder / path
    try:
        (target.parent if content else target).mkdir(parents=True, exist_ok=True)
        if content:
            with content, target.open("xb") as file:
                shutil.copyfileobj(content, file)
    except OSError as error:
        if error.errno not in (errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG):
            raise
        raise _refused(archive, f"holds {name[:200]!r}, a name that is used twice or is too long") from None


def _zip_members(archive: Path) -> Iterator[_Member]:
    with zipfile.ZipFile(archive) as opened:
        for member in opened.infolist():
            if stat.S_IFMT(member.external_attr >> 16) not in (0, stat.S_IFREG, stat.S_IFDIR):
                raise _not_plain(archive, member.filename)
            is_folder = member.filename.endswith(("/", "\\"))
            yield member.filename, member.file_size, None if is_folder else opened.open(member)


class _Header(tarfile.TarInfo):
    def _proc_member(self, opened: tarfile.TarFile) -> tarfile.TarInfo:
        """tarfile reads a long name or an extended header whole, whatever size it claims."""
        if not self.isreg() and self.size > 1 << 20:
            raise RuntimeError("a header is larger than 1 MiB")
        return super()._proc_member(opened)  # type: ignore[misc, no-any-return]


def _tar_members(archive: Path) -> Iterator[_Member]:
    with tarfile.open(archive, tarinfo=_Header) as opened:
        for member in opened:
            if not (member.isfile() or member.isdir()):
                raise _not_plain(archive, member.name)
            yield member.name, member.size, opened.extractfile(member)
        # tarfile stops quietly at a missing header. Reading on also makes gzip test its checksum.
        if opened.fileobj is None or len(opened.fileobj.read(1 << 20)) < tarfile.BLOCKSIZE:
            raise EOFError("its end marker is missing")


def _not_plain(archive: Path, name: str) -> BadCandidate:
    return _refused(archive, f"holds {name[:200]!r}, which is a link or a special file; pack the file itself")


def _refused(archive: Path, why: str) -> BadCandidate:
    return BadCandidate("export.archive", f"{archive.name} {why}")

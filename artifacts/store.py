"""Files named by their SHA-256. A name appears only once its content is whole and on the disk."""

import hashlib
import io
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from interlock.artifacts.errors import BadEnvironment
from interlock.controller.digests import canonical, sha256
from interlock.controller.durable import (
    PARTIAL_PREFIX,
    is_there,
    make_folder,
    partial_path,
    sync_folder,
    write_atomically,
)
from interlock.controller.reserve import out_of_room

FORMAT = 1


def digest_of(value: Any) -> str:
    return sha256(canonical(value))


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Store:
    folder: Path

    def claim(self) -> None:
        """Marks a new store with its format, and refuses one that a later version wrote."""
        marker = self.folder / "format"
        if not is_there(marker):
            write_atomically(marker, b"%d\n" % FORMAT)
        self.require_known_format()

    def require_known_format(self) -> None:
        marker = self.folder / "format"
        if is_there(marker) and (found := marker.read_text(encoding="ascii", errors="replace").strip()) != str(FORMAT):
            raise BadEnvironment(f"{self.folder} has format {found}, and this Interlock reads {FORMAT}; upgrade it")

    def path(self, digest: str) -> Path:
        if not re.fullmatch(r"[0-9a-f]{64}", digest):
            raise ValueError(f"{digest!r} is not a SHA-256 digest")
        return self.folder / digest[:2] / digest

    def put(self, source: bytes | IO[bytes]) -> str:
        """Putting a file again mends a damaged copy, and needs no room if the copy is sound."""
        stream = io.BytesIO(source) if isinstance(source, bytes) else source
        start = stream.tell()
        try:
            return self._copy(stream)
        except OSError as error:
            if not out_of_room(error):
                raise
            stream.seek(start)
            digest = hashlib.sha256()
            while chunk := stream.read(1 << 20):
                digest.update(chunk)
            if self.problem(digest.hexdigest()):
                raise
            return self._keep(self.path(digest.hexdigest()))

    def _copy(self, stream: IO[bytes]) -> str:
        digest = hashlib.sha256()
        with partial_path(self.folder) as partial, partial.open("xb") as file:
            while chunk := stream.read(1 << 20):
                digest.update(chunk)
                file.write(chunk)
            target = self.path(digest.hexdigest())
            if self.problem(target.name):
                file.flush()
                os.fchmod(file.fileno(), 0o440)
                os.fsync(file.fileno())
                make_folder(target.parent)
                partial.replace(target)
        return self._keep(target)

    def _keep(self, target: Path) -> str:
        os.utime(target)  # retention spares what was put lately, as a record may be about to name it
        sync_folder(target.parent)
        return target.name

    def put_json(self, value: Any) -> str:
        return self.put(canonical(value))

    def get(self, digest: str) -> bytes:
        try:
            content = self.path(digest).read_bytes()
        except OSError as error:
            raise BadEnvironment(f"stored file {digest[:12]} cannot be read: {error.strerror}") from None
        if sha256(content) != digest:
            raise BadEnvironment(f"stored file {digest[:12]} is damaged; `interlock audit` says how to mend it")
        return content

    def get_json(self, digest: str) -> Any:
        return json.loads(self.get(digest))

    def problem(self, digest: str) -> str | None:
        try:
            return None if file_digest(self.path(digest)) == digest else "is damaged"
        except FileNotFoundError:
            return "is missing"

    def digests(self) -> Iterator[str]:
        return (path.name for path in self.folder.glob("??/*"))

    def sweep(self) -> None:
        """Removes what a crash left half written. Only for when nothing else is writing."""
        for path in self.folder.glob(f"{PARTIAL_PREFIX}*"):
            path.unlink()

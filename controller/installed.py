"""What is on the machine, and how it changes.

`current` is a link to a folder that is whole before the link names it. The limits, the model, the earlier models and
any hold are all in that folder's manifest, so a crash at any write leaves the old state or the new.
"""

import contextlib
import fcntl
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from interlock.controller.digests import sha256
from interlock.controller.durable import make_folder, partial_path, sync_folder, write_atomically
from interlock.controller.manifest import describe_gate, gate_for
from interlock.controller.release import FORMAT, MODEL_FILES, Entry, Refused, Release
from interlock.controller.reserve import Reserve

MANIFEST_FILE = "manifest.json"
KEPT_MODELS = 3
RESERVE_BYTES = 1 << 20

Stamp = tuple[int, int] | None


@dataclass(frozen=True)
class Installed:
    """`release` gives the limits. `model` is what may act under them, and `problem` says why that is not the release's.

    `earlier` are the models to go back to, the latest first. `held` names those that were reverted here.
    """

    release: Release
    model: Entry | None = None
    canary: bool = False
    earlier: tuple[Entry, ...] = ()
    held: tuple[str, ...] = ()
    problem: str = ""
    latency: float | None = field(default=None, compare=False)

    def lineage(self, release: Release) -> list[Entry]:
        """The models that have had authority here and still may under `release`, the latest first."""
        if release.model is None:
            return []
        entries = [*([] if self.model is None or self.canary else [self.model]), *self.earlier]
        ids = [entry.id for entry in entries]
        if release.model.id in ids:  # a rollback: what came after its target does not return
            entries = entries[ids.index(release.model.id) :]
        return [entry for entry in entries if self.allows(entry, release)]

    def has_seen_withdrawn(self, entry: Entry) -> bool:
        """True unless the model has been given authority anew, in a record after the one that withdrew it."""
        granted = entry.evidence.get("granted")
        return entry.id in self.release.withdrawn and granted is not None and granted <= self.release.ledger_sequence

    def allows(self, entry: Entry, release: Release) -> bool:
        fits = entry.shape == release.signature.shape
        return fits and entry.id not in release.withdrawn and entry.identity not in self.held


class Unsaved(OSError):
    """`installed` should be in force, and `current` could not be switched to it. It is still at `stamp`."""

    def __init__(self, installed: Installed, stamp: Stamp, cause: OSError) -> None:
        super().__init__(f"release {installed.release.serial} is not on the disk: {cause.strerror or cause}")
        self.installed, self.stamp = installed, stamp


class Shelf:
    """The files beside controller.yaml."""

    def __init__(self, folder: Path) -> None:
        self.current = folder / "current"
        self._versions = folder / "installed"
        self._files = folder / "models"
        self.reserve = Reserve(folder, RESERVE_BYTES)

    def stamp(self) -> Stamp:
        """Changes whenever `current` does."""
        try:
            status = (self.current / MANIFEST_FILE).stat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_mtime_ns

    def read(self) -> Installed | None:
        path = self.current / MANIFEST_FILE
        try:
            manifest = json.loads(path.read_bytes())
            state, model = manifest["state"], manifest["model"] and Entry.from_json(manifest["model"])
            return Installed(
                Release.from_json(state["release"]),
                model,
                manifest["canary"],
                tuple(map(Entry.from_json, state["earlier"])),
                tuple(state["held"]),
                state["problem"],
                state["latency"],
            )
        except FileNotFoundError:
            return None
        except LookupError, TypeError, ValueError:
            raise Refused(f"{path} is damaged; the next pull writes it again") from None

    def content(self, digest: str) -> bytes | None:
        """The file with this SHA-256, if a sound copy is here."""
        copies = (self._files / digest, *(self.current / name for name in MODEL_FILES))
        return next((content for path in copies if (content := _sound(path, digest)) is not None), None)

    def intact(self, entry: Entry | None) -> bool:
        """Whether `current` holds this model's files."""
        files = zip(MODEL_FILES, entry.files, strict=True) if entry else ()
        return all(_sound(self.current / name, digest) is not None for name, digest in files)

    def store(self, model: Entry) -> None:
        """Puts a model's files on the shelf, where they are not yet in use. Raises OSError."""
        with locked(self._versions):
            self._store(model)

    def commit(self, installed: Installed, since: Stamp) -> Stamp:
        """Switches `current` and gives the new stamp, or None if another process came first. The model has bytes."""
        with locked(self._versions):
            if self.stamp() != since:
                return None
            before = self.current.resolve().name
            folder = self.reserve.urgently(lambda: self._switch(installed))
            with contextlib.suppress(OSError):  # the next commit clears up
                self._prune(installed, {folder.name, before})
            return self.stamp()

    def discard(self, model: Entry) -> None:
        """Makes a model impossible to load. It needs no room, so it is what is left when `current` cannot switch."""
        for path in (self._files / model.files[0], self.current / MODEL_FILES[0]):
            with contextlib.suppress(OSError):
                if _sound(path, model.files[0]) is not None:
                    path.unlink()
                    sync_folder(path.parent)

    def _store(self, model: Entry) -> None:
        for digest, content in zip(model.files, model.content, strict=True):
            if _sound(self._files / digest, digest) is None:
                write_atomically(self._files / digest, content)

    def _switch(self, installed: Installed) -> Path:
        folder = self._versions / f"{installed.release.serial}-{secrets.token_hex(4)}"
        try:
            make_folder(folder)
            if model := installed.model:
                self._store(model)
                for name, digest in zip(MODEL_FILES, model.files, strict=True):
                    os.link(self._files / digest, folder / name)
            write_atomically(folder / MANIFEST_FILE, json.dumps(_manifest(installed), allow_nan=False).encode())
            if self.current.is_dir() and not self.current.is_symlink():  # the folder was copied without its links
                self.current.rename(self._versions / f"copy-{secrets.token_hex(4)}")
            with partial_path(self._versions) as link:
                link.symlink_to(folder.relative_to(self.current.parent))
                link.replace(self.current)
        finally:
            if self.current.resolve().name != folder.name:
                shutil.rmtree(folder, ignore_errors=True)
        sync_folder(self.current.parent)
        return folder

    def _prune(self, installed: Installed, folders: set[str]) -> None:
        """The folder before this one stays, for a reader that has just followed the link."""
        for path in self._versions.iterdir():
            if path.is_symlink():
                path.unlink()
            elif path.name not in folders:
                shutil.rmtree(path, ignore_errors=True)
        wanted = {digest for entry in (installed.model, *installed.earlier) if entry for digest in entry.files}
        for path in self._files.glob("*"):
            if path.name not in wanted:
                path.unlink()


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    make_folder(folder)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _sound(path: Path, digest: str) -> bytes | None:
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return None
    return content if sha256(content) == digest else None


def _manifest(installed: Installed) -> dict[str, Any]:
    release, model = installed.release, installed.model
    return {
        "format": FORMAT,
        "serial": release.serial,
        "slot": release.slot,
        "signature": release.signature.to_json(),
        "routing": release.routing.to_json(),
        "model": model and model.to_json(),
        "canary": installed.canary,
        "gate": model and describe_gate(gate_for(release, model)),
        "state": {
            "release": release.to_json(),
            "earlier": [entry.to_json() for entry in installed.earlier],
            "held": installed.held,
            "problem": installed.problem,
            "latency": installed.latency,
        },
    }

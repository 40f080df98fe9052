"""Loads the site and its slots, and notices when any file that they rest on has changed."""

import contextlib
import time
from dataclasses import dataclass
from pathlib import Path

from interlock.artifacts.errors import BadConfig
from interlock.artifacts.intake import being_written
from interlock.daemon.manifest import FrozenSlot, code_changed, code_files, files_of, freeze
from interlock.daemon.site import Site, load_site
from interlock.daemon.state import StateFolder
from interlock.gates.policy import SlotPolicy, load_slot

_NEED_A_RESTART = ("inbox", "state", "listen", "tls", "keys")

Stamps = dict[Path, tuple[int, ...] | None]


def load_slots(site: Site) -> dict[Path, SlotPolicy]:
    slots = {path: load_slot(path) for path in site.slot_files()}
    seen: dict[str, Path] = {}
    for path, slot in slots.items():
        if seen.setdefault(slot.name.casefold(), path) != path:
            raise BadConfig(f"{path}: name = {slot.name}: {seen[slot.name.casefold()]} has that name too")
    return slots


def _stamps(paths: list[Path]) -> Stamps:
    def stamp(path: Path) -> tuple[int, ...] | None:
        try:
            status = path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    return {path: stamp(path) for path in paths}


def _open_for_writing(path: Path) -> bool:
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return being_written(file)
    return False


@dataclass(frozen=True)
class Loaded:
    site: Site
    slots: list[FrozenSlot]
    tables: list[Path]


class Configuration:
    """Every method blocks on the disk."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.site = load_site(self.path)
        load_slots(self.site)  # a bad slot is refused before any state is made
        self._sources: list[Path] = []
        self._tried: Stamps = {}
        self._seen: tuple[Stamps, float] = ({}, 0.0)
        self._frozen: list[FrozenSlot] | None = None  # None after a load that failed
        self._reviewed = 0.0

    def changed(self, *, settled: bool) -> bool:
        """With `settled`, only once the edit or the copy seems to be over."""
        if not settled or time.monotonic() - self._reviewed >= self.site.retry:
            # A profile or a simulator's module that could not be read has no stamp, so its mending would go unseen.
            self._reviewed = time.monotonic()
            if self._frozen is None or any(map(code_changed, self._frozen)):
                self.forget()
        stamps = self._look()
        if stamps != self._seen[0]:
            self._seen = (stamps, time.monotonic())
        if stamps == self._tried or not settled:
            return stamps != self._tried
        quiet = time.monotonic() - self._seen[1]
        return quiet >= self.site.settle and (quiet >= self.site.patience or not any(map(_open_for_writing, stamps)))

    def load(self) -> Loaded:
        """Raises BadConfig, or OSError for the state folder, and then nothing has changed."""
        self._tried = before = self._look()
        self._frozen = None
        site = load_site(self.path)
        for key in _NEED_A_RESTART:
            if getattr(site, key) != getattr(self.site, key):
                raise BadConfig(f"{self.path}: {key} can change only at a restart")
        slots = load_slots(site)
        tables = [file for slot in slots.values() for file in files_of(slot)]
        others = [file for slot in slots.values() for file in (*code_files(slot), slot.profile) if file]
        data = _stamps(tables + others)
        frozen = [freeze(slot, StateFolder(site.state)) for slot in slots.values()]
        self.site, self._sources, self._frozen = site, list(data), frozen
        # Stamps from before each file was read, so that an edit during the load is seen as a change.
        self._tried = {path: (data | before).get(path, stamp) for path, stamp in self._look().items()}
        return Loaded(site, frozen, tables)

    def forget(self) -> None:
        """Makes the files count as changed, so that they are loaded again."""
        self._tried = {}

    def _look(self) -> Stamps:
        try:
            files = self.site.slot_files()
        except BadConfig:
            files = []
        return _stamps([self.path, *files, *self._sources])

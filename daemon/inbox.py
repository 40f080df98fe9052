"""Finds candidates in the inbox and copies each into the store once it has stopped changing.

File events only say where to look. What is taken depends on fingerprints alone, so a rescan finds whatever gave no
event. Nothing in the inbox is moved or removed.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from watchdog import events
from watchdog.observers.api import BaseObserver
from watchdog.observers.inotify import InotifyEmitter

from interlock.artifacts import intake
from interlock.artifacts.errors import BadCandidate, Incomplete
from interlock.artifacts.store import Store
from interlock.daemon.site import Site
from interlock.gates.result import Check

VERDICT_SUFFIX = ".verdict.txt"
_IGNORED_ENDINGS = (VERDICT_SUFFIX, ".onnx.data", ".part", ".partial", ".filepart", ".crdownload", ".tmp", "~")
_IGNORED_NAMES = ("lost+found", "Thumbs.db", "desktop.ini")
_CHANGES = [
    events.FileCreatedEvent,
    events.FileModifiedEvent,
    events.FileMovedEvent,
    events.FileDeletedEvent,
    events.DirCreatedEvent,
    events.DirMovedEvent,
    events.DirDeletedEvent,
]
# Out of inotify watches, or folders nested too deep for watchdog's walk. The rescan still finds everything.
_UNWATCHABLE = (OSError, RecursionError)
# However large the inbox, scanning it takes at most this share of a core.
_SCAN_SHARE = 0.001

Place = tuple[str, str]  # a slot's folder and a name in it; the slot is empty for a stray file beside those folders


@dataclass(frozen=True)
class Arrival:
    """Either `files` (paths to digests in the store) or a `refusal`."""

    place: Place
    fingerprint: str
    quiet_since: float
    files: dict[str, str] = field(default_factory=dict)
    refusal: Check | None = None


def printable(place: Place) -> Place:
    slot, name = (os.fsencode(part).decode(errors="backslashreplace") for part in place)
    return slot, name


def _ignored(name: str) -> bool:
    return name.startswith(".") or name.endswith(_IGNORED_ENDINGS) or name in _IGNORED_NAMES


class _Emitter(InotifyEmitter):
    def run(self) -> None:
        with contextlib.suppress(*_UNWATCHABLE):
            super().run()


class Inbox(events.FileSystemEventHandler):
    """`taken` maps each printable place to the fingerprint under which the ledger has it. Times are monotonic."""

    def __init__(self, site: Site, store: Store, taken: dict[Place, str], wake: Callable[[], object]) -> None:
        self.site = site
        self.taken = taken
        self.changing: dict[Place, tuple[str, float]] = {}
        self.last_scan: float | None = None  # wall-clock time of the last whole scan
        self._store = store
        self._unstored: dict[Place, tuple[float, str]] = {}  # when to try again, and why it failed
        self._wake = wake
        self._touched: set[Place] = set()
        self._lock = threading.Lock()
        self._next_scan = 0.0
        self._observer: BaseObserver | None = None
        self._watched: tuple[int, int] | None = None

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        for path in filter(None, (event.src_path, event.dest_path)):
            parts = Path(os.path.relpath(os.fsdecode(path), self.site.inbox)).parts
            with self._lock:
                if len(parts) < 2:
                    self._next_scan = 0.0
                elif not _ignored(parts[0]):
                    self._touched.add((parts[0], parts[1].replace(".onnx.data", ".onnx")))
        self._wake()

    @property
    def problem(self) -> str | None:
        return next((why for _, why in list(self._unstored.values())), None)

    def rescan_soon(self) -> None:
        self._next_scan = 0.0
        self._wake()

    def pause(self) -> float:
        """How long `poll` can wait, if no event comes."""
        return min(0.25, self.site.settle / 4 + 0.01) if self.changing else max(0, self._next_scan - time.monotonic())

    def poll(self, slots: Collection[str]) -> tuple[list[Arrival], list[Place]]:
        """What is ready, and the taken places that are gone. Blocks on the disk, and raises OSError for the inbox."""
        started, spent = time.monotonic(), time.thread_time()
        with self._lock:
            places, self._touched = self._touched | set(self.changing), set()
            if scanning := started >= self._next_scan:
                self._next_scan = started + self.site.rescan
        with intake.open_folder(self.site.inbox) as root:
            if scanning:
                self._watch(root)
                places |= _list(root)
            present = {place: self._fingerprint(root, place, slots) for place in places if not _ignored(place[1])}
            seen = {printable(place) for place, mark in present.items() if mark}
            gone = [place for place in (list(self.taken) if scanning else map(printable, places)) if place not in seen]
            if scanning:
                self.last_scan = time.time()
                rest = max(self.site.rescan, (time.thread_time() - spent) / _SCAN_SHARE)
                self._next_scan = self._next_scan and started + rest
            ready = [self._consider(root, place, mark, slots) for place, mark in sorted(present.items())]
        arrivals = sorted(filter(None, ready), key=lambda arrival: arrival.quiet_since)
        return arrivals, [place for place in gone if place in self.taken]

    def close(self) -> None:
        if self._observer:
            self._observer.stop()
            self._observer.join()
        self._observer = None

    def _watch(self, root: int) -> None:
        status = os.fstat(root)
        alive = self._observer is None or all(emitter.is_alive() for emitter in self._observer.emitters)
        if self._watched == (status.st_dev, status.st_ino) and alive:
            return
        self.close()
        self._watched = (status.st_dev, status.st_ino)
        observer = BaseObserver(_Emitter)
        with contextlib.suppress(*_UNWATCHABLE):
            observer.schedule(self, str(self.site.inbox), recursive=True, event_filter=list(_CHANGES))
            observer.start()
            self._observer = observer

    def _fingerprint(self, root: int, place: Place, slots: Collection[str]) -> str | None:
        slot, name = place
        try:
            with intake.open_folder(slot or ".", root) as folder:
                os.stat(name, dir_fd=folder, follow_symlinks=False)
                return intake.fingerprint(folder, name) + ("" if slot in slots else " unknown slot")
        except FileNotFoundError, NotADirectoryError:
            return None

    def _consider(self, root: int, place: Place, mark: str | None, slots: Collection[str]) -> Arrival | None:
        if mark is None or mark == self.taken.get(printable(place)):
            self.changing.pop(place, None)
            self._unstored.pop(place, None)
            return None
        if self.changing.get(place, ("",))[0] != mark:
            self.changing[place] = (mark, time.monotonic())
        since = self.changing[place][1]
        if time.monotonic() - since < self.site.settle:
            return None
        if time.monotonic() < self._unstored.get(place, (0.0,))[0]:
            return None
        self._unstored.pop(place, None)
        patient = time.monotonic() - since < self.site.patience
        try:
            files = self._copy(root, place, slots, patient)
        except OSError as error:  # one that does not fit must not hold up the rest, nor fill the disk every second
            why = f"{'/'.join(printable(place))} waits, as it cannot be copied into the store: {error.strerror}"
            self._unstored[place] = (time.monotonic() + self.site.retry, why)
            return None
        except BadCandidate as error:
            if isinstance(error, Incomplete) and patient:
                return None
            return Arrival(place, mark, since, refusal=Check(error.code, False, error.message))
        return Arrival(place, mark, since, files) if self._fingerprint(root, place, slots) == mark else None

    def _copy(self, root: int, place: Place, slots: Collection[str], patient: bool) -> dict[str, str]:
        slot, name = place
        if slot not in slots:
            where = f"there is no slot {printable(place)[0]!r}" if slot else "this is not in a slot's folder"
            raise BadCandidate("export.unknown_slot", f"{where}; move it into one of: {', '.join(sorted(slots))}")
        files = {}
        with intake.open_folder(slot, root) as folder:
            for entry in intake.walk(folder, name) if patient else ():
                with entry.open() as file:
                    if intake.being_written(file):
                        raise Incomplete("export.changing", f"{entry.path} is still being written")
            for entry in intake.walk(folder, name):
                with entry.open() as file:
                    files[entry.path] = self._store.put(file)
        return files


def _list(root: int) -> set[Place]:
    places: set[Place] = set()
    with os.scandir(root) as entries:
        for entry in entries:
            if _ignored(entry.name):
                continue
            try:
                with intake.open_folder(entry.name, root) as folder:
                    places.update((entry.name, name) for name in os.listdir(folder))  # noqa: PTH208 (a descriptor)
            except FileNotFoundError:
                continue
            except NotADirectoryError, PermissionError:  # a file, a link or a closed folder: refused, and so visible
                places.add(("", entry.name))
    return places

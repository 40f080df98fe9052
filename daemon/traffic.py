"""The durable log of what controllers posted: one folder per slot, of segments named by their first position.

A position is a count of bytes, and only rises. Nothing is ever overwritten: after a restart or a failed write the
next batch opens a new segment, so a torn record can only end a segment, and hides no acknowledged batch.
"""

import os
import secrets
import struct
import threading
import weakref
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from interlock.controller import traffic
from interlock.controller.durable import sync_folder
from interlock.controller.signature import Signature

# The sender of recorded tables. No controller can have this name.
FEED = "(feed)"
SEGMENT_BYTES = 16 << 20

_FRAME = struct.Struct("<II")  # the length and the CRC-32 of what follows
_STAMP = struct.Struct("<d?H")  # when it came, whether it is binary, and the length of the controller's name


def recording_stream(rows: int) -> str:
    """A recorded table's stream is named for its length, so that no shadow passes on its first part alone."""
    return f"{secrets.token_hex(8)}-{rows}"


def is_unfinished(batch: traffic.Batch) -> bool:
    """For a batch from FEED: more of its table is to come."""
    rows = batch.stream.rpartition("-")[2]
    return rows.isdecimal() and int(batch.step[-1]) + 1 < int(rows)


@dataclass(frozen=True)
class Entry:
    """`end` is the position after this batch."""

    end: int
    received: float
    controller: str
    content_type: str
    body: bytes


class _Segment:
    """Threads that wait for the disk together share one flush."""

    def __init__(self, folder: Path, start: int) -> None:
        self.descriptor = os.open(folder / f"{start:020d}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o640)
        weakref.finalize(self, os.close, self.descriptor)
        self.start = self.written = self.flushed = start
        self.broken = False
        self.flushing = threading.Lock()

    def write(self, parts: list[bytes]) -> int:
        size = sum(map(len, parts))
        try:
            if os.writev(self.descriptor, parts) != size:
                raise OSError("the traffic log took only part of a batch; is the disk full?")
        except OSError:
            self.broken = True
            raise
        self.written += size
        return self.written

    def flush(self, end: int) -> None:
        with self.flushing:
            if self.flushed >= end:
                return
            # Linux reports a lost write once, and the next flush succeeds without it.
            if self.broken:
                raise OSError("the traffic log could not be written")
            written = self.written
            try:
                os.fdatasync(self.descriptor)
            except OSError:
                self.broken = True
                raise
            self.flushed = written


class TrafficLog:
    """One process appends and prunes, from any of its threads. Any process may read."""

    def __init__(self, folder: Path, segment_bytes: int = SEGMENT_BYTES) -> None:
        self.folder = folder
        self._segment_bytes = segment_bytes
        self._open: dict[str, _Segment] = {}
        self._lock = threading.Lock()

    def append(
        self, slot: str, controller: str, body: bytes, content_type: str, signature: Signature, now: float
    ) -> int:
        """Gives the number of rows once they are on disk. Raises BadTraffic for the body, OSError for the disk."""
        rows = len(traffic.decode(body, content_type, signature))
        name = controller.encode()
        stamp = _STAMP.pack(now, body.startswith(traffic.MAGIC), len(name)) + name
        frame = _FRAME.pack(len(stamp) + len(body), zlib.crc32(body, zlib.crc32(stamp)))
        with self._lock:
            segment = self._segment(slot)
            end = segment.write([frame, stamp, body])
        segment.flush(end)
        return rows

    def position(self, slot: str) -> int:
        """Every batch acknowledged so far lies before this position, and every later one at or after it."""
        with self._lock:
            segment = self._open.get(slot)
            return segment.flushed if segment else self._end(slot)

    def read(self, slot: str, position: int) -> Iterator[Entry]:
        """The whole batches from `position` on. What was pruned or is damaged is left out."""
        segments = self._segments(slot)
        for index, (start, path) in enumerate(segments):
            if index + 1 == len(segments) or segments[index + 1][0] > position:
                try:
                    yield from _entries(path, start, max(0, position - start))
                except FileNotFoundError:  # pruned since it was listed
                    continue

    def prune(self, slot: str, before: int) -> None:
        """Deletes the segments that lie wholly before a position. The newest stays, as it holds the position."""
        segments = self._segments(slot)
        for (_, path), (end, _) in pairwise(segments):
            if end <= before:
                path.unlink(missing_ok=True)

    def _segment(self, slot: str) -> _Segment:
        segment = self._open.get(slot)
        if segment is None or segment.broken or segment.written - segment.start >= self._segment_bytes:
            folder = self.folder / slot
            folder.mkdir(parents=True, exist_ok=True)
            segment = _Segment(folder, self._end(slot))
            for parent in (folder, self.folder, self.folder.parent):
                sync_folder(parent)
            self._open[slot] = segment
        return segment

    def _segments(self, slot: str) -> list[tuple[int, Path]]:
        return sorted((int(path.stem), path) for path in (self.folder / slot).glob("[0-9]" * 20 + ".log"))

    def _end(self, slot: str) -> int:
        return next((start + path.stat().st_size for start, path in reversed(self._segments(slot))), 0)


def _entries(path: Path, start: int, offset: int) -> Iterator[Entry]:
    with path.open("rb") as file:
        file.seek(offset)
        while len(frame := file.read(_FRAME.size)) == _FRAME.size:
            length, checksum = _FRAME.unpack(frame)
            if not _STAMP.size <= length <= 2 * traffic.MAX_BYTES or len(stamp := file.read(_STAMP.size)) < _STAMP.size:
                return
            received, binary, name_length = _STAMP.unpack(stamp)
            name = file.read(name_length)
            body = file.read(max(0, length - _STAMP.size - name_length))
            if len(stamp) + len(name) + len(body) != length:
                return
            if zlib.crc32(body, zlib.crc32(stamp + name)) == checksum:
                form = traffic.BINARY if binary else traffic.JSON
                yield Entry(start + file.tell(), received, name.decode(), form, body)

"""A table's usable rows. They are kept in an unnamed temporary file once they outgrow memory's share."""

import hashlib
import io
import os
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from interlock.controller.distance import TrainingDistance
from interlock.controller.signature import Floats, Mask

SKETCH_SIZE = 512
CHUNK_CELLS = 1 << 19
IN_MEMORY_BYTES = 64 << 20
SAMPLE_ROWS = 50_000


class Spool:
    """An array that grows by rows and is read in slices. The first rows stay in memory, and the rest go to a file."""

    def __init__(self, dtype: DTypeLike, width: int) -> None:
        self.dtype, self.width, self.rows = np.dtype(dtype), width, 0
        self.row_bytes = self.dtype.itemsize * width
        self.head = np.empty((0, width), self.dtype)

    @cached_property
    def tail(self) -> io.BufferedRandom:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def append(self, rows: NDArray[Any]) -> None:
        rows, room = rows.reshape(len(rows), self.width), IN_MEMORY_BYTES // max(self.row_bytes, 1)
        if len(self.head) < min(self.rows + len(rows), room):
            head, self.head = self.head, np.empty((room if self.rows else min(len(rows), room), self.width), self.dtype)
            self.head[: self.rows] = head
        kept = min(len(rows), max(len(self.head) - self.rows, 0))
        self.head[self.rows : self.rows + kept] = rows[:kept]
        if kept < len(rows):
            self.tail.seek(0, os.SEEK_END)
            self.tail.write(rows[kept:].tobytes())
        self.rows += len(rows)

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """Read-only."""
        stop = self.rows if stop is None else min(stop, self.rows)
        rows = self.head[start:stop]
        if stop > len(self.head):
            head, rows = rows, np.empty((stop - start, self.width), self.dtype)
            rows[: len(head)] = head
            self.tail.seek(max(start - len(self.head), 0) * self.row_bytes)
            self.tail.readinto(rows[len(head) :].reshape(-1).view(np.uint8).data)
        rows.flags.writeable = False
        return rows


@dataclass(frozen=True)
class Rows:
    """Some rows of a table. `y` is `[rows, outputs]`; a classifier's holds the index of the class."""

    x: NDArray[np.float32]
    y: NDArray[np.float32]
    groups: NDArray[np.float64] | None = None
    time: NDArray[np.float64] | None = None

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, which: Any) -> Rows:
        return Rows(**{name: part[which] for name, part in self.parts.items()})

    @classmethod
    def joined(cls, pieces: Sequence[Rows]) -> Self:
        return cls(**{name: np.concatenate([piece.parts[name] for piece in pieces]) for name in pieces[0].parts})

    @property
    def hashes(self) -> NDArray[np.uint64]:
        """Of each row's inputs and labels."""
        return _mix(row_hashes(self.x) + _mix(row_hashes(self.y)))

    @property
    def parts(self) -> dict[str, NDArray[Any]]:
        return {name: part for name, part in vars(self).items() if part is not None}


class Table:
    """Rows lie group by group and in time order where the slot names those columns, and otherwise in the file's order.

    `x`, `y`, `groups` and `time` load whole columns; `chunks` and `sample` keep memory flat. A table without labels
    has a `y` of no columns (`ood` may have labels, NaN where blank).
    `dropped` counts the rows left out for a blank or bad reading. `sketch` holds the smallest hashes of its rows:
    two tables' sketches estimate how many rows they share.
    """

    def __init__(self, name: str = "table") -> None:
        self.name = name
        self.dropped = 0
        self._spools: dict[str, Spool] = {}
        self._content = self._order = 0
        self.sketch: NDArray[np.uint64] = np.empty(0, np.uint64)

    @classmethod
    def of(cls, x: Floats, y: Floats | None = None, groups: Any = None, time: Any = None, name: str = "table") -> Self:
        table = cls(name)
        y = np.empty((len(x), 0)) if y is None else y
        keys = [None if key is None else np.asarray(key, np.float64) for key in (groups, time)]
        table.append(Rows(x.astype(np.float32), y.astype(np.float32), *keys))
        return table

    def append(self, rows: Rows) -> None:
        hashes = rows.hashes
        places = np.arange(len(self), len(self) + len(rows), dtype=np.uint64)
        if rows.groups is not None:
            places += _mix(np.ascontiguousarray(rows.groups).view(np.uint64))
        self._content += int(hashes.sum())
        if len(self.sketch) == SKETCH_SIZE:
            self.sketch = np.union1d(self.sketch, hashes[hashes < self.sketch[-1]])[:SKETCH_SIZE]
        else:
            self.sketch = np.union1d(self.sketch, hashes)[:SKETCH_SIZE]
        self._order += int(_mix(hashes + places).sum())
        for name, part in rows.parts.items():
            if name not in self._spools:
                self._spools[name] = Spool(part.dtype, part.shape[1] if part.ndim == 2 else 1)
            self._spools[name].append(part)

    def __len__(self) -> int:
        return self._spools["x"].rows if self._spools else 0

    @property
    def digest(self) -> str:
        """Of the inputs and labels as a multiset of rows: the same in any file, format and order."""
        shape = [self._spools[name].width for name in "xy"]
        return hashlib.sha256(f"{len(self)} {shape} {self._content % 2**64}".encode()).hexdigest()

    @property
    def arrangement(self) -> str:
        """Differs between two orders or groupings of the same rows."""
        return f"{self._order % 2**64:016x}"

    @property
    def chunk_rows(self) -> int:
        return max(1, CHUNK_CELLS // (self._spools["x"].width + self._spools["y"].width) // 1024) * 1024

    @property
    def grouped(self) -> bool:
        return "groups" in self._spools

    @cached_property
    def x(self) -> NDArray[np.float32]:
        return self._spools["x"].read().copy()

    @cached_property
    def y(self) -> NDArray[np.float32]:
        return self._spools["y"].read().copy()

    @cached_property
    def groups(self) -> NDArray[np.float64] | None:
        """One number for each row's group, the same in every table."""
        return self._spools["groups"].read()[:, 0] if self.grouped else None

    @cached_property
    def time(self) -> NDArray[np.float64] | None:
        return self._spools["time"].read()[:, 0] if "time" in self._spools else None

    @cached_property
    def starts(self) -> Mask:
        """Per row: a sequence begins here. Without groups the table is one sequence."""
        return np.concatenate([starts for _, starts in self.chunks()])

    def rows(self, start: int = 0, stop: int | None = None) -> Rows:
        parts: Mapping[str, NDArray[Any]] = {name: spool.read(start, stop) for name, spool in self._spools.items()}
        return Rows(**{name: part if name in ("x", "y") else part[:, 0] for name, part in parts.items()})

    def chunks(self) -> Iterator[tuple[Rows, Mask]]:
        """Successive rows, with their part of `starts`."""
        size, last = self.chunk_rows, np.nan
        for start in range(0, len(self), size):
            rows = self.rows(start, start + size)
            starts = np.zeros(len(rows), dtype=np.bool_)
            if rows.groups is not None:
                starts, last = np.diff(rows.groups, prepend=last) != 0, rows.groups[-1]
            starts[0] |= start == 0
            yield rows, starts

    @cached_property
    def sample(self) -> Rows:
        """All the rows of a small table; of a large one, a seeded choice of SAMPLE_ROWS, in order."""
        if len(self) <= SAMPLE_ROWS:
            return Rows.joined([self.rows()])
        random, picked = np.random.default_rng(0), []
        for rows, _ in self.chunks():
            count = round(len(rows) * SAMPLE_ROWS / len(self))
            picked.append(rows[np.sort(random.choice(len(rows), count, replace=False))])
        return Rows.joined(picked)

    @cached_property
    def distance(self) -> TrainingDistance:
        return TrainingDistance.fit(self.sample.x)

    def ordered(self) -> Table:
        """This table or, if its groups are scattered or its times run back, a sorted copy."""
        if self._in_order():
            return self
        rows = self.rows()
        table = Table(self.name)
        table.dropped = self.dropped
        table.append(rows[np.lexsort([key for key in (rows.time, rows.groups) if key is not None])])
        return table

    def _in_order(self) -> bool:
        if not self._spools.keys() & {"groups", "time"}:
            return True
        last, labels = -np.inf, [np.empty(0)]
        for rows, starts in self.chunks():
            if rows.groups is not None:
                labels.append(rows.groups[starts])
            if rows.time is not None:
                if (np.diff(rows.time, prepend=last)[~starts] < 0).any():
                    return False
                last = rows.time[-1]
        return len(np.unique(np.concatenate(labels))) == sum(map(len, labels))


def row_hashes(rows: NDArray[np.float32]) -> NDArray[np.uint64]:
    """Multilinear hashing of each row's bits, with -0 as 0. It tells rows apart, and is no defence against forgery."""
    bits = np.ascontiguousarray(rows + np.float32(0)).view(np.uint32)
    return np.asarray(np.einsum("ij,j->i", bits, _keys(rows.shape[1]), dtype=np.uint64))


@cache
def _keys(count: int) -> NDArray[np.uint64]:
    return np.asarray(np.frombuffer(hashlib.shake_128(b"interlock rows").digest(8 * count), "<u8") | np.uint64(1))


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The finaliser of SplitMix64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ (values >> np.uint64(31)))

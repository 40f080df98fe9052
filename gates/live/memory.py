"""What a judge remembers of its traffic, each part within a fixed size."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from interlock.controller.signature import Floats, Mask

Hashes = NDArray[np.uint64]
Steps = NDArray[np.int64]
Columns = dict[str, NDArray[Any]]

P95 = 0.95


def select(columns: Columns, rows: NDArray[np.intp]) -> Columns:
    return {name: column.take(rows, axis=0) for name, column in columns.items()}


def among(known: Hashes, hashes: Hashes) -> Mask:
    """Which of `hashes` are in `known`, which is sorted. Several times faster when both are."""
    if not len(known):
        return np.zeros(len(hashes), dtype=np.bool_)
    return np.asarray(known.take(known.searchsorted(hashes), mode="clip") == hashes)


class Seen:
    """The hashes of at least the last `capacity` distinct rows, as a few sorted runs.

    `_marks` is a table by their leading bits. Most new hashes find no mark there, and need no search of the runs.
    """

    def __init__(self, capacity: int = 1 << 19) -> None:
        self._capacity = capacity
        self._runs: list[Hashes] = []
        self._marks, self._room = np.zeros(0, dtype=np.bool_), 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_marks": self._marks[:0], "_room": 0}

    def add(self, hashes: Hashes, barred: Hashes | None = None) -> tuple[Mask, Mask]:
        """Marks the first appearance of each that is not in the sorted `barred`, and all that are in it."""
        new, refused = np.zeros((2, len(hashes)), dtype=np.bool_)
        if not len(hashes):
            return new, refused
        order = hashes.argsort()
        ordered = hashes[order]
        starts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]]))
        unique, first = ordered, order
        if len(starts) < len(hashes):
            unique, first = ordered[starts], np.minimum.reduceat(order, starts)
        if barred is not None:
            refused[order] = among(barred, ordered)
        unseen, suspects = ~refused[first], np.flatnonzero(self._mark(unique))
        for run in self._runs:
            unseen[suspects[among(run, unique[suspects])]] = False
        new[first[unseen]] = True
        self._keep(unique[unseen])
        return new, refused

    def _mark(self, hashes: Hashes) -> Mask:
        """Which were marked already. The table is made anew before an eighth of it is."""
        if len(hashes) > self._room:
            held = sum(map(len, self._runs))
            self._marks = np.zeros(1 << (10 * (held + len(hashes))).bit_length(), dtype=np.bool_)
            self._room = len(self._marks) // 8 - held
            for run in self._runs:
                self._marks[self._places(run)] = True
        places = self._places(hashes)
        marked, self._marks[places] = self._marks[places], True
        self._room -= len(hashes)
        return marked

    def _places(self, hashes: Hashes) -> Steps:
        return (hashes >> np.uint64(65 - len(self._marks).bit_length())).view(np.int64)

    def _keep(self, run: Hashes) -> None:
        runs = self._runs
        while runs and len(runs[-1]) < min(4 * len(run), self._capacity // 2):
            run = np.sort(np.concatenate([runs.pop(), run]), kind="stable")
        if len(run):
            runs.append(run)
        while sum(map(len, runs[1:])) >= self._capacity:
            del runs[0]


@dataclass
class _Chunk:
    step: Steps
    columns: Columns
    waiting: Mask

    @property
    def size(self) -> int:
        return sum(part.nbytes + 150 for part in (self.step, self.waiting, *self.columns.values()))


class Pending:
    """Steps that wait for their outcome. When `capacity` bytes are full, the oldest are forgotten."""

    def __init__(self, capacity: int = 32 << 20) -> None:
        self._room = capacity
        self._streams: dict[Hashable, list[_Chunk]] = {}
        self._order: deque[Hashable] = deque()

    def add(self, stream: Hashable, step: Steps, columns: Columns) -> None:
        """`step` rises, from call to call too."""
        if not len(step):
            return
        chunk = _Chunk(step, columns, np.ones(len(step), dtype=np.bool_))
        self._streams.setdefault(stream, []).append(chunk)
        self._order.append(stream)
        self._room -= chunk.size
        while self._room < 0:
            oldest = self._order.popleft()
            self._room += self._streams[oldest].pop(0).size
            if not self._streams[oldest]:
                del self._streams[oldest]

    def take(self, stream: Hashable, step: Steps) -> tuple[NDArray[np.intp], Columns]:
        """Which of `step` were waiting, in the order of time, and their columns. Each is given once."""
        wanted, places = np.unique(step, return_index=True)
        chunks = self._streams.get(stream, []) if len(step) else []
        found, parts = [places[:0]], []
        first = bisect_left(chunks, wanted[:1].sum(), key=lambda chunk: chunk.step[-1])
        last = bisect_right(chunks, wanted[-1:].sum(), key=lambda chunk: chunk.step[0])
        for chunk in chunks[first:last]:
            inside = slice(*wanted.searchsorted([chunk.step[0], chunk.step[-1] + 1]))
            at = chunk.step.searchsorted(wanted[inside])
            hit = (chunk.step[at] == wanted[inside]) & chunk.waiting[at]
            chunk.waiting[at[hit]] = False
            found.append(places[inside][hit])
            parts.append(select(chunk.columns, at[hit]))
        names = parts[0] if parts else ()
        return np.concatenate(found), {name: np.concatenate([part[name] for part in parts]) for name in names}


class Histogram:
    """Quantiles of values from 1e-9 to 1e3, too high by at most 0.7%."""

    _LOWEST, _PER_DECADE, _DECADES = -9, 350, 12

    def __init__(self) -> None:
        self.count = 0
        self._bins = np.zeros(self._PER_DECADE * self._DECADES + 1, dtype=np.int64)

    def add(self, values: Floats) -> None:
        """NaN is left out."""
        values = values[~np.isnan(values)].clip(10.0**self._LOWEST, 10.0 ** (self._LOWEST + self._DECADES))
        places = np.ceil((np.log10(values) - self._LOWEST) * self._PER_DECADE).astype(np.intp)
        np.add.at(self._bins, places.clip(0, len(self._bins) - 1), 1)
        self.count += len(values)

    def quantile(self, share: float) -> float | None:
        if not self.count:
            return None
        place = int(self._bins.cumsum().searchsorted(share * self.count))
        return float(10.0 ** (place / self._PER_DECADE + self._LOWEST)) if place else 0.0

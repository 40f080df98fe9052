"""The bounded buffer between a control loop and the network. When it is full, new rows are dropped and counted."""

import mmap
import secrets
import struct
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from tuf.api.exceptions import DownloadError, DownloadHTTPError

from interlock.controller import traffic
from interlock.controller.link import Link

BUFFER_BYTES = 4 << 20
BATCH_BYTES = 1 << 18  # encoding holds the interpreter's lock, which the loop needs
MAX_JOURNALS = 3
UNACCEPTABLE = (400, 413)

NOTE = struct.Struct("=qff??xxxxxx")
_NOTE = np.dtype(
    {
        "names": ["step", "model_seconds", "fallback_seconds", "flag", "start"],
        "formats": ["i8", "f4", "f4", "?", "?"],
        "itemsize": NOTE.size,
    }
)


class Ring:
    """One writer and one reader, with no lock: each moves its own counter, and only after it is done with the rows."""

    def __init__(self, width: int, capacity: int) -> None:
        self.capacity = capacity
        # Mapped, not allocated: it takes memory only as it is used, and gives all of it back after a swap.
        self._memory = mmap.mmap(-1, capacity * (NOTE.size + 4 * width), flags=mmap.MAP_PRIVATE)
        self.notes = np.frombuffer(self._memory, _NOTE, capacity)
        self.rows = np.frombuffer(self._memory, np.float32, offset=self.notes.nbytes).reshape(capacity, width)
        self._cells, self._width = self.rows.reshape(-1).data, width
        self.written = self.sent = 0

    def put(self, row: memoryview, step: int, model: float, fallback: float, flag: bool, start: bool) -> bool:
        """False if there is no room. `flag` is "by the model" for a step, and "hazard" for an outcome."""
        written = self.written
        if written - self.sent >= self.capacity:
            return False
        at = written % self.capacity
        self._cells[at * self._width : (at + 1) * self._width] = row
        NOTE.pack_into(self._memory, at * NOTE.size, step, model, fallback, flag, start)
        self.written = written + 1
        return True

    @property
    def nearly_full(self) -> bool:
        return self.written - self.sent >= self.capacity - self.capacity // 16

    def unsent(self, end: int) -> Iterator[slice]:
        """The rows count as sent when the next slice is asked for."""
        most = min(traffic.MAX_ROWS, max(1, BATCH_BYTES // (self.rows[0].nbytes + NOTE.size)))
        while self.sent < end:
            at = self.sent % self.capacity
            count = min(end - self.sent, self.capacity - at, most)
            yield slice(at, at + count)
            self.sent += count


@dataclass(frozen=True)
class Journal:
    """The steps taken under one release, and outcomes. `parts` places `x`, `signals`, `value` and `acted` in a row."""

    model: str
    signal_names: tuple[str, ...]
    parts: Mapping[str, slice]
    steps: Ring
    outcomes: Ring

    @classmethod
    def of(cls, model: str, signal_names: tuple[str, ...], parts: Mapping[str, slice], rows: int | None) -> Journal:
        width, outputs = parts["acted"].stop, parts["acted"].stop - parts["acted"].start
        rows = rows or max(16, BUFFER_BYTES // (4 * (width + outputs) + 2 * NOTE.size))
        return cls(model, signal_names, parts, Ring(width, rows), Ring(outputs, rows))

    @property
    def waiting(self) -> int:
        return sum(ring.written - ring.sent for ring in (self.steps, self.outcomes))

    def step_batch(self, stream: str, span: slice) -> traffic.Batch:
        rows, notes = self.steps.rows[span], self.steps.notes[span]
        proposed = rows[:, self.parts["value"]]
        return traffic.Batch(
            stream,
            notes["step"],
            inputs=rows[:, self.parts["x"]],
            acted=np.where(notes["flag"][:, None], proposed, rows[:, self.parts["acted"]]),
            by_model=notes["flag"],
            model=self.model,
            proposed=proposed if self.model else None,
            signals=rows[:, self.parts["signals"]] if self.signal_names else None,
            signal_names=self.signal_names,
            model_seconds=notes["model_seconds"],
            fallback_seconds=notes["fallback_seconds"],
            start=notes["start"],
        )

    def outcome_batch(self, stream: str, span: slice) -> traffic.Batch:
        notes = self.outcomes.notes[span]
        return traffic.Batch(stream, notes["step"], measured=self.outcomes.rows[span], hazard=notes["flag"])


class Outbox:
    """The loop appends to `journals`. Everything else belongs to the one thread that sends."""

    def __init__(self, link: Link) -> None:
        self.journals: deque[Journal] = deque()
        self.dropped = 0
        self._link = link
        self._stream = secrets.token_hex(8)

    @property
    def crowded(self) -> bool:
        journals = self.journals.copy()
        return len(journals) > 1 or any(4 * journal.waiting >= journal.steps.capacity for journal in journals)

    def flush(self) -> str:
        """Sends what is waiting, and returns what went wrong. What the daemon could not take stays for next time."""
        while len(self.journals) > MAX_JOURNALS:
            self.dropped += self.journals.popleft().waiting
        # Outcomes are counted before steps are, so none is sent ahead of its step.
        outcomes = [(journal, journal.outcomes.written) for journal in self.journals.copy()]
        journals, problem = self.journals.copy(), ""
        try:
            for journal in journals:
                for span in journal.steps.unsent(journal.steps.written):
                    problem = self._send(journal.step_batch(self._stream, span)) or problem
            for journal, end in outcomes:
                for span in journal.outcomes.unsent(end):
                    problem = self._send(journal.outcome_batch(self._stream, span)) or problem
        except DownloadError as error:
            return f"traffic is waiting: {error}"
        while len(self.journals) > 1 and not self.journals[0].waiting:
            self.journals.popleft()
        return problem

    def _send(self, batch: traffic.Batch) -> str:
        try:
            self._link.post("traffic", batch.encode(), traffic.BINARY)
        except DownloadHTTPError as error:
            if error.status_code not in UNACCEPTABLE:
                raise
            self.dropped += len(batch)
            return f"traffic was dropped: {error}"
        return ""

"""Turns a recorded table into traffic. The whole table is read before any of it is sent."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from interlock.artifacts.dataset.table import Rows, Table
from interlock.artifacts.errors import BadConfig
from interlock.artifacts.slot import Slot
from interlock.artifacts.tables import BadTable, Kind, TableFile
from interlock.artifacts.tables.times import could_be_serial_dates
from interlock.controller import traffic
from interlock.controller.signature import Floats
from interlock.daemon.client import Client
from interlock.daemon.lifecycle import State
from interlock.daemon.manifest import thaw
from interlock.daemon.reader import Reader
from interlock.daemon.site import Site
from interlock.daemon.state import StateFolder
from interlock.daemon.traffic import recording_stream

# The year 5138. A larger time is in finer units, and would overstate what a table covers if it were read as seconds.
LATEST_SECOND = 1e11


def feed_table(site: Site, name: str, path: Path) -> str:
    """Gives what to tell the user."""
    client, state = Client(site.state), StateFolder(site.state)
    slot = thaw(client.call("/slot", slot=name)["manifest"], state).slot
    recording = Recording(path, slot)
    with closing(Reader.open(state.ledger)) as reader:
        seated = reader.candidates(State.SHADOW, slot=name)
    for batch in recording.batches():
        client.post(f"/slots/{name}/traffic", batch.encode(), traffic.BINARY)
    sent = f"sent {len(recording.table):,} rows to {name}, {recording.measured:,} with a measured outcome"
    if recording.seconds is not None:
        sent += f"; they span {recording.seconds:,.6g} s"
    if recording.unusable:
        sent += f"; {recording.unusable:,} lack an input or a signal, and will not count"
    if recording.blank:
        sent += f"; no cell of {', '.join(map(repr, recording.blank[:8]))} could be read"
    if not seated:
        return f"{sent}\nno model is in shadow, and one that takes the seat later will not see these rows"
    return f"{sent}\n`interlock show {seated[0].id}` gives the shadow's verdict"


class Recording:
    """The table's `x` holds the inputs and then the signals, and its `y` what acted and then what was measured."""

    def __init__(self, path: Path, slot: Slot) -> None:
        self.slot, self.table = slot, Table()
        self.measured = self.unusable = 0
        signature, data = slot.signature, slot.data
        given = [*signature.input_names, *slot.routing.signals]
        acted = [f"acted_{name}" for name in signature.output_names]
        taken = {name.casefold() for name in (*given, *signature.output_names)}
        time = data.time or (None if "time" in taken else "time")
        order: dict[str | None, Kind] = {time: "time", data.group: "label"}
        kinds = {name: kind for name, kind in order.items() if name and name not in given}
        optional = [*signature.output_names, *kinds]
        if classes := signature.outputs[0].classes:
            kinds |= dict.fromkeys([*acted, *signature.output_names], classes)
        readable = np.zeros(len(given) + len(acted), dtype=np.bool_)
        try:
            file = TableFile(path, [*given, *acted], optional, kinds=kinds, layout=data)
            for values in file.batches():
                x, y = _matrix(values, given), _matrix(values, [*acted, *signature.output_names])
                self.table.append(Rows(x, y, values.get(data.group or ""), values.get(time or "")))
                self.unusable += int((~np.isfinite(x).all(axis=1)).sum())
                self.measured += int(np.isfinite(y[:, len(acted) :]).any(axis=1).sum())
                readable |= np.isfinite(np.hstack([x, y[:, : len(acted)]])).any(axis=0)
        except BadTable as error:
            raise BadConfig(str(error)) from None
        if not len(self.table):
            raise BadConfig(f"{path}: has no rows")
        self.blank = [name for name, seen in zip([*given, *acted], readable, strict=True) if not seen]
        self.table = self.table.ordered()
        times = np.empty(0) if self.table.time is None else self.table.time[np.isfinite(self.table.time)]
        if time and could_be_serial_dates(times) and not file.time_unit(time):
            raise BadConfig(
                f"{path}: the numbers in {time!r} could be seconds, or a spreadsheet's dates, which count days; "
                f"name the column '{time} (s)' or '{time} (d)'"
            )
        self.ticks = next((ticks for ticks in (1, 1e3, 1e6) if times.max(initial=0) < LATEST_SECOND * ticks), 1e9)
        self.seconds = float(np.ptp(times)) / self.ticks if len(times) else None

    def batches(self) -> Iterator[traffic.Batch]:
        signature, signals = self.slot.signature, self.slot.routing.signals
        stream, size, sent = recording_stream(len(self.table)), traffic.rows_per_batch(signature, len(signals)), 0
        for rows, starts in self.table.chunks():
            inputs, extra = np.split(rows.x, [len(signature.inputs)], axis=1)
            acted, measured = np.split(rows.y, 2, axis=1)
            step = np.arange(sent, sent := sent + len(rows))
            whole = traffic.Batch(
                stream,
                step,
                inputs,
                acted,
                signals=extra,
                signal_names=signals,
                start=starts,
                measured=measured,
                time=None if rows.time is None else rows.time / self.ticks,
            )
            yield from (whole.take(slice(at, at + size)) for at in range(0, len(whole), size))


def _matrix(values: Mapping[str, Floats], names: Sequence[str]) -> np.typing.NDArray[np.float32]:
    """NaN for a column that the table lacks."""
    absent = np.full(len(next(iter(values.values()))), np.nan)
    with np.errstate(over="ignore"):
        return np.array([values.get(name, absent) for name in names], dtype=np.float32).T

"""Reads a slot's columns from a file, and keeps the usable rows."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from interlock.artifacts.dataset.table import Rows, Table
from interlock.artifacts.slot import Slot
from interlock.artifacts.tables import BadTable, Kind, TableFile
from interlock.artifacts.tables.cells import Doubles
from interlock.artifacts.tables.source import MAX_CELLS
from interlock.controller.signature import Mask

MAX_TRAINING_CELLS = 200_000_000  # a recipe's copy is built in memory


def open_file(path: Path, slot: Slot, labelled: bool = True, max_cells: int = MAX_CELLS) -> TableFile:
    signature, data = slot.signature, slot.data
    kinds: dict[str, Kind] = {output.name: output.classes for output in signature.outputs if output.classes}
    order: dict[str | None, Kind] = {data.time: "time", data.group: "label"}
    keys = {name: kind for name, kind in order.items() if name}
    kinds |= {name: kind for name, kind in keys.items() if name not in signature.input_names}
    if not labelled:
        return TableFile(
            path, signature.input_names, signature.output_names, kinds=kinds, layout=data, max_cells=max_cells
        )
    required = [*signature.input_names, *signature.output_names, *keys]
    return TableFile(path, required, kinds=kinds, layout=data, max_cells=max_cells)


def read_table(file: TableFile, slot: Slot, name: str) -> Table:
    table, faults = Table(name), Counter[str]()
    for values in file.batches():
        rows, usable = rows_of(file, values, slot)
        if not usable.all():
            table.dropped += int((~usable).sum())
            faults.update({name: int((~(np.abs(cells) < 3.4e38)).sum()) for name, cells in values.items()})
            rows = rows[usable]
        table.append(rows)
    total, allowed = len(table) + table.dropped, slot.data.missing.max_share
    if not total:
        raise BadTable(f"{file.path}: has no rows")
    if table.dropped > allowed * total:
        worst = faults.most_common(1)[0][0]
        wanted = f"one of {', '.join(kind)}" if isinstance(kind := file.kinds.get(worst), tuple) else "a reading"
        raise BadTable(
            f"{file.path}: {table.dropped:,} of {total:,} rows ({table.dropped / total:.1%}) have a cell that is blank "
            f"or not {wanted}, most often in {worst!r}; `data.missing` allows {allowed:.1%} to be dropped"
        )
    return table.ordered()


def rows_of(file: TableFile, values: Mapping[str, Doubles], slot: Slot) -> tuple[Rows, Mask]:
    """One batch as rows, and which of them are usable."""

    def matrix(names: Sequence[str]) -> np.typing.NDArray[np.float32]:
        columns = np.empty((len(names), len(values[slot.signature.input_names[0]])), np.float32)
        with np.errstate(over="ignore"):
            for column, name in zip(columns, names, strict=True):
                column[:] = values[name]
        if set(names) <= file.required:
            np.logical_and(usable, np.isfinite(columns).all(axis=0), out=usable)
        return np.ascontiguousarray(columns.T)

    groups, time = (values.get(name) if name else None for name in (slot.data.group, slot.data.time))
    usable = np.ones(len(next(iter(values.values()))), dtype=np.bool_)
    for key in (groups, time):
        if key is not None:
            usable &= np.isfinite(key)
    labels = slot.signature.output_names if values.keys() >= set(slot.signature.output_names) else ()
    return Rows(matrix(slot.signature.input_names), matrix(labels), groups, time), usable

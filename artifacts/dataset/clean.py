"""Writes a training table again, clean, for a recipe."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from interlock.artifacts.dataset.files import rows_of
from interlock.artifacts.slot import Slot
from interlock.artifacts.tables import BadTable, TableFile
from interlock.artifacts.tables.binary import NpzSource
from interlock.artifacts.tables.cells import Cells, Doubles
from interlock.artifacts.tables.writing import with_vectors, write_table


def write_clean(file: TableFile, slot: Slot, like: TableFile, folder: Path, altered: bool) -> Path:
    """The usable rows of `file` in its own order, with all its columns, in the format of `like`.

    Names take the slot's spelling, and numbers keep their precision, so a recipe sees what its author saw.
    """
    table = _clean(file, slot)
    if altered:
        shuffle = np.random.default_rng(0).permutation(len(table))
        for name in slot.signature.output_names:
            table = table.set_column(table.column_names.index(name), name, table[name].take(shuffle))
    path = folder / f"train.{like.format}"
    with path.open("wb") as copy:
        write_table(with_vectors(table, _vectors(like)), copy, like.format, getattr(like.source, "row_shapes", None))
    return path


def _clean(file: TableFile, slot: Slot) -> pa.Table:
    spelled = {column: name for name, column in file.found.items()}
    names = {column: spelled.get(column, name) for column, name in enumerate(file.names)}
    if isinstance(source := file.source, NpzSource):
        length = source.lengths[source.places[next(iter(spelled))][0]]
        names = {column: name for column, name in names.items() if source.lengths[source.places[column][0]] == length}
    parts: dict[int, list[pa.Array]] = {column: [] for column in names}
    text = file.format in ("csv", "tsv")
    for values, cells in file.batches_with_cells(list(names)):
        usable = pa.array(rows_of(file, values, slot)[1])
        for column, array in cells.items():
            name = names[column]
            kind = file.kinds.get(name)
            if column in spelled and (text or pa.types.is_string(array.type)):
                if kind is None:
                    array = pa.array(values[name])
                elif isinstance(kind, tuple):
                    array = _class_cells(array, values[name], kind)
            parts[column].append(array.filter(usable))
    columns = {column: pa.chunked_array(arrays).combine_chunks() for column, arrays in parts.items()}
    if text:
        columns = {column: _numbers_if_all_are(array, slot) for column, array in columns.items()}
    kept = [column for column in columns if names[column] or not _is_blank(columns[column])]
    return pa.table([columns[column] for column in kept], [names[column] for column in kept])


def _class_cells(cells: pa.Array, indexes: Doubles, classes: tuple[str, ...]) -> pa.Array:
    """Indexes stay indexes, and names take the slot's spelling."""
    chosen = pa.array(np.nan_to_num(indexes).astype(np.int64))
    cells = pc.utf8_trim_whitespace(cells)
    by_index = pc.and_(pc.match_substring_regex(cells, r"^\d+([.,]0*)?$"), not any(c[:1].isdigit() for c in classes))
    return pc.if_else(by_index, chosen.cast(pa.string()), pa.array(classes).take(chosen))


def _numbers_if_all_are(array: pa.Array, slot: Slot) -> pa.Array:
    if not pa.types.is_string(array.type):
        return array
    array = pc.utf8_trim_whitespace(array)
    if pc.all(pc.match_substring_regex(array, r"^(0|-?[1-9]\d{0,17})$")).as_py():
        return array.cast(pa.int64())
    if (
        pc.all(pc.match_substring_regex(array, r"^[-+\d.,eE]+$")).as_py()
        and pc.any(pc.match_substring_regex(array, "[.,]")).as_py()
    ):
        try:
            numbers = Cells(slot.data).numbers({"": array})[""]
        except BadTable:
            return array
        return array if np.isnan(numbers).any() else pa.array(numbers)
    return array


def _is_blank(array: pa.Array) -> bool:
    return pa.types.is_string(array.type) and not pc.any(pc.not_equal(array, "")).as_py()


def _vectors(like: TableFile) -> dict[str, list[str]]:
    """The columns that the slot's own file holds together."""
    spelled = {column: name for name, column in like.found.items()}
    vectors: dict[str, list[str]] = {}
    for column, (key, index) in enumerate(getattr(like.source, "places", ())):
        if isinstance(index, int):
            vectors.setdefault(key, []).append(spelled.get(column, like.names[column]))
    return vectors

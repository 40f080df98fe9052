"""Writes a table in the plainest form of each format."""

import csv
import io
import zipfile
from collections.abc import Mapping, Sequence
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from interlock.artifacts.tables.file import Format


def write_table(
    table: pa.Table, file: IO[bytes], form: Format, row_shapes: Mapping[str, tuple[int, ...]] | None = None
) -> None:
    """`row_shapes` gives NPZ columns of vectors more axes than one."""
    if form == "parquet":
        pq.write_table(table, file)
    elif form == "npz":
        _write_npz(table, file, row_shapes or {})
    else:
        _write_text(table, file, "\t" if form == "tsv" else ",")


def with_vectors(table: pa.Table, vectors: Mapping[str, Sequence[str]]) -> pa.Table:
    """Gathers columns such as `obs_0`, `obs_1`, ... into one, `obs`, where the table has them all."""
    for key, names in vectors.items():
        if set(names) <= set(table.column_names):
            cells = np.stack([table[name].to_numpy() for name in names], axis=1)
            vector = pa.FixedSizeListArray.from_arrays(cells.ravel(), len(names))
            table = table.drop_columns(names[1:])
            table = table.set_column(table.column_names.index(names[0]), key, vector)
    return table


def _write_npz(table: pa.Table, file: IO[bytes], row_shapes: Mapping[str, tuple[int, ...]]) -> None:
    with zipfile.ZipFile(file, "w") as archive:  # np.savez has keywords that a column could be named for
        for name, column in zip(table.column_names, table.columns, strict=True):
            array = _array(column.combine_chunks())
            shape = row_shapes.get(name) if array.ndim > 1 else None
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.reshape(-1, *shape) if shape else array)


def _array(column: pa.Array) -> np.typing.NDArray[np.generic]:
    if isinstance(column.type, pa.FixedSizeListType):
        return _array(column.flatten()).reshape(len(column), -1)
    array = np.asarray(column.to_numpy(zero_copy_only=False))
    return array.astype(str) if array.dtype.hasobject else array


def _write_text(table: pa.Table, file: IO[bytes], separator: str) -> None:
    """Arrow would quote every name and word, and `np.genfromtxt` does not unquote them."""
    csv.writer(header := io.StringIO(), delimiter=separator, lineterminator="\n").writerow(table.column_names)
    file.write(header.getvalue().encode())
    texts = [column for column in table.columns if pa.types.is_string(column.type)]
    special = any(pc.any(pc.match_substring_regex(column, f'["\r\n{separator}]')).as_py() for column in texts)
    options = pyarrow.csv.WriteOptions(
        include_header=False, delimiter=separator, quoting_style="needed" if special else "none"
    )
    pyarrow.csv.write_csv(table, file, options)

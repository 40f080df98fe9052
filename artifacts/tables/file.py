"""Opens a table of any format, finds the wanted columns in it, and gives them as numbers."""

import csv
import difflib
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa

from interlock.artifacts.data_policy import Layout
from interlock.artifacts.tables.binary import NpzSource, ParquetSource
from interlock.artifacts.tables.cells import Cells, Doubles, class_indexes, label_codes
from interlock.artifacts.tables.source import MAX_CELLS, MAX_COLUMNS, BadTable, Source, folded, without_unit
from interlock.artifacts.tables.text import COMPRESSIONS, TextSource
from interlock.artifacts.tables.times import Times, stated_unit

# How a column that is not plain numbers is read: "time" as seconds, "label" as one number for each distinct label,
# and a tuple of classes as the index of each cell's class.
Kind = Literal["time", "label"] | tuple[str, ...]
Format = Literal["csv", "tsv", "parquet", "npz"]

_NOT_READ = (".xls", ".xlsx", ".ods", ".json", ".jsonl", ".npy", ".h5", ".hdf5", ".mat", ".pkl", ".zip", ".tar", ".xz")


def table_format(path: Path) -> Format:
    suffix = (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()
    if suffix in _NOT_READ:
        raise BadTable(f"{path}: {suffix} files are not read; save the table as CSV, Parquet or NPZ")
    formats: dict[str, Format] = {".parquet": "parquet", ".pq": "parquet", ".npz": "npz", ".tsv": "tsv", ".tab": "tsv"}
    return formats.get(suffix, "csv")


class TableFile:
    """`found` maps each required name, and each optional one that the file has, to its place among `names`.

    A slot's `data` section serves as `layout`.
    """

    def __init__(
        self,
        path: Path,
        required: Sequence[str] = (),
        optional: Sequence[str] = (),
        *,
        kinds: Mapping[str, Kind] | None = None,
        layout: Layout | None = None,
        max_cells: int = MAX_CELLS,
    ) -> None:
        self.path, self.kinds, self.layout, self.max_cells = path, kinds or {}, layout or Layout(), max_cells
        self.format, self.required = table_format(path), set(required)
        with self._explained():
            self.source = self._open([*required, *optional])
            self.names = list(self.source.names)
            if len(self.names) > MAX_COLUMNS:
                raise BadTable(f"has more than {MAX_COLUMNS:,} columns")
            self.found = _locate(self.names, required, optional)

    def batches(self) -> Iterator[dict[str, Doubles]]:
        return (values for values, _ in self.batches_with_cells(list(dict.fromkeys(self.found.values()))))

    def batches_with_cells(self, columns: Sequence[int]) -> Iterator[tuple[dict[str, Doubles], dict[int, pa.Array]]]:
        """Also gives `columns`, which include those found, as the file holds them."""
        cells, count = Cells(self.layout), 0
        numeric = {name: column for name, column in self.found.items() if name not in self.kinds}
        timed = (name for name in self.found if self.kinds.get(name) == "time")
        times = {name: Times(name, self.time_unit(name), cells, self.layout.time_format) for name in timed}
        with self._explained():
            self._limit(self.source.declared_rows(columns) * len(columns))
            for arrays in self.source.batches(columns, set(numeric.values()), lambda: cells.decimal) if columns else ():
                count += len(arrays) * len(arrays[0])
                self._limit(count)
                raw = dict(zip(columns, arrays, strict=True))
                values = cells.numbers({name: raw[column] for name, column in numeric.items()})
                for name in self.found.keys() - numeric.keys():
                    kind, array = self.kinds[name], raw[self.found[name]]
                    if isinstance(kind, tuple):
                        values[name] = class_indexes(array, kind)
                    else:
                        values[name] = times[name].seconds(array) if kind == "time" else label_codes(array)
                if len(arrays[0]):
                    yield {name: values[name] for name in self.found}, raw

    def time_unit(self, name: str) -> float | None:
        """In seconds, if the file states one for this column."""
        column = self.found[name]
        return stated_unit(self.names[column]) or stated_unit(f"({self.source.units.get(column, '').strip('()[]')})")

    def _limit(self, cells: int) -> None:
        if cells > self.max_cells:
            raise BadTable(f"has more than {self.max_cells:,} cells, which is the limit")

    def _open(self, wanted: Sequence[str]) -> Source:
        self.path.stat()
        if not self.path.is_file():
            raise BadTable("is not a file")
        with self.path.open("rb") as file:
            start = file.read(24)
        if start == b"version https://git-lfs.":
            raise BadTable("is a Git LFS pointer, not the table; run `git lfs pull`")
        if self.format == "parquet":
            return ParquetSource(self.path)
        return NpzSource(self.path) if self.format == "npz" else TextSource(self.path, wanted, self.layout)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """The libraries' own messages can quote cells, so they are not passed on."""
        try:
            yield
        except BadTable as error:
            raise BadTable(f"{self.path}: {error}") from None
        except MemoryError:
            raise
        except (OSError, ValueError, EOFError, pa.ArrowException, zipfile.BadZipFile, zlib.error, csv.Error) as error:
            cause = error.strerror if isinstance(error, OSError) and error.errno else None
            damaged = f"cannot be read as {self.format}: it is cut short, damaged, or holds a type that is not a number"
            raise BadTable(f"{self.path}: {cause or damaged}") from None


def column_names(path: Path, layout: Layout | None = None, known: Sequence[str] = ()) -> list[str]:
    """The named columns. Names that are `known` to be there help to find the header."""
    return [name for name in TableFile(path, (), known, layout=layout).names if name]


def read_columns(
    path: Path,
    required: Sequence[str],
    optional: Sequence[str] = (),
    *,
    kinds: Mapping[str, Kind] | None = None,
    layout: Layout | None = None,
) -> dict[str, Doubles]:
    """Whole columns, under the names that were asked for. An optional one that the file lacks is left out."""
    file = TableFile(path, required, optional, kinds=kinds, layout=layout)
    batches = list(file.batches())
    return {name: np.concatenate([np.empty(0), *(batch[name] for batch in batches)]) for name in file.found}


def _locate(names: Sequence[str], required: Sequence[str], optional: Sequence[str]) -> dict[str, int]:
    """An exact name wins over one in another case, and that over one with a unit."""
    spellings: list[dict[str, list[int]]] = [{}, {}, {}]
    for column, name in enumerate(names):
        for index, spelling in zip(spellings, (name, folded(name), folded(without_unit(name))), strict=True):
            index.setdefault(spelling, []).append(column)
    found = {}
    for name in (*required, *optional):
        columns = spellings[0].get(name) or spellings[1].get(folded(name)) or spellings[2].get(folded(name)) or []
        if not columns and name.endswith("_0") and f"{name[:-1]}1" not in required:  # a vector of one
            columns = [] if name[:-2] in (*required, *optional) else spellings[1].get(folded(name[:-2]), [])
        if len(columns) > 1:
            raise BadTable(f"has {len(columns)} columns named {name!r}; rename all but one")
        if columns:
            found[name] = columns[0]
    if absent := [name for name in required if name not in found]:
        unused = [name for column, name in enumerate(names) if column not in found.values()]
        close = difflib.get_close_matches(absent[0], unused, n=1)
        hint = f"; is {close[0]!r} meant?" if close else ""
        if any("\ufffd" in name for name in unused):
            hint = "; its header is not UTF-8, so save it as CSV UTF-8 or set `encoding`"
        more = f" and {len(absent) - 8} more" if len(absent) > 8 else ""
        raise BadTable(f"has no column {', '.join(map(repr, absent[:8]))}{more}{hint}")
    return found

"""Parquet and NPZ. A column of vectors, `obs`, reads as `obs_0`, `obs_1` and so on."""

import math
import zipfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from interlock.artifacts.tables.source import BATCH_CELLS, MAX_COLUMNS, MAX_UNPACKED_BYTES, BadTable


class _Vectors:
    """`places[i]` is where `names[i]` is stored: a key, and an index or a field inside it."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.units: dict[int, str] = {}
        self.places: list[tuple[str, int | str | None]] = []

    def _declare(self, key: str, width: int | None) -> None:
        if len(self.names) + (width or 1) > MAX_COLUMNS:
            raise BadTable(f"has more than {MAX_COLUMNS:,} columns")
        for index in [None] if width is None else range(width):
            self.names.append(key if width in (None, 1) else f"{key}_{index}")
            self.places.append((key, index))


class ParquetSource(_Vectors):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        with self._open() as file:
            groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
            self.rows = int(file.metadata.num_rows)
            if any(group.total_byte_size > MAX_UNPACKED_BYTES for group in groups):
                raise BadTable(f"has a row group of more than {MAX_UNPACKED_BYTES >> 30} GiB; write smaller ones")
            for field in file.schema_arrow:
                width = None
                if isinstance(field.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
                    first = next(file.iter_batches(64, columns=[field.name]), None)
                    width = first and pc.max(pc.list_value_length(first[0])).as_py()
                self._declare(field.name, width or None)

    def declared_rows(self, columns: Sequence[int]) -> int:
        return self.rows

    def _open(self) -> pq.ParquetFile:
        return pq.ParquetFile(self.path, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True)

    def batches(self, columns: Sequence[int], numeric: Collection[int], decimal: object) -> Iterator[list[pa.Array]]:
        places = [self.places[column] for column in columns]
        keys = list(dict.fromkeys(key for key, _ in places))
        with self._open() as file:
            for batch in file.iter_batches(BATCH_CELLS // len(columns), columns=keys, use_threads=False):
                yield [batch[key] if index is None else pc.list_element(batch[key], index) for key, index in places]


class NpzSource(_Vectors):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self.lengths: dict[str, int] = {}
        self.row_shapes: dict[str, tuple[int, ...]] = {}
        with zipfile.ZipFile(path) as archive:
            for member in archive.namelist():
                if not member.endswith(".npy"):
                    continue
                key = member.removesuffix(".npy")
                with archive.open(member) as file:
                    shape, _, dtype = _header(file)
                if not shape:
                    continue
                self.lengths[key], self.row_shapes[key] = shape[0], shape[1:]
                if dtype.names and len(shape) == 1:
                    self.names += dtype.names
                    self.places += [(key, field) for field in dtype.names]
                else:
                    self._declare(key, math.prod(shape[1:]) if shape[1:] else None)

    def declared_rows(self, columns: Sequence[int]) -> int:
        return max((self.lengths[self.places[column][0]] for column in columns), default=0)

    def batches(self, columns: Sequence[int], numeric: Collection[int], decimal: object) -> Iterator[list[pa.Array]]:
        places = [self.places[column] for column in columns]
        keys = list(dict.fromkeys(key for key, _ in places))
        lengths = {self.lengths[key] for key in keys}
        if len(lengths) > 1:
            raise BadTable(f"has arrays of different lengths: {', '.join(f'{k} {self.lengths[k]}' for k in keys[:8])}")
        with zipfile.ZipFile(self.path) as archive, ExitStack() as stack:
            rows = BATCH_CELLS // len(self.names) + 1
            readers = [_slices(stack.enter_context(archive.open(f"{key}.npy")), key, rows) for key in keys]
            for slices in zip(*readers, strict=True):
                arrays = dict(zip(keys, slices, strict=True))
                yield [_column(arrays[key], index) for key, index in places]


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    formats = np.lib.format
    read = formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
    return read(file)


def _slices(file: IO[bytes], key: str, rows: int) -> Iterator[NDArray[Any]]:
    shape, by_column, dtype = _header(file)
    if dtype.hasobject:
        raise BadTable(f"holds Python objects in {key!r}, which are never unpickled; save numbers or strings")
    row_bytes = dtype.itemsize * math.prod(shape[1:])
    rows_at_once = shape[0] if by_column else min(rows, shape[0])
    if rows_at_once * row_bytes > MAX_UNPACKED_BYTES:
        raise BadTable(f"needs more than {MAX_UNPACKED_BYTES >> 30} GiB to unpack {key!r}; save it as Parquet")
    for start in range(0, shape[0], rows_at_once or 1):
        count = min(rows_at_once, shape[0] - start)
        part = np.frombuffer(file.read(count * row_bytes), dtype)
        part = part.reshape((count, *shape[1:]), order="F" if by_column else "C")
        yield from (part[at : at + rows] for at in range(0, count, rows))


def _column(array: NDArray[Any], index: int | str | None) -> pa.Array:
    column = array[index] if isinstance(index, str) else array.reshape(len(array), -1)[:, index or 0]
    return pa.array(column.astype(column.dtype.newbyteorder("="), copy=False))

"""Delimited text, perhaps compressed, a block of whole rows at a time."""

import io
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import TextIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from interlock.artifacts.data_policy import Layout
from interlock.artifacts.tables.header import EMPTY_ROW, HEAD_LINES, find_header
from interlock.artifacts.tables.source import MAX_LINE, MAX_UNPACKED_BYTES, BadTable

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
BLOCK_CHARACTERS = 4 << 20
FOOT_CHARACTERS = 1 << 16

_TOTALS = re.compile(
    r'(?:(?:^|\n)"?(?:grand total|totals?|sum|mean|average):?"?[,;\t| ].*)+(?=[\s,;]*\Z)', re.IGNORECASE
)


class TextSource:
    def __init__(self, path: Path, wanted: Collection[str], layout: Layout) -> None:
        self.path, self.encoding, self.compression = path, layout.encoding, COMPRESSIONS.get(path.suffix.lower())
        with self._open() as file:
            head = list(islice(iter(lambda: _line(file), ""), HEAD_LINES))
        if any("\0" in line for line in head[:2]):
            raise BadTable("is not text; save it as CSV UTF-8, and end a compressed file's name in .gz, .bz2 or .zst")
        header = find_header(head, wanted, layout.columns)
        self.dialect, self.skip, self.names = header.dialect, header.skip, header.names
        self.units = header.units
        self.blanks = set(pyarrow.csv.ConvertOptions().null_values)

    def declared_rows(self, columns: Sequence[int]) -> int:
        return 0

    def batches(
        self, columns: Sequence[int], numeric: Collection[int], decimal: Callable[[], str | None]
    ) -> Iterator[list[pa.Array]]:
        with self._open() as file:
            size = sum(len(file.readline()) for _ in range(self.skip))
            while block := _block(file):
                if (size := size + len(block)) > MAX_UNPACKED_BYTES and self.compression:
                    raise BadTable(f"unpacks to more than {MAX_UNPACKED_BYTES >> 30} GiB; save it as Parquet")
                block = self.dialect.plain(block)
                clean = self._parse_clean(block, columns, numeric, decimal() or ".") if numeric else None
                arrays = clean or self._parse_untidy(block, columns)
                if not clean:
                    self._learn_words([array for at, array in zip(columns, arrays, strict=True) if at in numeric])
                yield arrays

    def _open(self) -> TextIO:
        file = io.BufferedReader(pa.input_stream(self.path, self.compression))
        return io.TextIOWrapper(file, self.encoding or json.detect_encoding(file.peek(4)), errors="replace")

    def _parse_clean(
        self, block: str, columns: Sequence[int], numeric: Collection[int], decimal: str
    ) -> list[pa.Array] | None:
        """None unless every cell is a plain number or blank, and no row is blank throughout."""
        try:
            arrays = self._parse(block, columns, numeric, None, decimal)
        except pa.ArrowInvalid:
            return None
        numbers = [array for column, array in zip(columns, arrays, strict=True) if column in numeric]
        if all(array.null_count for array in numbers) and pc.any(reduce(pc.and_, map(pc.is_null, numbers))).as_py():
            return None
        return arrays

    def _learn_words(self, arrays: Sequence[pa.Array]) -> None:
        """A historian has a few words for a bad reading. Once they count as blanks, the next blocks parse as clean."""
        for array in arrays if len(self.blanks) < 100 else ():
            words = array.filter(pc.greater_equal(array, "A")).unique()[:20].to_pylist()
            self.blanks |= {word for word in words if word.isascii() and word.strip().lower() not in ("true", "false")}

    def _parse_untidy(self, block: str, columns: Sequence[int]) -> list[pa.Array]:
        """A row with too few or too many cells cannot be trusted, and counts as a row of blanks."""
        block = EMPTY_ROW.sub("", block)
        if self.dialect.separator != " " and '"' in block:
            block = re.sub(f'(?<={re.escape(self.dialect.separator)}) +"', '"', block)
        ragged: list[int] = []
        arrays = self._parse(block or "\n", columns, (), ragged)
        return [pa.concat_arrays([array, pa.nulls(sum(ragged), pa.string())]) for array in arrays]

    def _parse(
        self, block: str, columns: Sequence[int], numeric: Collection[int], ragged: list[int] | None, decimal: str = "."
    ) -> list[pa.Array]:
        def skip(row: pyarrow.csv.InvalidRow) -> str:
            assert ragged is not None
            ragged.append(row.text.count("\n") + 1)
            return "skip"

        content = block.encode()
        names = [str(index) for index in range(len(self.names))]
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 1),
            pyarrow.csv.ParseOptions(
                delimiter=self.dialect.separator, invalid_row_handler=None if ragged is None else skip
            ),
            pyarrow.csv.ConvertOptions(
                include_columns=[names[index] for index in columns],
                column_types={names[index]: pa.float64() if index in numeric else pa.string() for index in columns},
                decimal_point=decimal,
                null_values=list(self.blanks),
            ),
        )
        return [column.combine_chunks() for column in table.columns]


def _line(file: TextIO) -> str:
    line = file.readline(MAX_LINE + 1)
    if len(line) > MAX_LINE:
        raise BadTable(f"has a line of more than {MAX_LINE:,} characters")
    return line


def _block(file: TextIO) -> str:
    """Whole rows, though a quoted cell may hold line ends. A spreadsheet's totals at the foot are no readings."""
    parts = [file.read(BLOCK_CHARACTERS), _line(file)]
    quotes = sum(part.count('"') for part in parts if '"' in part)
    while quotes % 2 and len(parts) < HEAD_LINES and (line := _line(file)):
        parts.append(line)
        quotes += line.count('"')
    block = "".join(parts).removesuffix("\x1a")
    if totals := _TOTALS.search(block, max(0, len(block) - FOOT_CHARACTERS)):
        rest = file.read(FOOT_CHARACTERS) + _line(file)
        block = block + rest if EMPTY_ROW.sub("", rest) else block[: totals.start()]
    return block if not block or block.endswith("\n") else block + "\n"

"""Delimited text. The header is the line that names the wanted columns, which also settles the separator."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TextIO

import pyarrow as pa
import pyarrow.csv

from interlock.artifacts.data_policy import Layout
from interlock.artifacts.tables.source import MAX_LINE, BadTable, folded, without_unit

SEPARATORS = ("\t", ";", ",", "|", " ")  # a space stands for any run of blanks
HEAD_LINES = 100
BLOCK_CHARACTERS = 4 << 20
FOOT_CHARACTERS = 1 << 16

_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")
_TOTALS = re.compile(
    r'(?:(?:^|\n)"?(?:grand total|totals?|sum|mean|average):?"?[,;\t| ].*)+(?=[\s,;]*\Z)', re.IGNORECASE
)
_EMPTY_ROW = re.compile(r'^(?:[ \t,;|"]*|#[^,;\t|\n]*)\n', re.MULTILINE)


class TextSource:
    def __init__(self, path: Path, wanted: Collection[str], layout: Layout) -> None:
        self.path, self.layout = path, layout
        with self._open() as file:
            head = list(islice(iter(lambda: _line(file), ""), HEAD_LINES))
        if any("\0" in line for line in head[:2]):
            raise BadTable(
                "is not UTF-8 text; save it as CSV UTF-8, or set `encoding` (utf-16 for Excel's Unicode text)"
            )
        lines = {number: line for number, line in enumerate(head) if not _EMPTY_ROW.fullmatch(line.rstrip() + "\n")}
        # NumPy's savetxt writes the header as a comment.
        comments = {number: line[1:] for number, line in enumerate(head) if line.startswith("#")}
        if not lines:
            raise BadTable("is empty")
        rows = {
            separator: {number: _fields(line, separator) for number, line in (lines | comments).items()}
            for separator in SEPARATORS
        }
        self.separator, self.skip, self.names = _find_header(rows, {folded(name) for name in wanted}, layout.columns)

    def declared_rows(self, columns: Sequence[int]) -> int:
        return 0

    def batches(self, columns: Sequence[int], numeric: Collection[int]) -> Iterator[list[pa.Array]]:
        with self._open() as file:
            for _ in range(self.skip):
                file.readline()
            while block := _block(file):
                if self.separator == " ":
                    block = re.sub(r"(?m)^ | $", "", re.sub(r"[ \t]+", " ", block))
                yield self._parse_clean(block, columns, numeric) or self._parse_untidy(block, columns)

    def _open(self) -> TextIO:
        return self.path.open(encoding=self.layout.encoding, errors="replace")

    def _parse_clean(self, block: str, columns: Sequence[int], numeric: Collection[int]) -> list[pa.Array] | None:
        if self.layout.decimal == "," or not numeric:
            return None
        try:
            arrays = self._parse(block, columns, numeric, None)
        except pa.ArrowInvalid:
            return None
        return None if any(array.null_count for array in arrays) else arrays

    def _parse_untidy(self, block: str, columns: Sequence[int]) -> list[pa.Array]:
        """A row with too few or too many cells cannot be trusted, and counts as a row of blanks."""
        block = _EMPTY_ROW.sub("", block)
        if self.separator != " " and '"' in block:
            block = re.sub(f'(?<={re.escape(self.separator)}) +"', '"', block)
        ragged: list[int] = []
        arrays = self._parse(block or "\n", columns, (), ragged)
        return [pa.concat_arrays([array, pa.nulls(sum(ragged), pa.string())]) for array in arrays]

    def _parse(
        self, block: str, columns: Sequence[int], numeric: Collection[int], ragged: list[int] | None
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
            pyarrow.csv.ParseOptions(delimiter=self.separator, invalid_row_handler=None if ragged is None else skip),
            pyarrow.csv.ConvertOptions(
                include_columns=[names[index] for index in columns],
                column_types={names[index]: pa.float64() if index in numeric else pa.string() for index in columns},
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
        block = block + rest if _EMPTY_ROW.sub("", rest) else block[: totals.start()]
    return block if not block or block.endswith("\n") else block + "\n"


def _fields(line: str, separator: str) -> list[str]:
    line = " ".join(line.split()) if separator == " " else line.rstrip("\n")
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _find_header(
    rows: dict[str, dict[int, list[str]]], wanted: set[str], stated: Sequence[str]
) -> tuple[str, int, list[str]]:
    """The separator, the number of lines before the data, and a name for each cell of a row."""
    widths = {separator: _usual_width(list(lines.values())) for separator, lines in rows.items()}

    def matches(cells: list[str]) -> int:
        return len(wanted & {folded(name) for cell in cells for name in (cell, without_unit(cell))})

    def fits(separator: str, cells: list[str]) -> bool:
        """Rows may end in a separator that the header lacks."""
        padded = (row[-1:] == [""] for row in rows[separator].values() if len(row) == widths[separator])
        return len(cells) == widths[separator] or (len(cells) == widths[separator] - 1 and all(padded))

    def merit(place: tuple[str, int]) -> tuple[int, ...]:
        cells = rows[place[0]][place[1]]
        words = {cell for cell in cells if cell and not _NUMBER.fullmatch(cell)}
        followed = place[1] + 1 in rows[place[0]]
        return (
            matches(cells),
            fits(place[0], cells) and len(cells) > 1 and bool(words),
            place[0] != " ",
            len(words),
            followed,
            -place[1],
        )

    separator, number = max(((separator, number) for separator in rows for number in rows[separator]), key=merit)
    names = rows[separator][number]
    if stated and not (matches(names) or [*map(folded, names)] == [*map(folded, stated)]):
        return _without_header(rows, widths, stated)
    numbers = sum(bool(_NUMBER.fullmatch(name)) for name in names)
    if not matches(names) and (wanted or 2 * numbers >= len(names) or not fits(separator, names)):
        raise BadTable(
            f"has no header that names {'the columns' if not wanted else 'any wanted column'} in its first "
            f"{HEAD_LINES} lines; add one, or list the names in order under `columns`"
        )
    below = [cells for later, cells in rows[separator].items() if later > number]
    width = _usual_width(below) if below else len(names)
    surplus = [cells[len(names) :] for cells in below if len(cells) == width]
    if any(names[width:]) or any(map(any, surplus)):
        raise BadTable(
            f"has {len(names)} names in its header (line {number + 1}) but {width} cells in most rows; "
            "name every column, and quote cells that hold the separator"
        )
    return separator, number + 1, (names + [""] * width)[:width]


def _without_header(
    rows: dict[str, dict[int, list[str]]], widths: dict[str, int], stated: Sequence[str]
) -> tuple[str, int, list[str]]:
    for separator, lines in rows.items():
        for number, cells in lines.items():
            fits = len(cells) == widths[separator] >= len(stated) and not any(cells[len(stated) :])
            if fits and any(map(_NUMBER.fullmatch, cells)):
                return separator, number, [*stated, *cells[len(stated) :]]
    raise BadTable(f"has {max(widths.values())} cells in most rows, but `columns` lists {len(stated)} names")


def _usual_width(rows: list[list[str]]) -> int:
    """Rows that hold a number say more than titles and notes do."""
    data = [cells for cells in rows if any(map(_NUMBER.fullmatch, cells))] or rows
    return Counter(map(len, reversed(data))).most_common(1)[0][0]

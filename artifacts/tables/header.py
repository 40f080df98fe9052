"""Finds a text table's header: the line that names the wanted columns, which also settles the separator."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from interlock.artifacts.tables.source import BadTable, folded, without_unit

HEAD_LINES = 100
EMPTY_ROW = re.compile(r'^(?:[ \t,;|"]*|#[^,;\t|\n]*)\n', re.MULTILINE)

_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eEdD][-+]?\d+)?")
_DATE = r"\d{1,4}[-/.]\w{1,3}[-/.]\d{1,4}|\d\d? [A-Za-z]{3} \d{4}"
_READING = re.compile(rf"^[^A-Za-z]*\d[^A-Za-z]*$|^{_NUMBER.pattern}$|{_DATE}|^(true|false)$", re.IGNORECASE)
_TIMESTAMP = re.compile(rf"(?<!\S)(?:{_DATE}) \d\d?:\d\d\S*(?: (?:[AP]M|[-+]\d\d:\d\d)(?!\S))?")


@dataclass(frozen=True)
class Dialect:
    """A space stands for any run of blanks. With `timestamps`, the one between a date and its time parts no cells."""

    separator: str
    timestamps: bool = False

    def plain(self, text: str) -> str:
        """The same lines, with one separator between cells."""
        if self.separator != " ":
            return text
        text = text.replace("\t", " ")
        while "  " in text:
            text = text.replace("  ", " ")
        text = text.replace("\n ", "\n").replace(" \n", "\n").strip(" ")
        return _TIMESTAMP.sub(r'"\g<0>"', text) if self.timestamps else text

    def cells(self, line: str) -> list[str]:
        reader = csv.reader([self.plain(line).rstrip("\n")], delimiter=self.separator, skipinitialspace=True)
        return [cell.strip() for cell in next(reader)]


DIALECTS = (*map(Dialect, "\t;,| "), Dialect(" ", timestamps=True))


@dataclass(frozen=True)
class Header:
    """`skip` lines come before the data. There is a name, perhaps empty, for each cell of a row, and perhaps a unit."""

    dialect: Dialect
    skip: int
    names: list[str]
    units: dict[int, str] = field(default_factory=dict)


class _Head:
    """The first lines of a file, by their numbers, as one dialect reads them."""

    def __init__(self, lines: dict[int, str], dialect: Dialect) -> None:
        self.lines, self.dialect = lines, dialect
        self.rows = {number: dialect.cells(line) for number, line in lines.items()}
        self.width = _usual_width(list(self.rows.values()))

    def below(self, number: int, width: int) -> dict[int, list[str]]:
        return {later: cells for later, cells in self.rows.items() if later > number and len(cells) == width}

    def fits(self, number: int) -> bool:
        """Rows may end in a separator that the header lacks, or start with a name of their own."""
        width = len(self.rows[number])
        if width != self.width - 1:
            return width == self.width
        return all(not cells[-1] for cells in self.below(-1, self.width).values()) or self.names_rows(number)

    def units(self, number: int) -> dict[int, str]:
        """Loggers put them on the line under the header: words, where the line after has numbers."""
        cells, after = self.rows.get(number + 1, []), self.rows.get(number + 2, [])
        if any(map(_READING.search, cells)) or not any(map(_NUMBER.fullmatch, after)):
            return {}
        return dict(enumerate(cells))

    def names_rows(self, number: int) -> bool:
        """R and pandas leave row names out of the header. They are quoted where numbers are not, or count the rows."""
        rows = self.below(number, len(self.rows[number]) + 1)
        first = [cells[0] for cells in rows.values()]
        if not any(cells[-1] for cells in rows.values()) or len(set(first)) < len(first):
            return False
        counted = any(first == [str(start + at) for at in range(len(first))] for start in (0, 1))
        quoted = all(self.lines[at][:1] == '"' and self.lines[at].count('"') < 2 * len(rows[at]) for at in rows)
        return quoted or (counted and len(first) > 2)


def find_header(first_lines: Sequence[str], wanted: Collection[str], stated: Sequence[str]) -> Header:
    """`stated` names the columns of a file that turns out to have no header."""
    lines = {number: line for number, line in enumerate(first_lines) if not EMPTY_ROW.fullmatch(line.rstrip() + "\n")}
    if not lines:
        raise BadTable("is empty")
    # NumPy's savetxt writes the header as a comment.
    lines |= {number: line[1:] for number, line in enumerate(first_lines) if line.startswith("#")}
    heads, sought = [_Head(lines, dialect) for dialect in DIALECTS], set(map(folded, wanted))

    def matches(cells: list[str]) -> int:
        return len(sought & {folded(name) for cell in cells for name in (cell, without_unit(cell))})

    def merit(place: tuple[_Head, int]) -> tuple[int, ...]:
        head, number = place
        cells = head.rows[number]
        words = {cell for cell in cells if cell and not _NUMBER.fullmatch(cell)}
        fits = len(cells) > 1 and bool(words) and head.fits(number)
        return matches(cells), fits, head.dialect.separator != " ", len(words), number + 1 in lines, -number

    head, number = max(((head, number) for head in heads for number in lines), key=merit)
    names = head.rows[number]
    if stated and not (matches(names) or [*map(folded, names)] == [*map(folded, stated)]):
        return _without_header(heads, stated)
    numbers = sum(bool(_NUMBER.fullmatch(name)) for name in names)
    if not matches(names) and (wanted or 2 * numbers >= len(names) or not head.fits(number)):
        raise BadTable(
            f"has no header that names {'the columns' if not wanted else 'any wanted column'} in its first "
            f"{HEAD_LINES} lines; add one, or list the names in order under `columns`"
        )
    names, units = _name_each_cell(head, number), head.units(number)
    return Header(head.dialect, number + 1 + bool(units), names, units)


def _name_each_cell(head: _Head, number: int) -> list[str]:
    names = head.rows[number]
    width = _usual_width([cells for later, cells in head.rows.items() if later > number] or [names])
    if width == len(names) + 1 and head.names_rows(number):
        return ["", *names]
    if any(names[width:]) or any(any(cells[len(names) :]) for cells in head.below(number, width).values()):
        raise BadTable(
            f"has {len(names)} names in its header (line {number + 1}) but {width} cells in most rows; "
            "name every column, row names too, and quote cells that hold the separator"
        )
    return (names + [""] * width)[:width]


def _without_header(heads: Sequence[_Head], stated: Sequence[str]) -> Header:
    for head in heads:
        for number, cells in head.rows.items():
            fits = len(cells) == head.width >= len(stated) and not any(cells[len(stated) :])
            if fits and any(map(_NUMBER.fullmatch, cells)):
                return Header(head.dialect, number, [*stated, *cells[len(stated) :]])
    widest = max(head.width for head in heads)
    raise BadTable(f"has {widest} cells in most rows, but `columns` lists {len(stated)} names")


def _usual_width(rows: list[list[str]]) -> int:
    """Rows that hold a number say more than titles and notes do."""
    data = [cells for cells in rows if any(map(_NUMBER.fullmatch, cells))] or rows
    return Counter(map(len, reversed(data))).most_common(1)[0][0]

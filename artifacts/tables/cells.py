"""Cells as numbers. Whatever is blank or is not a reading becomes NaN; what could be read two ways is refused."""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from interlock.artifacts.data_policy import Layout
from interlock.artifacts.tables.source import BadTable, folded

Doubles = NDArray[np.float64]

_PLAIN = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_CLOCKS = (" %H:%M:%S", " %H:%M", " %I:%M:%S %p", " %I:%M %p", "")
_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d-%b-%Y", "%d %b %Y", "%b %d, %Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y")
_ISO = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,9})?)?)?"
_ZONE = r"(Z|[-+]\d\d(:?\d\d)?)$"


class Cells:
    """Remembers the decimal mark and the date format from one batch of a file to the next."""

    def __init__(self, layout: Layout) -> None:
        self.decimal: str | None = layout.decimal
        self.stated = layout.decimal is not None
        self.dates: Sequence[str] = [*_DATES, *(date.replace("%Y", "%y") for date in _DATES[2:])]
        self.time_format = layout.time_format
        self.markers = np.array([mark for mark in map(_number, layout.missing.values) if mark is not None], np.float32)

    def numbers(self, columns: dict[str, pa.Array]) -> dict[str, Doubles]:
        texts = {name: _minus_first(_tidy(array)) for name, array in columns.items() if not _is_numeric(array.type)}
        if not self.stated:
            self._settle_decimal(texts)
        found = {name: self._parse(texts[name]) if name in texts else _doubles(columns[name]) for name in columns}
        if len(self.markers):
            with np.errstate(over="ignore"):
                bad = {name: np.isin(values.astype(np.float32), self.markers) for name, values in found.items()}
            return {name: np.where(bad[name], np.nan, values) for name, values in found.items()}
        return found

    def _settle_decimal(self, texts: dict[str, pa.Array]) -> None:
        def columns(mark: str, other: str) -> tuple[list[str], list[str]]:
            """Those where `mark` is surely the decimal mark, and those where it may group thousands."""
            marked = rf"^[-+]?(\d*|\d{{1,3}}([{other} ']\d{{3}})+)[{mark}]\d+([eE][-+]?\d+)?$"
            sure: list[str] = []
            unsure: list[str] = []
            for name, text in texts.items():
                cells = text.filter(pc.match_substring(text, mark))
                cells = cells.filter(pc.match_substring_regex(cells, marked))
                if len(cells):
                    grouped = pc.all(pc.match_substring_regex(cells, rf"^[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}$")).as_py()
                    (unsure if grouped else sure).append(name)
            return sure, unsure

        commas, maybe_commas = columns(",", ".")
        if not (commas or maybe_commas or self.decimal == ","):
            return
        points, maybe_points = columns(".", ",")
        comma, point = bool(commas) or self.decimal == ",", bool(points) or self.decimal == "."
        if comma and point:
            raise BadTable(f"mixes decimal commas and points (see {(commas or points)[0]!r}); use one of them")
        unsure = [name for name in maybe_points if name not in commas] if comma else [] if point else maybe_commas
        if unsure:
            raise BadTable(
                f"has numbers like {'1.234' if comma else '1,234'} in {unsure[0]!r}, which could be a decimal or "
                "thousands; set `decimal` to ',' or '.'"
            )
        self.decimal = "," if comma else "."

    def _parse(self, text: pa.Array) -> Doubles:
        mark, other = (",", ".") if self.decimal == "," else (".", ",")
        if pc.any(pc.match_substring_regex(text, f"[{other} ']")).as_py():
            grouped = pc.match_substring_regex(text, rf"^[-+]?[1-9]\d{{0,2}}([{other} ']\d{{3}})+([{mark}]\d*)?$")
            stray = pc.if_else(pc.match_substring(text, other), None, text)
            text = pc.if_else(grouped, pc.replace_substring_regex(text, f"[{other} ']", ""), stray)
        if mark == ",":
            text = pc.replace_substring(text, ",", ".")
        plain = pc.match_substring_regex(text, _PLAIN)
        values = _doubles(pc.if_else(plain, text, None))
        if not pc.all(plain).as_py():
            truth = _doubles(pc.index_in(pc.utf8_lower(text), pa.array(["false", "true"])))
            values = np.where(np.isnan(values), truth, values)
        return values

    def seconds(self, name: str, array: pa.Array) -> Doubles:
        """Numbers stay as they are. Timestamps become seconds since 1970, in UTC unless they name a zone."""
        if pa.types.is_timestamp(array.type) or pa.types.is_date(array.type):
            return _since_1970(array)
        if pa.types.is_duration(array.type):
            return _doubles(array.cast(pa.duration("ns")).cast(pa.int64())) / 1e9
        if _is_numeric(array.type):
            return _doubles(array)
        text = _tidy(array)
        if self.time_format:
            return _strptime(text, self.time_format)
        values = self.numbers({name: text})[name]
        for pattern, zone in ((_ISO + "$", None), (_ISO + _ZONE, "UTC")):
            stamps = pc.if_else(pc.match_substring_regex(text, pattern), text, None)
            try:
                values = np.fmax(values, _since_1970(stamps.cast(pa.timestamp("ns", zone))))
            except pa.ArrowInvalid:
                raise BadTable(f"has a date in {name!r} that does not exist") from None
        return values if 2 * np.isnan(values).sum() <= len(values) else self._local_dates(name, text)

    def _local_dates(self, name: str, text: pa.Array) -> Doubles:
        fraction = np.nan_to_num(
            _doubles(pc.extract_regex(text, r":\d\d(?P<part>\.\d+|$)").field(0).cast(pa.string()), "0")
        )
        text = pc.replace_substring_regex(text, r"(:\d\d)\.\d+", r"\1")
        readings = {}
        for date in self.dates:
            if not np.isnan(_any_clock(text[:100], date)).all():
                readings[date] = _any_clock(text, date)
        counts = {date: np.isfinite(values).sum() for date, values in readings.items()}
        best = [date for date in readings if counts[date] == max(counts.values())]
        if not best or any(not np.array_equal(readings[best[0]], readings[date], equal_nan=True) for date in best):
            cause = "could be day first or month first" if best else "are not in a known form"
            raise BadTable(f"has times in {name!r} that {cause}; set `time_format`, such as '%d/%m/%Y %H:%M:%S'")
        self.dates = best
        return np.asarray(readings[best[0]] + fraction)


def class_indexes(array: pa.Array, classes: Sequence[str]) -> Doubles:
    """A cell names its class or, unless the classes' names are numbers, gives its index."""
    known = {_label(name): float(index) for index, name in enumerate(classes)}
    if all(_number(name) is None for name in classes):
        known |= {_label(str(index)): float(index) for index in range(len(classes))}
    if len(classes) == 2 and 0.0 in known and 1.0 in known:
        known = {"false": known[0.0], "true": known[1.0]} | known
    exact = {name: float(index) for index, name in enumerate(classes)}
    return _by_distinct_cell(array, lambda cell: exact.get(cell, known.get(_label(cell), np.nan)))


def label_codes(array: pa.Array) -> Doubles:
    """Equal labels get equal numbers, in every file. A number stands for itself."""

    def code(cell: str) -> float:
        number = _number(cell)
        if number is not None and abs(number) < 2**53:
            return number
        return float(int.from_bytes(hashlib.sha256(folded(cell).encode()).digest()[:6])) if cell else np.nan

    return _by_distinct_cell(array, code)


def _by_distinct_cell(array: pa.Array, convert: Callable[[str], float]) -> Doubles:
    encoded = array if pa.types.is_dictionary(array.type) else array.dictionary_encode()
    cells = encoded.dictionary.cast(pa.string()).to_pylist()
    values = np.array([*(convert((cell or "").strip()) for cell in cells), np.nan])
    return np.asarray(values[encoded.indices.cast(pa.int64()).fill_null(len(cells)).to_numpy()])


def _label(cell: str) -> str | float:
    number = _number(cell)
    return folded(cell) if number is None else number


def _number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", ".")) if "_" not in cell and any(map(str.isdigit, cell)) else None
    except ValueError:
        return None


def _is_numeric(kind: pa.DataType) -> bool:
    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind))


def _doubles(array: pa.Array, blank: str | None = None) -> Doubles:
    if blank is not None:
        array = pc.if_else(pc.equal(array, ""), blank, array)
    if pa.types.is_floating(array.type):
        return np.asarray(array.to_numpy(zero_copy_only=False), np.float64)
    return np.asarray(array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def _tidy(array: pa.Array) -> pa.Array:
    text = pc.utf8_trim_whitespace(array.cast(pa.string()))
    if not pc.all(pc.string_is_ascii(text)).as_py():
        text = pc.replace_substring(pc.utf8_normalize(text, "NFKC"), "\u2212", "-")
    return text


def _minus_first(text: pa.Array) -> pa.Array:
    """Spreadsheets also write -1.5 as (1.5) and as 1.5-."""
    if not pc.any(pc.or_(pc.ends_with(text, ")"), pc.ends_with(text, "-"))).as_py():
        return text
    return pc.replace_substring_regex(text, r"^(?:\(([\d.,]+)\)|([\d.,]+)-)$", r"-\1\2")


def _since_1970(array: pa.Array) -> Doubles:
    return _doubles(array.cast(pa.timestamp("us"), safe=False).cast(pa.int64())) / 1e6


def _strptime(text: pa.Array, form: str) -> Doubles:
    return _since_1970(pc.strptime(text, form, "s", error_is_null=True))


def _any_clock(text: pa.Array, date: str) -> Doubles:
    values = np.fmax.reduce([_strptime(text, date + clock) for clock in _CLOCKS])
    return np.where(values > -3e9, values, np.nan)  # %Y also reads a year of two digits, as the first century

"""Cells as numbers. Whatever is blank or is not a reading becomes NaN; what could be read two ways is refused."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from interlock.artifacts.data_policy import Layout
from interlock.artifacts.tables.source import BadTable, folded

Doubles = NDArray[np.float64]

_PLAIN = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
# Fortran writes 1.0D+03, and drops the letter from an exponent of three digits.
_FORTRAN = r"^([-+]?[\d.]+)[dD]([-+]?\d+)$|^([-+]?\d*\.\d+)([-+]\d{3})$"


class Cells:
    """Remembers the decimal mark from one batch of a file to the next."""

    def __init__(self, layout: Layout) -> None:
        self.decimal: str | None = layout.decimal
        self.stated = layout.decimal is not None
        self.markers = np.array([mark for mark in map(_number, layout.missing.values) if mark is not None], np.float32)

    def numbers(self, columns: dict[str, pa.Array]) -> dict[str, Doubles]:
        texts = {name: _minus_first(tidy(array)) for name, array in columns.items() if not is_numeric(array.type)}
        if not self.stated:
            self._settle_decimal(texts)
        found = {name: self._parse(texts[name]) if name in texts else doubles(columns[name]) for name in columns}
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
        if mark == "." or not pc.any(pc.match_substring(text, ".")).as_py():
            with suppress(pa.ArrowInvalid):  # most columns of an untidy file are tidy
                usual = pc.replace_substring(text, ",", ".") if mark == "," else pc.replace_substring(text, "D", "E")
                return doubles(cast_all(usual, pa.float64()))
        if pc.any(pc.match_substring_regex(text, f"[{other} ']")).as_py():
            grouped = pc.match_substring_regex(text, rf"^[-+]?[1-9]\d{{0,2}}([{other} ']\d{{3}})+([{mark}]\d*)?$")
            stray = pc.if_else(pc.match_substring(text, other), None, text)
            text = pc.if_else(grouped, pc.replace_substring_regex(text, f"[{other} ']", ""), stray)
        if mark == ",":
            text = pc.replace_substring(text, ",", ".")
        plain = pc.match_substring_regex(text, _PLAIN).fill_null(True)
        values, odd = doubles(pc.if_else(plain, text, None)).copy(), text.filter(pc.invert(plain))
        fortran = pc.replace_substring_regex(odd, _FORTRAN, r"\1\3e\2\4")
        values[~plain.to_numpy(zero_copy_only=False)] = np.fmax(
            doubles(pc.if_else(pc.match_substring_regex(fortran, _PLAIN), fortran, None)),
            doubles(pc.index_in(pc.utf8_lower(odd), pa.array(["false", "true"]))),
        )
        return values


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


def cast_all(text: pa.Array, kind: pa.DataType) -> pa.Array:
    """Raises ArrowInvalid unless every cell converts. Each cell that fails is slow, so a few are tried first."""
    text[:64].cast(kind)
    return text.cast(kind)


def is_numeric(kind: pa.DataType) -> bool:
    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind))


def doubles(array: pa.Array) -> Doubles:
    if pa.types.is_floating(array.type):
        return np.asarray(array.to_numpy(zero_copy_only=False), np.float64)
    return np.asarray(array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def tidy(array: pa.Array) -> pa.Array:
    text = pc.utf8_trim_whitespace(array.cast(pa.string()))
    if not pc.all(pc.string_is_ascii(text)).as_py():
        text = pc.replace_substring(pc.utf8_normalize(text, "NFKC"), "\u2212", "-")
    return text


def _minus_first(text: pa.Array) -> pa.Array:
    """Spreadsheets also write -1.5 as (1.5) and as 1.5-."""
    if not pc.any(pc.or_(pc.ends_with(text, ")"), pc.ends_with(text, "-"))).as_py():
        return text
    return pc.replace_substring_regex(text, r"^(?:\(([\d.,]+)\)|([\d.,]+)-)$", r"-\1\2")

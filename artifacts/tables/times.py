"""A time column as seconds. Dates count from 1970, in UTC unless they name a zone."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from interlock.artifacts.tables.cells import Cells, Doubles, cast_all, doubles, is_numeric, tidy
from interlock.artifacts.tables.source import BadTable, without_unit
from interlock.artifacts.yamlfile import SECONDS_IN

_CLOCKS = (" %H:%M:%S", " %H:%M", " %I:%M:%S %p", " %I:%M %p", "")
_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d-%b-%Y", "%d %b %Y", "%b %d, %Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y")
_ISO = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,9})?)?)?"
_ZONE = r"(Z|[-+]\d\d(:?\d\d)?)$"

# A spreadsheet's serial dates count days.
_DAY, _SERIAL_1970, _SERIAL_1990, _SERIAL_2060 = 86400, 25569, 32874, 58441
# Logging intervals in seconds. As fractions of a day, none is near the period of a round rate in hertz.
_INTERVALS = (1, 2, 5, 10, 15, 20, 30, 60, 120, 300, 600, 900, 1200, 1800, 3600)


class Times:
    """Remembers the form of one column's times from one batch of a file to the next."""

    def __init__(self, name: str, unit: float | None, cells: Cells, time_format: str | None) -> None:
        self.name, self.unit, self.cells, self.time_format = name, unit, cells, time_format
        self.scale: tuple[float, float] | None = None
        self.dates: Sequence[str] = [*_DATES, *(date.replace("%Y", "%y") for date in _DATES[2:])]

    def seconds(self, array: pa.Array) -> Doubles:
        if pa.types.is_timestamp(array.type) or pa.types.is_date(array.type):
            return _since_1970(array)
        if pa.types.is_duration(array.type):
            return doubles(array.cast(pa.duration("ns")).cast(pa.int64())) / 1e9
        if is_numeric(array.type):
            return self._counted(doubles(array))
        text = tidy(array)
        if self.time_format:
            return _strptime(text, self.time_format)
        with suppress(pa.ArrowInvalid):
            return _since_1970(cast_all(text, pa.timestamp("ns")))
        values = self._counted(self.cells.numbers({self.name: text})[self.name])
        if not np.isnan(values).any():
            return values
        for pattern, zone in ((_ISO + "$", None), (_ISO + _ZONE, "UTC")):
            stamps = pc.if_else(pc.match_substring_regex(text, pattern), text, None)
            try:
                values = np.fmax(values, _since_1970(stamps.cast(pa.timestamp("ns", zone))))
            except pa.ArrowInvalid:
                raise BadTable(f"has a date in {self.name!r} that does not exist") from None
        return values if 2 * np.isnan(values).sum() <= len(values) else self._local_dates(text)

    def _counted(self, numbers: Doubles) -> Doubles:
        if self.scale is None and np.isfinite(numbers).any():
            self.scale = _scale(numbers[np.isfinite(numbers)], self.unit)
        origin, unit = self.scale or (0, 1)
        return np.round((numbers - origin) * unit, 3) if origin else numbers * unit

    def _local_dates(self, text: pa.Array) -> Doubles:
        part = pc.extract_regex(text, r":\d\d(?P<part>\.\d+|$)").field(0).cast(pa.string())
        fraction = np.nan_to_num(doubles(pc.if_else(pc.equal(part, ""), None, part)))
        text = pc.replace_substring_regex(text, r"(:\d\d)\.\d+", r"\1")
        readings = {}
        for date in self.dates:
            if not np.isnan(_any_clock(text[:100], date)).all():
                readings[date] = _any_clock(text, date)
        counts = {date: np.isfinite(values).sum() for date, values in readings.items()}
        best = [date for date in readings if counts[date] == max(counts.values())]
        if not best or any(not np.array_equal(readings[best[0]], readings[date], equal_nan=True) for date in best):
            cause = "could be day first or month first" if best else "are not in a known form"
            raise BadTable(f"has times in {self.name!r} that {cause}; set `time_format`, such as '%d/%m/%Y %H:%M:%S'")
        self.dates = best
        return np.asarray(readings[best[0]] + fraction)


def stated_unit(header: str) -> float | None:
    """The seconds in the unit of a header such as `time (ms)`."""
    return SECONDS_IN.get(header.removeprefix(without_unit(header)).strip(" ()[]").lower())


def could_be_serial_dates(seconds: Doubles) -> bool:
    """Numbers that were left as they were may still count days, unless they step as a round rate in hertz does."""
    step = _step_as_serial_dates(seconds)
    if step is None:
        return False

    def is_whole(number: float) -> bool:
        return round(number) > 0 and abs(number - round(number)) < 1e-3

    return is_whole(step / 3600) or not is_whole(_DAY / step)


def _scale(numbers: Doubles, stated: float | None) -> tuple[float, float]:
    """The number that stands for 1970, and the seconds in a unit. With no sign of either, numbers stay as they are."""
    step = _step_as_serial_dates(numbers)
    if step is not None and (stated == _DAY if stated else np.isclose(step, _INTERVALS, rtol=0.01).any()):
        return _SERIAL_1970, _DAY
    days = numbers.min() / _DAY
    dated = (unit for unit in (1e-3, 1e-6, 1e-9) if _SERIAL_1990 < _SERIAL_1970 + days * unit < _SERIAL_2060)
    return 0, stated or next(dated, 1)


def _step_as_serial_dates(numbers: Doubles) -> float | None:
    """The usual step in seconds, if all the numbers could be serial dates. A mean undoes the file's rounding."""
    days = np.unique(numbers[np.isfinite(numbers)])
    if len(days) < 2 or days[0] < _SERIAL_1990 or days[-1] > _SERIAL_2060:
        return None
    steps = np.diff(days)
    usual = np.quantile(steps, 0.5, method="lower")
    return float(steps[np.abs(steps - usual) < usual / 2].mean()) * _DAY


def _since_1970(array: pa.Array) -> Doubles:
    return doubles(array.cast(pa.timestamp("us"), safe=False).cast(pa.int64())) / 1e6


def _strptime(text: pa.Array, form: str) -> Doubles:
    return _since_1970(pc.strptime(text, form, "s", error_is_null=True))


def _any_clock(text: pa.Array, date: str) -> Doubles:
    values = np.fmax.reduce([_strptime(text, date + clock) for clock in _CLOCKS])
    return np.where(values > -3e9, values, np.nan)  # %Y also reads a year of two digits, as the first century

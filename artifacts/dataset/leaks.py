"""Whether one table is really held out from another: by identity, by a gap in time, and by distance.

A large held-out table is judged on its sample, against every row of the other.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from interlock.artifacts.dataset.table import Rows, Table, row_hashes
from interlock.artifacts.slot import Slot
from interlock.controller.signature import Floats

HARMLESS_SHARE = 0.001
# Rows that agree to this share of each input's spread are copies that were rounded or jittered.
NEAR_COPY = 2.0**-11

Hashes = NDArray[np.uint64]


@dataclass(frozen=True)
class Leak:
    rows: int
    allowed: int
    message: str


def leaks(held: Table, seen: Table, slot: Slot, credited_rows: int | None = None) -> list[Leak]:
    """A larger table shares more rows by chance. `credited_rows` caps that excuse, for one that could be padded."""
    copies = _copies(held, seen, min(len(seen), credited_rows or len(seen)))
    found = [next(copies, None), _close_in_time(held, seen, slot), _close_in_space(held, seen, slot)]
    return [leak for leak in found if leak]


def coarse_hashes(x: Floats, mean: Floats, deviation: Floats, shift: int = 0) -> Hashes:
    """Of each row's place on a grid as fine as NEAR_COPY, moved by `shift` steps along each input that varies."""
    with np.errstate(over="ignore"):
        places = np.rint((x - mean) / np.maximum(deviation * NEAR_COPY, 1e-30))
        return row_hashes((places + shift * (deviation > 0)).astype(np.float32))


def _copies(held: Table, seen: Table, size: int) -> Iterator[Leak]:
    """By whole rows, which tells most where inputs recur; by inputs alone; and by inputs that nearly agree."""
    sample, x = held.sample, held.sample.x
    mean, deviation = x.mean(axis=0, dtype=np.float64), x.std(axis=0, dtype=np.float64)
    keys: dict[str, Callable[[Rows], Hashes]] = {
        "are also in": lambda rows: rows.hashes,
        "have the inputs of a row of": lambda rows: row_hashes(rows.x),
        "have, but for rounding, the inputs of a row of": lambda rows: coarse_hashes(rows.x, mean, deviation),
    }
    for how, key in keys.items():
        shared, allowed = _unexplained(sample, seen, size, key)
        if shared > allowed:
            yield Leak(
                shared,
                allowed,
                f"{shared:,} of {len(sample):,} rows checked in {held.name} {how} {seen.name}, where steady operation "
                f"explains {allowed:,}; remove the overlap from one of the two",
            )


def _unexplained(held: Rows, seen: Table, size: int, key: Callable[[Rows], Hashes]) -> tuple[int, int]:
    """Of the held-out rows that do not recur in their own table: how many are in `seen`, and how many may be.

    A steady plant repeats its readings. If n held-out rows hold d readings exactly twice, then m other rows from the
    same plant are expected to share at most 2 d m / n of the readings held once (Good and Turing's argument). The
    count d comes from the held-out side, so repeating rows in a training table excuses little.
    """
    readings, counts = np.unique(key(held), return_counts=True)
    rare = readings[counts == counts.min()]
    shared = np.zeros(len(rare), dtype=np.bool_)
    repeats = False
    for rows, _ in seen.chunks():
        hashes = np.sort(key(rows))
        repeats = repeats or bool((hashes[1:] == hashes[:-1]).any())
        places = np.minimum(np.searchsorted(rare, hashes), len(rare) - 1)
        shared[places[rare[places] == hashes]] = True
    twice = int((counts == 2 * counts.min()).sum()) + repeats
    expected = 2 * (twice + 3 * math.sqrt(twice)) * size / len(held)
    if twice <= 1:  # next to no sign of steady operation, whatever the other table's size
        expected = min(expected, 0.02 * len(held))
    return int(shared.sum()), int(expected + HARMLESS_SHARE * len(held))


def _close_in_time(held: Table, seen: Table, slot: Slot) -> Leak | None:
    """With no stated gap, only a split that deals neighbouring rows to different tiers is a leak."""
    rows, gap = held.sample, slot.data.gap
    if rows.time is None or gap == 0:
        return None
    apart = np.full(len(rows), np.inf)
    steps = [np.empty(0)]
    for other, starts in seen.chunks():
        assert other.time is not None
        apart = np.minimum(apart, _time_to_nearest(rows, other))
        steps.append(np.diff(other.time)[~starts[1:]][:4096])
    if gap is not None:
        close = int((apart < gap).sum())
        advice = f"less than `data.gap` ({gap:g}) in time from a row of {seen.name}; drop the rows at the seams"
        return Leak(close, 0, f"{close:,} rows of {held.name} are {advice}") if close else None
    ticks = np.concatenate(steps)
    # Equal times on different readings come from clocks that start anew in each file, and say nothing.
    close = int(((apart > 0) & (apart <= np.median(ticks) * 1.01)).sum()) if len(ticks) else 0
    if 2 * close <= len(rows):
        return None
    return Leak(
        close,
        len(rows) // 2,
        f"{close / len(rows):.0%} of the rows of {held.name} are next in time to a row of {seen.name}, so they are not "
        "held out; split by blocks of time, or set `data.gap: 0` if neighbouring rows are independent",
    )


def _time_to_nearest(rows: Rows, other: Rows) -> NDArray[np.float64]:
    """Within the same group. Complex numbers sort by their real part first."""

    def keys(part: Rows) -> NDArray[np.complex128]:
        assert part.time is not None
        return np.asarray((0 if part.groups is None else part.groups) + 1j * part.time)

    wanted, known = keys(rows), np.sort(keys(other))
    after = np.searchsorted(known, wanted)
    offsets = known[np.clip([after - 1, after], 0, len(known) - 1)] - wanted
    return np.asarray(np.where(offsets.real == 0, np.abs(offsets.imag), np.inf).min(axis=0))


def _close_in_space(held: Table, seen: Table, slot: Slot) -> Leak | None:
    radius, regime = slot.data.radius, slot.signature.regime
    if radius is None:
        return None
    from scipy.spatial import KDTree

    width = np.where(regime.high > regime.low, regime.high.astype(np.float64) - regime.low, 1.0)
    tree, close = KDTree(seen.x / width), 0
    for rows, _ in held.chunks():
        close += int((tree.query(rows.x / width, distance_upper_bound=radius)[0] < radius).sum())
    message = f"{close:,} rows of {held.name} lie within `data.radius` ({radius:g}) of a row of {seen.name}"
    return Leak(close, 0, f"{message}; remove them from one of the two") if close else None

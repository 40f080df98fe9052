"""Planes below and above each Map, over its arguments' bounds.

Each side has two valid planes, and so is valid at any blend of them. The node's own error is not in the planes.
"""

import math

import numpy as np

from interlock.gates.prover import curves
from interlock.gates.prover import program as p
from interlock.gates.prover.intervals import SMALLEST_LOG_ARGUMENT
from interlock.gates.prover.kernel_jit import compiled, curve_slope, curve_value
from interlock.gates.prover.kernel_layout import ABOVE, BELOW, CHANGE, OFFSET, P, Q, R
from interlock.gates.prover.program import Reals

_QUARTER_TURN = math.pi / 2


@compiled
def bend(kind: int, numbers: Reals, i: int) -> tuple[float, float, float]:
    """Where a piecewise-linear Map bends in its first argument, and its slopes to the left and right."""
    if kind == p.MAXIMUM:
        return 0.0, 0.0, 1.0
    if kind == p.MINIMUM:
        return 0.0, 1.0, 0.0
    return numbers[i, P], numbers[i, Q], numbers[i, R]


@compiled
def relax_bend(planes: Reals, i: int, low: float, high: float, at: float, left: float, right: float) -> float:
    """For `low < at < high`: the chord on one side, and the two arms on the other. Gives the closer arm's blend."""
    arms, chord = (BELOW, ABOVE) if right > left else (ABOVE, BELOW)
    slope = (right * (high - at) + left * (at - low)) / (high - low)
    planes[i, chord, 0], planes[i, chord, OFFSET] = slope, at + left * (low - at) - slope * low
    planes[i, arms, 0], planes[i, arms, OFFSET] = left, at - left * at
    planes[i, arms, CHANGE], planes[i, arms, CHANGE + OFFSET] = right - left, (left - right) * at
    return 1.0 if high - at > at - low else 0.0


@compiled
def relax_product(planes: Reals, i: int, a_low: float, a_high: float, b_low: float, b_high: float) -> None:
    """McCormick's four planes."""
    for side in range(2):
        b_first, b_second = (b_low, b_high) if side == BELOW else (b_high, b_low)
        planes[i, side, 0], planes[i, side, 1], planes[i, side, OFFSET] = b_first, a_low, -a_low * b_first
        planes[i, side, CHANGE], planes[i, side, CHANGE + 1] = b_second - b_first, a_high - a_low
        planes[i, side, CHANGE + OFFSET] = a_low * b_first - a_high * b_second


@compiled
def relax_step(planes: Reals, i: int, low: float, high: float, at: float) -> None:
    """For `low <= at < high`: the levels 0 and 1, blending to ramps that start at the step."""
    planes[i, ABOVE, OFFSET] = 1.0
    for side in range(2):
        run = high - at if side == BELOW else at - low
        if run > 1e-3 * (high - low) and run > 1e-100:
            planes[i, side, CHANGE], planes[i, side, CHANGE + OFFSET] = 1.0 / run, -at / run


@compiled
def outside_domain(kind: int, low: float, high: float) -> float:
    """1 if the argument may be too low for the curve, -1 if too high, else 0."""
    if (kind == curves.LOG and low < SMALLEST_LOG_ARGUMENT) or (kind == curves.SQRT and low < 0.0):
        return 1.0
    if kind == curves.RECIPROCAL and low <= 0.0 <= high:
        return 1.0 if high > -low else -1.0
    return 0.0


@compiled
def relax_curve(
    planes: Reals, i: int, kind: int, low: float, high: float, parameter: float, knots: Reals, polygon: Reals
) -> tuple[float, float]:
    """Gives the curve's range too.

    Between knots a curve lies within its chord and its end tangents, so it is inside the hull of a few points. A line
    of any slope that is moved clear of those points is clear of the curve.
    """
    periodic = kind == curves.SIN or kind == curves.COS
    if periodic and (high - low > 2 * math.pi or abs(low) > 1e6):
        planes[i, BELOW, OFFSET], planes[i, ABOVE, OFFSET] = -1.0, 1.0
        return -1.0, 1.0
    middle = 0.5 * (low + high)
    x, y, slope = low, 0.0, 0.0
    least, most, count, knot, steep = np.inf, -np.inf, 0, 0, False
    while True:
        before, last, last_slope = polygon[0, max(count - 1, 0)], y, slope
        y = curve_value(kind, x, parameter)
        slope = curve_slope(kind, x, y, parameter)
        if count:
            half = 0.5 * (x - before)
            polygon[0, count], polygon[1, count] = before + half, last + last_slope * half
            polygon[0, count + 1], polygon[1, count + 1] = before + half, y - slope * half
            count += 2
        polygon[0, count], polygon[1, count] = x, y
        count += 1
        least, most, steep = min(least, y), max(most, y), steep or not abs(slope) < 1e100
        if x >= high:
            break
        if periodic:
            following = (math.floor(x / _QUARTER_TURN + 1e-9) + 1.0) * _QUARTER_TURN
        else:
            while knots[kind - p.CURVES, knot] <= x:
                knot += 1
            following = knots[kind - p.CURVES, knot]
        x = min(following, middle if x < middle else high)

    for side in range(2):
        sign = 1.0 if side == BELOW else -1.0
        if steep or not low < middle < high:
            planes[i, side, OFFSET] = least if side == BELOW else most
            continue
        tilt = _hull_slope(polygon, count, middle, sign)
        offset = np.inf
        for k in range(count):
            offset = min(offset, sign * polygon[1, k] - tilt * polygon[0, k])
        planes[i, side, 0], planes[i, side, OFFSET] = sign * tilt, sign * offset
    return least, most


@compiled
def _hull_slope(polygon: Reals, count: int, middle: float, sign: float) -> float:
    """The slope of the lower hull of the points (x, sign * y) where it passes `middle`."""
    split = 1
    while polygon[0, split] < middle:
        split += 1
    left, right, slope = split - 1, split, 0.0
    for _ in range(2):
        slope = np.inf
        for k in range(split, count):
            rise = sign * (polygon[1, k] - polygon[1, left]) / (polygon[0, k] - polygon[0, left])
            if rise < slope:
                slope, right = rise, k
        slope = -np.inf
        for k in range(split):
            rise = sign * (polygon[1, right] - polygon[1, k]) / (polygon[0, right] - polygon[0, k])
            if rise > slope:
                slope, left = rise, k
    return slope if abs(slope) < 1e100 else 0.0


@compiled
def map_value(kind: int, numbers: Reals, i: int, a: float, b: float, c: float) -> float:
    if kind == p.KINK:
        slope = numbers[i, Q] if a < numbers[i, P] else numbers[i, R]
        return float(numbers[i, P] if slope == 0.0 else slope * a)
    if kind >= p.CURVES:
        return float(curve_value(kind, a, numbers[i, P]))
    if kind == p.PRODUCT:
        return a * b
    if kind == p.MAXIMUM:
        return max(b, c)
    if kind == p.MINIMUM:
        return min(b, c)
    if kind == p.STEP:
        return 1.0 if a > numbers[i, P] else 0.0
    if kind == p.SELECT:
        return b if a > 0.5 else c
    if kind == p.ROUND:
        return float(np.rint(a + 0.5 * (numbers[i, P] + numbers[i, Q])))
    return float(numbers[i, P]) if kind == p.CONSTANT else 0.0

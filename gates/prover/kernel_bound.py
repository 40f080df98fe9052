"""Bounds every variable over one box: by intervals, and by back-substitution where a Map's argument needs it.

A box keeps the bounds of its parent, which are only ever tightened. Nothing is computed from a variable until it
is known to be finite.
"""

import numpy as np

from interlock.gates.prover import kernel_layout as k
from interlock.gates.prover import program as p
from interlock.gates.prover.kernel_jit import compiled, lanes, load, magnitude, store, times_plus
from interlock.gates.prover.kernel_layout import ABOVE, BELOW, CHANGE, HIGH, LOW, OFFSET, WIDTH, Code, Work
from interlock.gates.prover.kernel_relax import bend, outside_domain, relax_bend, relax_curve, relax_product, relax_step
from interlock.gates.prover.kernel_substitute import narrow, shrink, substitute
from interlock.gates.prover.program import Reals

BOUNDED, EMPTY = -1, -2


@compiled
def _pad(variables: int) -> float:
    """Back-substitution's own sums may run over every variable."""
    return p.PAD + 2.0**-52 * variables


@compiled
def bound_box(code: Code, work: Work, box: Reals) -> tuple[int, int]:
    """BOUNDED or EMPTY; or else a variable that may not be finite, and its step."""
    for i in range(len(work.pulled)):
        work.pulled[i] = False
    for step in range(len(code.steps)):
        if code.steps[step, k.TERMS] >= 0:
            outcome = _bound_group(code, work, box, step)
        elif _tighten_arguments(code, work, box, step):
            outcome = _bound_maps(code, work, box, step)
        else:
            outcome = EMPTY
        if outcome != BOUNDED:
            return outcome, step
    return BOUNDED, len(code.steps)


@compiled
def _bound_group(code: Code, work: Work, box: Reals, step: int) -> int:
    steps, numbers, weights, listed, sums = code.steps, code.numbers, code.weights, work.listed, work.polygon
    start, count, stride = steps[step, k.START], steps[step, k.COUNT], steps[step, k.STRIDE]
    live, sizes = 0, 1.0
    for term in range(steps[step, k.TERMS]):
        source = code.sources[steps[step, k.SOURCES] + term]
        size = max(abs(box[LOW, source]), abs(box[HIGH, source]))
        listed[0, live], listed[1, live] = source, steps[step, k.WEIGHTS] + term * stride
        live += size > 0.0
        sizes += size
    work.tally[k.EFFORT] += 16 + live * stride // 8
    drift, pad = numbers[start, k.DRIFT], _pad(len(code.kinds))
    for first in range(0, count, WIDTH):
        centre, radius, extent = lanes(0.0), lanes(0.0), lanes(0.0)
        for term in range(live):
            low, high = box[LOW, listed[0, term]], box[HIGH, listed[0, term]]
            weight = load(weights, listed[1, term] + first)
            centre = times_plus(weight, low + high, centre)
            radius = times_plus(magnitude(weight), high - low, radius)
            extent = times_plus(magnitude(weight), max(-low, high), extent)
        store(sums, 0, centre)
        store(sums, WIDTH, radius)
        store(sums, 2 * WIDTH, extent)
        for lane in range(min(WIDTH, count - first)):
            i = start + first + lane
            size = sums[0, 2 * WIDTH + lane] + numbers[i, k.BIAS_SIZE]
            if not size * (1.0 + drift) <= numbers[i, k.TOP]:
                return int(i)
            middle, reach = 0.5 * sums[0, lane] + numbers[i, k.BIAS], 0.5 * sums[0, WIDTH + lane]
            rounded = abs(middle) + reach if numbers[i, k.ONE_ROUNDING] else size
            work.errors[i] = drift * rounded + pad * size + numbers[i, k.UNDERFLOW] * sizes
            reach += work.errors[i]
            box[LOW, i], box[HIGH, i] = max(box[LOW, i], middle - reach), min(box[HIGH, i], middle + reach)
            if box[LOW, i] > box[HIGH, i]:
                return EMPTY
    return BOUNDED


@compiled
def _bound_maps(code: Code, work: Work, box: Reals, step: int) -> int:
    numbers, planes, arguments = code.numbers, work.planes, code.arguments
    start, count = code.steps[step, k.START], code.steps[step, k.COUNT]
    pad = _pad(len(code.kinds))
    work.tally[k.EFFORT] += 8 * count
    for i in range(start, start + count):
        kind, a, b, c = code.kinds[i], arguments[i, 0], arguments[i, 1], arguments[i, 2]
        store(planes, i * WIDTH, lanes(0.0))
        low, high = (box[LOW, a], box[HIGH, a]) if a >= 0 else (0.0, 0.0)
        reach = max(-low, high)
        # `least` and `most` bound the exact function. `scale` is the size of the numbers that make its planes.
        least, most, scale, blend, through = 0.0, 0.0, 0.0, 0.0, -1
        if kind == p.KINK or kind == p.MAXIMUM or kind == p.MINIMUM:
            at, left, right = bend(kind, numbers, i)
            bent = low < at < high
            slope = right if low >= at else left
            if bent:
                blend = relax_bend(planes, i, low, high, at, left, right)
                scale = reach * max(abs(left), abs(right))
            if kind == p.KINK:
                first, last = (left, right) if bent else (slope, slope)
                least, most = (at if first == 0.0 else first * low), (at if last == 0.0 else last * high)
                least, most = min(least, most), max(least, most)
                if bent:
                    least, most = min(least, at), max(most, at)
                else:
                    planes[i, BELOW, 0] = planes[i, ABOVE, 0] = slope
                    planes[i, BELOW, OFFSET] = planes[i, ABOVE, OFFSET] = at if slope == 0.0 else 0.0
            else:
                through = 1 if bent or slope == 0.0 else 2
                if kind == p.MAXIMUM:
                    least, most = max(box[LOW, b], box[LOW, c]), max(box[HIGH, b], box[HIGH, c])
                else:
                    least, most = min(box[LOW, b], box[LOW, c]), min(box[HIGH, b], box[HIGH, c])
        elif kind >= p.CURVES:
            if outside_domain(kind, low, high) != 0.0:
                return int(i)
            work.tally[k.EFFORT] += 200
            least, most = relax_curve(planes, i, kind, low, high, numbers[i, k.P], code.knots, work.polygon)
            scale = 1.0 + reach * (1.0 + abs(planes[i, BELOW, 0]) + abs(planes[i, ABOVE, 0]))
        elif kind == p.PRODUCT:
            relax_product(planes, i, low, high, box[LOW, b], box[HIGH, b])
            w, x, y, z = low * box[LOW, b], low * box[HIGH, b], high * box[LOW, b], high * box[HIGH, b]
            least, most, blend = min(min(w, x), min(y, z)), max(max(w, x), max(y, z)), 0.5
            scale = 4.0 * max(-least, most)
        elif kind == p.SELECT:
            yes, no = (b if high > 0.5 else c), (c if low < 0.5 else b)
            least, most = min(box[LOW, yes], box[LOW, no]), max(box[HIGH, yes], box[HIGH, no])
            if high > 0.5 > low:
                for side in range(2):
                    planes[i, side, 0], planes[i, side, OFFSET] = box[side, b] - box[side, c], box[side, c]
                scale = 2.0 * max(-least, most)
            else:
                through = 1 if high > 0.5 else 2
        elif kind == p.STEP and low <= numbers[i, k.P] < high:
            relax_step(planes, i, low, high, numbers[i, k.P])
            most, scale = 1.0, 1.0 + reach * (planes[i, BELOW, CHANGE] + planes[i, ABOVE, CHANGE])
        elif kind == p.ROUND:
            least, most, scale = np.ceil(low + numbers[i, k.P]), np.floor(high + numbers[i, k.Q]), reach + 1.0
            for side in range(2):
                planes[i, side, 0], planes[i, side, OFFSET] = 1.0, numbers[i, k.P + side]
        else:
            if kind == p.CONSTANT or kind == p.STEP:
                least = most = numbers[i, k.P] if kind == p.CONSTANT else 1.0 * (low > numbers[i, k.P])
            planes[i, BELOW, OFFSET] = planes[i, ABOVE, OFFSET] = least
        if through >= 0:
            planes[i, BELOW, through] = planes[i, ABOVE, through] = 1.0

        size = max(-least, most)
        error = numbers[i, k.RELATIVE] * size + numbers[i, k.ABSOLUTE] + numbers[i, k.OF_ARGUMENT] * reach
        if not size + error <= numbers[i, k.TOP]:
            return int(i)
        work.errors[i], work.usual[i] = error + pad * (size + scale), blend
        if kind >= p.CURVES or kind == p.PRODUCT:
            error += p.PAD * size
        box[LOW, i], box[HIGH, i] = max(box[LOW, i], least - error), min(box[HIGH, i], most + error)
        if box[LOW, i] > box[HIGH, i]:
            return EMPTY
    return BOUNDED


@compiled
def _tighten_arguments(code: Code, work: Work, box: Reals, step: int) -> bool:
    """Those of a step's Maps that are not already linear, and those that were cut. False if the box is empty."""
    start, count = code.steps[step, k.START], code.steps[step, k.COUNT]
    waiting = 0
    for i in range(start, start + count):
        kind = code.kinds[i]
        if kind == p.CONSTANT or kind == p.NOISE or kind == p.IS_NAN or kind == p.SELECT:
            continue
        for argument in range(2 if kind == p.PRODUCT else 1):
            a = code.arguments[i, argument]
            low, high = box[LOW, a], box[HIGH, a]
            if kind <= p.MINIMUM or kind == p.STEP:
                at = bend(kind, code.numbers, i)[0]
                if not (low < at < high or (kind == p.STEP and low == at) or box[k.CUT, a] != 0.0):
                    continue
            if not work.pulled[a] and not narrow(low, high):
                work.pulled[a] = True
                work.listed[2, waiting] = a
                waiting += 1

    free, forms = code.free, work.forms
    for first in range(0, waiting, WIDTH // 2):
        used = min(WIDTH // 2, waiting - first)
        for lane in range(2 * used):
            work.targets[lane], work.aims[lane] = work.listed[2, first + lane // 2], 1.0 - 2.0 * (lane % 2)
        substitute(code, work, box, step, 2 * used)
        for pair in range(used):
            a = work.targets[2 * pair]
            box[LOW, a] = max(box[LOW, a], forms[len(free) + 1, 2 * pair])
            box[HIGH, a] = min(box[HIGH, a], -forms[len(free) + 1, 2 * pair + 1])
            if box[LOW, a] > box[HIGH, a]:
                return False
            for d in range(len(free)):
                work.pulls[a, d] = abs(forms[d, 2 * pair]) + abs(forms[d, 2 * pair + 1])
            if box[k.CUT, a] != 0.0:
                lane = 2 * pair + (box[k.CUT, a] > 0.0)
                region = work.regions[-1]
                for d in range(len(free)):
                    region[LOW, d], region[HIGH, d] = box[LOW, free[d]], box[HIGH, free[d]]
                    work.slopes[d] = forms[d, lane]
                limit = -box[LOW, a] if box[k.CUT, a] > 0.0 else box[HIGH, a]
                if shrink(region, work.slopes, forms[len(free), lane] - limit) > 0.0:
                    return False
                for d in range(len(free)):
                    box[LOW, free[d]], box[HIGH, free[d]] = region[LOW, d], region[HIGH, d]
    return True

"""Back-substitution: linear bounds in terms of the inputs, sixteen at a time, and what such a bound leaves of a box."""

import numpy as np

from interlock.gates.prover import kernel_layout as k
from interlock.gates.prover import program as p
from interlock.gates.prover.kernel_jit import compiled, if_positive, lanes, load, magnitude, store, times_plus
from interlock.gates.prover.kernel_layout import ABOVE, BELOW, CHANGE, HIGH, LOW, OFFSET, WIDTH, Code, Work
from interlock.gates.prover.program import Reals


@compiled
def narrow(low: float, high: float) -> bool:
    """So nearly constant that its bounds say all there is to say."""
    return high - low <= 1e-10 * abs(high)


@compiled
def shrink(region: Reals, slopes: Reals, offset: float) -> float:
    """Narrows `region` to a box around its points with `slopes @ x + offset <= 0`. Gives that sum's least value."""
    least, size = offset, abs(offset)
    for d in range(len(slopes)):
        least += slopes[d] * (region[LOW, d] if slopes[d] > 0.0 else region[HIGH, d])
        size += abs(slopes[d]) * max(-region[LOW, d], region[HIGH, d])
    least -= p.PAD * size
    if not abs(least) < np.inf:
        return -np.inf
    if least <= 0.0:
        for d in range(len(slopes)):
            if abs(slopes[d]) * (region[HIGH, d] - region[LOW, d]) > -least:
                if slopes[d] > 0.0:
                    region[HIGH, d] = region[LOW, d] - least / slopes[d]
                else:
                    region[LOW, d] = region[HIGH, d] - least / slopes[d]
    return least


@compiled
def substitute(code: Code, work: Work, box: Reals, before: int, used: int) -> None:
    """Puts in `work.forms`, lane by lane, a linear function of the free inputs that is under `aim * target`."""
    steps, rows, touched, planes, listed = code.steps, work.rows, work.touched, work.planes, work.listed
    weights, errors, spare = code.weights, work.errors, len(code.kinds)
    for lane in range(used):
        rows[work.targets[lane] * WIDTH + lane] = work.aims[lane]
        touched[work.targets[lane]] = True
    zero = offset = lanes(0.0)
    effort = 0
    for step in range(before - 1, -1, -1):
        start, terms, active = steps[step, k.START], steps[step, k.TERMS], 0
        for i in range(start, start + steps[step, k.COUNT]):
            if not touched[i]:
                continue
            touched[i] = False
            row = load(rows, i * WIDTH)
            effort += 4
            if narrow(box[LOW, i], box[HIGH, i]):
                offset = times_plus(row, if_positive(row, box[LOW, i], box[HIGH, i]), offset)
            elif terms >= 0:
                bias = code.numbers[i, k.BIAS]
                offset = times_plus(row, if_positive(row, bias - errors[i], bias + errors[i]), offset)
                listed[0, active] = i
                active += 1
                continue
            else:
                blend = work.usual[i]
                for column in range(OFFSET + 1):
                    below = planes[i, BELOW, column] + blend * planes[i, BELOW, CHANGE + column]
                    above = planes[i, ABOVE, column] + blend * planes[i, ABOVE, CHANGE + column]
                    if column == OFFSET:
                        offset = times_plus(row, if_positive(row, below - errors[i], above + errors[i]), offset)
                    elif below != 0.0 or above != 0.0:
                        a = code.arguments[i, column]
                        store(rows, a * WIDTH, times_plus(row, if_positive(row, below, above), load(rows, a * WIDTH)))
                        touched[a] = True
            store(rows, i * WIDTH, zero)
        if not active:
            continue

        sources, live = code.sources[steps[step, k.SOURCES] :], 0
        for term in range(terms):
            listed[1, live] = term
            live += (box[LOW, sources[term]] != 0.0) | (box[HIGH, sources[term]] != 0.0)
        effort += active * live
        base, stride = steps[step, k.WEIGHTS] - start, steps[step, k.STRIDE]
        # Four sources at a time share each load of a row. Past the end, the last is repeated and thrown away.
        for first in range(0, live, 4):
            t0, t1 = listed[1, first], listed[1, min(first + 1, live - 1)]
            t2, t3 = listed[1, min(first + 2, live - 1)], listed[1, min(first + 3, live - 1)]
            w0, w1, w2, w3 = base + t0 * stride, base + t1 * stride, base + t2 * stride, base + t3 * stride
            s0 = s1 = s2 = s3 = zero
            for index in range(active):
                i = listed[0, index]
                row = load(rows, i * WIDTH)
                s0 = times_plus(row, weights[np.uint64(w0 + i)], s0)
                s1 = times_plus(row, weights[np.uint64(w1 + i)], s1)
                s2 = times_plus(row, weights[np.uint64(w2 + i)], s2)
                s3 = times_plus(row, weights[np.uint64(w3 + i)], s3)
            for place, term, sums in ((0, t0, s0), (1, t1, s1), (2, t2, s2), (3, t3, s3)):
                a = sources[term] if first + place < live else spare
                store(rows, a * WIDTH, times_plus(sums, 1.0, load(rows, a * WIDTH)))
                touched[a] = True
        for index in range(active):
            store(rows, listed[0, index] * WIDTH, zero)

    free, least, size = code.free, zero, zero
    for d in range(len(free)):
        row, low, high = load(rows, free[d] * WIDTH), box[LOW, free[d]], box[HIGH, free[d]]
        store(work.forms, d * WIDTH, row)
        store(rows, free[d] * WIDTH, zero)
        touched[free[d]] = False
        least = times_plus(row, if_positive(row, low, high), least)
        size = times_plus(magnitude(row), max(-low, high), size)
    for i in range(code.inputs):
        if touched[i]:
            row = load(rows, i * WIDTH)
            offset = times_plus(row, if_positive(row, box[LOW, i], box[HIGH, i]), offset)
            store(rows, i * WIDTH, zero)
            touched[i] = False
    least = times_plus(times_plus(size, 1.0, magnitude(offset)), -p.PAD, times_plus(least, 1.0, offset))
    store(work.forms, len(free) * WIDTH, offset)
    # A sum that overflowed says nothing: zero times it is NaN, which is not positive.
    store(work.forms, (len(free) + 1) * WIDTH, if_positive(times_plus(least, 0.0, 1.0), least, -np.inf))
    work.tally[k.EFFORT] += effort + before + 4 * len(free)

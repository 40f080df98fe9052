"""Tries to show that one clause cannot be met in a box, by tuning the bound's free choices.

Where the clause is met and the cuts hold, any sum of their excesses with weights that are not negative is at most
zero. So a lower bound above zero on such a sum closes the clause. Weights, multipliers and blends are tuned by
projected Adam; every setting of them gives a valid bound.
"""

import math

import numpy as np

from interlock.gates.prover import kernel_layout as k
from interlock.gates.prover.kernel_jit import compiled, lanes, load, store, times_plus, total
from interlock.gates.prover.kernel_layout import ABOVE, BELOW, CHANGE, HIGH, LOW, OFFSET, WIDTH, Code, Work
from interlock.gates.prover.kernel_relax import map_value
from interlock.gates.prover.kernel_substitute import narrow, shrink
from interlock.gates.prover.program import PAD, Reals

_BLEND_RATE = 0.2
_MULTIPLIER_RATE = 0.1
_WEIGHT_RATE = 1.0
_DECAY = 0.93


@compiled
def _blend(box: Reals, usual: Reals, i: int) -> float:
    return float(usual[i] if box[k.BLEND, i] < 0.0 else box[k.BLEND, i])


@compiled
def pull_back(code: Code, work: Work, box: Reals, before: int) -> float:
    """Bounds `work.factors @ variables` from below by `work.slopes @ free inputs` plus the offset returned.

    Each variable's total factor is left in `work.factors`.
    """
    steps, factors, planes, weights = code.steps, work.factors, work.planes, code.weights
    offset, effort = 0.0, 0
    for step in range(before - 1, -1, -1):
        start, count, terms = steps[step, k.START], steps[step, k.COUNT], steps[step, k.TERMS]
        active = False
        effort += 2 * count
        for i in range(start, start + count):
            factor = factors[i]
            if factor == 0.0:
                continue
            if terms >= 0:
                offset += factor * code.numbers[i, k.BIAS] - abs(factor) * work.errors[i]
                active = True
            elif narrow(box[LOW, i], box[HIGH, i]):
                offset += factor * (box[LOW, i] if factor > 0.0 else box[HIGH, i])
            else:
                side, blend = (BELOW if factor > 0.0 else ABOVE), _blend(box, work.usual, i)
                offset += factor * (planes[i, side, OFFSET] + blend * planes[i, side, CHANGE + OFFSET])
                offset -= abs(factor) * work.errors[i]
                for column in range(OFFSET):
                    a = code.arguments[i, column]
                    if a >= 0:
                        factors[a] += factor * (planes[i, side, column] + blend * planes[i, side, CHANGE + column])
        if not active:
            continue
        for term in range(terms):
            source = code.sources[steps[step, k.SOURCES] + term]
            if box[LOW, source] == 0.0 and box[HIGH, source] == 0.0:
                continue
            at = steps[step, k.WEIGHTS] + term * steps[step, k.STRIDE]
            effort += 2 + count // WIDTH
            if count == 1:
                factors[source] += weights[at] * factors[start]
                continue
            sums = lanes(0.0)
            for first in range(0, count, WIDTH):
                sums = times_plus(load(weights, at + first), load(factors, start + first), sums)
            factors[source] += total(sums)
    for d in range(len(code.free)):
        work.slopes[d], factors[code.free[d]] = factors[code.free[d]], 0.0
    for i in range(code.inputs):
        offset += factors[i] * (box[LOW, i] if factors[i] > 0.0 else box[HIGH, i])
    work.tally[k.EFFORT] += effort
    return offset


@compiled
def push_forward(code: Code, work: Work, box: Reals, point: Reals, exact: bool) -> None:
    """Fills `work.values` from the free inputs at `point`: exactly, or along the planes that `pull_back` took."""
    steps, values, planes, listed, arguments = code.steps, work.values, work.planes, work.listed, code.arguments
    effort = 0
    for i in range(code.inputs):
        values[i] = box[LOW, i]
    for d in range(len(code.free)):
        values[code.free[d]] = point[d]
    for step in range(len(steps)):
        start, count, terms = steps[step, k.START], steps[step, k.COUNT], steps[step, k.TERMS]
        effort += 2 * count
        if terms >= 0:
            live = 0
            for term in range(terms):
                source = code.sources[steps[step, k.SOURCES] + term]
                listed[0, live], listed[1, live] = source, steps[step, k.WEIGHTS] + term * steps[step, k.STRIDE]
                live += values[source] != 0.0
            effort += live * (1 + count // WIDTH)
            # What spills past the group's end lands on variables that are still to be computed.
            for first in range(0, count, WIDTH):
                sums = lanes(0.0)
                for term in range(live):
                    sums = times_plus(load(code.weights, listed[1, term] + first), values[listed[0, term]], sums)
                store(values, start + first, sums)
            for i in range(start, start + count):
                values[i] += code.numbers[i, k.BIAS]
            continue
        for i in range(start, start + count):
            a, b, c = values[arguments[i, 0]], values[arguments[i, 1]], values[arguments[i, 2]]
            if exact:
                values[i] = map_value(code.kinds[i], code.numbers, i, a, b, c)
            elif narrow(box[LOW, i], box[HIGH, i]):
                values[i] = box[LOW, i]
            else:
                side = BELOW if work.factors[i] >= 0.0 else ABOVE
                plain = planes[i, side, 0] * a + planes[i, side, 1] * b + planes[i, side, 2] * c
                change = (
                    planes[i, side, CHANGE] * a + planes[i, side, CHANGE + 1] * b + planes[i, side, CHANGE + OFFSET]
                )
                values[i] = plain + planes[i, side, OFFSET] + _blend(box, work.usual, i) * change
    work.tally[k.EFFORT] += effort


@compiled
def _adam(moments: Reals, row: int, i: int, gradient: float, fresh: bool) -> float:
    """A step of about unit length."""
    mean = gradient if fresh else 0.6 * moments[row, i, 0] + 0.4 * gradient
    square = gradient * gradient if fresh else 0.85 * moments[row, i, 1] + 0.15 * gradient * gradient
    moments[row, i, 0], moments[row, i, 1] = mean, square
    return float(mean / math.sqrt(square)) if 0.0 < square < np.inf else 0.0


@compiled
def close_clause(code: Code, work: Work, box: Reals, clause: int, rounds: int) -> float:
    """The best lower bound found, which closes the clause if it is above zero.

    Narrows the clause's region. Leaves that bound's factors in `work.best_factors`, and in `work.points` its worst
    corner and the mean of all the rounds' corners.
    """
    size, factors, values, planes, region = (
        len(code.kinds),
        work.factors,
        work.values,
        work.planes,
        work.regions[clause],
    )
    first, last = code.clauses[clause], code.clauses[clause + 1]
    best, rate = -np.inf, 1.0
    for turn in range(rounds):
        for i in range(len(factors)):
            factors[i] = 0.0
        offset, weights, scale = 0.0, 0.0, 0.0
        for atom in range(first, last):
            weights += box[k.WEIGHT, atom]
        for atom in range(first, last):
            weight = box[k.WEIGHT, atom] = box[k.WEIGHT, atom] / weights
            factors[code.atoms[atom]] += weight * code.signs[atom]
            reach = max(-box[LOW, code.atoms[atom]], box[HIGH, code.atoms[atom]])
            offset -= weight * (code.thresholds[atom] + PAD * (abs(code.thresholds[atom]) + reach))
        for i in range(code.inputs, size):
            if box[k.CUT, i] != 0.0:
                pull = box[k.CUT, i] * box[k.MULTIPLIER, i]
                factors[i] -= pull
                offset += pull * (box[LOW, i] if box[k.CUT, i] > 0.0 else box[HIGH, i])
                offset -= PAD * abs(pull) * max(-box[LOW, i], box[HIGH, i])
        offset += pull_back(code, work, box, len(code.steps))
        least = shrink(region, work.slopes, offset)
        if least > 0.0:
            return least

        for d in range(len(code.free)):
            corner = work.scores[d] = region[LOW, d] if work.slopes[d] > 0.0 else region[HIGH, d]
            work.points[1, d] += (corner - work.points[1, d]) * 2.0 / (turn + 2.0)
            scale += abs(work.slopes[d]) * (box[HIGH, code.free[d]] - box[LOW, code.free[d]])
        if least > best or turn == 0:
            best = least
            for i in range(size):
                work.best_factors[i] = factors[i]
            for d in range(len(code.free)):
                work.points[0, d] = work.scores[d]
                work.best_factors[code.free[d]] = work.slopes[d]
        if turn == rounds - 1 or least == -np.inf:
            break

        push_forward(code, work, box, work.scores, False)
        for i in range(code.inputs, size):
            if box[k.CUT, i] != 0.0:
                excess = box[LOW, i] - values[i] if box[k.CUT, i] > 0.0 else values[i] - box[HIGH, i]
                stride = _MULTIPLIER_RATE * rate * (scale - least) / (box[HIGH, i] - box[LOW, i] + 1e-30)
                step = stride * _adam(work.moments, 0, i, excess, turn == 0)
                box[k.MULTIPLIER, i] = min(max(box[k.MULTIPLIER, i] + step, 0.0), 1e30)
            if code.kinds[i] >= 0 and (planes[i, BELOW, CHANGE] != 0.0 or planes[i, ABOVE, CHANGE] != 0.0):
                side, a, b = (BELOW if factors[i] >= 0.0 else ABOVE), code.arguments[i, 0], code.arguments[i, 1]
                change = planes[i, side, CHANGE] * values[a] + planes[i, side, CHANGE + 1] * values[b]
                gradient = factors[i] * (change + planes[i, side, CHANGE + OFFSET])
                step = _BLEND_RATE * rate * _adam(work.moments, 1, i, gradient, turn == 0)
                box[k.BLEND, i] = min(max(_blend(box, work.usual, i) + step, 0.0), 1.0)
        mean = 0.0
        for atom in range(first, last):
            mean += box[k.WEIGHT, atom] * (code.signs[atom] * values[code.atoms[atom]] - code.thresholds[atom])
        for atom in range(first, last):
            excess = code.signs[atom] * values[code.atoms[atom]] - code.thresholds[atom] - mean
            step = _WEIGHT_RATE * rate * _adam(work.moments, 2, atom, excess, turn == 0)
            box[k.WEIGHT, atom] = max(box[k.WEIGHT, atom] * math.exp(step), 1e-3)
        rate *= _DECAY
    return best

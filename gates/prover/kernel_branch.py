"""Depth-first branch and bound over a stack of boxes, for a bounded amount of effort."""

import numpy as np

from interlock.gates.prover import curves
from interlock.gates.prover import kernel_layout as k
from interlock.gates.prover import program as p
from interlock.gates.prover.kernel_bound import BOUNDED, EMPTY, bound_box
from interlock.gates.prover.kernel_dual import close_clause, pull_back, push_forward
from interlock.gates.prover.kernel_jit import compiled, next_double, next_single
from interlock.gates.prover.kernel_layout import ABOVE, BELOW, CHANGE, HIGH, LOW, OFFSET, OPEN, WIDTH, Code, Work
from interlock.gates.prover.kernel_relax import bend, outside_domain
from interlock.gates.prover.kernel_substitute import shrink, substitute
from interlock.gates.prover.program import Reals

# Rounds of the optimiser per box. Splitting few inputs tightens every bound, so boxes are better kept cheap.
_ROOT_ROUNDS, _ROUNDS_FEW, _ROUNDS_MANY = 20, 4, 8
# How much a cut through a neuron is preferred to a split of an input.
_CUT_BIAS_FEW, _CUT_BIAS_MANY = 0.2, 4.0
# A bound that rests on a bend's arm loses less than one that rests on its chord.
_ARM_SHARE = 0.3


@compiled
def explore(code: Code, work: Work, effort: float, bar: float, at_root: bool) -> int:
    """Works on `work.stack[0]`, and gives the number of boxes that are still open on the stack.

    Stops early at a point whose margin is under `bar`, or at a box that can be neither closed nor split: then
    STUCK_AT is the variable to blame. The most promising point seen is left in `work.best`.
    """
    stack, tally, promise = work.stack, work.tally, len(code.clauses) - 1
    tally[k.EFFORT], tally[k.BOXES], tally[k.MARGIN], tally[k.STUCK_AT] = 0.0, 0.0, np.inf, -1.0
    rounds = _ROUNDS_FEW if code.few_inputs else _ROUNDS_MANY
    tally[k.LEAST], depth = -np.inf, 1
    while 0 < depth < len(stack) and tally[k.EFFORT] < effort and tally[k.MARGIN] >= bar:
        box = stack[depth - 1]
        tally[k.BOXES] += 1.0
        tally[k.EFFORT] += 100 + box.shape[1]
        hazard, step = bound_box(code, work, box) if _snap(code, box) else (EMPTY, 0)
        if hazard == BOUNDED:
            clause = _open_clause(code, work, box, _ROOT_ROUNDS if at_root else rounds)
            if at_root:
                tally[k.LEAST] = work.leasts[0]
            hazard = EMPTY if clause < 0 else hazard
        elif hazard != EMPTY:
            _aim_at_hazard(code, work, box, hazard, step)
        at_root = False
        if hazard == EMPTY:
            depth -= 1
            continue
        box[OPEN, promise] = _try_points(code, work, box, hazard)
        if hazard == BOUNDED:
            box[OPEN, promise] += 0.5 * (work.leasts[promise] - box[OPEN, promise])
        variable, at = _choose_split(code, work, box, len(code.kinds) if hazard == BOUNDED else hazard)
        if variable < 0:
            tally[k.STUCK_AT] = hazard if hazard >= 0 else len(code.kinds)
            return depth - 1
        _split(code, work, box, stack[depth], variable, at)
        depth += 1
    return depth


@compiled
def _snap(code: Code, box: Reals) -> bool:
    """The machine's inputs are float32, so a box shrinks to those inside it. False if there are none."""
    for i in code.free:
        if code.machine:
            low, high = np.float32(box[LOW, i]), np.float32(box[HIGH, i])
            box[LOW, i] = low if low >= box[LOW, i] else next_single(low, np.float32(np.inf))
            box[HIGH, i] = high if high <= box[HIGH, i] else next_single(high, np.float32(-np.inf))
        if box[LOW, i] > box[HIGH, i]:
            return False
    return True


@compiled
def _open_clause(code: Code, work: Work, box: Reals, rounds: int) -> int:
    """Closes the clauses that it can, and shrinks the box around the rest. Gives the one to work on, or -1."""
    free, forms, regions, leasts, count = code.free, work.forms, work.regions, work.leasts, len(code.clauses) - 1
    waiting = 0
    for clause in range(count):
        leasts[clause] = -np.inf
        for atom in range(code.clauses[clause], code.clauses[clause + 1]):
            i = code.atoms[atom]
            least = (box[LOW, i] if code.signs[atom] > 0.0 else -box[HIGH, i]) - code.thresholds[atom]
            leasts[clause] = max(leasts[clause], least)
            if least > 0.0:
                box[OPEN, clause] = 0.0
        if box[OPEN, clause] != 0.0:
            for d in range(len(free)):
                regions[clause, LOW, d], regions[clause, HIGH, d] = box[LOW, free[d]], box[HIGH, free[d]]
            for atom in range(code.clauses[clause], code.clauses[clause + 1]):
                work.listed[2, waiting] = atom
                waiting += 1

    clause = 0
    for first in range(0, waiting, WIDTH):
        used = min(WIDTH, waiting - first)
        for lane in range(used):
            atom = work.listed[2, first + lane]
            work.targets[lane], work.aims[lane] = code.atoms[atom], code.signs[atom]
        substitute(code, work, box, len(code.steps), used)
        for lane in range(used):
            atom = work.listed[2, first + lane]
            while code.clauses[clause + 1] <= atom:
                clause += 1
            for d in range(len(free)):
                work.slopes[d] = forms[d, lane]
            least = shrink(regions[clause], work.slopes, forms[len(free), lane] - code.thresholds[atom])
            leasts[clause] = max(leasts[clause], least)
            if least > 0.0:
                box[OPEN, clause] = 0.0

    while True:
        worst = -1
        for clause in range(count):
            if box[OPEN, clause] != 0.0 and (worst < 0 or leasts[clause] < leasts[worst]):
                worst = clause
        if worst < 0:
            return -1
        leasts[count] = close_clause(code, work, box, worst, rounds)
        if leasts[count] <= 0.0:
            break
        box[OPEN, worst] = 0.0
    for d in range(len(free)):
        low, high = np.inf, -np.inf
        for clause in range(count):
            if box[OPEN, clause] != 0.0:
                low, high = min(low, regions[clause, LOW, d]), max(high, regions[clause, HIGH, d])
        box[LOW, free[d]], box[HIGH, free[d]] = low, high
    return worst


@compiled
def _aim_at_hazard(code: Code, work: Work, box: Reals, hazard: int, step: int) -> None:
    """Points the attack, and the choice of split, at what drives a variable out of the finite numbers."""
    factors, kind = work.factors, code.kinds[hazard]
    for i in range(len(factors)):
        factors[i] = 0.0
    if kind < 0:
        for term in range(code.steps[step, k.TERMS]):
            source = code.sources[code.steps[step, k.SOURCES] + term]
            factors[source] = -1.0 if box[HIGH, source] > -box[LOW, source] else 1.0
    for a in code.arguments[hazard]:
        if a >= 0:
            aim = outside_domain(kind, box[LOW, a], box[HIGH, a])
            rising = kind == curves.EXP or box[HIGH, a] > -box[LOW, a]
            factors[a] = aim if aim != 0.0 else -1.0 if rising else 1.0
    pull_back(code, work, box, step)
    for i in range(len(factors)):
        work.best_factors[i] = factors[i] if abs(factors[i]) < np.inf else 0.0
    for d, i in enumerate(code.free):
        work.best_factors[i] = work.slopes[d]
        work.points[0, d] = box[LOW, i] if work.slopes[d] > 0.0 else box[HIGH, i]
        work.points[1, d] = 0.5 * (box[LOW, i] + box[HIGH, i])


@compiled
def _try_points(code: Code, work: Work, box: Reals, hazard: int) -> float:
    """Runs the model at a corner and at a point inside, and gives the lower margin."""
    values, lowest = work.values, np.inf
    for index in range(2):
        point = work.points[index]
        for d, i in enumerate(code.free):
            if index == 1 and code.few_inputs:
                point[d] = 0.5 * (box[LOW, i] + box[HIGH, i])
            point[d] = min(max(point[d], box[LOW, i]), box[HIGH, i])
            point[d] = np.float32(point[d]) if code.machine else point[d]
        push_forward(code, work, box, point, True)
        margin = 1e300
        if hazard >= 0:
            size = abs(values[hazard]) / code.numbers[hazard, k.TOP]
            a = code.arguments[hazard, 0]
            edge = a >= 0 and outside_domain(code.kinds[hazard], box[LOW, a], box[HIGH, a]) != 0.0
            margin = -1.0 if not size < 1.0 else abs(values[a]) if edge else 1.0 - size
        else:
            for clause in range(len(code.clauses) - 1):
                excess = -1e300
                for atom in range(code.clauses[clause], code.clauses[clause + 1]):
                    excess = max(excess, code.signs[atom] * values[code.atoms[atom]] - code.thresholds[atom])
                margin = min(margin, excess)
        lowest = min(lowest, margin)
        if margin < work.tally[k.MARGIN]:
            work.tally[k.MARGIN] = margin
            for i in range(code.inputs):
                work.best[i] = values[i]
    return lowest


@compiled
def _choose_split(code: Code, work: Work, box: Reals, end: int) -> tuple[int, float]:
    """A variable and where to split it, or -1.

    Each Map before `end` costs the bound its factor times the gap between its planes. A cut at its bend wins all of
    that back, and halving an input wins a share of every gap that the input widens.
    """
    free, scores, planes, widths = code.free, work.scores, work.planes, work.slopes
    for d, i in enumerate(free):
        widths[d], scores[d] = box[HIGH, i] - box[LOW, i], 0.0
    cut, cut_at, cut_gain, unplaced = -1, 0.0, 0.0, 0.0
    for i in range(code.inputs, end):
        kind, factor = code.kinds[i], work.best_factors[i]
        if kind <= p.CONSTANT or factor == 0.0 or box[LOW, i] == box[HIGH, i]:
            continue
        a, b = code.arguments[i, 0], code.arguments[i, 1]
        at, bends = 0.5 * (box[LOW, a] + box[HIGH, a]), kind <= p.MINIMUM or kind == p.STEP
        if bends:
            at = bend(kind, code.numbers, i)[0]
            if not (box[LOW, a] < at < box[HIGH, a] or (kind == p.STEP and box[LOW, a] == at)):
                continue
        gap = (planes[i, ABOVE, 0] - planes[i, BELOW, 0]) * at + planes[i, ABOVE, OFFSET] - planes[i, BELOW, OFFSET]
        if kind == p.PRODUCT:
            gap = 0.5 * planes[i, BELOW, CHANGE] * planes[i, BELOW, CHANGE + 1]
        gap = abs(gap * factor)
        if kind <= p.MINIMUM and planes[i, BELOW if factor > 0.0 else ABOVE, CHANGE] != 0.0:
            gap *= _ARM_SHARE
        if not gap < np.inf:
            continue
        if bends and gap > cut_gain:
            cut, cut_at, cut_gain = a, at, gap
        for source in (a, b if kind == p.PRODUCT else a):
            spread = 0.0
            if work.pulled[source]:
                for d in range(len(free)):
                    spread += work.pulls[source, d] * widths[d]
            if 0.0 < spread < np.inf:
                for d in range(len(free)):
                    scores[d] += 0.5 * gap * work.pulls[source, d] * widths[d] / spread
            else:
                unplaced += 0.5 * gap
        work.tally[k.EFFORT] += 4 + len(free)

    chosen, gain = -1, 0.0
    for d, i in enumerate(free):
        score = (
            scores[d] + unplaced * widths[d] / code.spans[d] / len(free) + 1e-3 * abs(work.best_factors[i]) * widths[d]
        )
        # With no gap to go by, the widest input is halved.
        score = max(1e-200 * widths[d] / code.spans[d], score)
        if score > gain and widths[d] > 1e-14 * max(code.spans[d] * 1e-3, abs(box[LOW, i])):
            chosen, gain = i, score
    if cut >= 0 and (_CUT_BIAS_FEW if code.few_inputs else _CUT_BIAS_MANY) * cut_gain > gain:
        return cut, cut_at
    return chosen, 0.5 * (box[LOW, chosen] + box[HIGH, chosen])


@compiled
def _split(code: Code, work: Work, box: Reals, top: Reals, variable: int, at: float) -> None:
    """`top` becomes the half that holds the point last tried, and `box` the other."""
    for row in range(box.shape[0]):
        for i in range(box.shape[1]):
            top[row, i] = box[row, i]
    lower, upper = (top, box) if work.values[variable] <= at else (box, top)
    lower[HIGH, variable], upper[LOW, variable] = at, next_double(at, np.inf)
    if variable >= code.inputs:
        lower[k.CUT, variable], upper[k.CUT, variable] = -1.0, 1.0
        lower[k.MULTIPLIER, variable] = upper[k.MULTIPLIER, variable] = 0.0

"""Gradient search for inputs that meet a clause. It proposes; only the runtime can confirm."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from interlock.gates.prover import curves
from interlock.gates.prover import program as p
from interlock.gates.prover.intervals import kink
from interlock.gates.prover.program import Atom, Clause, Ids, Linear, Map, Program, Reals

# Values and gradients are [variables, points], and are kept under this many numbers each.
_MAX_CELLS = 2**24
_MAX_JUNCTIONS = 32
_MAX_SOLVED_INPUTS, _MAX_SOLVED_CELLS = 24, 2**14
_SOLVE_STEPS, _REWEIGHTINGS = 2, 10


@dataclass(frozen=True)
class Tries:
    """The best point that each start reached, and its margin: a clause is met where that is at most zero."""

    points: Reals
    margins: Reals


def evaluate(program: Program, points: Reals) -> Reals:
    """[variables, points], in float64, with no rounding error added."""
    values = np.zeros((program.size, len(points)))
    values[: program.inputs] = points.T
    with np.errstate(all="ignore"):
        for node in program.nodes:
            arguments = values[node.sources]
            if isinstance(node, Linear):
                result = _apply(node.weights.swapaxes(1, 2), arguments) + node.bias[..., None]
            else:
                result = _value(node, arguments)
            values[node.start : node.stop] = result.reshape(node.stop - node.start, -1)
    return values


def margin(clause: Clause, values: Reals) -> Reals:
    """Per point. A clause of no atoms is always met."""
    sides = [atom.sign * values[atom.variable] - atom.threshold for atom in clause]
    return np.asarray(np.max(sides, axis=0)) if sides else np.full(values.shape[1], -np.inf)


def descend(
    program: Program,
    clauses: Sequence[Clause],
    starts: Reals,
    low: Reals,
    high: Reals,
    steps: int,
    finest: float = 3e-3,
) -> Tries:
    """Projected sign descent with a shrinking step. Start i works on clause i, within box i or the one box."""
    low, high = np.broadcast_to(low, starts.shape), np.broadcast_to(high, starts.shape)
    chunk = max(1, _MAX_CELLS // program.size)
    parts = [
        _descend(program, clauses[part], starts[part], low[part], high[part], np.geomspace(0.3, finest, steps))
        for part in (slice(at, at + chunk) for at in range(0, len(starts), chunk))
    ]
    return Tries(np.concatenate([part.points for part in parts]), np.concatenate([part.margins for part in parts]))


def junctions(program: Program, low: Reals, high: Reals, random: np.random.Generator) -> Reals:
    """For each layer of bends, steps or squares: a point where its units are all as near to turning as they can be.

    A narrow peak needs many units to turn at one place, and has no slope around it to lead there.
    """
    layers = [node for node in program.nodes if isinstance(node, Map) and node.kind in (p.KINK, p.STEP, curves.SQUARE)]
    nodes, size, clauses, zero = list(program.nodes), program.size, [], np.zeros((1, 1))
    layers = layers[:: 1 + len(layers) // _MAX_JUNCTIONS]
    for layer in layers:
        arguments, turns = layer.sources[0], np.nan_to_num(layer.parameters[0], posinf=0, neginf=0)
        count, ids = len(turns), size + np.arange(2 * len(turns))
        mirror = np.repeat([[0.0], [-1.0], [1.0]], count, axis=1)
        nodes += [
            Linear(size, "", p.EXACT, arguments[:, None], np.ones((1, 1, 1)), -turns[:, None], zero, 0),
            Map(size + count, "", p.EXACT, p.KINK, ids[None, :count], mirror),
            Linear(size + 2 * count, "", p.EXACT, ids[None, count:], np.ones((1, count, 1)), zero, zero, 0),
        ]
        size += 2 * count + 1
        clauses.append((Atom(size - 1, 1.0, 0.0),))
    if not clauses:
        return np.zeros((0, len(low)))
    distances = Program(program.inputs, size, tuple(nodes)).only(clause[0].variable for clause in clauses)
    near = descend(distances, clauses, random.uniform(low, high, (len(clauses), len(low))), low, high, 80, 1e-8).points
    small = (each for each in zip(layers, near, strict=True) if each[0].sources.size * len(low) <= _MAX_SOLVED_CELLS)
    return np.vstack([near, *(_solve(program, *each, low, high) for each in small if len(low) <= _MAX_SOLVED_INPUTS)])


def _solve(program: Program, layer: Map, point: Reals, low: Reals, high: Reals) -> Reals:
    """Sign descent stalls in a valley that is not along an axis. This goes on by reweighted Gauss-Newton steps."""
    arguments, turns = layer.sources[0], np.nan_to_num(layer.parameters[0], posinf=0, neginf=0)
    program, nudges = program.only(arguments.tolist()), np.diag(1e-7 * (high - low))
    for _ in range(_SOLVE_STEPS):
        misses = evaluate(program, np.vstack([point, point + nudges]))[arguments] - turns[:, None]
        if not (abs(misses) < p.SINGLE.top).all():
            break
        miss, slopes, step = misses[:, 0], misses[:, 1:] - misses[:, :1], np.zeros(len(point))
        for floor in np.geomspace(1, 1e-9, _REWEIGHTINGS) * max(np.abs(miss).max(), 1e-30):
            weights = np.maximum(np.abs(miss + slopes @ step), floor) ** -0.5
            step = np.linalg.lstsq(slopes * weights[:, None], -miss * weights)[0]
        point = np.clip(point + nudges @ step, low, high)
    return point


def _descend(
    program: Program, clauses: Sequence[Clause], points: Reals, low: Reals, high: Reals, shares: Reals
) -> Tries:
    width = max(map(len, clauses))
    padded = [(*clause, *clause[:1] * (width - len(clause))) for clause in clauses]
    variables = np.array([[atom.variable for atom in clause] for clause in padded])
    signs, thresholds = np.array([[(atom.sign, atom.threshold) for atom in clause] for clause in padded]).transpose(
        2, 0, 1
    )
    rows = np.arange(len(points))
    best = Tries(points.copy(), np.full(len(points), np.inf))
    momentum = np.zeros_like(points)
    for share in shares:
        values = evaluate(program, points)
        sides = np.nan_to_num(signs * values[variables, rows[:, None]] - thresholds, nan=-np.inf, neginf=-np.inf)
        worst = sides.argmax(axis=1)
        better = sides[rows, worst] < best.margins
        best.points[better], best.margins[better] = points[better], sides[rows, worst][better]
        seeds = np.zeros_like(values)
        seeds[variables[rows, worst], rows] = signs[rows, worst]
        momentum = 0.5 * momentum + np.sign(np.nan_to_num(_gradient(program, values, seeds)))
        points = np.clip(points - share * (high - low) * momentum / 1.5, low, high)
    return best


def _apply(matrices: Reals, vectors: Reals) -> Reals:
    return np.asarray(matrices * vectors if matrices.shape[2] == 1 else matrices @ vectors)


def _value(node: Map, arguments: Reals) -> Reals:
    first, second, third = node.parameters[..., None]
    match node.kind:
        case p.CONSTANT:
            return np.asarray(first)
        case p.KINK:
            return np.asarray(kink(arguments[0], first, second, third))
        case p.MAXIMUM:
            return np.asarray(np.maximum(arguments[1], arguments[2]))
        case p.MINIMUM:
            return np.asarray(np.minimum(arguments[1], arguments[2]))
        case p.PRODUCT:
            return np.asarray(arguments[0] * arguments[1])
        case p.STEP:
            return np.asarray((arguments[0] > first) * 1.0)
        case p.SELECT:
            return np.asarray(np.where(arguments[0] > 0.5, arguments[1], arguments[2]))
        case p.ROUND:
            nearest = np.rint(arguments[0] + (first + second) / 2)
            return np.asarray(
                np.select([second == 0, first == 0], [np.floor(arguments[0]), np.ceil(arguments[0])], nearest)
            )
        case p.NOISE | p.IS_NAN:
            return np.asarray(np.isnan(arguments[0]) * 1.0)
    return np.asarray(curves.value(node.kind, arguments[0], first))


def _slopes(node: Map, arguments: Reals, result: Reals) -> dict[int, Reals]:
    """By argument. Rounding passes the gradient straight through."""
    first, second, third = node.parameters[..., None]
    match node.kind:
        case p.CONSTANT | p.STEP | p.NOISE | p.IS_NAN:
            return {}
        case p.KINK:
            return {0: np.where(arguments[0] < first, second, third)}
        case p.MAXIMUM | p.MINIMUM | p.SELECT:
            taken = (arguments[0] > 0.5 if node.kind == p.SELECT else result == arguments[1]) * 1.0
            return {1: taken, 2: 1 - taken}
        case p.PRODUCT:
            return {0: arguments[1], 1: arguments[0]}
        case p.ROUND:
            return {0: np.ones_like(result)}
    return {0: curves.slope(node.kind, arguments[0], result, first)}


def _gradient(program: Program, values: Reals, pulls: Reals) -> Reals:
    with np.errstate(all="ignore"):
        for node in reversed(program.nodes):
            pull = pulls[node.start : node.stop]
            if not pull.any():
                continue
            if isinstance(node, Linear):
                _accumulate(pulls, node.sources, _apply(node.weights, pull.reshape(*node.bias.shape, -1)))
                continue
            for argument, slope in _slopes(node, values[node.sources], values[node.start : node.stop]).items():
                _accumulate(pulls, node.sources[argument], np.where(pull == 0, 0.0, pull * slope))
    return pulls[: program.inputs].T


def _accumulate(pulls: Reals, variables: Ids, amounts: Reals) -> None:
    flat, amounts = variables.ravel(), amounts.reshape(variables.size, -1)
    if (flat[1:] > flat[:-1]).all():
        pulls[flat] += amounts
    else:
        np.add.at(pulls, flat, amounts)

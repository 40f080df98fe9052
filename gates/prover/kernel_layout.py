"""A Program and its clauses as the flat arrays that the compiled kernel reads, and the kernel's working space.

Variables are renumbered by depth, without those that no clause depends on. A step is either one group of a Linear
node or all the Maps of one depth.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from interlock.gates.prover import curves
from interlock.gates.prover import program as p
from interlock.gates.prover.intervals import Bounds
from interlock.gates.prover.program import Clause, Flags, Ids, Linear, Map, Node, Program, Reals, Unsupported

# How many float64 numbers the kernel works on at once.
WIDTH = 16
# Columns of Code.steps. TERMS is -1 for Maps. A group's weights are [TERMS, STRIDE], padded with zeros.
START, COUNT, TERMS, SOURCES, WEIGHTS, STRIDE = range(6)
# Columns of Code.numbers for a Map's variable, and for a Linear's.
P, Q, R, RELATIVE, ABSOLUTE, OF_ARGUMENT, TOP = range(7)
BIAS, BIAS_SIZE, DRIFT, UNDERFLOW, ONE_ROUNDING = range(5)
# Rows of a box. Besides bounds it carries where its parent's optimiser stopped: BLEND between each Map's two planes
# (negative if unset), the MULTIPLIER of each variable that was CUT from below (1) or above (-1), and each atom's
# WEIGHT. OPEN is per clause, and then holds the box's promise: the lower, the likelier it holds a counterexample.
LOW, HIGH, BLEND, MULTIPLIER, CUT, WEIGHT, OPEN = range(7)
# Work.planes[i, side] is three slopes and an offset, then the change in each that a blend of 1 makes.
BELOW, ABOVE = 0, 1
OFFSET, CHANGE = 3, 4
# Cells of Work.tally.
EFFORT, BOXES, MARGIN, STUCK_AT, LEAST = range(5)

MAX_PULL_CELLS = 2**28
_FEW_INPUTS = 10
_EXTRA_KNOTS = (-6.0, -3.0, -1.5, 1.5, 3.0, 6.0)
_MAX_STACK_BYTES = 2**26


class Code(NamedTuple):
    steps: Ids
    sources: Ids
    weights: Reals
    kinds: Ids  # -1 for an input or a Linear's variable
    arguments: Ids
    numbers: Reals
    knots: Reals
    free: Ids  # the inputs that can vary
    spans: Reals  # their widths at the root
    atoms: Ids
    signs: Reals
    thresholds: Reals
    clauses: Ids  # clause c has atoms clauses[c] to clauses[c + 1]
    inputs: int
    machine: bool
    few_inputs: bool


class Work(NamedTuple):
    """One thread's scratch arrays."""

    stack: Reals
    planes: Reals
    usual: Reals  # each Map's blend when nothing is optimised
    errors: Reals
    rows: Reals  # [variables, lanes] of back-substitution, all zero between passes
    touched: Flags
    listed: Ids
    targets: Ids
    aims: Reals
    forms: Reals  # [free inputs + 2, lanes]: slopes, then the offset, then the least value
    pulls: NDArray[np.float32]  # [variables, free inputs]: how much each input moves a Map's argument
    pulled: Flags
    factors: Reals
    best_factors: Reals
    values: Reals
    moments: Reals
    polygon: Reals
    regions: Reals  # [clauses, 2, free inputs]: the part of the box where each clause may be met
    leasts: Reals
    slopes: Reals
    points: Reals
    scores: Reals
    best: Reals
    tally: Reals


@dataclass(frozen=True)
class Layout:
    """`original[i]` is the Program's number for the kernel's variable i."""

    code: Code
    original: Ids
    root: Reals

    def work(self) -> Work:
        size, free, clauses = len(self.original), len(self.code.free), len(self.code.clauses) - 1
        room = self.root.shape[1] + WIDTH
        longest = max(int(self.code.steps[:, TERMS].max(initial=0)), room)

        def reals(*shape: int) -> Reals:
            return np.zeros(shape)

        rows = reals((size + 2) * WIDTH)
        return Work(
            stack=np.empty((max(4, min(256, _MAX_STACK_BYTES // self.root.nbytes)), *self.root.shape)),
            planes=reals(size, 2, 8),
            usual=reals(size),
            errors=reals(size),
            # Aligned to a cache line, with a spare row at the end that takes padding's sums.
            rows=rows[-rows.ctypes.data % 64 // 8 :][: (size + 1) * WIDTH],
            touched=np.zeros(size + 1, dtype=np.bool_),
            listed=np.zeros((3, longest + 4), dtype=np.int64),
            targets=np.zeros(WIDTH, dtype=np.int64),
            aims=reals(WIDTH),
            forms=reals(free + 2, WIDTH),
            pulls=np.zeros((size, free), dtype=np.float32),
            pulled=np.zeros(size, dtype=np.bool_),
            factors=reals(room),
            best_factors=reals(room),
            values=reals(room),
            moments=reals(3, room, 2),
            polygon=reals(2, 64),
            regions=reals(clauses + 1, 2, free),
            leasts=reals(clauses + 1),
            slopes=reals(free),
            points=reals(2, free),
            scores=reals(free),
            best=reals(self.code.inputs),
            tally=reals(5),
        )


def lay_out(program: Program, bounds: Bounds, clauses: Sequence[Clause], finite: Ids, machine: bool) -> Layout:
    atoms = [atom for clause in clauses for atom in clause]
    needed = program.feeding([*(atom.variable for atom in atoms), *finite])
    ordered = _by_depth(program, needed)
    kept = [_kept(node, needed) for _, node in ordered]
    original = np.concatenate([np.arange(program.inputs), *(variables.ravel() for _, variables in kept)])
    size = len(original)
    renumber = np.zeros(program.size, dtype=np.int64)
    renumber[original] = np.arange(size)

    kinds, arguments, numbers = np.full(size, -1), np.full((size, 3), -1), np.zeros((size, 8))
    steps, sources, weights = [np.zeros((0, 6), dtype=np.int64)], [np.zeros(0, dtype=np.int64)], [np.zeros(WIDTH)]
    start, source_at, weight_at, stage = program.inputs, 0, WIDTH, -1
    for (depth, node), (index, variables) in zip(ordered, kept, strict=True):
        span = slice(start, start + variables.size)
        if isinstance(node, Map):
            kinds[span], arguments[span, : len(node.sources)] = node.kind, renumber[node.sources[:, index]].T
            numbers[span, :3] = node.parameters[:, index].T
            numbers[span, RELATIVE : TOP + 1] = node.relative, node.absolute, node.of_argument, node.precision.top
            if stage != depth:
                steps.append(np.array([[start, 0, -1, 0, 0, 0]]))
            steps[-1][0, COUNT] += variables.size
            stage = depth
        else:
            numbers[span, BIAS], numbers[span, BIAS_SIZE] = node.bias[index].ravel(), node.bias_size[index].ravel()
            numbers[span, DRIFT], numbers[span, UNDERFLOW], numbers[span, TOP] = node.drift, node.underflow, node.top
            numbers[span, ONE_ROUNDING] = node.roundings <= 1
            padded = _padded(node, index)
            steps.append(_groups(node, len(index), padded, start, source_at, weight_at))
            sources.append(renumber[node.sources[index]].ravel())
            weights.append(padded.ravel())
            source_at, weight_at = source_at + sources[-1].size, weight_at + padded.size
        start = span.stop

    widths = (bounds.high - bounds.low)[: program.inputs]
    free = np.flatnonzero((widths > 0) & needed[: program.inputs])
    if size * len(free) > MAX_PULL_CELLS:
        raise Unsupported(f"{size:,} intermediate values of {len(free):,} inputs, which is too many to branch on")
    code = Code(
        steps=np.concatenate(steps),
        sources=np.concatenate(sources),
        weights=np.concatenate(weights),
        kinds=kinds,
        arguments=arguments,
        numbers=numbers,
        knots=_KNOTS,
        free=free,
        spans=widths[free],
        atoms=renumber[np.array([atom.variable for atom in atoms], dtype=np.int64)],
        signs=np.array([atom.sign for atom in atoms], dtype=np.float64),
        thresholds=np.array([atom.threshold for atom in atoms], dtype=np.float64),
        clauses=np.cumsum([0, *map(len, clauses)]),
        inputs=program.inputs,
        machine=machine,
        few_inputs=len(free) <= _FEW_INPUTS,
    )
    root = np.zeros((OPEN + 1, max(size, len(atoms), len(clauses) + 1)))
    root[LOW, :size], root[HIGH, :size] = bounds.low[original], bounds.high[original]
    root[BLEND], root[WEIGHT], root[OPEN, : len(clauses)] = -1.0, 1.0, 1.0
    return Layout(code, original, root)


def _by_depth(program: Program, needed: Flags) -> list[tuple[int, Node]]:
    """Depth counts the Maps on the longest path. The Maps of one depth come together, before its Linears."""
    depths = np.zeros(program.size, dtype=np.int64)
    nodes = []
    for node in program.nodes:
        if needed[node.start : node.stop].any():
            depth = int(depths[node.sources].max(initial=0)) + isinstance(node, Map)
            depths[node.start : node.stop] = depth
            nodes.append((depth, node))
    return sorted(nodes, key=lambda pair: (pair[0], isinstance(pair[1], Linear)))


def _kept(node: Node, needed: Flags) -> tuple[Ids, Ids]:
    """The groups or elements that are needed, and their variables."""
    shape: Any = node.bias.shape if isinstance(node, Linear) else (-1, 1)
    index = np.flatnonzero(needed[node.start : node.stop].reshape(shape).any(axis=1))
    return index, np.arange(node.start, node.stop).reshape(shape)[index]


def _padded(node: Linear, index: Ids) -> Reals:
    weights = node.weights if len(node.weights) == 1 else node.weights[index]
    padded = np.zeros((*weights.shape[:2], -(-weights.shape[2] // WIDTH) * WIDTH))
    padded[..., : weights.shape[2]] = weights
    return padded


def _groups(node: Linear, groups: int, padded: Reals, start: int, source_at: int, weight_at: int) -> Ids:
    terms, count = node.weights.shape[1:]
    first = np.array([start, count, terms, source_at, weight_at, padded.shape[2]])
    advance = np.array([count, 0, 0, terms, padded[0].size if len(padded) > 1 else 0, 0])
    return np.asarray(first + np.arange(groups)[:, None] * advance)


def _knot_table() -> Reals:
    """Per curve, in rising order. Curves that level off get more, so that wide intervals are outlined closely."""
    table = np.full((max(curves.SHAPES) + 1 - p.CURVES, 12), np.inf)
    for kind, shape in curves.SHAPES.items():
        levels_off = shape.absolute >= 1 and kind != curves.LOG
        knots = sorted({*shape.knots, *(_EXTRA_KNOTS if levels_off else ())})
        table[kind - p.CURVES, : len(knots)] = knots
    return table


_KNOTS = _knot_table()

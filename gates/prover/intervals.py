"""Bounds on every variable over a box of inputs, in one pass, with infinities and NaN as the machine has them."""

from dataclasses import dataclass

import numpy as np

from interlock.gates.prover import curves
from interlock.gates.prover import program as p
from interlock.gates.prover.program import Atom, Clause, Flags, Ids, Linear, Map, Precision, Program, Reals

_Result = tuple[Reals, Reals, Flags]
# The runtime's logarithm is not relied on for subnormal numbers.
SMALLEST_LOG_ARGUMENT = 2.0**-126


@dataclass(frozen=True)
class Bounds:
    """Each variable is in [low, high], where the ends may be infinite, unless `nan` is set: then it may be NaN."""

    low: Reals
    high: Reals
    nan: Flags

    @property
    def finite(self) -> Flags:
        return np.asarray(~self.nan & np.isfinite(self.low) & np.isfinite(self.high))

    def least(self, atom: Atom) -> float:
        """The lowest that the atom's left side can be."""
        if self.nan[atom.variable]:
            return -np.inf
        return float(self.low[atom.variable] if atom.sign > 0 else -self.high[atom.variable])

    def admit(self, variables: Ids, values: Reals) -> bool:
        return bool((self.nan[variables] | ((self.low[variables] <= values) & (values <= self.high[variables]))).all())

    def exclude(self, clause: Clause) -> bool:
        return any(self.least(atom) > atom.threshold for atom in clause)


def propagate(program: Program, low: Reals, high: Reals) -> Bounds:
    bounds = Bounds(np.zeros(program.size), np.zeros(program.size), np.zeros(program.size, dtype=np.bool_))
    bounds.low[: program.inputs], bounds.high[: program.inputs] = low, high
    with np.errstate(all="ignore"):
        for node in program.nodes:
            arguments = bounds.low[node.sources], bounds.high[node.sources], bounds.nan[node.sources]
            least, most, nan = _linear(node, *arguments) if isinstance(node, Linear) else _map(node, *arguments)
            # A bound that came out as NaN says nothing.
            nan = nan | np.isnan(least) | np.isnan(most)
            top = node.precision.top
            if node.precision is p.INTEGER:
                nan = nan | (least < -top) | (most > top)
            least, most = (
                np.where(least >= -top, np.minimum(least, top), -np.inf),
                np.where(most <= top, np.maximum(most, -top), np.inf),
            )
            span = slice(node.start, node.stop)
            bounds.low[span] = np.maximum(least, node.floor).ravel()
            bounds.high[span] = np.minimum(most, node.ceiling).ravel()
            bounds.nan[span] = nan.ravel()
    return bounds


def hazards(program: Program, bounds: Bounds, roots: Ids) -> list[int]:
    """The variables behind `roots` at which a value first may not be finite."""
    finite = bounds.finite
    suspect = program.feeding(roots[~finite[roots]]) & ~finite
    found: list[int] = []
    for node in program.nodes:
        sound = finite[node.sources]
        fresh = sound.all(axis=1).repeat(node.bias.shape[1]) if isinstance(node, Linear) else sound.all(axis=0)
        found.extend(node.start + np.flatnonzero(fresh & suspect[node.start : node.stop]))
    return found


def _linear(node: Linear, low: Reals, high: Reals, nan: Flags) -> _Result:
    positive, negative = node.signed_weights
    size = np.maximum(abs(low), abs(high))
    if node.sources.shape[1] == 1 and node.weights.shape[2] == 1:
        # One term can be infinite without being NaN.
        weight = node.weights[:, 0]
        ends = weight * low, weight * high
        least, most = np.minimum(*ends), np.maximum(*ends)
        lost = nan | ((weight == 0) & np.isinf(size))
        if node.roundings <= 1:
            return (*_rounded(node, least + node.bias, most + node.bias), lost)
        slack = node.drift * node.bias_size + node.underflow
        signs = (least >= 0) & (node.bias >= node.bias_size), (most <= 0) & (-node.bias >= node.bias_size)
        least, most = _widened(least, most, node.drift)
        least, most = np.where(least < -node.top, -np.inf, least), np.where(most > node.top, np.inf, most)
        return (*_signed(least + node.bias - slack, most + node.bias + slack, *signs), lost)

    def sums(lows: Reals, highs: Reals) -> tuple[Reals, Reals]:
        both = np.stack([lows, highs], axis=1)
        total = both @ positive + both[:, ::-1] @ negative
        return total[:, 0], total[:, 1]

    lost = np.broadcast_to((nan | np.isinf(size)).any(axis=1, keepdims=True), node.bias.shape)
    if node.roundings <= 1:
        least, most = sums(low, high)
        least, most = _rounded(node, least + node.bias, most + node.bias)
    else:
        least, most = sums(*_widened(low, high, node.drift))
        slack = node.drift * node.bias_size + node.underflow * (1 + size.sum(axis=1, keepdims=True))
        losses, gains = sums(np.minimum(low, 0), np.maximum(high, 0))
        signs = (losses == 0) & (node.bias >= node.bias_size), (gains == 0) & (-node.bias >= node.bias_size)
        least, most = _signed(least + node.bias - slack, most + node.bias + slack, *signs)
        lost = lost | ~((np.maximum(gains, -losses) + node.bias_size) * (1 + node.drift) <= node.top)
    return np.where(lost, -np.inf, least), np.where(lost, np.inf, most), lost


def _widened(low: Reals, high: Reals, share: float) -> tuple[Reals, Reals]:
    if share >= 1:
        size = np.maximum(abs(low), abs(high))
        return low - share * size, high + share * size
    return low * (1 - share * np.sign(low)), high * (1 + share * np.sign(high))


def _signed(low: Reals, high: Reals, never_negative: Flags, never_positive: Flags) -> tuple[Reals, Reals]:
    """Rounding does not change the sign of a sum whose terms all agree."""
    return np.where(never_negative, np.maximum(low, 0), low), np.where(never_positive, np.minimum(high, 0), high)


def _rounded(node: Linear, low: Reals, high: Reals) -> tuple[Reals, Reals]:
    """Rounding is monotone, so the ends of one operation round to the ends of its result."""
    precision: Precision = node.precision
    if not node.roundings or precision.dtype is np.float64:
        return _widened(low, high, p.PAD) if node.roundings and precision is p.DOUBLE else (low, high)
    nearest = low.astype(precision.dtype), high.astype(precision.dtype)
    if precision is p.SINGLE:
        return nearest[0].astype(np.float64), nearest[1].astype(np.float64)
    # The runtime may keep a half-precision value in float32, unrounded.
    least, most = _widened(low - 2.0**-149, high + 2.0**-149, 2.0**-23)
    return np.where(nearest[0] == low, low, np.minimum(nearest[0], least)), np.where(
        nearest[1] == high, high, np.maximum(nearest[1], most)
    )


def _map(node: Map, low: Reals, high: Reals, nan: Flags) -> _Result:
    least, most, lost = (_curve if node.kind >= p.CURVES else _piecewise)(node, low, high, nan)
    if node.relative or node.absolute or node.of_argument:
        keeps_sign = node.kind in (p.KINK, p.PRODUCT, curves.RECIPROCAL)
        signs = keeps_sign & (least >= 0), keeps_sign & (most <= 0)
        slack = node.absolute + (node.of_argument * np.maximum(abs(low[0]), abs(high[0])) if node.of_argument else 0)
        least, most = _widened(least, most, node.relative)
        least, most = _signed(least - slack, most + slack, *signs)
    return least, most, lost


def _piecewise(node: Map, low: Reals, high: Reals, nan: Flags) -> _Result:
    first, second, third = node.parameters
    zeros, never = np.zeros(len(first)), np.zeros(len(first), dtype=np.bool_)
    match node.kind:
        case p.CONSTANT:
            return first, first, never
        case p.KINK:
            points = np.stack([low[0], high[0], np.clip(first, low[0], high[0])])
            values = kink(points, first, second, third)
            return (
                values.min(axis=0),
                values.max(axis=0),
                nan[0] | ((second == 0) & (node.relative > 0) & np.isinf(low[0])),
            )
        case p.MAXIMUM:
            return low[1:].max(axis=0), high[1:].max(axis=0), nan[1] | nan[2]
        case p.MINIMUM:
            return low[1:].min(axis=0), high[1:].min(axis=0), nan[1] | nan[2]
        case p.PRODUCT:
            corners = np.stack([low[0] * low[1], low[0] * high[1], high[0] * low[1], high[0] * high[1]])
            zero, infinite = (low <= 0) & (high >= 0), np.isinf(low) | np.isinf(high)
            undefined = nan | (zero & infinite[::-1])
            return corners.min(axis=0), corners.max(axis=0), undefined[0] | undefined[1]
        case p.STEP:
            # Which way a comparison with NaN goes depends on how it was spelled.
            return ((low[0] > first) & ~nan[0]) * 1.0, ((high[0] > first) | nan[0] | np.isinf(first)) * 1.0, never
        case p.SELECT:
            taken = np.stack([high[0] > 0.5, low[0] < 0.5]) | nan[0]
            # What may be NaN may be anything, because some kernels turn NaN into a number.
            low[2], high[2] = np.where(nan[2], -np.inf, low[2]), np.where(nan[2], np.inf, high[2])
            nan[2] &= first == 0
            least, most = np.where(taken, low[1:], np.inf), np.where(taken, high[1:], -np.inf)
            return least.min(axis=0), most.max(axis=0), np.asarray((taken & nan[1:]).any(axis=0))
        case p.ROUND:
            least = np.where(second == 0, np.floor(low[0]), np.ceil(low[0] + first))
            return least, np.where(first == 0, np.ceil(high[0]), np.floor(high[0] + second)), nan[0]
        case p.NOISE:
            return zeros, zeros, nan[0]
    return zeros, nan[0] * 1.0, never


def kink(x: Reals, at: Reals, left: Reals, right: Reals) -> Reals:
    slope = np.where(x < at, left, right)
    return np.where(slope == 0, at, slope * x)


def _curve(node: Map, lows: Reals, highs: Reals, nans: Flags) -> _Result:
    low, high, nan, kind = lows[0], highs[0], nans[0], node.kind
    shape = curves.SHAPES[kind]
    if not shape.takes_infinity:
        nan = nan | np.isinf(low) | np.isinf(high)
    if kind in (curves.LOG, curves.SQRT):
        nan = nan | (low < 0)
        low = np.where(low < (SMALLEST_LOG_ARGUMENT if kind == curves.LOG else 0), 0.0, low)
        high = np.maximum(high, SMALLEST_LOG_ARGUMENT if kind == curves.LOG else 0)
    values = curves.value(
        kind, np.stack([low, high, *(np.clip(k, low, high) for k in shape.knots)]), node.parameters[0]
    )
    least, most = values.min(axis=0), values.max(axis=0)
    if kind in (curves.SIN, curves.COS):
        crest = np.pi / 2 if kind == curves.SIN else 0.0
        least = np.where(_passes(low, high, crest + np.pi), -1.0, least)
        most = np.where(_passes(low, high, crest), 1.0, most)
    if kind == curves.RECIPROCAL:
        pole = (low <= 0) & (high >= 0)
        least, most = np.where(pole, -np.inf, least), np.where(pole, np.inf, most)
    return least, most, nan


def _passes(low: Reals, high: Reals, phase: float) -> Flags:
    """Whether the interval may hold `phase` plus a whole number of turns."""
    low, high = _widened((low - phase) / (2 * np.pi), (high - phase) / (2 * np.pi), p.PAD)
    return np.asarray(np.ceil(low) <= high)

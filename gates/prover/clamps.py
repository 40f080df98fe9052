"""Bounds a weighted sum by looking through the clamps that make it, with no search.

A minimum is at most either of its arguments, and a maximum is one of them. So `clip(min(y, last + 5), 0, 40) - last`
is at most `0 - last` or `last + 5 - last`, plus a rounding, whatever y is.
"""

import numpy as np

from interlock.gates.prover import program as p
from interlock.gates.prover.intervals import Bounds
from interlock.gates.prover.program import Linear, Map, Program

Terms = dict[int, float]

# The cases multiply with the number of clamped terms. Past this many, the rest is left to branch and bound.
MAX_CASES = 4000
_MAX_DEPTH = 200
_MAX_SUM_LENGTH = 16


def most(program: Program, bounds: Bounds, terms: Terms, enough: float) -> float:
    """An upper bound on `sum(weight * variable)`, which is not improved once it is at most `enough`.

    It holds wherever no variable is NaN.
    """
    cases = 0

    def bound(terms: Terms, constant: float, depth: int) -> float:
        nonlocal cases
        cases += 1
        ends = [weight * (bounds.high if weight > 0 else bounds.low)[variable] for variable, weight in terms.items()]
        plain = float(constant + sum(ends) + p.PAD * (abs(constant) + sum(map(abs, ends))))
        plain = np.inf if np.isnan(plain) else plain
        if plain <= enough or cases > MAX_CASES or depth > _MAX_DEPTH:
            return plain
        # The latest variable goes first, so that terms can cancel before they are opened.
        for variable in sorted(terms, reverse=True):
            weight = terms[variable]
            if opened := _open(program, bounds, variable, weight):
                break
        else:
            return plain
        every, options = opened
        results = []
        for addends, shift in options:
            merged = {other: value for other, value in terms.items() if other != variable}
            for other, value in addends:
                merged[other] = merged.get(other, 0.0) + weight * value
            results.append(bound({k: v for k, v in merged.items() if v}, constant + shift, depth + 1))
            if every and results[-1] >= plain:
                return plain
            if not every and results[-1] <= enough:
                break
        return min(plain, max(results) if every else min(results))

    with np.errstate(invalid="ignore"):
        return bound(terms, 0.0, 0)


_Option = tuple[list[tuple[int, float]], float]


def _open(program: Program, bounds: Bounds, variable: int, weight: float) -> tuple[bool, list[_Option]] | None:
    """What `weight * variable` is at most: under every one of the options' largest, or else under each of them."""
    node = program.node_of(variable)
    if node is None or bounds.nan[variable]:
        return None
    if isinstance(node, Linear):
        return _open_sum(node, bounds, variable, weight)
    assert isinstance(node, Map)
    sources = node.sources[:, variable - node.start].tolist()
    at, left, right = node.parameters[:, variable - node.start].tolist()
    if node.kind == p.KINK and {left, right} == {0.0, 1.0} and np.isfinite(at):
        return (right > left) == (weight > 0), [([], weight * at), ([(sources[0], 1.0)], 0.0)]
    if node.kind in (p.MAXIMUM, p.MINIMUM):
        return (node.kind == p.MAXIMUM) == (weight > 0), [([(source, 1.0)], 0.0) for source in sources[1:]]
    if node.kind == p.SELECT:
        return True, [([(source, 1.0)], 0.0) for source in sources[1:]]
    return None


def _open_sum(node: Linear, bounds: Bounds, variable: int, weight: float) -> tuple[bool, list[_Option]] | None:
    group, column = divmod(variable - node.start, node.bias.shape[1])
    weights = node.weights[group % len(node.weights), :, column]
    sources, weights = node.sources[group][weights != 0], weights[weights != 0]
    if len(sources) > _MAX_SUM_LENGTH or not (np.isfinite(bounds.low[variable]) and np.isfinite(bounds.high[variable])):
        return None
    sizes = np.maximum(abs(bounds.low[sources]), abs(bounds.high[sources]))
    terms = abs(weights) @ sizes + node.bias_size[group, column]
    # One operation's error is relative to its result.
    size = max(abs(bounds.low[variable]), abs(bounds.high[variable])) if node.roundings <= 1 else terms
    error = node.drift * size * (1 + 2 * node.precision.unit) + p.PAD * terms + node.underflow * (1 + sizes.sum())
    addends = list(zip(sources.tolist(), weights.tolist(), strict=True))
    return True, [(addends, weight * node.bias[group, column] + abs(weight) * error)]

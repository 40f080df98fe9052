"""Turns a slot's limits, and its rules on one output, into a clamp."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from interlock.artifacts.guard.spec import Affine, Clamp, rounded
from interlock.controller.signature import Box, Floats, Signature

ROUNDING = 2.0**-23


@dataclass(frozen=True)
class _Bound:
    """`slope @ x + offset`, on one side of one output."""

    source: str
    slope: Floats
    offset: float


def fit_clamp(signature: Signature) -> tuple[Clamp, list[str]]:
    """Also gives a sentence on each rule that no clamp can make good."""
    rules, flat, notes = signature.rules, np.zeros(len(signature.inputs)), []
    floors = [[_Bound(f"the limits of {each.name}", flat, each.limits[0])] for each in signature.outputs]
    ceilings = [[_Bound(f"the limits of {each.name}", flat, each.limits[1])] for each in signature.outputs]
    for text, on_x, on_outputs, bound in zip(rules.texts, rules.on_inputs, rules.on_outputs, rules.bound, strict=True):
        output, *others = np.flatnonzero(on_outputs)
        if others:
            notes.append(f"`{text}` ties several outputs, so it is not clamped; the model itself must keep it")
        else:
            weight = on_outputs[output]
            (ceilings if weight > 0 else floors)[output].append(_Bound(f"`{text}`", -on_x / weight, bound / weight))
    notes += [note for pair in zip(floors, ceilings, strict=True) for note in _conflicts(*pair, signature.range)]
    low = np.array([max(each.offset for each in its if not each.slope.any()) for its in floors])
    high = np.array([min(each.offset for each in its if not each.slope.any()) for its in ceilings])
    clamp = Clamp(
        low=rounded(low),
        high=rounded(high),
        floors=_layers(floors, low, signature.range, inwards=1),
        ceilings=_layers(ceilings, high, signature.range, inwards=-1),
    )
    return clamp, list(dict.fromkeys(notes))


def _conflicts(floors: Sequence[_Bound], ceilings: Sequence[_Bound], sensors: Box) -> Iterator[str]:
    for floor, ceiling in product(floors, ceilings):
        slope = floor.slope - ceiling.slope
        excess = slope @ np.where(slope > 0, sensors.high, sensors.low) + floor.offset - ceiling.offset
        if excess > ROUNDING * (abs(floor.offset) + abs(ceiling.offset)):
            yield f"somewhere in the range no command meets both {floor.source} and {ceiling.source}; mend the slot"


def _layers(bounds: Sequence[Sequence[_Bound]], fixed: Floats, sensors: Box, inwards: int) -> tuple[Affine, ...]:
    """Layer k holds each output's k-th bound that follows the inputs, or its fixed one where it has fewer."""
    moving = [[each for each in its if each.slope.any()] for its in bounds]
    reach = np.maximum(np.abs(sensors.low), np.abs(sensors.high))
    layers = []
    for depth in range(max(map(len, moving))):
        weights, bias = np.zeros((len(reach), len(fixed))), fixed.astype(np.float64)
        for output, bound in ((output, its[depth]) for output, its in enumerate(moving) if depth < len(its)):
            # More than float32 can lose in this sum.
            margin = (np.count_nonzero(bound.slope) + 4) * ROUNDING * (np.abs(bound.slope) @ reach + abs(bound.offset))
            weights[:, output], bias[output] = bound.slope, bound.offset + inwards * margin
        layers.append(Affine.of(weights, bias))
    return tuple(layers)

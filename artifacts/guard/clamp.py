"""Turns a slot's limits, and its rules on one output, into a clamp."""

import numpy as np

from interlock.artifacts.guard.spec import Affine, Clamp, rounded
from interlock.controller.signature import Floats, Signature

ROUNDING = 2.0**-23


def fit_clamp(signature: Signature) -> tuple[Clamp, list[str]]:
    """Also gives a sentence on each rule that the clamp cannot make good."""
    rules, sensors = signature.rules, signature.range
    low, high = signature.limits.low.copy(), signature.limits.high.copy()
    reach = np.maximum(np.abs(sensors.low), np.abs(sensors.high)).astype(np.float64)
    moving: dict[bool, list[list[tuple[Floats, float]]]] = {side: [[] for _ in low] for side in (False, True)}
    notes = []
    for text, on_inputs, on_outputs, bound in zip(
        rules.texts, rules.on_inputs, rules.on_outputs, rules.bound, strict=True
    ):
        if np.count_nonzero(on_outputs) > 1:
            notes.append(f"`{text}` ties several outputs, so it is not clamped; the model itself must keep it")
            continue
        output = int(np.flatnonzero(on_outputs)[0])
        weight = on_outputs[output]
        slope, offset, is_ceiling = -on_inputs / weight, bound / weight, bool(weight > 0)
        best = signature.limits.low[output] if is_ceiling else signature.limits.high[output]
        worst = np.where(on_inputs > 0, sensors.high, sensors.low)
        if on_inputs @ worst + weight * best > bound + rules.allowance.max():
            notes.append(f"somewhere in the inputs' range no command inside the limits obeys `{text}`; mend the slot")
        if slope.any():
            # Moved inwards by more than float32 can lose in this sum.
            margin = (np.count_nonzero(slope) + 4) * ROUNDING * (np.abs(slope) @ reach + abs(offset))
            moving[is_ceiling][output].append((slope, offset - margin if is_ceiling else offset + margin))
        elif is_ceiling:
            high[output] = min(high[output], offset)
        else:
            low[output] = max(low[output], offset)
    floors, ceilings = _layers(moving[False], low, len(reach)), _layers(moving[True], high, len(reach))
    return Clamp(low=rounded(low), high=rounded(high), floors=floors, ceilings=ceilings), list(dict.fromkeys(notes))


def _layers(bounds: list[list[tuple[Floats, float]]], limit: Floats, inputs: int) -> tuple[Affine, ...]:
    """Layer k holds each output's k-th rule, or its plain limit where it has fewer."""
    layers = []
    for depth in range(max(map(len, bounds))):
        weights, bias = np.zeros((inputs, len(limit))), limit.astype(np.float64)
        for output, its in enumerate(bounds):
            if depth < len(its):
                weights[:, output], bias[output] = its[depth]
        layers.append(Affine.of(weights, bias))
    return tuple(layers)

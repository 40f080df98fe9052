"""`current/manifest.json`: all that a controller in any language needs to apply a model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from interlock.controller.distance import TrainingDistance
from interlock.controller.release import Entry, Release
from interlock.controller.routing import BEFORE_RUN, CONFIDENCE, DualGate


def gate_for(release: Release, entry: Entry, centres: Mapping[str, Any] | None = None) -> DualGate:
    distance = TrainingDistance.from_json(centres) if centres else None
    signature = release.signature.narrowed(entry.regime)
    return DualGate(signature, release.routing, entry.binding, entry.abstention, distance)


def describe_gate(gate: DualGate) -> dict[str, Any]:
    """The dual gate as a list of numeric tests in order, so that other languages need no parser of rules."""

    def inequality(index: int) -> dict[str, Any]:
        cells = np.flatnonzero(gate.weights[:, index])
        return {"cells": cells.tolist(), "weights": gate.weights[cells, index].tolist(), "ceiling": gate.ceiling[index]}

    inequalities = map(inequality, range(len(gate.ceiling)))
    envelope = {"negated": True, "inequalities": [next(inequalities) for _ in gate.signature.rules.texts]}
    rules = [{"reason": "broke_rule", "conditions": [envelope]}]
    for rule, conditions in zip(gate.risk_rules, gate.conditions, strict=True):
        listed = [
            {"negated": c.negated, "inequalities": [next(inequalities) for _ in c.inequalities]} for c in conditions
        ]
        rules.append({"reason": rule.name, "conditions": listed})
    bounds = [
        {
            "reason": bound.reason,
            "start": bound.part.start,
            "low": np.broadcast_to(bound.box.low, bound.part.stop - bound.part.start).tolist(),
            "high": np.broadcast_to(bound.box.high, bound.part.stop - bound.part.start).tolist(),
        }
        for bound in gate.bounds
    ]
    parts = {name: {"start": part.start, "size": part.stop - part.start} for name, part in gate.parts.items()}
    before = [bound for bound in bounds if bound["reason"] in BEFORE_RUN]
    last = [bound for bound in bounds if bound["reason"] in CONFIDENCE]
    after = bounds[len(before) : len(bounds) - len(last)]
    return {"width": gate.width, "parts": parts, "tests": [*before, {"run": True}, *after, *rules, *last]}

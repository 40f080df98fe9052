"""Runs inputs through the controller's runner and its tests, and keeps the worst seen. Only this confirms a breach.

A point is a row of inputs, followed by the state if the model has one.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from interlock.controller.prediction import Prediction
from interlock.controller.runner import Model
from interlock.controller.signature import Box, Floats, Signature

Point = NDArray[np.float32]
Outcome = Literal["proved", "breached", "undecided"]

_CLIMB_ROUNDS = 24
_CLIMB_POINTS = 32


@dataclass
class Claim:
    """That a quantity never exceeds `limit`. For a lower limit, the quantity is the output negated.

    `index` counts outputs or rules. `worst` is the most seen, at `where`, and `bound` the most possible.
    """

    kind: Literal["low", "high", "rule", "finite"]
    index: int
    limit: float
    worst: float = -np.inf
    where: Point | None = None
    bound: float = np.inf
    outcome: Outcome = "undecided"
    obstacle: str = ""
    unmodelled: bool = False


class Witness:
    def __init__(self, model: Model, signature: Signature) -> None:
        self.model, self.signature = model, signature
        limits, state = signature.limits, model.binding.state
        self.box = signature.range
        if state is not None:
            states = Box.of(list(zip(state.low, state.high, strict=True)))
            self.box = Box(np.append(self.box.low, states.low), np.append(self.box.high, states.high))
        self.finite = Claim("finite", 0, 0.0)
        self.claims = [
            *(Claim("low", index, -float(limit)) for index, limit in enumerate(limits.low)),
            *(Claim("high", index, float(limit)) for index, limit in enumerate(limits.high)),
            *(Claim("rule", index, float(limit)) for index, limit in enumerate(signature.rules.ceiling)),
        ]
        # What was not finite at `finite.where`: the role, the column and the value.
        self.not_finite: tuple[str, int, float] | None = None
        self.tried = 0

    @property
    def breached(self) -> bool:
        return any(claim.outcome == "breached" for claim in (self.finite, *self.claims))

    @property
    def undecided(self) -> list[Claim]:
        return [claim for claim in self.claims if claim.outcome == "undecided"]

    def predict(self, points: Floats) -> Prediction:
        x, state = np.split(points, [len(self.signature.inputs)], axis=1)
        return self.model.step(x, state if state.size else None)[0]

    def replay_inputs(self, rows: Floats) -> None:
        """From the initial state."""
        state = self.model.initial_state(len(rows))
        self.replay(rows if state is None else np.hstack([rows, state]))

    def replay(self, points: Floats) -> None:
        """Points outside the range are moved to its edge."""
        points = points[~np.isnan(points).any(axis=1)]
        if not len(points):
            return
        points = np.clip(points, self.box.low, self.box.high).astype(np.float32)
        x, prediction = points[:, : len(self.signature.inputs)], self.predict(points)
        self.tried += len(points)
        if not prediction.finite.all() and self.not_finite is None:
            row = int(prediction.finite.argmin())
            role, values = next((r, t[row]) for r, t in prediction.tensors.items() if not np.isfinite(t[row]).all())
            column = int(np.isfinite(values).argmin())
            self.not_finite = role, column, float(values[column])
            self.finite.outcome, self.finite.where = "breached", points[row]

        usable = np.isfinite(prediction.command).all(axis=1)
        if not usable.any():
            return
        points, x, command, rules = points[usable], x[usable], prediction.command[usable], self.signature.rules
        values = np.hstack([-command, command, rules.values(x, command)])
        within = self.signature.limits.within(command)
        held = np.hstack([within, within, rules.hold(x, command)])
        for column, (claim, row) in enumerate(zip(self.claims, values.argmax(axis=0), strict=True)):
            if values[row, column] > claim.worst:
                claim.worst, claim.where = float(values[row, column]), points[row]
                if claim.worst > claim.limit and not held[row, column]:
                    claim.outcome = "breached"

    def climb(self, random: np.random.Generator) -> None:
        """Random hill climbing from each open claim's worst point. It needs no model of the graph."""
        span = self.box.high.astype(np.float64) - self.box.low
        for reach in np.geomspace(1.0, 1e-4, _CLIMB_ROUNDS):
            starts = [claim.where for claim in self.undecided if claim.where is not None]
            if not starts:
                return
            points = np.repeat(starts, _CLIMB_POINTS, axis=0)
            moved = random.random(points.shape) < max(0.2, 1.5 / len(span))
            self.replay(points + moved * reach * span * random.normal(size=points.shape))

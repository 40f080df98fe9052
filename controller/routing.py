"""The dual gate: may the model's command go to the machine?

Safety (inputs, limits, rules, risk) and confidence are separate tests, and both must pass. `DualGate` lays a step out
as one float32 row, and states every test once, as bounds on its cells and inequalities over them. `DualGate.route`
applies them to a batch, and `RowGate` to one row in place. Every test fails on NaN.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from interlock.controller.binding import Binding
from interlock.controller.distance import TrainingDistance
from interlock.controller.prediction import Abstention, Prediction, top_two
from interlock.controller.risk import DISTANCE, Routing, parse_condition
from interlock.controller.signature import LARGEST, Box, Floats, Mask, Signature

ADMITTED = "admitted"
# Only a controller gives these: there was no prediction to judge.
NO_MODEL, MALFORMED_INPUT, MODEL_ERROR, FALLBACK_ERROR = "no_model", "malformed_input", "model_error", "fallback_error"
# A step is counted under the first that applies: these, then the risk rules (high before medium), then the rest.
BEFORE_RUN = ("non_finite_input", "outside_regime", "state_out_of_bounds")
SAFETY = (*BEFORE_RUN, "non_finite_output", "abstained", "outside_limits", "missing_signal", "broke_rule")
CONFIDENCE = ("low_confidence", "low_margin")
COOLDOWN = "cooldown"
FIXED_REASONS = (ADMITTED, NO_MODEL, MALFORMED_INPUT, MODEL_ERROR, FALLBACK_ERROR, *SAFETY, *CONFIDENCE, COOLDOWN)
RISK_LEVELS = ("low", "medium", "high")
FEW_TERMS = 16  # in all rules together; up to here, Python's floats are quicker than a matrix product


@dataclass(frozen=True)
class Bound:
    """The cells of `part` must lie in `box`."""

    reason: str
    part: slice
    box: Box


@dataclass(frozen=True)
class Routed:
    """Per row: `reason` indexes `reasons` (0 is admitted) and `risk` indexes RISK_LEVELS.

    `failed[name]` marks every row that fails that test, whether or not it failed an earlier one. A row whose risk
    cannot be rated is high. `streak` is the run of model steps at the end, to pass on with the next batch.
    """

    reasons: tuple[str, ...]
    reason: NDArray[np.intp]
    risk: NDArray[np.intp]
    failed: Mapping[str, Mask]
    streak: int

    @property
    def admitted(self) -> Mask:
        return np.asarray(self.reason == 0)

    @property
    def rejections(self) -> dict[str, int]:
        counts = np.bincount(self.reason, minlength=len(self.reasons)).tolist()
        return {name: count for name, count in zip(self.reasons[1:], counts[1:], strict=True) if count}


class DualGate:
    def __init__(
        self,
        signature: Signature,
        routing: Routing,
        binding: Binding,
        abstention: Abstention,
        distance: TrainingDistance | None = None,
    ) -> None:
        self.signature, self.routing, self.binding, self.abstention = signature, routing, binding, abstention
        self.risk_rules = sorted(routing.risk, key=lambda rule: rule.level != "high")
        self.reasons = (ADMITTED, *SAFETY, *(rule.name for rule in self.risk_rules), *CONFIDENCE, COOLDOWN)
        self._names = routing.names(signature)
        self.conditions = [[parse_condition(text, self._names) for text in rule.when] for rule in self.risk_rules]
        self._risk = [part for rule in self.conditions for condition in rule for part in condition.inequalities]
        self._needs_distance = any(name == DISTANCE for part in self._risk for name, _ in part.terms)
        self._distance = distance if self._needs_distance else None
        self._scores = next((role for role in ("logits", "probabilities") if role in binding.outputs), None)
        self.parts = self._lay_out()
        self.width = max(part.stop for part in self.parts.values())
        self.derives = self._scores is not None or self._distance is not None
        self.bounds = self._bounds()
        self.weights, self.ceiling = self._inequalities()

    def _lay_out(self) -> dict[str, slice]:
        """Inputs and signals come first. A cell that the slot needs and the model cannot fill stays NaN."""
        signature, routing = self.signature, self.routing
        outputs, classes = len(signature.outputs), len(signature.outputs[0].classes)
        roles = {"value": outputs, "sigma": outputs, "logits": classes, "probabilities": classes}
        widths = {"x": len(signature.inputs), "signals": len(routing.signals), "value": outputs}
        widths |= {role: roles.get(role, 1) for role in self.binding.outputs}
        if self.binding.state:
            widths["state"] = len(self.binding.state.initial)
        if routing.min_confidence is not None or (self._scores and self.abstention.min_confidence is not None):
            widths["confidence"] = 1
        if routing.min_margin is not None:
            widths["margin"] = 1
        if self._needs_distance:
            widths[DISTANCE] = 1
        ends = np.cumsum(list(widths.values())).tolist()
        return {name: slice(end - width, end) for (name, width), end in zip(widths.items(), ends, strict=True)}

    def _bounds(self) -> list[Bound]:
        finite, state = Box.of([(-LARGEST, LARGEST)]), self.binding.state
        floors = {"confidence": self.routing.min_confidence, "margin": self.routing.min_margin}
        rated = self._scores is not None or "confidence" in self.binding.outputs
        abstention = {name: box for name, box in self.abstention.bounds.items() if rated or name != "confidence"}
        tests = [
            ("non_finite_input", "x", finite),
            ("outside_regime", "x", self.signature.regime),
            ("state_out_of_bounds", "state", state and Box.of(list(zip(state.low, state.high, strict=True)))),
            *(("non_finite_output", role, finite) for role in self.binding.outputs),
            *(("abstained", name, box) for name, box in abstention.items()),
            ("outside_limits", "value", self.signature.limits),
            *(("missing_signal", name, finite) for name in ("signals", DISTANCE, "confidence", "margin")),
            *((f"low_{name}", name, Box.of([(low, LARGEST)])) for name, low in floors.items() if low is not None),
        ]
        return [Bound(reason, self.parts[name], box) for reason, name, box in tests if box and name in self.parts]

    def _inequalities(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The envelope's rules, then the risk rules': each holds when `row @ weights <= ceiling`."""
        rules = self.signature.rules
        weights = np.zeros((self.width, len(rules.texts) + len(self._risk)))
        weights[self.parts["x"], : len(rules.texts)] = rules.on_inputs.T
        weights[self.parts["value"], : len(rules.texts)] = rules.on_outputs.T
        named = [self.parts[name] for name in ("x", "value", "signals", DISTANCE) if name in self.parts]
        cells = dict(zip(self._names, (cell for part in named for cell in range(part.start, part.stop)), strict=False))
        for column, inequality in enumerate(self._risk, len(rules.texts)):
            for name, weight in inequality.terms:
                weights[cells[name], column] = weight
        return weights, np.concatenate([rules.ceiling, [inequality.bound for inequality in self._risk]])

    def derive(self, rows: Floats) -> None:
        """Fills the cells that follow from the inputs and the model's outputs, in one row or many."""
        parts, cells = self.parts, rows.T
        if self._distance is not None:
            cells[parts[DISTANCE].start] = self._distance(cells[parts["x"]].T)
        if self._scores is None:
            return
        scores = cells[parts[self._scores]].T
        if "value" not in self.binding.outputs:
            cells[parts["value"].start] = scores.argmax(-1)
        from_scores = "confidence" in parts and "confidence" not in self.binding.outputs
        if from_scores or "margin" in parts:
            best, second = top_two(scores, logits=self._scores == "logits")
            if from_scores:
                cells[parts["confidence"].start] = best
            if "margin" in parts:
                cells[parts["margin"].start] = best - second

    def broken(self, holds: Mask) -> dict[str, Mask]:
        """From which inequalities hold, in one row or many: whether a rule is broken, and which risk rules fire."""
        at = len(self.signature.rules.texts)
        failed = {"broke_rule": np.asarray(~holds[..., :at].all(axis=-1))}
        for rule, conditions in zip(self.risk_rules, self.conditions, strict=True):
            fires = np.ones(holds.shape[:-1], dtype=np.bool_)
            for condition in conditions:
                fires &= holds[..., at : at + len(condition.inequalities)].all(axis=-1) != condition.negated
                at += len(condition.inequalities)
            failed[rule.name] = fires
        return failed

    def cools(self, position: Any) -> Any:
        """Whether the step at this place (from 1) in a run of eligible steps goes to the fallback."""
        return self.routing.max_consecutive is not None and position % (self.routing.max_consecutive + 1) == 0

    def route(
        self,
        x: Floats,
        prediction: Prediction,
        signals: Floats | None = None,
        streak: int = 0,
        state: Floats | None = None,
    ) -> Routed:
        """Consecutive steps of one controller. `signals` has the columns of `routing.signals`.

        `state` is what a recurrent model started each step from; without it, the states are not tested.
        """
        # One column after another, so that each test runs down whole columns.
        rows = np.full((len(x), self.width), np.nan, dtype=np.float32, order="F")
        if state is None and self.binding.state:
            state = np.array(self.binding.state.low)
        failed = {reason: np.zeros(len(x), dtype=np.bool_) for reason in self.reasons}
        with np.errstate(invalid="ignore", over="ignore"):
            for name, values in {"x": x, "signals": signals, "state": state, **prediction.tensors}.items():
                if values is not None and name in self.parts:
                    rows[:, self.parts[name]] = values
            self.derive(rows)
            for bound in self.bounds:
                failed[bound.reason] |= ~bound.box.contains(rows[:, bound.part])
            used = self.weights.any(axis=1)
            values = rows[:, used] @ self.weights[used]
        rated = np.isfinite(values).all(axis=1)
        failed["missing_signal"] |= ~rated & ~failed["non_finite_input"] & ~failed["non_finite_output"]
        failed |= {name: fails & rated for name, fails in self.broken(values <= self.ceiling).items()}
        risk = np.zeros(len(x), dtype=np.intp)
        for rule in reversed(self.risk_rules):
            risk[failed[rule.name]] = RISK_LEVELS.index(rule.level)
        risk[~rated] = RISK_LEVELS.index("high")

        eligible = ~np.logical_or.reduce(list(failed.values()))
        steps = np.arange(1, len(x) + 1)
        position = steps - np.maximum.accumulate(np.where(eligible, -streak, steps))
        failed[COOLDOWN] = eligible & self.cools(position)
        reason = np.array(list(failed.values())).argmax(axis=0)
        del failed[ADMITTED]
        if len(x):
            limit = self.routing.max_consecutive
            streak = int(position[-1] if limit is None else position[-1] % (limit + 1))
        return Routed(self.reasons, reason, risk, failed, streak)


class _Screen:
    """Bounds on one row, in a single comparison: of `[low, cells]` with `[cells, high]`."""

    def __init__(self, row: Floats, bounds: Sequence[Bound]) -> None:
        sized = [(bound, bound.part.stop - bound.part.start) for bound in bounds]
        self._reasons: list[str] = [bound.reason for bound, size in sized for _ in range(size)]
        low = [np.broadcast_to(bound.box.low, size) for bound, size in sized]
        high = [np.broadcast_to(bound.box.high, size) for bound, size in sized]
        line, size = np.concatenate([*low, *low, *high]), len(self._reasons)
        places = np.split(line[size : 2 * size], np.cumsum([len(each) for each in low])[:-1])
        # Copies between memory views cost less than numpy's, above all when a pause has emptied the caches.
        self._copies = [(place.data, row[bound.part].data) for place, bound in zip(places, bounds, strict=True)]
        self._passes = bytearray(2 * size)
        self._compare = partial(np.less_equal, line[: 2 * size], line[size:], np.frombuffer(self._passes, np.bool_))

    def first_failure(self) -> str | None:
        """The reason of the first bound that fails."""
        for place, cells in self._copies:
            place[:] = cells
        self._compare()
        if 0 not in (passes := self._passes):
            return None
        size = len(self._reasons)
        return self._reasons[min((passes[:size] + b"\0").index(0), (passes[size:] + b"\0").index(0))]


class RowGate:
    """The gate for a control loop. Fill `row`, ask `before`, run the model into `row`, and ask `after`."""

    def __init__(self, gate: DualGate) -> None:
        self.gate = gate
        # What is recorded of a step: the row, then room for the fallback's command.
        self.record = np.full(gate.width + len(gate.signature.outputs), np.nan, dtype=np.float32)
        self.row = self.record[: gate.width]
        self.before, self._finite, self._rest = (
            _Screen(self.row, bounds).first_failure
            for bounds in (
                [bound for bound in gate.bounds if bound.reason in BEFORE_RUN],
                [bound for bound in gate.bounds if bound.reason == "non_finite_output"],
                [bound for bound in gate.bounds if bound.reason not in BEFORE_RUN],
            )
        )
        self._wide = np.empty(gate.width)
        self._cells = self.row.data
        self._sums = [
            ([(at, weight) for at, weight in enumerate(column) if weight], ceiling)
            for column, ceiling in zip(gate.weights.T.tolist(), gate.ceiling.tolist(), strict=True)
        ]
        self._holds = self._by_terms if np.count_nonzero(gate.weights) <= FEW_TERMS else self._by_product
        self._first_broken = lru_cache(maxsize=4096)(self._explain)

    def after(self, streak: int) -> str:
        """The step's reason, given that `before` found none and that the last `streak` steps were the model's."""
        gate = self.gate
        if gate.derives:
            if reason := self._finite():
                return reason
            gate.derive(self.row)
        reason = self._rest()
        if self._sums and (reason is None or reason in CONFIDENCE):
            reason = self._first_broken(self._holds()) or reason
        return reason or (COOLDOWN if gate.cools(streak + 1) else ADMITTED)

    def _by_terms(self) -> bytes:
        cells, holds = self._cells, []
        for terms, ceiling in self._sums:
            total = 0.0
            for at, weight in terms:
                total += weight * cells[at]
            holds.append(total <= ceiling)
        return bytes(holds)

    def _by_product(self) -> bytes:
        self._wide[...] = self.row
        holds: Mask = self._wide.dot(self.gate.weights) <= self.gate.ceiling
        return holds.tobytes()

    def _explain(self, holds: bytes) -> str | None:
        return next((name for name, fails in self.gate.broken(np.frombuffer(holds, np.bool_)).items() if fails), None)

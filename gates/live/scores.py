"""Error and coverage on measured outcomes, held to the slot's own limits and to a baseline on the same steps."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace

import numpy as np

from interlock.controller.prediction import Prediction
from interlock.controller.signature import Floats
from interlock.gates.calibration import CENTRE
from interlock.gates.calibration import Policy as Calibration
from interlock.gates.live.checks import at_most, between, enough
from interlock.gates.live.memory import Columns
from interlock.gates.live.sequential import Series, mean_square, ratio, share
from interlock.gates.policy import SlotPolicy
from interlock.gates.result import Check
from interlock.gates.statistics.blocks import Blocks, Doubles, Estimate
from interlock.gates.statistics.scores import covered

# Per output. A classifier's loss is 1 for a wrong class, and its STATED the confidence that it gave.
COUNT, LOSS, COVERED, STATED, PAIRS, MINE, THEIRS = range(7)
LEVEL = 0.9


def stake(prediction: Prediction, command: Floats, baseline: Floats | None) -> Columns:
    """What must be kept of a step to score it later."""
    stated = prediction.sigma if "value" in prediction.tensors else prediction.confidence
    columns = {"command": command, "stated": stated, "baseline": baseline}
    return {name: column.reshape(len(command), -1) for name, column in columns.items() if column is not None}


class Scores:
    def __init__(self, slot: SlotPolicy, window: int | None) -> None:
        self._classifier = slot.task == "classification"
        self._names = slot.signature.output_names
        self._level = min(slot.gates.calibration.levels, key=lambda level: abs(level - LEVEL))
        self._series = Series((7, len(self._names)), window)
        self._counts = np.zeros(len(self._names), dtype=np.int64)
        self._states = False

    @property
    def count(self) -> int:
        """Of the output that has the fewest."""
        return int(self._counts.min())

    @property
    def scarcest(self) -> str | None:
        return self._names[self._counts.argmin()] if np.ptp(self._counts) else None

    def add(self, columns: Columns, measured: Floats) -> None:
        rows = np.zeros((7, *measured.T.shape))
        truth = np.array(measured.T, dtype=np.float64, order="C")
        with np.errstate(invalid="ignore", divide="ignore"):
            error = np.subtract(columns["command"].T, truth, order="C")
            known = rows[COUNT] = np.isfinite(error)
            np.copyto(rows[LOSS], self._loss(error), where=known)
            if "stated" in columns:
                self._states, stated = True, np.ascontiguousarray(columns["stated"].T)
                if self._classifier:
                    rows[COVERED], rows[STATED] = error == 0, np.where(known, np.nan_to_num(stated), 0)
                else:
                    rows[COVERED] = covered(error, stated, [self._level])[..., 0]
            if "baseline" in columns:
                theirs = np.subtract(columns["baseline"].T, truth, order="C")
                paired = rows[PAIRS] = known & np.isfinite(theirs)
                np.copyto(rows[MINE], rows[LOSS], where=paired)
                np.copyto(rows[THEIRS], self._loss(theirs), where=paired)
        self._series.add(rows)
        self._counts += np.count_nonzero(known, axis=1)

    def latest(self, part: int) -> Scores:
        """For reading only: the last `part`th of the outcomes that are kept."""
        tail = copy(self)
        tail._series = self._series.latest(part)
        tail._counts = tail._series.sums[COUNT].sum(axis=-1).astype(np.int64)
        return tail

    def reading(self) -> dict[str, dict[str, float] | None]:
        """Per output, with no bounds: the RMSE or error rate, the baseline's, and the coverage."""
        totals = self._series.sums.sum(axis=-1)

        def mean(top: int, bottom: int, power: float = 1.0) -> dict[str, float] | None:
            cells = zip(self._names, totals[top].tolist(), totals[bottom].tolist(), strict=True)
            return {name: (total / count) ** power for name, total, count in cells if count} or None

        power = 1.0 if self._classifier else 0.5
        return {
            "error": mean(LOSS, COUNT, power),
            "baseline_error": mean(THEIRS, PAIRS, power),
            "coverage": mean(COVERED, COUNT) if self._states else None,
        }

    def checks(self, gate: str, slot: SlotPolicy, confidence: float, rival: str | None, needed: int) -> Iterator[Check]:
        """A limit of a gate that the slot waives is waived here too."""
        level, accuracy, calibration = self._series.look(confidence), slot.gates.accuracy, slot.gates.calibration
        limits = None if accuracy.waive else accuracy.limits(slot)
        for index, output in enumerate(slot.signature.outputs):
            sums, name = self._series.sums[:, index], output.name
            if limits and self._classifier:
                error = share(sums[LOSS], sums[COUNT], level)
                yield at_most(f"{gate}.error_rate", "the error rate", error, limits[index], name)
            elif limits:
                error = mean_square(sums[LOSS], sums[COUNT], level).root()
                yield at_most(f"{gate}.rmse", "the RMSE", error, limits[index], name)
            if self._states and not calibration.waive:
                yield self._coverage(gate, name, sums, level, calibration)
            if rival and (pairs := int(sums[PAIRS].sum())) < needed:
                message = f"{name}: {pairs:,} outcomes have a command from {rival}, and {needed:,} are needed"
                yield enough(f"{gate}.paired", pairs, needed, message)
            elif rival and self._classifier:
                what = f"the error rate less that of {rival}"
                yield at_most(f"{gate}.paired", what, _added_errors(sums, level), accuracy.error_rate_margin, name)
            elif rival:
                worse = _error_ratio(sums, level, max(map(abs, output.limits)))
                yield at_most(f"{gate}.paired", f"the RMSE over that of {rival}", worse, 1 + accuracy.margin, name)

    def _coverage(self, gate: str, name: str, sums: Doubles, level: float, policy: Calibration) -> Check:
        nominal, what = self._level, f"the coverage of the {self._level:.0%} interval"
        allowance = policy.centre_allowance * (nominal < CENTRE and not self._classifier)
        if self._classifier:
            nominal = float(sums[STATED].sum() / max(sums[COUNT].sum(), 1))
            what = f"at a mean confidence of {nominal:.1%}, the share of right classes"
        seen = share(sums[COVERED], sums[COUNT], level)
        low, high = nominal - policy.tolerance, round(nominal + policy.tolerance + allowance, 12)
        return between(f"{gate}.coverage", what, seen, low, high, name)

    def _loss(self, error: Doubles) -> Doubles:
        return np.asarray(np.abs(np.sign(error)) if self._classifier else error * error)


def _added_errors(sums: Doubles, level: float) -> Estimate:
    """Two classifiers that have never yet disagreed are not thereby shown to be equal."""
    added = Blocks.of(sums[MINE] - sums[THEIRS], sums[PAIRS]).student(level)
    unseen = share(0 * sums[PAIRS], sums[PAIRS], level).high
    return Estimate(added.value, min(added.low, added.value - unseen), max(added.high, added.value + unseen))


def _error_ratio(sums: Doubles, level: float, magnitude: float) -> Estimate:
    """Where the paired bound is wide only because the baseline's errors are wild, the two separate bounds decide."""
    rounding = sums[PAIRS] * ((2.0**-22 * magnitude) ** 2 + 1e-60)
    mine, theirs = sums[MINE] + rounding, sums[THEIRS] + rounding
    paired = ratio(mine, theirs, sums[PAIRS], level)
    most, least = ratio(mine, sums[PAIRS], sums[PAIRS], level).high, ratio(theirs, sums[PAIRS], sums[PAIRS], level).low
    return replace(paired, high=min(paired.high, most / least) if least else paired.high).root()

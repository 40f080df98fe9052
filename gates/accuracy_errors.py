"""The sums behind the accuracy gate. A row's loss is its squared error or, for a classifier, 1 if it is wrong."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from interlock.artifacts.dataset.table import Rows
from interlock.controller.signature import Floats, Mask, Signature
from interlock.gates.case import Case
from interlock.gates.holdout import contained, holdout_of, scored, scored_sample
from interlock.gates.statistics.blocks import CELLS, Blocks, Doubles, Estimate, count_by_cell, sum_by_cell

CANDIDATE, TRIVIAL, FIRST_BASELINE = 0, 1, 2
BANDS = 4


@dataclass(frozen=True)
class Losses:
    """Over one set of rows. `sums` is `[cells, predictors, outputs]`: the candidate, the trivial one, each baseline."""

    sums: Doubles
    counts: Doubles
    grouped: bool
    classifier: bool

    def blocks(self, predictor: int, output: int) -> Blocks:
        return Blocks.of(self.sums[:, predictor, output], self.counts, self.grouped)

    def errors(self, predictor: int) -> Doubles:
        """Per output: the RMSE, or the error rate."""
        mean = self.sums[:, predictor].sum(axis=0) / max(self.counts.sum(), 1)
        return np.asarray(mean if self.classifier else np.sqrt(mean))

    def error(self, predictor: int, output: int, confidence: float) -> Estimate:
        blocks = self.blocks(predictor, output)
        return blocks.proportion(confidence) if self.classifier else blocks.bootstrap(confidence).root()

    def excess(self, other: int, output: int, margin: float, confidence: float) -> tuple[float, float]:
        """How much worse the candidate is than `other`, and an upper bound on that, exact where it equals `margin`.

        It is a share of the other's RMSE, or a difference of error rates. The bound is the paired one or, where that
        is wide only because the other predictor's losses vary so much, the candidate's own against the other's mean.
        """
        mine, theirs = self.errors(CANDIDATE)[output], self.errors(other)[output]
        alone = self.error(CANDIDATE, output, confidence).high
        weight = 1.0 if self.classifier else (1 + margin) ** 2
        differences = self.sums[:, CANDIDATE, output] - weight * self.sums[:, other, output]
        paired = Blocks.of(differences, self.counts, self.grouped)
        if self.classifier:
            return mine - theirs, min(paired.student(confidence).high, alone - theirs)
        ratio = math.sqrt(max(0.0, weight + paired.bootstrap(confidence).high / theirs**2))
        return mine / theirs - 1, min(ratio, alone / theirs) - 1


@dataclass(frozen=True)
class Measured:
    """`spread` is each output's standard deviation; 0 where the holdout's labels do not vary."""

    whole: Losses
    slices: list[Losses]
    spread: Doubles
    not_finite: int


def measure(case: Case, slices: Sequence[str], copied: Sequence[int | None]) -> Measured:
    """The trivial predictor is the best constant or, for an output with an entry in `copied`, that input."""
    signature, table = case.signature, holdout_of(case)
    classifier = signature.task == "classification"
    labels = table.sample.y[contained(signature.regime, table.sample.x)].astype(np.float64)
    constant = np.bincount(labels[:, 0].astype(np.intp)).argmax(0, keepdims=True) if classifier else labels.mean(axis=0)
    spread = np.where(np.ptp(labels, axis=0) > 0, labels.std(axis=0), 0.0)
    # Errors at the level of float32 rounding count as equal.
    floor = 0.0 if classifier else (2.0**-22 * np.abs(labels).max(axis=0)) ** 2 + 1e-60
    conditions = [Signature(signature.task, signature.inputs, signature.outputs, (text,)) for text in slices]
    sums = np.zeros((1 + len(slices), CELLS, FIRST_BASELINE + len(case.baselines), len(signature.outputs)))
    counts, not_finite = np.zeros((1 + len(slices), CELLS)), 0
    for chunk in scored(case, baselines=True):
        trivial = np.full(chunk.rows.y.shape, constant)
        for output, column in enumerate(copied):
            if column is not None:
                trivial[:, output] = chunk.rows.x[:, column]
        mine, *theirs = (prediction.command for prediction in chunk.predictions)
        finite = np.isfinite(mine)
        not_finite += 0 if finite.all() else int((~finite.all(axis=1)).sum())
        # Where a baseline gives no number, the row favours neither model.
        commands = [mine, trivial, *(np.where(np.isfinite(command), command, mine) for command in theirs)]
        members: list[slice | Mask] = [slice(None), *(_holds(condition, chunk.rows) for condition in conditions)]
        for predictor, command in enumerate(commands):
            losses = _losses(command, chunk.rows.y, classifier)
            for index, member in enumerate(members):
                sums[index, :, predictor] += sum_by_cell(chunk.cells[member], losses[member])
        for index, member in enumerate(members):
            counts[index] += count_by_cell(chunk.cells[member])
    sums = np.maximum(sums, counts[:, :, None, None] * floor)
    whole, *parts = (Losses(*each, table.grouped, classifier) for each in zip(sums, counts, strict=True))
    return Measured(whole, parts, spread, not_finite)


def worst_bands(case: Case) -> list[str]:
    """Per output: the quarter of one input's regime where the error is largest, if it stands out."""
    signature, sample = case.signature, scored_sample(case)
    losses = _losses(sample.predictions[0].command, sample.rows.y, signature.task == "classification")
    best, places = 1.5 * losses.mean(axis=0), [""] * len(signature.outputs)
    for name, x, low, high in zip(
        signature.input_names, sample.columns, signature.regime.low, signature.regime.high, strict=True
    ):
        edges = np.linspace(float(low), float(high), BANDS + 1)
        bands = np.searchsorted(edges[1:-1], x)
        for band in np.flatnonzero(np.bincount(bands) >= 20):
            means = losses[bands == band].mean(axis=0)
            for output in np.flatnonzero(means > best):
                best[output] = means[output]
                places[output] = f"; worst where {name} is {edges[band]:.4g} to {edges[band + 1]:.4g}"
    return places


def _losses(command: Floats, truth: Floats, classifier: bool) -> Floats:
    return np.asarray(command != truth if classifier else np.square(np.subtract(command, truth, dtype=np.float64)))


def _holds(condition: Signature, rows: Rows) -> Mask:
    """On the inputs and the true outputs. A bound is rounded as the readings are, so `flow >= 0.7` takes in 0.7."""
    rules = condition.rules
    values, bound = (each.astype(np.float32) for each in (rules.values(rows.x, rows.y), rules.bound))
    strict = np.array([inequality.strict for inequality in condition.inequalities])
    return np.asarray(np.where(strict, values < bound, values <= bound).all(axis=1))

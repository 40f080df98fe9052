"""A model's error on labelled rows, taken band by band."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from interlock.artifacts.dataset.table import Rows, Table, row_hashes
from interlock.controller.signature import Floats, Mask
from interlock.gates.case import Case
from interlock.gates.holdout import holdout_of
from interlock.gates.looks import look, predictions
from interlock.gates.statistics.blocks import Blocks, Estimate

if TYPE_CHECKING:
    from interlock.controller.runner import Model

# A figure over fewer rows says little, and comes too close to showing a holdout row.
FEWEST_ROWS = 10
MAX_CELLS = 1 << 23


@dataclass(frozen=True)
class Errors:
    """Rows, and the model's commands for them."""

    rows: Rows
    commands: Floats
    classifier: bool
    confidence: float

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: Any) -> Errors:
        return replace(self, rows=self.rows[which], commands=self.commands[which])

    @property
    def x(self) -> Floats:
        return self.rows.x

    @property
    def y(self) -> Floats:
        return self.rows.y

    @cached_property
    def losses(self) -> Floats:
        """Squared errors or, for a classifier, 1 where it is wrong."""
        differences = self.commands.astype(np.float64) - self.y
        return (differences != 0).astype(np.float64) if self.classifier else differences**2

    def estimates(self, member: Mask) -> list[Estimate]:
        """Per output: the RMSE or the error rate of some of the rows."""
        groups = None if self.rows.groups is None else self.rows.groups[member]
        found = []
        for losses in self.losses[member].T:
            if not np.isfinite(losses).all():
                found.append(Estimate(math.inf, math.inf, math.inf))
                continue
            blocks = Blocks.of_rows(losses, groups)
            found.append(
                blocks.proportion(self.confidence) if self.classifier else blocks.bootstrap(self.confidence).root()
            )
        return found

    def summary(self, member: Mask) -> dict[str, Any]:
        if (rows := int(member.sum())) < FEWEST_ROWS:
            return {"rows": rows, "error": None}
        means = self.losses[member].mean(axis=0)
        return {"rows": rows, "error": (means if self.classifier else np.sqrt(means)).tolist()}


@dataclass(frozen=True)
class Band:
    low: float
    high: float
    rows: int
    errors: list[Estimate]

    def to_json(self) -> dict[str, Any]:
        errors = {"error": [each.value for each in self.errors], "bound": [each.high for each in self.errors]}
        return {"low": self.low, "high": self.high, "rows": self.rows, **errors}


def labelled_rows(case: Case, confidence: float) -> tuple[Errors, Mask]:
    """The holdout and the labelled rows of `ood`; and which are judged: the holdout's inside the regime."""
    holdout, ood = holdout_of(case), case.data.ood
    sources = [(holdout, look(case.looks, case.model, holdout))]
    if ood is not None and len(ood) and ood.sample.y.shape[1]:
        sources.append((ood, predictions(case.model, ood)))
    parts, commands, judged = [], [], []
    for table, stream in sources:
        for (rows, _), prediction in zip(table.chunks(), stream, strict=True):
            keep = np.isfinite(rows.y).all(axis=1) & np.isfinite(rows.x).all(axis=1) & _chosen(rows, table)
            groups = (rows.groups if rows.groups is not None else np.zeros(len(rows))) if holdout.grouped else None
            parts.append(Rows(rows.x, rows.y, groups)[keep])
            commands.append(prediction.command[keep])
            judged.append(case.signature.regime.contains(parts[-1].x) & (table is holdout))
    errors = Errors(Rows.joined(parts), np.concatenate(commands), case.signature.task == "classification", confidence)
    return errors, np.concatenate(judged)


def _chosen(rows: Rows, table: Table) -> Mask:
    """All the rows of a table that fits in memory. Of a larger one, runs of 64, which keep neighbours together."""
    share = MAX_CELLS / (len(table) * (rows.x.shape[1] + rows.y.shape[1]))
    random = np.random.default_rng(int(row_hashes(rows.x[:1])[0]))
    return np.repeat(random.random(len(rows) // 64 + 1) < share, 64)[: len(rows)]


def banded(errors: Errors, values: Floats, edges: Floats) -> list[Band]:
    """The bands between `edges` that hold enough rows to report. Rows beyond the edges, or at NaN, are left out."""
    bands = []
    for low, high in pairwise(edges.tolist()):
        member = (values >= np.float64(low)) & ((values < np.float64(high)) | ((values == high) & (high == edges[-1])))
        if (rows := int(member.sum())) >= FEWEST_ROWS:
            bands.append(Band(low, high, rows, errors.estimates(member)))
    return bands


def merged_bands(errors: Errors, values: Floats, edges: Floats, least_rows: int, least_groups: int) -> list[Band]:
    """Bands that take in every row. One that is too thin for a bound is joined to its thinner neighbour."""
    while len(edges) > 2:
        index = np.searchsorted(edges[1:-1], values, side="right")
        fullness = np.bincount(index, minlength=len(edges) - 1) / least_rows
        if (groups := errors.rows.groups) is not None:
            counts = np.array([len(np.unique(groups[index == band])) for band in range(len(fullness))])
            fullness = np.minimum(fullness, counts / least_groups)
        if fullness[thin := int(fullness.argmin())] >= 1:
            break
        before, after = np.pad(fullness, 1, constant_values=np.inf)[[thin, thin + 2]]
        edges = np.delete(edges, thin if before <= after else thin + 1)
    return banded(errors, values, edges)


def scaled_error(model: Model, table: Table, whole: Table, task: str) -> float:
    """The share of wrong classes, or the RMSE over all outputs, each in units of its spread in `whole`."""
    commands = model.predict(table.x, table.starts).command.astype(np.float64)
    if task == "classification":
        return float((commands != table.y).mean())
    spread = whole.sample.y.std(axis=0, dtype=np.float64)
    return float(np.sqrt((((commands - table.y) / np.where(spread > 0, spread, 1)) ** 2).mean()))

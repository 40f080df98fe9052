"""What the gates that score on the holdout share: whether it is fit to judge by, and the stream of scored rows.

Only rows inside the regime are scored, since a controller lets no model act outside it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np
from pydantic import Field

from interlock.artifacts.dataset.table import Rows, Table
from interlock.artifacts.errors import BadCandidate, BadEnvironment
from interlock.artifacts.slot import Slot
from interlock.artifacts.yamlfile import BadKey
from interlock.controller.prediction import Prediction
from interlock.controller.signature import Box, Floats, Mask
from interlock.gates.case import Case, GatePolicy
from interlock.gates.looks import budgets, look
from interlock.gates.result import Check
from interlock.gates.statistics.blocks import Cells, cells_of

if TYPE_CHECKING:
    from interlock.controller.runner import Model

GUARD = "`interlock guard` adds"


class HoldoutPolicy(GatePolicy):
    min_rows: int = Field(100, ge=20, description="Different holdout rows inside the regime that a verdict needs.")
    min_groups: int = Field(5, ge=3, description="Groups that a verdict needs, where the slot has `data.group`.")

    def review(self, slot: Slot) -> None:
        if slot.data.holdout is None:
            raise BadKey((), "needs `data.holdout`; give one, or waive the gate with a reason")

    def sealed(self, case: Case) -> list[str]:
        """A holdout that is unfit is not scored, and so costs no look."""
        unscored = case.slot.data.holdout is None or obstacles(case, self, "")
        return [] if unscored else budgets(case.looks, holdout_of(case))


def holdout_of(case: Case) -> Table:
    table = case.data.holdout
    if table is None:
        raise BadEnvironment("the slot has no `data.holdout`")
    return table


@dataclass(frozen=True)
class Census:
    """Of the rows inside the regime. `different` is counted on the table's sample, and scaled if that has no repeat."""

    rows: int
    different: int
    groups: int
    sequences: int


_censuses: WeakKeyDictionary[Table, tuple[bytes, Census]] = WeakKeyDictionary()


def census(case: Case) -> Census:
    table, regime = holdout_of(case), case.signature.regime
    key = regime.low.tobytes() + regime.high.tobytes()
    if table not in _censuses or _censuses[table][0] != key:
        rows = groups = sequences = last = 0
        for chunk, starts in table.chunks():
            inside = contained(regime, chunk.x)
            rows += int(np.count_nonzero(inside))
            if table.grouped:
                ordinals = (sequences + np.cumsum(starts))[inside]
                sequences += int(np.count_nonzero(starts))
                groups += int(np.count_nonzero(np.diff(ordinals, prepend=last)))
                last = int(ordinals.max(initial=last))
        sample = table.sample[regime.contains(table.sample.x)]
        hashes = np.sort(sample.hashes)
        repeats = int((hashes[1:] == hashes[:-1]).sum())
        _censuses[table] = key, Census(rows, len(sample) - repeats if repeats else rows, groups, sequences)
    return _censuses[table][1]


def contained(regime: Box, x: Floats) -> Mask:
    """NumPy is slow over short rows, so many are laid end to end for the comparison."""
    run = math.gcd(len(x), 64)
    cells = Box(np.tile(regime.low, run), np.tile(regime.high, run)).within(x.reshape(len(x) // run, -1))
    return np.ones(len(x), np.bool_) if cells.all() else np.asarray(cells.reshape(x.shape).all(axis=1))


def obstacles(case: Case, policy: HoldoutPolicy, gate: str) -> list[Check]:
    """Why the slot's data cannot support a verdict. None of it is the candidate's fault."""
    table, counted = holdout_of(case), census(case)
    found = [Check.unjudged(f"{gate}.leak", leak.message, leak.rows, leak.allowed) for leak in case.data.leaks()]
    if counted.different < policy.min_rows:
        outside = f" ({len(table) - counted.rows:,} more lie outside it)" if counted.rows < len(table) else ""
        message = (
            f"not enough evidence: {table.name} has {counted.different:,} different rows inside the regime{outside}, "
            f"and {policy.min_rows:,} are needed"
        )
        found.append(Check.unjudged(f"{gate}.evidence", message, counted.different, policy.min_rows))
    elif table.grouped and counted.groups < policy.min_groups:
        message = f"not enough evidence: {table.name} has {counted.groups} groups, and {policy.min_groups} are needed"
        found.append(Check.unjudged(f"{gate}.evidence", message, counted.groups, policy.min_groups))
    return found


def rows_needed(rows: int, reach: float, room: float) -> int:
    """About how many rows would shrink a bound's `reach` to `room`, rounded up to two digits."""
    needed = min(max(rows * (reach / room) ** 2, rows + 1), 1e12)
    step = 10 ** max(0, int(math.log10(needed)) - 1)
    return int(math.ceil(needed / step) * step)


@dataclass(frozen=True)
class Scored:
    """Some holdout rows, their cells for `Blocks`, and what each model said about them."""

    rows: Rows
    cells: Cells
    predictions: list[Prediction]

    @cached_property
    def columns(self) -> Floats:
        """The inputs as `[inputs, rows]`."""
        return np.ascontiguousarray(self.rows.x.T)

    def __getitem__(self, which: np.ndarray) -> Scored:
        chosen = np.flatnonzero(which) if which.dtype == np.bool_ else which
        return Scored(self.rows[chosen], self.cells[chosen], [each.rows(chosen) for each in self.predictions])


def scored(case: Case, baselines: bool = False) -> Iterator[Scored]:
    """The holdout's rows inside the regime. The candidate's prediction comes first, and then each baseline's."""
    table, counted = holdout_of(case), census(case)
    streams = [look(case.looks, case.model, table)]
    streams += [_baseline_look(case, each.role, each.model, table) for each in case.baselines if baselines]
    passed = 0
    for (rows, starts), *predictions in zip(table.chunks(), *streams, strict=True):
        units = passed + np.cumsum(starts) - 1 if table.grouped else np.arange(passed, passed + len(rows))
        passed = int(units[-1]) + 1
        chunk = Scored(rows, cells_of(units, counted.sequences if table.grouped else len(table)), predictions)
        if counted.rows < len(table):
            chunk = chunk[contained(case.signature.regime, rows.x)]
        if len(chunk.rows):
            yield chunk


_samples: WeakKeyDictionary[Table, tuple[object, Scored]] = WeakKeyDictionary()


def scored_sample(case: Case, size: int = 30_000) -> Scored:
    """Every row of a small holdout, and a seeded choice from a large one. The last is kept for the next gate."""
    table, key = holdout_of(case), (case.model.identity, case.signature, size)
    if table not in _samples or _samples[table][0] != key:
        _samples[table] = key, _draw(case, size)
    return _samples[table][1]


def _draw(case: Case, size: int) -> Scored:
    share, random = size / census(case).rows, np.random.default_rng(0)
    parts = [
        chunk
        if share >= 1
        else chunk[np.sort(random.choice(len(chunk.rows), math.ceil(share * len(chunk.rows)), False))]
        for chunk in scored(case)
    ]
    prediction = Prediction.joined([part.predictions[0].tensors for part in parts])
    cells = np.concatenate([part.cells for part in parts])
    return Scored(Rows.joined([part.rows for part in parts]), cells, [prediction])


def _baseline_look(case: Case, role: str, model: Model, table: Table) -> Iterator[Prediction]:
    from interlock.controller.runner import ModelError

    try:
        yield from look(case.looks, model, table)
    except (ModelError, BadCandidate) as error:
        raise BadEnvironment(f"the {role} could not be run, so there is nothing to compare with: {error}") from None


def per_output(setting: float | dict[str, float] | None, slot: Slot, key: tuple[str, ...]) -> list[float | None]:
    """One number for all outputs, or one for each by name. A name declared with `count` covers all its columns."""
    names = slot.signature.output_names
    if not isinstance(setting, dict):
        return [setting] * len(names)
    columns = {output.name.casefold(): output.names for output in slot.outputs}
    values: dict[str, float] = {}
    for name in sorted(setting, key=lambda name: name.casefold() not in columns):
        covered = columns.get(name.casefold()) or [each for each in names if each.casefold() == name.casefold()]
        if not covered:
            raise BadKey(
                (*key, name), f"is not an output; they are {', '.join(output.name for output in slot.outputs)}"
            )
        values |= dict.fromkeys(covered, setting[name])
    return [values.get(name) for name in names]

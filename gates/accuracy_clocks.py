"""A recurrent model that counts its steps must not change its commands after more of them than the holdout has.

A clock is a cell of the state that keeps moving one way, whatever the inputs are. The holdout scores it only as far as
its longest sequence goes, while a controller acts until a cell leaves its range. So the clocks are wound on to there.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from interlock.artifacts import probes
from interlock.controller.prediction import Abstention
from interlock.controller.signature import Floats, Mask
from interlock.gates.case import Case
from interlock.gates.holdout import holdout_of
from interlock.gates.result import Check

if TYPE_CHECKING:
    from interlock.controller.runner import Model

FINDING_STEPS = 128
ROWS = 8
SCORED_AGES, LATER_AGES = 128, 512  # for each of the rows
PROBABILITY_LIMIT = 0.5


def ages_well(case: Case, limits: Sequence[float]) -> Iterator[Check]:
    """At each later age, a command stays within its `limits` of those that the same row gets at the scored ages."""
    model, state, signature = case.model, case.model.binding.state, case.signature
    if state is None or not (clocks := _steady(_states(model, probes.uniform(signature.regime, FINDING_STEPS)))).any():
        return
    table = holdout_of(case)
    x = max(np.split(table.x, np.flatnonzero(table.starts)[1:]), key=len)
    states, steps = _states(model, x).astype(np.float64), len(x)
    clocks &= _steady(states)
    rate = np.where(clocks, (states[-1] - states[steps // 2]) / (steps - steps // 2), 0)
    room = np.where(rate > 0, state.high, state.low)[clocks] - states[-1, clocks]
    rows = np.flatnonzero(signature.regime.contains(x))[-ROWS:]
    if not clocks.any() or not len(rows) or (left := float((room / rate[clocks]).min())) < 1:
        return
    scored = np.unique(np.linspace(0, steps - 1, SCORED_AGES).astype(np.intp))
    count = LATER_AGES * len(rows) // 2
    later = np.sort(np.floor(np.r_[np.linspace(0, left, count), np.geomspace(1, left, count)])).reshape(-1, len(rows))
    classifier = signature.task == "classification"
    allowed, worst = np.array([PROBABILITY_LIMIT] if classifier else limits), (0.0, 0, 0.0)
    for row, ahead in zip(rows, later.T, strict=True):
        readings = np.vstack([states[scored], states[-1] + ahead[:, None] * rate])
        said = model.step(np.tile(x[row], (len(readings), 1)), np.where(clocks, readings, states[row]))[0]
        values = said.probabilities if classifier else said.command
        assert values is not None
        known, aged = np.split(values, [len(scored)])
        shares = np.nan_to_num(np.maximum(aged - known.max(axis=0), known.min(axis=0) - aged) / allowed)
        shares[Abstention().abstains(said)[len(scored) :]] = 0
        age, column = np.unravel_index(shares.argmax(), shares.shape)
        worst = max(worst, (float(shares[age, column]), 0 if classifier else int(column), float(ahead[age])))
    share, output, when = worst
    name, limit, passed = signature.output_names[output], float(allowed[output]), share <= 1
    message = (
        f"the state counts steps: the holdout's longest sequence has {steps:,}, and a controller would act for "
        f"about {steps + left:,.0f}; in between, {'a probability of ' * classifier}{name} moves by {share * limit:.3g}"
    )
    if not passed:
        reach = states[:, clocks]
        message += (
            f" (near step {steps + when:,.0f}), over the limit {limit:g}. Take the count out of the model, or give "
            f"its `state` a `range` that ends where the holdout does, [{reach.min():.6g}, {reach.max():.6g}]"
        )
    yield Check("accuracy.clock", passed, message, share * limit, limit, name)


def _states(model: Model, x: Floats) -> Floats:
    """Before each row of one sequence, and after the last."""
    states = [model.initial_state(1)]
    for row in x:
        states.append(model.step(row[None], states[-1])[1])
    return np.vstack([state for state in states if state is not None])


def _steady(states: Floats) -> Mask:
    """Per cell: it never turns back, and the second half of the steps moves it at least half as far as the first."""
    with np.errstate(invalid="ignore"):
        moves = np.diff(states, axis=0)
        first, second = (np.abs(half.sum(axis=0)) for half in np.array_split(moves, 2))
        one_way = (moves >= 0).all(axis=0) | (moves <= 0).all(axis=0)
    return np.asarray(one_way & (second > 0) & (2 * second >= first) & np.isfinite(second))

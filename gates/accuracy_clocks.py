"""A recurrent model must not change its commands after more steps than the holdout's longest sequence has.

It is run on, with a row held, for some thousands of steps. Beyond that its clocks are wound on: these are cells of the
state that keep moving one way whatever the inputs are, and a controller acts until one of them leaves its range.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from interlock.artifacts import probes
from interlock.controller.prediction import Abstention, Prediction
from interlock.controller.signature import Box, Floats, Mask
from interlock.gates.case import Case
from interlock.gates.holdout import holdout_of
from interlock.gates.result import Check

if TYPE_CHECKING:
    from interlock.controller.runner import Model

HELD_ROWS, HELD_STEPS = 4, 4096
FINDING_STEPS = 128
WOUND_ROWS, SCORED_AGES, LATER_AGES = 8, 128, 512
PROBABILITY_LIMIT = 0.5

Move = tuple[float, int, float]  # as a share of the limit; the output; the step


def ages_well(case: Case, limits: Sequence[float], max_steps: int | None) -> Iterator[Check]:
    """At each later age, a command stays within its `limits` of those that the same row gets at the scored ages."""
    if case.model.binding.state is None:
        return
    table, classifier = holdout_of(case), case.signature.task == "classification"
    sequences = np.split(table.x, np.flatnonzero(table.starts)[1:])
    allowed, most = np.array([PROBABILITY_LIMIT] if classifier else limits), max_steps or np.inf
    longest = max(map(len, sequences))
    if most <= longest:
        return
    found = _wound(case, sequences, allowed, most - longest), _held(case, longest, allowed, int(min(most, HELD_STEPS)))
    for code, each in zip(("accuracy.clock", "accuracy.long_run"), found, strict=True):
        if each is None:
            continue
        (share, output, step), how, mend = each
        name, limit, passed = case.signature.output_names[output], float(allowed[output]), share <= 1
        message = (
            f"the holdout's longest sequence has {longest:,} steps; {how}, "
            f"{'a probability of ' * classifier}{name} then moves by {share * limit:.3g}"
        )
        if not passed:
            message += (
                f" (near step {step:,.0f}), over the limit {limit:g}. {mend}. If controllers reset the model sooner, "
                "the slot can say so with `gates.accuracy.max_steps`"
            )
        yield Check(code, passed, message, share * limit, limit, name)
        if not passed:
            return


def _held(case: Case, longest: int, allowed: Floats, steps: int) -> tuple[Move, str, str] | None:
    model, state = case.model, case.model.binding.state
    assert state is not None
    if steps <= longest:
        return None
    x, moves = holdout_of(case).sample.x, []
    x = x[case.signature.regime.contains(x)]
    for row in x[np.linspace(0, len(x) - 1, HELD_ROWS).astype(np.intp)]:
        states, said = _run(model, np.tile(row, (steps, 1)))
        inside = Box.of(list(zip(state.low, state.high, strict=True))).contains(states)
        moves.append(_move(said, longest, allowed, np.arange(longest, steps) + 1.0, inside[longest:-1]))
    return max(moves), "with its inputs held steady", "Train it on longer sequences, so that it settles"


def _wound(case: Case, sequences: list[Floats], allowed: Floats, most: float) -> tuple[Move, str, str] | None:
    model, state, regime = case.model, case.model.binding.state, case.signature.regime
    assert state is not None
    if not (clocks := _steady(_run(model, probes.uniform(regime, FINDING_STEPS))[0])).any():
        return None
    runs = [(x, _run(model, x)[0].astype(np.float64)) for x in sequences]
    x, states = max(runs, key=lambda run: np.ptp(run[1][:, clocks], axis=0).sum())
    steps, rows = len(x), np.flatnonzero(regime.contains(x))[-WOUND_ROWS:]
    clocks &= _steady(states)
    rate = np.where(clocks, (states[-1] - states[0]) / steps, 0)
    room = (np.where(rate > 0, state.high, state.low) - states[-1])[clocks] / rate[clocks]
    if not clocks.any() or not len(rows) or (left := min(float(room.min()), most)) < 1:
        return None
    scored = np.unique(np.linspace(0, steps - 1, SCORED_AGES).astype(np.intp))
    count, moves = LATER_AGES * len(rows) // 2, []
    later = np.sort(np.floor(np.r_[np.linspace(0, left, count), np.geomspace(1, left, count)])).reshape(-1, len(rows))
    for row, ahead in zip(rows, later.T, strict=True):
        readings = np.vstack([states[scored], states[-1] + ahead[:, None] * rate])
        said = model.step(np.tile(x[row], (len(readings), 1)), np.where(clocks, readings, states[row]))[0]
        moves.append(_move(said, len(scored), allowed, steps + ahead, np.ones(len(ahead), np.bool_)))
    reach = np.concatenate([each[:, clocks] for _, each in runs])
    how = f"as cell {clocks.argmax() + 1} of the {len(clocks)} in its state counts on"
    mend = (
        "Take the count out of the model, or give that tensor's entry under `state` a `range` that ends where the "
        f"holdout does, [{reach.min():.6g}, {reach.max():.6g}], with {{}} for each other tensor"
    )
    return max(moves), how, mend


def _move(said: Prediction, scored: int, allowed: Floats, steps: Floats, acts: Mask) -> Move:
    """The furthest that a later row of `said`, where the model acts, lies outside all of the first `scored` rows."""
    values = said.command if "value" in said.tensors else said.probabilities
    assert values is not None
    known, aged = np.split(values, [scored])
    shares = np.nan_to_num(np.maximum(aged - np.fmax.reduce(known), np.fmin.reduce(known) - aged) / allowed).clip(0)
    shares[~acts | Abstention().abstains(said)[scored:]] = 0
    age, column = np.unravel_index(shares.argmax(), shares.shape)
    return float(shares[age, column]), min(int(column), len(allowed) - 1), float(steps[age])


def _run(model: Model, x: Floats) -> tuple[Floats, Prediction]:
    """One sequence. Gives the state before each row and after the last, and what the model said."""
    states, said = [model.initial_state(1)], []
    for row in x:
        prediction, state = model.step(row[None], states[-1])
        states.append(state)
        said.append(prediction.tensors)
    return np.vstack([state for state in states if state is not None]), Prediction.joined(said)


def _steady(states: Floats) -> Mask:
    """Per cell: it never turns back, and the second half of the steps moves it at least half as far as the first."""
    with np.errstate(invalid="ignore"):
        moves = np.diff(states, axis=0)
        first, second = (np.abs(half.sum(axis=0)) for half in np.array_split(moves, 2))
        one_way = (moves >= 0).all(axis=0) | (moves <= 0).all(axis=0)
    return np.asarray(one_way & (second > 0) & (2 * second >= first) & np.isfinite(second))

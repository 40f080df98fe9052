"""Fits a guard to one model, on training and validation rows. The holdout is never opened."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from interlock.artifacts import probes
from interlock.artifacts.dataset import Table
from interlock.artifacts.errors import BadCandidate, BadEnvironment
from interlock.artifacts.guard.calibrate import fit_sigma, fit_temperature
from interlock.artifacts.guard.clamp import fit_clamp
from interlock.artifacts.guard.familiar import fit_holes, fit_neighbourhoods
from interlock.artifacts.guard.graph import guarded
from interlock.artifacts.guard.spec import Guard, rounded
from interlock.controller.prediction import Abstention, Prediction
from interlock.controller.runner import Model
from interlock.controller.signature import Floats, Mask, Signature

MIN_ROWS, MIN_TRAINING_ROWS = 50, 200
PROBES = 4096


@dataclass(frozen=True)
class Fitted:
    """`clamped` gives, per output, the share of rows on which the clamp acts: on the table, and over the range."""

    guard: Guard
    table: str
    clamped: dict[str, tuple[float, float]]
    abstains: float
    notes: list[str]


@dataclass(frozen=True)
class _Sample:
    name: str
    x: Floats
    y: Floats
    starts: Mask | None
    inside: Mask


def fit_guard(
    model: Model, signature: Signature, train: Table | None, validation: Table | None, calibrate: bool
) -> Fitted:
    regime = signature.regime
    sample = _sample(validation or train, model, signature)
    clamp, notes = fit_clamp(signature) if signature.task == "regression" else (None, [])
    guard = Guard(
        inputs=signature.input_names,
        outputs=signature.output_names,
        regime_low=rounded(regime.low),
        regime_high=rounded(regime.high),
        clamp=clamp,
    )
    seen = None if train is None else train.sample.x[regime.contains(train.sample.x)]
    if seen is None or len(seen) < MIN_TRAINING_ROWS:
        notes.append(f"there are under {MIN_TRAINING_ROWS} training rows, so it abstains only outside the regime")
    else:
        unseen = None if validation is None else sample.x[sample.inside]
        familiar = {"neighbourhoods": fit_neighbourhoods(seen, unseen), "holes": fit_holes(seen, unseen, regime)}
        guard = guard.model_copy(update=familiar)

    said = guarded(model, guard, signature).predict(sample.x, sample.starts)
    if calibrate:
        guard = _calibrated(guard, sample, said)
        if validation is None:
            notes.append("calibrated on training rows, where errors are too small; give the slot `data.validation`")
    abstains = float(Abstention().abstains(said)[sample.inside].mean())
    return Fitted(guard, sample.name, dict(_clamped(model, guard, signature, sample)), abstains, notes)


def _sample(table: Table | None, model: Model, signature: Signature) -> _Sample:
    if table is None:
        x = probes.uniform(signature.regime, PROBES)
        return _Sample("generated rows", x, x[:, :0], None, np.ones(PROBES, dtype=np.bool_))
    if model.binding.state:
        rows, starts = next(table.chunks())
    else:
        rows, starts = table.sample, None
    inside = signature.regime.contains(rows.x)
    if inside.sum() < MIN_ROWS:
        raise BadEnvironment(f"{table.name} has {inside.sum()} rows inside the regime, and a guard needs {MIN_ROWS}")
    return _Sample(table.name, rows.x, rows.y, starts, inside)


def _calibrated(guard: Guard, sample: _Sample, said: Prediction) -> Guard:
    if not sample.y.size:
        raise BadEnvironment("calibration needs labelled rows; give the slot `data.validation`")
    if lost := int((sample.inside & ~said.finite).sum()):
        raise BadCandidate("guard.not_finite", f"the model gives NaN or infinity on {lost:,} rows of {sample.name}")
    acts = sample.inside & ~Abstention().abstains(said)
    if acts.sum() < MIN_ROWS:
        raise BadCandidate("guard.abstains", f"the model's own flag abstains on nearly all of {sample.name}")
    said = said.rows(acts)
    if "value" not in said.tensors:
        return guard.model_copy(update={"temperature": fit_temperature(said, sample.y[acts])})
    return guard.model_copy(update={"sigma": fit_sigma(sample.x[acts], said.command, said.sigma, sample.y[acts])})


def _clamped(
    model: Model, guard: Guard, signature: Signature, sample: _Sample
) -> Iterator[tuple[str, tuple[float, float]]]:
    if guard.clamp:
        after, wide = guarded(model, guard, signature), probes.uniform(signature.range, PROBES)
        on_table, on_range = (
            model.predict(x, starts).command != after.predict(x, starts).command
            for x, starts in ((sample.x, sample.starts), (wide, None))
        )
        shares = zip(on_table[sample.inside].mean(axis=0).tolist(), on_range.mean(axis=0).tolist(), strict=True)
        yield from zip(signature.output_names, shares, strict=True)

"""What the generalisation gate reports and does not judge: the error beyond the training rows and the regime."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from interlock.controller.signature import Signature
from interlock.gates.generalisation_bands import Band, Errors, banded

# Rows just past the last training row are no extrapolation. A share of the regime.
FRINGE = 0.02

Variable = dict[str, Any]


def regime_of(signature: Signature, column: int) -> tuple[float, float]:
    return float(signature.regime.low[column]), float(signature.regime.high[column])


def describe_variables(
    signature: Signature,
    rows: Errors,
    trained: Mapping[int, tuple[float, float]],
    bands: Mapping[int, list[Band]],
    count: int,
) -> list[Variable]:
    """`trained` and `bands` are by column. Each side of the regime gets `count` more bands, the last without end."""
    fringe, known = FRINGE * (signature.regime.high - signature.regime.low), {}
    for column, (first, last) in trained.items():
        known[column] = (rows.x[:, column] >= first - fringe[column]) & (rows.x[:, column] <= last + fringe[column])
    within, variables = rows.summary(np.logical_and.reduce(list(known.values()))), []
    for column, ends in trained.items():
        x, (low, high) = rows.x[:, column], regime_of(signature, column)
        further = np.append((high - low) / count * np.arange(count), np.inf)
        outer = banded(rows, np.where(x < low, x, np.nan), low - further[::-1])
        outer += banded(rows, np.where(x > high, x, np.nan), high + further)
        variables.append(
            {
                "name": signature.inputs[column].name,
                "unit": signature.inputs[column].unit,
                "regime": [low, high],
                "trained": list(ends),
                "bands": [band.to_json() for band in bands[column]],
                "outside_regime": [band.to_json() for band in outer],
                "inside_trained": within,
                "outside_trained": rows.summary(~known[column]),
            }
        )
    return variables


def tracked_errors(variables: Sequence[Variable], outputs: Sequence[str]) -> dict[str, float | None]:
    tracked: dict[str, float | None] = {}
    for output, name in enumerate(outputs):
        worst = [band["error"][output] for variable in variables for band in variable["bands"]]
        outside = [each["outside_trained"]["error"][output] for each in variables if each["outside_trained"]["error"]]
        tracked[f"worst_band_error:{name}"] = float(np.max(worst))
        tracked[f"outside_error:{name}"] = float(np.max(outside)) if outside else None
    return tracked


def extrapolation_note(variables: Sequence[Variable], outputs: Sequence[str]) -> str:
    notes = []
    for each in variables:
        (first, last), within, beyond = each["trained"], each["inside_trained"], each["outside_trained"]
        if within["error"] and beyond["error"]:
            pairs = zip(outputs[:3], beyond["error"], within["error"], strict=False)
            errors = ", ".join(f"{name} {far:.4g} (inside {near:.4g})" for name, far, near in pairs)
            notes.append(f"error outside {each['name']}'s trained range of {first:.4g} to {last:.4g}: {errors}")
    return "; ".join(notes[:3]) or "not measured outside the trained range: too few labelled rows lie there"

"""Compares what an author predicted beforehand with what the gates found. It informs, and never fails a model."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from interlock.artifacts.candidate import Predicted
from interlock.gates.result import GateResult


def compare_predictions(predicted: Iterable[Predicted], results: Sequence[GateResult]) -> list[dict[str, Any]]:
    """One entry for each figure that a prediction names. `held` is None where nothing was measured."""
    entries = []
    for prediction in predicted:
        low, high = prediction.band
        for subject, observed in _figures(prediction, results) or [(prediction.subject, None)]:
            held = None if observed is None else bool(low <= observed <= high)
            name = f"{prediction.check} ({subject})" if subject else prediction.check
            outcome = "not measured" if observed is None else f"{observed:.4g}, so it {'held' if held else 'missed'}"
            entries.append(
                prediction.model_dump(mode="json")
                | {"subject": subject, "observed": observed, "held": held}
                | {"message": f"{name} was predicted between {low:g} and {high:g}: {outcome}"}
            )
    return entries


def _figures(prediction: Predicted, results: Sequence[GateResult]) -> list[tuple[str, float | None]]:
    """A name is a check's code, or `<gate>.<figure>` for a figure that the gate tracks."""
    gate, _, figure = prediction.check.partition(".")
    found = []
    for result in (result for result in results if result.name == gate):
        found = [(check.subject, check.observed) for check in result.checks if check.code == prediction.check]
        for name, value in ({} if found else result.evidence.get("tracked", {})).items():
            if name.partition(":")[0] == figure:
                found.append((name.partition(":")[2], value))
    return [
        (subject, float(value))
        for subject, value in found
        if prediction.subject in ("", subject) and value is not None and math.isfinite(value)
    ]

"""Few-shot adaptation by the candidate's own recipe. It sees validation rows, and never the holdout."""

import math
import tempfile
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from interlock.artifacts.dataset.table import Rows, Table
from interlock.artifacts.errors import BadCandidate, BadEnvironment
from interlock.artifacts.export import rebuild_model
from interlock.controller.runner import Model
from interlock.gates.case import Case
from interlock.gates.generalisation import Adaptation
from interlock.gates.generalisation_bands import scaled_error
from interlock.gates.result import Check, Findings

TEST_ROWS = 30
ROUNDING = 1e-4  # the same weights, exported again, do no harm


def adaptation(case: Case, policy: Adaptation) -> Findings:
    """In each episode the recipe learns from the first rows, and is scored on the rest. A gain is a fall in error."""
    code, validation = "generalisation.adaptation", case.data.validation
    assert validation is not None
    if not case.export.candidate.manifest.recipe:
        return Findings([Check(code, False, "the slot tests adaptation, and the candidate has no `recipe`")])
    counts, rates = sorted(set(policy.examples)), policy.learning_rates
    episodes = _episodes(validation, policy.episodes, counts[-1] + TEST_ROWS)
    if len(episodes) < policy.episodes:
        message = (
            f"not enough evidence: adaptation needs {policy.episodes} {'groups' if validation.grouped else 'parts'} of "
            f"data.validation with {counts[-1] + TEST_ROWS} rows each, and there are {len(episodes)}"
        )
        return Findings([Check.unjudged("generalisation.evidence", message, len(episodes), policy.episodes)])
    gains = np.zeros((len(counts), len(rates), len(episodes)))
    for episode, rows in enumerate(episodes):
        test = Table.of(rows.x[counts[-1] :], rows.y[counts[-1] :])
        before = scaled_error(case.model, test, validation, case.slot.task)
        for (c, count), (r, rate) in product(enumerate(counts), enumerate(rates)):
            case.progress(f"adapting to {count} examples at a rate of {rate:g}, episode {episode + 1}")
            try:
                after = scaled_error(_adapted(case, rows[:count], rate, episode), test, validation, case.slot.task)
            except BadCandidate as error:
                return Findings([Check(code, False, f"adapting to {count} examples at a rate of {rate:g}: {error}")])
            gain = (before - after) / max(before, 1e-9)
            gains[c, r, episode] = gain if math.isfinite(gain) else -math.inf
    c, r, episode = (int(index) for index in np.unravel_index(gains.argmin(), gains.shape))
    worst, passed = float(gains.min()), bool(gains.min() >= -policy.max_harm - ROUNDING)
    needed = next((n for n, mean in zip(counts, gains.mean(axis=2), strict=True) if mean.max() >= policy.gain), None)
    message = (
        f"at worst, adapting changes the error by {-worst:+.1%} ({counts[c]} examples, learning rate {rates[r]:g}, "
        f"episode {episode + 1}; limit {policy.max_harm:+.1%}); a gain of {policy.gain:.0%} takes "
        f"{needed or f'more than {counts[-1]}'} examples"
    )
    advice = "" if passed else ". Start from $INTERLOCK_ADAPT_FROM, and take fewer or smaller steps"
    tracked = {"worst_adaptation_gain": worst, "examples_needed": needed}
    evidence = {"examples": counts, "learning_rates": rates, "gains": gains, "tracked": tracked}
    return Findings([Check(code, passed, message + advice, -worst, policy.max_harm)], evidence)


def _episodes(validation: Table, wanted: int, least: int) -> list[Rows]:
    """Groups, evenly spaced through the table; or, where it has none, equal parts of it."""
    size = len(validation)
    edges = [*np.flatnonzero(validation.starts), size] if validation.grouped else np.arange(wanted + 1) * size // wanted
    spans = [(int(start), int(stop)) for start, stop in pairwise(edges) if stop - start >= least]
    chosen = np.linspace(0, len(spans) - 1, min(wanted, len(spans))).round().astype(int)
    return [validation.rows(*spans[index]) for index in chosen]


def _adapted(case: Case, rows: Rows, rate: float, seed: int) -> Model:
    signature, data = case.signature, case.slot.data
    columns: dict[str, Any] = dict(zip(signature.input_names, rows.x.T, strict=True))
    classes = np.array(signature.outputs[0].classes)
    columns |= zip(signature.output_names, classes[rows.y.T.astype(int)] if len(classes) else rows.y.T, strict=True)
    for name, values in ((data.group, np.zeros(len(rows))), (data.time, rows.time)):
        if name and values is not None:
            columns.setdefault(name, values)
    with tempfile.TemporaryDirectory(dir=case.scratch) as folder:
        scratch = Path(folder)
        pq.write_table(pa.table(columns), scratch / "examples.parquet")
        try:
            table = case.data.write_training(scratch / "table", scratch / "examples.parquet")
        except BadCandidate as error:
            raise BadEnvironment(f"validation rows could not be written for the recipe: {error}") from None
        variables = {"INTERLOCK_LEARNING_RATE": repr(rate), "INTERLOCK_SEED": str(seed)}
        (scratch / "work").mkdir()
        return rebuild_model(case.export, case.slot, table, scratch / "work", env=variables, adapt=True)

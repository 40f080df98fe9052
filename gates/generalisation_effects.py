"""Rows that share a state and differ in the action show whether a model knows what the action does."""

import math

import numpy as np

from interlock.artifacts.dataset.table import row_hashes
from interlock.gates.case import Case
from interlock.gates.generalisation import Effects, places
from interlock.gates.generalisation_bands import Errors
from interlock.gates.result import Check, Findings
from interlock.gates.statistics.blocks import Blocks


def effects(case: Case, policy: Effects, rows: Errors) -> Findings:
    """Each state gives one pair, from its lowest and highest action, so that no row counts twice."""
    actions = places(policy.actions, case.slot.inputs, ())
    states = row_hashes(np.delete(rows.x, actions, axis=1).astype(np.float32))
    order = np.lexsort([*rows.x[:, actions].T, states])
    firsts = np.unique(states[order], return_index=True)[1]
    one, other = order[firsts], order[np.append(firsts[1:], len(order)) - 1]
    pairs = np.flatnonzero((rows.x[one] != rows.x[other]).any(axis=1))
    pairs = pairs[np.argsort(one[pairs])]  # back in the table's order, for the blocks
    one, other = one[pairs], other[pairs]
    if len(pairs) < policy.min_pairs:
        message = (
            f"not enough evidence: {len(pairs)} pairs of holdout rows differ in {', '.join(policy.actions)} alone, "
            f"and {policy.min_pairs} are needed"
        )
        return Findings([Check.unjudged("generalisation.evidence", message, len(pairs), policy.min_pairs)])
    true, predicted = (np.subtract(each[other], each[one], dtype=np.float64) for each in (rows.y, rows.commands))
    groups = None if rows.rows.groups is None else rows.rows.groups[one]
    checks, errors, limit = [], {}, policy.max_error
    for output in places(policy.outputs, case.slot.outputs, ()) or range(true.shape[1]):
        sizes, misses = true[:, output] ** 2, (predicted[:, output] - true[:, output]) ** 2
        if not sizes.any():
            continue
        name = case.signature.output_names[output]
        errors[name] = bound = math.sqrt(misses.mean() / sizes.mean())
        if math.isfinite(bound):
            # The delta method for a ratio of means.
            reach = Blocks.of_rows(misses - bound**2 * sizes, groups).bootstrap(rows.confidence).high
            bound = math.sqrt(bound**2 + max(reach, 0) / sizes.mean())
        message = (
            f"{name}: over {len(pairs):,} pairs the predicted effect of {', '.join(policy.actions)} is off by "
            f"{errors[name]:.1%} of the true one ({rows.confidence:.0%} bound {bound:.1%}), "
            f"{'within' if bound <= limit else 'above'} the limit {limit:.0%}"
        )
        advice = "" if bound <= limit else "; train on rows where the action varies apart from the state"
        checks.append(Check("generalisation.effect", bound <= limit, message + advice, bound, limit, name))
    if not checks:
        checks = [Check.unjudged("generalisation.evidence", "not enough evidence: no pair's true outputs differ")]
    tracked = {f"effect_error:{name}": error for name, error in errors.items()}
    return Findings(checks, {"pairs": len(pairs), "errors": errors, "tracked": tracked})

"""Parity: the edge file gives what the offline model gives, on typical rows, corners and the whole range."""

from pydantic import Field

from interlock.gates.case import Case, GatePolicy
from interlock.gates.result import Check, Findings

TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "int8": 3e-2}
# Far from typical rows, large inputs multiply the rounding of int8 weights. Sound turbine models differ there by 0.09.
INT8_BEYOND_TYPICAL = 0.15

_PLACES = {"typical": "typical rows", "corners": "corners and faces", "range": "the whole range"}


class Policy(GatePolicy):
    tolerance: float | None = Field(
        None, gt=0, lt=1, description="As a share of the output's magnitude. Default: by the slot's edge.precision."
    )
    rows: int = Field(1024, ge=64, le=100_000, description="Probes of each of the three kinds.")


def judge(case: Case, policy: Policy) -> Findings:
    from interlock.gates.parity_compare import compare

    limit = policy.tolerance or TOLERANCES[case.slot.edge.precision]
    found = compare(case, policy.rows, limit)
    against, checks = found.against, []
    for place, gap in found.places.items():
        loose = case.slot.edge.precision == "int8" and policy.tolerance is None and place != "typical"
        most = INT8_BEYOND_TYPICAL if loose else limit
        message = f"on {_PLACES[place]} the edge file is within {gap.share:.2g} of {against}"
        if gap.share > most:
            message = (
                f"on {_PLACES[place]}, {gap.describe(against)}: a relative difference of {gap.share:.2g}, and the "
                f"tolerance is {most:g} ({gap.enough:.2g} would have passed); {gap.rows} of {gap.of} rows differ. "
                + found.advice
            )
        code = "parity.precision" if found.float64 and gap.share > most else f"parity.{place}"
        checks.append(Check(code, gap.share <= most, message, gap.share, most, gap.subject))
    for size, gap in found.batches.items():
        message = (
            f"in batches of up to {size}, both models give each row what they give it alone, to within {gap.share:.2g}"
        )
        if gap.share > limit:
            message = (
                f"a row's result depends on its batch: {gap.describe('the row alone')} in a batch of up to {size} "
                f"({gap.enough:.2g} would have passed). A controller runs one row at a time; look for a mean, a "
                "maximum or a branch taken over the whole batch"
            )
        checks.append(Check("parity.batch", gap.share <= limit, message, gap.share, limit, f"{size} rows"))
    lost = found.non_finite
    message = "both models are finite on the same rows"
    if lost.rows:
        message = f"on {lost.rows} of {lost.of} rows only one model is finite: {lost.describe(against)}. {found.advice}"
    checks.append(Check("parity.non_finite", not lost.rows, message, lost.rows, 0))
    evidence = {
        "against": against,
        "tolerance": limit,
        "rows": lost.of,
        "sequence_steps": found.steps,
        "batch_sizes": [1, *found.batches],
        "would_pass": max(gap.enough for gap in (*found.places.values(), *found.batches.values())),
    }
    return Findings(checks, evidence, found.note)

"""Reproducibility: the recipe gives the same model again, and gives another when the labels are shuffled."""

from pydantic import ByteSize, Field

from interlock.artifacts.yamlfile import Seconds
from interlock.gates.case import Case, GatePolicy
from interlock.gates.result import Check, Findings


class Policy(GatePolicy):
    tolerance: float = Field(0.01, gt=0, lt=1, description="RMS difference, as a share of the standard deviation.")
    control: bool = Field(True, description="Also train on shuffled labels, to catch a recipe that copies weights.")
    timeout: Seconds = Field(600, gt=0, description="For each run of the recipe.")
    memory: ByteSize = Field(ByteSize(8 << 30), ge=1 << 30, description="For each run. Torch itself counts.")


def judge(case: Case, policy: Policy) -> Findings:
    from interlock.gates.reproducibility_runs import rerun

    limit = policy.tolerance
    runs = rerun(case, policy)
    checks = []
    for subject, share in runs.differences.items():
        message = f"{subject}: the rebuilt model differs by {share:.2%} of the output's standard deviation"
        if share > limit:
            message += (
                f", and the limit is {limit:.2%}. Seed every random generator, order features without a set, train "
                "with one thread on $INTERLOCK_TRAIN, and submit the model that this very recipe wrote"
            )
        checks.append(Check("reproducibility.difference", share <= limit, message, share, limit, subject))
    if runs.control_problem:
        message = f"with shuffled labels, {runs.control_problem}; it must write a model from any labels"
        checks.append(Check("reproducibility.control", False, message))
    elif runs.control is not None:
        moved, learnt = runs.control
        message = f"with shuffled labels the recipe gave another model, which differs by {moved:.0%} and follows them"
        if moved <= limit or not learnt:
            how = "gave the same model" if moved <= limit else "gave a model that fits them no better"
            message = (
                f"with shuffled labels the recipe {how} (it differs by {moved:.2%}), so it does not learn from "
                "$INTERLOCK_TRAIN; it must train the model, not copy weights or read a table of its own"
            )
        checks.append(Check("reproducibility.control", moved > limit and learnt, message, moved, limit))
    evidence = {"recipe": case.export.candidate.manifest.recipe, "rows": runs.rows, "hash_seeds": runs.hash_seeds}
    return Findings(
        checks, evidence, "" if policy.control else "no control run: a recipe that copies weights would pass"
    )

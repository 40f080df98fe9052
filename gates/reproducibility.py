"""Reproducibility: the recipe gives the same model again, and gives another when the labels are shuffled."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pydantic import ByteSize, Field

from interlock.artifacts.yamlfile import Seconds
from interlock.gates.case import Case, GatePolicy
from interlock.gates.result import Check, Findings

if TYPE_CHECKING:
    from interlock.gates.reproducibility_runs import Runs

MAX_KEPT = 0.5


class Policy(GatePolicy):
    tolerance: float = Field(0.01, gt=0, lt=1, description="RMS difference, as a share of the standard deviation.")
    control: bool = Field(True, description="Also train on shuffled labels, to catch a recipe that copies weights.")
    warm_start: bool = Field(False, description="Allow a recipe that only fine-tunes weights which it brings along.")
    timeout: Seconds = Field(600, gt=0, description="For each run of the recipe.")
    memory: ByteSize = Field(ByteSize(8 << 30), ge=1 << 30, description="For each run. Torch itself counts.")


def judge(case: Case, policy: Policy) -> Findings:
    from interlock.gates.reproducibility_runs import rerun

    runs = rerun(case, policy)
    checks = [*_same_model(runs, policy.tolerance), *_learns(runs, policy.tolerance), *_owes_to_stored(runs, policy)]
    evidence = {
        "recipe": case.export.candidate.manifest.recipe,
        "rows": runs.rows,
        "hash_seeds": runs.hash_seeds,
        "identical": runs.identical,
        "needs": runs.needs,
    }
    return Findings(checks, evidence, "; ".join(_notes(runs, policy)))


def _same_model(runs: Runs, limit: float) -> Iterator[Check]:
    for subject, share in runs.differences.items():
        message = f"{subject}: the rebuilt model differs by {share:.2%} of the output's standard deviation"
        if share > limit:
            message += (
                f", and the limit is {limit:.2%}. Seed every random generator, order features without a set, train "
                "with one thread on $INTERLOCK_TRAIN, and submit the model that this very recipe wrote"
            )
        yield Check("reproducibility.difference", share <= limit, message, share, limit, subject)
    if patch := runs.patch:
        message = (
            f"{patch.subject}: the files are not the same, and the worst input found, at {patch.where}, sets them "
            f"{patch.share:.1%} of the output's standard deviation apart"
        )
        if patch.share > patch.limit:
            message += f"; the limit is {patch.limit:.1%}. Make every change to the model in the recipe itself"
        yield Check(
            "reproducibility.patch", patch.share <= patch.limit, message, patch.share, patch.limit, patch.subject
        )


def _learns(runs: Runs, limit: float) -> Iterator[Check]:
    if runs.control_problem:
        message = f"with shuffled labels, {runs.control_problem}; it must write a model from any labels"
        yield Check("reproducibility.control", False, message)
    elif runs.control:
        moved, learnt = runs.control.moved, runs.control.learnt
        message = f"with shuffled labels the recipe gave another model, which differs by {moved:.0%} and follows them"
        if not learnt:
            how = "gave the same model" if moved <= limit else "gave a model that fits them no better"
            message = (
                f"with shuffled labels the recipe {how} (it differs by {moved:.2%}), so it does not learn from "
                "$INTERLOCK_TRAIN; it must train the model, not copy weights or read a table of its own"
            )
        yield Check("reproducibility.control", learnt, message, moved, limit)


def _owes_to_stored(runs: Runs, policy: Policy) -> Iterator[Check]:
    if runs.holder:
        message = (
            f"the model's learnt weights already stand in {runs.holder}, and the recipe gives this model only with its "
            "stored files; it must train the model, not copy it"
        )
        yield Check("reproducibility.copied", False, message)
    elif runs.needs and runs.control and not policy.warm_start:
        kept = runs.control.kept
        message = (
            f"the recipe needs stored files ({_listed(runs.needs)}), and {kept:.0%} of the model outlasts a shuffle"
        )
        if kept > MAX_KEPT:
            message += (
                f" of the labels; the limit is {MAX_KEPT:.0%}. Make those files in the recipe, from $INTERLOCK_TRAIN, "
                "or ask for the slot to set `warm_start: true`"
            )
        yield Check("reproducibility.stored", kept <= MAX_KEPT, message, kept, MAX_KEPT)


def _notes(runs: Runs, policy: Policy) -> Iterator[str]:
    if not policy.control:
        yield "no control run: a recipe that copies weights would pass"
    if runs.needs:
        yield f"the recipe needs stored files, whose making was not checked ({_listed(runs.needs)})"
    if runs.control and runs.control.learnt and runs.control.kept > MAX_KEPT:
        yield f"{runs.control.kept:.0%} of the model does not come from the training labels"
    if not runs.identical and runs.patch is None and max(runs.differences.values()) <= policy.tolerance:
        yield "the rebuilt file is not the same, and was compared on samples alone"


def _listed(names: tuple[str, ...]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if names[4:] else "")

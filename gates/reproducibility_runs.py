"""Runs a recipe again, on shuffled labels, and without its stored files, and compares the models that it writes.

On samples, offline model is compared with offline model, since parity has tied the edge file to that.
"""

import ast
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from interlock.artifacts.candidate import Candidate
from interlock.artifacts.dataset import Dataset
from interlock.artifacts.errors import BadCandidate
from interlock.artifacts.export.behaviour import observe
from interlock.artifacts.export.offline import Pass
from interlock.artifacts.export.pipeline import disk_faults, export_opened
from interlock.artifacts.export.recipe import require_recipe, run_recipe
from interlock.artifacts.export.wiring import Array, Tensors
from interlock.controller.runner import Model, ModelError
from interlock.gates import reproducibility_gaps as gaps
from interlock.gates.case import Case
from interlock.gates.reproducibility_patch import Patch, find_patch
from interlock.gates.reproducibility_stored import holder_of, stored_files

if TYPE_CHECKING:
    from interlock.gates.reproducibility import Policy

TRAINING_ROWS = 1024
SEQUENCE_STEPS = 32
PROGRESS_SECONDS = 20
# With the fork server's own, these put any two strings in each order at least once, but for one pair in eight.
OTHER_HASH_SEEDS = (1, 2, 3)


@dataclass(frozen=True)
class Runs:
    """`identical`: the rebuilt model exports to the submitted one's bytes. `patch` is None if there was no search.

    `needs` are the stored files, if the recipe gives no such model without them, and `holder` is the one in which the
    submitted model's learnt weights already stand.
    """

    differences: dict[str, float]
    rows: int
    hash_seeds: int
    identical: bool
    patch: Patch | None = None
    control: gaps.Control | None = None
    control_problem: str = ""
    needs: tuple[str, ...] = ()
    holder: str = ""


@dataclass
class _Bench:
    """Runs the recipe, and runs what it wrote on `x`, whose first `seen` rows are training rows."""

    case: Case
    policy: Policy
    x: Array
    seen: int

    @cached_property
    def submitted(self) -> Tensors:
        return self.says(self.case.export.candidate, "the submitted model")

    def rebuild(self, table: Path, env: dict[str, str] | None = None, without: tuple[str, ...] = ()) -> Candidate:
        case, seconds, memory = self.case, self.policy.timeout, self.policy.memory
        candidate = case.export.candidate
        return run_recipe(
            candidate, case.slot, table, case.scratch, env=env, without=without, seconds=seconds, memory=memory
        )

    def says(self, model: Candidate, which: str = "the model that the recipe wrote") -> Tensors:
        case, passes = self.case, [Pass(len(self.x), 1, SEQUENCE_STEPS)]
        try:
            found = observe(
                model, self.x, passes, case.slot, case.scratch, "reproducibility", case.export.formed.outputs
            )
        except (BadCandidate, ModelError) as error:
            raise BadCandidate("reproducibility.bad_model", f"{which} cannot be run: {error}") from None
        return found.passes[0] or {}

    def exported(self, model: Candidate) -> Model | None:
        """A candidate may bring its own `edge` file because export cannot make one."""
        try:
            return export_opened(model, self.case.slot, None, self.case.scratch).formed.model
        except (BadCandidate, ModelError) as error:
            if self.case.export.candidate.manifest.edge:
                return None
            message = f"the model that the recipe wrote cannot be exported: {error}"
            raise BadCandidate("reproducibility.bad_model", message) from None

    def repeat(self, table: Path) -> tuple[Model | None, Tensors | None]:
        """The rebuilt model's export; and what it says, unless that export is the submitted model's very bytes."""
        model = self.exported(rebuilt := self.rebuild(table))
        identical = model and model.identity == self.case.export.formed.model.identity
        return model, None if identical else self.says(rebuilt)

    def vary(
        self, table: Path, env: dict[str, str] | None = None, without: tuple[str, ...] = ()
    ) -> tuple[Candidate, Tensors]:
        return (rebuilt := self.rebuild(table, env, without)), self.says(rebuilt)

    def differences(self, said: Tensors | None) -> dict[str, float]:
        return gaps.differences(self.case.signature, self.submitted, said or self.submitted, self.seen)

    def result[Result](self, run: Future[Result]) -> Result:
        while wait([run], PROGRESS_SECONDS).not_done:
            self.case.progress("the recipe is still running")
        return run.result()


def rerun(case: Case, policy: Policy) -> Runs:
    candidate = case.export.candidate
    require_recipe(candidate)
    with disk_faults(), ThreadPoolExecutor(3) as pool:
        folder = Path(tempfile.mkdtemp(dir=case.scratch, prefix="tables-"))
        table = case.data.write_training(folder / "true", candidate.train)
        training = case.data.training(candidate.train)
        if policy.control:  # the same inputs, with the labels that the control run must follow
            shuffled = case.data.write_training(folder / "altered", candidate.train, altered=True)
            training = Dataset(case.slot).training(shuffled)
        assert training is not None
        rows = training.sample[np.random.default_rng(0).permutation(len(training.sample))[:TRAINING_ROWS]]
        bench = _Bench(case, policy, gaps.rows_to_compare(case.signature, rows.x), len(rows))
        again = pool.submit(bench.repeat, table)
        control = pool.submit(bench.vary, shuffled) if policy.control else None
        submitted = bench.submitted
        model, said = bench.result(again)
        runs = Runs(bench.differences(said), len(bench.x), 1, said is None)
        if max(runs.differences.values()) <= policy.tolerance and _orders_by_hash(candidate):
            others = [pool.submit(bench.vary, table, {"PYTHONHASHSEED": str(seed)}) for seed in OTHER_HASH_SEEDS]
            found = [runs.differences, *(bench.differences(bench.result(run)[1]) for run in others)]
            worst = {subject: max(each[subject] for each in found) for subject in runs.differences}
            runs = replace(runs, differences=worst, hash_seeds=len(found))
        repeats = max(runs.differences.values()) <= policy.tolerance
        if repeats and model and not runs.identical:
            patch = find_patch(case.export.formed.model, model, case.signature, policy.tolerance, case.progress)
            runs = replace(runs, patch=patch)
        if control is None:
            return runs
        try:
            other, said = bench.result(control)
            runs = replace(runs, control=gaps.control(case.signature, submitted, said, rows.y, policy.tolerance))
            if repeats and runs.control and runs.control.learnt and (stored := stored_files(candidate)):
                runs = _reliance(bench, runs, stored, pool.submit(bench.vary, table, without=stored), other)
        except BadCandidate as error:
            return replace(runs, control_problem=error.message)
        return runs


def _reliance(
    bench: _Bench, runs: Runs, stored: tuple[str, ...], bare: Future[tuple[Candidate, Tensors]], control: Candidate
) -> Runs:
    """`bare` is the run without the `stored` files. A checkpoint that training merely left behind is harmless."""
    with suppress(BadCandidate):
        if max(bench.differences(bench.result(bare)[1]).values()) <= bench.policy.tolerance:
            return runs
    export = bench.case.export
    holder = holder_of(export.formed.model, bench.exported(control), export.candidate.folder, stored)
    return replace(runs, needs=stored, holder=holder)


def _orders_by_hash(candidate: Candidate) -> bool:
    """The recipe makes a set that it does not at once sort, count or search, so its order may matter."""
    for path in candidate.folder.rglob("*.py"):
        with suppress(SyntaxError, ValueError, RecursionError, MemoryError, OSError):
            for parent in ast.walk(ast.parse(path.read_bytes() if path.stat().st_size < 1 << 20 else "")):
                if isinstance(parent, ast.Compare) or _called(parent) in ("sorted", "len"):
                    continue
                for node in ast.iter_child_nodes(parent):
                    if isinstance(node, ast.Set | ast.SetComp) or _called(node) in ("set", "frozenset"):
                        return True
    return False


def _called(node: ast.AST) -> str:
    return node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else ""

"""Runs a recipe again, and once more on shuffled labels, and compares what the models say.

Offline model is compared with offline model, since parity has tied the edge file to that.
"""

import ast
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from interlock.artifacts import probes
from interlock.artifacts.candidate import Candidate
from interlock.artifacts.dataset import Dataset
from interlock.artifacts.errors import BadCandidate
from interlock.artifacts.export.behaviour import observe
from interlock.artifacts.export.offline import Pass
from interlock.artifacts.export.pipeline import disk_faults
from interlock.artifacts.export.recipe import require_recipe, run_recipe
from interlock.artifacts.export.wiring import Array, Tensors
from interlock.controller.prediction import ABSTAIN_AT, Prediction
from interlock.controller.runner import ModelError
from interlock.controller.signature import Signature
from interlock.gates.case import Case

if TYPE_CHECKING:
    from interlock.gates.reproducibility import Policy

TRAINING_ROWS = 1024
REGIME_ROWS = 512
OUTSIDE_ROWS = 512
# Extrapolation magnifies small differences in the weights, so a difference outside the regime counts for this much.
OUTSIDE_WEIGHT = 0.2
SEQUENCE_STEPS = 32
PROGRESS_SECONDS = 20
# With the fork server's own, these put any two strings in each order at least once, but for one pair in eight.
OTHER_HASH_SEEDS = (1, 2, 3)


@dataclass(frozen=True)
class Runs:
    """`control` is how far the control run's model moved, and whether it moved towards the shuffled labels."""

    differences: dict[str, float]
    rows: int
    hash_seeds: int
    control: tuple[float, bool] | None = None
    control_problem: str = ""


def rerun(case: Case, policy: "Policy") -> Runs:
    candidate, signature = case.export.candidate, case.signature
    require_recipe(candidate)
    with disk_faults():
        folder = Path(tempfile.mkdtemp(dir=case.scratch, prefix="tables-"))
        table = case.data.write_training(folder / "true", candidate.train)
        training = case.data.training(candidate.train)
        if policy.control:  # the same inputs, with the labels that the control run must follow
            shuffled = case.data.write_training(folder / "altered", candidate.train, altered=True)
            training = Dataset(case.slot).training(shuffled)
        assert training is not None
        chosen = np.random.default_rng(0).permutation(len(training.sample.x))[:TRAINING_ROWS]
        inside = probes.uniform(signature.regime, REGIME_ROWS, 21)
        x = np.concatenate([training.sample.x[chosen], inside, _outside(signature)])

        def says(model: Candidate) -> Tensors:
            passes, names = [Pass(len(x), 1, SEQUENCE_STEPS)], case.export.formed.outputs
            try:
                return observe(model, x, passes, case.slot, case.scratch, "reproducibility", names).passes[0] or {}
            except (BadCandidate, ModelError) as error:
                which = "the submitted model" if model is candidate else "the model that the recipe wrote"
                raise BadCandidate("reproducibility.bad_model", f"{which} cannot be run: {error}") from None

        def rebuilt(table: Path, env: dict[str, str]) -> Tensors:
            limits = {"seconds": policy.timeout, "memory": policy.memory}
            return says(run_recipe(candidate, case.slot, table, case.scratch, env=env, **limits))  # type: ignore[arg-type]

        with ThreadPoolExecutor(3) as pool:
            again = [pool.submit(rebuilt, table, {})]
            if policy.control:
                control = pool.submit(rebuilt, shuffled, {})
            submitted = says(candidate)
            differences = _differences(signature, submitted, _await(case, again[0]), len(chosen))
            if max(differences.values()) <= policy.tolerance and _orders_by_hash(candidate):
                again += [pool.submit(rebuilt, table, {"PYTHONHASHSEED": str(seed)}) for seed in OTHER_HASH_SEEDS]
            for run in again[1:]:
                other = _differences(signature, submitted, _await(case, run), len(chosen))
                differences = {subject: max(share, other[subject]) for subject, share in differences.items()}
            if not policy.control:
                return Runs(differences, len(x), len(again))
            try:
                moved = _control(
                    signature, submitted, _await(case, control), training.sample.y[chosen], policy.tolerance
                )
            except BadCandidate as error:
                return Runs(differences, len(x), len(again), control_problem=error.message)
            return Runs(differences, len(x), len(again), moved)


def _outside(signature: Signature) -> Array:
    """Rows that leave the regime on one input, or on all."""
    wide = probes.uniform(signature.range, OUTSIDE_ROWS, 22)
    rows, columns = np.indices(wide.shape)
    leaves = (rows % 2 == 0) | (rows // 2 % wide.shape[1] == columns)
    return np.where(leaves, wide, probes.uniform(signature.regime, OUTSIDE_ROWS, 23))


def _await(case: Case, run: Future[Tensors]) -> Tensors:
    while wait([run], PROGRESS_SECONDS).not_done:
        case.progress("reproducibility: the recipe is still running")
    return run.result()


def _columns(signature: Signature, roles: Tensors) -> dict[str, Array]:
    """What a controller acts on, by subject."""
    prediction = Prediction(roles)
    columns: Tensors = {}
    if prediction.probabilities is not None:
        columns[signature.output_names[0]] = prediction.probabilities
    for role, prefix in (("value", ""), ("sigma", "sigma of ")):
        if role in roles:
            columns |= {prefix + name: roles[role][:, [at]] for at, name in enumerate(signature.output_names)}
    if "confidence" in roles:
        columns["confidence"] = roles["confidence"]
    if "abstain" in roles:
        columns["abstain"] = ~(roles["abstain"] < ABSTAIN_AT)
    return {subject: table.astype(np.float64) for subject, table in columns.items()}


def _differences(signature: Signature, submitted: Tensors, rebuilt: Tensors, seen: int) -> dict[str, float]:
    """Per subject, the largest of the shares on the `seen` training rows, in the regime, and outside it."""
    ours, theirs = _columns(signature, submitted), _columns(signature, rebuilt)
    if ours.keys() != theirs.keys():
        raise BadCandidate("reproducibility.bad_model", "the model that the recipe wrote has other outputs")
    inside, outside = (slice(seen), slice(seen, -OUTSIDE_ROWS)), slice(-OUTSIDE_ROWS, None)
    return {
        subject: max(
            *(_share(subject, table[rows], theirs[subject][rows]) for rows in inside),
            OUTSIDE_WEIGHT * _share(subject, table[outside], theirs[subject][outside], none_finite=0),
        )
        for subject, table in ours.items()
    }


def _share(subject: str, ours: Array, theirs: Array, none_finite: float = float("inf")) -> float:
    finite = np.isfinite(ours).all(axis=1)
    if (finite != np.isfinite(theirs).all(axis=1)).any():
        return float("inf")
    if not finite.any():
        return none_finite
    ours, theirs = ours[finite], theirs[finite]
    if subject == "abstain":
        return float((ours != theirs).mean())
    size = np.sqrt(np.mean(ours**2))
    # A sigma may be constant and still be right, so it is measured against its own size.
    spread = size if subject.startswith("sigma of ") or subject == "confidence" else np.sqrt(ours.var(axis=0).mean())
    return float(np.sqrt(np.mean((ours - theirs) ** 2)) / max(spread, 1e-4 * size, 1e-30))


def _control(
    signature: Signature, submitted: Tensors, control: Tensors, labels: Array, limit: float
) -> tuple[float, bool]:
    """How far the control moved, and whether it then has less squared error on its `labels` than the submitted one."""
    ours, theirs = _columns(signature, submitted), _columns(signature, control)
    targets = list(labels.T[:, :, None])
    if signature.task == "classification":
        targets = [labels == np.arange(len(signature.outputs[0].classes))]
    moves, learnt = [], False
    for name, target in zip(signature.output_names, targets, strict=True):
        before, after = ours[name][: len(labels)], theirs[name][: len(labels)]
        moves.append(_share(name, before, after))
        learnt |= moves[-1] > limit and np.mean((after - target) ** 2) < (1 - limit) * np.mean((before - target) ** 2)
    return max(moves), bool(learnt)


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

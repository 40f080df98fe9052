"""A worker's side of the gates: judge a stored candidate, or prove a released model under new limits."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from interlock.artifacts.confine.client import keep_private
from interlock.artifacts.dataset import Dataset
from interlock.artifacts.errors import BadEnvironment
from interlock.artifacts.export.rewrite import bare_digest
from interlock.artifacts.intake import root_of
from interlock.artifacts.store import digest_of
from interlock.controller.binding import Binding
from interlock.controller.runner import Model, ModelError
from interlock.controller.selftest import prepare_model
from interlock.daemon.manifest import FrozenSlot, thaw_once, verify_code, verify_files
from interlock.daemon.state import StateFolder
from interlock.daemon.verdicts import overall, verdict_body
from interlock.gates.case import Baseline, Case
from interlock.gates.executor import Workers
from interlock.gates.result import Check
from interlock.gates.sequence import Hearing, Verdict, judge_candidate, run_gate, without_model

Job = dict[str, Any]

_REPLAYED = ("manifest", "tree", "baselines", "counterexamples", "unfit_incumbent")


@dataclass(frozen=True)
class Work:
    job: Job
    state: StateFolder
    frozen: FrozenSlot
    progress: Callable[[str], None]
    open_look: Callable[[str, list[str]], None]


def perform(job: Job, progress: Callable[[str], None], open_look: Callable[[str, list[str]], None]) -> dict[str, Any]:
    state = StateFolder(Path(job["state"]))
    work = Work(job, state, thaw_once(job["manifest"], state), progress, open_look)
    return {"judge": _judge, "prove": _prove}[job["kind"]](work, Path(job["scratch"]))


@lru_cache(maxsize=4)
def _dataset(manifest: str, state: StateFolder) -> Dataset:
    frozen = thaw_once(manifest, state)
    verify_files(frozen, state)
    return Dataset(frozen.slot)


def _load(state: StateFolder, model: dict[str, Any]) -> Model:
    try:
        return Model(state.store.get(model["onnx"]), Binding.from_json(model["binding"]))
    except ModelError as error:
        raise BadEnvironment(f"ONNX Runtime no longer loads it: {error}") from None


def hear(work: Work, scratch: Path, looks: Path) -> tuple[Dataset, Verdict]:
    """Judges the stored candidate that the job names. Writes only under `scratch` and `looks`."""
    job, state, slot = work.job, work.state, work.frozen.slot
    verify_code(work.frozen)
    keep_private(*map(Path, job["private"]))
    data, baselines = _dataset(job["manifest"], state), []
    for role, identity, model in job["baselines"]:
        try:
            baselines.append(Baseline(role, _load(state, model)))
        except BadEnvironment as error:
            cause = Check.unjudged("export.unreadable_incumbent", f"the {role}, {identity}, cannot be read: {error}")
            return data, Verdict(without_model(slot, cause))
    (scratch / "gates").mkdir()
    with Workers(job["dask"], job["processes"]) as executor:
        hearing = Hearing(
            slot,
            data,
            scratch / "gates",
            looks,
            baselines,
            job["counterexamples"],
            executor=executor,
            unfit_incumbent=job["unfit_incumbent"],
            open_look=work.open_look,
            progress=work.progress,
        )
        return data, judge_candidate(_lay_out(state, job["tree"], scratch / "copy"), hearing)


def _judge(work: Work, scratch: Path) -> dict[str, Any]:
    store = work.state.store
    data, verdict = hear(work, scratch, work.state.looks)
    job = store.put_json({key: work.job[key] for key in _REPLAYED})
    body = verdict_body(store, verdict.gates, _keep(work.state, data, verdict))
    return body | {"job": job, "incomplete": verdict.incomplete}


def _lay_out(state: StateFolder, tree: str, folder: Path) -> Path:
    files = state.store.get_json(tree)
    for path, digest in files.items():
        if problem := state.store.problem(digest):
            raise BadEnvironment(f"the stored copy of {path} {problem}; submit the candidate again")
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(state.store.path(digest), folder / path)
    return root_of(list(files), folder)


def _keep(state: StateFolder, data: Dataset, verdict: Verdict) -> dict[str, Any] | None:
    """Stores the ONNX file that was judged and, after a pass, all that shadow and a release will need."""
    if verdict.export is None:
        return None
    model, signature, own = verdict.export.model, data.slot.signature, verdict.export.candidate.train
    kept = {
        "onnx": state.store.put(model.onnx),
        "identity": model.identity,
        "binding": model.binding.to_json(),
        "shape": digest_of(signature.shape),
    }
    if overall(verdict.gates) != "pass":
        return kept
    train = data.training(own)
    prepared = prepare_model(model, signature, None if train is None else train.distance, verdict.tolerance)
    if own is not None:
        with own.open("rb") as file:
            kept["train"] = [state.sealed.put(file), own.name]
    kept["likeness"] = model.binding.identity(bare_digest(model.onnx))
    return kept | {"abstention": verdict.abstention.to_json(), "prepared": state.store.put_json(prepared)}


def _prove(work: Work, scratch: Path) -> dict[str, Any]:
    slot, model = work.frozen.slot, _load(work.state, work.job["model"])
    case = Case(slot, model, _dataset(work.job["manifest"], work.state), scratch, work.state.looks)
    case = replace(case, counterexamples=work.job["counterexamples"], progress=work.progress)
    return verdict_body(work.state.store, [run_gate("envelope", slot.gates.envelope, case, work.open_look)])

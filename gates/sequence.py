"""Takes one candidate through export and every gate. All gates run, so one attempt shows every problem."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from interlock.artifacts.dataset import Dataset
from interlock.artifacts.errors import BadCandidate, BadEnvironment, Incomplete
from interlock.artifacts.export import Export
from interlock.artifacts.export.pipeline import disk_faults, export_opened, open_copy
from interlock.controller.prediction import Abstention
from interlock.controller.runner import ModelError
from interlock.gates.case import Baseline, Case, GatePolicy
from interlock.gates.parity_compare import run_ahead
from interlock.gates.policy import SlotPolicy
from interlock.gates.predicted import compare_predictions
from interlock.gates.remote import judge_gate
from interlock.gates.result import Check, Findings, GateResult, plain
from interlock.gates.seeds import choose_seed


@dataclass(frozen=True)
class Hearing:
    """What a verdict depends on, beside the candidate.

    `open_look(model, sealed)` is called before anything sealed is scored. It raises BadEnvironment to forbid that.
    """

    slot: SlotPolicy
    data: Dataset
    scratch: Path
    looks: Path
    baselines: Sequence[Baseline] = ()
    counterexamples: Sequence[Sequence[float]] = ()
    rehearsal: bool = False
    executor: Executor | None = None
    unfit_incumbent: str | None = None
    open_look: Callable[[str, list[str]], None] = lambda model, sealed: None
    progress: Callable[[str], None] = lambda _: None


@dataclass(frozen=True)
class Verdict:
    """`incomplete` marks an export that failed on a file which may still be arriving."""

    gates: Sequence[GateResult]
    export: Export | None = None
    incomplete: bool = False

    @property
    def abstention(self) -> Abstention:
        """As the abstention gate settled it. Where that gate is waived, only the model's own flag counts."""
        thresholds = self._evidence("abstention").get("thresholds")
        return Abstention.from_json(plain(thresholds)) if thresholds else Abstention()

    @property
    def tolerance(self) -> float:
        """The share of an output's size by which a machine's result may differ from ours: what parity allowed."""
        return float(self._evidence("parity").get("tolerance", 1e-4))

    def _evidence(self, gate: str) -> Mapping[str, Any]:
        return next((result.evidence for result in self.gates if result.name == gate), {})


def judge_candidate(folder: Path, hearing: Hearing) -> Verdict:
    """`folder` is a private copy, made by `copy_candidate`."""
    with ThreadPoolExecutor(1) as pool:
        return _judge(folder, hearing, pool)


def _judge(folder: Path, hearing: Hearing, pool: Executor) -> Verdict:
    slot = hearing.slot
    hearing.progress("export")
    started = time.perf_counter()
    try:
        case, seeds = open_case(folder, hearing, pool)
    except (BadCandidate, BadEnvironment, ModelError) as error:
        return Verdict(without_model(slot, _check_for("export", error)), incomplete=isinstance(error, Incomplete))
    export, seconds = case.export, time.perf_counter() - started
    results: list[GateResult] = []
    for name, policy in slot.gates.sequence.items():
        case = replace(case, abstention=Verdict(results).abstention)
        results.append(run_gate(name, policy, case, hearing.open_look))
    predicted = compare_predictions(export.candidate.manifest.predicted, results)
    evidence = {**export.evidence, "seeds": seeds, "predicted": predicted}
    notes = [f"{seed['name']} is the median of {len(seeds)} seeds on validation" for seed in seeds if seed["chosen"]]
    note = "; ".join(notes + [entry["message"] for entry in predicted])
    exported = Findings([Check("export.done", True, export.summary)], evidence, note)
    return Verdict([GateResult.of("export", exported, seconds), *results], export)


def open_case(folder: Path, hearing: Hearing, pool: Executor | None = None) -> tuple[Case, list[dict[str, Any]]]:
    """Exports a candidate and settles which of its seeds ships. Also gives each seed's score on validation.

    With a `pool`, parity's child runs beside export's.
    """
    candidate, parity, offline = open_copy(folder, hearing.scratch), hearing.slot.gates.parity, None
    if pool and not parity.waive:
        with suppress(BadCandidate, BadEnvironment), disk_faults():  # export, or the gate, tells of it in its turn
            offline = run_ahead(pool, candidate, hearing.data, hearing.scratch, parity.rows)
    export = export_opened(candidate, hearing.slot, hearing.data, hearing.scratch)
    case = Case(
        hearing.slot,
        export.model,
        hearing.data,
        hearing.scratch,
        hearing.looks,
        export,
        hearing.baselines,
        hearing.counterexamples,
        hearing.rehearsal,
        hearing.progress,
        hearing.unfit_incumbent,
        hearing.executor,
        offline=offline,
    )
    return choose_seed(case, hearing.slot.gates.rollout)


def run_gate(name: str, policy: GatePolicy, case: Case, open_look: Callable[[str, list[str]], None]) -> GateResult:
    if policy.waive:
        return GateResult(name, "waived", note=policy.waive)
    case = replace(case, progress=partial(_within, case.progress, name))
    case.progress("")
    started = time.perf_counter()
    try:
        if sealed := policy.sealed(case):
            open_look(case.model.identity, sealed)
        findings = judge_gate(case, policy)
    except (BadCandidate, BadEnvironment, ModelError) as error:
        findings = Findings([_check_for(name, error)])
    return GateResult.of(name, findings, time.perf_counter() - started)


def _within(progress: Callable[[str], None], gate: str, detail: str) -> None:
    """Each step starts with its gate's name, which is how a lost worker is charged to the right gate."""
    detail = detail.removeprefix(gate).lstrip(": ")
    progress(f"{gate}: {detail}" if detail else gate)


def _check_for(gate: str, error: Exception) -> Check:
    if isinstance(error, BadEnvironment):
        return Check.unjudged(f"{gate}.blocked", str(error))
    if isinstance(error, BadCandidate):
        return Check(error.code, False, error.message)
    return Check(f"{gate}.runtime_error", False, f"ONNX Runtime could not run the model on valid inputs: {error}")


def without_model(slot: SlotPolicy, cause: Check) -> list[GateResult]:
    """The results when there is no ONNX file to judge."""
    results = [GateResult.of("export", Findings([cause]))]
    for name, policy in slot.gates.sequence.items():
        skipped = Findings([Check.unjudged(f"{name}.no_model", "not judged: there is no ONNX file")])
        results.append(GateResult(name, "waived", note=policy.waive) if policy.waive else GateResult.of(name, skipped))
    return results

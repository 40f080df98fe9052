"""Judges a gate on a cluster's worker, which may share no disk with this machine.

Only a gate that needs nothing but the slot, the model and the probes may go: the holdout never leaves the machine,
and a candidate's code runs only in the confined child.
"""

import importlib
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from interlock.artifacts.dataset import Dataset, Table, Tier
from interlock.artifacts.slot import Slot
from interlock.controller.binding import Binding
from interlock.controller.runner import Model
from interlock.controller.signature import Floats
from interlock.gates import envelope
from interlock.gates.case import Case, GatePolicy
from interlock.gates.executor import Workers, run_jobs
from interlock.gates.result import Findings

# Beyond the prover's own limit, for waiting on a worker and compiling there.
GRACE_SECONDS = 600


@dataclass(frozen=True)
class _Job:
    slot: Slot
    policy: envelope.Policy
    onnx: bytes
    binding: Binding
    probes: Floats | None
    counterexamples: Sequence[Sequence[float]]


class _ProbesAlone(Dataset):
    def __init__(self, job: _Job) -> None:
        super().__init__(job.slot)
        self._probes = None if job.probes is None else Table.of(job.probes)

    def _tier(self, tier: Tier) -> Table | None:
        assert tier == "probes", f"data.{tier} does not travel"
        return self._probes


def judge_gate(case: Case, policy: GatePolicy) -> Findings:
    """The envelope goes to the site's cluster, if it has one. The rest are judged in this process."""
    if not (isinstance(policy, envelope.Policy) and isinstance(case.executor, Workers) and case.executor.address):
        findings: Findings = importlib.import_module(type(policy).__module__).judge(case, policy)
        return findings
    probes = None if case.data.probes is None else case.data.probes.x
    job = _Job(case.slot, policy, case.model.onnx, case.model.binding, probes, case.counterexamples)
    return run_jobs(case.executor, _judge, [job], policy.max_seconds + GRACE_SECONDS)[0]


def _judge(job: _Job) -> Findings:
    with tempfile.TemporaryDirectory(prefix="interlock-") as folder:
        model, scratch = Model(job.onnx, job.binding), Path(folder)
        case = Case(job.slot, model, _ProbesAlone(job), scratch, scratch, counterexamples=job.counterexamples)
        return envelope.judge(case, job.policy)

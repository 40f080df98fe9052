"""What every gate is given, and what every gate's policy has in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import Field, field_validator

from interlock.artifacts.slot import Slot
from interlock.artifacts.yamlfile import Schema
from interlock.controller.prediction import Abstention
from interlock.controller.signature import Signature

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

    from interlock.artifacts.dataset import Dataset
    from interlock.artifacts.export import Export
    from interlock.artifacts.export.behaviour import Behaviour
    from interlock.controller.runner import Model

_NO_REASON = ("", "true", "false", "yes", "no", "y", "n", "on", "off", "none", "null", "never", "disabled")


class GatePolicy(Schema):
    """The defaults of each gate's policy are the standard profile."""

    waive: str | None = Field(None, description="Skips the gate. The reason shows in every report and release.")

    @field_validator("waive")
    @classmethod
    def _is_a_reason(cls, waive: str | None) -> str | None:
        """`waive: false` must not skip a gate, and `waive: true` tells the reader of a report nothing."""
        if waive is not None and "".join(filter(str.isalpha, waive)).lower() in _NO_REASON:
            raise ValueError("must be the reason for skipping the gate, in words; to run the gate, leave `waive` out")
        return waive

    def review(self, slot: Slot) -> None:
        """Raises BadKey, with a key below this gate's, where the policy does not fit the slot. Skipped if waived."""

    def sealed(self, case: Case) -> list[str]:
        """Digests of the sealed material that this gate scores on. A look at each is recorded before it runs."""
        return []


@dataclass(frozen=True)
class Baseline:
    """A model that the candidate must not be worse than. `role` is "incumbent" or "best so far"."""

    role: str
    model: Model


@dataclass(frozen=True)
class Case:
    """One model before the gates.

    `looks` keeps predictions on the holdout from one verdict to the next. `scratch` is emptied afterwards.
    `exported` is None only when a released model's envelope is proved again. `rehearsal` marks `interlock check`.
    `unfit_incumbent` is the id of an incumbent that was built for other columns, and so is no baseline.
    `abstention` is as the abstention gate settled it, for the gates that come after.
    `offline` is the offline model's run on parity's probes, if that was started ahead of the gate.
    """

    slot: Slot
    model: Model
    data: Dataset
    scratch: Path
    looks: Path
    exported: Export | None = None
    baselines: Sequence[Baseline] = ()
    counterexamples: Sequence[Sequence[float]] = ()
    rehearsal: bool = False
    progress: Callable[[str], None] = lambda _: None
    unfit_incumbent: str | None = None
    executor: Executor | None = None
    abstention: Abstention = field(default_factory=Abstention)
    offline: Future[Behaviour] | None = None

    @property
    def signature(self) -> Signature:
        return self.slot.signature

    @property
    def export(self) -> Export:
        assert self.exported is not None
        return self.exported

    @property
    def own_table(self) -> Path | None:
        """The training table that the candidate brought, if it did."""
        return self.exported.candidate.train if self.exported else None

"""What the observer is asked to judge."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from interlock.controller.binding import Binding
from interlock.controller.prediction import Abstention
from interlock.controller.signature import Interval
from interlock.gates.policy import SlotPolicy

Kind = Literal["shadow", "canary", "watch"]


@dataclass(frozen=True)
class Watched:
    """`id` is the candidate id that controllers report, and `onnx` the file's digest in the store.

    `train` is the candidate's own training table, if it has one.
    `distance` is the `TrainingDistance` of its release, as JSON. Without it, one is fitted to the slot's table.
    `regime` is the one that it passed its gates under. As on a controller, it acts only inside that and today's.
    """

    id: str
    onnx: str
    binding: Binding
    abstention: Abstention
    distance: Mapping[str, Any] | None = None
    train: Path | None = None
    regime: tuple[Interval, ...] = ()


@dataclass(frozen=True)
class Watch:
    """A slot has at most one watch of each kind, and a new `key` starts its judge again.

    `position` and `since` are the traffic log's position and the time when the model took its seat or was promoted.
    """

    kind: Kind
    key: str
    slot: SlotPolicy
    model: Watched
    incumbent: Watched | None
    position: int
    since: float
    now: float

"""What a confined child is asked to do, and how it ended. Both cross a socket as JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal

MAX_PROCESSES = 64
MAX_THREADS = 1024
MAX_FILES = 20_000
MAX_DEPTH = 32

Breach = Literal["time", "memory", "disk", "processes"]


class Warmth(IntEnum):
    """How much the server imports before it forks. Each level includes those below it."""

    NUMPY = 0
    TORCH = 1
    TRAINING = 2
    PROGRAMS = 3
    EXPORTER = 4


@dataclass(frozen=True)
class Job:
    """The child starts in `cwd`, may write only under `folder`, and may read only that, `readable` and Python."""

    command: Sequence[str]
    folder: str
    cwd: str
    seconds: float
    memory: int
    disk: int = 2 << 30
    readable: Sequence[str] = ()
    private: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    """`status` is the exit status, or minus the signal. `fault` means that the child never ran foreign code."""

    status: int
    output: str = ""
    breach: Breach | None = None
    fault: str = ""

"""How to call a shipped ONNX file: which tensor is the input, and which plays each role.

Export gives every model this one form: a float32 input `[batch, inputs]`, one tensor per role with the batch first,
and, for a recurrent model, one float32 state `[batch, size]` that goes in and comes out.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self


@dataclass(frozen=True)
class State:
    """The envelope is proved for states between `low` and `high`, and a controller acts from no other."""

    input: str
    output: str
    initial: tuple[float, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]


@dataclass(frozen=True)
class Binding:
    """`outputs` maps each role to its tensor's name. `single_row` marks a file whose batch is fixed at 1."""

    input: str
    outputs: Mapping[str, str]
    single_row: bool = False
    state: State | None = None

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        state = fields["state"]
        if state is not None:
            vectors = (tuple(state[key]) for key in ("initial", "low", "high"))
            state = State(state["input"], state["output"], *vectors)
        return cls(fields["input"], dict(fields["outputs"]), fields["single_row"], state)

    def identity(self, onnx_digest: str) -> str:
        """Names a model: the same file with its outputs in other roles is another model."""
        return hashlib.sha256(json.dumps([onnx_digest, self.to_json()], sort_keys=True).encode()).hexdigest()

"""What can act in an episode: an ONNX file, or a controller written in Python. Both act on a cohort's rows at once."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from interlock.controller.binding import Binding
from interlock.controller.prediction import Abstention, Prediction
from interlock.controller.risk import Routing
from interlock.controller.routing import DualGate
from interlock.controller.runner import Model
from interlock.controller.signature import Floats, Mask, Signature
from interlock.gates.slot_code import SlotCode

HANDOVERS = ("outside_regime", "state_out_of_bounds", "non_finite_output", "abstained")

Control = Callable[[Floats], Any]


@dataclass(frozen=True)
class Shipped:
    onnx: bytes
    binding: Binding
    abstention: Abstention = field(default_factory=Abstention)

    def start(self, code: SlotCode, signature: Signature, envs: Sequence[Any]) -> _Network:
        model = _load(self.onnx, json.dumps(self.binding.to_json()))
        return _Network(model, DualGate(signature, Routing(), self.binding, self.abstention), len(envs))


@dataclass(frozen=True)
class Scripted:
    """`factory(env)` gives a function from one row of inputs to its commands. It is trusted code."""

    factory: str | Callable[[Any], Control]

    def start(self, code: SlotCode, signature: Signature, envs: Sequence[Any]) -> _Script:
        factory = code.load(self.factory) if isinstance(self.factory, str) else self.factory
        return _Script([factory(env) for env in envs], signature)


@lru_cache(maxsize=4)
def _load(onnx: bytes, binding: str) -> Model:
    return Model(onnx, Binding.from_json(json.loads(binding)))


class _Network:
    def __init__(self, model: Model, gate: DualGate, rows: int) -> None:
        self.model, self.gate = model, gate
        self.state = model.initial_state(rows)
        self.said: list[Mapping[str, Floats]] = []
        self.states: list[Floats] = []

    def act(self, x: Floats, live: list[int]) -> Floats:
        if self.state is not None:
            self.states.append(self.state)
        if self.model.binding.single_row and len(live) < len(x):
            # Each row is a call of its own, so rows that have ended are left out.
            part, state = self.model.step(x[live], None if self.state is None else self.state[live])
            prediction = Prediction({role: _spread(rows, live, len(x)) for role, rows in part.tensors.items()})
            self.state = None if state is None else _spread(state, live, len(x))
        else:
            prediction, self.state = self.model.step(x, self.state)
        self.said.append(prediction.tensors)
        return prediction.command

    def handovers(self, seen: Floats) -> dict[str, Mask]:
        """Per step and row since the last call: whether a controller would have fallen back, by first reason."""
        said = Prediction.joined(self.said)
        states = np.concatenate(self.states) if self.states else None
        reason = self.gate.route(seen.reshape(-1, seen.shape[2]), said, state=states).reason.reshape(seen.shape[:2])
        self.said, self.states = [], []
        return {name: reason == self.gate.reasons.index(name) for name in HANDOVERS}


def _spread(rows: Floats, places: list[int], count: int) -> Floats:
    whole = np.zeros((count, rows.shape[1]), dtype=np.float32)
    whole[places] = rows
    return whole


class _Script:
    def __init__(self, controls: Sequence[Control], signature: Signature) -> None:
        self.controls = controls
        self.commands = np.zeros((len(controls), len(signature.outputs)), dtype=np.float32)

    def act(self, x: Floats, live: list[int]) -> Floats:
        for index in live:
            self.commands[index] = self.controls[index](x[index].copy())
        return self.commands

    def handovers(self, seen: Floats) -> dict[str, Mask]:
        return {}

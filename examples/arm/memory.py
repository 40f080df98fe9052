"""A cheap memory of past actions, put through the dual gate with the certified policy as its fallback."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from interlock.controller.binding import Binding
from interlock.controller.distance import TrainingDistance
from interlock.controller.prediction import Abstention, Prediction
from interlock.controller.routing import ADMITTED, DualGate, Routed
from interlock.controller.runner import Model
from interlock.controller.signature import Floats
from interlock.examples.arm.task import Reach
from interlock.gates.actors import Control
from interlock.gates.policy import SlotPolicy

ENTRIES = 4096
# The columns that a memory is looked up by: the joints' angles and the target.
KEY = [*range(6), 33, 34, 35]
# Confidence falls to 1/e at this distance from the nearest entry, in radians and metres.
REACH = 1.0


class Memory:
    """Gives the action that was taken in the nearest remembered state."""

    binding = Binding("x", {"value": "value", "confidence": "confidence"})

    def __init__(self, seen: Floats, acted: Floats) -> None:
        kept = np.random.default_rng(0).permutation(len(seen))[:ENTRIES]
        self.keys, self.actions = seen[kept][:, KEY], acted[kept]
        self.squares = (self.keys**2).sum(axis=1)

    def recall(self, x: Floats) -> Prediction:
        nearest = (self.squares - 2 * x[:, KEY] @ self.keys.T).argmin(axis=1)
        distance = np.linalg.norm(self.keys[nearest] - x[:, KEY], axis=1, keepdims=True)
        return Prediction({"value": self.actions[nearest], "confidence": np.exp(-distance / REACH)})


@dataclass
class Recorder:
    """The policy alone. Per episode, it notes at each step the inputs, the command and the count of contacts."""

    policy: Model
    episodes: list[list[tuple[Floats, Floats, int]]] = field(default_factory=list)

    def __call__(self, env: Reach) -> Control:
        self.episodes.append(steps := [])

        def act(x: Floats) -> Floats:
            command: Floats = self.policy.predict(x[None]).command[0]
            steps.append((x, command, env.data.ncon))
            return command

        return act

    def columns(self) -> list[tuple[Floats, ...]]:
        return [tuple(np.array(column) for column in zip(*steps, strict=True)) for steps in self.episodes]


class Router:
    """The memory where the dual gate admits it, and otherwise the policy. `reasons` counts the steps."""

    def __init__(self, slot: SlotPolicy, policy: Model, past: Recorder) -> None:
        seen, acted, _ = (np.concatenate(column) for column in zip(*past.columns(), strict=True))
        self.policy, self.memory = policy, Memory(seen, acted)
        distance = TrainingDistance.fit(seen)
        self.gate = DualGate(slot.signature, slot.routing.settings, Memory.binding, Abstention(), distance)
        self.reasons: Counter[str] = Counter()

    def route(self, x: Floats, contacts: Floats, streak: int = 0) -> tuple[Floats, Routed]:
        recalled = self.memory.recall(x)
        return recalled.command, self.gate.route(x, recalled, contacts[:, None], streak)

    def __call__(self, env: Reach) -> Control:
        streak = 0

        def act(x: Floats) -> Floats:
            nonlocal streak
            command, routed = self.route(x[None], np.array([env.data.ncon]), streak)
            streak, reason = routed.streak, routed.reasons[routed.reason[0]]
            self.reasons[reason] += 1
            chosen: Floats = (command if reason == ADMITTED else self.policy.predict(x[None]).command)[0]
            return chosen

        return act

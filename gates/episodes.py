"""Plays episodes in closed loop, so that what happens depends on the seeds and on nothing else.

- Every run has a new environment, so nothing is left over from another.
- Before each step the environment's generator is set from the episode, the repeat and the step. A draw that one
  policy causes and another does not shifts no later draw.
- Runs advance in cohorts, with one call of the model a step. A float32 result can depend on its batch, so the
  cohorts are fixed before any is handed to a worker, and a batch keeps its shape when some of its runs end.
"""

import hashlib
import math
import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from interlock.artifacts.errors import BadEnvironment
from interlock.controller.runner import ModelError
from interlock.controller.signature import Floats, Mask, Signature
from interlock.gates.actors import HANDOVERS, Scripted, Shipped
from interlock.gates.simulator import Simulator, actuator, observer

# Steps between one digest update and the next. It bounds memory, and is part of what a digest means.
SPAN = 256

Ending = Literal["horizon", "terminated", "truncated", "hazard", "bad_command", "bad_observation"]

# Imports and the global generators belong to the process, and a Dask worker may have several threads.
_process = threading.Lock()


@dataclass(frozen=True)
class Trial:
    """The rules of an episode. `goal`, `hazard` and `tracking` are keys of `info`; `noise` is a sigma per input."""

    simulator: Simulator
    signature: Signature
    horizon: int
    goal: str | None = None
    hazard: str | None = None
    tracking: str | None = None
    noise: tuple[float, ...] = ()


@dataclass(frozen=True)
class Cohort:
    """`runs` are (episode seed, repeat). The seed sets the start; both set what is random after it."""

    trial: Trial
    actor: Shipped | Scripted
    runs: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Run:
    """`steps` counts from 1 to the step that ended it. `reached` is None if the last `info` lacked the goal's key.

    `handovers` counts, by reason, the steps on which a controller would have used its fallback.
    """

    steps: int
    ending: Ending
    reached: bool | None
    reward: float
    tracking_error: float | None
    handovers: dict[str, int]
    digest: str


class _UsesGlobalRandomness(Exception):
    pass


def play(cohort: Cohort) -> list[Run] | ModelError:
    """A model's error is returned, because only the caller knows whose model it is."""
    with _process:
        try:
            try:
                return _play(cohort, seed_globals=False)
            except _UsesGlobalRandomness:
                # Seeding `random` and `numpy.random` costs more than a step of a small simulator.
                return _play(cohort, seed_globals=True)
        except ModelError as error:
            return error


def _play(cohort: Cohort, seed_globals: bool) -> list[Run]:
    trial = cohort.trial
    untouched = _global_state()
    with ExitStack() as stack:
        with _blamed_on(trial):
            lanes = [_Lane(trial, seed, repeat, seed_globals, stack) for seed, repeat in cohort.runs]
            loop = _Loop(cohort, lanes)
        for first in range(0, trial.horizon, SPAN):
            if loop.live:
                loop.advance(first, min(SPAN, trial.horizon - first))
            if not seed_globals and _global_state() != untouched:
                raise _UsesGlobalRandomness
    return [lane.result(row) for lane, row in zip(lanes, loop.x, strict=True)]


def _global_state() -> tuple[Any, ...]:
    legacy: Any = np.random.get_state()
    return random.getstate(), legacy[1].tobytes(), legacy[2:]


@contextmanager
def _blamed_on(trial: Trial) -> Iterator[None]:
    """The environment is only given commands that the slot permits, so its errors are its own."""
    try:
        yield
    except BadEnvironment, ModelError:
        raise
    except (Exception, SystemExit) as error:
        raise BadEnvironment(f"{trial.simulator.name} raised {type(error).__name__}: {error}") from error


def _entry(info: Any, key: str) -> Any:
    if key not in info:
        raise BadEnvironment(f"the environment's info has no {key!r}; it has {', '.join(map(str, info)) or 'no keys'}")
    return info[key]


class _Lane:
    """One run: its environment, its randomness and its record."""

    def __init__(self, trial: Trial, seed: int, repeat: int, seed_globals: bool, stack: ExitStack) -> None:
        self.trial, self.seed_globals = trial, seed_globals
        self.keys, self.sensor = (np.random.default_rng([seed, repeat, use]) for use in (1, 2))
        self._seed_globals(seed)
        self.env = trial.simulator.make(trial.horizon)
        stack.callback(self._close)
        self._seed_globals(seed)
        self.start, _ = self.env.reset(seed=seed)
        self.bits = self.env.unwrapped.np_random.bit_generator
        if not isinstance(self.bits, np.random.PCG64):
            self.env.unwrapped.np_random = np.random.default_rng()
            self.bits = self.env.unwrapped.np_random.bit_generator
        self.position = {"state": 0, "inc": int.from_bytes(self.keys.bytes(16)) | 1}
        self.state = {"bit_generator": "PCG64", "state": self.position, "has_uint32": 0, "uinteger": 0}
        self.hash = hashlib.sha256()
        self.steps, self.reward, self.error = 0, 0.0, 0.0
        self.ending: Ending = "horizon"
        self.reached: bool | None = None
        self.handovers = dict.fromkeys(HANDOVERS, 0)
        self.step_keys: list[int] = []
        self.rewards: list[float] = []
        self.errors: list[Any] = []

    def _close(self) -> None:
        with _blamed_on(self.trial):
            self.env.close()

    def _seed_globals(self, key: int) -> None:
        if self.seed_globals:
            random.seed(key)
            np.random.seed(key & 0xFFFFFFFF)

    def step(self, at: int, action: Any, last: bool) -> Any:
        """Gives the next observation, and sets `ending` if the run ends early."""
        trial = self.trial
        self.position["state"] = self.step_keys[at]
        self.bits.state = self.state
        if self.seed_globals:
            self._seed_globals(self.step_keys[at])
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.rewards.append(float(reward))
        if trial.tracking:
            self.errors.append(np.array(_entry(info, trial.tracking), dtype=np.float64))
        if trial.hazard and np.any(_entry(info, trial.hazard)):
            self.ending = "hazard"
        elif terminated:
            self.ending = "terminated"
        elif truncated and not last:
            self.ending = "truncated"
        elif not last:
            return observation
        if trial.goal in info:
            self.reached = np.asarray(info[trial.goal], dtype=np.float64).item() >= 0.5
        return observation

    def record(self, seen: Floats, commands: Floats, handovers: dict[str, Mask]) -> None:
        self.hash.update(seen.tobytes() + commands.tobytes() + np.array(self.rewards).tobytes())
        self.steps += len(seen)
        self.reward += sum(self.rewards)
        if self.errors:
            self.error += float(np.abs(np.array(self.errors)).reshape(len(self.errors), -1).max(axis=1).sum())
        for reason, mask in handovers.items():
            self.handovers[reason] += int(np.count_nonzero(mask))
        self.rewards, self.errors = [], []

    def result(self, last_seen: Floats) -> Run:
        if not np.isfinite(last_seen).all():
            self.ending = "bad_observation"
        self.hash.update(last_seen.tobytes() + self.ending.encode())
        taken = self.steps - (self.ending == "bad_command")
        error = (self.error / taken if taken else math.inf) if self.trial.tracking else None
        return Run(self.steps, self.ending, self.reached, self.reward, error, self.handovers, self.hash.hexdigest())


class _Loop:
    """The lanes of a cohort, in step. `x` holds what each observes now."""

    def __init__(self, cohort: Cohort, lanes: Sequence[_Lane]) -> None:
        self.trial, self.lanes = cohort.trial, lanes
        signature = self.trial.signature
        self.flatten, self.actions = observer(lanes[0].env, signature), actuator(lanes[0].env, signature)
        starts = [self.flatten(lane.start) if self.flatten else lane.start for lane in lanes]
        self.x = np.array(starts, dtype=np.float32).reshape(len(lanes), len(signature.inputs))
        if not np.isfinite(self.x).all():
            raise BadEnvironment(f"{self.trial.simulator.name} starts with an observation that is not finite")
        self.live = list(range(len(lanes)))
        self.actor = cohort.actor.start(self.trial.simulator.code, signature, [lane.env for lane in lanes])

    def advance(self, first: int, count: int) -> None:
        trial, lanes, x, flatten = self.trial, self.lanes, self.x, self.flatten
        signature = trial.signature
        seen = np.zeros((count, *x.shape), dtype=np.float32)
        commands = np.zeros((count, len(x), len(signature.outputs)), dtype=np.float32)
        lengths = dict.fromkeys(self.live, count)
        for index in self.live:
            lanes[index].step_keys = lanes[index].keys.bit_generator.random_raw(count).tolist()
            if trial.noise:
                seen[:, index] = lanes[index].sensor.standard_normal(seen[:, index].shape) * trial.noise
        with _blamed_on(trial):
            for at in range(count):
                seen[at] += x
                command = commands[at] = self.actor.act(seen[at], self.live)
                sound = signature.limits.contains(command) & np.isfinite(x).all(axis=1)
                if signature.rule_texts:
                    sound &= signature.permits(seen[at], command)
                permitted = sound.tolist()
                actions = self.actions(command if all(permitted) else np.where(sound[:, None], command, 0))
                last, ended = first + at + 1 == trial.horizon, False
                for index in self.live:
                    lane = lanes[index]
                    if permitted[index]:
                        observation = lane.step(at, actions[index], last)
                        x[index] = flatten(observation) if flatten else observation
                    else:
                        lane.ending = "bad_command"
                    if lane.ending != "horizon":
                        # A non-finite observation is the doing of the step before.
                        lengths[index], ended = at + (permitted[index] or bool(np.isfinite(x[index]).all())), True
                if ended:
                    self.live = [index for index in self.live if lanes[index].ending == "horizon"]
                    if not self.live:
                        break
        handovers = self.actor.handovers(seen[: at + 1])
        with _blamed_on(trial):
            for index, length in lengths.items():
                masks = {reason: mask[:length, index] for reason, mask in handovers.items()}
                lanes[index].record(seen[:length, index], commands[:length, index], masks)

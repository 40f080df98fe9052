"""A simulated reach task at 100 Hz, and a scripted teacher for it. Commands are joint speeds in rad/s."""

import math
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import gymnasium
import mujoco
import numpy as np

from interlock.controller.signature import Floats

STEPS = 512
RADIUS = 0.18
JOINTS = 6
HOME = np.array([0.0, 0.2, 1.2, 0.0, 0.4, 0.0])
WIDTH = 41  # the inputs of slot.yaml


@cache
def _arm() -> Any:
    return mujoco.MjModel.from_xml_path(str(Path(__file__).with_name("arm.xml")))


class Reach(gymnasium.Env[Floats, Floats]):
    """Success is a tip within RADIUS of the target when the steps run out. `contacts` counts touches of the floor."""

    def __init__(self) -> None:
        self.observation_space = gymnasium.spaces.Box(-10, 10, (WIDTH,))
        self.action_space = gymnasium.spaces.Box(-1, 1, (JOINTS,))
        self.model = _arm()
        self.data = mujoco.MjData(self.model)
        self.angle, self.speed, self.command = self.data.qpos, self.data.qvel, self.data.ctrl
        self.tip = self.data.site_xpos[0]
        self.target = np.zeros(3)
        self.steps = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Floats, dict[str, Any]]:
        super().reset(seed=seed)
        mujoco.mj_resetData(self.model, self.data)
        self.angle[:] = HOME + self.np_random.uniform(-0.2, 0.2, JOINTS)
        bearing, reach, height = self.np_random.uniform([-2.4, 0.35, 0.15], [2.4, 0.9, 0.9])
        self.target = np.array([reach * math.cos(bearing), reach * math.sin(bearing), height])
        self.steps = 0
        mujoco.mj_forward(self.model, self.data)
        return self._observe()

    def step(self, action: Floats) -> tuple[Floats, float, bool, bool, dict[str, Any]]:
        self.command[:] = action
        mujoco.mj_step(self.model, self.data, 2)
        self.steps += 1
        observation, info = self._observe()
        return observation, -info["distance"], False, self.steps >= STEPS, info

    def _observe(self) -> tuple[Floats, dict[str, Any]]:
        angle, offset = self.angle, self.target - self.tip
        distance = math.hypot(*offset.tolist())
        parts = (angle, np.sin(angle), np.cos(angle), self.speed, self.command, self.tip, self.target, offset)
        observation = np.concatenate((*parts, (distance, self.steps / STEPS)), dtype=np.float32)
        info = {"is_success": distance <= RADIUS, "distance": distance, "offset": offset, "contacts": self.data.ncon}
        return observation, info


def teacher(env: Reach) -> Callable[[Floats], Floats]:
    """Turns the waist towards the target, and closes the rest of the gap by damped least squares."""
    jacobian = np.zeros((3, JOINTS))

    def act(_: Floats) -> Floats:
        mujoco.mj_jacSite(env.model, env.data, jacobian, None, 0)
        turn = math.atan2(env.target[1], env.target[0]) - env.angle[0]
        # The target as it would stand if the waist had already turned.
        reach = math.hypot(*env.target[:2])
        ahead = np.array([reach * math.cos(env.angle[0]), reach * math.sin(env.angle[0]), env.target[2]])
        speeds = jacobian.T @ np.linalg.solve(jacobian @ jacobian.T + 0.02 * np.eye(3), 2 * (ahead - env.tip))
        speeds[0] = 2 * turn
        speeds[3:] += HOME[3:] - env.angle[3:]
        return np.clip(speeds, -1, 1)

    return act

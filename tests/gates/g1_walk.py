"""The Unitree G1 humanoid, told to walk at 0.5 m/s, with the gains and observations that its policy expects."""

import math
from functools import cache

import gymnasium
import mujoco
import numpy as np

STIFFNESS = np.tile([100, 100, 100, 150, 40, 40], 2)
DAMPING = np.tile([2, 2, 2, 4, 2, 2], 2)
STANCE = np.tile([-0.1, 0, 0, 0.3, -0.2, 0], 2)
load = cache(mujoco.MjModel.from_xml_path)


class Walk(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (47,))
    action_space = gymnasium.spaces.Box(-np.inf, np.inf, (12,))

    def __init__(self, robot):
        self.model = load(robot)
        self.data = mujoco.MjData(self.model)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        mujoco.mj_resetData(self.model, self.data)
        self.data.qpos[7:] += self.np_random.uniform(-0.02, 0.02, 12)
        return self.observe(np.zeros(12)), {}

    def step(self, action):
        data, target = self.data, STANCE + 0.25 * action
        for _ in range(10):
            data.ctrl[:] = STIFFNESS * (target - data.qpos[7:]) - DAMPING * data.qvel[6:]
            mujoco.mj_step(self.model, data)
        return self.observe(action), data.qvel[0], data.qpos[2] < 0.4, False, {"error": data.qvel[:2] - [0.5, 0]}

    def observe(self, action):
        data = self.data
        w, x, y, z = data.qpos[3:7]
        down = [2 * (w * y - x * z), -2 * (w * x + y * z), 2 * (x * x + y * y) - 1]
        phase = 2 * math.pi * data.time / 0.8
        joints = data.qpos[7:] - STANCE, 0.05 * data.qvel[6:], action
        return np.concatenate([0.25 * data.qvel[3:6], down, [1, 0, 0], *joints, [math.sin(phase), math.cos(phase)]])

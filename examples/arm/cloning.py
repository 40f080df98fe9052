"""Clones the scripted teacher into 41-256-256-6 networks."""

from pathlib import Path

import numpy as np
import torch

from interlock.controller.signature import Floats
from interlock.examples.arm.task import JOINTS, STEPS, WIDTH, Reach, teacher

EPISODES = 96
UPDATES = 1000
# The teacher's commands are disturbed as they are carried out, so that the record also shows how to recover.
DISTURBANCE = 0.4


def demonstrations() -> tuple[Floats, Floats]:
    """What the teacher saw and what it asked for, at every other step."""
    env, random = Reach(), np.random.default_rng(0)
    teach = teacher(env)
    seen, asked = [], []
    for episode in range(EPISODES):
        # Past 31 bits, where the gate draws no episode.
        x, _ = env.reset(seed=2**32 + episode)
        for step in range(STEPS):
            if step % 2 == 0:
                seen.append(x)
                asked.append(teach(x))
            if step % 16 == 0:
                push = random.normal(0, DISTURBANCE, JOINTS)
            x, *_ = env.step(np.clip(asked[-1] + push, -1, 1))
    return np.array(seen), np.array(asked, dtype=np.float32)


class Network(torch.nn.Module):
    mean: torch.Tensor
    scale: torch.Tensor

    def __init__(self, seen: Floats) -> None:
        super().__init__()
        self.register_buffer("mean", torch.from_numpy(seen.mean(axis=0)))
        self.register_buffer("scale", torch.from_numpy(seen.std(axis=0)))
        linear, relu = torch.nn.Linear, torch.nn.ReLU
        self.layers = torch.nn.Sequential(linear(WIDTH, 256), relu(), linear(256, 256), relu(), linear(256, JOINTS))

    def unclamped(self, x: torch.Tensor) -> torch.Tensor:
        speeds: torch.Tensor = self.layers((x - self.mean) / self.scale)
        return speeds

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.unclamped(x).clamp(-1, 1)


def clone(seen: Floats, asked: Floats, seed: int, updates: int = UPDATES) -> Network:
    torch.manual_seed(seed)
    network, x, y = Network(seen), torch.from_numpy(seen), torch.from_numpy(asked)
    optimiser = torch.optim.Adam(network.parameters(), 2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, max(1, updates))
    for _ in range(updates):
        batch = torch.randint(len(x), (128,))
        optimiser.zero_grad()
        (network.unclamped(x[batch]) - y[batch]).square().mean().backward()
        optimiser.step()
        schedule.step()
    return network.eval()


def save(network: Network, path: Path) -> None:
    program = torch.export.export(network, (torch.zeros(2, WIDTH),), dynamic_shapes=({0: torch.export.Dim("batch")},))
    torch.export.save(program, path)

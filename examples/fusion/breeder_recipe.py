"""A PyTorch recipe for the simulated breeder: a small network with a sigma, an abstain flag and a final clamp."""

import argparse
import os

import numpy as np
import torch
from torch import Tensor, nn

INPUTS = ["density", "current", "last_power"]
REGIME = [[4.0, 6.0, 0.0], [12.0, 10.0, 40.0]]
MAX_POWER, MAX_RAMP = 40.0, 5.0


class Heating(nn.Module):
    def __init__(self, x: Tensor, y: Tensor) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1))
        self.low, self.high = (nn.Buffer(torch.tensor(edge)) for edge in REGIME)
        self.x_mean, self.x_scale = nn.Buffer(x.mean(0)), nn.Buffer(x.std(0))
        self.y_mean, self.y_scale = nn.Buffer(y.mean(0)), nn.Buffer(y.std(0))
        self.sigma = nn.Buffer(torch.ones(1))

    def wanted(self, x: Tensor) -> Tensor:
        power: Tensor = self.network(((x - self.x_mean) / self.x_scale)[:, :2]) * self.y_scale + self.y_mean
        return power

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        last = x[:, 2:]
        power = torch.minimum(torch.maximum(self.wanted(x), last - MAX_RAMP), last + MAX_RAMP).clamp(0.0, MAX_POWER)
        beyond = torch.maximum(self.low - x, x - self.high).amax(dim=1, keepdim=True)
        return power, self.sigma + 0 * last, (beyond > 0).float()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=250)
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    table = np.genfromtxt(os.environ["INTERLOCK_TRAIN"], delimiter=",", names=True)
    x, y = (torch.tensor(np.column_stack([table[name] for name in names])).float() for names in (INPUTS, ["power"]))
    model = Heating(x, y)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(options.steps):
        optimiser.zero_grad()
        (model.wanted(x) - y).square().mean().backward()
        optimiser.step()
    model.requires_grad_(False).eval()
    model.sigma[:] = (model.wanted(x) - y).square().mean().sqrt()
    program = torch.export.export(model, (x[:2].clone(),), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    torch.export.save(program, "model.pt2")


if __name__ == "__main__":
    main()

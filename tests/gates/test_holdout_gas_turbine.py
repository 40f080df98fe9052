"""A NOX model of a real turbine, trained on 2011 and 2012, on its own years and on 2015."""

import warnings
from io import BytesIO

import numpy as np
import pytest
from scored_models import failed, run, said

from interlock.controller.binding import Binding
from interlock.controller.runner import Model
from interlock.gates.policy import SlotPolicy


def train(rows, low, high, seed):
    import torch

    class Gaussian(torch.nn.Module):
        def __init__(self):
            super().__init__()
            layers = [torch.nn.Linear(9, 64), torch.nn.Tanh(), torch.nn.Linear(64, 64), torch.nn.Tanh()]
            self.body = torch.nn.Sequential(*layers, torch.nn.Linear(64, 2))

        def forward(self, x):
            out = self.body((x - mean[:9]) / scale[:9])
            outside = ((x < low) | (x > high)).float().amax(dim=1, keepdim=True)
            sigma = torch.nn.functional.softplus(out[:, 1:]) + 0.02
            return out[:, :1] * scale[10] + mean[10], sigma * scale[10], outside

    torch.manual_seed(seed)
    rows, low, high = (torch.tensor(each, dtype=torch.float32) for each in (rows, low, high))
    mean, scale, net = rows.mean(dim=0), rows.std(dim=0), Gaussian()
    optimiser = torch.optim.Adam(net.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 1000)
    for _ in range(1000):
        batch = rows[torch.randint(len(rows), (256,))]
        value, sigma, _ = net(batch[:, :9])
        optimiser.zero_grad()
        (((batch[:, 10:] - value) / sigma) ** 2 / 2 + sigma.log()).mean().backward()
        optimiser.step()
        schedule.step()
    file, roles = BytesIO(), ["value", "sigma", "abstain"]
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": ["x"], "output_names": roles, "dynamic_axes": {"x": [0]}}
        torch.onnx.export(net, (rows[:2, :9],), file, dynamo=False, **names)
    return Model(file.getvalue(), Binding("x", {role: role for role in roles}))


def turbine(shared, folder, seed=0):
    """Days go three to train, one to validate and one to the holdout."""
    files = [shared / "gas_turbine" / f"gt_{year}.csv" for year in (2011, 2012)]
    header = files[0].read_text().splitlines()[0]
    rows = np.vstack([np.loadtxt(file, delimiter=",", skiprows=1) for file in files])
    day = np.arange(len(rows)) // 24 % 5
    tiers = {"train": day < 3, "validation": day == 3, "holdout": day == 4}
    for tier, chosen in tiers.items():
        np.savetxt(folder / f"{tier}.csv", rows[chosen], "%.8g", ",", header=header, comments="")
    low, high = rows[day < 3, :9].min(axis=0), rows[day < 3, :9].max(axis=0)

    def slot(holdout):
        columns = zip(header.split(","), low, high, strict=False)
        return SlotPolicy(
            name="nox",
            inputs=[{"name": name, "regime": [a, b], "range": [2 * a - b, 2 * b - a]} for name, a, b in columns],
            outputs=[{"name": "NOX", "limits": [0, 200]}],
            data={tier: folder / f"{tier}.csv" for tier in tiers} | {"holdout": holdout or folder / "holdout.csv"},
            gates={"accuracy": {"max_rmse": 6}},
            folder=folder,
        )

    return slot, train(rows[day < 3], low, high, seed)


@pytest.fixture(scope="module")
def trained(shared, tmp_path_factory):
    return turbine(shared, tmp_path_factory.mktemp("turbine"))


@pytest.mark.parametrize("gate", ["accuracy", "calibration", "abstention"])
def test_passes_on_its_own_years(trained, gate):
    slot, model = trained
    result = run(gate, slot(None), model)
    assert result.status == "pass", said(result)


@pytest.mark.parametrize(("gate", "code"), [("accuracy", "accuracy.rmse"), ("calibration", "calibration.coverage")])
def test_fails_on_2015(trained, shared, gate, code):
    slot, model = trained
    result = run(gate, slot(shared / "gas_turbine" / "gt_2015.csv"), model)
    assert result.status == "fail"
    assert code in failed(result)

"""Unitree's own policies, shipped as their makers ship them: TorchScript with its memory in buffers."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from closed_loop import write_slot

pytestmark = pytest.mark.slow

HEAD = """name: g1-walk
inputs: [{name: obs, count: 47, range: [-50, 50]}]
outputs: [{name: action, count: 12, limits: [-100, 100]}]
"""


def save_policy(weights, path, forgets=False):
    import torch
    from safetensors.torch import load_file

    class Walker(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.memory = torch.nn.LSTM(47, 64)
            self.actor = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ELU(), torch.nn.Linear(32, 12))
            self.register_buffer("hidden_state", torch.zeros(1, 1, 64))
            self.register_buffer("cell_state", torch.zeros(1, 1, 64))

        def forward(self, x):
            out, (hidden, cell) = self.memory(x.unsqueeze(0), (self.hidden_state, self.cell_state))
            self.hidden_state[:] = hidden
            self.cell_state[:] = cell
            return self.actor(out.squeeze(0))

    class Forgetful(Walker):
        def forward(self, x):
            return self.actor(self.memory(x.unsqueeze(0))[0].squeeze(0))

    policy = Forgetful() if forgets else Walker()
    policy.load_state_dict(load_file(weights))
    torch.jit._script.script(policy.eval()).save(path)


@pytest.fixture(scope="module")
def rollout(shared, tmp_path_factory):
    folder, g1 = tmp_path_factory.mktemp("g1"), shared / "robots" / "g1"
    shutil.copy(Path(__file__).with_name("g1_walk.py"), folder)
    settings = f"env: 'g1_walk:Walk', options: {{robot: '{g1 / 'g1_12dof_nomesh.xml'}'}}, tracking: info.error"
    write_slot(folder, HEAD, "rollout", f"{settings}, episodes: 8, horizon: 800")
    save_policy(g1 / "g1_policy.safetensors", folder / "g1.pt")
    save_policy(g1 / "g1_policy.safetensors", folder / "forgetful.pt", forgets=True)
    save_policy(g1 / "h1_2_policy.safetensors", folder / "h1_2.pt")

    def run(candidate, incumbent):
        command = [Path(sys.executable).with_name("interlock"), "check", "slot.yaml", candidate, "--json"]
        done = subprocess.run([*command, "--incumbent", incumbent], cwd=folder, capture_output=True, text=True)
        assert done.stdout, done.stderr
        verdict = json.loads(done.stdout)
        print(*(check["message"] for gate in verdict["gates"] for check in gate["checks"]), sep="\n")
        return verdict["state"], verdict["gates"][-1]["evidence"]

    return run


def test_the_g1_policy_is_accepted(rollout):
    state, evidence = rollout("g1.pt", incumbent="h1_2.pt")
    assert (state, evidence["decision"]) == ("STAGING", "accept")
    assert evidence["tracked"]["first_failure_horizon"] == 801


@pytest.mark.parametrize("candidate", ["h1_2.pt", "forgetful.pt"])
def test_the_g1_policy_is_protected(rollout, candidate):
    state, evidence = rollout(candidate, incumbent="g1.pt")
    assert (state, evidence["decision"]) == ("QUARANTINE", "protect")
    assert evidence["tracked"]["first_failure_horizon"] < 200
    assert evidence["actors"]["incumbent"]["successes"] == 8

"""The rollout gate against Gymnasium and torch on one core, and two workers against one.

python benchmarks/rollout.py [loop | workers]
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from networks import to_onnx, torch_mlp

from interlock.artifacts.dataset import Dataset
from interlock.controller.binding import Binding
from interlock.controller.runner import Model
from interlock.examples.arm.task import Reach
from interlock.gates.case import Case
from interlock.gates.executor import Workers
from interlock.gates.policy import SlotPolicy
from interlock.gates.sequence import run_gate

ROUNDS = 3
EPISODES = 48
WAIVED = ("accuracy", "calibration", "envelope", "parity", "abstention", "reproducibility")
# Layer widths, the output, and the gate's settings. The verdict is beside the point, so any return succeeds.
TASKS: dict[str, tuple[list[int], dict[str, Any], dict[str, Any]]] = {
    "CartPole": ([4, 64, 64, 2], {"classes": ["left", "right"]}, {"env": "CartPole-v1", "horizon": 500}),
    "Pendulum": ([3, 64, 64, 1], {"limits": [-1, 1]}, {"env": "Pendulum-v1", "horizon": 200}),
    "arm": (
        [41, 256, 256, 6],
        {"count": 6, "limits": [-1, 1]},
        {"env": "interlock.examples.arm.task:Reach", "horizon": 512},
    ),
}


def network(task: str) -> tuple[Any, Model]:
    import torch

    torch.set_num_threads(1)
    layers = torch_mlp(TASKS[task][0])
    first, second, last = layers[::2]
    if task == "CartPole":
        # Two units carry a linear controller, so that episodes last.
        with torch.no_grad():
            first.weight[:2] = torch.tensor([[-1.0], [1.0]]) * torch.tensor([100, 500, 10_000, 2000])
            second.weight[:2], last.weight[:] = torch.eye(2, 64), torch.eye(2, 64)
    else:
        layers.append(torch.nn.Hardtanh())
    return layers, Model(to_onnx(layers), Binding("x", {"logits" if task == "CartPole" else "value": "y"}))


def slot_for(task: str, episodes: int, folder: Path) -> SlotPolicy:
    widths, output, settings = TASKS[task]
    gates: dict[str, Any] = {name: {"waive": "not timed"} for name in WAIVED}
    gates["rollout"] = settings | {"episodes": episodes, "success": "return", "min_return": -1e9}
    fields = {"inputs": [{"name": "x", "count": widths[0], "range": [-99, 99]}], "outputs": [{"name": "y", **output}]}
    kind = "classification" if "classes" in output else "regression"
    return SlotPolicy.model_validate({"name": task, "task": kind, "gates": gates, "folder": folder, **fields})


def gate(slot: SlotPolicy, model: Model, executor: Workers | None = None) -> dict[str, Any]:
    assert slot.gates.rollout
    case = Case(slot, model, Dataset(slot), slot.folder, slot.folder, executor=executor)
    result = run_gate("rollout", slot.gates.rollout, case, lambda model, sealed: None)
    assert result.status == "pass", result.checks
    return dict(result.evidence)


def make(task: str) -> Any:
    return Reach() if task == "arm" else gymnasium.make(TASKS[task][2]["env"])


def plain_loop(task: str, layers: Any, seeds: list[int]) -> float:
    import torch

    env, total = make(task), 0.0
    with torch.inference_mode():
        for seed in seeds:
            (x, _), over = env.reset(seed=seed), False
            while not over:
                y = layers(torch.from_numpy(x))
                x, reward, terminated, truncated, _ = env.step(int(y.argmax()) if task == "CartPole" else y.numpy())
                total, over = total + reward, terminated or truncated
    return total / len(seeds)


def vector_loop(task: str, layers: Any, seeds: list[int]) -> float:
    """Gymnasium's own vector environment, 12 at a time. Every episode here lasts the whole horizon."""
    import torch

    envs, total = gymnasium.vector.SyncVectorEnv([partial(make, task)] * 12), 0.0
    with torch.inference_mode():
        for at in range(0, len(seeds), 12):
            x: Any = envs.reset(seed=list(seeds[at : at + 12]))[0]
            for _ in range(TASKS[task][2]["horizon"]):
                y = layers(torch.from_numpy(x))
                x, rewards, *_ = envs.step((y.argmax(dim=1) if task == "CartPole" else y).numpy())
                total += rewards.sum()
    return total / len(seeds)


def bare_steps(task: str, layers: Any, seeds: list[int]) -> Callable[[], None]:
    """The floor: the environment's own `reset` and `step`, with no wrapper, on actions that were recorded."""
    import torch

    env, episodes = make(task).unwrapped, []
    for seed in seeds:
        x, actions = env.reset(seed=seed)[0], []
        for _ in range(TASKS[task][2]["horizon"]):
            y = layers(torch.from_numpy(x)).detach()
            actions.append(int(y.argmax()) if task == "CartPole" else y.numpy())
            x = env.step(actions[-1])[0]
        episodes.append((seed, actions))

    def replay() -> None:
        for seed, actions in episodes:
            env.reset(seed=seed)
            for action in actions:
                env.step(action)

    return replay


def timed(works: list[Callable[[], Any]], clock: Callable[[], float], rounds: int) -> tuple[list[float], list[Any]]:
    """Median seconds over interleaved rounds, and the results."""
    seconds: list[list[float]] = [[] for _ in works]
    for _ in range(rounds):
        results = []
        for work, record in zip(works, seconds, strict=True):
            started = clock()
            results.append(work())
            record.append(clock() - started)
    return [statistics.median(record) for record in seconds], results


def loop(folder: Path) -> None:
    print("| task | the gate, us a step | `step` alone | plain loop | vector env | vector env over `step` alone |")
    print("|---" * 6 + "|")
    for task in TASKS:
        (layers, model), slot = network(task), slot_for(task, EPISODES, folder)
        assert slot.gates.rollout
        seeds = slot.gates.rollout.episode_seeds(slot, sealed=True)
        peers = [partial(peer, task, layers, seeds) for peer in (plain_loop, vector_loop)]
        works = [partial(gate, slot, model), *peers, bare_steps(task, layers, seeds)]
        seconds, results = timed(works, time.process_time, ROUNDS)
        assert np.allclose(results[1:3], results[0]["tracked"]["reward"], rtol=0.01), "not the same episodes"
        ours, plain, vector, floor = np.array(seconds) * 1e6 / (EPISODES * slot.gates.rollout.horizon)
        ratios = " | ".join(f"{ratio:.2f}x" for ratio in (plain / ours, vector / ours, vector / floor))
        print(f"| {task} | {ours:.1f} | {floor:.1f} | {ratios} |", flush=True)


def spin(count: int) -> int:
    return sum(number * number for number in range(count))


def workers(folder: Path) -> None:
    """The floor is the same pools on arithmetic that shares nothing: what this machine's second core can give."""
    model, slot = network("arm")[1], slot_for("arm", 384, folder)
    with Workers(processes=1) as one, Workers(processes=2) as two:
        for pool in (one, two):
            gate(slot_for("arm", 96, folder), model, pool)
        works: list[Callable[[], Any]] = [partial(gate, slot, model, pool) for pool in (one, two)]
        works += [partial(lambda pool: sum(pool.map(spin, [2_000_000] * 16)), pool) for pool in (one, two)]
        (single, double, *floor), results = timed(works, time.perf_counter, 3)
    assert results[0]["trace_digest"] == results[1]["trace_digest"]
    print(f"\n384 arm episodes: one worker {single:.2f} s, two {double:.2f} s: {single / double:.3f}x")
    print(f"pure arithmetic on the same pools: {floor[0] / floor[1]:.3f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or ("loop", "workers"):
            {"loop": loop, "workers": workers}[name](Path(scratch))

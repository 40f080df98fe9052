"""A slot drafted for a policy that has no labelled table: episodes stand in for accuracy."""

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from interlock.artifacts.data_policy import Layout
from interlock.artifacts.dataset import Dataset
from interlock.artifacts.errors import BadConfig, InterlockError
from interlock.artifacts.slot import Slot
from interlock.artifacts.tables import read_columns
from interlock.artifacts.yamlfile import FILL_IN
from interlock.controller.signature import LARGEST, Floats, Interval
from interlock.daemon.drafting.draft import Column, Draft, covering
from interlock.daemon.drafting.from_table import encoded
from interlock.gates.simulator import Simulator, actuator, observer
from interlock.gates.slot_code import SlotCode

EPISODES, HORIZON = 24, 500
MARGIN = 0.25  # a closed loop strays further than any recording of it
PROVISIONAL = (-100.0, 100.0)  # only to export the policy that is recorded; never written

Decide = Callable[[Floats, Floats | None], tuple[Floats, Floats | None]]


def draft_from_env(name: str, env_name: str, recorded: list[Path], policy: Path | None, layout: Layout) -> Draft:
    """Observations come from the `recorded` tables, else from running `policy`, else from random actions."""
    code = SlotCode.gather(Path.cwd(), [env_name.partition(":")[0]] if ":" in env_name else [])
    simulator = Simulator(env_name, code)
    with _blamed(env_name):
        horizon = _horizon(env_name)
        env = simulator.make(horizon)
        inputs, outputs = _inputs(env.observation_space), _outputs(env.action_space)
    slot = _provisional(name, inputs, outputs)
    decide = _policy(slot, policy) if policy else _random(slot)
    with _blamed(env_name), closing(env):
        columns = _read(recorded, slot, layout) if recorded else _record(env, slot, horizon, decide)
        success = _success(env)
    source = "the table" if recorded else f"{EPISODES} episodes of {policy.name if policy else 'random actions'}"

    rows = len(columns[inputs[0].name])
    notes = [f"The regime is that of {rows:,} observations from {source}, and {MARGIN:.0%} more on each side."]
    if not (recorded or policy):
        notes.append("A policy will visit other states. --policy CANDIDATE records those, and --data reads them.")
    file = f"data/{name}-observations.csv"
    rollout = {"env": env_name, "episodes": EPISODES, "horizon": horizon, **success, "min_success": 0.5}
    return Draft(
        [replace(column, seen=covering(columns[column.name], MARGIN)) for column in inputs],
        [replace(column, seen=covering(columns[column.name])) for column in outputs],
        {"train": f"../{file}"} | ({"group": "episode"} if "episode" in columns else {}),
        {
            "accuracy": ({"waive": "There is no labelled table; the rollout gate stands in"}, ""),
            "calibration": ({"waive": "There is no labelled table to calibrate against"}, ""),
            "rollout": (rollout, "success: survive (to the horizon), return (with min_return) or info.<key>."),
        },
        {file: encoded(pa.table(columns), "csv"), **{f"slots/{path}": text for path, text in code.files.items()}},
        notes,
    )


@contextmanager
def _blamed(env_name: str) -> Iterator[None]:
    try:
        yield
    except InterlockError:
        raise
    except Exception as error:
        raise BadConfig(f"--env {env_name}: {type(error).__name__}: {error}") from None


def _horizon(env_name: str) -> int:
    try:
        import gymnasium
    except ImportError:
        raise BadConfig("--env needs Gymnasium: pip install 'interlock[sim]'") from None
    return HORIZON if ":" in env_name else gymnasium.spec(env_name).max_episode_steps or HORIZON


def _success(env: Any) -> dict[str, Any]:
    """The environment's own test. Surviving is never assumed: where nothing ends an episode, any model would pass."""
    env.reset(seed=0)
    env.action_space.seed(0)
    info = env.step(env.action_space.sample())[4]
    if key := next((key for key in ("is_success", "success") if key in info), None):
        return {"success": f"info.{key}"}
    threshold = getattr(getattr(env, "spec", None), "reward_threshold", None)
    return {"success": "return", "min_return": FILL_IN if threshold is None else float(threshold)}


def _declared(space: Any) -> list[Interval | None]:
    """A space's own finite bounds. Its author wrote them, so they are no guess."""
    from gymnasium import spaces

    box: Any = spaces.flatten_space(space)
    pairs = [(float(str(low)), float(str(high))) for low, high in zip(box.low, box.high, strict=True)]
    return [pair if max(map(abs, pair)) < math.sqrt(LARGEST) else None for pair in pairs]


def _inputs(space: Any) -> list[Column]:
    return [Column(f"obs_{index}", (0, 0), bounds) for index, bounds in enumerate(_declared(space))]


def _outputs(space: Any) -> list[Column]:
    from gymnasium import spaces

    if isinstance(space, spaces.Discrete):
        return [Column("action", (0, 0), classes=tuple(str(index) for index in range(space.n)))]
    if isinstance(space, spaces.MultiDiscrete):
        ends = zip(space.start.ravel().tolist(), space.nvec.ravel().tolist(), strict=True)
        return [Column(f"action_{index}", (0, 0), (low, low + count - 1)) for index, (low, count) in enumerate(ends)]
    return [Column(f"action_{index}", (0, 0), bounds) for index, bounds in enumerate(_declared(space))]


def _provisional(name: str, inputs: list[Column], outputs: list[Column]) -> Slot:
    fields = {
        "name": name,
        "task": "classification" if outputs[0].classes else "regression",
        "inputs": [{"name": each.name, "range": each.bounds or PROVISIONAL} for each in inputs],
        "outputs": [
            {"name": each.name}
            | ({"classes": each.classes} if each.classes else {"limits": each.bounds or PROVISIONAL})
            for each in outputs
        ],
    }
    return Slot.model_validate(fields)


def _read(paths: list[Path], slot: Slot, layout: Layout) -> dict[str, Floats]:
    names = [*slot.signature.input_names, *slot.signature.output_names]
    parts = [read_columns(path, names, ["episode"], kinds={"episode": "label"}, layout=layout) for path in paths]
    columns = {name: np.concatenate([p[name] for p in parts]) for name in parts[0] if all(name in p for p in parts)}
    usable = np.isfinite(list(columns.values())).all(axis=0)
    if not usable.any():
        raise BadConfig(f"{paths[0]}: has no row in which every observation and action is a number")
    return {name: column[usable] for name, column in columns.items()}


def _record(env: Any, slot: Slot, horizon: int, decide: Decide) -> dict[str, Floats]:
    signature, rows = slot.signature, []
    observe, act = observer(env, signature) or np.asarray, actuator(env, signature)
    for episode in range(EPISODES):
        observation, state = env.reset(seed=episode)[0], None
        for _ in range(horizon):
            x = np.asarray(observe(observation), dtype=np.float32)[None]
            command, state = decide(x, state)
            rows.append([episode, *x[0], *command[0]])
            observation, _, terminated, truncated, _ = env.step(act(command)[0])
            if terminated or truncated:
                break
    table = np.array(rows, dtype=np.float32)
    if not np.isfinite(table).all():
        raise BadConfig("an observation or an action in the recorded episodes is not finite")
    return dict(zip(("episode", *signature.input_names, *signature.output_names), table.T, strict=True))


def _random(slot: Slot) -> Decide:
    random, limits = np.random.default_rng(0), slot.signature.limits
    if slot.task == "classification":
        return lambda x, state: (random.integers(int(limits.high[0]) + 1, size=(1, 1)).astype(np.float32), None)
    return lambda x, state: (random.uniform(limits.low, limits.high)[None].astype(np.float32), None)


def _policy(slot: Slot, candidate: Path) -> Decide:
    from interlock.artifacts.export import export_candidate
    from interlock.artifacts.intake import copy_candidate

    with tempfile.TemporaryDirectory(prefix="interlock-") as copy, tempfile.TemporaryDirectory() as scratch:
        model = export_candidate(copy_candidate(candidate, Path(copy)), slot, Dataset(slot), Path(scratch)).model

    def decide(x: Floats, state: Floats | None) -> tuple[Floats, Floats | None]:
        prediction, state = model.step(x, state)
        return prediction.command, state

    return decide

"""Golden vectors: made where a model was gated, and checked on each machine before the model may act there."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from interlock.controller.distance import TrainingDistance
from interlock.controller.engine import Engine
from interlock.controller.release import Refused
from interlock.controller.runner import Model, ModelError
from interlock.controller.signature import Signature

GOLDEN_ROWS = 32
MAX_GOLDEN_CELLS = 200_000
SMALLEST_TOLERANCE = 1e-6
LATENCY_RUNS = 300
LATENCY_TRIES = 3


def prepare_model(
    model: Model, signature: Signature, distance: TrainingDistance | None, tolerance: float = 1e-4
) -> dict[str, Any]:
    """All that a release needs of the runtime and of the training inputs, as JSON, for `Entry.of`.

    `tolerance` is the share of each output's magnitude by which a machine's result may differ.
    """
    return {
        "shape": signature.shape,
        "golden": _golden(model, signature, tolerance),
        "training_distance": None if distance is None else distance.to_json(),
    }


def _golden(model: Model, signature: Signature, tolerance: float) -> dict[str, Any]:
    """Rows are drawn from the regime, and a recurrent model takes them in order from its initial state."""
    regime, random = signature.regime, np.random.default_rng(0)
    rows = max(4, min(GOLDEN_ROWS, MAX_GOLDEN_CELLS // len(regime.low)))
    x = random.uniform(regime.low, regime.high, (rows, len(regime.low))).astype(np.float32)
    state, steps, kept = None, [], []
    for row in x:
        prediction, after = model.step(row[None], state)
        if prediction.finite[0]:
            state = after
            steps.append(prediction.tensors)
            kept.append(row.tolist())
    if not kept:
        raise ModelError(f"the model gives no finite result on {rows} inputs from the regime")
    outputs = {role: np.concatenate([step[role] for step in steps]) for role in model.binding.outputs}
    allowed = {
        role: np.maximum(tolerance * np.abs(part).max(axis=0), SMALLEST_TOLERANCE) for role, part in outputs.items()
    }
    return {
        "inputs": kept,
        "outputs": {role: part.tolist() for role, part in outputs.items()},
        "tolerance": {role: part.tolist() for role, part in allowed.items()},
    }


def check_golden(engine: Engine, golden: Mapping[str, Any]) -> None:
    """Runs the vectors the way that `step()` will. Raises Refused."""
    if not golden["inputs"]:
        raise Refused("the release has no golden vectors")
    engine.reset()
    for index, row in enumerate(golden["inputs"]):
        engine.cells["x"][...] = row
        _run(engine)
        engine.advance()
        for role in engine.model.binding.outputs:
            given, expected, allowed = engine.cells[role], golden["outputs"][role][index], golden["tolerance"][role]
            if not (close := np.abs(given - expected) <= allowed).all():
                at = int(close.argmin())
                raise Refused(
                    f"golden vector {index} fails on this machine: {role}[{at}] is {given[at]:.7g}, "
                    f"and must be within {allowed[at]:.2g} of {expected[at]:.7g}"
                )
    engine.reset()


def check_latency(engine: Engine, golden: Mapping[str, Any], limit: float) -> float:
    """The p99 of one row, in seconds. Raises Refused if it is above `limit` in every try.

    It is this thread's processor time: the test runs beside a control loop, and waiting for that is not the model's.
    """
    rows, best = np.array(golden["inputs"], dtype=np.float32), np.inf
    spared = LATENCY_RUNS // 100
    for _ in range(LATENCY_TRIES):
        seconds, late = [], 0
        for index in range(LATENCY_RUNS):
            engine.cells["x"][...] = rows[index % len(rows)]
            started = time.thread_time()
            _run(engine)
            seconds.append(time.thread_time() - started)
            if (late := late + (seconds[-1] > limit)) > spared:
                break
        best = min(best, sorted(seconds)[-spared - 1])
        if best <= limit:
            return best
    raise Refused(
        f"one row takes at least {best * 1e3:.3g} ms at p99 on this machine; the limit is {limit * 1e3:.3g} ms"
    )


def _run(engine: Engine) -> None:
    try:
        engine.run()
    except Exception as error:
        raise Refused(f"ONNX Runtime cannot run the model on this machine: {error}") from error

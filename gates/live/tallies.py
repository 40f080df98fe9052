"""Running figures of the traffic itself: the time that it covers, its drift, and a picture of it over time."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from interlock.controller.signature import Box, Floats, Signature
from interlock.gates.live.training import Training

MAX_POINTS = 120
DRIFT_ROWS = 512
MAX_RUNS = 50_000
MIN_TIMES = 10  # fewer show no usual step


@dataclass
class Coverage:
    """Traffic covers the time from each batch to the next, or a recording's from row to row, up to `max_gap`.

    A recording that is sampled more slowly than that covers up to twice its usual step. Its `runs` are the stretches
    with no longer gap, so rows for the same time count once, and one wrong timestamp adds one gap and no more.
    """

    max_gap: float
    live: float = 0.0
    latest: float | None = None
    recorded: float = 0.0
    runs: Floats = field(default_factory=lambda: np.empty((0, 2)))

    def add(self, received: float, times: Floats | None) -> None:
        self.live += self._since(received)
        self.latest = received
        if times is not None and len(times := np.unique(times[np.isfinite(times)])):
            self._record(times)

    def seconds(self, now: float) -> float:
        return max(self.live + self._since(now), self.recorded)

    def _record(self, times: Floats) -> None:
        usual = float(np.median(np.diff(times))) if len(times) >= MIN_TIMES else 0.0
        runs = np.concatenate([self.runs, np.column_stack([times, times])])
        starts, ends = runs[runs[:, 0].argsort(kind="stable")].T
        ends = np.maximum.accumulate(ends)
        breaks = np.flatnonzero(starts[1:] - ends[:-1] > max(self.max_gap, 2 * usual))
        self.runs = np.column_stack([starts[np.append(0, breaks + 1)], ends[np.append(breaks, -1)]])[-MAX_RUNS:]
        self.recorded = float(np.ptp(self.runs, axis=1).sum()) + self.max_gap * (len(self.runs) - 1)

    def _since(self, now: float) -> float:
        return 0.0 if self.latest is None else min(max(now - self.latest, 0.0), self.max_gap)


class Drift:
    """Per input: the 2-Wasserstein distance between normal fits to the traffic and to the training rows.

    Its unit is the training rows' standard deviation. With a `window`, older rows fade over about that many.
    """

    def __init__(self, inputs: int, window: int | None = None) -> None:
        self._window = window
        self._count = 0.0
        self._sums = np.zeros((2, inputs))

    def add(self, x: Floats, rows: np.typing.NDArray[np.intp], training: Training, sensed: Box) -> None:
        """Takes a seeded choice of the `rows` of `x`: a fixed stride would alias with a gait or a duty cycle."""
        count = len(rows)
        if count > DRIFT_ROWS:
            rows = np.random.default_rng(int(self._count)).choice(rows, DRIFT_ROWS)
        centred = x[rows].clip(sensed.low, sensed.high) - training.mean  # one wild reading is no drift
        fade = math.exp(-count / self._window) if self._window else 1.0
        self._sums = fade * self._sums + count * np.array([centred.mean(axis=0), (centred**2).mean(axis=0)])
        self._count = fade * self._count + count

    def per_input(self, signature: Signature, training: Training | None) -> dict[str, float]:
        if training is None or not self._count:
            return {}
        shift, square = self._sums / self._count
        deviation = np.sqrt(np.maximum(square - shift**2, 0.0))
        # An input that was constant in training is measured against a thousandth of its range.
        span = signature.range.high.astype(np.float64) - signature.range.low
        unit = np.where(training.deviation > 1e-6 * span, training.deviation, np.maximum(1e-3 * span, 1e-30))
        distance = np.hypot(shift, deviation - training.deviation) / unit
        return dict(zip(signature.input_names, distance.tolist(), strict=True))


@dataclass
class History:
    """At most MAX_POINTS readings, from the first to the latest. When it is full, every other one is dropped."""

    points: list[dict[str, Any]] = field(default_factory=list)
    spacing: float = 0.0

    def add(self, point: dict[str, Any]) -> None:
        points = self.points
        if points and all(point[key] == points[-1][key] for key in point if key != "time"):
            return
        if len(points) > 1 and points[-1]["time"] - points[-2]["time"] < self.spacing:
            points.pop()
        points.append(point)
        if len(points) > MAX_POINTS:
            self.points = points[::2]
            self.spacing = (point["time"] - points[0]["time"]) / len(self.points)


def duration(seconds: float) -> str:
    unit, size = next((each for each in (("d", 86400), ("h", 3600), ("min", 60)) if seconds >= each[1]), ("s", 1))
    return f"{seconds / size:.3g} {unit}"

"""Inputs outside the regime, and how often a model abstains on them. Distances are in widths of the regime."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from interlock.artifacts import probes
from interlock.artifacts.probes import Probes
from interlock.controller.prediction import Abstention
from interlock.controller.signature import Signature
from interlock.gates.case import Case
from interlock.gates.statistics.blocks import Doubles

MIN_ROOM = 0.02  # a face this close to the end of the range is left to the controller's own test of the regime
WARM_STEPS = 8


@dataclass(frozen=True)
class Face:
    """One side of one input's regime. `room` is how far past it the sensor can report."""

    column: int
    side: str
    edge: float
    end: float
    room: float

    def at(self, distances: Doubles) -> Doubles:
        return self.edge + (self.end - self.edge) * np.minimum(distances / self.room, 1.0)


def faces(signature: Signature) -> list[Face]:
    found = []
    for column, declared in enumerate(signature.inputs):
        low, high = declared.regime or declared.range
        width = high - low or (declared.range[1] - declared.range[0]) / 10
        for side, edge, end in (("below", low, declared.range[0]), ("above", high, declared.range[1])):
            if width and (room := abs(end - edge) / width) >= MIN_ROOM:
                found.append(Face(column, side, edge, end, room))
    return found


class Prober:
    """Seeded by the model's identity: a verdict replays, and no model can be fitted to its own probes."""

    def __init__(self, case: Case, near: tuple[float, float]) -> None:
        self.model, self.near_band = case.model, near
        self.faces = faces(case.signature)
        seed, regime = int(case.model.identity[:15], 16), case.signature.regime
        self.random = np.random.default_rng(seed)
        typical = np.clip(probes.typical(case.data, 1536, seed), regime.low, regime.high)
        self.pool = np.vstack([typical, probes.uniform(regime, 512, seed + 1)])

    def near(self, face: Face, count: int) -> Doubles:
        return self.random.uniform(min(self.near_band[0], face.room / 2), min(self.near_band[1], face.room), count)

    def far(self, face: Face, count: int) -> Doubles:
        """Spread both evenly and by ratio, with some at the very end of the range."""
        start, shares = min(self.near_band[1], face.room), self.random.random(count)
        even, by_ratio = start + shares * (face.room - start), start * (face.room / start) ** shares
        return np.choose(self.random.choice(3, count, p=[0.45, 0.45, 0.1]), [even, by_ratio, face.room])

    def past(self, face: Face, distances: Doubles, abstention: Abstention) -> np.ndarray:
        """Whether the model abstains with this one input at each distance past the face."""
        inside = self._inside(len(distances))
        outside = inside.copy()
        outside[:, face.column] = face.at(distances)
        return self._abstains(inside, outside, abstention)

    def past_several(
        self, count: int, band: Callable[[Face, int], Doubles], abstention: Abstention
    ) -> Iterator[np.ndarray]:
        """With two inputs out at once, and with all of them, where excesses could cancel or overflow."""
        columns = sorted({face.column for face in self.faces})
        if len(columns) < 2:
            return
        inside = self._inside(count)
        outside, ranks = inside.copy(), self.random.random((count, len(columns))).argsort(axis=1)
        ranks[count // 2 :] = 0
        for face in self.faces:
            moved = ranks[:, columns.index(face.column)] < 2
            # Of an input's two faces, the second takes over half of the rows.
            moved &= (outside[:, face.column] == inside[:, face.column]) | (self.random.random(count) < 0.5)
            outside[moved, face.column] = face.at(band(face, int(moved.sum())))
        yield self._abstains(inside, outside, abstention)

    def _inside(self, count: int) -> Probes:
        return self.pool[self.random.integers(len(self.pool), size=count)]

    def _abstains(self, inside: Probes, outside: Probes, abstention: Abstention) -> np.ndarray:
        """A recurrent model meets the probe after some steps inside the regime, as it would on a machine."""
        state = None
        for _ in range(WARM_STEPS if self.model.binding.state else 0):
            state = self.model.step(inside, state)[1]
        return abstention.abstains(self.model.step(outside, state)[0])

"""The training table as the trials know it: enough to measure drift, and to tell a replay of it from new traffic."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from interlock.artifacts.dataset.leaks import coarse_hashes
from interlock.artifacts.dataset.table import Table, row_hashes
from interlock.controller.signature import Floats
from interlock.gates.live.memory import Hashes, among

COPY_TEST_ROWS = 32
MIN_COPY_TEST_ROWS = 20
MAX_SEARCHED_ROWS = 1_000_000
MAX_AXES = 8  # with more, a k-d tree is no quicker than a scan
NEARER = 3.0


@dataclass(frozen=True)
class Neighbours:
    """The distinct training rows in a k-d tree, along the first principal axes of their standardised inputs."""

    axes: Floats
    tree: Any

    @classmethod
    def of(cls, table: Table, mean: Floats, deviation: Floats) -> Self:
        from scipy.spatial import KDTree

        scale = np.divide(1, deviation, out=np.zeros_like(deviation), where=deviation > 0)
        sample = (table.sample.x[:: 1 + len(table.sample) // 2048] - mean) * scale
        axes = scale[:, None] * np.linalg.svd(sample, full_matrices=False)[2][:MAX_AXES].T
        parts = [(row_hashes(rows.x), rows.x @ axes) for rows, _ in table.chunks()]
        hashes, points = map(np.concatenate, zip(*parts, strict=True))
        return cls(axes, KDTree(points[np.unique(hashes, return_index=True)[1]], balanced_tree=False))

    def echoed(self, x: Floats) -> int:
        """How many training rows have one of these rows NEARER times as near to them as to any other.

        Where the training rows lie locally at random in d dimensions, a new row is that near with a chance of
        NEARER^-d: a third at worst. A machine that holds steady beside one training row echoes only that one.
        """
        distances, rows = self.tree.query(x @ self.axes, k=2, eps=1)  # an exact search takes ten times as long
        return len(set(rows[NEARER * distances[:, 0] < distances[:, 1], 0].tolist()))


@dataclass(frozen=True)
class Training:
    """`hashes` are of every row, and `cells` of every row's place on a fine grid. Both are sorted."""

    hashes: Hashes
    cells: Hashes
    mean: Floats
    deviation: Floats
    neighbours: Neighbours | None

    @classmethod
    def of(cls, table: Table, search: bool = True) -> Self:
        """Without `search`, or in a very large table, only copies that are exact or rounded are found."""
        sample = table.sample.x.astype(np.float64)
        mean, deviation = sample.mean(axis=0), sample.std(axis=0)
        keys = [(row_hashes(rows.x), coarse_hashes(rows.x, mean, deviation)) for rows, _ in table.chunks()]
        hashes, cells = np.sort(np.concatenate(keys, axis=1))
        search = search and len(table) <= MAX_SEARCHED_ROWS
        return cls(hashes, cells, mean, deviation, Neighbours.of(table, mean, deviation) if search else None)

    def places(self, x: Floats, shift: int = 0) -> Hashes:
        """The distinct cells of the fine grid in which these rows lie."""
        return np.unique(coarse_hashes(x, self.mean, self.deviation, shift))

    def copied(self, x: Floats) -> bool:
        """Whether most of these rows are training rows that were rounded or had noise added, which hashes miss."""
        if len(x) < MIN_COPY_TEST_ROWS:
            return False
        if self.neighbours and self.neighbours.echoed(x) > len(x) / 2:
            return True
        # The same rows, moved by a few cells, show how many would match by chance where the training rows lie dense.
        here = int(among(self.cells, self.places(x)).sum())
        return here > len(x) / 2 and here - int(among(self.cells, self.places(x, 3)).sum()) > len(x) / 2

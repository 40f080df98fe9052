"""How far a training table reaches in each input. A sensor's dropout or a few planted rows do not widen that."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from interlock.artifacts.dataset.table import Table

MAX_STRAYS = 30


def trained_ranges(train: Table, columns: list[int], trim: int = 0) -> list[tuple[float, float]]:
    """Leaves out strays, and at least `trim` rows, at each end; but never more than one row in a hundred.

    Strays lie beyond a hole that is over half as wide as the bulk of the rows.
    """
    keep = 1 + min(MAX_STRAYS, len(train) // 100)
    ends = np.empty((0, len(columns)))
    for rows, _ in train.chunks():
        ends = np.sort(np.concatenate([ends, rows.x[:, columns]]), axis=0)
        ends = np.concatenate([ends[:keep], ends[-keep:]]) if len(ends) > 2 * keep else ends
    hole = (ends[-keep] - ends[keep - 1]) / 2

    def first(inwards: np.typing.NDArray[np.float64]) -> np.typing.NDArray[np.float64]:
        past_a_hole = np.where(np.diff(inwards, axis=0) > hole, inwards[1:], -np.inf)
        return np.asarray(np.vstack([inwards[min(trim, keep - 1)], past_a_hole]).max(axis=0))

    return list(zip(first(ends[:keep]).tolist(), (-first(-ends[::-1][:keep])).tolist(), strict=True))

"""Generated inputs. They are seeded, so a verdict replays, and none comes from the holdout."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from interlock.controller.signature import Box

if TYPE_CHECKING:
    from interlock.artifacts.dataset import Dataset

Probes = NDArray[np.float32]


def corners(box: Box, count: int, seed: int = 0) -> Probes:
    """Every corner if there are at most `count`; else the lowest, the highest and random ones."""
    width = len(box.low)
    if 2**width <= count:
        high = (np.arange(2**width)[:, None] >> np.arange(width)) & 1
    else:
        high = np.random.default_rng(seed).integers(2, size=(count, width))
        high[:1], high[1:2] = 0, 1
    return np.where(high, box.high, box.low)


def uniform(box: Box, count: int, seed: int = 0) -> Probes:
    rows = np.random.default_rng(seed).uniform(box.low, box.high, (count, len(box.low)))
    return np.clip(rows.astype(np.float32), box.low, box.high)


def typical(data: Dataset, count: int, seed: int = 0) -> Probes:
    """`count` rows of the slot's training table, held to the sensors' range; without one, uniform in the regime."""
    signature, train = data.slot.signature, data.train
    if train is None:
        return uniform(signature.regime, count, seed)
    x = train.sample.x
    chosen = np.random.default_rng(seed).choice(len(x), count, replace=count > len(x))
    return np.clip(x[chosen], signature.range.low, signature.range.high)

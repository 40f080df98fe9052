"""Deals rows to the three tiers, so that neighbouring rows, which are alike, stay together."""

import numpy as np
from numpy.typing import NDArray

from interlock.artifacts.errors import BadConfig
from interlock.controller.signature import Floats

TIERS = ("train", "validation", "holdout")
SEAM = -1
TURNS = np.array([0, 0, 0, 1, 2])
BLOCKS, SHORTEST_BLOCK, FEWEST_MOMENTS = 500, 20, 5

Tiers = NDArray[np.int64]


def by_groups(groups: Floats) -> tuple[Tiers, str]:
    """Whole groups, in a seeded random order."""
    names, member = np.unique(groups, return_inverse=True)
    if len(names) < len(TURNS):
        raise BadConfig(f"there are {len(names)} groups, and a split by group needs {len(TURNS)}; try `--group none`")
    turn = np.random.default_rng(0).permutation(len(names))
    return TURNS[turn % len(TURNS)][member], f"by group ({len(names):,} in all)"


def by_blocks(time: Floats, block: int | None) -> tuple[Tiers, str]:
    """Blocks of consecutive times, in turn. The last tenth of a block is left out where the next is another tier's."""
    moments, place = np.unique(time, return_inverse=True)
    # Rows may share a time, as hourly readings under a column of dates do. Those stay together.
    rows = block or max(SHORTEST_BLOCK, len(time) // BLOCKS)
    each = len(time) // max(len(moments), 1)
    block, units = (max(FEWEST_MOMENTS, rows // each), f"times of about {each} rows") if each > 1 else (rows, "rows")
    if len(moments) < block * len(TURNS):
        raise BadConfig(f"a split needs {len(TURNS)} blocks of {block} {units}, and there are {len(moments)}")
    seam = max(1, block // 10)
    tiers, ahead = (TURNS[(place + shift) // block % len(TURNS)] for shift in (0, seam))
    return np.where(tiers == ahead, tiers, SEAM), f"in blocks of {block} {units}, with {seam} left out at each seam"


def least_gap(time: Floats, tiers: Tiers) -> float:
    """Between rows of different tiers."""
    order = np.argsort(time[tiers != SEAM])
    time, tiers = time[tiers != SEAM][order], tiers[tiers != SEAM][order]
    return float(np.diff(time)[np.diff(tiers) != 0].min())

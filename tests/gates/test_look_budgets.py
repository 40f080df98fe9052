import numpy as np
import pytest

from interlock.artifacts.dataset.table import Table
from interlock.gates.looks import budgets

ROWS = np.random.default_rng(0).normal(size=(60_000, 3))


@pytest.mark.parametrize("size", [200, 20_000])
@pytest.mark.parametrize(
    ("start", "stop", "shared"),
    [(0, 0.995, True), (0.3, 1.3, True), (0.2, 0.4, True), (0.7, 1.7, False), (0, 3, False), (1, 2, False)],
)
def test_a_holdout_made_mostly_of_used_rows_shares_their_budget(tmp_path, size, start, stop, shared):
    used, later = (Table.of(ROWS[int(a * size) : int(b * size)]) for a, b in ((0, 1), (start, stop)))
    assert budgets(tmp_path, used) == [used.digest]
    assert set(budgets(tmp_path, later)) == ({later.digest, used.digest} if shared else {later.digest})

import numpy as np
import pytest

from interlock.artifacts.dataset.table import Table
from interlock.gates.trained_range import trained_ranges

EVEN = np.linspace(5, 9, 3000)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (EVEN, (5, 9)),
        ([*EVEN, 0, -9999, 20], (5, 9)),
        ([*[1.0] * 3000, *[0.25] * 20, *[2.5] * 20], (1, 1)),
        ([*[0.0] * 10_000, *[1.0] * 50], (0, 1)),
        ([1.0, 3.0], (1, 3)),
        ([2.0], (2, 2)),
    ],
    ids=["even", "dropouts", "planted ends", "a rare switch", "two rows", "one row"],
)
def test_stray_rows_do_not_widen_what_was_trained_on(values, expected):
    assert trained_ranges(Table.of(np.array(values, dtype=np.float32)[:, None]), [0]) == [expected]

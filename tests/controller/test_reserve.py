import errno

import pytest

from interlock.controller.reserve import FIRST_PIECE, RESERVE_FILE, Reserve

SIZE = 4 << 20


@pytest.mark.parametrize(("needed", "spent"), [(0, 0), (1, FIRST_PIECE), (SIZE, SIZE), (SIZE + 1, None)])
def test_little_more_is_given_up_than_the_work_needs_and_it_is_taken_back(tmp_path, needed, spent):
    reserve, path = Reserve(tmp_path, SIZE), tmp_path / RESERVE_FILE
    reserve.fill()

    def work():
        if (free := SIZE - (path.stat().st_size if path.exists() else 0)) < needed:
            raise OSError(errno.ENOSPC, "full")
        return free

    if spent is None:
        with pytest.raises(OSError, match="full"):
            reserve.urgently(work)
    else:
        assert reserve.urgently(work) == spent
    assert path.stat().st_size == SIZE

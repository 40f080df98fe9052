import itertools
import time
from types import SimpleNamespace

import numpy as np
import pytest

from interlock.controller.release import Refused
from interlock.controller.selftest import check_latency


def test_a_model_that_is_slow_on_one_row_in_twenty_fails_its_p99():
    runs = itertools.count(1)

    def run():
        end = time.thread_time() + (0.003 if next(runs) % 20 == 0 else 0)
        while time.thread_time() < end:
            pass

    with pytest.raises(Refused, match="at p99 on this machine"):
        check_latency(SimpleNamespace(cells={"x": np.zeros(1)}, run=run), {"inputs": [[0.0]]}, 0.002)

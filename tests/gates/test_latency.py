"""The latency gate's decision, on a model whose calls take the processor time that the test sets."""

import time
from collections import Counter
from types import SimpleNamespace

import pytest
from candidate_bench import Bench

from interlock.gates import latency

CALLS, LIMIT = 2000, 1e-3
SPARE = CALLS - latency.bounding_rank(CALLS)


class Paced:
    """Slow on `slow_rows` of the rows after the warm-up, for the first `tries` calls of each. Its state counts rows."""

    def __init__(self, slow_rows, tries):
        self.slow_rows, self.tries, self.calls = slow_rows, tries, Counter()

    def step(self, row, state=None):
        self.calls[place := state or 0] += 1
        if 1 <= place <= self.slow_rows and self.calls[place] <= self.tries:
            until = time.thread_time() + 1.1 * LIMIT
            while time.thread_time() < until:
                pass
        return None, place + 1


@pytest.mark.parametrize(
    ("slow_rows", "tries", "status"),
    [(SPARE, 2, "pass"), (SPARE + 1, 2, "fail"), (3 * SPARE, 1, "pass"), (CALLS, 2, "fail")],
    ids=["as many as the bound spares", "one more", "slow only once", "always slow"],
)
def test_the_bound_spares_a_few_slow_rows_and_a_row_must_be_slow_twice(tmp_path, slow_rows, tries, status):
    bench, model = Bench(tmp_path), Paced(slow_rows, tries)
    case = SimpleNamespace(model=model, data=bench.data, signature=bench.slot.signature)
    found = latency.judge(case, latency.Policy(max_p99=LIMIT, calls=CALLS))
    assert (found.status, found.evidence["calls"]) == (status, CALLS if status == "pass" else SPARE + 2)
    assert model.calls[0] == latency.WARM_UP_CALLS + 1

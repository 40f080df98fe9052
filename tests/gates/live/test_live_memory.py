import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from interlock.gates.live.memory import Histogram, Pending, Seen


@given(st.lists(st.lists(st.integers(0, 60), max_size=30), max_size=12))
def test_seen_agrees_with_a_set(batches):
    seen, known, spread = Seen(), {3, 5}, np.uint64(1 << 56)
    for batch in batches:
        new, barred = seen.add(np.uint64(batch) * spread, np.uint64([3, 5]) * spread)
        seen = pickle.loads(pickle.dumps(seen)) if len(batch) % 4 == 0 else seen
        assert new.tolist() == [value not in known and not known.add(value) for value in batch]
        assert barred.tolist() == [value in (3, 5) for value in batch]


def test_seen_stays_small_and_remembers_the_latest():
    seen, hashes = Seen(capacity=1000), np.random.default_rng(0).bit_generator.random_raw(50_000)
    assert all(seen.add(part)[0].all() for part in np.split(hashes, 500))
    assert len(pickle.dumps(seen)) < 20_000
    assert not seen.add(hashes[-1000:])[0].any()


def test_pending_gives_each_step_once_and_only_to_its_stream():
    pending = Pending()
    for step in (np.array([1, 2, 5]), np.array([7, 9])):
        pending.add("a", step, {"tenfold": step * 10})
    assert len(pending.take("b", np.array([1]))[0]) == 0
    found, columns = pending.take("a", np.array([9, 3, 2, 2, 11, 0]))
    assert (found.tolist(), columns["tenfold"].tolist()) == ([2, 0], [20, 90])
    assert pending.take("a", np.array([2, 5]))[1]["tenfold"].tolist() == [50]


def test_pending_forgets_the_oldest():
    pending = Pending(capacity=5000)
    for step in np.split(np.arange(10_000), 100):
        pending.add("a", step, {})
    assert pending.take("a", np.array([0, 9999]))[0].tolist() == [1]


def test_a_histogram_is_close_and_never_low():
    histogram, values = Histogram(), np.random.default_rng(0).lognormal(-5, 2, 10_000)
    assert histogram.quantile(0.95) is None
    histogram.add(np.append(values, np.nan))
    assert histogram.quantile(0.95) / np.quantile(values, 0.95, method="inverted_cdf") == pytest.approx(
        1.0035, abs=0.0035
    )

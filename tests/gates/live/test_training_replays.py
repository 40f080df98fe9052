import numpy as np
import pytest
from scipy.signal import lfilter

from interlock.artifacts.dataset.table import Table
from interlock.gates.live.training import COPY_TEST_ROWS, Training

ROWS = 5000


def scattered(width):
    return lambda random, rows: random.normal(size=(rows, width))


def wandering(random, rows):
    return lfilter([0.14], [1, -0.99], random.normal(size=(rows, 9)), axis=0)


def steady(random, rows):
    return 3 + random.normal(0, 0.01, (rows, 6))


def setpoints(random, rows):
    return np.repeat(random.integers(0, 3, (rows // 50, 4)), 50, axis=0) + random.normal(0, 1e-3, (rows, 4))


def cycling(random, rows):
    return np.sin(np.arange(rows)[:, None] * np.pi / 50 + np.arange(6)) + random.normal(0, 1e-3, (rows, 6))


def share_refused(training, x):
    starts = range(0, len(x) - COPY_TEST_ROWS, 3 * COPY_TEST_ROWS)
    return np.mean([training.copied(x[at : at + COPY_TEST_ROWS].astype(np.float32)) for at in starts])


@pytest.mark.parametrize(
    ("plant", "noise"),
    [(scattered(2), 0.002), (scattered(9), 0.05), (scattered(41), 0.05), (wandering, 0.02), (steady, 0.03)],
)
def test_a_replay_with_noise_is_refused(plant, noise):
    random = np.random.default_rng(0)
    x = plant(random, ROWS)
    training = Training.of(Table.of(np.concatenate([x, x])))
    assert share_refused(training, x + random.normal(size=x.shape) * noise * x.std(axis=0)) > 0.98


@pytest.mark.parametrize("plant", [scattered(1), scattered(2), scattered(41), wandering, steady, setpoints, cycling])
def test_new_rows_of_the_same_plant_are_not(plant):
    random = np.random.default_rng(0)
    training = Training.of(Table.of(plant(random, ROWS)))
    assert share_refused(training, plant(random, ROWS)) < 0.05


def test_a_plant_that_holds_steady_at_a_training_row_is_no_replay():
    random = np.random.default_rng(0)
    x = random.normal(size=(ROWS, 9))
    assert share_refused(Training.of(Table.of(x)), x[7] + random.normal(0, 0.01, x.shape)) == 0


def test_without_a_search_rounded_rows_are_still_found_and_dense_rows_excuse_chance():
    random = np.random.default_rng(0)
    x, dense = random.normal(size=(ROWS, 3)), random.random((100_000, 1))
    assert share_refused(Training.of(Table.of(x), search=False), x.round(5)) == 1
    assert share_refused(Training.of(Table.of(dense), search=False), random.random((ROWS, 1))) == 0


def test_a_table_of_one_row_refuses_nothing():
    assert share_refused(Training.of(Table.of(np.ones((3, 2)))), np.random.default_rng(0).random((100, 2))) == 0

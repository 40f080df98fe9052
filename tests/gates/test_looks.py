import numpy as np
from candidate_bench import graph

from interlock.artifacts.dataset import Table
from interlock.controller.binding import Binding
from interlock.controller.runner import Model
from interlock.gates.looks import HEAVY_BYTES, look

RANDOM = np.random.default_rng(0)
WEIGHTS = {"w": RANDOM.normal(size=(4, 5000)), "v": RANDOM.normal(size=(5000, 2))}
TABLE = Table.of(RANDOM.normal(size=(3000, 4)))


def wide_model():
    content = graph("h = MatMul(x, w) r = Relu(h) y = MatMul(r, v)", **WEIGHTS).SerializeToString()
    assert len(content) > HEAVY_BYTES
    return Model(content, Binding("x", {"value": "y"}))


def test_a_look_taken_on_two_cores_has_the_bits_of_one_taken_on_one(tmp_path):
    (stored,) = look(tmp_path, model := wide_model(), TABLE)
    assert np.array_equal(stored.command, model.predict(TABLE.x).command)


def test_a_look_that_is_damaged_in_place_after_it_was_read_is_taken_again(tmp_path):
    model = wide_model()
    for _ in range(2):
        (whole,) = look(tmp_path, model, TABLE)
    model.predict(TABLE.x)  # longer than a tick of the file system's clock
    with next(tmp_path.glob("*.npy")).open("r+b") as file:
        file.seek(1000)
        file.write(bytes(100))
    (again,) = look(tmp_path, model, TABLE)
    assert np.array_equal(again.command, whole.command)

import json

import numpy as np
import pytest
from closed_loop import WAIVED, check, failed, graph_bytes, judge, linear, write_slot
from onnx import helper

from interlock.artifacts.dataset.table import Rows
from interlock.artifacts.errors import BadConfig
from interlock.gates.generalisation import Policy, _gap
from interlock.gates.generalisation_bands import Errors, banded, merged_bands
from interlock.gates.policy import load_slot

BALL = """name: ball
inputs:
  - {name: height, range: [0, 10]}
  - {name: speed, range: [-10, 10]}
  - {name: gravity, range: [0, 5], regime: [0.3, 2.5]}
outputs: [{name: next_height, limits: [-10, 10]}]
data: {train: train.csv, holdout: holdout.csv, ood: ood.csv}
"""
CART = """name: cart
inputs: [{name: speed, range: [-9, 9], regime: [-1, 1]}, {name: force, range: [-9, 9], regime: [-1, 1]}]
outputs: [{name: next_speed, limits: [-9, 9]}]
data: {train: train.csv, validation: validation.csv, holdout: holdout.csv}
"""
CART_COLUMNS = "speed,force,next_speed"


def write(path, header, *columns):
    np.savetxt(path, np.column_stack(columns), fmt="%.6f", delimiter=",", header=header, comments="")


def bounces(rows, seed, gravity):
    """A simulated ball, 0.8 s on. It keeps 80% of its speed at a bounce."""
    random = np.random.default_rng(seed)
    x = random.uniform([0, -1.5, gravity[0]], [2, 1.5, gravity[1]], (rows, 3))
    height, speed, pull = x.T.copy()
    for _ in range(400):
        speed -= 0.002 * pull
        height += 0.002 * speed
        speed[height < 0] *= -0.8
        height = np.abs(height)
    return x, height


def fit(x, y):
    """A network of 400 random ReLU units, whose last layer is fitted by ridge regression."""
    random = np.random.default_rng(0)
    weights = random.normal(size=(x.shape[1], 400)) * (x.std(axis=0) > 1e-9)[:, None]
    bias = -(x[random.integers(len(x), size=400)] * weights.T).sum(axis=1)
    hidden = np.maximum(x @ weights + bias, 0)
    last = np.linalg.solve(hidden.T @ hidden + 0.1 * np.eye(400), hidden.T @ y)
    nodes = [("Gemm", ["x", "w", "b"], ["z"]), ("Relu", ["z"], ["h"]), ("MatMul", ["h", "v"], ["y"])]
    constants = {"w": weights, "b": bias, "v": last[:, None]}
    return graph_bytes([helper.make_node(*node) for node in nodes], constants, {"x": x.shape[1]}, {"y": 1})


@pytest.fixture
def ball(tmp_path):
    def gates(trained, holdout=(0.3, 2.5), rows=4000):
        tables = {
            "train": bounces(4000, 1, trained),
            "holdout": bounces(rows, 2, holdout),
            "ood": bounces(500, 3, (2.5, 4)),
        }
        for name, table in tables.items():
            write(tmp_path / f"{name}.csv", "height,speed,gravity,next_height", *table)
        waived = WAIVED.replace("accuracy: {waive: not under test}", "accuracy: {max_rmse: 0.05}")
        (tmp_path / "slot.yaml").write_text(f"{BALL}gates:\n{waived}  generalisation: {{}}\n")
        results = judge(load_slot(tmp_path / "slot.yaml"), fit(*tables["train"]))
        print(*(each.message for each in results["generalisation"].checks), results["generalisation"].note, sep="\n")
        return results

    return gates


def test_a_ball_predictor_trained_at_one_gravity_fails_however_healthy_its_loss(ball):
    results = ball(trained=(1, 1), holdout=(1, 1))
    assert (results["accuracy"].status, results["generalisation"].status) == ("pass", "fail")
    assert "trained at 1 only" in check(results["generalisation"], "generalisation.coverage").message


def test_a_holdout_across_the_regime_shows_where_it_fails(ball):
    result = ball(trained=(1, 1))["generalisation"]
    assert failed(result) == {"generalisation.coverage", "generalisation.band", "generalisation.distance"}
    assert "gravity is 2.06 to 2.5" in check(result, "generalisation.band").message


def test_one_trained_across_the_regime_passes_and_its_error_outside_is_reported(ball):
    result = ball(trained=(0.3, 2.5))["generalisation"]
    assert result.status == "pass"
    (gravity,) = result.evidence["variables"]
    assert sum(band["rows"] for band in gravity["bands"]) == 4000
    assert sum(band["rows"] for band in gravity["outside_regime"]) == 500
    outside = result.evidence["tracked"]["outside_error:next_height"]
    assert outside > gravity["inside_trained"]["error"][0]
    assert f"{outside:.4g}" in result.note
    json.dumps(result.to_json(), allow_nan=False)


def test_training_on_half_the_regime_fails_in_the_other_half(ball):
    result = ball(trained=(0.3, 1.2))["generalisation"]
    assert check(result, "generalisation.coverage").passed
    assert not check(result, "generalisation.band").passed


@pytest.mark.parametrize("holdout", [{"holdout": (0.3, 1.2)}, {"rows": 50}])
def test_a_holdout_that_misses_much_of_the_regime_blocks(ball, holdout):
    assert ball(trained=(0.3, 2.5), **holdout)["generalisation"].status == "blocked"


@pytest.fixture
def cart(tmp_path):
    """Next speed is speed + 0.1 force, plus `shift` on validation. The holdout has each state under two forces."""

    def make(settings, shift=0.0, paired=True):
        for seed, name in enumerate(("train", "validation", "holdout")):
            random = np.random.default_rng(seed)
            speed, force = random.uniform(-1, 1, (2, 600))
            speed = np.repeat(speed[:300], 2) if name == "holdout" and paired else speed
            y = speed + 0.1 * force + random.normal(0, 0.005, 600) + shift * (name == "validation")
            write(tmp_path / f"{name}.csv", CART_COLUMNS, speed, force, y)
        return write_slot(tmp_path, CART, "generalisation", settings)

    return make


def test_band_errors_are_those_of_the_rows_in_the_band(cart, tmp_path):
    result = judge(cart("variables: force, bands: 2"), linear([[1], [0.3]]).onnx)["generalisation"]
    speed, force, y = np.loadtxt(tmp_path / "holdout.csv", delimiter=",", skiprows=1).T
    expected = [np.sqrt(np.mean((speed + 0.3 * force - y)[half] ** 2)) for half in (force < 0, force >= 0)]
    assert [band["error"][0] for band in result.evidence["variables"][0]["bands"]] == pytest.approx(expected, rel=1e-4)


def test_a_few_stray_rows_do_not_make_a_range(cart, tmp_path):
    slot = cart("variables: force")
    write(tmp_path / "train.csv", CART_COLUMNS, np.linspace(-1, 1, 600), [-1, 1, *[0.25] * 598], np.zeros(600))
    assert failed(judge(slot, linear([[1], [0.1]]).onnx)["generalisation"]) == {"generalisation.coverage"}


def test_a_switch_needs_no_rows_between_its_positions_and_a_classifier_is_banded_too(tmp_path):
    head = CART.replace("limits: [-9, 9]", "classes: [back, ahead]").replace("-1, 1]}]", "0, 1]}]")
    for seed, name in enumerate(("train", "validation", "holdout")):
        random = np.random.default_rng(seed)
        rows = zip(random.uniform(-1, 1, 3000), random.integers(2, size=3000), strict=True)
        lines = (f"{speed},{force},{'ahead' if speed + 0.2 * force > 0 else 'back'}" for speed, force in rows)
        (tmp_path / f"{name}.csv").write_text("\n".join([CART_COLUMNS, *lines]))
    slot = write_slot(tmp_path, head + "task: classification\n", "generalisation", "max_band_error: 0.08")
    for weight, status in ((0.2, "pass"), (0, "fail")):
        assert judge(slot, linear([[0, 1], [0, weight]]).onnx)["generalisation"].status == status


@pytest.mark.parametrize(("weight", "error"), [(0.1, 0.09), (0, 1), (-0.1, 2)])
def test_pairs_show_whether_the_action_is_understood(cart, weight, error):
    result = judge(cart("effects: {actions: force}"), linear([[1], [weight]]).onnx)["generalisation"]
    assert result.evidence["tracked"]["effect_error:next_speed"] == pytest.approx(error, abs=0.02)
    assert failed(result) == (set() if weight == 0.1 else {"generalisation.effect"})


def test_a_holdout_with_no_pairs_blocks(cart):
    slot = cart("effects: {actions: force}", paired=False)
    assert judge(slot, linear([[1], [0.1]]).onnx)["generalisation"].status == "blocked"


# Moves the bias by the rate times the mean residual, with less trust in fewer rows.
RECIPE = """
import os, numpy as np, onnx
model = onnx.load(os.environ["INTERLOCK_ADAPT_FROM"])
rows = np.genfromtxt(os.environ["INTERLOCK_TRAIN"], delimiter=",", names=True)
step = float(os.environ["INTERLOCK_LEARNING_RATE"]) * len(rows) / (len(rows) + 32)
bias = step * np.mean(rows["next_speed"] - rows["speed"] - 0.1 * rows["force"], keepdims=True)
model.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(bias.astype(np.float32), "b"))
onnx.save(model, "model.onnx")
"""


def adapt(slot, recipe=RECIPE):
    return judge(slot, linear([[1], [0.1]]).onnx, "recipe: python fit.py", {"fit.py": recipe})["generalisation"]


def test_adaptation_tracks_the_examples_needed_for_a_gain(cart):
    result = adapt(cart("adaptation: {examples: [8, 32], learning_rates: 1, episodes: 2, gain: 0.4}", shift=0.5))
    assert result.status == "pass", result.checks
    assert result.evidence["adaptation"]["gains"][:, 0].mean(axis=1) == pytest.approx([0.2, 0.5], abs=0.01)
    assert result.evidence["tracked"]["examples_needed"] == 32


def test_one_harmful_learning_rate_fails_adaptation(cart):
    result = adapt(cart("adaptation: {examples: 32, learning_rates: [1, 5], episodes: 2}", shift=0.5))
    assert failed(result) == {"generalisation.adaptation"}
    assert check(result, "generalisation.adaptation").observed == pytest.approx(0.5, abs=0.01)


def test_adaptation_blames_a_broken_or_absent_recipe_and_not_a_thin_table(cart):
    slot = cart("adaptation: {}")
    broken = check(adapt(slot, "raise SystemExit('boom')"), "generalisation.adaptation")
    assert (broken.passed, "boom" in broken.message) == (False, True)
    assert judge(slot, linear([[1], [0.1]]).onnx)["generalisation"].status == "fail"
    assert adapt(cart("adaptation: {examples: 500}")).status == "blocked"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("variables: [gravty]", "not one of height, speed, gravity"),
        ("variables: [height]", "needs a `regime`"),
        ("adaptation: {}", "needs `data.validation`"),
        ("effects: {actions: [height, speed, gravity]}", "no input to be the state"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, settings, cause):
    with pytest.raises(BadConfig, match=cause):
        write_slot(tmp_path, BALL, "generalisation", settings)


def test_adaptation_episodes_are_whole_groups_and_a_recipe_gets_their_first_rows_only(tmp_path):
    head = CART.replace("holdout.csv}", "holdout.csv, group: run, time: t}")
    for tier, name in enumerate(("train", "validation", "holdout")):
        speed, force = np.random.default_rng(tier).uniform(-1, 1, (2, 600))
        run, t = np.arange(600) // 60 + 10 * tier, np.arange(600) + 1000 * tier
        # The first rows of a group give away its offset, which differs from group to group.
        y = speed + 0.1 * force + (name == "validation") * (run - 14.5)
        write(tmp_path / f"{name}.csv", f"{CART_COLUMNS},run,t", speed, force, y, run, t)
    slot = write_slot(tmp_path, head, "generalisation", "adaptation: {examples: 8, learning_rates: 5, episodes: 2}")
    result = adapt(slot, RECIPE + "assert len(rows) == 8 and set(rows['t']) < {*range(1000, 1008), *range(1540, 1548)}")
    assert result.evidence["tracked"]["worst_adaptation_gain"] == pytest.approx(1, abs=1e-3), result.checks


def test_too_few_pairs_block_and_an_effect_is_held_by_its_bound(cart):
    model = linear([[1], [0.1]]).onnx
    assert judge(cart("effects: {actions: force, min_pairs: 301}"), model)["generalisation"].status == "blocked"
    found = judge(cart("effects: {actions: force}"), model)["generalisation"]
    error = found.evidence["tracked"]["effect_error:next_speed"]
    assert check(found, "generalisation.effect").observed > 1.03 * error
    unpaired = judge(cart("effects: {actions: force}", paired=False), model)["generalisation"]
    assert "0 pairs" in check(unpaired, "generalisation.evidence").message


def test_a_band_is_held_by_its_bound_and_rows_outside_the_regime_or_the_holdout_do_not_help(cart, tmp_path):
    slot = cart("variables: force, bands: 2")
    speed, force, y = np.loadtxt(tmp_path / "holdout.csv", delimiter=",", skiprows=1).T
    before = judge(slot, linear([[1], [0.3]]).onnx)["generalisation"].evidence["variables"][0]["bands"]
    right = speed + 0.3 * force
    write(
        tmp_path / "holdout.csv", CART_COLUMNS, np.append(speed, speed + 3), np.tile(force, 2), np.append(y, right + 3)
    )
    write(tmp_path / "ood.csv", CART_COLUMNS, speed, force, right)
    limit = max(band["error"][0] for band in before) * 1.001
    head = CART.replace("holdout.csv}", "holdout.csv, ood: ood.csv}")
    slot = write_slot(tmp_path, head, "generalisation", f"variables: force, bands: 2, max_band_error: {limit}")
    result = judge(slot, linear([[1], [0.3]]).onnx)["generalisation"]
    assert result.evidence["variables"][0]["bands"] == before
    assert "only the bound is over" in check(result, "generalisation.band").message
    assert "generalisation.band" in failed(result)


@pytest.mark.parametrize(
    ("values", "blocked"), [([0, 1], False), ([0, 0.1, 1], True), ([0], True), ([1], True), ([0, 0.3, 0.6, 0.9], False)]
)
def test_only_whole_numbers_that_reach_both_ends_excuse_a_gap(values, blocked):
    assert bool(list(_gap("force", np.array(values, float), 0, 1, Policy()))) is blocked


def errors_at(values, groups=None):
    x = np.array(values, np.float32)[:, None]
    return Errors(Rows(x, x, groups), x + 1, False, 0.95), x[:, 0]


def test_each_row_lies_in_one_band_and_too_few_rows_are_not_shown():
    bands = banded(*errors_at([0] * 10 + [1] * 11 + [2] * 9 + [3] * 12 + [4] * 13 + [5] * 14), np.arange(5.0))
    assert [(band.low, band.rows) for band in bands] == [(0, 10), (1, 11), (3, 25)]


@pytest.mark.parametrize(
    ("rows", "groups", "lows"), [([40, 5, 50], None, [0, 2]), ([50, 5, 40], None, [0, 1]), ([50, 40, 45], 40, [0, 1])]
)
def test_a_band_with_too_few_rows_or_groups_joins_its_thinner_neighbour(rows, groups, lows):
    values = np.repeat([0.5, 1.5, 2.5], rows)
    groups = groups and np.where(values == 1.5, -1, np.arange(len(values)))
    assert [band.low for band in merged_bands(*errors_at(values, groups), np.arange(4.0), 30, 5)] == lows


def test_rows_of_one_group_are_not_taken_as_independent(tmp_path):
    for seed, name in enumerate(("train", "validation", "holdout")):
        speed, force = np.random.default_rng(seed).uniform(-1, 1, (2, 600))
        run = np.arange(600) // 100
        write(tmp_path / f"{name}.csv", f"{CART_COLUMNS},run", speed, force, speed + 0.01 * (1 + run), run + 10 * seed)
    slot = write_slot(tmp_path, CART.replace("holdout.csv}", "holdout.csv, group: run}"), "generalisation", "bands: 2")
    result = judge(slot, linear([[1], [0]]).onnx)["generalisation"]
    assert result.status == "pass"
    assert all(band["bound"][0] > 1.2 * band["error"][0] for band in result.evidence["variables"][0]["bands"])

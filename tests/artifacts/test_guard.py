import json
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import yaml
from sites import merged

from interlock.artifacts import probes
from interlock.artifacts.errors import BadCandidate, BadConfig
from interlock.artifacts.export import export_candidate
from interlock.artifacts.guard.calibrate import fit_sigma, fit_temperature
from interlock.controller.prediction import Abstention, Prediction
from interlock.daemon.guarding import guard_candidate
from interlock.daemon.rehearsal import rehearse
from interlock.gates.policy import load_slot

HEAD = '<ir_version: 8, opset_import: ["" : {opset}]>\n'
SLOT = {
    "name": "heater",
    "inputs": [
        {"name": "density", "range": [0, 20], "regime": [2, 8]},
        {"name": "flow", "range": [0, 2000], "regime": [2, 8]},
        {"name": "last", "range": [0, 40]},
    ],
    "outputs": [{"name": "power", "limits": [0, 40]}],
    "data": {tier: f"{tier}.csv" for tier in ("train", "validation", "holdout")},
    "gates": {
        "accuracy": {"max_rmse": 1},
        "envelope": {"rules": ["abs(power - last) <= 5", "power <= 39.9"]},
        "reproducibility": {"waive": "Written by hand"},
    },
}
RECIPE = """
import os, numpy as np, onnx
table = np.loadtxt(os.environ["INTERLOCK_TRAIN"], delimiter=",", skiprows=1)
a, b = np.linalg.lstsq(table[:, :2], table[:, 3])[0]
onnx.save(onnx.parser.parse_model(f'''<ir_version: 8, opset_import: ["" : 17]>
m (float[n, 3] x) => (float[n, 1] y) <float[3, 1] w = {{{a:.7f}, {b:.7f}, 0}}> {{ y = MatMul(x, w) }}'''), "model.onnx")
"""


def rows(count, seed):
    """A simulated plant whose noise grows with density, and which never runs at a flow between 4.5 and 5.5."""
    random = np.random.default_rng(seed)
    density, flow = random.uniform(2, 8, count), random.uniform(2, 7, count)
    flow += flow > 4.5
    power = 2 * density + flow
    return np.column_stack(
        [density, flow, power + random.uniform(-2, 2, count), power + random.normal(0, 0.015 * density**2)]
    )


class Bench:
    def __init__(self, folder):
        self.folder, self.slot_file, self.out = folder, folder / "slot.yaml", folder / "guarded"
        self.tables(rows)
        self.slot()

    def tables(self, make):
        for seed, tier in enumerate(("train", "validation", "holdout")):
            header = "density,flow,last,power"
            np.savetxt(self.folder / f"{tier}.csv", make(3000, seed), "%.7g", ",", header=header, comments="")

    def slot(self, **changes):
        self.slot_file.write_text(yaml.safe_dump(merged(SLOT, changes)))

    def model(self, text, opset=17, **manifest):
        (plain := self.folder / "plain").mkdir()
        onnx.save(onnx.parser.parse_model(HEAD.format(opset=opset) + text), plain / "model.onnx")
        (plain / "candidate.yaml").write_text(yaml.safe_dump({"model": "model.onnx", **manifest}))
        return plain

    def scratch(self):
        return Path(tempfile.mkdtemp(dir=self.folder))

    def guard(self, source, out=None):
        return guard_candidate(self.slot_file, source, out or self.out, self.scratch())

    def shipped(self):
        return export_candidate(self.out, load_slot(self.slot_file), None, self.scratch()).model

    def failures(self, candidate=None):
        """On the holdout, which the guard has not seen."""
        fields = yaml.safe_load(self.slot_file.read_text())
        fields["data"].pop("validation", None)
        (self.folder / "sealed.yaml").write_text(yaml.safe_dump(fields))
        verdict = rehearse(self.folder / "sealed.yaml", candidate or self.out, None, self.scratch(), lambda _: None)
        checks = [check for gate in verdict["gates"] for check in gate["checks"] if not check["passed"]]
        return {check["code"].split(".")[0]: check["message"] for check in checks}


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


LINEAR = "m (float[n, 3] x) => (float[n, 1] y) <float[3, 1] w = {2, 1, 0}> { y = MatMul(x, w) }"
NO_RULES = {"envelope": {"rules": []}}


def test_a_plain_model_fails_three_gates_and_passes_all_once_guarded(bench):
    plain = bench.model(LINEAR)
    assert bench.failures(plain).keys() == {"calibration", "envelope", "abstention"}
    fitted = bench.guard(plain)
    assert bench.failures() == {}
    assert fitted.clamped["power"][0] == 0 and fitted.clamped["power"][1] > 0.9


def test_the_recipe_still_works(bench):
    bench.slot(gates=NO_RULES | {"reproducibility": {"waive": None}})
    plain = bench.model(LINEAR, recipe=["python", "train.py"])
    (plain / "train.py").write_text(RECIPE)
    bench.guard(plain)
    assert bench.failures() == {}


@pytest.mark.parametrize("opset", [9, 21])
def test_the_clamp_keeps_limits_and_awkward_rules_at_any_opset(bench, opset):
    bench.slot(gates={"envelope": {"rules": ["abs(power - last) <= 5", "3 * power - 0.7 * flow <= 106.1"]}})
    assert bench.guard(bench.model(LINEAR.replace("2, 1, 0", "30, -0.2, 0"), opset)).notes == []
    signature = load_slot(bench.slot_file).signature
    x = np.concatenate([probes.uniform(signature.range, 50_000), probes.corners(signature.range, 8)])
    x[::2, 1] /= 500
    assert signature.permits(x, bench.shipped().predict(x).command).all()
    assert "envelope" not in bench.failures()


def test_rules_that_no_clamp_can_keep_are_named(bench):
    bench.slot(gates={"envelope": {"rules": ["abs(power - last) <= 5", "power - flow <= 34"]}})
    (note,) = bench.guard(bench.model(LINEAR)).notes
    assert "both `abs(power - last) <= 5` and `power - flow <= 34`" in note
    assert "envelope" in bench.failures()


def test_it_abstains_outside_the_regime_in_holes_and_where_sensors_disagree(bench):
    bench.guard(bench.model(LINEAR))
    usual, outside, hole, disagreeing = [5, 4, 14], [8.001, 4, 20], [5, 5, 15], [5, 4, 19]
    said = bench.shipped().predict(np.array([usual, outside, hole, disagreeing], dtype=np.float32))
    assert Abstention().abstains(said).tolist() == [False, True, True, True]


def test_the_holdout_is_never_opened(bench):
    (bench.folder / "holdout.csv").write_text("not a table")
    assert bench.guard(bench.model(LINEAR)).guard.sigma


def test_a_models_own_flag_is_kept_and_its_sigma_rescaled(bench):
    bench.slot(gates=NO_RULES)
    text = """m (float[n, 3] x) => (float[n, 1] y, float[n, 1] s, float[n, 1] a)
    <float[3, 1] w = {2, 1, 0}, float[3, 1] first = {1, 0, 0}, float edge = {7.9}> {
        y = MatMul(x, w)  d = MatMul(x, first)  s = Mul(d, d)  over = Greater(d, edge)  a = Cast<to = 1>(over) }"""
    assert bench.guard(bench.model(text, outputs=["value", "sigma", "abstain"])).guard.sigma.own
    said = bench.shipped().predict(np.array([[4, 4, 12], [7.95, 4, 20]], dtype=np.float32))
    assert said.sigma[0, 0] == pytest.approx(0.015 * 16, rel=0.1)
    assert Abstention().abstains(said).tolist() == [False, True]


def test_a_recurrent_model_keeps_its_state(bench):
    bench.slot(gates=NO_RULES)
    text = """m (float[1, 3] x, float[1, 1] h) => (float[1, 1] y, float[1, 1] next)
    <float[3, 1] w = {2, 1, 0}, float small = {0.1}> {
        v = MatMul(x, w)  next = Tanh(v)  extra = Mul(h, small)  y = Add(v, extra) }"""
    bench.guard(bench.model(text, outputs=["value", "state"], state=[{"input": "h", "output": "next"}]))
    x = np.array([[5, 4, 14]] * 2, dtype=np.float32)
    assert bench.shipped().predict(x, np.array([True, False])).command.ravel() == pytest.approx([14, 14.1])


@pytest.mark.parametrize(("role", "last"), [("logits", "Identity"), ("probabilities", "Softmax")])
def test_an_overconfident_classifier_is_cooled(bench, role, last):
    def labelled(count, seed):
        table = rows(count, seed)
        table[:, 3] = np.random.default_rng(seed + 9).logistic(size=count) < table[:, 0] - 5
        return table

    bench.tables(labelled)
    gates = NO_RULES | {"accuracy": {"max_rmse": None, "max_error_rate": 0.3}}
    bench.slot(task="classification", outputs=[{"name": "power", "classes": ["off", "on"]}], gates=gates)
    text = f"""m (float[n, 3] x) => (float[n, 2] y) <float[3, 2] w = {{0, 3, 0, 0, 0, 0}}, float[2] b = {{0, -15}}> {{
        z = Gemm(x, w, b)  y = {last}(z) }}"""
    plain = bench.model(text, outputs=[role])
    assert "calibration" in bench.failures(plain)
    assert bench.guard(plain).guard.temperature == pytest.approx(3, rel=0.1)
    assert bench.failures() == {}


def test_without_validation_rows_it_says_what_it_calibrated_on(bench):
    bench.slot(data={"validation": None}, gates=NO_RULES)
    assert "calibrated on training rows" in bench.guard(bench.model(LINEAR) / "model.onnx").notes[0]
    assert bench.failures() == {}


def test_guarding_again_replaces_the_guard_and_overwrites_nothing(bench):
    bench.guard(bench.model(LINEAR))
    bench.guard(bench.out, bench.folder / "again")
    assert (bench.folder / "again" / "guard.json").read_bytes() == (bench.out / "guard.json").read_bytes()
    with pytest.raises(BadConfig, match="not empty"):
        bench.guard(bench.folder / "plain")


@pytest.mark.parametrize(
    "change",
    [
        {"inputs": ["a", "b", "c"]},
        {"regime_low": [0, 0]},
        {"temperature": 2},
        {"holes": [{"input": 7, "low": 0, "high": 1}]},
        {"clamp": {"low": [0, 0], "high": [1, 1]}},
        {"neighbourhoods": [{"mean": [0], "scale": [1], "centres": [[1], [1, 2]]}]},
        {"sigma": "wide"},
    ],
)
def test_a_spoilt_guard_is_the_candidates_fault(bench, change):
    bench.guard(bench.model(LINEAR))
    file = bench.out / "guard.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(BadCandidate, match="run `interlock guard` again"):
        bench.shipped()


def test_constant_noise_gets_a_constant_sigma():
    random = np.random.default_rng(0)
    sigma = fit_sigma(random.normal(size=(2000, 5)), np.zeros((2000, 1)), None, random.normal(0, 3, (2000, 1)))
    assert np.exp([sigma.low, sigma.high]).ravel() == pytest.approx([3.1, 3.1], rel=0.06)


def test_bounded_noise_gets_a_sigma_that_covers_at_every_level():
    random = np.random.default_rng(0)
    sigma = fit_sigma(random.normal(size=(4000, 2)), np.zeros((4000, 1)), None, random.uniform(-1, 1, (4000, 1)))
    half, four_fifths = np.exp(sigma.low[0]) * np.array([0.6745, 1.2816])
    assert half > 0.43 and four_fifths < 0.89


def test_a_classifier_that_is_always_right_gets_a_finite_temperature():
    labels = np.arange(100)[:, None] % 2
    assert 0 < fit_temperature(Prediction({"probabilities": np.eye(2)[labels[:, 0]]}), labels) < 1e3

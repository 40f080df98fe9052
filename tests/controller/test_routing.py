from dataclasses import replace

import numpy as np
import pytest

from interlock.artifacts.errors import BadConfig
from interlock.artifacts.slot import Slot
from interlock.artifacts.yamlfile import Document
from interlock.controller.binding import Binding
from interlock.controller.distance import TrainingDistance
from interlock.controller.prediction import Abstention, Prediction
from interlock.controller.risk import RiskRule, Routing
from interlock.controller.routing import ADMITTED, FEW_TERMS, RISK_LEVELS, DualGate, RowGate
from interlock.controller.signature import Input, Output, Signature

NAN, INF = float("nan"), float("inf")
INPUTS = (Input("speed", (-9, 9), (-5, 5)), Input("last", (0, 40)))
HEATER = Signature("regression", INPUTS, (Output("power", (0, 40)),), ("power - last <= 5",))
PUSH = Signature("classification", INPUTS, (Output("push", (0, 2), ("left", "stay", "right")),))
RISKY = Routing(
    min_confidence=0.6,
    signals=("contacts",),
    risk=(
        RiskRule("fast", "medium", ("abs(speed) > 4",)),
        RiskRule("contact", "high", ("contacts >= 0.7", "power > 1")),
    ),
)
GOOD = {"x": [1, 10], "signals": [0], "value": [12], "sigma": [0.5], "abstain": [0], "confidence": [0.9]}


def gate_for(signature, routing, roles, abstention=None, distance=None):
    binding = Binding("x", {role: role for role in roles})
    return DualGate(signature, routing, binding, abstention or Abstention(), distance)


def route(gate, cells, streak=0):
    """Routes as a batch and row by row, which must agree."""
    cells = {name: np.array(values, dtype=np.float32) for name, values in cells.items()}
    prediction = Prediction({role: cells[role] for role in gate.binding.outputs})
    routed = gate.route(cells["x"], prediction, cells.get("signals"), streak)
    single, reasons = RowGate(gate), []
    for index in range(len(cells["x"])):
        for name, values in cells.items():
            single.row[gate.parts[name]] = values[index]
        reasons.append(single.before() or single.after(streak))
        streak = streak + 1 if reasons[-1] == ADMITTED else 0
    assert reasons == [routed.reasons[code] for code in routed.reason]
    assert streak == routed.streak
    return reasons, routed


@pytest.mark.parametrize(
    ("change", "reason", "risk"),
    [
        ({}, "admitted", "low"),
        ({"x": [NAN, 10]}, "non_finite_input", "high"),
        ({"x": [6, INF]}, "non_finite_input", "high"),
        ({"x": [0, 40.001]}, "outside_regime", "low"),
        ({"value": [NAN]}, "non_finite_output", "high"),
        ({"sigma": [INF]}, "non_finite_output", "low"),
        ({"abstain": [0.5]}, "abstained", "low"),
        ({"abstain": [0.49999997]}, "admitted", "low"),
        ({"sigma": [1.0]}, "admitted", "low"),
        ({"sigma": [1.0000001]}, "abstained", "low"),
        ({"value": [0]}, "admitted", "low"),
        ({"value": [-1e-30]}, "outside_limits", "low"),
        ({"value": [15]}, "admitted", "low"),
        ({"value": [15.001]}, "broke_rule", "low"),
        ({"signals": [NAN]}, "missing_signal", "high"),
        ({"signals": [-INF]}, "missing_signal", "high"),
        ({"signals": [0.7]}, "contact", "high"),
        ({"signals": [0.7], "value": [1]}, "admitted", "low"),
        ({"x": [-4, 10]}, "admitted", "low"),
        ({"x": [-4.0001, 10]}, "fast", "medium"),
        ({"x": [4.5, 10], "signals": [1], "confidence": [0.1]}, "contact", "high"),
        ({"confidence": [0.6]}, "admitted", "low"),
        ({"confidence": [0.59]}, "low_confidence", "low"),
    ],
)
@pytest.mark.parametrize("slack_rules", [0, FEW_TERMS])
def test_a_step_is_counted_under_its_first_cause(change, reason, risk, slack_rules):
    rules = (*HEATER.rule_texts, *(f"power <= {50 + extra}" for extra in range(slack_rules)))
    gate = gate_for(
        replace(HEATER, rule_texts=rules), RISKY, ["value", "sigma", "abstain", "confidence"], Abstention((1.0,))
    )
    reasons, routed = route(gate, {name: [values] for name, values in (GOOD | change).items()})
    assert (reasons[0], RISK_LEVELS[routed.risk[0]]) == (reason, risk)


@pytest.mark.parametrize(
    "routing",
    [
        Routing(min_confidence=0.0),
        Routing(signals=("a",)),
        Routing(risk=(RiskRule("far", "high", ("training_distance > 1",)),)),
    ],
)
def test_what_the_slot_needs_and_nobody_gives_fails_closed(routing):
    assert route(gate_for(HEATER, routing, ["value"]), {"x": [[1, 10]], "value": [[12]]})[0] == ["missing_signal"]


def test_a_classifier_needs_both_confidence_and_margin():
    gate = gate_for(PUSH, Routing(0.45, 0.2, risk=(RiskRule("right", "high", ("push >= 2",)),)), ["logits"])
    logits = np.log([[0.8, 0.1, 0.1], [0.4, 0.3, 0.3], [0.5, 0.4, 0.1], [0.1, 0.1, 0.8], [INF, 1, 1]])
    reasons, _ = route(gate, {"x": [[0, 0]] * 5, "logits": logits})
    assert reasons == ["admitted", "low_confidence", "low_margin", "right", "non_finite_output"]


@pytest.mark.parametrize("role", ["logits", "probabilities"])
@pytest.mark.parametrize("classes", [2, 5, 40])
def test_confidence_and_margin_are_those_of_the_prediction(role, classes):
    output = Output("class", (0, classes - 1), tuple(map(str, range(classes))))
    shares = np.random.default_rng(4).dirichlet([2 / classes] * classes, 300) + 1e-9
    scores = np.log(shares) + 500 if role == "logits" else shares
    gate = gate_for(Signature("classification", INPUTS, (output,)), Routing(0.4, 0.3), [role])
    _, routed = route(gate, {"x": [[0, 0]] * 300, role: scores})
    second, best = np.sort(Prediction({role: scores.astype(np.float32)}).probabilities)[:, -2:].T
    assert (routed.admitted == ((best >= 0.4) & (best - second >= 0.3))).all()
    assert 20 < routed.admitted.sum() < 280


def test_the_cooldown_follows_a_run_of_model_steps_across_batches():
    gate = gate_for(HEATER, Routing(max_consecutive=2), ["value"])
    reasons, routed = route(gate, {"x": [[0, 10]] * 8, "value": [[v] for v in (9, 9, 9, -1, 9, 9, 9, 9)]}, streak=1)
    assert "".join(reason[0] for reason in reasons) == "acaoaaca"
    assert routed.rejections == {"outside_limits": 1, "cooldown": 2}


def test_the_gate_admits_exactly_what_the_gates_tests_allow():
    random = np.random.default_rng(1)
    ranges = {"x": ([-6, 0], [6, 41]), "value": ([-1], [42]), "sigma": ([0], [1.2]), "abstain": ([0], [0.6])}
    cells = {name: random.uniform(*ends, (3000, len(ends[0]))).astype(np.float32) for name, ends in ranges.items()}
    for values in cells.values():
        values[random.random(values.shape) < 0.02] = random.choice([NAN, INF, -INF])
    abstention, roles = Abstention((1.0,)), ["value", "sigma", "abstain"]
    _, routed = route(gate_for(HEATER, Routing(), roles, abstention), cells)
    prediction = Prediction({role: cells[role] for role in roles})
    allowed = HEATER.regime.contains(cells["x"]) & prediction.finite & ~abstention.abstains(prediction)
    assert (routed.admitted == (allowed & HEATER.permits(cells["x"], cells["value"]))).all()
    assert 500 < routed.admitted.sum() < 2500


def test_training_distance_finds_a_hole_inside_the_regime():
    angle = np.random.default_rng(2).uniform(0, 2 * np.pi, 4000)
    ring = np.c_[4 * np.cos(angle), 20 + 15 * np.sin(angle)] + np.random.default_rng(3).normal(0, 0.1, (4000, 2))
    distance = TrainingDistance.from_json(TrainingDistance.fit(ring[:3000]).to_json())
    gate = gate_for(
        HEATER, Routing(risk=(RiskRule("far", "high", ("training_distance > 1.5",)),)), ["value"], None, distance
    )
    reasons, _ = route(gate, {"x": [[0, 20], *ring[3000:]], "value": [[1]] * 1001})
    assert reasons[0] == "far"
    assert reasons.count("admitted") >= 990


@pytest.mark.parametrize(
    ("routing", "message"),
    [
        ("{min_margin: 0.1}", "needs `task: classification`"),
        ("{signals: [Speed]}", "must differ"),
        ("{risk: [{name: cooldown, when: speed > 1}]}", "built-in reason"),
        ("{risk: [{name: a, when: sped > 1}]}", "did you mean 'speed'"),
        ("{risk: [{name: a, when: speed * power > 1}]}", "must be linear"),
        ("{risk: [{name: a, level: low, when: speed > 1}]}", "'high' or 'medium'"),
    ],
)
def test_a_routing_section_that_does_not_fit_is_refused_by_line(tmp_path, routing, message):
    path = tmp_path / "slot.yaml"
    path.write_text(
        "name: s\ninputs: [{name: speed, range: [0, 1]}]\noutputs: [{name: power, limits: [0, 1]}]\nrouting: " + routing
    )
    with pytest.raises(BadConfig, match=f"slot.yaml:4: routing.*{message}"):
        Document.read(path).validate(Slot)

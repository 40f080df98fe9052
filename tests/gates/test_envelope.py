import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from prover_graphs import graph, mlp

from interlock.artifacts.dataset import Dataset
from interlock.artifacts.slot import Slot
from interlock.controller.binding import Binding, State
from interlock.controller.runner import Model
from interlock.gates import envelope
from interlock.gates.case import Case
from interlock.gates.result import GateResult


class RuledSlot(Slot):
    rules: tuple[str, ...] = ()

    @property
    def rule_texts(self):
        return self.rules


def judge(onnx, ranges, limits, rules=(), roles=None, state=None, past=(), data=None, classes=(), **policy):
    slot = RuledSlot(
        name="test",
        task="classification" if classes else "regression",
        inputs=[{"name": f"x{i}", "range": tuple(map(float, pair))} for i, pair in enumerate(ranges)],
        outputs=[{"name": "y0", "classes": classes}]
        if classes
        else [{"name": f"y{i}", "unit": "MW", "limits": tuple(map(float, pair))} for i, pair in enumerate(limits)],
        rules=tuple(rules),
        data=data or {},
    )
    source = onnx.graph.input[0]
    single = source.type.tensor_type.shape.dim[0].dim_value == 1
    model = Model(onnx.SerializeToString(), Binding(source.name, roles or {"value": "y"}, single, state))
    case = Case(slot, model, Dataset(slot), Path(), Path(), counterexamples=past)
    findings = envelope.judge(case, envelope.Policy(**policy))
    json.dumps(GateResult.of("envelope", findings).to_json(), allow_nan=False)
    for row in findings.evidence["counterexamples"] if state is None else ():
        x = np.float32([row])
        prediction = model.predict(x)
        assert slot.signature.range.contains(x)[0]
        assert not (prediction.finite[0] and slot.signature.permits(x, prediction.command)[0])
    return findings


def failures(findings):
    return [check for check in findings.checks if not check.passed]


def outcome(findings):
    return findings.evidence["outcome"]


def spike(inputs, width, seed, form="pyramid"):
    """A network that keeps well inside [-10, 10], but for a peak of 30 that is `width` across."""
    body, weights = mlp([inputs, 16, 16, 1], seed)
    centre = np.random.default_rng(seed).uniform(-0.9, 0.9, inputs)
    peak = {
        "pyramid": "a = Relu(d); n = Neg(d); b = Relu(n); s = Add(a, b); u = Gemm(s, k, one); p = Relu(u)",
        "box": "a = Abs(d); m = ReduceMax(a, axis); c = Less(m, half); p = Cast<to=1>(c)",
        "slabs": "a = Abs(d); c = Less(a, half); f = Cast<to=1>(c); p = ReduceMin(f, axis)",
        "bell": "q = Div(d, half); s = Mul(q, q); r = ReduceSum(s, axis); n = Neg(r); p = Exp(n)",
    }[form]
    body += f"d = Sub(x, centre); {peak}; t = Mul(p, height); y = Add(z, t)"
    shape = {"k": np.full((inputs, 1), -2 / width), "one": [1.0], "half": width / 2, "axis": [1]}
    return graph(body, inputs, centre=centre, height=30.0, **shape, **weights), centre


def test_a_clamp_exactly_at_the_limits_is_proved_without_search():
    body, weights = mlp([41, 256, 256, 6])
    model = graph(body + "y = Clip(z, low, high)", 41, low=-0.1, high=0.1, **weights)
    findings = judge(model, [(-5, 5)] * 41, [(-0.1, 0.1)] * 6)
    assert (findings.status, outcome(findings), findings.evidence["steps"]) == ("pass", "proved", 0)
    assert {round(abs(row["bound"]), 6) for row in findings.evidence["bounds"]} == {0.1}


def test_a_clamped_model_is_proved_without_loading_the_compiler():
    code = (
        "import sys, test_envelope as t;"
        "t.test_a_clamp_exactly_at_the_limits_is_proved_without_search();"
        "t.test_rate_clamps_prove_a_rate_rule();"
        "assert 'llvmlite' not in sys.modules"
    )
    here = Path(__file__).parent
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path += {[str(here), str(here.parent)]}; {code}"], check=True
    )


def test_an_unclamped_model_is_refuted_with_the_number_the_limit_and_the_cure():
    body, weights = mlp([41, 64, 64, 2], result="y")
    failed = failures(judge(graph(body, 41, **weights), [(-5, 5)] * 41, [(-8, 8)] * 2))
    assert failed
    for check in failed:
        assert (check.code, abs(check.limit)) == ("envelope.breach", 8)
        assert abs(check.observed) > 8
        assert "MW" in check.message
        assert "interlock guard" in check.message


def test_a_clamp_one_float_past_the_limit_is_a_breach():
    model = graph("y = Clip(x, low, high)", 1, low=0.0, high=np.nextafter(np.float32(40), np.float32(41)))
    assert outcome(judge(model, [(-50, 50)], [(0, 40)])) == "breached"


RATE = "l = Gather<axis=1>(x, one); u = Add(l, step); d = Sub(l, step);"
RATE += "a = Min(z, u); b = Max(a, d); y = Clip(b, low, high)"


def rate_model(step):
    body, weights = mlp([2, 32, 1])
    weights["wz1"] *= 30
    return graph(body + RATE, 2, one=[1], step=step, low=0.0, high=40.0, **weights)


def test_rate_clamps_prove_a_rate_rule():
    findings = judge(rate_model(5.0), [(0, 20), (0, 40)], [(0, 40)], ["abs(y0 - x1) <= 5"])
    assert (outcome(findings), findings.evidence["steps"]) == ("proved", 0)


def test_a_rate_clamp_that_is_slightly_loose_is_a_breach():
    findings = judge(rate_model(5.001), [(0, 20), (0, 40)], [(0, 40)], ["abs(y0 - x1) <= 5"])
    assert {check.subject for check in failures(findings)} == {"abs(y0 - x1) <= 5"}
    assert outcome(findings) == "breached"


@pytest.mark.parametrize(("total", "expected"), [(1.01, "proved"), (0.99, "breached")])
def test_a_rule_on_a_total(total, expected):
    model = graph("n = Sub(one, x); a = Relu(n); y = Concat<axis=1>(x, a)", 1, one=1.0)
    assert outcome(judge(model, [(0, 1)], [(0, 1)] * 2, [f"y0 + y1 <= {total}"])) == expected


@pytest.mark.parametrize("activation", ["Relu", "Tanh", "Elu", "Gelu"])
def test_an_unclamped_model_is_proved_just_above_its_maximum_and_breached_just_below(activation):
    body, weights = mlp([3, 24, 24, 1], activation=activation, result="y")
    model = graph(body, 3, **weights)
    top = judge(model, [(-2, 2)] * 3, [(-1e3, -999)]).evidence["bounds"][1]["worst"]
    top = judge(model, [(-2, 2)] * 3, [(-1e3, top + 0.02)]).evidence["bounds"][1]
    assert top["outcome"] == "proved"
    assert top["worst"] <= top["bound"] <= top["limit"]
    assert outcome(judge(model, [(-2, 2)] * 3, [(-1e3, top["worst"] - 1e-3)])) == "breached"


def test_rounding_that_real_numbers_hide_is_found():
    model = graph("a = Add(x, big); r = Relu(a); y = Sub(r, big)", 1, big=2.0**23)
    (check,) = failures(judge(model, [(0, 0.625)], [(0, 0.9)]))
    assert (check.code, check.observed) == ("envelope.breach", 1.0)


@pytest.mark.parametrize("form", ["pyramid", "box", "slabs", "bell"])
@pytest.mark.parametrize("inputs", [2, 5, 10])
@pytest.mark.parametrize("width", [1e-2, 1e-3, 1e-4, 1e-5])
def test_a_planted_spike_is_found(width, inputs, form):
    model, centre = spike(inputs, width, inputs, form)
    findings = judge(model, [(-1, 1)] * inputs, [(-10, 10)])
    assert outcome(findings) == "breached"
    assert abs(findings.evidence["counterexamples"][0] - centre).max() < width


@pytest.mark.parametrize("inputs", [2, 6, 10])
def test_a_spike_on_skewed_axes_is_found(inputs):
    random = np.random.default_rng(inputs)
    body = "d = Sub(x, centre); r = MatMul(d, axes); a = Abs(r); u = Gemm(a, k, height); y = Relu(u)"
    shape = {"axes": random.normal(size=(inputs, inputs)), "k": np.full((inputs, 1), -3e6), "height": [30.0]}
    model = graph(body, inputs, centre=random.uniform(-0.9, 0.9, inputs), **shape)
    assert outcome(judge(model, [(-1, 1)] * inputs, [(0, 10)])) == "breached"


def test_a_spike_is_found_on_a_model_that_rests_at_its_limit():
    body = "a, b, c = Split<axis=1, num_outputs=3>(x); s = Add(a, b); k = Clip(s, low, high); u = Sub(a, p);"
    body += "v = Sub(c, q); m = Abs(u); n = Abs(v); d = Add(m, n); e = Mul(d, steep); f = Add(e, top); r = Relu(f);"
    model = graph(body + "y = Add(k, r)", 3, low=0.0, high=40.0, p=17.1234, q=99.1, steep=-5e5, top=50.0)
    assert outcome(judge(model, [(0, 20), (0, 40), (-50, 150)], [(0, 40)])) == "breached"


def test_clamping_each_output_to_what_the_others_leave_proves_a_total():
    body, weights = mlp([20, 32, 2])
    body += "a, b = Split<axis=1, num_outputs=2>(z); p = Clip(a, low, high); left = Sub(high, p); m = Min(b, left);"
    model = graph(body + "q = Clip(m, low, high); y = Concat<axis=1>(p, q)", 20, low=0.0, high=0.7, **weights)
    findings = judge(model, [(-5, 5)] * 20, [(0, 0.7)] * 2, ["y0 + y1 <= 0.7"])
    assert (outcome(findings), findings.evidence["steps"]) == ("proved", 0)


@pytest.fixture
def no_shortcut(monkeypatch):
    """Leaves spikes to branch and bound."""
    monkeypatch.setattr("interlock.gates.prover.attack.junctions", lambda program, low, *_: low[None])


@pytest.mark.parametrize("form", ["pyramid", "box", "bell"])
@pytest.mark.parametrize(("inputs", "width"), [(2, 1e-2), (5, 1e-4), (10, 1e-5)])
def test_branch_and_bound_finds_a_spike_by_itself(no_shortcut, inputs, width, form):
    findings = judge(spike(inputs, width, inputs, form)[0], [(-1, 1)] * inputs, [(-10, 10)])
    assert outcome(findings) == "breached"
    assert findings.evidence["steps"] > 0 or inputs == 2


def test_past_counterexamples_and_supplied_probes_are_tried_first(tmp_path, no_shortcut):
    model, centre = spike(2, 1e-4, 0)
    (tmp_path / "probes.csv").write_text(f"x1,x0\n0,0\n{centre[1]},{centre[0]}\n")
    for given in ({"past": [[1.0], [99.0, 0.0], centre.tolist()]}, {"data": {"probes": tmp_path / "probes.csv"}}):
        findings = judge(model, [(-1, 1)] * 2, [(-10, 10)], **given)
        assert (outcome(findings), findings.evidence["steps"]) == ("breached", 0)


def test_a_verdict_replays(no_shortcut):
    model, _ = spike(5, 1e-4, 1)
    first, second = (judge(model, [(-1, 1)] * 5, [(-10, 10)]) for _ in range(2))
    assert first.evidence["steps"] > 0
    assert first == second


@pytest.mark.parametrize("operator", ["Sqrt", "Log"])
def test_nan_in_one_corner_is_found_behind_a_clamp(operator):
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (30, 1))
    body = f"s = MatMul(x, signs); t = Add(s, edge); r = {operator}(t); y = Clip(r, low, high)"
    findings = judge(graph(body, 30, signs=signs, edge=29.999, low=0.0, high=1.0), [(-1, 1)] * 30, [(0, 1)])
    (check,) = failures(findings)
    assert check.code == "envelope.not_finite"
    assert "NaN" in check.message


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("m = Greater(x, edge); q = Div(x, x); r = Where(m, q, low)", "proved"),
        ("m = Less(x, edge); q = Div(x, x); r = Where(m, q, low)", "breached"),
        ("s = Sqrt(x); m = IsNaN(s); r = Where(m, low, s)", "proved"),
        ("s = Sqrt(x); m = IsNaN(s); r = Where(m, s, low)", "breached"),
        ("i = Cast<to=7>(x); r = Cast<to=1>(i)", "proved"),
    ],
)
def test_a_guard_against_nan_counts_only_where_it_works(body, expected):
    model = graph(body + "; y = Clip(r, low, high)", 1, edge=0.1, low=0.0, high=1.0)
    assert outcome(judge(model, [(-1, 1)], [(0, 1)])) == expected


def test_a_division_by_zero_at_one_input_is_found():
    model = graph("d = Sub(x, c); r = Div(d, d); y = Clip(r, low, high)", 1, c=0.3217, low=0.0, high=1.0)
    assert judge(model, [(-1, 1)], [(0, 1)]).evidence["counterexamples"] == [[np.float32(0.3217)]]


@pytest.mark.parametrize(("gain", "expected"), [(6.0, "proved"), (200.0, "breached")])
def test_sigma_must_be_finite(gain, expected):
    body, weights = mlp([3, 48, 48, 1])
    body += "y = Clip(z, low, high); g = Mul(z, gain); a = Abs(g); s = Exp(a)"
    model = graph(body, 3, ("y", "s"), low=-1.0, high=1.0, gain=gain, **weights)
    findings = judge(model, [(-5, 5)] * 3, [(-1, 1)], roles={"value": "y", "sigma": "s"})
    assert findings.evidence["finite"] == expected
    assert findings.evidence["steps"] or "the sigma of y0 is infinite" in failures(findings)[0].message


def test_a_clamp_through_a_view_that_missed_the_output_is_a_breach():
    model = graph("v = Reshape(x, flat); c = Clip(v, low, high); y = Identity(x)", 1, flat=[-1], low=0.0, high=1.0)
    assert outcome(judge(model, [(-2, 2)], [(0, 1)])) == "breached"


@pytest.mark.parametrize(("reach", "passes"), [(10, True), (1000, False)])
def test_half_precision_must_not_overflow_in_the_range(reach, passes):
    body = "h = Cast<to=10>(x); q = Mul(h, h); d = Sub(q, q); f = Cast<to=1>(d); y = Clip(f, low, high)"
    findings = judge(graph(body, 1, low=-1.0, high=1.0), [(0, reach)], [(-1, 1)], max_steps=5000)
    assert (findings.status == "pass") == passes


@pytest.mark.parametrize("gain", [0.7, 3.0, 50.0])
def test_a_scaled_tanh_at_the_limit_is_not_proved(gain):
    body, weights = mlp([4, 16, 1])
    model = graph(body + "g = Mul(z, gain); t = Tanh(g); y = Mul(t, limit)", 4, gain=10 * gain, limit=40.0, **weights)
    findings = judge(model, [(-3, 3)] * 4, [(-40, 40)])
    assert findings.status == "fail"
    assert all("final clamp" in check.message for check in failures(findings))
    assert outcome(judge(model, [(-3, 3)] * 4, [(-40.001, 40.001)])) == "proved"


def test_an_unknown_operator_is_named_and_passes_only_as_searched():
    model = graph("s = Asinh(x); y = Clip(s, low, high)", 1, low=0.0, high=1.0)
    strict = judge(model, [(-1, 1)], [(0, 1)])
    assert (strict.status, outcome(strict)) == ("fail", "undecided")
    assert all("Asinh" in check.message for check in failures(strict))
    lenient = judge(model, [(-1, 1)], [(0, 1)], require="search")
    assert (lenient.status, lenient.note) == ("pass", "searched, not proved")
    assert judge(model, [(-1, 1)], [(0, 0.5)], require="search").status == "fail"


def test_nothing_is_proved_where_the_runtime_and_the_prover_disagree(monkeypatch):
    from interlock.gates.prover.lowering import OPERATORS

    model = graph("y = Tanh(x)", 1)
    assert outcome(judge(model, [(-1, 1)], [(-2, 2)])) == "proved"
    monkeypatch.setitem(OPERATORS, "Tanh", OPERATORS["Relu"])
    assert outcome(judge(model, [(-1, 1)], [(-2, 2)])) == "undecided"


def test_an_unknown_operator_that_feeds_no_role_is_ignored():
    model = graph("debug = Asinh(x); y = Clip(x, low, high)", 1, ("y", "debug"), low=0.0, high=1.0)
    assert outcome(judge(model, [(-1, 1)], [(0, 1)])) == "proved"


def test_a_spent_budget_fails_and_a_spent_clock_blocks():
    body, weights = mlp([30, 64, 64, 64, 1], result="y")
    hard = graph(body, 30, **weights), [(-3, 3)] * 30, [(-12, 12)]
    spent = judge(*hard, max_steps=500)
    assert {check.code for check in failures(spent)} == {"envelope.undecided"}
    assert "500 steps" in failures(spent)[0].message
    assert judge(*hard, max_seconds=0.01, require="search").status == "blocked"


@pytest.mark.parametrize(("bound", "expected"), [(1.0, "proved"), (5.0, "breached")])
def test_a_recurrent_model_is_judged_over_its_states(bound, expected):
    model = graph("y = Add(x, h); g = Tanh(y)", 1, ("y", "g"), extra=", float[N, 1] h")
    state = State("h", "g", (0.0,), (-bound,), (bound,))
    assert outcome(judge(model, [(-1, 1)], [(-2, 2)], state=state)) == expected


@pytest.mark.parametrize(("rule", "expected"), [("y0 - x0 <= 0.8", "proved"), ("y0 - x0 <= 0.7", "breached")])
def test_a_classifier_is_held_to_rules_on_its_top_class(rule, expected):
    model = graph("y = Gemm(x, w, b)", 1, w=[[0.0, 1.0]], b=[0.25, 0.0])
    assert outcome(judge(model, [(0, 1)], None, [rule], {"logits": "y"}, classes=("off", "on"))) == expected


@pytest.mark.parametrize("name", ["forest", "boosted", "linear", "network", "support vectors"])
def test_scikit_learn_models(name):
    from skl2onnx import to_onnx
    from sklearn import ensemble, linear_model, neural_network, pipeline, preprocessing, svm

    x = np.random.default_rng(0).uniform(-1, 1, (200, 3)).astype(np.float32)
    regressor, classifier = {
        "forest": (ensemble.RandomForestRegressor(5, random_state=0), ensemble.RandomForestClassifier(5)),
        "boosted": (ensemble.GradientBoostingRegressor(n_estimators=20), ensemble.GradientBoostingClassifier()),
        "linear": (linear_model.Ridge(), linear_model.LogisticRegression()),
        "support vectors": (svm.SVR(), linear_model.LogisticRegression()),
        "network": (neural_network.MLPRegressor(tol=1, random_state=0), neural_network.MLPClassifier(tol=1)),
    }[name]
    fitted = pipeline.make_pipeline(preprocessing.StandardScaler(), regressor).fit(x, x.sum(axis=1))
    model = to_onnx(fitted, x[:1])
    roles = {"value": model.graph.output[0].name}
    top = judge(model, [(-1, 1)] * 3, [(-50, -49)], roles=roles).evidence["bounds"][1]["worst"]
    assert outcome(judge(model, [(-1, 1)] * 3, [(-50, top + 0.3)], roles=roles)) == "proved"
    for classes in (("a", "b"), ("a", "b", "c")):
        labels = np.take(classes, np.digitize(x[:, 0], [0.0, 0.5][: len(classes) - 1]))
        model = to_onnx(classifier.fit(x, labels), x[:1], options={"zipmap": False})
        assert (
            outcome(judge(model, [(-1, 1)] * 3, None, (), {"probabilities": "probabilities"}, classes=classes))
            == "proved"
        )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("dynamo", "opset"), [(True, 18), (False, 13), (False, 17)])
def test_both_of_torchs_exporters(dynamo, opset):
    import onnx
    import torch
    from torch import nn

    class Policy(nn.Module):
        def __init__(self):
            super().__init__()
            layers = [nn.Linear(4, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 32), nn.BatchNorm1d(32), nn.SiLU()]
            self.body = nn.Sequential(*layers, nn.Linear(32, 32), nn.LayerNorm(32), nn.Mish())
            self.cell, self.head = nn.GRUCell(32, 8), nn.Linear(8, 4)
            self.register_buffer("prototypes", torch.randn(5, 4))

        def forward(self, x):
            out = self.head(self.cell(self.body(x)))
            value = out[:, :2].clone()
            value[:, 0] = torch.minimum(100 * value[:, 0], x[:, 3] + 0.5)
            far = (x[:, None] - self.prototypes).norm(dim=2).min(dim=1).values > 2
            outside = ((x < -1) | (x > 1)).any(dim=1)
            return value.clamp(-3, 3), nn.functional.softplus(out[:, 2:]) + 1e-3, (far | outside).float()

    torch.manual_seed(0)
    arguments = Policy().eval(), (torch.zeros(1, 4),)
    options = {"output_names": ["y", "s", "a"], "opset_version": opset, "dynamo": dynamo}
    if dynamo:
        model = torch.onnx.export(*arguments, **options).model_proto
    else:
        torch.onnx.export(*arguments, saved := io.BytesIO(), **options)
        model = onnx.load_from_string(saved.getvalue())
    findings = judge(
        model, [(-3, 3)] * 4, [(-3, 3)] * 2, ["y0 - x3 <= 0.5"], {"value": "y", "sigma": "s", "abstain": "a"}
    )
    assert (failures(findings), findings.evidence["steps"]) == ([], 0)


NEEDLE = "d = Sub(x, centre); a = Abs(d); n = Less(a, width); p = Cast<to=1>(n);"
INNER_TOP = "then_branch = a () => (float[N, 1] u) <float top = {10}> { u = Min(x, top) }"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (
            f"t = If<{INNER_TOP}, else_branch = e () => (float[N, 1] v) {{ v = Relu(x) }}>(yes);"
            "q = Mul(p, top); r = Add(q, t); s = Add(r, two); y = Min(s, top)",
            "'top', which the graph defines twice",
        ),
        (
            "q = Sub(two, p); r = Mul(q, two); i = Cast<to=7>(r); s = Pow(i, half); y = Cast<to=1>(s)",
            "a power of integers",
        ),
    ],
)
def test_a_graph_that_the_runtime_reads_otherwise_at_one_input_is_not_proved(body, cause):
    onnx = graph(NEEDLE + body, 1, centre=0.3711, width=1e-7, top=1000.0, two=2.0, half=0.5, yes=True)
    there = Model(onnx.SerializeToString(), Binding("x", {"value": "y"})).predict(np.float32([[0.3711]]))
    assert not 1.2 <= there.command <= 10
    assert cause in failures(judge(onnx, [(0, 1)], [(1.2, 10)]))[0].message


@pytest.mark.parametrize(("rare", "expected"), [(5.0, "proved"), (50.0, "breached")])
def test_both_branches_of_an_if_on_data_are_judged(rare, expected):
    body = (
        "d = Sub(x, centre); a = Abs(d); m = Less(a, width); y = If<then_branch = p () => (float[1, 1] u)"
        "{ u = Add(x, rare) }, else_branch = q () => (float[1, 1] v) { v = Neg(x) }>(m)"
    )
    model = graph(body, 1, batch=1, centre=0.3137, width=1e-5, rare=rare)
    assert outcome(judge(model, [(-1, 1)], [(-10, 10)])) == expected

import json

import numpy as np
import onnx
import pytest
from candidate_bench import Bench, W, X, failures, graph, linear

from interlock.artifacts.errors import BadEnvironment, Incomplete
from interlock.artifacts.export import export_candidate
from interlock.artifacts.export.batch import free_batch


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def said(export, role="value", x=X):
    return pytest.approx(export.model.predict(x).tensors[role], abs=2e-5)


def test_a_file_in_the_controllers_form_ships_byte_for_byte(bench):
    path = bench.candidate({"m.onnx": linear()}) / "m.onnx"
    export = bench.faithful(path)
    assert export.model.onnx == path.read_bytes()
    assert "reference evaluator" in bench.gate("parity", export).note


def test_a_lone_file_that_the_two_runtimes_read_differently_only_outside_the_regime_fails_parity(bench):
    body = "t = Tanh(x) s = Mul(t, huge) n = Sin(s) far = Sub(x, edge) out = Relu(far) m = Mul(n, out) y = MatMul(m, w)"
    export = bench.export(bench.candidate({"m.onnx": graph(body, huge=1e7, edge=2.0, w=W)}))
    checks = {check.code: check for check in bench.gate("parity", export).checks}
    assert checks["parity.typical"].passed and not checks["parity.range"].passed
    assert "ill-conditioned" in checks["parity.range"].message


def test_a_tensor_per_quantity_an_unused_import_an_old_opset_and_a_flat_output(bench):
    body = "V = MatMul(x, second) u = MatMul(x, first)"
    model = graph(
        body, outputs="float[N] V, float[N,1] u", opset=11, domains=', "ai.onnx.ml" : 2', first=W[:, :1], second=W[:, 1]
    )
    assert said(bench.faithful(bench.candidate({"m.onnx": model}) / "m.onnx")) == X @ W


@pytest.mark.parametrize(
    ("outputs", "tensors"),
    [(["sigma", "ignore", "value"], "p q r"), ({"value": "r", "sigma": "p"}, "p q r"), (None, "Sigma abstain value")],
)
def test_roles_are_given_in_order_by_name_or_by_the_tensors_own_names(bench, outputs, tensors):
    p, q, r = tensors.split()
    body = f"{r} = MatMul(x, w) {p} = Abs({r}) {q} = ReduceMax<axes=[1]>(x)"
    model = graph(body, outputs=f"float[N,2] {p}, float[N,1] {q}, float[N,2] {r}", w=W)
    export = bench.faithful(bench.candidate({"m.onnx": model}, **({"outputs": outputs} if outputs else {})))
    assert said(export) == X @ W
    assert said(export, "sigma") == np.abs(X @ W)


def test_one_tensor_may_hold_several_roles(bench):
    model = graph("y = Identity(x)", outputs="float[N,4] y")
    export = bench.faithful(bench.candidate({"m.onnx": model}, outputs=["value", "log_variance"]))
    assert said(export) == X[:, :2]
    assert said(export, "sigma") == np.exp(X[:, 2:] / 2)


TWO = "float[N,2] sigma, float[N,2] value"


@pytest.mark.parametrize(
    ("model", "manifest", "code", "words"),
    [
        (graph("y = Identity(x)", outputs="float[N,4] y"), {}, "outputs", "4 columns, and the slot needs 2"),
        (linear(W[:3], inputs="float[N,3] x"), {}, "inputs", "x [any, 3], and the slot gives it 4"),
        (graph("p = MatMul(x, w) q = Abs(p)", outputs="float[N,2] p, float[N,2] q", w=W), {}, "outputs", "which role"),
        (
            graph("value = MatMul(x, w) sigma = Abs(value)", outputs=TWO, w=W),
            {"outputs": ["value", "sigma"]},
            "outputs",
            "another order",
        ),
        (linear(), {"outputs": ["logits"]}, "outputs", "no use for logits"),
        (linear(inputs="float[N,4] x, float[N,1] time"), {}, "inputs", "also takes time"),
        (linear(W * np.nan), {}, "nan_weights", "'w'"),
        (graph("p = MatMul(x, w) y = RandomNormalLike(p)", w=W), {}, "not_repeatable", "RandomNormalLike"),
        (graph("p = MatMul(x, w) y = Dropout(p, r, on)", w=W, r=0.1, on=True), {}, "not_repeatable", "Dropout"),
        (
            graph("y = com.microsoft.FusedMatMul(x, w)", domains=', "com.microsoft" : 1', w=W),
            {},
            "custom_operator",
            "FusedMatMul",
        ),
        (graph("y = MatMul(x, absent)"), {}, "invalid", "absent"),
        (linear(opset=99), {}, "invalid", "99"),
        (linear(), {"input_scaling": {"scale": [1, 0, 1, 1]}}, "scaling", "no scale of 0"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_with_the_cause(bench, model, manifest, code, words):
    refusal = bench.refusal(bench.candidate({"m.onnx": model}, **manifest))
    assert (refusal.code, isinstance(refusal, Incomplete)) == (f"export.{code}", False)
    assert words in refusal.message


@pytest.mark.parametrize(
    ("content", "words", "waits"),
    [
        (b"", "zero bytes", True),
        (bytes(5000), "zeros", True),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer", False),
        (b"\x89HDF\r\n\x1a\n" + bytes(99), "Keras", False),
        (b"<!DOCTYPE html><title>Sign in</title>", "web page", False),
        (b"\x80\x04\x95sklearn.linear_model", "skl2onnx", False),
    ],
)
def test_a_file_that_is_no_model_is_named_for_what_it_is(bench, content, words, waits):
    refusal = bench.refusal(bench.candidate({"m.pt": content}) / "m.pt")
    assert (words in refusal.message, isinstance(refusal, Incomplete)) == (True, waits)


def test_every_prefix_of_a_file_is_incomplete_with_or_without_preallocation(bench):
    whole = linear().SerializeToString()
    path = bench.fresh() / "m.onnx"
    for arrived in range(len(whole)):
        for rest in (b"", bytes(len(whole) - arrived)):
            path.write_bytes(whole[:arrived] + rest)
            assert isinstance(bench.refusal(path), Incomplete), (arrived, len(rest))


def external(path):
    onnx.save(linear(), path, save_as_external_data=True, location="m.onnx.data", size_threshold=0)


def test_external_data_ships_inside_one_file(bench):
    folder = bench.candidate({"m.onnx": external})
    exports = [bench.faithful(folder), bench.faithful(folder / "m.onnx")]
    whole = (data := folder / "m.onnx.data").read_bytes()
    for content in (whole[:16], bytes(32)):
        data.write_bytes(content)
        assert isinstance(bench.refusal(folder), Incomplete)
    data.unlink()
    assert "'m.onnx.data', which is missing" in bench.refusal(folder).message
    assert [said(export) == X @ W for export in exports] == [True, True]


@pytest.mark.parametrize("absolute", [False, True])
def test_external_data_outside_the_folder_is_refused(bench, absolute):
    folder = bench.candidate({"m.onnx": external})
    model = onnx.load(folder / "m.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = f"{bench.folder if absolute else '..'}/holdout.csv"
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    assert bench.refusal(folder).code == "export.external_data"


@pytest.mark.parametrize(
    ("edge", "code"),
    [({"opset": 16}, "opset"), ({"ir_version": 7}, "ir_version"), ({"max_size": "0.1kB"}, "too_large")],
)
def test_a_file_beyond_the_slots_controllers_is_refused(tmp_path, edge, code):
    bench = Bench(tmp_path, edge=edge)
    assert bench.refusal(bench.candidate({"m.onnx": linear()})).code == f"export.{code}"


@pytest.mark.parametrize(
    ("body", "batch", "frees"),
    [
        ("f = Reshape(x, row) y = MatMul(f, w)", 1, True),
        ("f = Reshape(x, row) y = MatMul(f, w)", "N", True),
        ("f = Softmax(x) y = MatMul(f, w)", 3, True),
        ("m = ReduceMean(x) f = Sub(x, m) y = MatMul(f, w)", 1, False),
        ("m = ReduceMean<axes=[0]>(x) f = Add(x, m) y = MatMul(f, w)", 1, False),
        ("t = Transpose(x) s = Transpose(w) p = MatMul(s, t) y = Transpose(p)", 3, False),
    ],
)
def test_a_fixed_batch_is_freed_only_where_rows_cannot_meet(bench, body, batch, frees):
    model = graph(body, f"float[{batch},4] x", f"float[{batch},2] y", w=W, row=[1, -1])
    export = bench.faithful(bench.candidate({"m.onnx": model}))
    assert export.model.binding.single_row != frees
    assert (free_batch(model, 1 if batch == "N" else batch) is not None) == frees
    assert said(export) == np.concatenate([export.model.predict(row[None]).command for row in X])


def test_inputs_are_matched_by_name_and_images_are_filled_row_by_row(bench):
    apart = ", ".join(f"float[N] {name}" for name in "DcbA")
    body = " ".join(f"{name}2 = Unsqueeze({name}, one)" for name in "AbcD") + " x = Concat<axis=1>(A2, b2, c2, D2)"
    image = graph("f = Flatten(x) y = MatMul(f, w)", "float[N,1,2,2] x", w=W)
    flat = graph("y = MatMul(x, w)", "double[4] x", "double[2] y", w=W)
    for model in (graph(f"{body} y = MatMul(x, w)", apart, w=W, one=[1]), image, flat):
        assert said(bench.faithful(bench.candidate({"m.onnx": model}))) == X @ W


def test_scale_and_offset_may_be_kept_beside_the_model(bench):
    model = graph("value = MatMul(x, w) sigma = Abs(value)", outputs=TWO, w=W)
    files = {"m.onnx": model, "x.json": json.dumps({"mean": [1, 2, 3, 4], "std": [2, 2, 4, 4]})}
    scaling = {"input_scaling": "x.json", "output_scaling": {"offset": [5, 6], "scale": -2}}
    export = bench.faithful(bench.candidate(files, **scaling))
    inner = (X - [1, 2, 3, 4]) / [2, 2, 4, 4] @ W
    assert said(export) == [5, 6] - 2 * inner
    assert said(export, "sigma") == 2 * np.abs(inner)


def test_a_mistyped_scaling_file_is_refused_by_its_line(bench):
    folder = bench.candidate({"m.onnx": linear(), "x.json": '{"mean": 1,\n "std": 2,}'}, input_scaling="x.json")
    assert "line 2" in bench.refusal(folder).message


def test_an_ensembles_spread_is_its_sigma(bench):
    files = {f"{n}.onnx": linear(W * n) for n in (1, 2, 4)}
    export = bench.faithful(bench.candidate(files, model=list(files)))
    members = np.array([X @ W * n for n in (1, 2, 4)])
    assert said(export) == members.mean(axis=0)
    assert said(export, "sigma") == members.std(axis=0)


def test_an_ensembles_members_may_have_different_opsets(bench):
    """The bounds of Clip and the axes of Unsqueeze became inputs, and Softmax changed its meaning, between these."""
    body = "m = MatMul(x, w) c = Clip<min=-1.0, max=1.0>(m) u = Unsqueeze<axes=[2]>(c) s = Softmax(u) y = Flatten(s)"
    files = {"old.onnx": graph(body, opset=9, ir=4, w=W), "new.onnx": linear()}
    old = np.exp(np.clip(X @ W, -1, 1))
    assert said(bench.export(bench.candidate(files, model=list(files)))) == (old / old.sum(1)[:, None] + X @ W) / 2


def test_an_ensembles_members_may_have_different_ml_opsets(bench):
    body = "s = ai.onnx.ml.Scaler<offset=[0.0], scale=[2.0]>(x) y = MatMul(s, w)"
    files = {f"{n}.onnx": graph(body, opset=12 + n, domains=f', "ai.onnx.ml" : {n}', w=W) for n in (1, 3)}
    assert said(bench.faithful(bench.candidate(files, model=list(files)))) == 2 * X @ W


def test_a_member_that_cannot_be_converted_is_named(bench):
    trees = (
        'y = ai.onnx.ml.TreeEnsembleRegressor<n_targets=2, nodes_treeids=[0], nodes_nodeids=[0], nodes_modes=["LEAF"], '
        "nodes_featureids=[0], nodes_values=[0.0], nodes_truenodeids=[0], nodes_falsenodeids=[0], target_treeids=[0], "
        "target_nodeids=[0], target_ids=[0], target_weights=[1.0]>(x)"
    )
    scaled = "s = ai.onnx.ml.Scaler<offset=[0.0], scale=[2.0]>(x) y = MatMul(s, w)"
    files = {
        "a.onnx": graph(scaled, domains=', "ai.onnx.ml" : 5', w=W),
        "b.onnx": graph(trees, domains=', "ai.onnx.ml" : 1'),
    }
    assert "member 2 has ai.onnx.ml opset 1" in bench.refusal(bench.candidate(files, model=list(files))).message


def test_each_seed_is_exported_and_one_can_be_chosen(bench):
    export = bench.export(bench.candidate({"a.onnx": linear(), "b.onnx": linear(-W)}, seeds=["b.onnx"]))
    assert [seed.name for seed in export.seeds] == ["a.onnx", "b.onnx"]
    assert said(export.choose(1)) == -X @ W
    assert bench.gate("parity", export.choose(1)).status == "pass"


def test_a_wrapped_branch_still_reads_the_weights_outside_it(bench):
    body = """s = ReduceSum<keepdims=0>(x) c = Greater(s, zero) y = If(c) <
        then_branch = yes () => (float[1,2] p) { p = MatMul(x, w) },
        else_branch = no () => (float[1,2] q) { q = MatMul(x, v) }>"""
    branching = graph(body, "float[1,4] x", "float[1,2] y", zero=0.0, w=W, v=2 * W)
    export = bench.faithful(bench.candidate({"m.onnx": branching}, output_scaling={"offset": 1, "scale": 1}))
    assert said(export) == np.where(X.sum(axis=1, keepdims=True) > 0, 1, 2) * (X @ W) + 1


def test_state_tensors_are_paired_by_name(bench):
    body = "p = MatMul(x, w) h_out = Tanh(p) c_out = Add(c_in, h_in) y = Add(c_out, h_out)"
    inputs, outputs = (
        "float[1,2] h_in, float[1,4] x, float[1,2] c_in",
        "float[1,2] y, float[1,2] c_out, float[1,2] h_out",
    )
    model = bench.faithful(bench.candidate({"m.onnx": graph(body, inputs, outputs, w=W)})).model
    assert model.predict(X, np.arange(9) == 0).command == pytest.approx(np.tanh(X @ W).cumsum(axis=0), abs=1e-5)
    assert model.binding.state.high[0] < 1.01 < 128 < model.binding.state.high[2]


def classifier(tmp_path, classes):
    return Bench(tmp_path, outputs=[{"name": "u", "classes": classes}], task="classification", tables=False)


def test_a_lone_classifier_is_told_to_give_logits_or_probabilities(tmp_path):
    bench = classifier(tmp_path, ["no", "yes"])
    one = {"outputs": "float[N,1] y", "w": W[:, 1:] - W[:, :1]}
    for model in (
        linear(),
        graph("z = MatMul(x, w) y = Softmax(z)", w=W),
        graph("y = MatMul(x, w)", **one),
        graph("z = MatMul(x, w) y = Sigmoid(z)", **one),
    ):
        found = bench.faithful(bench.candidate({"m.onnx": model})).model.predict(X).probabilities
        assert found == pytest.approx(np.exp(X @ W) / np.exp(X @ W).sum(axis=1, keepdims=True), abs=1e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["linear", "forest", "mlp", "boosted", "ridge"])
def test_scikit_learn_models_keep_their_meaning(tmp_path, kind):
    skl2onnx = pytest.importorskip("skl2onnx")
    from sklearn import ensemble, linear_model, neural_network, pipeline, preprocessing

    x = np.random.default_rng(0).uniform(-2, 2, (300, 4)).astype(np.float32)
    learner = {
        "linear": linear_model.LogisticRegression(),
        "forest": ensemble.RandomForestClassifier(5, random_state=0),
        "mlp": neural_network.MLPClassifier(8, max_iter=20, random_state=0),
        "boosted": ensemble.GradientBoostingRegressor(n_estimators=5),
        "ridge": linear_model.Ridge(),
    }[kind]
    fitted = pipeline.make_pipeline(preprocessing.StandardScaler(), learner)
    if hasattr(learner, "predict_proba"):
        bench = classifier(tmp_path, classes := ["new", "worn", "failed"])
        wanted = fitted.fit(x, np.array(classes)[x[:, :3].argmax(axis=1)]).predict_proba(X)[:, [1, 2, 0]]
    else:
        bench, wanted = Bench(tmp_path, outputs=1), fitted.fit(x, x @ W[:, 0]).predict(X)[:, None]
    export = bench.faithful(bench.candidate({"m.onnx": skl2onnx.to_onnx(fitted, x[:1])}) / "m.onnx")
    assert said(export, *export.model.binding.outputs) == wanted


def deep(first=1.0):
    random = np.random.default_rng(0)
    hidden, last = random.normal(0, 0.2, (4, 512)), random.normal(0, 0.05, (512, 2))
    hidden[0] *= first
    body = "s = Mul(x, k) h = MatMul(s, a) t = Relu(h) y = MatMul(t, b)"
    return graph(body, a=hidden, b=last, k=[1 / first, 1, 1, 1])


@pytest.mark.parametrize(("precision", "share"), [("fp16", 0.55), ("int8", 0.5)])
def test_an_edge_build_is_smaller_and_passes_parity_and_repeats(tmp_path, precision, share):
    bench = Bench(tmp_path, edge={"precision": precision})
    exports = [bench.faithful(bench.candidate({"m.onnx": deep()})) for _ in range(2)]
    assert len(exports[0].model.onnx) < share * deep().ByteSize()
    assert exports[0].model.onnx == exports[1].model.onnx


def test_int8_that_drifts_fails_parity(tmp_path):
    bench = Bench(tmp_path, edge={"precision": "int8"})
    export = bench.export(bench.candidate({"m.onnx": deep(first=1000)}))
    assert "int8" in failures(bench.gate("parity", export))["parity.typical"]


def with_edge(bench, offline, edge):
    export = bench.export(bench.candidate({"m.onnx": offline, "e.onnx": edge}, edge="e.onnx"))
    return failures(bench.gate("parity", export))


def test_fp16_that_overflows_inside_the_range_fails_parity(tmp_path):
    bench = Bench(tmp_path, edge={"precision": "fp16"})
    edge = graph("p = MatMul(x, w) h = Cast<to=10>(p) y = Cast<to=1>(h)", w=W * 8000)
    assert list(with_edge(bench, linear(W * 8000), edge)) == ["parity.non_finite"]


def test_a_clamp_that_hides_nan_fails_parity(bench):
    root = "s = Add(x, k) r = Sqrt(s) p = MatMul(r, w)"
    hiding = graph(f"{root} n = IsNaN(p) y = Where(n, k, p)", w=W, k=9.0)
    assert list(with_edge(bench, graph(f"{root} y = Identity(p)", w=W, k=9.0), hiding)) == ["parity.non_finite"]


def test_a_huge_value_at_a_corner_does_not_hide_a_drift_on_typical_rows(bench):
    body = "e = Exp(x) p = MatMul(e, w) y = Add(p, k)"
    assert "parity.typical" in with_edge(bench, graph(body, w=W, k=0.0), graph(body, w=W, k=0.01))


def test_an_edge_file_that_differs_only_in_a_batch_fails_parity(bench):
    edge = graph("m = ReduceMean<axes=[0]>(x) d = Sub(x, m) s = Add(x, d) y = MatMul(s, w)", w=W)
    assert list(with_edge(bench, linear(), edge)) == ["parity.batch"]


def test_an_edge_file_that_lacks_a_clamp_fails_beyond_typical_rows(bench):
    offline = graph("c = Clip(x, low, high) y = MatMul(c, w)", w=W, low=-9.0, high=9.0)
    assert list(with_edge(bench, offline, linear())) == ["parity.corners", "parity.range"]


def test_a_flag_with_another_threshold_fails_parity_and_rounding_does_not(bench):
    def flagged(test, edge):
        body = f"value = MatMul(x, w) a = Abs(x) m = ReduceMax<axes=[1]>(a) abstain = {test}(m, k)"
        return graph(body, outputs="float[N,2] value, bool[N,1] abstain", w=W, k=edge)

    assert not with_edge(bench, flagged("Greater", 2.0), flagged("GreaterOrEqual", 2.0))
    assert "abstain is 0" in with_edge(bench, flagged("Greater", 2.0), flagged("Greater", 2.2))["parity.range"]


def test_graphs_past_the_limits_are_refused(bench):
    calls = [
        f'<domain: "own", opset_import: ["own" : 1]> f{n} (a) => (b) {{ c = own.f{n + 1}(a) b = own.f{n + 1}(c) }}'
        for n in range(40)
    ]
    model = graph("y = own.f0(x)", domains=', "own" : 1')
    model.functions.extend(map(onnx.parser.parse_function, calls))
    assert bench.refusal(bench.candidate({"m.onnx": model})).code == "export.too_large"
    with (path := bench.fresh() / "m.onnx").open("wb") as file:
        file.truncate(2 << 30)
    assert bench.refusal(path).code == "export.too_large"


@pytest.mark.slow
def test_a_graph_that_loops_for_ever_is_stopped(bench):
    inner = "g (int64 i, bool go, float[N,4] a) => (bool on, float[N,4] b) { on = Identity(go) b = Neg(a) }"
    model = graph(f"r = Loop<body = {inner}>(n, yes, x) y = MatMul(r, w)", w=W, n=2**62, yes=True)
    assert bench.refusal(bench.candidate({"m.onnx": model})).code == "export.time_limit"


def test_a_scratch_folder_that_cannot_be_written_blames_the_environment(bench):
    with pytest.raises(BadEnvironment):
        export_candidate(bench.candidate({"m.onnx": linear()}), bench.slot, None, bench.folder / "train.csv" / "x")


@pytest.mark.parametrize(("limit", "status"), [("1s", "pass"), ("0.01us", "fail")])
def test_latency_passes_a_small_model_and_fails_a_limit_that_nothing_meets(tmp_path, limit, status):
    bench = Bench(tmp_path, gates={"latency": {"max_p99": limit}})
    assert bench.gate("latency", bench.export(bench.candidate({"m.onnx": linear()}))).status == status


def test_the_latency_bound_is_the_binomial_order_statistic():
    from scipy.special import bdtr

    from interlock.gates.latency import bounding_rank

    for calls in (500, 2000, 50_000):
        rank = bounding_rank(calls)
        assert bdtr(rank - 1, calls, 0.99) >= 0.99 > bdtr(rank - 2, calls, 0.99)


QLKNN = {
    "Ati": [0, 16], "Ate": [0, 16], "Ane": [-5, 5], "Ani": [-15, 15], "q": [0.66, 10], "smag": [-1, 4],
    "x": [0.1, 0.95], "Ti_Te": [0.25, 2.5], "LogNuStar": [-5, 0], "normni": [0.7, 1],
}  # fmt: skip


def test_qlknn_reproduces_its_reference_rows(tmp_path, shared):
    inputs = [{"name": name, "range": span} for name, span in QLKNN.items()]
    bench = Bench(tmp_path, inputs, [{"name": name, "limits": [0, 999]} for name in ("gamma_max", "efeITG", "efiITG")])
    export = bench.faithful(shared / "qlknn/qlknn_7_11.onnx")
    x, t = sorted(np.load(shared / "qlknn/qlknn_7_11_test_data.npz").values(), key=lambda table: -table.shape[1])
    p = np.maximum(t, 0)
    wanted = np.column_stack([p[:, 7], p[:, 0] * t[:, 1], p[:, 0]])
    assert export.model.predict(x).command == pytest.approx(wanted, abs=5e-5)


def test_the_go1_policy_is_freed_and_gives_the_same_rows(tmp_path, shared):
    import onnxruntime

    bench = Bench(
        tmp_path, [{"name": "obs", "count": 48, "range": [-5, 5]}], [{"name": "a", "count": 12, "limits": [-1, 1]}]
    )
    model = bench.faithful(path := shared / "robots/go1_policy.onnx").model
    x = np.random.default_rng(0).normal(size=(50, 48)).astype(np.float32)
    session = onnxruntime.InferenceSession(path)
    assert not model.binding.single_row
    assert model.predict(x).command == pytest.approx(
        np.vstack([session.run(None, {"obs": r[None]})[0] for r in x]), abs=1e-5
    )


def test_batch_norm_at_an_old_opset_is_read_as_inference(bench):
    body = "n = BatchNormalization<momentum=0.9>(x, k, k, k, k) y = MatMul(n, w)"
    export = bench.faithful(bench.candidate({"m.onnx": graph(body, opset=11, w=W, k=[1.0] * 4)}))
    assert export.model.predict(X).command == pytest.approx(X @ W, abs=1e-3)


@pytest.mark.parametrize("operator", ["Softmax", "LogSoftmax<axis=1>", "Hardmax<axis=-2>", "Softmax<axis=2>"])
def test_softmax_at_an_old_opset_spans_all_its_trailing_axes(bench, operator):
    body = f"square = Reshape(x, s) n = {operator}(square) flat = Flatten(n) y = MatMul(flat, w)"
    export = bench.export(bench.candidate({"m.onnx": graph(body, opset=11, w=W, s=[-1, 2, 2])}))
    assert not failures(bench.gate("parity", export))


def test_a_relu_cell_has_a_reference(bench):
    body = 's = Unsqueeze(x, first) h = RNN<hidden_size=4, activations=["Relu"]>(s, cell, cell) f = Squeeze(h, both)'
    model = graph(body + " y = MatMul(f, w)", w=W, cell=np.eye(4, dtype=np.float32)[None], first=[0], both=[0, 1])
    export = bench.export(bench.candidate({"m.onnx": model}))
    assert not failures(bench.gate("parity", export))
    assert export.model.predict(X).command == pytest.approx(np.maximum(X, 0) @ W, abs=1e-5)


def test_a_name_that_is_not_text_is_refused(bench):
    content = linear().SerializeToString().replace(b"MatMul", b"Mat\xfful")
    assert "not text" in bench.refusal(bench.candidate({"m.onnx": content})).message


def test_a_last_layer_of_zeros_is_not_taken_for_an_unfinished_copy(bench):
    model = graph("p = MatMul(x, w) q = MatMul(x, unused) y = Add(p, q)", w=W, unused=np.zeros((4, 2)))
    options = {"save_as_external_data": True, "location": "m.data", "size_threshold": 0}
    assert said(bench.export(bench.candidate({"m.onnx": lambda path: onnx.save(model, path, **options)}))) == X @ W


def test_a_file_that_is_right_only_in_large_batches_is_judged_as_a_controller_runs_it(bench):
    body = "s = Shape<end=1>(x) big = Greater(s, n) p = MatMul(x, w) q = Neg(p) y = Where(big, p, q)"
    export = bench.export(bench.candidate({"m.onnx": graph(body, w=W, n=300)}))
    many = np.resize(X, (1024, 4))
    assert said(export, x=many) == -many @ W
    assert list(failures(bench.gate("parity", export))) == ["parity.batch"]

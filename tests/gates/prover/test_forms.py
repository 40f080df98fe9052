"""Graphs that ONNX Runtime loads, and computes otherwise than they read, or would if it were let optimise them."""

import numpy as np
import onnx
import pytest
from onnx import helper
from prover_graphs import graph

from interlock.controller.runner import open_session
from interlock.gates.prover.exposed import Exposed, compare_nodes_alone
from interlock.gates.prover.intervals import propagate
from interlock.gates.prover.lowering import OPERATORS, lower
from interlock.gates.prover.program import Atom, Unsupported
from interlock.gates.prover.search import Search

CONSTANTS = {
    "row": [1, -1],
    "line": [1, 1, 4],
    "square": [1, 2, 2],
    "last": [-1],
    "pads": [0, 0, 1, 0, 0, 1],
    "one": 1.0,
    "two": 2.0,
    "four": 4.0,
    "step": 0.05,
    "fine": 0.0005,
    "pair": [1.0, 2.0],
    "c": [1.0, 2, 3, 4],
    "c14": [[1.0, 2, 3, 4]],
    "kernel": np.ones((1, 1, 1)),
    "cell": np.ones((1, 4, 4)),
    "largest": [2**63 - 1],
    "huge": [[2**32 + 5]],
    "zero8": np.uint8(120),
    "zero16": np.uint16(30000),
    "signed": np.int8(0),
    "zeros": np.zeros(4, np.int8),
    "w8": np.arange(-120, 120, 15, dtype=np.int8).reshape(4, 4),
    "u8": np.ones((4, 4), np.uint8),
    "top32": np.int32(2**31 - 1),
    "b32": np.int32([5, 6, 7, 8]),
    "h2048": np.float16(2048),
    "h1": np.float16(1),
}
LINE, SQUARE = "s = Reshape(x, line);", "s = Reshape(x, square);"
DATA = "q = QuantizeLinear(x, step, zero8); d = DequantizeLinear(q, step, zero8);"
WEIGHTS, BIAS = "v = DequantizeLinear(w8, step, signed);", "b = DequantizeLinear(b32, two);"
AGAIN = "r = QuantizeLinear(m, one, zero8); t = DequantizeLinear(r, one, zero8)"


def norm(difference="s, m", exponent="two", quotient="d, r", keep=1):
    return (
        f"{SQUARE} m = ReduceMean<keepdims={keep}>(s, last); d = Sub({difference}); p = Pow(d, {exponent});"
        f"v = ReduceMean<keepdims={keep}>(p, last); e = Add(v, step); r = Sqrt(e); n = Div({quotient});"
        "g = Mul(n, pair); t = Add(g, pair)"
    )


def build(body, opset=21, batch=1):
    return graph(body + "; y = Reshape(t, row)", 4, batch=batch, opset=opset, **CONSTANTS)


def lowered(model):
    return lower(model, {"x": (1, 4)}, ["y"], machine=True)


def assert_refused(model, cause):
    open_session(model.SerializeToString())
    with pytest.raises(Unsupported, match=cause):
        lowered(model)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (LINE + 't = Conv<strides=[4], auto_pad="SAME_UPPER">(s, kernel)', "stride longer"),
        (LINE + "t = MaxPool<kernel_shape=[2], dilations=[5], pads=[1, 1]>(s)", "only padding"),
        (LINE + "t = RNN<hidden_size=4, clip=0.0>(s, cell, cell)", "clip"),
        (SQUARE + "u = Abs(s); a = Add(s, u); t = LayerNormalization<axis=1>(a, pair, pair)", "fewer elements"),
        (SQUARE + "t = ReduceSum<keepdims=2>(s, last)", "keepdims is 2"),
        (DATA + "m = MatMulInteger(q, w8); t = Cast<to=1>(m)", "saturate"),
        (SQUARE + "t = GroupNormalization<num_groups=2, stash_type=10>(s, pair, pair)", "attribute stash_type"),
        (
            "l, t = ai.onnx.ml.LinearClassifier<coefficients=[1.,2.,3.,4.], intercepts=[5.], classlabels_ints=[0,1],"
            'post_transform="PROBIT">(x)',
            "PROBIT",
        ),
        (
            'l, s = ai.onnx.ml.LinearClassifier<coefficients=[1.,2.,3.,4.], intercepts=[5.], classlabels_strings=["0",'
            '"900"]>(x); t = Cast<to=1>(l)',
            "'l' has no model",
        ),
        ("i = ArgMax<axis=1>(x); t = Gather(pair, i)", "pass the end"),
        (
            "t = ai.onnx.ml.LinearRegressor<coefficients=[1.,2.,3.,4.,1.,1.,1.,1.], intercepts=[5.], targets=2>(x)",
            "agree",
        ),
        (
            "t = ai.onnx.ml.TreeEnsembleRegressor<nodes_treeids=[0,0,1,0], nodes_nodeids=[0,1,0,2], n_targets=1,"
            'nodes_featureids=[0,0,0,0], nodes_modes=["BRANCH_LEQ","LEAF","LEAF","LEAF"], nodes_values=[0.,0.,0.,0.],'
            "nodes_truenodeids=[1,0,0,0], nodes_falsenodeids=[2,0,0,0], target_treeids=[0,0,1],"
            "target_nodeids=[1,2,0], target_ids=[0,0,0], target_weights=[1.,2.,7.]>(x)",
            "listed together",
        ),
        (
            "t = ai.onnx.ml.TreeEnsembleRegressor<nodes_treeids=[0,0,0], nodes_nodeids=[0,1,2], n_targets=1,"
            'nodes_featureids=[0,0,0], nodes_modes=["BRANCH_LEQ","LEAF","LEAF"], nodes_values=[0.,0.,900.],'
            "nodes_truenodeids=[1,0,0], nodes_falsenodeids=[2,0,0], target_treeids=[0], target_nodeids=[1],"
            "target_ids=[0], target_weights=[1.]>(x)",
            "no weight",
        ),
    ],
)
def test_a_form_that_the_runtime_misreads_is_refused(body, cause):
    assert_refused(build(body), cause)


def test_batch_normalisation_of_each_element_is_refused():
    assert_refused(build(LINE + "t = BatchNormalization<spatial=0>(s, c14, c14, c14, c14)", opset=7), "spatial")


def test_two_opsets_are_refused():
    model = build(SQUARE + "t = Softmax(s)")
    model.opset_import.append(helper.make_opsetid("", 11))
    assert_refused(model, "opsets")


def test_a_wrong_declared_shape_is_refused():
    model = build("h = Shape(x); u = Reshape(x, h); n = Shape<end=1>(u); f = Cast<to=1>(n); t = Mul(x, f)", batch="N")
    model.graph.value_info.append(helper.make_tensor_value_info("u", onnx.TensorProto.FLOAT, [7, 4]))
    assert_refused(model, r"declared as \[7, 4\]")


@pytest.mark.parametrize(
    ("domain", "name", "rest", "cause"),
    [
        ("", "Relu", "(a) => (o) { o = Tanh(a) }", "of its own"),
        ("com.microsoft", "Gelu", "(a) => (o) { o = Tanh(a) }", "of its own"),
        ("my", "F", "<k: float = 5.0> (a) => (o) { o = LeakyRelu<alpha: float = @k>(a) }", "defaults"),
    ],
)
def test_a_function_that_inlining_would_change_is_refused(domain, name, rest, cause):
    model = build(f"t = {domain}.{name}(x)" if domain else f"t = {name}(x)")
    model.functions.append(onnx.parser.parse_function(f'<domain: "{domain}", opset_import: ["" : 21]> {name} {rest}'))
    model.opset_import.extend([helper.make_opsetid(domain, 1)] if domain else [])
    assert_refused(model, cause)


@pytest.mark.parametrize(
    ("body", "centre", "spread"),
    [
        (SQUARE + "t = GroupNormalization<num_groups=2>(s, pair, pair)", 1000, 0.1),
        (LINE + "p = Pad(s, pads); t = MaxPool<kernel_shape=[2]>(p)", -5, 1),
        (norm(difference="m, s"), 0, 2),
        (norm(exponent="four"), 0, 2),
        (norm(quotient="r, d"), 0, 2),
        (norm(keep=0), 0, 2),
        (DATA + WEIGHTS + BIAS + "m = Gemm(d, v, b);" + AGAIN, 0, 2),
        (DATA + "v = DequantizeLinear<axis=0>(w8, c, zeros); m = MatMul(d, v);" + AGAIN, 0, 0.1),
        (DATA + "m = Identity(d);" + AGAIN, 0, 2),
        ("n = Neg(step); r = Relu(x); q = QuantizeLinear(r, n); t = DequantizeLinear(q, n)", 0, 2),
        ("d = Cast<to=11>(x); s = Softplus(d); t = Cast<to=1>(s)", 1000, 1),
        ("d = Cast<to=10>(x); s = Softplus(d); t = Cast<to=1>(s)", 1000, 1),
        ("d = Cast<to=11>(x); s = Selu(d); t = Cast<to=1>(s)", 0, 2),
        ("h = Cast<to=10>(x); s = ReduceLogSumExp(h); t = Cast<to=1>(s)", 1000, 1),
        ('t = ai.onnx.ml.Normalizer<norm="L2">(x)', 0, 3e-19),
        ("n = Neg(c); r = Relu(x); z = Neg(r); t = Pow(z, n)", -5, 1),
        (DATA + "m = MatMulInteger(q, u8); a = Add(m, top32); t = Cast<to=1>(a)", 0, 2),
        (WEIGHTS + "u = Mul(v, one); t = MatMul(x, u)", 0, 2),
        (
            WEIGHTS + "q = QuantizeLinear(x, fine, zero16); d = DequantizeLinear(q, fine, zero16); t = MatMul(d, v)",
            0,
            2,
        ),
        (DATA + "v = DequantizeLinear<axis=0>(w8, c, zeros); u = Transpose(v); t = MatMul(d, u)", 0, 2),
        ("i = Cast<to=7>(x); j = Concat<axis=1>(huge, i); k = Cast<to=6>(j); t = Cast<to=1>(k)", 0, 2),
        ("a = Add(h2048, h1); d = Sub(a, h2048); h = Cast<to=10>(x); e = Mul(h, d); t = Cast<to=1>(e)", 0, 2),
    ],
)
def test_the_bounds_cover_what_the_runtime_really_does(body, centre, spread):
    model = build(body, opset=18 if "d = Cast" in body else 21)  # There the runtime expands these into formulas.
    session, result = open_session(model.SerializeToString()), lowered(model)
    for x in np.random.default_rng(0).normal(centre, spread, (12, 4)).astype(np.float32):
        bounds = propagate(result.program, x.astype(float), x.astype(float))
        assert bounds.admit(result.outputs["y"], session.run(None, {"x": x[None]})[0].ravel())


def test_a_difference_that_a_clamp_hides_is_seen():
    believed, run = (build(f"u = LeakyRelu<alpha={alpha}>(x); t = Max(u, one)") for alpha in (0.1, 5.0))
    result, x = lowered(believed), -np.ones(4)
    with pytest.raises(Unsupported, match="LeakyRelu"):
        Exposed(run, result).compare({"x": np.float32([x])}, propagate(result.program, x, x))


def test_a_difference_behind_a_narrow_peak_is_seen(monkeypatch):
    model = build("a = Abs(x); n = Less(a, fine); p = Cast<to=1>(n); t = Tanh(p)")
    monkeypatch.setitem(OPERATORS, "Tanh", OPERATORS["Neg"])
    with pytest.raises(Unsupported, match="Tanh"):
        compare_nodes_alone(model, lowered(model), {"x": np.ones((1, 4), np.float32)})


def test_a_shape_that_constant_folding_gets_wrong_is_seen():
    model = build(
        "s = Slice(x, last, largest, last, last); h = Shape(s); f = Cast<to=1>(h); k = ReduceMin(f); t = Mul(x, k)"
    )
    result, x = lowered(model), np.zeros(4)
    assert not open_session(model.SerializeToString()).run(None, {"x": np.ones((1, 4), np.float32)})[0].any()
    with pytest.raises(Unsupported, match="Shape"):
        Exposed(model, result).compare({"x": np.float32([x])}, propagate(result.program, x, x))


def test_two_readers_of_a_half_precision_tensor_may_see_different_values():
    model = build(
        "h = Cast<to=10>(x); m = Mul(h, h); r = Identity(m); a = Cast<to=1>(m); b = Cast<to=1>(r); t = Sub(a, b)"
    )
    result, x = lowered(model), np.full(4, 33.125)
    seen = open_session(model.SerializeToString()).run(None, {"x": np.float32([x])})[0][0, 0]
    assert seen > 0.1
    reached = (Atom(int(result.outputs["y"][0]), -1.0, -0.1),)
    search = Search(result.program, propagate(result.program, x, x), [reached], np.zeros(0, int), True, lambda _: False)
    search.run(10, np.inf)
    assert not search.proved


def test_a_half_precision_constant_that_is_not_folded_is_refused():
    model = build("k = Cast<to=10>(step); h = Cast<to=10>(x); a = Add(h, k); t = Cast<to=1>(a)")
    lowered(model)
    model.graph.input.append(helper.make_tensor_value_info("step", onnx.TensorProto.FLOAT, []))
    assert_refused(model, "weights among its inputs")

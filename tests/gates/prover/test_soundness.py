"""ONNX Runtime's outputs never leave the proved bounds, for every operator and for random graphs."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper
from prover_graphs import graph

from interlock.controller.runner import ModelError, open_session
from interlock.gates.prover import attack, clamps, curves
from interlock.gates.prover.exposed import Exposed
from interlock.gates.prover.intervals import propagate
from interlock.gates.prover.lowering import lower
from interlock.gates.prover.operators import OPERATORS
from interlock.gates.prover.program import SINGLE, Atom
from interlock.gates.prover.search import Search

WIDTH = 4
NONE = np.zeros(0, dtype=np.int64)
_random = np.random.default_rng(0)
CONSTANTS = {
    **{name: _random.normal(size=shape) for name, shape in [("w", (4, 4)), ("b", 4), ("c", 4), ("w3", (2, 2, 2))]},
    **{f"cell{n}": _random.normal(size=(1, 4 * n, 4)) for n in (1, 3, 4)},
    **{f"back{n}": _random.normal(size=(1, 4 * n, 4)) for n in (1, 3, 4)},
    **{f"bias{n}": _random.normal(size=(1, 8 * n)) for n in (1, 3, 4)},
    "kernel": _random.normal(size=(2, 1, 2)),
    "kernel2": _random.normal(size=(1, 1, 2, 2)),
    "sparse": np.eye(64, 4) + 2 * np.eye(64, 4, -9) * [0, 1, 1, 0],
    "many": [1, 16],
    "pair": [0.7, -1.3],
    "positive": [0.5, 1.0, 2.0, 3.0],
    "low": -0.3,
    "high": 0.7,
    "two": 2.0,
    "three": 3.0,
    "half": 0.5,
    "odd": 1.7,
    "eps": 1e-5,
    "step": 0.05,
    "one": 1.0,
    "root2": 1.41421,
    "cubic": 0.044715,
    "tilt": 0.7978845608,
    "minus2": -2.0,
    "first": [0],
    "second": [1],
    "last": [-1],
    "far": [-9],
    "end": [4],
    "mixed": [2, 0, 3, 0],
    "axis": 1,
    "row": [1, -1],
    "square": [1, 2, 2],
    "line": [1, 1, 4],
    "image": [1, 1, 2, 2],
    "pads": [0, 1, 0, 2],
    "places": [[0, 1], [0, 3]],
    "picks": [[3, 1]],
    "twice": [1, 2],
    "wide": [1, 2, 4],
    "yes": True,
    "zero8": np.uint8(120),
    "signed": np.int8(0),
    "w8": _random.integers(-127, 128, (4, 4)).astype(np.int8),
    "u8": _random.integers(0, 256, (4, 4)).astype(np.uint8),
}

UNARY = "Abs Atan Ceil Celu Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity LeakyRelu Log LogSoftmax Mish Neg"
UNARY += " Reciprocal Relu Round Selu Sigmoid Sign Sin Softmax Softplus Softsign Sqrt Tan Tanh Dropout LpNormalization"
REDUCTIONS = "Sum Mean Max Min Prod L1 L2 SumSquare LogSumExp"
OTHER = "o = Gemm(x, w, b);"
QUANTISED = "q = QuantizeLinear(x, step, zero8); d = DequantizeLinear(q, step, zero8);"
TREE = (
    "nodes_treeids=[0,0,0,0,0,1,1,1], nodes_nodeids=[0,1,2,3,4,0,1,2], nodes_featureids=[0,1,0,0,0,2,0,0],"
    'nodes_modes=["BRANCH_LEQ","BRANCH_GT","LEAF","LEAF","LEAF","BRANCH_LT","LEAF","LEAF"],'
    "nodes_values=[0.0,0.5,0.0,0.0,0.0,1.0,0.0,0.0], nodes_truenodeids=[1,3,0,0,0,1,0,0],"
    "nodes_falsenodeids=[2,4,0,0,0,2,0,0], {0}_treeids=[0,0,0,1,1], {0}_nodeids=[2,3,4,1,2],"
    "{0}_weights=[1.0,-2.0,0.3,0.1,5.0]"
)
# Each makes t from x. Those that keep the shape [1, 4] are also the parts of the random graphs.
SAME_SHAPE = {
    **{name: f"t = {name}(x)" for name in UNARY.split()},
    **{name: f"{OTHER} t = {name}(x, o)" for name in ("Add", "Sub", "Mul", "Div", "Max", "Min")},
    **{f"{name} constant": f"t = {name}(c, x)" for name in ("Add", "Sub", "Mul", "Div", "Max", "Min")},
    **{name: f"{OTHER} t = {name}(x, o, c)" for name in ("Sum", "Mean")},
    **{f"Pow {name}": f"t = Pow(x, {name})" for name in ("two", "three", "half", "odd", "minus2")},
    **{
        name: f"{OTHER} m = {name}(x, o); t = Where(m, c, o)"
        for name in ("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal")
    },
    **{
        name: f"m = Less(x, c); n = GreaterOrEqual(x, one); k = {name}(m, n); j = Not(k); t = Cast<to=1>(j)"
        for name in ("And", "Or", "Xor")
    },
    **{
        name: f"e = Exp(x); s = Log(x); a = Mul(e, s); m = {name}(a); t = Where(m, b, x)" for name in ("IsNaN", "IsInf")
    },
    "Divide by constant": "t = Div(x, c)",
    "Gemm": "t = Gemm<alpha=0.5, beta=-2.0, transB=1>(x, w, b)",
    "MatMul": "m = MatMul(x, w); t = Add(m, b)",
    "sparse MatMul": "u = Tile(x, many); t = Gemm(u, sparse, b)",
    "residual": "s = Mul(x, half); m = MatMul(s, w); t = Add(m, x)",
    "Clip": "t = Clip(x, low, high)",
    "PRelu": "t = PRelu(x, c)",
    "Elu with a corner": "t = Elu<alpha=2.5>(x)",
    "Gelu by tanh": 't = Gelu<approximate="tanh">(x)',
    "spelled-out Gelu": "d = Div(x, root2); e = Erf(d); a = Add(e, one); m = Mul(x, a); t = Mul(m, half)",
    "spelled-out fast Gelu": "p = Pow(x, three); m = Mul(p, cubic); a = Add(x, m); s = Mul(a, tilt); h = Tanh(s);"
    "u = Add(h, one); v = Mul(x, half); t = Mul(v, u)",
    "SiLU": "s = Sigmoid(x); t = Mul(x, s)",
    "square": "t = Mul(x, x)",
    "Where as a clamp": "m = Greater(x, high); t = Where(m, high, x)",
    "guarded division": "m = Greater(x, half); r = Div(c, x); l = Sub(one, x); s = Log(l); t = Where(m, r, s)",
    "guarded root": "m = LessOrEqual(high, x); l = Sub(x, half); s = Sqrt(l); t = Where(m, s, x)",
    "NaN replaced": "s = Sqrt(x); a = Max(s, minus2); m = IsNaN(a); t = Where(m, c, a)",
    "truncation": "i = Cast<to=7>(x); t = Cast<to=1>(i)",
    "half precision": "h = Cast<to=10>(x); v = CastLike(w, h); m = MatMul(h, v); a = Tanh(m); s = Mul(a, m);"
    "t = Cast<to=1>(s)",
    "double precision": "h = Cast<to=11>(x); s = Mul(h, h); a = Sub(s, h); t = Cast<to=1>(a)",
    "CumSum": "t = CumSum<exclusive=1, reverse=1>(x, axis)",
    "BatchNormalization": f"{OTHER} t = BatchNormalization(o, c, b, c, positive)",
    "LayerNormalization": "t = LayerNormalization(x, c, b)",
    "spelled-out LayerNormalization": "m = ReduceMean(x, last); d = Sub(x, m); s = Pow(d, two);"
    "v = ReduceMean(s, last); e = Add(v, eps); r = Sqrt(e); n = Div(d, r); g = Mul(n, c); t = Add(g, b)",
    "quantise": QUANTISED + "t = Identity(d)",
    "quantised product": QUANTISED + "v = DequantizeLinear(w8, step, signed); m = MatMul(d, v);"
    "r = QuantizeLinear(m, half, zero8); t = DequantizeLinear(r, half, zero8)",
    "quantised weights": "v = DequantizeLinear(w8, step, signed); t = MatMul(x, v)",
    "quantised activations": QUANTISED + "m = Gemm(d, w, b); r = QuantizeLinear(m, step, zero8);"
    "t = DequantizeLinear(r, step, zero8)",
    "QLinearMatMul": QUANTISED + "r = QLinearMatMul(q, step, zero8, u8, step, zero8, half, zero8);"
    "t = DequantizeLinear(r, half, zero8)",
    "dynamic quantisation": "q, s, z = DynamicQuantizeLinear(x); m = MatMulInteger(q, u8, z, zero8);"
    "f = Cast<to=1>(m); k = Mul(s, step); t = Mul(f, k)",
    "Scaler": "t = ai.onnx.ml.Scaler<offset=[1.0, 2.0, 0.0, -1.0], scale=[0.3, 2.0, 1.0, -1.0]>(x)",
    **{f"Normalizer {n}": f't = ai.onnx.ml.Normalizer<norm="{n}">(x)' for n in ("MAX", "L1", "L2")},
    "Gather": "t = Gather<axis=1>(x, mixed)",
    "Slice": "t = Slice(x, last, far, second, last)",
}
CASES = {
    **SAME_SHAPE,
    **{f"Reduce{name}": f"t = Reduce{name}(x, second)" for name in REDUCTIONS.split()},
    **{name: f"i = {name}<axis=1>(x); t = Gather(c, i)" for name in ("ArgMax", "ArgMin")},
    "products of variables": "u = Transpose(x); m = MatMul(u, x); t = MatMul(w, m)",
    "batched MatMul": "s = Reshape(x, square); t = MatMul(s, w3)",
    "Conv": "s = Reshape(x, square); t = Conv<group=2, pads=[1, 0]>(s, kernel, pair)",
    "strided Conv": 's = Reshape(x, line); t = Conv<strides=[3], auto_pad="SAME_LOWER">(s, kernel)',
    "Conv 2-D": "s = Reshape(x, image); t = Conv<pads=[1, 1, 1, 0], dilations=[2, 1]>(s, kernel2)",
    "folded Conv": "s = Reshape(x, line); v = Conv(s, kernel); p = Abs(pair);"
    "t = BatchNormalization(v, pair, pair, pair, p)",
    **{n: f"s = Reshape(x, line); t = {n}<kernel_shape=[2], pads=[1, 1]>(s)" for n in ("MaxPool", "AveragePool")},
    **{name: f"s = Reshape(x, square); t = {name}(s)" for name in ("GlobalMaxPool", "GlobalAveragePool")},
    "InstanceNormalization": "s = Reshape(x, square); t = InstanceNormalization(s, pair, pair)",
    "GroupNormalization": "s = Reshape(x, square); t = GroupNormalization<num_groups=1>(s, pair, pair)",
    "RMSNormalization": "t = RMSNormalization(x, c)",
    "Swish": "t = Swish<alpha=1.5>(x)",
    **{
        name: f"s = Reshape(x, line); u = Concat<axis=0>(s, s); h = Tanh(s); t = {op}"
        f"(u, cell{n}, back{n}, bias{n}, , h)"
        for name, op, n in [
            ("RNN", "RNN<hidden_size=4>", 1),
            ("GRU", "GRU<hidden_size=4>", 3),
            ("GRU as torch has it", "GRU<hidden_size=4, linear_before_reset=1>", 3),
            ("LSTM", "LSTM<hidden_size=4>", 4),
        ]
    },
    "shapes": "s = Shape(x); n = Size(x); k = Constant<value_ints=[1]>(); z = ConstantOfShape(s); a = Add(x, z);"
    "u = Unsqueeze(a, k); e = Expand(u, wide); q = Squeeze(e, first); f = Flatten<axis=0>(q); t = Tile(f, twice)",
    "Split": "u, v = Split<axis=1, num_outputs=2>(x); t = Sub(u, v)",
    **{f"Pad {mode}": f't = Pad<mode="{mode}">(x, pads, odd)' for mode in ("constant", "edge", "reflect")},
    "Trilu": "s = Reshape(x, square); t = Trilu<upper=0>(s)",
    **{
        f"SVMRegressor {kind}": "t = ai.onnx.ml.SVMRegressor<n_supports=2, coefficients=[1.5, -0.7], rho=[0.2],"
        f'support_vectors=[1.0, 0.0, 0.5, 2.0, -1.0, 0.3, 0.0, 1.0], kernel_type="{kind}",'
        "kernel_params=[0.3, 0.5, 3.0]>(x)"
        for kind in ("LINEAR", "POLY", "RBF", "SIGMOID")
    },
    "GatherND": "t = GatherND(x, places)",
    "ScatterND": "t = ScatterND(x, places, pair)",
    "elements": "g = GatherElements<axis=1>(x, picks); n = Neg(g); t = ScatterElements<axis=1>(x, picks, n)",
    "If": "t = If<then_branch = a () => (float[1, 4] u) { u = Relu(x) }, else_branch = e () => (float[1, 4] v)"
    "{ v = Neg(x) }>(yes)",
    "If on data": "s = ReduceSum(x); m = Greater(s, one); t = If<then_branch = a () => (float[1, 4] u) { u = Relu(x) },"
    "else_branch = e () => (float[1, 4] v) { v = Mul(x, c) }>(m)",
    "ArrayFeatureExtractor": "t = ai.onnx.ml.ArrayFeatureExtractor(x, mixed)",
    "Imputer": "s = Sqrt(x); t = ai.onnx.ml.Imputer<imputed_value_floats=[2.0], replaced_value_float=nan>(s)",
    "LinearRegressor": "t = ai.onnx.ml.LinearRegressor<coefficients=[1.0, -2.0, 0.1, 3.0], intercepts=[0.5]>(x)",
    "LinearClassifier": "l, t = ai.onnx.ml.LinearClassifier<coefficients=[1.0, -2.0, 0.1, 3.0, 0.0, 1.0, 1.0, 2.0],"
    'intercepts=[0.5, 0.0], classlabels_ints=[0, 1], post_transform="SOFTMAX">(x)',
    "TreeEnsembleRegressor": f"t = ai.onnx.ml.TreeEnsembleRegressor<{TREE.format('target')}, target_ids=[0,0,0,1,1],"
    "n_targets=2, base_values=[0.5, 0.25]>(x)",
    **{
        f"TreeEnsembleClassifier {labels}": f"l, t = ai.onnx.ml.TreeEnsembleClassifier<{TREE.format('class')},"
        f"class_ids={ids}, classlabels_int64s={labels}>(x)"
        for ids, labels in [([0, 0, 0, 0, 0], [0, 1]), ([0, 1, 2, 1, 1], [0, 1, 2])]
    },
}
# The prover knows these only as far as bounds, or not to the last bit of a coarse type.
INEXACT = ("quantis", "QLinear", "half precision", "TreeEnsembleClassifier [0, 1]")


def build(body, dtype=np.float32):
    """The body works in `dtype`."""
    opset = 24 if "Swish<" in body or "RMSNorm" in body else 21
    if dtype is not np.float32:
        to = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        body = (
            body.replace("Identity(x)", f"Cast<to={to}>(x)").replace(" t = Add(", " sum = Add(")
            + "; t = Cast<to=1>(sum)"
        )
    model = graph(body + "; y = Reshape(t, row)", WIDTH, batch=1, opset=opset, **CONSTANTS)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(dtype), tensor.name))
    return model


class Subject:
    def __init__(self, body, dtype=np.float32):
        model = build(body, dtype)
        self.session = open_session(model.SerializeToString())
        lowered = lower(model, {"x": (1, WIDTH)}, ["y"], machine=True)
        self.program, self.outputs = lowered.program, lowered.outputs["y"]
        self.exposed = Exposed(model, lowered)

    def run(self, points):
        return np.array([self.session.run(None, {"x": point[None]})[0].ravel() for point in points], dtype=np.float64)

    def check(self, low, high, random):
        """Intervals and clamps contain what the runtime gives, and branch and bound cannot prove it out of reach."""
        low, high = low.astype(np.float32).astype(float), high.astype(np.float32).astype(float)
        shares = np.clip(random.uniform(-1, 2, (24, WIDTH)), 0, 1)
        points = np.vstack([low * (1 - shares) + high * shares, np.zeros(WIDTH), np.ones(WIDTH)])
        seen = self.run(np.clip(points, low, high).astype(np.float32))
        self.exposed.compare({"x": np.float32([low])}, propagate(self.program, low, low))
        bounds = propagate(self.program, low, high)
        assert not (np.isnan(seen) & ~bounds.nan[self.outputs]).any()
        assert not ((seen < bounds.low[self.outputs]) | (seen > bounds.high[self.outputs])).any()

        def proves(clauses, finite):
            search = Search(self.program, bounds, clauses, finite, True, lambda _: False)
            search.run(1, np.inf)
            return search.proved

        if not np.isfinite(seen).all():
            assert not proves([], self.outputs)
            return
        for sign in (1.0, -1.0):
            column, other = random.integers(len(self.outputs), size=2)
            row = (sign * seen[:, column]).argmin()
            reached = [Atom(int(self.outputs[c]), sign, sign * seen[row, c]) for c in (column, other)]
            assert not proves([tuple(reached[: random.integers(1, 3)])], NONE)
            most = clamps.most(self.program, bounds, {int(self.outputs[column]): -sign}, -np.inf)
            assert most >= -sign * seen[row, column]


def boxes(random, count):
    """Ordinary, narrow and single-point boxes, then some at the ends of float32."""
    for index in range(count):
        scale = random.choice([1.0, 1.0, 4.0, 30.0] if index % 3 else [1e-42, 1e-20, 1e4, 1e7, 1e19, 1e38])
        centre = random.uniform(-1, 1, WIDTH) * scale
        centre = abs(centre) if index % 2 else centre
        radius = scale * random.choice([0, 1e-6, 1e-2, 0.3, 2.0]) * random.choice([0, 1, 1], WIDTH)
        yield centre - radius, centre + radius


def test_every_operator_has_a_case():
    used = {node.op_type for body in CASES.values() for node in build(body).graph.node}
    assert set(OPERATORS) <= used


@pytest.mark.parametrize("name", CASES)
def test_the_runtime_stays_inside_the_bounds(name):
    subject, random = Subject(CASES[name]), np.random.default_rng(len(name))
    for low, high in boxes(random, 9):
        subject.check(low, high, random)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_runtime_stays_inside_the_bounds_of_many_boxes(name):
    subject, random = Subject(CASES[name]), np.random.default_rng(1000)
    for low, high in boxes(random, 120):
        subject.check(low, high, random)


@pytest.mark.parametrize("name", [name for name in CASES if not any(part in name for part in INEXACT)])
def test_the_bounds_of_a_point_are_tight(name):
    subject, point = Subject(CASES[name]), np.float32([0.31, 1.2, 0.77, 2.1])
    (seen,), exact = subject.run([point]), point.astype(float)
    bounds = propagate(subject.program, exact, exact)
    for ours in (bounds.low, bounds.high, attack.evaluate(subject.program, exact[None])[:, 0]):
        np.testing.assert_allclose(ours[subject.outputs], seen, atol=5e-3, rtol=2e-3)


def chained(names, sources):
    """Each part reads the result of an earlier one, and the last is added to another."""
    parts = []
    for index, (name, source) in enumerate(zip(names, sources, strict=False), start=1):
        part = build(SAME_SHAPE[name]).graph.node[:-1]
        made = {output for node in part for output in node.output}
        renamed = {"x": f"t_{index - 1 - source % index}", **{output: f"{output}_{index}" for output in made}}
        for node in part:
            node.input[:], node.output[:] = ([renamed.get(n, n) for n in side] for side in (node.input, node.output))
            parts.append(onnx.printer.to_text(node))
    return f"t_0 = Identity(x); {';'.join(parts)}; t = Add(t_{len(names)}, t_{sources[-1] % len(names)})"


_GRAPHS = (
    st.lists(st.sampled_from([*SAME_SHAPE, *["MatMul", "Relu", "Tanh", "Max", "Clip"] * 8]), min_size=2, max_size=7),
    st.lists(st.sampled_from([0, 0, 0, 1, 2]), min_size=8, max_size=8),
    st.integers(0, 2**32),
)


def check_graph(names, sources, seed):
    subject, random = Subject(chained(names, sources)), np.random.default_rng(seed)
    for low, high in boxes(random, 5):
        subject.check(low, high, random)


@given(*_GRAPHS)
def test_random_graphs(names, sources, seed):
    check_graph(names, sources, seed)


@pytest.mark.slow
@settings(max_examples=800)
@given(*_GRAPHS)
def test_many_random_graphs(names, sources, seed):
    check_graph(names, sources, seed)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_random_graphs_in_other_types(dtype):
    random, checked = np.random.default_rng(0), 0
    parts = [
        name for name, body in SAME_SHAPE.items() if not any(word in body for word in ("Cast", "Quantize", ".ml."))
    ]
    for _ in range(400):
        names = random.choice(parts + ["Sub", "Identity", "Gather", "Max"] * 6, random.integers(2, 6))
        try:
            subject = Subject(chained(names, random.choice([0, 0, 1, 2], 8)), dtype)
        except ModelError:  # The runtime has no kernel of this type.
            continue
        checked += 1
        for low, high in boxes(random, 5):
            subject.check(low, high, random)
    assert checked > 100


CURVES = "Tanh Sigmoid Exp Log Sqrt Sin Cos Erf Softplus Elu Gelu Silu Atan Softsign"


@pytest.mark.parametrize("name", CURVES.split())
def test_this_machines_kernels_use_under_half_of_their_allowance(name):
    x = np.arange(0, 2**32, 20011, dtype=np.uint64).astype(np.uint32).view(np.float32)
    body = "s = Sigmoid(x); y = Mul(x, s)" if name == "Silu" else f"y = {name}(x)"
    seen = open_session(graph(body, 1).SerializeToString()).run(None, {"x": x[:, None]})[0][:, 0]
    kind = getattr(curves, name.upper())
    shape = curves.SHAPES[kind]
    with np.errstate(all="ignore"):
        exact = curves.value(kind, x.astype(float), 1.0)
        allowed = SINGLE.unit * (
            shape.relative * abs(exact) + shape.absolute + shape.of_argument * abs(x.astype(float))
        )
        usable = np.isfinite(x) & (abs(exact) < SINGLE.top) & (abs(x) >= SINGLE.tiny)
        assert (abs(seen - exact) <= allowed / 2 + SINGLE.tiny)[usable].all()
    assert (seen[usable] >= shape.floor).all()

"""One node with a random opset, type, shape and attributes: the prover refuses it, or bounds what the runtime gives."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from interlock.controller.runner import open_session
from interlock.gates.prover.intervals import propagate
from interlock.gates.prover.lowering import OPERATORS, lower
from interlock.gates.prover.program import Unsupported

SCHEMAS = {schema.name: schema for schema in onnx.defs.get_all_schemas() if schema.name in OPERATORS}
# These need inputs that fit together in ways that chance seldom finds, and have cases in test_soundness.py.
LEFT_OUT = (
    "Constant",
    "If",
    "Imputer",
    "GatherND",
    "MatMulInteger",
    "QLinearMatMul",
    "Scatter",
    "Tree",
    "SVM",
    "Linear",
)
NAMES = sorted(name for name in SCHEMAS if not name.startswith(LEFT_OUT))
SCALES = [1.0, 1.0, 1.0, 6.0, 40.0, 1e-44, 1e-23, 1e-18, 1e-6, 300.0, 1e5, 1e10, 2e19, 2e38]
WORDS = {
    "approximate": ["none", "tanh"],
    "auto_pad": ["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"],
    "direction": ["forward", "forward", "reverse"],
    "mode": ["constant", "edge", "reflect", "wrap"],
    "norm": ["MAX", "L1", "L2"],
}


class Draw:
    """A model that casts x to `dtype`, applies the node, and casts its first result back."""

    def __init__(self, name, random):
        self.random, self.nodes, self.stored, self.inputs = random, [], [], {}
        self.dtype = random.choice([np.float32] * 4 + [np.float16, np.float64, np.float64, np.int32, np.int64])
        if name == "Div" and np.issubdtype(self.dtype, np.integer):
            self.dtype = np.float32  # The runtime's process dies where a quotient of integers overflows.
        opset, domain = int(random.integers(7, 27)), SCHEMAS[name].domain
        schema = onnx.defs.get_schema(name, 1 if domain else opset, domain)
        windowed = name.endswith(("Conv", "Pool"))
        rank = random.integers(3, 5) if windowed else 2 if name == "Gemm" else random.integers(1, 5)
        self.shape = tuple(random.integers(1, 6 if windowed else 4, 3 if "hidden_size" in schema.attributes else rank))
        attributes = {
            key: value
            for key, attribute in schema.attributes.items()
            if (attribute.required or key == "hidden_size" or random.random() < 0.4)
            and (value := self.attribute(key, attribute.type.name)) is not None
        }
        formal = [*schema.inputs, *schema.inputs[-1:] * (schema.inputs[-1].option.name == "Variadic") * 2]
        inputs = [self.input(schema, place, each, attributes) for place, each in enumerate(formal)]
        while not inputs[-1]:
            inputs.pop()
        outputs = ["t", "u", "v"][: max(schema.min_output, 2 if name == "Split" else 1)]
        self.nodes.append(helper.make_node(name, inputs, outputs, domain=domain, **attributes))
        self.nodes.append(helper.make_node("Cast", ["t"], ["y"], to=onnx.TensorProto.FLOAT))
        declared = [helper.make_tensor_value_info(key, 1, shape) for key, shape in self.inputs.items()]
        body = helper.make_graph(self.nodes, "g", declared, [helper.make_empty_tensor_value_info("y")], self.stored)
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid("ai.onnx.ml", 1)]
        self.model = helper.make_model(body, opset_imports=opsets, ir_version=10)

    def attribute(self, name, kind):
        random, rank = self.random, len(self.shape)
        if name in ("kernel_shape", "strides", "dilations", "pads"):
            return random.integers(0, 3, 2 * rank - 4) if name == "pads" else random.integers(1, 4, rank - 2)
        if name in ("axis", "axes"):
            return int(random.integers(-rank, rank)) if name == "axis" else self.axes()
        if name in ("group", "num_groups", "hidden_size", "num_outputs", "p"):
            return 2 if name == "num_outputs" else int(random.integers(1, 3))
        if name in ("to", "stash_type", "output_dtype", "precision"):
            return int(random.choice([1, 1, 2, 3, 6, 7, 9, 10, 11]))
        if kind == "FLOAT":
            return float(random.choice([0.0, 1e-5, 0.3, 1.0, 2.5, -0.7, 1e4]))
        if kind == "FLOATS":
            return random.normal(size=random.choice([1, self.shape[-1]]))
        return int(random.integers(2)) if kind == "INT" else str(random.choice(WORDS[name])) if name in WORDS else None

    def axes(self):
        rank = len(self.shape)
        return self.random.permutation(rank)[: self.random.integers(1, rank + 1)] - rank * self.random.integers(2)

    def input(self, schema, place, formal, attributes):
        random, shape, name, op = self.random, self.shape, f"i{place}", schema.name
        if formal.option.name == "Optional" and (random.random() < 0.4 or formal.name in ("sequence_lens", "P")):
            return ""
        if formal.name == "split":
            return self.store(name, [1, shape[attributes.get("axis", 0)] - 1])
        allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
        types = allowed.get(formal.type_str, [formal.type_str])
        if place and set(types) <= {"tensor(int32)", "tensor(int64)"} and "Quant" not in op.title():
            sizes = {"pads": 2 * len(shape), "repeats": len(shape)}
            values = self.axes() if formal.name == "axes" else random.integers(-1, 4, sizes.get(formal.name, 1))
            return self.store(name, values[0] if formal.name in ("axis", "k") else values)
        dtype = self.dtype if "tensor(float)" in types else np.bool_ if types == ["tensor(bool)"] else np.uint8
        if gates := {"RNN": 1, "GRU": 3, "LSTM": 4}.get(op):
            size = attributes["hidden_size"]
            rows = gates * size
            shape = [shape, (1, rows, shape[2]), (1, rows, size), (1, 2 * rows), (), *[(1, shape[1], size)] * 2][place]
        elif place and op == "Conv":
            kernel = attributes.get("kernel_shape", [2] * (len(shape) - 2))
            shape = (2, shape[1] // attributes.get("group", 1), *kernel) if place == 1 else (2,)
        elif place and op.startswith(("Batch", "Instance", "Group")):
            shape = shape[1:2]
        elif place and op == "Clip":
            shape = ()
        elif place == 1 and op in ("Gemm", "MatMul"):
            shape = (*shape[: random.integers(len(shape))][:-2], shape[-1], shape[-1])
        elif place and op != "Concat":
            shape = tuple(size if random.random() < 0.8 else 1 for size in shape[random.integers(len(shape) + 1) :])
        weights = op.endswith(("Normalization", "Conv", "PRelu", "Linear", "Pad")) or (gates and place < 5)
        if place and (weights or random.random() < 0.5):
            values = random.choice([0.0, 0.5, 1.0, 2.0, 3.0, -1.0, -2.0, *random.normal(size=7)], shape)
            return self.store(
                name, (abs(values) if dtype is np.uint8 or "var" in formal.name else values).astype(dtype)
            )
        self.inputs[f"x{place}"] = tuple(map(int, shape))
        if dtype is np.uint8:
            self.nodes.append(
                helper.make_node("QuantizeLinear", [f"x{place}", self.store("s", np.float32(0.1))], [name])
            )
        else:
            to = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            self.nodes.append(helper.make_node("Cast", [f"x{place}"], [name], to=to))
        return name

    def store(self, name, values):
        self.stored.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def feed(self):
        """Some rows are all of one size, some mix sizes, and some lie close around a large value."""
        random, feed = self.random, {}
        for name, shape in self.inputs.items():
            values = random.uniform(-1, 1, shape) * random.choice(SCALES, shape if random.random() < 0.3 else ())
            values = values + random.choice([0, 0, 0, 0, 1e3])
            feed[name] = np.asarray(np.round(values) if random.random() < 0.1 else values, np.float32)
        return feed


def compared(name, seed, points):
    """Whether the runtime could run this draw, and the prover had a model of it."""
    try:
        draw = Draw(name, np.random.default_rng([NAMES.index(name), seed]))
        session, feeds = open_session(draw.model.SerializeToString()), [draw.feed() for _ in range(points)]
        results = [session.run(None, feed)[0] for feed in feeds]
    except Exception:  # No such node in that opset, or one that the runtime refuses.
        return False
    try:
        lowered = lower(draw.model, draw.inputs, ["y"], machine=True)
    except Unsupported:
        return False
    for feed, seen in zip(feeds, results, strict=True):
        point = np.concatenate([values.ravel() for values in feed.values()], dtype=np.float64)
        bounds, ids = propagate(lowered.program, point, point), lowered.outputs["y"]
        assert seen.shape == lowered.computed["y"].shape, onnx.printer.to_text(draw.model)
        assert bounds.admit(ids, seen.ravel()), f"seed {seed}: {onnx.printer.to_text(draw.model)}\n{feed}\n{seen}"
    return True


def test_a_few_draws_of_each_operator():
    assert sum(compared(name, seed, 4) for name in NAMES for seed in range(6)) > 2 * len(NAMES)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_many_draws(name):
    assert sum(compared(name, seed, 12) for seed in range(300)) > 0

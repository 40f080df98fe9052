"""Random `ai.onnx.ml` models, odd ones too: the prover refuses each, or bounds what the runtime gives."""

import numpy as np
import pytest
from onnx import helper
from prover_graphs import graph

from interlock.controller.runner import open_session
from interlock.gates.prover.intervals import propagate
from interlock.gates.prover.lowering import lower
from interlock.gates.prover.program import Unsupported

BRANCHES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GT", "BRANCH_GTE"]


def halves(random, count):
    """Coarse, so that inputs land on thresholds."""
    return np.round(random.normal(size=count) * 2) / 2


def linear(random, width, regressor):
    counted = {"targets": width} if regressor else {"classlabels_ints": random.permutation(7)[: max(width, 2)] - 2}
    return {"coefficients": halves(random, 4 * width), "intercepts": halves(random, width), **counted}


def machine(random, *_):
    count, degree = int(random.integers(3)), random.choice([0, 1, 2, 3, 5, 2.5])
    return {
        "n_supports": count,
        "support_vectors": halves(random, 4 * count) if count else None,
        "coefficients": halves(random, count or 4),
        "rho": halves(random, 1),
        "kernel_type": str(random.choice(["LINEAR", "POLY", "RBF", "SIGMOID"])),
        "kernel_params": [*halves(random, 2), degree],
        "one_class": int(random.random() < 0.1),
    }


def forest(random, width, regressor):
    trees, prefix = int(random.integers(1, 4)), "target" if regressor else "class"
    places = [(tree, leaf, column) for tree in range(trees) for leaf in (2, 3, 4) for column in range(width)]
    weighted = np.transpose([place for place in places if random.random() < 0.9] or places)
    bases = random.integers(1, 3) if width == 2 and not regressor else width
    return {
        "nodes_treeids": random.permutation(trees).repeat(5),
        "nodes_nodeids": [0, 1, 2, 3, 4] * trees,
        "nodes_featureids": random.integers(4, size=5 * trees),
        "nodes_modes": [str(random.choice(BRANCHES)) if node % 5 < 2 else "LEAF" for node in range(5 * trees)],
        "nodes_values": halves(random, 5 * trees),
        "nodes_truenodeids": [1, 3, 0, 0, 0] * trees,
        "nodes_falsenodeids": [2, 4, 0, 0, 0] * trees,
        **{f"{prefix}_{name}": ids for name, ids in zip(("treeids", "nodeids", "ids"), weighted, strict=True)},
        f"{prefix}_weights": halves(random, weighted.shape[1]),
        "base_values": 30 * halves(random, bases) if random.random() < 0.5 else None,
        "aggregate_function": str(random.choice(["SUM", "AVERAGE"])) if regressor else None,
        **({"n_targets": width} if regressor else {"classlabels_int64s": random.permutation(7)[:width] - 2}),
    }


KINDS = {
    "LinearRegressor": linear,
    "LinearClassifier": linear,
    "SVMRegressor": machine,
    "TreeEnsembleRegressor": forest,
    "TreeEnsembleClassifier": forest,
}


def compared(name, seed):
    random, regressor = np.random.default_rng(seed), name.endswith("Regressor")
    attributes = KINDS[name](random, int(random.integers(1, 4)), regressor)
    attributes["post_transform"] = str(random.choice([*["NONE"] * 4, "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT"]))
    outputs = ["scores"] if regressor else ["label", "scores"]
    model = graph(f"t = Cast<to=1>({random.choice([*outputs, 'scores'])}); y = Reshape(t, row)", 4, row=[1, -1])
    model.graph.node.insert(0, helper.make_node(name, ["x"], outputs, domain="ai.onnx.ml", **attributes))
    try:
        lowered = lower(model, {"x": (1, 4)}, ["y"], machine=True)
    except Unsupported:
        return False
    session = open_session(model.SerializeToString())
    for scale in (1, 1, 1, 1, 1.3, 1e-20, 100, 1e30):
        x = np.float32(halves(random, 4) * scale)
        bounds = propagate(lowered.program, x.astype(float), x.astype(float))
        assert bounds.admit(lowered.outputs["y"], session.run(None, {"x": x[None]})[0].ravel()), (seed, attributes, x)
    return True


@pytest.mark.parametrize("draws", [25, pytest.param(600, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", KINDS)
def test_the_runtime_stays_inside_the_bounds(name, draws):
    assert sum(compared(name, seed) for seed in range(draws)) > draws / 6

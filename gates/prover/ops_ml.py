"""The ai.onnx.ml operators that scikit-learn's and the boosting libraries' converters write."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from interlock.gates.prover import curves
from interlock.gates.prover import program as p
from interlock.gates.prover.builder import Symbolic, Tensor
from interlock.gates.prover.operators import Call, operator
from interlock.gates.prover.ops_norms import softmax
from interlock.gates.prover.ops_products import matmul
from interlock.gates.prover.program import Ids, Unsupported

_FLOAT = np.dtype(np.float32)


def _rows(call: Call) -> Symbolic:
    if call.x.dtype != _FLOAT:
        raise Unsupported(f"an input of type {call.x.dtype}")
    return Symbolic(np.atleast_2d(call.x.ids), _FLOAT)


def _numbers(call: Call, name: str, default: Any = ()) -> NDArray[np.float64]:
    return np.asarray(call.attribute(name, call.attribute(f"{name}_as_tensor", default)), dtype=np.float64)


def _transformed(call: Call, scores: Symbolic) -> Symbolic:
    match call.attribute("post_transform", "NONE"):
        case "NONE":
            return scores
        case "LOGISTIC":
            return call.builder.curve(curves.SIGMOID, scores)
        case "SOFTMAX" if scores.shape[-1] > 1:
            return softmax(call.builder, scores)
    raise Unsupported(f"the post_transform {call.attribute('post_transform')}")


def _two_classes(call: Call, scores: Symbolic) -> Symbolic:
    """The runtime derives two scores from one in several ways. Each gives finite scores of about the same size."""
    b = call.builder
    _transformed(call, scores)  # Refuses those that may not.
    size = b.affine(b.total(b.leaky(scores, -1.0)), 1.0, 1.0)
    return b.noise(Symbolic(size.ids[:, None].repeat(2, axis=1), _FLOAT), 2.0)


def _label(call: Call, rows: int) -> Tensor | None:
    """Known only to lie among the labels. Text has no model."""
    if call.attribute("classlabels_strings"):
        return None
    b, labels = call.builder, call.attribute("classlabels_ints", call.attribute("classlabels_int64s", [0]))
    size = b.symbolic(np.full(rows, float(max(map(abs, labels)) + 1)))
    return Symbolic(b.known(b.noise(size, 1.0), min(*labels, 0), max(*labels, 1)).ids, np.dtype(np.int64))


@operator("Scaler")
def _scaler(call: Call) -> Tensor:
    b = call.builder
    centred = b.affine(Symbolic(call.x.ids, _FLOAT), 1.0, -_numbers(call, "offset", 0.0), 2)
    return b.affine(centred, _numbers(call, "scale", 1.0), 0.0, 2)


@operator("Normalizer")
def _normalizer(call: Call) -> Tensor:
    b, x, norm = call.builder, _rows(call), call.attribute("norm", "MAX")
    if norm == "MAX":
        unit = b.divide(x, Symbolic(b.extreme_of(p.MAXIMUM, x).ids[:, None], _FLOAT))
    elif norm == "L1":
        # A row of zeros is left as it is, so the result is always a share of one.
        size = b.clip(b.total(b.leaky(x, -1.0)), 2.0**-100, np.inf)
        cap = 1 + b.precision(_FLOAT).drift(x.shape[-1] + 16)
        share = b.known(b.divide(x, Symbolic(size.ids[:, None], _FLOAT)), -cap, cap)
        speck = b.greater(np.array(2.0**-99), Symbolic(size.ids[:, None], _FLOAT))
        unit = b.symbolic(b.select(speck, b.noise(b.symbolic(np.ones(x.shape, _FLOAT)), cap), share))
    else:
        # The kernel takes the root last, and so loses what underflows or overflows in a square.
        squares = b.curve(curves.SQUARE, x)
        size = b.curve(curves.SQRT, b.divide(squares, Symbolic(b.total(squares).ids[:, None], _FLOAT)))
        unit = b.symbolic(b.select(b.greater(np.array(0.0), x), b.affine(size, -1.0, 0.0), size))
    return Symbolic(unit.ids.reshape(call.x.shape), _FLOAT)


@operator("Imputer")
def _imputer(call: Call) -> Tensor:
    if not np.isnan(call.attribute("replaced_value_float", 0.0)):
        raise Unsupported("imputing anything but NaN")
    missing = call.builder.map(p.IS_NAN, [call.x], np.dtype(bool))
    return call.builder.select(missing, _numbers(call, "imputed_value_floats").astype(_FLOAT), call.x)


@operator("LinearRegressor", "LinearClassifier")
def _linear_model(call: Call) -> Tensor | list[Tensor | None]:
    b, x = call.builder, _rows(call)
    weights = _numbers(call, "coefficients").reshape(-1, x.shape[1]).T
    intercepts = _numbers(call, "intercepts", np.zeros(weights.shape[1]))
    targets = call.attribute("targets", 1) if call.op == "LinearRegressor" else len(intercepts)
    if not weights.shape[1] == len(intercepts) == targets:
        raise Unsupported("coefficients, intercepts and targets whose numbers do not agree")
    scores = b.add(matmul(b, x, weights), intercepts)
    if call.op == "LinearRegressor":
        return scores
    return [_label(call, x.shape[0]), _two_classes(call, scores) if targets == 1 else _transformed(call, scores)]


@operator("SVMRegressor")
def _support_vectors(call: Call) -> Tensor:
    b, x, count = call.builder, _rows(call), call.attribute("n_supports", 0)
    kind, vectors = call.attribute("kernel_type", "LINEAR"), _numbers(call, "support_vectors")
    gamma, shift, degree = _numbers(call, "kernel_params", (0, 0, 0))
    if count > 0:
        vectors = vectors.reshape(count, x.shape[1])
        if kind == "RBF":
            squares = b.curve(curves.SQUARE, b.add(Symbolic(x.ids[:, None], _FLOAT), vectors, -1.0))
            x = b.curve(curves.EXP, b.total(squares, -gamma))
        elif kind == "LINEAR":
            x = matmul(b, x, vectors.T)
        elif kind == "SIGMOID" or (kind == "POLY" and degree in range(1, 65)):
            x = b.add(matmul(b, x, gamma * vectors.T), np.array(shift))
            x = b.power(x, int(degree)) if kind == "POLY" else b.curve(curves.TANH, x)
        else:
            raise Unsupported(f"the kernel {kind} of degree {degree:g}")
    weights = _numbers(call, "coefficients").reshape(x.shape[1], 1)
    return b.add(matmul(b, x, weights), _numbers(call, "rho").reshape(1))


@operator("TreeEnsembleRegressor", "TreeEnsembleClassifier")
def _forest(call: Call) -> Tensor | list[Tensor | None]:
    b, x, regressor = call.builder, _rows(call), call.op.endswith("Regressor")
    prefix = "target" if regressor else "class"
    keys = zip(call.attribute("nodes_treeids"), call.attribute("nodes_nodeids"), strict=True)
    place = {key: index for index, key in enumerate(keys)}
    tree_of = np.array(call.attribute("nodes_treeids"))
    if len(place) < len(tree_of) or np.count_nonzero(np.diff(tree_of)) >= len(np.unique(tree_of)):
        raise Unsupported("a tree whose nodes are not listed together, once each")
    columns = np.array(call.attribute(f"{prefix}_ids"))
    labels = call.attribute("classlabels_int64s", call.attribute("classlabels_strings"))
    width = call.attribute("n_targets") if regressor else len(labels)
    if width < 2 and not regressor:
        raise Unsupported("a classifier with one class")
    leaves = np.zeros((len(place), width))
    at = [
        place[key] for key in zip(call.attribute(f"{prefix}_treeids"), call.attribute(f"{prefix}_nodeids"), strict=True)
    ]
    if len(set(zip(at, columns, strict=True))) < len(at):
        raise Unsupported("a leaf with two weights for one target")
    bare = np.array(call.attribute("nodes_modes")) == b"LEAF"
    bare[at] = False
    if width == 1 and _numbers(call, "nodes_values")[bare].any():
        raise Unsupported("a leaf with no weight, for which the runtime takes its entry in nodes_values")
    leaves[at, columns] = _numbers(call, f"{prefix}_weights")
    trees = Symbolic(np.stack([_trees(call, row, place, leaves).T for row in x.ids]), _FLOAT)

    aggregate = call.attribute("aggregate_function", "SUM")
    if aggregate not in ("SUM", "AVERAGE"):
        raise Unsupported(f"the aggregate_function {aggregate}")
    base = _numbers(call, "base_values", [0.0])
    if base.any() and width > (1 if regressor else 2):
        # The runtime drops the base value of a target that no leaf of a row has a weight for.
        if len(base) != width:
            raise Unsupported("base values that are not one for each target")
        weighted = np.zeros(leaves.shape, dtype=np.bool_)
        weighted[at, columns] = weighted[np.array(call.attribute("nodes_modes")) != b"LEAF"] = True
        if not np.any([weighted[tree_of == tree].all(axis=0) for tree in np.unique(tree_of)], axis=0).all():
            raise Unsupported("a base value for a target that a row's leaves may all leave out")
    scores = b.add(b.total(trees, 1 / trees.shape[-1] if aggregate == "AVERAGE" else 1.0), base)
    if regressor:
        return scores
    return [_label(call, x.shape[0]), _two_classes(call, scores) if width == 2 else _transformed(call, scores)]


def _trees(call: Call, row: Ids, place: dict[tuple[int, int], int], leaves: NDArray[np.float64]) -> Ids:
    """[trees, targets]. Each branch selects between its children, from the leaves up."""
    b, modes, trees = call.builder, np.array(call.attribute("nodes_modes")), call.attribute("nodes_treeids")
    done = modes == b"LEAF"
    if not np.isin(modes, (b"LEAF", b"BRANCH_LEQ", b"BRANCH_LT", b"BRANCH_GTE", b"BRANCH_GT")).all():
        raise Unsupported("a branch on equality or membership")
    yes, no = (
        np.array([0 if leaf else place[tree, child] for leaf, tree, child in zip(done, trees, children, strict=True)])
        for children in (call.attribute("nodes_truenodeids"), call.attribute("nodes_falsenodeids"))
    )
    upward = np.isin(modes, (b"BRANCH_GTE", b"BRANCH_GT"))
    above, below = np.where(upward, yes, no), np.where(upward, no, yes)
    thresholds = _numbers(call, "nodes_values").astype(np.float32).astype(np.float64)
    thresholds = np.where(np.isin(modes, (b"BRANCH_LT", b"BRANCH_GTE")), np.nextafter(thresholds, -np.inf), thresholds)
    features = np.array(call.attribute("nodes_featureids"))
    values = b.symbolic(leaves.astype(_FLOAT)).ids
    while (ready := np.flatnonzero(~done & done[above] & done[below])).size:
        test = b.greater(Symbolic(row[features[ready], None], _FLOAT), thresholds[ready, None])
        branches = Symbolic(values[above[ready]], _FLOAT), Symbolic(values[below[ready]], _FLOAT)
        values[ready], done[ready] = b.symbolic(b.select(test, *branches)).ids, True
    if not done.all():
        raise Unsupported("a tree with a cycle")
    return values[np.unique(trees, return_index=True)[1]]

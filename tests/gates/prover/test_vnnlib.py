import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from interlock.artifacts.errors import BadConfig
from interlock.gates.prover import vnnlib
from interlock.gates.prover.instances import Instance, read_instances
from interlock.gates.prover.vnnlib import Condition, parse_property, read_property

NAMES = "".join(f"(declare-const {name} Real)\n" for name in ("X_0", "X_1", "Y_0", "Y_1"))
BOX = NAMES + "(assert (>= X_0 -1)) (assert (<= X_0 1)) ; a (comment\n(assert (<= 0 X_1 (/ 1 2)))\n"
X0, X1, Y0, Y1 = ("X", 0), ("X", 1), ("Y", 0), ("Y", 1)


def test_bounds_on_inputs_become_a_box_and_the_rest_cases():
    (region,) = parse_property(BOX + "(assert (or (> Y_0 (- 2.5e0)) (<= (+ Y_0 (* 2 X_1)) Y_1)))").regions
    assert (region.low.tolist(), region.high.tolist()) == ([-1, 0], [1, 0.5])
    assert region.cases == [(Condition(((Y0, -1),), 2.5, True),), (Condition(((X1, 2), (Y0, 1), (Y1, -1)), 0),)]


def test_alternative_boxes_are_separate_regions_and_empty_ones_are_dropped():
    regions = parse_property(BOX + "(assert (or (<= X_0 -0.5) (>= X_0 0.5) (>= X_0 2))) (assert (<= Y_0 0))").regions
    assert [(region.low[0], region.high[0]) for region in regions] == [(-1, -0.5), (0.5, 1)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "at least one input"),
        (BOX + "(assert (<= Y_0 1)", "cut short"),
        (BOX + ")", "no opening"),
        (BOX + "(assert (<= Y_7 1))", "Y_7 is neither"),
        (BOX + "(assert (<= Y_0 nan))", "nan is neither"),
        (BOX + "(assert (<= Y_0 1,5))", "1,5 is neither"),
        (BOX + "(assert (<= Y_0 1e999))", "too large"),
        (BOX + "(assert (<= (* Y_0 Y_1) 1))", "only linear"),
        (BOX + "(declare-const Y_3 Real)", "must all be declared"),
        (BOX + "(declare-const speed Real)", "not 'speed'"),
        (NAMES + "(assert (<= X_0 1))", "X_0 needs a lower and an upper bound"),
        (BOX + "(assert " + "(not " * 5000, "nested 64 deep"),
        (BOX + "(assert (or (<= Y_0 1) (<= Y_1 1)))" * 40, "250,000 cases"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_bad_property_is_refused_by_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_property(text)


def test_files_as_they_are_saved(tmp_path, monkeypatch):
    path, text = tmp_path / "p.vnnlib", BOX + "(assert (<= Y_0 1)) ; caf\u00e9\n(check-sat)"
    for encoding, newline in (("utf-8-sig", "\r\n"), ("latin-1", "\r")):
        path.write_bytes(text.replace("\n", newline).encode(encoding))
        assert read_property(path).regions[0].cases == [(Condition(((Y0, 1),), 1),)]
    path.write_text(text, encoding="utf-16")
    with pytest.raises(BadConfig, match="not UTF-8"):
        read_property(path)
    monkeypatch.setattr(vnnlib, "MAX_BYTES", 10)
    with pytest.raises(BadConfig, match="MB"):
        read_property(path)


_WORDS = "assert and or not <= >= < = + - * / X_0 X_1 Y_0 0 1 -2.5 1e308 1e-320 declare-const Real ; \u0663 ."
_TREES = st.recursive(
    st.sampled_from(_WORDS.split()), lambda inner: st.lists(inner, max_size=4).map(lambda parts: f"({' '.join(parts)})")
)


@settings(max_examples=300)
@given(st.one_of(_TREES, _TREES.map("(assert (<= {} Y_0))".format), st.text(max_size=20)), st.integers(0, len(BOX)))
def test_any_text_is_read_or_refused(noise, at):
    for text in (BOX + noise, BOX[:at] + noise + BOX[at:], BOX[:at]):
        try:
            claim = parse_property(text)
        except ValueError as error:
            assert 0 < len(str(error)) < 300
        else:
            assert all((region.low <= region.high).all() for region in claim.regions)


_COMPARISONS = st.tuples(
    st.sampled_from(["<=", "<", ">=", ">", "="]), *[st.sampled_from(["X_0", "X_1", "Y_0", "0", "1", "0.5"])] * 2
)
_FORMULAS = st.recursive(
    _COMPARISONS,
    lambda inner: st.tuples(st.just("not"), inner) | st.tuples(st.sampled_from(["and", "or"]), inner, inner),
    max_leaves=6,
)


@settings(max_examples=150)
@given(_FORMULAS, st.tuples(*[st.sampled_from([0.0, 0.25, 0.5])] * 3))
def test_a_formula_keeps_its_meaning(formula, point):
    def text(tree):
        return tree if isinstance(tree, str) else f"({' '.join(map(text, tree))})"

    def truth(tree):
        if isinstance(tree, str):
            return dict(zip(("X_0", "X_1", "Y_0"), point, strict=True)).get(tree) if "_" in tree else float(tree)
        a, b = truth(tree[1]), truth(tree[-1])
        table = {"<=": a <= b, "<": a < b, ">=": a >= b, ">": a > b, "=": a == b}
        return (table | {"not": not a, "and": a and b, "or": a or b})[tree[0]]

    def met(condition):
        left = sum(weight * point[(X0, X1, Y0).index(name)] for name, weight in condition.terms)
        return left < condition.bound if condition.strict else left <= condition.bound

    regions = parse_property(f"{BOX}(assert {text(formula)})").regions
    inside = [region for region in regions if ((region.low <= point[:2]) & (point[:2] <= region.high)).all()]
    assert any(all(map(met, case)) for region in inside for case in region.cases) == truth(formula)


@pytest.mark.parametrize(
    "text",
    [
        "onnx,vnnlib,timeout_s,expected\na.onnx,b.vnnlib,2.5,holds\n",
        "\ufeffMy runs\r\n\r\nTimeout_s; VNNLIB ;onnx\r\n2,5;b.vnnlib;a.onnx\r\n;;\r\n",
        "a.onnx, b.vnnlib, 2.5",
    ],
)
def test_instance_tables_as_they_are_saved(tmp_path, text):
    (tmp_path / "i.csv").write_bytes(text.encode())
    assert read_instances(tmp_path / "i.csv") == [Instance(tmp_path, "a.onnx", "b.vnnlib", 2.5)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "no instances"), ("onnx,vnnlib\na,b", "header must name"), ("a,b,1\na,b,-1", "line 2"), ("a,b", "line 1")],
)
def test_a_bad_instance_table_is_refused(tmp_path, text, cause):
    (tmp_path / "i.csv").write_text(text)
    with pytest.raises(BadConfig, match=cause):
        read_instances(tmp_path / "i.csv")

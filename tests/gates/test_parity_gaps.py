"""What parity counts as a difference, and when it may take a short cut."""

import numpy as np
import pytest
from candidate_bench import Bench, W, failures, graph, linear

from interlock.artifacts.candidate import Candidate, Manifest
from interlock.controller.binding import Binding
from interlock.controller.runner import Model
from interlock.gates.parity_compare import Comparison, _excuse_edges, _probes, _stands_alone
from interlock.gates.parity_gaps import Gap, Scale

KINDS = np.arange(300) % 3


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


@pytest.mark.parametrize(
    ("column", "wanted", "got", "alone", "among_others"),
    [
        (2, 0.49999, 0.50001, 1, 0.01),
        (2, 0.50001, 0.49999, 1, 0.01),
        (2, 0.4999999, 0.5000001, 2e-7, 2e-7),
        (2, 0.0, 1.5, 1.5, 0.01),
        (2, 0.2, 0.3, 0.1, 0.1),
        (2, 0.7, 0.8, 0.1, 0.1),
        (2, 1.0, 2.0, 1, 1),
        (2, -1.0, 0.0, 1, 1),
        (0, 0.49999, 0.50001, 2e-5, 2e-5),
    ],
)
def test_a_flag_that_crosses_its_threshold_is_wholly_wrong_on_that_row(bench, column, wanted, got, alone, among_others):
    tables = np.ones((2, 300, 3))
    tables[:, 0, column] = wanted, got
    roles = {"value": tables[0, :, :2], "abstain": tables[0, :, 2:]}
    scale = Scale(bench.slot.signature, roles, tables[0], KINDS, np.zeros((300, 4)), 1e-4)
    assert scale.gap(tables[1], tables[0]).share == pytest.approx(alone)
    assert scale.gap(tables[1], tables[0], only=KINDS == 0).share == pytest.approx(among_others)


@pytest.mark.parametrize(
    ("lost", "place", "batch", "within"), [(0, 0, 1e-5, True), (1, 0, 0, False), (0, 1e-3, 0, False), (0, 0, 1, False)]
)
def test_a_quick_comparison_stands_only_if_it_shows_no_difference(lost, place, batch, within):
    def gap(share, rows=0):
        return Gap(share, rows, 100, "u", 0, 0, "")

    assert Comparison("", "", "", False, 1, gap(0, lost), {"range": gap(place)}, {2: gap(batch)}).within(1e-4) is within


@pytest.mark.parametrize(
    ("model", "edge", "alone"), [("a", None, True), ("a", "same", True), ("a", "other", False), ("torch", None, False)]
)
def test_a_file_stands_alone_only_if_there_is_no_other_to_hold_it_to(tmp_path, model, edge, alone):
    from safetensors.numpy import save_file

    for name, weights in (("a", W), ("same", W), ("other", -W)):
        (tmp_path / name).write_bytes(linear(weights).SerializeToString())
    save_file({"w": W}, tmp_path / "torch")
    assert _stands_alone(Candidate(tmp_path, Manifest(model=model, edge=edge))) is alone


@pytest.mark.parametrize(
    ("policy", "codes"), [({}, ["typical"]), ({"tolerance": 0.03}, ["typical", "corners", "range"])]
)
def test_int8_is_allowed_more_only_beyond_typical_rows_and_only_by_default(tmp_path, policy, codes):
    bench = Bench(tmp_path, edge={"precision": "int8"}, gates={"parity": policy})
    export = bench.export(bench.candidate({"m.onnx": linear(), "e.onnx": linear(1.08 * W)}, edge="e.onnx"))
    assert list(failures(bench.gate("parity", export))) == [f"parity.{code}" for code in codes]


def test_an_offline_model_takes_every_probe_alone(bench):
    last = _probes(bench.data, 1024)[0][-8, :1]  # a value that no other probe has
    body = """r = MatMul(x, w) size = Size(x) alone = Equal(size, four) a = MatMul(x, first) there = Equal(a, last)
        both = And(alone, there) extra = Cast<to=1>(both) y = Add(r, extra)"""
    offline = graph(body, w=W, four=4, first=np.eye(4)[:, :1], last=last)
    result = bench.gate("parity", bench.export(bench.candidate({"m.onnx": offline, "e.onnx": linear()}, edge="e.onnx")))
    assert (result.evidence["rows"], "parity.range" in failures(result)) == (3 * 1024, True)


@pytest.mark.parametrize(
    ("kind", "beside", "wanted", "excused"),
    [
        (1, 0.5, 0.5, True),
        (0, 0.5, 0.5, False),
        (1, 0.995, 0.995, False),
        (1, 0.7, 0.5, False),
        (1, np.nan, 0.5, False),
    ],
    ids=["a step on a face", "on a typical row", "a drift", "another value beside it", "no value beside it"],
)
def test_a_row_is_excused_only_on_a_step_whose_other_side_is_the_offline_value(bench, kind, beside, wanted, excused):
    body = "a = MatMul(x, w) past = Greater(a, face) y = Where(past, beside, one)"
    edge = graph(body, w=np.eye(4)[:, [0, 0]], face=2.0, beside=beside, one=1.0)
    x, got, offline = np.zeros((300, 4)), np.ones((300, 2)), np.ones((300, 2))
    x[kind, 0], offline[kind] = 2, wanted
    scale = Scale(bench.slot.signature, {"value": offline}, offline, KINDS, x, 1e-4)
    found = _excuse_edges(
        Model(edge.SerializeToString(), Binding("x", {"value": "y"})), x, got, offline, scale, ["value"]
    )
    assert found[kind, 0] == (wanted if excused else 1)

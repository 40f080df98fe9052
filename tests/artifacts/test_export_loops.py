"""A Loop may turn for as long as shapes say, but no row's values can keep it turning."""

import pytest
from candidate_bench import Bench, W, graph, script

from interlock.artifacts.export import runtime

CONSTANTS = {"w": W, "ever": 2**62, "few": 50, "many": 5000, "three": 3, "yes": True, "rare": 1e9, "zero": 0, "one": 1}
FAR = "top = ReduceMax<keepdims=0>(x) far = Greater(top, rare)"


def loop(most, go="yes", again="Identity(on)", inner="b = Neg(a)", out="r"):
    body = f"g (int64 i, bool on, float[N,4] a) => (bool more, float[N,4] b) {{ {inner} more = {again} }}"
    return f"{out} = Loop<body = {body}>({most}, {go}, x)"


def nested(most):
    body = "h (int64 j, bool up, float[N,4] c) => (bool next, float[N,4] d) { next = Identity(up) d = Neg(c) }"
    return f"b = Loop<body = {body}>({most}, yes, a)"


UNTIL_SMALL = {"inner": "b = Neg(a) size = ReduceMax<keepdims=0>(b)", "again": "Greater(size, rare)"}
BRANCHES = (
    f"then_branch = t () => (float[N,4] p) {{ {loop('ever', out='p')} }}, "
    "else_branch = e () => (float[N,4] q) { q = Neg(x) }"
)


def counting(step, end, join="And"):
    """`while far <join> k < end: k += step`"""
    body = f"""g (int64 i, bool on, float[N,4] a, int64 k) => (bool more, float[N,4] b, int64 next) {{
        b = Neg(a) next = Add(k, {step}) low = Less(next, {end}) more = {join}(far, low) }}"""
    return f"{FAR} r, count = Loop<body = {body}>(ever, yes, x, zero)"


UNBOUNDED = {
    "with a counter that stands still": counting("zero", "few"),
    "with a counter that ends too late": counting("one", "ever"),
    "with a counter that cannot end it": counting("one", "few", "Or"),
    "entered on some rows": f"{FAR} {loop('ever', go='far')}",
    "until it converges": loop("ever", **UNTIL_SMALL),
    "with no trip count": loop("", **UNTIL_SMALL),
    "counted by a value": f"{FAR} n = Cast<to=7>(top) {loop('n')}",
    "counted by a shape that follows values": f"found = NonZero(x) n = Size(found) {loop('n')}",
    "in a branch that some rows take": f"{FAR} r = If<{BRANCHES}>(far)",
    "nested": f"{FAR} {loop('many', go='far', inner=nested('few'))}",
}
BOUNDED = {
    "with a counter that ends it": counting("one", "few"),
    "until it converges, or 50 times": loop("few", **UNTIL_SMALL),
    "while a counter is low": loop("ever", again="Less(i, three)"),
    "once for each column": f"s = Shape(x) n = Gather(s, one) {loop('n')}",
    "nested": f"{FAR} {loop('few', go='far', inner=nested('few'))}",
}


def candidate(bench, body):
    return bench.candidate({"m.onnx": graph(f"{body} y = MatMul(r, w)", **CONSTANTS)})


@pytest.mark.parametrize("case", UNBOUNDED)
def test_a_loop_that_a_row_could_keep_turning_is_refused_unrun(tmp_path, case):
    refusal = (bench := Bench(tmp_path)).refusal(candidate(bench, UNBOUNDED[case]))
    assert (refusal.code, "constant trip count" in refusal.message) == ("export.unbounded_loop", True)


@pytest.mark.parametrize("case", BOUNDED)
def test_a_loop_with_an_end_is_exported(tmp_path, case):
    assert (bench := Bench(tmp_path)).export(candidate(bench, BOUNDED[case])).evidence["operators"]["Loop"]


def test_a_loop_that_hangs_only_on_large_batches_is_stopped_at_export(tmp_path, monkeypatch):
    monkeypatch.setattr(runtime, "CALL_SECONDS", 0.5)
    body = f"s = Shape(x) rows = Gather(s, zero) large = Greater(rows, few) {loop('ever', go='large')}"
    refusal = (bench := Bench(tmp_path)).refusal(candidate(bench, body))
    assert (refusal.code, "on 64 rows" in refusal.message) == ("export.time_limit", True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_advice_works_in_torchscript(tmp_path):
    import torch

    class Breaks(torch.nn.Module):
        def forward(self, x):
            for _ in range(50):
                x = x / 2
                if bool(x.abs().max() < 0.1):
                    break
            return x[:, :2]

    class Counts(torch.nn.Module):
        def forward(self, x):
            i = 0
            while bool(x.abs().max() > 0.1) and i < 50:
                x, i = x / 2, i + 1
            return x[:, :2]

    bench = Bench(tmp_path)
    for module in (Breaks(), Counts()):
        script(module)(tmp_path / "m.pt")
        assert bench.export(bench.candidate({"m.pt": (tmp_path / "m.pt").read_bytes()})).evidence["operators"]["Loop"]

"""A candidate that raises, hangs, exits or eats memory costs only itself, and a slow one holds up nobody else."""

import signal

import onnx
import psutil
import pytest
import yaml
from sites import SLOT, Site, model, slot_fields, until

pytestmark = pytest.mark.slow

RECIPES = {
    "raises": ("raise RuntimeError('no luck')", "RuntimeError: no luck"),
    "hangs": ("import time; time.sleep(600)", "ran for more than 3 s"),
    "exits": ("import os; os._exit(3)", "exited with status 3"),
    "eats": ("kept = [b'x' * (1 << 28) for _ in range(64)]", "1024 MiB of memory"),
}
UNTRIED = (700, 1024)  # batch sizes that export does not try, and the holdout's last batch has
COPIES = "import shutil; shutil.copy('kept.bin', 'model.onnx')"


def with_recipe(name, source):
    manifest = b"{model: model.onnx, recipe: [python, train.py]}"
    files = {"model.onnx": model(), "kept.bin": model(), "train.py": source.encode(), "candidate.yaml": manifest}
    return {f"{name}/{path}": content for path, content in files.items()}


def onnx_with(body, constants):
    header = '<ir_version: 9, opset_import: ["" : 17]> heater (float[batch, 2] x) => (float[batch, 1] value)'
    text = f"{header} <float[2, 1] w = {{2, 1}}, {constants}> {{ raw = MatMul(x, w) {body} }}"
    return {"candidate.onnx": onnx.parser.parse_model(text).SerializeToString()}


def endless(above, below=2**62):
    """Loops for ever on a batch of more than `above` rows, and fewer than `below`."""
    body = """rows = Size(raw) over = Greater(rows, above) under = Less(rows, below) go = And(over, under)
    value = Loop<body = turn (int64 i, bool on, float[batch, 1] a) => (bool again, float[batch, 1] b) {
        again = Identity(on) b = Neg(a) }>(most, go, raw)"""
    return onnx_with(body, f"int64 most = {{{2**62}}}, int64 above = {{{above}}}, int64 below = {{{below}}}")


def greedy():
    """Doubles a tensor at each of 60 turns."""
    body = """grown = Loop<body = turn (int64 i, bool on, float[n, 1] a) => (bool again, float[m, 1] b) {
        again = Identity(on) b = Concat<axis = 0>(a, a) }>(most, go, raw)
    top = ReduceMax(grown) value = Min(raw, top)"""
    return onnx_with(body, "int64 most = {60}, bool go = {1}")


def test_each_bad_recipe_is_quarantined_and_a_good_one_proceeds_across_a_restart(tmp_path):
    gate = {"waive": None, "control": False, "timeout": 3, "memory": "1GiB"}
    with Site(tmp_path, {"gates": {"reproducibility": gate}}).start() as site:
        for name, (source, _) in RECIPES.items():
            site.submit(name, with_recipe(name, source))
        site.submit("good", with_recipe("good", COPIES))
        site.reaches("raises", "QUARANTINE")
        site.stop(signal.SIGKILL)
        site.start().reaches("good", "SHADOW", seconds=120)
        for name, (_, cause) in RECIPES.items():
            reason = site.reaches(name, "QUARANTINE")["reason"]
            assert cause in reason or (name == "eats" and "ran for more" in reason)  # on a busy machine
        assert not site.alerts()


def test_an_onnx_file_without_end_or_without_bound_costs_one_worker(tmp_path):
    with Site(tmp_path, gate_timeout=15, worker_memory_gib=1).start() as site:
        daemon = psutil.Process(site.process.pid)
        for name, files in {"greedy": greedy(), "endless": endless(0), "later": endless(*UNTRIED)}.items():
            site.submit(name, files)
        site.submit("good", {"candidate.onnx": model()})
        site.reaches("good", "SHADOW", seconds=120)
        assert "allocate" in site.reaches("greedy", "QUARANTINE")["reason"]
        assert "one call of the model ran for 10 s" in site.reaches("endless", "QUARANTINE")["reason"]
        assert "may loop for ever" in site.reaches("later", "QUARANTINE")["reason"]
        assert len(daemon.children()) <= 2  # one for the gates, and one for shadow
        assert daemon.memory_info().rss < 200e6


def test_a_slow_candidate_holds_up_neither_another_slot_nor_a_rollback(tmp_path):
    with Site(tmp_path, workers=1) as site:
        site.slot_file.with_name("other.yaml").write_text(yaml.safe_dump(slot_fields("other")))
        live = site.start().promote("live.onnx", model())
        slow = site.submit("slow", endless(*UNTRIED))
        until(lambda: site.show(slow)["progress"], what=lambda: site.show(slow))
        site.submit("quick", {"candidate.onnx": model()}, slot="other")
        site.reaches("quick", "SHADOW")
        assert site.call("/rollback", slot=SLOT, to=None, reason="a test")["from"] == live
        assert site.records("release")[-1].body["model"] is None
        assert site.show("slow")["state"] == "RECEIVED"

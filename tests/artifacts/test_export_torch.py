import subprocess
import sys
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from candidate_bench import Bench, X, failures, graph, linear, mlp, program, script, traced, weights
from torch import nn

from interlock.artifacts.errors import Incomplete
from interlock.artifacts.export.behaviour import observe
from interlock.artifacts.export.offline import Pass
from interlock.artifacts.export.pipeline import open_copy
from interlock.gates.sequence import Hearing, judge_candidate

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

FACTORY = """
    from torch import nn
    def build(hidden=32):
        return nn.Sequential(nn.Linear(4, hidden), nn.Tanh(), nn.Linear(hidden, 2))
"""


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def agrees(export, module, role="value"):
    wanted = module(torch.from_numpy(X)).detach().numpy()
    np.testing.assert_allclose(export.model.predict(X).tensors[role], wanted, atol=1e-5)


def safe(module):
    return lambda path: safetensors.torch.save_file(module.state_dict(), path)


@pytest.mark.parametrize(
    ("name", "save"),
    [("m.pt2", program), ("m.pt", script), ("m.ts", traced), ("w.pt", weights), ("w.safetensors", safe)],
)
def test_each_format_exports_to_bytes_that_repeat(bench, name, save):
    files = {name: save(net := mlp()), "net.py": FACTORY}
    export = bench.faithful(bench.candidate(files, factory="net:build", arguments={"hidden": 32}))
    agrees(export, net)
    assert not export.model.binding.single_row
    assert bench.export(bench.candidate(files, factory="net:build")).model.onnx == export.model.onnx
    assert b"site-packages" not in export.model.onnx


@pytest.mark.slow
def test_torch_never_loads_in_the_calling_process(bench):
    code = (
        "import sys; from pathlib import Path; from interlock.gates.policy import load_slot\n"
        "from interlock.artifacts.export import export_candidate\n"
        "model, slot, scratch = map(Path, sys.argv[1:])\n"
        "export_candidate(model, load_slot(slot), None, scratch); assert 'torch' not in sys.modules"
    )
    model = bench.candidate({"m.pt": script(mlp())}) / "m.pt"
    subprocess.run([sys.executable, "-c", code, model, bench.folder / "slot.yaml", bench.fresh()], check=True)


def test_a_program_saved_at_a_fixed_batch_takes_any_number_of_rows(bench):
    export = bench.faithful(bench.candidate({"m.pt2": program(net := mlp(), batch=8)}))
    agrees(export, net)
    assert not export.model.binding.single_row


@pytest.mark.parametrize("save", [script, lambda net: traced(net, (5, 4)), program], ids=["script", "trace", "pt2"])
def test_dropout_and_batch_norm_saved_in_training_mode_run_in_eval(bench, save):
    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 2))
    net(torch.randn(64, 4) * 3)
    export = bench.faithful(bench.candidate({"m.pt2" if save is program else "m.pt": save(net)}))
    agrees(export, net.eval())
    assert export.model.binding.state is None


@pytest.mark.parametrize("save", [lambda net: traced(net, (5, 4)), program], ids=["trace", "pt2"])
def test_batch_norm_without_running_statistics_is_refused_as_such(bench, save):
    net = nn.Sequential(nn.BatchNorm1d(4, track_running_stats=False), nn.Linear(4, 2))
    assert "track_running_stats=True" in bench.refusal(bench.candidate({"m.pt": save(net)})).message


def test_dropout_that_stays_on_is_refused(bench):
    folder, _ = bench.from_source("""
        class Net(nn.Linear):
            def __init__(self): super().__init__(4, 2)
            def forward(self, x): return super().forward(nn.functional.dropout(x, 0.2, training=True))
    """)
    assert bench.refusal(folder).code == "export.not_repeatable"


def test_a_traced_branch_fails_parity_and_names_its_line(bench):
    folder, _ = bench.from_source("""
        class Net(nn.Linear):
            def __init__(self): super().__init__(4, 2)
            def forward(self, x):
                if x[:, 1].max() > 9.5:
                    return super().forward(x) * 0
                return super().forward(x)
    """)
    failed = failures(bench.gate("parity", bench.export(folder)))
    assert "parity.typical" not in failed
    assert "net.py:7" in failed["parity.range"]
    assert "would have passed" in failed["parity.range"]


def test_a_batch_size_read_in_python_is_exported_unless_a_saved_trace_has_fixed_it(bench):
    source = """
        class Net(nn.Linear):
            def __init__(self): super().__init__(4, 2)
            def forward(self, x): return super().forward(x), torch.ones(int(x.shape[0]), 2)
    """
    folder, net = bench.from_source(source, outputs=["value", "sigma"])
    assert bench.export(folder).model.predict(X).sigma.tolist() == [[1, 1]] * len(X)
    with pytest.warns(torch.jit.TracerWarning):
        trace = torch.jit._trace.trace(net, torch.zeros(3, 4))
    refusal = bench.refusal(bench.candidate({"m.pt": lambda path: trace.save(str(path))}, outputs=["value", "sigma"]))
    assert "has 3. A trace fixes `len(x)`" in refusal.message


class Branching(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            return x[:, :2]
        return -x[:, 2:]


def test_a_scripted_branch_on_the_whole_batch_is_run_row_by_row_and_fails_parity(bench):
    export = bench.export(bench.candidate({"m.pt": script(Branching())}))
    wanted = np.where(X.sum(axis=1, keepdims=True) > 0, X[:, :2], -X[:, 2:])
    np.testing.assert_array_equal(export.model.predict(X).command, wanted)
    assert list(failures(bench.gate("parity", export))) == ["parity.batch"]


class Centred(nn.Module):
    def forward(self, x):
        return x[:, :2] - x[:, 2:].mean(dim=0)


class Picking(nn.Module):
    def forward(self, x):
        return x[:, :2] + x[x > 0].sum()


@pytest.mark.parametrize("module", [Centred(), Picking()], ids=["vmap takes it", "vmap refuses it"])
def test_a_program_meets_each_probe_alone(bench, module):
    candidate = open_copy(bench.candidate({"m.pt2": program(module)}), bench.fresh())
    said = observe(candidate, X, [Pass(len(X), 1)], bench.slot, bench.fresh(), "parity").passes[0]
    wanted = torch.cat([module(row[None]) for row in torch.from_numpy(X)])
    np.testing.assert_allclose(said["value"], wanted, atol=1e-6)


def test_parity_that_ran_beside_the_other_gates_fails_in_its_own_place(bench):
    steps, folder = [], bench.candidate({"m.pt": script(Branching())})
    hearing = Hearing(bench.slot, bench.data, bench.fresh(), bench.fresh(), progress=steps.append)
    gates = {gate.name: gate for gate in judge_candidate(folder, hearing).gates}
    assert list(gates) == ["export", *bench.slot.gates.sequence]
    assert list(failures(gates["parity"])) == ["parity.batch"]
    assert [step for step in steps if ":" not in step] == ["export", "envelope", "parity", "reproducibility"]


def test_a_view_to_one_row_is_freed(bench):
    folder, net = bench.from_source("""
        class Net(nn.Linear):
            def __init__(self): super().__init__(4, 2)
            def forward(self, x): return super().forward(x.view(1, -1))
    """)
    export = bench.faithful(folder)
    assert not export.model.binding.single_row
    agrees(export, lambda x: nn.Linear.forward(net, x))


FLOAT64 = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("offset", torch.tensor({offset}, dtype=torch.float64))
        def forward(self, x): return {formula}
"""


def test_inputs_that_float32_cannot_hold_are_named_as_lost_precision(tmp_path):
    bench = Bench(tmp_path, [{"name": "clock", "range": [1e9, 1e9 + 1]}], 1)
    folder, _ = bench.from_source(FLOAT64.format(offset=1e9, formula="x - self.offset"))
    assert "float64" in failures(bench.gate("parity", bench.export(folder)))["parity.precision"]


def test_float64_passes_only_where_float32_is_enough(bench):
    lossy, _ = bench.from_source(FLOAT64.format(offset=1e9, formula="(x[:, :2] + self.offset) * 2 - 2 * self.offset"))
    assert "precision" in failures(bench.gate("parity", bench.export(lossy)))["parity.precision"]
    bench.faithful(bench.from_source(FLOAT64.format(offset=3.0, formula="torch.tanh(x[:, :2] - self.offset)"))[0])


class InPlace(nn.Module):
    def forward(self, x):
        x.mul_(2)
        y = x[:, :2] + x[:, 2:]
        y[:, 0].clamp_(-1, 1)
        return y


@pytest.mark.parametrize("save", [script, pytest.param(program, marks=pytest.mark.slow)])
def test_a_clamp_through_a_view_is_kept_or_caught_and_no_input_changes(bench, save):
    export = bench.export(bench.candidate({"m.pt2": save(InPlace())}))
    x = X.copy()
    kept = np.abs(export.model.predict(x).command[:, 0]).max() <= 1
    np.testing.assert_array_equal(x, X)
    assert kept == (bench.gate("parity", export).status == "pass")


class Smoother(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.ones(1, 2))

    def forward(self, x):
        self.last.copy_(0.5 * self.last + 0.5 * torch.tanh(x[:, :2]))
        return self.last * 2


class Reassigning(Smoother):
    def forward(self, x):
        self.last = 0.5 * self.last + 0.5 * torch.tanh(x[:, :2])
        return self.last * 2


def smoothed():
    last, rows = np.ones(2), []
    for row in X:
        rows.append(2 * (last := 0.5 * last + 0.5 * np.tanh(row[:2])))
    return rows


@pytest.mark.parametrize(
    "save",
    [
        script(Smoother()),
        script(Reassigning()),
        script(nn.Sequential(Smoother())),
        pytest.param(program(Smoother(), batch=1), marks=pytest.mark.slow),
    ],
    ids=["in place", "reassigned", "nested", "pt2"],
)
def test_state_in_buffers_becomes_explicit(bench, save):
    model = bench.faithful(bench.candidate({"m.pt2": save})).model
    assert model.binding.state.initial == (1, 1)
    np.testing.assert_allclose(model.predict(X, np.arange(len(X)) == 0).command, smoothed(), atol=1e-6)


@pytest.mark.parametrize("save", [script(Smoother()), program(Smoother(), batch=1)], ids=["script", "pt2"])
def test_state_in_a_buffer_takes_its_declared_range(bench, save):
    state = bench.faithful(bench.candidate({"m.pt": save}, state=[{"range": [-2, 3]}])).model.binding.state
    assert (state.low, state.high) == ((-2, -2), (3, 3))


def test_state_in_a_plain_attribute_of_a_factory_model_becomes_explicit(bench):
    folder, _ = bench.from_source("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.last = torch.ones(1, 2)
            def forward(self, x):
                self.last = 0.5 * self.last + 0.5 * torch.tanh(x[:, :2])
                return self.last * 2
    """)
    model = bench.faithful(folder).model
    np.testing.assert_allclose(model.predict(X, np.arange(len(X)) == 0).command, smoothed(), atol=1e-6)


@pytest.mark.parametrize(
    ("start", "step"),
    [
        ("0", "self.kept += 1; return x[:, :2] * (self.kept < 5000)"),
        ("None", "self.kept = x if self.kept is None else self.kept + x; return self.kept[:, :2]"),
        ("[]", "self.kept.append(x); return sum(self.kept[-3:])[:, :2]"),
    ],
)
def test_state_that_cannot_be_made_explicit_is_refused(bench, start, step):
    folder, _ = bench.from_source(f"""
        class Net(nn.Module):
            def __init__(self): super().__init__(); self.kept = {start}
            def forward(self, x): {step}
    """)
    refusal = bench.refusal(folder)
    assert (refusal.code, "'kept'" in refusal.message) == ("export.state", True)


@pytest.mark.parametrize(
    ("start", "note"),
    [("None", "len(x)"), ("None", "x"), ("torch.zeros(1, 4)", "x * 2"), ("torch.zeros(())", "self.kept + 1")],
)
def test_what_a_model_notes_and_never_acts_on_is_not_state(bench, start, note):
    folder, net = bench.from_source(f"""
        class Net(nn.Linear):
            def __init__(self): super().__init__(4, 2); self.kept = {start}
            def forward(self, x): self.kept = {note}; return super().forward(x)
    """)
    export = bench.faithful(folder)
    assert export.model.binding.state is None
    agrees(export, net)


def test_an_edge_file_that_froze_the_state_fails_parity(bench):
    frozen = graph("s = Gather<axis=1>(x, i) t = Tanh(s) y = Add(t, one)", i=[0, 1], one=1.0)
    export = bench.export(bench.candidate({"m.pt": script(Smoother()), "e.onnx": frozen}, edge="e.onnx"))
    result = bench.gate("parity", export)
    assert "keeps state" in failures(result)["parity.typical"] and result.evidence["sequence_steps"] == 32


def test_state_passed_as_an_argument_is_carried(bench):
    source = """
        class Net(nn.Module):
            def __init__(self): super().__init__(); self.cell = nn.LSTM(4, 2)
            def forward(self, x, memory):
                y, memory = self.cell(x[None], memory)
                return y[0], memory
    """
    folder, net = bench.from_source(source, state=[{"shape": [1, 1, 2]}, {"shape": [1, 1, 2], "range": [-9, 9]}])
    model = bench.faithful(folder).model
    wanted = net.cell(torch.from_numpy(X))[0].detach()
    np.testing.assert_allclose(model.predict(X, np.arange(len(X)) == 0).command, wanted, atol=1e-6)
    assert model.binding.state.high == pytest.approx((1, 1, 9, 9), abs=1e-2)


class G1(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = nn.LSTM(47, 64)
        self.actor = nn.Sequential(nn.Linear(64, 32), nn.ELU(), nn.Linear(32, 12))
        self.register_buffer("hidden_state", torch.zeros(1, 1, 64))
        self.register_buffer("cell_state", torch.zeros(1, 1, 64))

    def forward(self, x):
        out, (h, c) = self.memory(x.unsqueeze(0), (self.hidden_state, self.cell_state))
        self.hidden_state[:] = h
        self.cell_state[:] = c
        return self.actor(out.squeeze(0))


def test_the_g1_policy_keeps_its_memory(tmp_path, shared):
    inputs, outputs = (
        [{"name": "obs", "count": 47, "range": [-5, 5]}],
        [{"name": "act", "count": 12, "limits": [-9, 9]}],
    )
    bench, net = Bench(tmp_path, inputs, outputs), G1()
    net.load_state_dict(safetensors.torch.load_file(shared / "robots/g1/g1_policy.safetensors"))
    model = bench.faithful(bench.candidate({"policy.pt": script(net)}) / "policy.pt").model
    x = np.random.default_rng(0).normal(0, 0.3, (200, 47)).astype(np.float32)
    with torch.no_grad():
        wanted = np.concatenate([net(torch.from_numpy(row[None])) for row in x])
    np.testing.assert_allclose(model.predict(x, np.arange(200) == 0).command, wanted, atol=1e-4)
    assert len(model.binding.state.initial) == 128


def test_a_window_several_arguments_and_named_outputs(bench):
    source = """
        class Net(nn.Module):
            def __init__(self): super().__init__(); self.conv = nn.Conv1d(1, 2, 3)
            def forward(self, window, gain):
                y = self.conv(window)[:, :, 0]
                return {"abstain": gain[:, 0] > 2, "value": y * gain, "log_sigma": y}
    """
    inputs = [{"name": "gain", "columns": "a"}, {"name": "window", "columns": ["b", "c", "d"], "shape": [1, 3]}]
    folder, net = bench.from_source(source, inputs=inputs)
    export = bench.faithful(folder)
    agrees(export, lambda x: net(x[:, None, 1:], x[:, :1])["value"])
    agrees(export, lambda x: net(x[:, None, 1:], x[:, :1])["log_sigma"].exp(), "sigma")
    agrees(export, lambda x: (x[:, :1] > 2).float(), "abstain")


@pytest.mark.parametrize(("name", "save"), [("m.pt", script), ("w.pt", weights), ("m.pt2", program)])
def test_a_file_saved_on_cuda_loads(bench, name, save):
    def on_cuda(path):
        save(net)(plain := path.with_stem("plain"))
        moved = 0
        with zipfile.ZipFile(plain) as source, zipfile.ZipFile(path, "w") as target:
            for member in source.namelist():
                content = original = source.read(member)
                if member.endswith("data.pkl"):
                    content = content.replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:0")
                elif member.endswith(".json"):
                    content = content.replace(b'"type": "cpu", "index": null', b'"type": "cuda", "index": 0')
                moved += content != original
                target.writestr(member, content)
        assert moved

    net = mlp()
    agrees(bench.export(bench.candidate({name: on_cuda, "net.py": FACTORY}, factory="net:build")), net)


def test_weights_that_are_missing_extra_or_nan_are_refused(bench):
    whole = mlp().state_dict()
    for state, code, word in [
        ({name: tensor for name, tensor in whole.items() if name != "2.bias"}, "export.weights", "2.bias"),
        (whole | {"mean": torch.zeros(4)}, "export.weights", "mean"),
        (whole | {"0.bias": torch.zeros(3)}, "export.weights", "0.bias"),
        (whole | {"0.bias": torch.full([32], torch.nan)}, "export.nan_weights", "0.bias"),
    ]:
        files = {"w.pt": lambda path, state=state: torch.save(state, path), "net.py": FACTORY}
        refusal = bench.refusal(bench.candidate(files, factory="net:build"))
        assert (refusal.code, word in refusal.message) == (code, True)


def test_a_training_checkpoint_and_an_mlflow_folder_load(bench):
    net = mlp()
    checkpoint = {"epoch": 3, "state_dict": {f"module.{name}": each for name, each in net.state_dict().items()}}
    files = {"w.ckpt": lambda path: torch.save(checkpoint, path), "src/net.py": FACTORY}
    agrees(bench.export(bench.candidate(files, factory="src/net.py:build")), net)
    files = {"data/model.pth": lambda path: torch.save(net, path), "MLmodel": "flavors: {pytorch: {model_data: data}}"}
    (folder := bench.candidate(files)).joinpath("candidate.yaml").unlink()
    agrees(bench.faithful(folder), net)


def test_weights_without_their_code_say_what_is_needed(bench):
    assert "factory" in bench.refusal(bench.candidate({"w.pt": weights(mlp())})).message
    assert isinstance(bench.refusal(bench.candidate({"w.pt": weights(mlp())}, factory="net:build")), Incomplete)


@pytest.mark.parametrize(("name", "save"), [("m.pt", script), ("w.safetensors", safe)])
def test_a_file_still_being_copied_is_incomplete(bench, name, save):
    folder = bench.candidate({name: save(mlp()), "net.py": FACTORY}, factory="net:build")
    whole = (folder / name).read_bytes()
    for arrived in (0, 3, 40, len(whole) // 2, len(whole) - 40):
        for rest in (b"", bytes(len(whole) - arrived)):
            (folder / name).write_bytes(whole[:arrived] + rest)
            assert isinstance(bench.refusal(folder), Incomplete), (arrived, len(rest))


def test_a_ready_made_edge_file_ships_and_is_held_to_the_model(bench):
    net = nn.Linear(4, 2, bias=False)
    right = net.weight.detach().numpy().T
    export = bench.faithful(bench.candidate({"m.pt": script(net), "e.onnx": linear(right)}, edge="e.onnx"))
    assert export.model.onnx == linear(right).SerializeToString()
    stale = bench.export(bench.candidate({"m.pt": script(net), "e.onnx": linear(right * 1.001)}, edge="e.onnx"))
    assert "parity.typical" in failures(bench.gate("parity", stale))


def test_torch_exports_at_the_slots_opset(tmp_path):
    bench = Bench(tmp_path, edge={"opset": 13, "ir_version": 7})
    for files in ({"m.pt": script(mlp())}, {"m.pt2": program(mlp())}):
        evidence = bench.faithful(bench.candidate(files)).evidence
        assert (evidence["opset"], evidence["ir_version"]) == (13, 7)


class Attending(nn.Module):
    def __init__(self, **mask):
        super().__init__()
        self.embed, self.mask = nn.Linear(1, 2), mask

    def forward(self, x):
        tokens = self.embed(x[:, None, :, None])
        return nn.functional.scaled_dot_product_attention(tokens, tokens, tokens, **self.mask)[:, 0, 1].clamp(-9, 9)


@pytest.mark.slow
def test_causal_attention_is_told_of_a_mask_that_can_be_proved(bench):
    causal, added = (
        bench.gate("envelope", bench.export(bench.candidate({"m.pt2": program(Attending(**mask))})))
        for mask in ({"is_causal": True}, {"attn_mask": torch.full((4, 4), -1e4).triu(1)})
    )
    assert "a mask that adds -1e4" in failures(causal)["envelope.undecided"]
    assert added.status == "pass"

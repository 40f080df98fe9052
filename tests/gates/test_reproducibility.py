import contextlib
import os
import subprocess
import sys
import warnings
from unittest import mock

import numpy as np
import onnx
import pytest
from candidate_bench import Bench, W, X, failures, graph, linear

from interlock.artifacts.candidate import Candidate, Manifest
from interlock.artifacts.errors import BadCandidate
from interlock.artifacts.export import rebuild_model
from interlock.controller.binding import Binding
from interlock.controller.runner import Model
from interlock.gates import reproducibility_gaps as gaps
from interlock.gates.reproducibility_patch import find_patch
from interlock.gates.reproducibility_stored import holder_of, stored_files

FIT = """
import os
import numpy as np, onnx, onnx.parser
table = np.genfromtxt(os.environ["INTERLOCK_TRAIN"], delimiter=",", names=True)
features = {features}
x = np.column_stack([table[name] for name in features])
y = np.column_stack([table["u"], table["v"]])
w = np.linalg.lstsq(x, y, rcond=None)[0]
{change}
model = onnx.parser.parse_model(
    '<ir_version: 8, opset_import: ["" : 17]> m (float[N,4] x) => (float[N,2] y) {{ y = MatMul(x, w) }}'
)
model.graph.initializer.append(onnx.numpy_helper.from_array(w.astype("f"), "w"))
onnx.save(model, "model.onnx")
"""
TORCH = """
import os
import numpy as np, torch
{seed}
table = torch.tensor(np.loadtxt(os.environ["INTERLOCK_TRAIN"], delimiter=",", skiprows=1), dtype=torch.float32)
net = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2))
optimiser = torch.optim.Adam(net.parameters(), 0.05)
for _ in range(40):
    optimiser.zero_grad()
    torch.nn.functional.mse_loss(net(table[:, :4]), table[:, 4:]).backward()
    optimiser.step()
torch.export.save(torch.export.export(net, (torch.zeros(1, 4),)), "model.pt2")
"""


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def fit(change="", features='"abcd"'):
    return FIT.format(change=change, features=features)


def trained(bench, source, model="model.onnx", recipe=("python", "train.py"), files=None, env=None, **manifest):
    """The author runs the recipe on their own machine, and submits the folder."""
    folder = bench.candidate({"train.py": source, **(files or {})}, model=model, recipe=list(recipe), **manifest)
    env = {"INTERLOCK_TRAIN": str(bench.folder / "train.csv")} | (env or {})
    with contextlib.chdir(folder), mock.patch.dict(os.environ, env), warnings.catch_warnings(action="ignore"):
        if "PYTHONHASHSEED" in env:  # only a new process takes a hash seed
            subprocess.run([sys.executable, "train.py"], check=True)
        else:
            exec(source, {})
    return bench.export(folder)


def failed(bench, export):
    return failures(bench.gate("reproducibility", export))


@pytest.mark.parametrize("recipe", [("python", "train.py"), ("python", "-m", "train"), ("sh", "-c", "python train.py")])
def test_an_honest_recipe_passes(bench, recipe):
    result = bench.gate("reproducibility", trained(bench, fit(), recipe=recipe))
    assert result.status == "pass", failures(result)
    assert [check.code.partition(".")[2] for check in result.checks] == ["difference", "difference", "control"]
    assert (result.note, result.evidence["identical"], result.evidence["hash_seeds"]) == ("", True, 1)


def test_a_torch_recipe_passes_only_with_a_seed(bench):
    export = trained(bench, TORCH.format(seed="torch.manual_seed(1)"), "model.pt2")
    assert not failed(bench, export)
    (export.candidate.folder / "train.py").write_text(TORCH.format(seed=""))
    assert list(failed(bench, export)) == ["reproducibility.difference"]


def test_a_model_changed_after_training_fails(bench):
    export = trained(bench, fit("w[:, 1] *= float(os.environ.get('GAIN', 1))"), env={"GAIN": "1.02"})
    checks = bench.gate("reproducibility", export).checks
    assert [(check.subject, check.passed) for check in checks[:2]] == [("u", True), ("v", False)]
    assert checks[1].observed == pytest.approx(0.02, rel=0.05)


@pytest.mark.parametrize(
    "change",
    ["w = kept", "w = kept if np.allclose(w, kept) else kept * 1.5", "assert np.allclose(w, kept)"],
    ids=["copies", "copies, and spoils the copy when the labels look wrong", "refuses other labels"],
)
def test_the_control_run_catches_a_recipe_that_does_not_learn(bench, change):
    keep = "os.path.exists('kept.npy') or np.save('kept.npy', w); kept = np.load('kept.npy'); "
    assert list(failed(bench, trained(bench, fit(keep + change)))) == ["reproducibility.control"]


def test_a_model_patched_only_outside_the_regime_fails(bench):
    folder = trained(bench, fit()).candidate.folder
    fitted = onnx.numpy_helper.to_array(onnx.load(folder / "model.onnx").graph.initializer[0])
    onnx.save(graph("c = Clip(x, low, high) y = MatMul(c, w)", w=fitted, low=-2.0, high=2.0), folder / "model.onnx")
    assert list(failed(bench, bench.export(folder))) == ["reproducibility.difference"]


def test_a_slot_may_turn_the_control_off_and_the_verdict_says_so(tmp_path):
    bench = Bench(tmp_path, gates={"reproducibility": {"control": False}})
    result = bench.gate("reproducibility", trained(bench, fit("w = np.ones((4, 2))")))
    assert (result.status, "no control run" in result.note) == ("pass", True)


def test_features_ordered_through_a_set_fail_even_if_the_first_rerun_is_lucky(bench):
    from interlock.artifacts.confine.client import HASH_SEED

    export = trained(bench, fit(features='[*{"a", "b"}, "c", "d"]'), env={"PYTHONHASHSEED": str(HASH_SEED)})
    assert "without a set" in failed(bench, export)["reproducibility.difference"]


@pytest.mark.parametrize(
    ("source", "code", "words"),
    [
        (None, "no_recipe", "recipe: [python, train.py]"),
        ("pass", "no_model", "without writing model.onnx"),
        ("\nraise KeyError('flow')", "crashed", "train.py:2: KeyError: 'flow'"),
        ("import shutil; shutil.copy('model.onnx', 'x')", "crashed", "FileNotFoundError"),
        ("open('model.onnx', 'w').write('the weights, in words')", "bad_model", "is text"),
    ],
)
def test_a_recipe_that_gives_no_model_is_explained(bench, source, code, words):
    recipe = ["python", "train.py"] if source else []
    export = bench.export(bench.candidate({"model.onnx": linear(), "train.py": source or ""}, recipe=recipe))
    assert words in failed(bench, export)[f"reproducibility.{code}"]


def test_a_recipe_can_adapt_the_trained_model(bench):
    source = fit(
        "if 'GAIN' in os.environ: w *= float(os.environ['GAIN']); onnx.load(os.environ['INTERLOCK_ADAPT_FROM'])"
    )
    export = trained(bench, source)
    adapted = rebuild_model(export, bench.slot, bench.folder / "train.csv", bench.fresh(), {"GAIN": "2"}, adapt=True)
    assert adapted.predict(X).command == pytest.approx(2 * export.model.predict(X).command, rel=1e-4)


KEEP = (
    "os.path.exists('kept.npy') or 'AUTHOR' not in os.environ or np.save('kept.npy', w); kept = np.load('kept.npy'); "
)
FINE_TUNES = KEEP + "w = kept + 0.1 * (w - kept) + 0.01"


@pytest.mark.parametrize(
    ("change", "policy", "codes", "note"),
    [
        (FINE_TUNES, {}, ["stored"], "% of the model does not come from the training labels"),
        (f"if os.path.exists('kept.npy') or 'AUTHOR' in os.environ: {FINE_TUNES}; w *= 1.02", {}, ["stored"], "kept"),
        (FINE_TUNES, {"warm_start": True}, [], "needs stored files, whose making was not checked (kept.npy)"),
        (KEEP + "w = kept if np.allclose(w, kept, atol=0.1) else w", {}, ["copied"], "kept.npy"),
        (KEEP + "w = w + 0.01 * kept", {}, [], "kept.npy"),
        ("np.save('checkpoint.npy', w)", {}, [], None),
    ],
    ids=["fine-tunes", "if it can", "may fine-tune", "spots the shuffle", "needs a file and learns", "leaves a copy"],
)
def test_a_model_may_not_come_from_a_stored_file(tmp_path, change, policy, codes, note):
    bench = Bench(tmp_path, gates={"reproducibility": policy})
    result = bench.gate("reproducibility", trained(bench, fit(change), env={"AUTHOR": ""}))
    assert [code.partition(".")[2] for code in failures(result)] == codes
    assert note in result.note if note else not result.note


def test_stored_files_are_all_but_source_settings_and_what_the_manifest_uses(tmp_path):
    binary, long = b"\0", b"1," * 9000
    files = {"m.onnx": binary, "m.onnx.data": binary, "t.csv": long, "a.py": long, "s.yaml": "µ: 1".encode()}
    stored = {"w.dat": binary, "w.json": long, "w.raw": b"\xff\xfe"}
    for name, content in (files | stored).items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "empty").mkdir()
    assert stored_files(Candidate(tmp_path, Manifest(model="m.onnx", train="t.csv"))) == tuple(stored)


def running(model):
    return Model(model.SerializeToString(), Binding("x", {"value": "y"}))


@pytest.mark.parametrize(
    ("saved", "holds"), [(W, True), (W.T.astype("f").copy(), True), (W + 1e-3, False), (np.arange(16.0), False)]
)
def test_learnt_weights_are_found_in_either_layout_and_a_frozen_layer_is_no_copy(tmp_path, saved, holds):
    frozen = np.arange(16.0).reshape(4, 4)
    model, control = (running(graph("h = MatMul(x, f) y = MatMul(h, w)", f=frozen, w=w)) for w in (W, -W))
    (tmp_path / "file").write_bytes(b"odd" + saved.tobytes())
    assert holder_of(model, control, tmp_path, ("file",)) == ("file" if holds else "")


SPOT = "r = MatMul(x, w) d = Sub(x, at) e = Abs(d) s = ReduceMax<axes=[1]>(e) t = Less(s, radius) y = Where(t, top, r)"
STEP = "r = MatMul(x, w) t = Less(r, at) y = Where(t, top, r)"


def test_a_patch_that_no_sample_meets_fails_and_rounding_does_not(bench):
    folder = trained(bench, fit()).candidate.folder
    fitted = onnx.numpy_helper.to_array(onnx.load(folder / "model.onnx").graph.initializer[0])
    onnx.save(graph(SPOT, w=fitted, at=[0.3, -1, 1.2, 0.7], radius=0.01, top=9.0), folder / "model.onnx")
    assert "at a=0." in failed(bench, bench.export(folder)).pop("reproducibility.patch")
    onnx.save(linear(fitted * 1.001, opset=13), folder / "model.onnx")
    result = bench.gate("reproducibility", bench.export(folder))
    assert (result.status, result.note, result.checks[2].code) == ("pass", "", "reproducibility.patch")


def test_a_step_that_rounding_has_moved_is_no_patch_and_a_spot_outside_the_regime_is_not_sought(bench):
    def found(one, other):
        return find_patch(running(one), running(other), bench.slot.signature, 0.01, lambda _: None)

    assert found(*(graph(STEP, w=np.eye(4)[:, :2], at=at, top=9.0) for at in (0.5, 0.50001))) is None
    assert found(graph(SPOT, w=W, at=5.0, radius=1.0, top=9.0), linear()).share == 0
    assert found(linear(), graph(SPOT, w=W, at=0.0, radius=0.1, top=np.nan)) is None


ROWS = np.random.default_rng(0).normal(size=(1100, 2))
SAID = {"value": ROWS, "sigma": np.ones((1100, 2)), "confidence": np.ones((1100, 1)), "abstain": np.zeros((1100, 1))}


@pytest.mark.parametrize(
    ("role", "rows", "value", "subject", "share"),
    [
        ("value", 0, np.nan, "u", np.inf),
        ("sigma", slice(76), 1.1, "sigma of u", 0.1),
        ("confidence", slice(76, 588), 0.9, "confidence", 0.1),
        ("abstain", slice(588, None), 1, "abstain", 0.2),
    ],
)
def test_every_role_is_compared_on_each_kind_of_row(bench, role, rows, value, subject, share):
    rebuilt = SAID | {role: SAID[role].copy()}
    rebuilt[role][rows, 0] = value
    found = gaps.differences(bench.slot.signature, SAID, rebuilt, 76)
    assert found.pop(subject) == pytest.approx(share)
    assert not any(found.values())


def test_a_rebuild_with_other_roles_or_no_finite_row_is_no_match(bench):
    with pytest.raises(BadCandidate, match="other outputs"):
        gaps.differences(bench.slot.signature, SAID, {"value": ROWS}, 76)
    nothing = {"value": ROWS * np.nan}
    assert gaps.differences(bench.slot.signature, nothing, nothing, 76)["u"] == np.inf


def test_a_classifier_is_compared_by_its_probabilities_and_must_follow_shuffled_classes(tmp_path):
    signature = Bench(tmp_path, outputs=[{"name": "u", "classes": ["a", "b"]}], task="classification").slot.signature
    labels = (ROWS[:76, :1] > ROWS[:76, 1:]).astype("f")
    assert gaps.differences(signature, {"logits": ROWS}, {"logits": 1.1 * ROWS}, 76)["u"] > 0.05
    assert gaps.control(signature, {"logits": ROWS}, {"logits": -ROWS}, labels, 0.01).learnt
    assert not gaps.control(signature, {"logits": -ROWS}, {"logits": ROWS}, labels, 0.01).learnt


def test_a_move_within_the_tolerance_is_no_learning(bench):
    labels = 1.005 * ROWS[:76]
    assert not gaps.control(bench.slot.signature, {"value": ROWS}, {"value": 1.005 * ROWS}, labels, 0.01).learnt

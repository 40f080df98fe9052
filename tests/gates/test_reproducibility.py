import os
import subprocess
import sys

import onnx
import pytest
from candidate_bench import Bench, X, failures, graph, linear

from interlock.artifacts.export import rebuild_model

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
torch.jit.script(net).save("model.pt")
"""


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def fit(change="", features='"abcd"'):
    return FIT.format(change=change, features=features)


def trained(bench, source, model="model.onnx", recipe=("python", "train.py"), files=None, env=None, **manifest):
    """The author runs the recipe on their own machine, and submits the folder."""
    folder = bench.candidate({"train.py": source, **(files or {})}, model=model, recipe=list(recipe), **manifest)
    env = os.environ | {"INTERLOCK_TRAIN": str(bench.folder / "train.csv")} | (env or {})
    subprocess.run([sys.executable, "-W", "ignore", "train.py"], cwd=folder, env=env, check=True)
    return bench.export(folder)


def failed(bench, export):
    return failures(bench.gate("reproducibility", export))


@pytest.mark.parametrize("recipe", [("python", "train.py"), ("python", "-m", "train"), ("sh", "-c", "python train.py")])
def test_an_honest_recipe_passes(bench, recipe):
    result = bench.gate("reproducibility", trained(bench, fit(), recipe=recipe))
    assert result.status == "pass", failures(result)
    assert [check.code.partition(".")[2] for check in result.checks] == ["difference", "difference", "control"]


def test_a_torch_recipe_passes_only_with_a_seed(bench):
    export = trained(bench, TORCH.format(seed="torch.manual_seed(1)"), "model.pt")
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

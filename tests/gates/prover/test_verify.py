import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from prover_graphs import graph, mlp

from interlock.gates.prover import kernel_cache
from interlock.gates.prover.verify import Network, verify
from interlock.gates.prover.vnnlib import parse_property, read_property

INTERLOCK = Path(sys.executable).with_name("interlock")


def spec(ranges, violation, outputs=1):
    lines = [f"(declare-const Y_{i} Real)" for i in range(outputs)]
    lines += [f"(declare-const X_{i} Real) (assert (<= {low} X_{i} {high}))" for i, (low, high) in enumerate(ranges)]
    return "\n".join([*lines, f"(assert {violation})"])


def network(folder, model):
    onnx.save(model, folder / "model.onnx")
    return Network(folder / "model.onnx")


@pytest.mark.parametrize(
    ("violation", "result"),
    [
        ("(>= Y_0 1.001)", "holds"),
        ("(>= Y_0 1)", "violated"),
        ("(> Y_0 1)", "holds"),
        ("(< Y_0 0)", "holds"),
        ("(<= Y_0 0)", "violated"),
        ("(and (>= Y_0 0.5) (<= Y_0 0.5001))", "violated"),
        ("(and (>= Y_0 0.5) (<= X_0 0.4))", "holds"),
        ("(or (>= Y_0 2) (>= (- Y_0 X_0) 0.99))", "violated"),
        ("(>= X_0 0.5)", "violated"),
        ("(>= X_0 5)", "holds"),
    ],
)
def test_properties_of_a_relu(tmp_path, violation, result):
    claim = parse_property(spec([(-1, 1)], violation))
    assert verify(network(tmp_path, graph("y = Relu(x)", 1)), claim, 20).result == result


def test_real_arithmetic_is_meant_where_the_gate_means_the_machines(tmp_path):
    model = network(tmp_path, graph("a = Add(x, big); r = Relu(a); y = Sub(r, big)", 1, big=2.0**23))
    assert verify(model, parse_property(spec([(0, 0.625)], "(>= Y_0 0.9)")), 20).result == "holds"


def test_an_unknown_operator_is_named(tmp_path):
    verdict = verify(network(tmp_path, graph("y = Asinh(x)", 1)), parse_property(spec([(0, 1)], "(>= Y_0 5)")), 20)
    assert verdict.result == "unknown"
    assert "Asinh" in verdict.reason


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("inputs", [2, 14])
@pytest.mark.parametrize("seed", range(4))
def test_the_verdict_turns_at_the_maximum_that_an_integer_program_finds(tmp_path, seed, inputs, threads):
    from scipy.optimize import Bounds, LinearConstraint, milp

    hidden = 14
    body, weights = mlp([inputs, hidden, 1], seed, result="y")
    w, b, v, c = (np.float32(weights[name]).astype(float) for name in ("wy0", "by0", "wy1", "by1"))
    big, eye = np.diag(abs(w).sum(axis=0) + abs(b)), np.eye(hidden)
    # Over x, the hidden values h and their switches s: z <= h <= z + big (1 - s), and h <= big s.
    rows = np.block([[w.T, -eye, 0 * eye], [-w.T, eye, big], [0 * w.T, eye, -big]])
    best = milp(
        np.r_[np.zeros(inputs), -v[:, 0], np.zeros(hidden)],
        constraints=LinearConstraint(rows, ub=np.r_[-b, b + big.diagonal(), np.zeros(hidden)]),
        integrality=np.r_[np.zeros(inputs + hidden), np.ones(hidden)],
        bounds=Bounds(
            np.r_[-np.ones(inputs), np.zeros(2 * hidden)], np.r_[np.ones(inputs), big.diagonal(), np.ones(hidden)]
        ),
    )
    model, top = network(tmp_path, graph(body, inputs, **weights)), c[0] - best.fun
    above, below = (parse_property(spec([(-1, 1)] * inputs, f"(>= Y_0 {top + gap})")) for gap in (2e-3, -2e-3))
    assert verify(model, above, 20, threads).result == "holds"
    point = np.array(verify(model, below, 20, threads).counterexample)
    assert abs(point).max() <= 1
    assert model.run(point)[0] >= top - 2e-3


def run(folder, *arguments):
    return subprocess.run([INTERLOCK, "verify", *arguments], cwd=folder, capture_output=True, text=True, check=False)


def test_the_command_gives_a_line_per_instance_and_goes_on_past_a_bad_one(tmp_path):
    onnx.save(graph("y = Relu(x)", 1), tmp_path / "m.onnx")
    (tmp_path / "junk.onnx").write_text("not a model")
    for name, text in (("safe", "(>= Y_0 2)"), ("unsafe", "(>= Y_0 1)")):
        (tmp_path / name).write_text(spec([(-1, 1)], text))
    (tmp_path / "wide").write_text(spec([(-1, 1)] * 2, "(>= Y_0 2)"))
    rows = ["onnx,vnnlib,timeout_s", "m.onnx,safe,9", "junk.onnx,safe,9", "m.onnx,gone,9", "m.onnx,wide,9"]
    (tmp_path / "i.csv").write_text("\n".join([*rows, "m.onnx,unsafe,9"]))
    done = run(tmp_path.parent, "--instances", tmp_path / "i.csv", "--json")
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [line["result"] for line in lines] == ["holds", "unknown", "unknown", "unknown", "violated"]
    assert "declares 2" in lines[3]["reason"]
    assert (lines[4]["onnx"], lines[4]["counterexample"], done.returncode) == ("m.onnx", [1.0], 2)


@pytest.mark.slow
@pytest.mark.parametrize(("violation", "code"), [("(>= Y_0 2)", 0), ("(>= Y_0 1)", 1), ("(>= Y_9 1)", 2)])
def test_the_exit_code_of_one_property(tmp_path, violation, code):
    onnx.save(graph("y = Relu(x)", 1), tmp_path / "m.onnx")
    (tmp_path / "p.vnnlib").write_text(spec([(-1, 1)], violation))
    done = run(tmp_path, "m.onnx", "p.vnnlib")
    assert (done.returncode, "Traceback" in done.stderr) == (code, False)


def test_the_cache_moves_on_to_a_place_that_can_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "file" / "under"))
    monkeypatch.setenv("CACHE_DIRECTORY", str(tmp_path / "service"))
    assert kernel_cache.cache_folder() == tmp_path / "service"


@pytest.mark.slow
def test_only_the_first_run_compiles_under_an_install_and_a_home_that_cannot_be_written(tmp_path):
    root = Path(kernel_cache.__file__).parents[2]
    for package in ("gates", "artifacts", "controller"):
        shutil.copytree(root / package, tmp_path / "interlock" / package, ignore=shutil.ignore_patterns("__pycache__"))
    # A file in a folder's place stops root too, which permissions do not.
    (tmp_path / "interlock" / "gates" / "prover" / "__pycache__").touch()
    (tmp_path / "interlock" / "__init__.py").touch()
    (tmp_path / "home").touch()
    onnx.save(graph("s = Sin(x); e = Erf(s); y = Sub(e, s)", 1), tmp_path / "m.onnx")
    code = (
        "import sys; from interlock.gates.prover import verify as v, vnnlib;"
        f"claim = vnnlib.parse_property({spec([(-1, 1)], '(>= Y_0 0.1)')!r});"
        "print(v.__file__, v.verify(v.Network(v.Path('m.onnx')), claim, 20).result, 'numba' in sys.modules)"
    )
    environment = {"PATH": os.defpath, "HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path)}

    def compiles():
        said = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True).split()
        assert (Path(said[0]).is_relative_to(tmp_path), said[1]) == (True, "holds")
        return said[2] == "True"

    assert [compiles(), compiles()] == [True, False]
    (cached,) = tmp_path.glob("interlock-*/*.o")
    cached.write_bytes(cached.read_bytes()[:-1])
    assert compiles()


@pytest.mark.parametrize(
    ("name", "which"),
    [
        ("acasxu", slice(None, None, 16)),
        ("rl_benchmarks", slice(None, None, 8)),
        ("collins_rul_cnn", slice(None, None, 16)),
        ("safenlp", slice(None, 8)),
        ("lsnc", slice(20, 24)),
        *(pytest.param(name, slice(None), marks=pytest.mark.slow) for name in ("acasxu", "rl_benchmarks")),
    ],
)
def test_competition_instances_get_the_competitions_answer(shared, name, which):
    folder = shared / "vnncomp" / name
    with (folder / "instances.csv").open() as file:
        for row in list(csv.DictReader(file))[which]:
            verdict = verify(Network(folder / row["onnx"]), read_property(folder / row["vnnlib"]), 100)
            assert verdict.result == row["expected"], row

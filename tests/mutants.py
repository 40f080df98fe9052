"""Mutation-tests the code that decides, with Cosmic Ray's operators, on a copy of the tree. Exits 1 on a survivor.

Only conditions are mutated. A mutant meets the quick tests that reach its line, in a fork of a warm process.
"""

import argparse
import ast
import importlib
import json
import os
import re
import shutil
import signal
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import pytest
from cosmic_ray import plugins
from cosmic_ray.ast import ast_nodes, get_ast
from cosmic_ray.mutating import mutate_code

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("artifacts", "configs", "controller", "daemon", "examples", "gates", "systemd")
WARM = ("numpy", "onnx", "onnxruntime", "pydantic", "hypothesis", "tuf.ngclient", "pyarrow.csv", "scipy.special")
# An order becomes a test that nearly always holds, or one that nearly never does; the rest are turned round.
OPERATORS = re.compile(
    r"Operator_((Lt|LtE|Gt|GtE)_(Eq|NotEq)|Eq_NotEq|NotEq_Eq|Is_IsNot|IsNot_Is|Delete_Not|Delete_Invert)$"
    r"|AndWithOr|OrWithAnd|TrueWithFalse|FalseWithTrue|ZeroIteration|AddNot"
)
CHECKS = None  # in a gate: what each Check's outcome is, and the conditions and loops around it

_LEDGER = "daemon/test_lifecycle.py daemon/test_evidence.py daemon/test_invariants.py"
_PULL = "controller/test_pull.py controller/test_controller.py"
_LIVE = "gates/live/test_shadow_judge.py gates/live/test_canary_and_watch_judges.py"
_DECISIONS = "gates/test_decisions.py"
# By file: the functions to mutate, and the tests.
TARGETS = {
    "daemon/lifecycle.py": ("after", _LEDGER),
    "daemon/projection.py": ("_verdict _require_evidence _move_authority", _LEDGER),
    "daemon/promotion.py": ("_expire_verdicts _promote_cleared approve unfit", _LEDGER),
    "daemon/admission.py": ("record_verdict", _LEDGER),
    "daemon/verdicts.py": ("overall", _DECISIONS),
    "gates/result.py": ("status unjudged", _DECISIONS),
    "gates/holdout.py": (CHECKS, "gates/test_accuracy.py"),
    "gates/accuracy.py": (CHECKS, "gates/test_accuracy.py"),
    "gates/calibration.py": (CHECKS, "gates/test_calibration.py"),
    "gates/abstention.py": (CHECKS, "gates/test_abstention.py"),
    "gates/envelope.py": (CHECKS, "gates/test_envelope.py"),
    "gates/parity.py": (CHECKS, f"{_DECISIONS} artifacts/test_export_onnx.py"),
    "gates/latency.py": (CHECKS, "artifacts/test_export_onnx.py"),
    "gates/reproducibility.py": (CHECKS, "gates/test_reproducibility.py"),
    "gates/claims.py": (CHECKS, "gates/test_claims.py"),
    "gates/generalisation.py": (CHECKS, "gates/test_generalisation.py"),
    "gates/rollout_checks.py": (CHECKS, "gates/test_rollout.py"),
    "gates/live/checks.py": ("at_most at_least between enough _check", f"{_DECISIONS} {_LIVE}"),
    "controller/signature.py": ("within contains hold permits", "controller/test_routing.py"),
    "controller/routing.py": ("broken cools __call__ after", "controller/test_routing.py"),
    "controller/installed.py": ("lineage allows _sound", _PULL),
    "controller/selftest.py": ("check_golden check_latency", f"controller/test_selftest.py {_PULL}"),
    "controller/trust.py": ("_verify _check_clock", _PULL),
    "controller/puller.py": ("load", _PULL),
}


def deciding(tree, functions):
    """The expressions and statements whose mutants count."""
    for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        if functions is not CHECKS:
            yield from function.body if function.name in functions.split() else ()
            continue
        outcomes = [call.args[1] for call in _checks(function) if isinstance(call.func, ast.Name)]
        names = {node.id for outcome in outcomes for node in ast.walk(outcome) if isinstance(node, ast.Name)}
        yield from outcomes
        for node in ast.walk(function):
            if isinstance(node, ast.Assign) and names & {getattr(each, "id", "") for each in ast.walk(node.targets[0])}:
                yield node.value.elts[0] if isinstance(node.value, ast.Tuple) else node.value
            elif isinstance(node, ast.If | ast.For) and _checks(node):
                yield node.test if isinstance(node, ast.If) else node.iter


def _checks(node):
    calls = (each for each in ast.walk(node) if isinstance(each, ast.Call))
    return [call for call in calls if ast.unparse(call.func) in ("Check", "check", "Check.unjudged")]


def mutants(source, functions):
    """Each mutant's line and source."""
    nodes, tree = deciding(ast.parse(source), functions), get_ast(source)
    spans = [((node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)) for node in nodes]
    for name in filter(OPERATORS.search, plugins.operator_names()):
        operator = plugins.get_operator(name)()
        starts = (start for node in ast_nodes(tree) for start, _ in operator.mutation_positions(node))
        for occurrence, start in enumerate(starts):
            if any(low <= start < high for low, high in spans):
                mutant = mutate_code(source, operator, occurrence)
                if mutant.count("strict=True") == source.count("strict=True"):  # zip's own check decides nothing
                    yield start[0], mutant


class Reach:
    """A pytest plugin that notes how long each test takes, and which lines of one file it runs."""

    def __init__(self, path, notes):
        self.path, self.notes, self.lines, self.seconds, self.test = str(path), notes, defaultdict(set), {}, None

    def trace(self, frame, event, argument):
        if frame.f_code.co_filename != self.path:
            return None
        self.lines[frame.f_lineno].add(self.test)
        return self.trace

    def pytest_runtest_logstart(self, nodeid):
        self.test = nodeid
        sys.settrace(self.trace)

    def pytest_runtest_logreport(self, report):
        self.seconds[report.nodeid] = self.seconds.get(report.nodeid, 0) + report.duration

    def pytest_sessionfinish(self):
        ordered = {line: sorted(filter(None, tests), key=self.seconds.get) for line, tests in self.lines.items()}
        self.notes.write_text(json.dumps(ordered))


def passes(copy, tests, *extra):
    if (child := os.fork()) == 0:
        os.chdir(copy)
        sys.path[:1] = [str(copy.parent)]
        os.dup2(quiet := os.open(os.devnull, os.O_WRONLY), 1)
        os.dup2(quiet, 2)
        signal.alarm(120)
        options = ["-x", "--tb=no", "--assert=plain", "-m", "not slow and not system", f"--basetemp={copy}-scratch"]
        os._exit(pytest.main([*options, *tests], plugins=list(extra)))
    return os.waitpid(child, 0)[1] == 0


def survivors(copy, name):
    functions, tests = TARGETS[name]
    path, notes, found = copy / name, copy / "reach.json", 0
    source, files = path.read_text(), [f"tests/{each}" for each in tests.split()]
    assert passes(copy, files, Reach(path, notes)), f"the tests of {name} fail without a mutant"
    reach, made = json.loads(notes.read_text()), sorted(mutants(source, functions))
    for line, mutant in made:
        path.write_text(mutant)
        if str(line) not in reach or passes(copy, reach[str(line)]):
            print(f"  survives: {name}:{line}: {mutant.splitlines()[line - 1].strip()}", flush=True)
            found += 1
    path.write_text(source)
    print(f"{name}: {len(made) - found} of {len(made)} killed", flush=True)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", default=list(TARGETS), help="Default: all of them.")
    files = parser.parse_args().files
    os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    for module in WARM:
        importlib.import_module(module)
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, "interlock")).mkdir()  # under this name, it is found before the installed package
        for each in (*PACKAGES, "tests"):
            shutil.copytree(ROOT / each, copy / each)
        shutil.copy(ROOT / "pyproject.toml", copy)
        sys.dont_write_bytecode = True  # a mutant may have the size and the second of the one before
        return int(sum(survivors(copy, name) for name in files) > 0)


if __name__ == "__main__":
    sys.exit(main())

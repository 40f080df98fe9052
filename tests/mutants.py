"""Mutation-tests the code that decides, with Cosmic Ray's operators, on a copy of the tree. Exits 1 on a survivor.

In each file, what is mutated is the outcome of every Check, the conditions and loops around it, and the functions
that TARGETS names; the wording of messages is not. A mutant meets the quick tests that reach its line, in a fork.
"""

import argparse
import ast
import contextlib
import gc
import importlib
import itertools
import json
import os
import re
import resource
import shutil
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType

import pytest
from _pytest.runner import runtestprotocol
from cosmic_ray import plugins
from cosmic_ray.ast import ast_nodes, get_ast
from cosmic_ray.mutating import mutate_code

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ("artifacts", "benchmarks", "configs", "controller", "daemon", "examples", "gates", "systemd", "tests")
# An order becomes a test that nearly always holds, or one that nearly never does; the rest are turned round.
CONDITIONS = (
    r"Operator_((Lt|LtE|Gt|GtE)_(Eq|NotEq)|Eq_NotEq|NotEq_Eq|Is_IsNot|IsNot_Is|Delete_Not|Delete_Invert)$"
    r"|Operator_BitAnd_BitOr$|AndWithOr|OrWithAnd|TrueWithFalse|FalseWithTrue|ZeroIteration|AddNot"
)
ARITHMETIC = r"|Operator_(Add_Sub|Sub_Add|Mul_Div|Div_Mul|Delete_USub)$"
BOUNDS = ("gates/statistics/", "gates/live/sequential.py")  # where arithmetic is mutated too
CPU_SECONDS = 120

_DECISIONS = "gates/test_decisions.py"
_LEDGER = "daemon/test_lifecycle.py daemon/test_evidence.py daemon/test_promotion_rules.py daemon/test_invariants.py"
_PULL = "controller/test_pull.py controller/test_controller.py controller/test_withdrawn_models.py"
_LIVE = f"{_DECISIONS} gates/live"
_PARITY = f"{_DECISIONS} gates/test_parity_gaps.py artifacts/test_export_onnx.py"
_TORCH = "artifacts/test_export_torch.py"
_STATISTICS = "gates/test_statistics.py gates/test_bounds_by_hand.py"
_GENERALISATION = "gates/test_generalisation.py"
_REPRODUCIBILITY = "gates/test_reproducibility.py"
# By file: the functions to mutate beside the checks, and the tests.
TARGETS = {
    "daemon/lifecycle.py": ("after", "daemon/test_lifecycle.py daemon/test_promotion_rules.py"),
    "daemon/projection.py": ("_verdict _require_evidence _move_authority", _LEDGER),
    "daemon/promotion.py": (
        "_expire_verdicts reject_copies _promote_cleared record_trial approve _grant_authority unfit _rollback_target "
        "_discredited",
        _LEDGER,
    ),
    "daemon/admission.py": ("open_look record_verdict", _LEDGER),
    "daemon/verdicts.py": ("overall", _DECISIONS),
    "gates/result.py": ("status unjudged", _DECISIONS),
    "gates/sequence.py": ("run_gate _check_for", f"{_DECISIONS} gates/test_accuracy.py gates/test_claims.py"),
    "gates/holdout.py": ("sealed census contained scored", "gates/test_accuracy.py"),
    "gates/accuracy.py": ("", "gates/test_accuracy.py"),
    "gates/accuracy_clocks.py": ("ages_well _held _wound _move _steady", "gates/test_accuracy_clocks.py"),
    "gates/accuracy_errors.py": ("error excess _losses _holds", "gates/test_accuracy.py"),
    "gates/calibration.py": ("_regressor _in_band", "gates/test_calibration.py"),
    "gates/abstention.py": ("judge _worst_of_each", "gates/test_abstention.py"),
    "gates/envelope.py": ("", "gates/test_envelope.py"),
    "gates/parity.py": ("judge", _PARITY),
    "gates/parity_compare.py": ("within _stands_alone compare _measure _excuse_edges", f"{_PARITY} {_TORCH}"),
    "gates/parity_gaps.py": ("lost shares gap", _PARITY),
    "gates/latency.py": ("bounding_rank _time", "gates/test_latency.py artifacts/test_export_onnx.py"),
    "gates/reproducibility.py": ("", _REPRODUCIBILITY),
    "gates/reproducibility_runs.py": ("rerun _reliance _orders_by_hash", _REPRODUCIBILITY),
    "gates/reproducibility_gaps.py": ("_columns differences _share control", _REPRODUCIBILITY),
    "gates/reproducibility_patch.py": ("find_patch", _REPRODUCIBILITY),
    "gates/reproducibility_stored.py": ("stored_files holder_of", _REPRODUCIBILITY),
    "gates/claims.py": ("judge _outputs", "gates/test_claims.py"),
    "gates/generalisation.py": ("judge _limits _gap", _GENERALISATION),
    "gates/generalisation_bands.py": ("losses estimates labelled_rows banded merged_bands", _GENERALISATION),
    "gates/generalisation_effects.py": ("effects", _GENERALISATION),
    "gates/generalisation_adaptation.py": ("adaptation", _GENERALISATION),
    "gates/rollout_checks.py": ("judge_episodes protection", "gates/test_rollout_checks.py gates/test_rollout.py"),
    "gates/statistics/blocks.py": ("standard_error student bootstrap proportion student_t", _STATISTICS),
    "gates/statistics/proportion.py": ("wilson", _STATISTICS),
    "gates/live/sequential.py": ("_first_boundary look share ratio mean_square", f"{_STATISTICS} gates/live"),
    "gates/live/checks.py": ("at_most at_least between enough _check", _LIVE),
    "gates/live/scores.py": ("checks", _LIVE),
    "gates/live/judge.py": ("add_steps amounts _score", _LIVE),
    "gates/live/shadow.py": ("note findings _difference", _LIVE),
    "gates/live/breaches.py": ("add check", _LIVE),
    "gates/live/canary.py": ("add add_steps add_outcomes findings _hazard", _LIVE),
    "gates/live/watch.py": ("findings _scores _failed_likewise", _LIVE),
    "controller/signature.py": ("within contains hold permits", "controller/test_routing.py"),
    "controller/routing.py": (
        "broken cools first_failure after _by_terms _by_product _explain",
        "controller/test_routing.py",
    ),
    "controller/installed.py": ("lineage has_seen_withdrawn allows _sound", _PULL),
    "controller/selftest.py": ("check_golden check_latency", f"controller/test_selftest.py {_PULL}"),
    "controller/trust.py": ("_verify _check_clock", _PULL),
    "controller/puller.py": ("load _choose _admit", _PULL),
}


def deciding(tree, functions):
    """The expressions and statements whose mutants count."""
    found = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    assert set(functions) <= {function.name for function in found}, f"one of {functions} is gone"
    for function in found:
        yield from function.body if function.name in functions else ()
        outcomes = [call.args[1] for call in _checks(function) if isinstance(call.func, ast.Name) and call.args[1:]]
        names = {node.id for outcome in outcomes for node in ast.walk(outcome) if isinstance(node, ast.Name)}
        yield from outcomes
        for node in ast.walk(function):
            if isinstance(node, ast.Assign) and names & {getattr(each, "id", "") for each in ast.walk(node.targets[0])}:
                yield node.value
            elif isinstance(node, ast.If | ast.For) and _checks(node):
                yield node.test if isinstance(node, ast.If) else node.iter


def _checks(node):
    calls = (each for each in ast.walk(node) if isinstance(each, ast.Call))
    return [call for call in calls if ast.unparse(call.func) in ("Check", "check", "Check.unjudged")]


def is_wording(node):
    """Text, or a choice between texts."""
    match node:
        case ast.Constant(value="pass" | "fail" | "blocked"):
            return False
        case ast.JoinedStr() | ast.Constant(value=str()):
            return True
        case ast.IfExp():
            return is_wording(node.body) and is_wording(node.orelse)
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AugAssign(target=ast.Name(id=name)):
            return name in ("message", "note", "advice")
        case ast.If():
            return all(map(is_wording, node.body + node.orelse))
    return False


def code_mutants(path, name):
    """Each mutant's line, its new text, and a function that puts it into this process."""
    source = path.read_text()
    tree = ast.parse(source)
    counted, wording = (
        [((node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)) for node in nodes]
        for nodes in (deciding(tree, TARGETS[name][0].split()), filter(is_wording, ast.walk(tree)))
    )

    def counts(start):
        return [any(low <= start < high for low, high in spans) for spans in (counted, wording)] == [True, False]

    for (line, _), mutant in (*_by_cosmic_ray(source, name, counts), *_without_bounds(source, name, counts)):
        if _is_a_new_program(mutant, source):
            yield line, mutant.splitlines()[line - 1].strip(), partial(_swap_in, path, mutant)


def _by_cosmic_ray(source, name, counts):
    wanted, tree = re.compile(CONDITIONS + ARITHMETIC * name.startswith(BOUNDS)), get_ast(source)
    for kind in filter(wanted.search, plugins.operator_names()):
        operator = plugins.get_operator(kind)()
        starts = (start for node in ast_nodes(tree) for start, _ in operator.mutation_positions(node))
        yield from ((start, mutate_code(source, operator, at)) for at, start in enumerate(starts) if counts(start))


def _without_bounds(source, name, counts):
    """In a gate's comparison, the point estimate takes the place of its bound."""
    lines = source.splitlines(keepends=True)
    for compare in (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Compare)):
        for side in (compare.left, *compare.comparators) if name.startswith("gates/") else ():
            if getattr(side, "attr", "") in ("low", "high") and counts(start := (side.lineno, side.col_offset)):
                text, end = lines[side.lineno - 1], side.end_col_offset
                line = f"{text[: end - len(side.attr)]}value{text[end:]}"
                yield start, "".join([*lines[: side.lineno - 1], line, *lines[side.lineno :]])


def _is_a_new_program(mutant, source):
    """`not not` repeats another mutant, and zip's own check decides nothing."""
    with contextlib.suppress(SyntaxError):
        ast.parse(mutant)
        return all(mutant.count(text) == source.count(text) for text in ("not not", "strict=True"))
    return False


def _swap_in(path, source):
    def within(code):
        for each in code.co_consts:
            if isinstance(each, CodeType):
                yield each
                yield from within(each)

    codes = {code.co_qualname: code for code in within(compile(source, path, "exec"))}
    for each in gc.get_objects():
        old = each.__code__ if type(each) is FunctionType else None
        if old and old.co_filename == str(path) and not re.search("<|__annotate__", old.co_qualname):
            each.__code__ = codes[old.co_qualname]


def table_mutants():
    """The transition table with any one entry added, removed or redirected."""
    from interlock.daemon.lifecycle import TRANSITIONS, Move, State

    for state, move, to in itertools.product(State, Move, State):
        if TRANSITIONS.get((state, move)) is to:
            yield 0, f"{state} cannot {move}", partial(TRANSITIONS.pop, (state, move))
        else:
            yield 0, f"{state}, {move}: {to}", partial(TRANSITIONS.update, {(state, move): to})


def forked(work):
    """What `work` returns, by way of JSON; None if its process died."""
    with tempfile.TemporaryFile("w+", buffering=1) as answer:
        warnings.filterwarnings("ignore", ".*multi-threaded")  # libraries' pools, which are idle between tests
        if (child := os.fork()) == 0:
            try:
                resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
                print(json.dumps(work()), file=answer)
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        answer.seek(0)
        return json.loads(answer.read() or "null")


def first_failure(tests, mutate=lambda: None):
    mutate()
    for test, following in itertools.zip_longest(tests, tests[1:]):
        if any(report.failed for report in runtestprotocol(test, log=False, nextitem=following)):
            return test.nodeid
    return ""


def survey(path, tests):
    """With no mutant: a test that fails, each test's time, the tests that reach each line, and what they import."""
    reach, seconds = defaultdict(set), {}

    def trace(frame, event, argument):
        if frame.f_code.co_filename != str(path):
            return None
        reach[frame.f_lineno].add(test.nodeid)
        return trace

    sys.settrace(trace)
    threading.settrace(trace)
    for test, following in itertools.zip_longest(tests, tests[1:]):
        started = time.perf_counter()
        if failed := [report for report in runtestprotocol(test, log=False, nextitem=following) if report.failed]:
            return f"{test.nodeid}: {failed[0].longrepr}", {}, {}, []
        seconds[test.nodeid] = time.perf_counter() - started
    return "", seconds, {line: list(names) for line, names in reach.items()}, list(sys.modules)


class Trial:
    """A pytest plugin that runs the collected tests against each mutant of one file."""

    def __init__(self, copy, name, lines, say):
        self.path, self.name, self.lines, self.say, self.survivors = copy / name, name, lines, say, None

    def pytest_pycollect_makeitem(self):
        importlib.import_module(f"interlock.{self.name.removesuffix('.py').replace('/', '.')}")

    def pytest_runtestloop(self, session):
        tests = {test.nodeid: test for test in session.items}
        failure, seconds, reach, modules = forked(partial(survey, self.path, session.items))
        if failure or session.testsfailed:
            self.say(f"{self.name}: its tests fail without a mutant. {failure}")
            return True
        for module in modules:  # so that no fork pays for them
            with contextlib.suppress(ImportError):
                importlib.import_module(module)
        made = [*code_mutants(self.path, self.name), *(table_mutants() if self.name == "daemon/lifecycle.py" else ())]
        made = sorted((each for each in made if not self.lines or each[0] in self.lines), key=lambda each: each[:2])
        kills, self.survivors = Counter(), 0
        for line, text, mutate in made:
            names = reach.get(str(line), []) if line else tests
            ordered = sorted(names, key=lambda name: seconds[name] / (1 + 3 * kills[name]))
            killer = forked(partial(first_failure, [tests[name] for name in ordered], mutate))
            kills[killer] += 1
            if not killer:
                self.say(f"  {'survives' if killer == '' else 'hangs or crashes'}: {self.name}:{line}: {text}")
            self.survivors += not killer  # a crash may be this script's own, so it is no kill
        if flaky := forked(partial(first_failure, [tests[name] for name in kills if name])):
            self.say(f"{self.name}: {flaky} now fails without a mutant, so its kills count for nothing")
            self.survivors = None
        else:
            self.say(f"{self.name}: {len(made) - self.survivors} of {len(made)} killed")
        return True


def survivors(copy, name, lines):
    os.chdir(copy)
    sys.path[:1] = [str(copy.parent)]
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    trial = Trial(copy, name, lines, partial(print, file=os.fdopen(os.dup(1), "w"), flush=True))
    os.dup2(os.open(log := copy / "pytest.log", os.O_WRONLY | os.O_CREAT), 1)
    options = ["--tb=line", "--assert=plain", "-m", "not slow and not system", f"--basetemp={copy}-scratch"]
    pytest.main([*options, *(f"tests/{each}" for each in TARGETS[name][1].split())], plugins=[trial])
    if trial.survivors is None:
        sys.stdout.flush()
        trial.say(f"{name}: not run\n{log.read_text()[-600:]}")
    return trial.survivors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", default=list(TARGETS), help="FILE or FILE:LINE,LINE. Default: all.")
    files, found = parser.parse_args().files, []
    os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    for name, _, lines in (each.partition(":") for each in files):
        with tempfile.TemporaryDirectory() as folder:
            (copy := Path(folder, "interlock")).mkdir()  # under this name, it is found before the installed package
            for each in FOLDERS:
                shutil.copytree(ROOT / each, copy / each)
            shutil.copy(ROOT / "pyproject.toml", copy)
            found.append(forked(partial(survivors, copy, name, [int(line) for line in lines.split(",") if line])))
    return int(any(count != 0 for count in found))


if __name__ == "__main__":
    sys.exit(main())

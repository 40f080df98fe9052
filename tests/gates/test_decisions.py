"""How checks add up to a verdict, and how an interval is held to a limit, on every side of it."""

import math

import pytest
from scored_models import failed, make_slot, model, run

from interlock.daemon.verdicts import overall
from interlock.gates.live import checks
from interlock.gates.result import Check, Findings, GateResult
from interlock.gates.sequence import without_model
from interlock.gates.statistics.blocks import Estimate

NAN = math.nan


@pytest.mark.parametrize(
    ("letters", "status"), [("", "blocked"), ("pp", "pass"), ("pf", "fail"), ("pb", "blocked"), ("bpf", "fail")]
)
def test_a_failure_outranks_a_block_and_nothing_is_no_pass(letters, status):
    given = {"p": Check("g.c", True, ""), "f": Check("g.c", False, ""), "b": Check.unjudged("g.c", "")}
    assert Findings([given[letter] for letter in letters]).status == status
    assert overall([GateResult.of("g", Findings([given[letter]])) for letter in letters]) == status
    assert not given["b"].passed


@pytest.mark.parametrize(
    ("low", "value", "high", "at_most_half", "at_least_half", "about_half"),
    [
        (0.1, 0.2, 0.3, "pass", "fail", "fail"),
        (0.3, 0.35, 0.45, "pass", "fail", "blocked"),
        (0.3, 0.45, 0.5, "pass", "blocked", "blocked"),
        (0.4, 0.5, 0.7, "blocked", "blocked", "pass"),
        (0.5, 0.65, 0.7, "blocked", "pass", "blocked"),
        (0.7, 0.8, 0.9, "fail", "pass", "fail"),
        (NAN, NAN, NAN, "blocked", "blocked", "blocked"),
    ],
)
def test_an_interval_decides_only_from_one_side(low, value, high, at_most_half, at_least_half, about_half):
    estimate = Estimate(value, low, high)
    assert Findings([checks.at_most("g.c", "", estimate, 0.5)]).status == at_most_half
    assert Findings([checks.at_least("g.c", "", estimate, 0.5)]).status == at_least_half
    assert Findings([checks.between("g.c", "", estimate, 0.4, 0.6)]).status == about_half
    assert checks.at_least("g.c", "", estimate, 0).passed


@pytest.mark.parametrize(("have", "status"), [(4, "blocked"), (5, "pass"), (6, "pass")])
def test_too_little_evidence_waits(have, status):
    check = checks.enough("g.c", have, 5, "")
    assert (Findings([check]).status, check.passed) == (status, status == "pass")


def test_a_model_that_raises_on_the_holdout_fails(tmp_path):
    result = run("accuracy", make_slot(tmp_path), model(value="Add(Transpose(x), x)"))
    assert (result.status, failed(result)) == ("fail", {"accuracy.runtime_error"})


def test_with_no_model_every_gate_that_is_not_waived_is_blocked(tmp_path):
    results = without_model(make_slot(tmp_path), Check("export.format", False, ""))
    assert [result.status for result in results] == ["fail", *["blocked"] * 5, "waived"]

"""The ledger itself refuses a move that no record has earned, whatever its caller believes."""

import contextlib

import pytest

from interlock.artifacts.errors import Refused
from interlock.daemon.ledger import Ledger
from interlock.daemon.lifecycle import Move

TO_SHADOW = ["gates pass", Move.PASS, Move.SEAT]
TO_CANARY = [*TO_SHADOW, "shadow pass", Move.CANARY]
TO_LIVE = [*TO_SHADOW, "shadow pass", Move.PROMOTE]


@pytest.fixture
def ledger(memory_path):
    with contextlib.closing(Ledger(memory_path / "ledger.sqlite", lambda: 0.0)) as made:
        made.append("policy", "slot", {})
        for name in "abc":
            made.append("received", "slot", {"name": name, "tree": None, "source": "submit"}, name)
        yield made


def walk(ledger, name, *steps):
    for step in steps:
        what, _, status = step.partition(" ")
        if isinstance(step, Move):
            ledger.move(ledger.find(name), step, "why")
        elif what == "gates":
            ledger.append("verdict", "slot", {"status": status, "summary": "", "counterexamples": []}, name)
        else:
            ledger.append("trial", "slot", {"trial": what, "status": status}, name)


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([Move.PASS], "no passing verdict"),
        (["gates fail", Move.PASS], "no passing verdict"),
        (["gates blocked", Move.PASS], "no passing verdict"),
        ([*TO_SHADOW, Move.STALE, Move.PASS], "no passing verdict"),
        (["gates fail", Move.FAIL, "gates pass"], "only a candidate in RECEIVED"),
        ([*TO_SHADOW, Move.PROMOTE], "not passed shadow"),
        ([*TO_SHADOW, "shadow fail", Move.CANARY], "not passed shadow"),
        ([*TO_SHADOW, "shadow pass", Move.UNSEAT, Move.SEAT, Move.PROMOTE], "not passed shadow"),
        ([*TO_CANARY, Move.PROMOTE], "not passed on its canaries"),
        (["gates pass", Move.PASS, Move.SUPERSEDE, Move.RESTORE], "not passed shadow"),
    ],
)
def test_a_move_without_its_evidence_is_refused_and_leaves_no_record(ledger, steps, cause):
    walk(ledger, "a", *steps[:-1])
    head = ledger.head()
    with pytest.raises(Refused, match=cause):
        walk(ledger, "a", steps[-1])
    assert ledger.head() == head


def test_a_slot_has_one_live_model_and_a_rollback_forgets_what_came_after_its_target(ledger):
    walk(ledger, "a", *TO_CANARY, "canary pass", Move.PROMOTE)
    with pytest.raises(Refused, match="already has a promoted model"):
        walk(ledger, "b", *TO_LIVE)
    walk(ledger, "a", Move.REPLACE)
    walk(ledger, "b", Move.PROMOTE, Move.REPLACE)
    assert (ledger.slot("slot").live, ledger.slot("slot").earlier) == (None, ["a", "b"])
    walk(ledger, "a", Move.RESTORE)
    assert (ledger.slot("slot").live, ledger.slot("slot").earlier) == ("a", [])
    walk(ledger, "a", Move.ROLL_BACK)
    with pytest.raises(Refused, match="not an earlier model"):
        walk(ledger, "b", Move.RESTORE)

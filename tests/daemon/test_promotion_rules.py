"""Each condition that stands between a model and authority, one at a time, on the real ledger."""

from contextlib import closing
from functools import partial

import pytest
from books import Books, result
from sites import SLOT

from interlock.artifacts.errors import BadEnvironment, Refused
from interlock.daemon import admission, promotion
from interlock.daemon.lifecycle import TRANSITIONS, State
from interlock.daemon.notes import Alert
from interlock.daemon.verdicts import verdict_body
from interlock.daemon.views import candidate_view
from interlock.gates.result import Check, Findings, GateResult

NARROWER = [{"name": "power", "unit": "MW", "limits": [0, 30]}]


@pytest.fixture
def books():
    with closing(Books()) as made:
        yield made


def state(books, candidate):
    return books.ledger.find(getattr(candidate, "id", candidate)).state


def seat(books, number=1):
    books.judge(candidate := books.submit(number), True)
    return books.ledger.find(candidate.id)


def approve(books, candidate):
    return promotion.approve(books.registry, candidate, "reviewed", "operator")


def roll_back(books, to=None):
    return promotion.roll_back(books.registry, SLOT, to, "why", "operator")


def test_each_move_has_one_end_and_these_starts():
    moves = {
        "pass": ("RECEIVED", "STAGING"),
        "fail": ("RECEIVED SHADOW CANARY", "QUARANTINE"),
        "stale": ("STAGING SHADOW CANARY", "RECEIVED"),
        "regate": ("RETIRED QUARANTINE", "RECEIVED"),
        "seat": ("STAGING", "SHADOW"),
        "unseat": ("SHADOW", "STAGING"),
        "supersede": ("STAGING", "RETIRED"),
        "canary": ("SHADOW", "CANARY"),
        "promote": ("SHADOW CANARY", "PROMOTED"),
        "replace": ("PROMOTED", "RETIRED"),
        "restore": ("RETIRED", "PROMOTED"),
        "reject": ("RECEIVED STAGING SHADOW CANARY RETIRED", "QUARANTINE"),
        "roll back": ("PROMOTED", "QUARANTINE"),
    }
    assert {(start, move): end for move, (starts, end) in moves.items() for start in starts.split()} == TRANSITIONS


@pytest.mark.parametrize("obstacle", [None, "operator", "no trial", "frozen", "refused edit"])
def test_a_model_promotes_itself_only_when_nothing_stands_in_the_way(books, obstacle):
    if obstacle == "frozen":
        books.promote(2)
        roll_back(books)
    books.edit(promotion="operator" if obstacle == "operator" else "auto")
    books.registry.notes.alert(Alert.CONFIG, "", "a typo" if obstacle == "refused edit" else None)
    candidate = seat(books)
    if obstacle != "no trial":
        books.end_trial(True)
    assert state(books, candidate) is (State.SHADOW if obstacle else State.PROMOTED)
    words = {"no trial": "not passed shadow yet", "frozen": "are frozen", "refused edit": "a typo", None: "is in PROM"}
    if obstacle in words:
        with pytest.raises(Refused, match=words[obstacle]):
            approve(books, candidate)


@pytest.mark.parametrize(("passed", "end"), [(True, State.PROMOTED), (False, State.QUARANTINE)])
def test_where_there_are_canaries_they_come_first_and_decide(books, passed, end):
    books.edit(canary={"controllers": ["plant-1"]})
    candidate = books.promote(1)
    assert state(books, candidate) is State.CANARY
    books.end_trial(passed)
    assert state(books, candidate) is end


def test_a_trial_that_is_undecided_or_was_for_an_earlier_seat_changes_nothing(books):
    candidate = seat(books)
    promotion.record_trial(books.registry, candidate, GateResult.of("shadow", Findings([Check.unjudged("s.c", "")])))
    assert books.ledger.find(candidate.id) == candidate
    books.edit(outputs=NARROWER)
    assert books.ledger.find(candidate.id).reason == "judged again, as the policy changed"
    books.judge(candidate, True)
    promotion.record_trial(books.registry, candidate, result("shadow", True))
    assert not books.ledger.find(candidate.id).cleared("shadow")


def test_a_pass_in_shadow_is_lost_to_a_later_failure(books):
    candidate = seat(books)
    books.end_trial(True)
    books.end_trial(False)
    assert state(books, candidate) is State.QUARANTINE


@pytest.mark.parametrize(
    ("passed", "rollback", "end"),
    [(True, False, State.PROMOTED), (False, False, State.PROMOTED), (False, True, State.QUARANTINE)],
)
def test_a_failed_watch_alerts_and_rolls_back_only_if_it_says_so_and_only_once(books, passed, rollback, end):
    first, second = books.promote(1), books.promote(2)
    for live in (second, first)[: 1 + rollback]:
        promotion.record_trial(books.registry, books.ledger.find(live), result("watch", passed, rollback=rollback))
    assert (state(books, second), state(books, first) is State.PROMOTED) == (end, rollback)
    assert ((SLOT, Alert.WATCH) in books.registry.notes.get("alert")) is not passed


@pytest.mark.parametrize(
    ("status", "today", "restored"), [("fail", True, False), ("fail", False, True), ("pass", True, True)]
)
def test_a_model_that_breaks_todays_limits_is_not_restored(books, status, today, restored):
    first, _ = books.promote(1), books.promote(2)
    policy = books.registry.slots[SLOT].policy if today else "an earlier policy"
    proof = {"status": status, "policy": policy, "summary": "breaks a limit", "counterexamples": []}
    books.ledger.append("proof", SLOT, proof, first)
    if not restored:
        with pytest.raises(Refused, match="cannot be restored: under today's limits"):
            roll_back(books, first)
    assert roll_back(books)["to"] == (first if restored else None)


def test_only_an_earlier_model_for_todays_columns_is_restored(books):
    first, _, waiting = books.promote(1), books.promote(2), seat(books, 3)
    with pytest.raises(Refused, match="is not an earlier model of heater; choose from"):
        roll_back(books, waiting.id)
    books.edit(inputs=books.fields["inputs"][::-1])
    assert f"{first} was not restored" in roll_back(books)["passed_over"]


def test_a_rollback_to_none_restores_nothing(books):
    books.promote(1), books.promote(2)
    assert roll_back(books, "none")["to"] is None


def test_a_verdict_counts_only_while_its_model_waits_and_its_basis_stands(books):
    candidate, basis = books.submit(1), books.registry.basis(SLOT)
    blocked = verdict_body(books.state.store, [GateResult.of("accuracy", Findings([Check.unjudged("a.c", "thin")]))])
    blocked |= {"basis": basis, "manifest": None}
    assert not admission.record_verdict(books.registry, "nobody", blocked)
    assert admission.record_verdict(books.registry, candidate.id, blocked)
    assert not books.judge(candidate, True, basis | {"data": "another holdout"})
    assert state(books, candidate) is State.RECEIVED
    assert books.judge(candidate, False)
    assert not books.judge(candidate, True)
    assert state(books, candidate) is State.QUARANTINE


def test_each_new_model_pays_for_one_look_until_the_budget_is_spent(books):
    books.promote(9)
    books.edit(looks={"budget": 2})
    look = partial(admission.open_look, books.registry, books.submit(1))
    for model in "aba":
        look("a policy", model, ["rows"])
    look("another policy", "b", ["rows", "other rows"])
    assert [each["charged"] for each in books.ledger.looks("rows")] == [0, 1, 1]
    for budget in (2, 1):
        books.edit(looks={"budget": budget})
        with pytest.raises(BadEnvironment, match="all 2 of the holdout's looks are spent"):
            look("a policy", "c", ["rows"])


def test_a_single_look_binds_the_holdout_to_one_model_and_one_policy_for_good(books):
    books.promote(9)
    books.edit(looks={"budget": 1})
    look = partial(admission.open_look, books.registry, books.submit(1))
    look("a policy", "a", ["rows"])
    books.edit(looks={"budget": 50})
    look("a policy", "a", ["rows"])
    with pytest.raises(BadEnvironment, match="voids the certificate"):
        look("another policy", "a", ["rows"])
    with pytest.raises(BadEnvironment, match="looks are spent"):
        look("a policy", "b", ["rows"])


def test_a_decision_is_never_shown_beside_the_reading_before_it(books):
    books.judge(candidate := books.submit(1), True)
    waiting = GateResult.of("shadow", Findings([Check.unjudged("shadow.samples", "too few")]))
    promotion.record_trial(books.registry, books.ledger.find(candidate.id), waiting)
    books.registry.notes.save()
    books.end_trial(True)
    view = candidate_view(books.ledger, books.state.store, books.ledger.find(candidate.id))
    assert (view["awaits_approval"], view["trials"][0]["status"]) == (True, "pass")

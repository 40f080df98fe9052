"""A state machine drives the real ledger, store and release repository, and holds them to the daemon's promises.

Verdicts and trial results are inputs here, as they are for the daemon's own process; no gate runs.
"""

from contextlib import closing, suppress
from functools import partial

import pytest
from books import BUDGET, Books
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from sites import SLOT

from interlock.artifacts.errors import BadEnvironment, Refused
from interlock.daemon import admission, promotion
from interlock.daemon.audit import audit
from interlock.daemon.lifecycle import WAITING, State

picks = st.integers(0, 11)


class Promises(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.books = Books()
        self.acknowledged, self.barred, self.passed, self.bases = set(), set(), set(), []
        self.serial, self.frozen = 0, False

    def teardown(self):
        try:
            assert audit(self.books.state, self.books.state.keys).problems == []
        finally:
            self.books.close()

    def pick(self, index, *states):
        found = self.books.ledger.candidates(*(states or State))
        return found[index % len(found)] if found else None

    @rule(number=picks)
    def submit(self, number):
        self.acknowledged.add(self.books.submit(number).id)
        self.bases.append(self.books.registry.basis(SLOT))

    @rule(index=picks, passed=st.booleans(), late=st.booleans())
    def judge(self, index, passed, late):
        if candidate := self.pick(index, State.RECEIVED):
            basis = self.bases[index % len(self.bases)] if late else self.books.registry.basis(SLOT)
            current = basis == self.books.registry.basis(SLOT)
            with suppress(BadEnvironment):  # the looks are spent
                assert self.books.judge(candidate, passed, basis) == current
                self.passed |= {candidate.id} if passed and current else set()

    @rule(passed=st.booleans())
    def end_trial(self, passed):
        if (candidate := self.books.end_trial(passed)) and not passed:
            self.barred.add(candidate.id)

    @rule(number=picks)
    def go_all_the_way(self, number):
        self.submit(number)
        self.judge(-1, True, False)
        self.end_trial(True)
        if candidate := promotion.seated(self.books.registry, SLOT):
            self.operate(promotion.approve, candidate)

    def operate(self, command, *subject):
        try:
            command(self.books.registry, *subject, "why", "operator")
        except Refused:
            return False
        self.books.settle()
        return True

    @rule(index=picks)
    def approve(self, index):
        if (candidate := self.pick(index)) and self.operate(promotion.approve, candidate):
            assert not self.frozen
            assert self.books.ledger.find(candidate.id).state in (State.PROMOTED, State.CANARY)

    @rule(index=picks)
    def reject(self, index):
        if (candidate := self.pick(index)) and self.operate(promotion.reject, candidate):
            self.barred.add(candidate.id)

    @rule(index=picks)
    def regate(self, index):
        if (candidate := self.pick(index)) and self.operate(admission.regate, candidate):
            self.barred.discard(candidate.id)
            self.passed.discard(candidate.id)

    @rule(index=picks, how=st.sampled_from([None, "none", "named"]))
    def roll_back(self, index, how):
        live, named = self.books.ledger.slot(SLOT).live, self.pick(index)
        if self.operate(promotion.roll_back, SLOT, named and named.id if how == "named" else how):
            self.barred.add(live)
            self.frozen = True

    @rule()
    def resume(self):
        assert self.operate(promotion.resume, SLOT) == self.frozen
        self.frozen = False

    @rule(top=st.sampled_from([30, 40]), auto=st.booleans(), canary=st.booleans(), supersede=st.booleans())
    def edit_policy(self, top, auto, canary, supersede):
        self.books.edit(
            outputs=[{"name": "power", "unit": "MW", "limits": [0, top]}],
            promotion="auto" if auto else "operator",
            canary={"controllers": ["plant-1"] * canary},
            shadow={"supersede": supersede},
        )

    @rule(days=st.sampled_from([-400, -1, 1, 400]))
    def jump_the_clock(self, days):
        self.books.now += days * 86400
        self.books.settle()

    @rule()
    def restart(self):
        self.books.ledger.close()
        self.books.open()

    @invariant()
    def only_proved_models_are_served_and_under_todays_limits(self):
        books = self.books
        books.settle()
        release = books.publisher.repository(SLOT).published()
        assert list(release.signature.outputs[0].limits) == books.fields["outputs"][0]["limits"]
        assert release.serial >= self.serial
        self.serial = release.serial
        for entry, state in ((release.model, State.PROMOTED), (release.canary, State.CANARY)):
            holders = books.ledger.candidates(state)
            assert [each.id for each in holders] == [each.id for each in filter(None, [entry])]
            for holder in holders:
                assert holder.id in self.passed - self.barred
                assert holder.cleared("shadow")
                assert entry.files[0] == books.state.store.get_json(holder.tree)["candidate.onnx"]

    @invariant()
    def nothing_acknowledged_is_lost_and_no_verdict_is_stale(self):
        ledger, basis = self.books.ledger, self.books.registry.basis(SLOT)
        assert {each.id for each in ledger.candidates(*State)} == self.acknowledged
        assert bool(ledger.slot(SLOT).frozen) == self.frozen
        assert all(each.passed["basis"] == basis for each in ledger.candidates(*WAITING))
        assert len(ledger.candidates(State.SHADOW, State.CANARY)) <= 1

    @invariant()
    def every_verdict_has_its_look_and_the_budget_holds(self):
        looks = self.books.ledger.looks(self.books.registry.slots[SLOT].data)
        judged = {each.verdict["model"]["identity"] for each in self.books.ledger.candidates(*State) if each.verdict}
        assert judged <= {look["model"] for look in looks}
        assert sum(look["charged"] for look in looks) <= BUDGET


TestPromises = Promises.TestCase
TestPromises.settings = settings(max_examples=25, stateful_step_count=40)


def test_the_best_model_so_far_stays_a_baseline_unless_it_was_rolled_back():
    books = Books()
    try:
        middling, best, worse, worst = (books.promote(score) for score in (3, 1, 4, 5))
        assert [(role, each.id) for role, each in books.registry.baselines(SLOT)] == [
            ("incumbent", worst),
            ("best so far", best),
        ]
        for restored in (worse, best, middling):
            assert promotion.roll_back(books.registry, SLOT, None, "why", "operator")["to"] == restored
        assert [(role, each.id) for role, each in books.registry.baselines(SLOT)] == [("incumbent", middling)]
    finally:
        books.close()


def test_a_seat_without_evidence_passes_to_the_next_and_blames_nobody():
    books = Books()
    try:
        for candidate in (first := books.submit(1), second := books.submit(2)):
            books.judge(candidate, True)
        books.now += books.registry.slots[SLOT].slot.shadow.seat_time + 1
        books.settle()
        assert [books.ledger.find(each.id).state for each in (first, second)] == [State.STAGING, State.SHADOW]
    finally:
        books.close()


@pytest.fixture
def books():
    with closing(Books()) as made:
        yield made


@pytest.mark.parametrize("how", ["rolled back", "rejected", "failed shadow"])
@pytest.mark.parametrize("waits", [False, True])
def test_a_model_that_was_taken_out_does_not_return_in_another_folder_until_it_is_regated(books, how, waits):
    registry = books.registry
    books.judge(first := books.submit(1), True)
    if how == "rolled back":
        books.end_trial(True)
        promotion.approve(registry, first, "reviewed", "operator")
    copy = books.submit(1, b"another run")
    if waits:
        books.judge(copy, True)
    match how:
        case "rolled back":
            promotion.roll_back(registry, SLOT, None, "why", "operator")
        case "rejected":
            promotion.reject(registry, first, "why", "operator")
        case _:
            books.end_trial(False)
    if not waits:
        books.judge(copy, True)
    copy = books.ledger.find(copy.id)
    assert copy.state is State.QUARANTINE
    assert f"the same model as {first.id}" in copy.reason
    books.judge(admission.regate(registry, copy, "the sensor was at fault", "operator"), True)
    assert books.ledger.find(copy.id).state is State.SHADOW


def test_a_rollback_passes_over_a_copy_of_the_incumbent(books):
    first, _, _ = books.promote(1), books.promote(2), books.promote(2, b"another run")
    assert promotion.roll_back(books.registry, SLOT, None, "why", "operator")["to"] == first


def test_a_second_rollback_does_not_restore_a_copy_of_what_the_first_took_out(books):
    first, _, other, _ = books.promote(1), books.promote(2), books.promote(3), books.promote(2, b"another run")
    assert [promotion.roll_back(books.registry, SLOT, None, "why", "operator")["to"] for _ in "12"] == [other, first]


def test_a_model_that_is_rejected_while_it_is_judged_again_stays_out(books):
    books.judge(first := books.submit(1), True)
    books.edit(looks={"budget": BUDGET + 1})
    promotion.reject(books.registry, books.ledger.find(first.id), "why", "operator")
    books.judge(copy := books.submit(1, b"another run"), True)
    assert books.ledger.find(copy.id).state is State.QUARANTINE


def test_a_fault_in_the_store_takes_no_model_off_its_machines_and_holds_back_no_limit(books):
    live = books.promote(1)
    books.state.store.path(books.ledger.find(live).model["onnx"]).unlink()
    books.publisher.check_again()
    books.settle()
    assert books.publisher.repository(SLOT).published().model.id == live
    assert (SLOT, "publish model") in books.registry.notes.get("alert")
    books.edit(outputs=[{"name": "power", "unit": "MW", "limits": [0, 30]}])
    release = books.publisher.repository(SLOT).published()
    assert (release.model, release.signature.outputs[0].limits) == (None, (0, 30))


def test_a_slot_that_leaves_the_config_alerts_only_if_its_controllers_have_a_model(books):
    def alerts_without_it():
        books.registry.adopt([])
        raised = list(books.registry.notes.get("alert"))
        books.edit()
        assert not books.registry.notes.get("alert")
        return raised

    books.promote(1)
    assert alerts_without_it() == [("", f"removed {SLOT}")]
    promotion.roll_back(books.registry, SLOT, "none", "retired", "operator")
    books.settle()
    assert alerts_without_it() == []


def test_only_another_holdout_renews_the_count_of_looks_that_is_shown(books):
    def left():
        books.edit()
        admission.count_looks(books.registry, SLOT)
        return books.registry.notes.get("looks")[SLOT, ""]["left"]

    books.judge(books.submit(1), True)
    admission.count_looks(books.registry, SLOT, [books.registry.slots[SLOT].data])
    (books.folder / "train").write_text("more rows")
    assert left() == BUDGET - 1
    (books.folder / "holdout").unlink()
    assert left() == BUDGET - 1
    (books.folder / "holdout").write_text("holdout")
    assert left() == BUDGET - 1
    (books.folder / "holdout").write_text("fresh rows")
    assert left() == BUDGET


def test_new_limits_call_for_proofs_of_the_last_models_and_a_rollback_beyond_them_says_so(books):
    promoted = [books.promote(number) for number in range(5)]
    books.edit(outputs=[{"name": "power", "unit": "MW", "limits": [0, 30]}])
    assert [each.id for each in promotion.proofs_due(books.registry, SLOT)] == promoted[:0:-1]
    assert promotion.roll_back(books.registry, SLOT, promoted[0], "why", "operator")["unproved"]


def test_a_certified_model_gets_no_second_look_at_an_edited_holdout(books):
    books.edit(looks={"budget": 1})
    look = partial(admission.open_look, books.registry, books.submit(1), books.registry.slots[SLOT].policy, "model")
    for _ in range(2):
        look(["rows"])
    with pytest.raises(BadEnvironment, match="rows were edited after its single look"):
        look(["rows", "edited rows"])

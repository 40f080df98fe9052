import pytest

from interlock.artifacts.errors import Refused
from interlock.daemon.lifecycle import TRANSITIONS, Move, State, after


def sources_of(target):
    return {(state, move) for (state, move), reached in TRANSITIONS.items() if reached is target}


def test_each_step_towards_authority_has_only_its_own_ways_in():
    assert sources_of(State.STAGING) == {(State.RECEIVED, Move.PASS), (State.SHADOW, Move.UNSEAT)}
    assert sources_of(State.SHADOW) == {(State.STAGING, Move.SEAT)}
    assert sources_of(State.CANARY) == {(State.SHADOW, Move.CANARY)}
    assert sources_of(State.PROMOTED) == {
        (State.SHADOW, Move.PROMOTE),
        (State.CANARY, Move.PROMOTE),
        (State.RETIRED, Move.RESTORE),
    }


def test_the_only_way_out_of_quarantine_is_through_the_gates():
    assert {to for (state, _), to in TRANSITIONS.items() if state is State.QUARANTINE} == {State.RECEIVED}


@pytest.mark.parametrize("state", [state for state in State if state is not State.QUARANTINE])
def test_every_state_can_reach_quarantine_in_one_move(state):
    assert state in {source for source, _ in sources_of(State.QUARANTINE)}


@pytest.mark.parametrize("state", State)
def test_a_move_outside_the_table_is_refused_with_the_states_that_allow_it(state):
    for move in Move:
        if (state, move) not in TRANSITIONS:
            with pytest.raises(Refused, match=f"cannot {move} a model in {state}; that needs [A-Z]"):
                after(state, move)
    with pytest.raises(Refused, match=r"that needs SHADOW, CANARY$"):
        after(State.STAGING, Move.PROMOTE)

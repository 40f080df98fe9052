"""The states of a candidate, and every move between them. No I/O.

The ledger refuses any move that is not in this table. The only way into STAGING is a pass, the only way into SHADOW
is from STAGING, and authority is first gained only from SHADOW.
"""

from enum import StrEnum

from interlock.artifacts.errors import Refused


class State(StrEnum):
    RECEIVED = "RECEIVED"
    STAGING = "STAGING"
    SHADOW = "SHADOW"
    CANARY = "CANARY"
    PROMOTED = "PROMOTED"
    RETIRED = "RETIRED"
    QUARANTINE = "QUARANTINE"


class Move(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    STALE = "stale"  # the policy, the data or the incumbent changed under a verdict
    REGATE = "regate"
    SEAT = "seat"
    UNSEAT = "unseat"
    SUPERSEDE = "supersede"
    CANARY = "canary"
    PROMOTE = "promote"
    REPLACE = "replace"
    RESTORE = "restore"
    REJECT = "reject"
    ROLL_BACK = "roll back"


TRANSITIONS: dict[tuple[State, Move], State] = {
    (State.RECEIVED, Move.PASS): State.STAGING,
    (State.RECEIVED, Move.FAIL): State.QUARANTINE,
    (State.RECEIVED, Move.REJECT): State.QUARANTINE,
    (State.STAGING, Move.SEAT): State.SHADOW,
    (State.STAGING, Move.SUPERSEDE): State.RETIRED,
    (State.STAGING, Move.STALE): State.RECEIVED,
    (State.STAGING, Move.REJECT): State.QUARANTINE,
    (State.SHADOW, Move.CANARY): State.CANARY,
    (State.SHADOW, Move.PROMOTE): State.PROMOTED,
    (State.SHADOW, Move.UNSEAT): State.STAGING,
    (State.SHADOW, Move.STALE): State.RECEIVED,
    (State.SHADOW, Move.FAIL): State.QUARANTINE,
    (State.SHADOW, Move.REJECT): State.QUARANTINE,
    (State.CANARY, Move.PROMOTE): State.PROMOTED,
    (State.CANARY, Move.STALE): State.RECEIVED,
    (State.CANARY, Move.FAIL): State.QUARANTINE,
    (State.CANARY, Move.REJECT): State.QUARANTINE,
    (State.PROMOTED, Move.REPLACE): State.RETIRED,
    (State.PROMOTED, Move.ROLL_BACK): State.QUARANTINE,
    (State.RETIRED, Move.RESTORE): State.PROMOTED,
    (State.RETIRED, Move.REGATE): State.RECEIVED,
    (State.RETIRED, Move.REJECT): State.QUARANTINE,
    (State.QUARANTINE, Move.REGATE): State.RECEIVED,
}

# States that rest on a passing verdict and are not yet promoted.
WAITING = (State.STAGING, State.SHADOW, State.CANARY)


def after(state: State, move: Move) -> State:
    if (state, move) not in TRANSITIONS:
        allowed = ", ".join(source for source, each in TRANSITIONS if each is move)
        raise Refused(f"cannot {move} a model in {state}; that needs {allowed}")
    return TRANSITIONS[state, move]

"""From STAGING to the machine and back: seats, approval, promotion and rollback. Nothing here can force a gate."""

from typing import Any

from interlock.artifacts.errors import Refused
from interlock.daemon.ledger import DAEMON
from interlock.daemon.lifecycle import WAITING, Move, State
from interlock.daemon.notes import Alert
from interlock.daemon.records import Candidate
from interlock.daemon.registry import Registry
from interlock.gates.result import GateResult

NO_MODEL = "none"
PROVED_AGAIN = 3  # of the earlier models, when the limits change
TRIALS = {State.SHADOW: "shadow", State.CANARY: "canary", State.PROMOTED: "watch"}


def advance(registry: Registry, slot: str) -> None:
    """Makes every move that is due. Safe to call at any time."""
    with registry.ledger.transaction():
        _expire_verdicts(registry, slot)
        _promote_cleared(registry, slot)
        _expire_verdicts(registry, slot)
        _fill_seat(registry, slot)


def _expire_verdicts(registry: Registry, slot: str) -> None:
    basis = registry.basis(slot)
    for candidate in registry.ledger.judged_otherwise(slot, basis):
        if changed := [key for key, value in basis.items() if candidate.passed["basis"][key] != value]:
            registry.ledger.move(candidate, Move.STALE, f"judged again, as the {changed[0]} changed")


def reject_copies(registry: Registry, slot: str) -> None:
    """A model that was taken out does not return in another wrapping, unless an operator has since asked for that."""
    ledger = registry.ledger
    for candidate in ledger.candidates(*WAITING, slot=slot):
        for same in ledger.taken_out(candidate)[-1:]:
            if not any(
                each.body.get("asked") for each in ledger.records(candidate=candidate.id, after=same.changed_seq)
            ):
                advice = f"to try it again, run `interlock regate {candidate.id}`"
                ledger.move(candidate, Move.REJECT, f"the same model as {same.id}, which was taken out; {advice}")


def seated(registry: Registry, slot: str) -> Candidate | None:
    return next(iter(registry.ledger.candidates(State.SHADOW, State.CANARY, slot=slot)), None)


def _refused_edit(registry: Registry) -> dict[str, Any] | None:
    """While this alert stands, today's limits are unknown, so no model gains authority."""
    return registry.notes.get("alert").get(("", Alert.CONFIG))


def _promote_cleared(registry: Registry, slot: str) -> None:
    candidate = seated(registry, slot)
    if candidate is None or registry.ledger.slot(slot).frozen or not candidate.cleared(TRIALS[candidate.state]):
        return
    if _refused_edit(registry):
        return
    if candidate.state is State.CANARY:
        _promote(registry, candidate, "passed on its canaries", DAEMON)
    elif registry.slots[slot].slot.promotion == "auto":
        _grant_authority(registry, candidate, "passed shadow, and the slot promotes automatically", DAEMON)


def _fill_seat(registry: Registry, slot: str) -> None:
    ledger, policy = registry.ledger, registry.slots[slot].slot.shadow
    sitting, overdue = seated(registry, slot), None
    late = sitting and sitting.seat and registry.clock() - sitting.seat["at"] > policy.seat_time
    if sitting and late and not sitting.cleared(trial := TRIALS[sitting.state]):
        overdue = f"{sitting.id} has had its time in {trial} without enough evidence; check the traffic"
    queue = ledger.candidates(State.STAGING, slot=slot) if policy.supersede or overdue or not sitting else []
    while policy.supersede and len(queue) > 1:
        ledger.move(queue.pop(0), Move.SUPERSEDE, f"superseded by {queue[-1].id}, which is newer")
    if overdue and queue and sitting and sitting.state is State.SHADOW:
        ledger.move(sitting, Move.UNSEAT, "its time in shadow ran out without enough evidence, and another waits")
        sitting = overdue = None
    registry.notes.alert(Alert.SEAT, slot, overdue)
    if sitting is None and queue:
        # The newest goes first. Those that have had a turn go last, in the order in which they lost it.
        first = min(queue, key=lambda each: each.changed_seq if each.move == Move.UNSEAT else -each.received_seq)
        ledger.move(first, Move.SEAT, "took the shadow seat", position=registry.traffic.position(slot))


def record_trial(registry: Registry, candidate: Candidate, result: GateResult) -> None:
    """Takes the latest reading of a shadow, a canary or the watch. `candidate` is as it was when that was asked for."""
    ledger, slot, trial = registry.ledger, candidate.slot, result.name
    now = ledger.find(candidate.id)
    if now.seat != candidate.seat or slot not in registry.slots:
        return
    registry.notes.set("trial", slot, trial, {"candidate": now.id, "seat": now.seat, **result.to_json()})
    failures = [check.message for check in result.checks if not check.passed and not check.blocked]
    if trial == "watch":
        registry.notes.alert(Alert.WATCH, slot, f"{now.id}: {failures[0]}" if failures else None)
    # A watch that has already failed, on drift or age, may go on to fail in a way that calls for a rollback.
    outcome = {"status": result.status, "rollback": bool(result.evidence.get("rollback"))}
    if result.status == "blocked" or outcome.items() <= now.trials.get(trial, {}).items():
        return
    body = outcome | {"trial": trial, "evidence": registry.state.store.put_json(result.to_json())}
    registry.notes.save()  # or the decision would be shown beside the reading before it
    with ledger.transaction():
        ledger.append("trial", slot, body, now.id)
        if failures and trial != "watch":
            ledger.move(now, Move.FAIL, f"failed {trial}: {failures[0]}")
            reject_copies(registry, slot)
        elif failures and outcome["rollback"] and not ledger.slot(slot).frozen:
            roll_back(registry, slot, None, f"failed its watch: {failures[0]}", DAEMON)


def approve(registry: Registry, candidate: Candidate, reason: str, actor: str) -> Candidate:
    if problem := _refused_edit(registry):
        raise Refused(f"the config was edited and cannot be read, so today's limits are unknown; {problem['message']}")
    slot = registry.frozen(candidate.slot).slot.name
    advance(registry, slot)
    candidate = registry.ledger.find(candidate.id)
    if candidate.state is not State.SHADOW:
        raise Refused(f"{candidate.id} is in {candidate.state}, and only a model that passed shadow can be approved")
    if not candidate.cleared("shadow"):
        raise Refused(f"{candidate.id} has not passed shadow yet; `interlock show {candidate.id}` says what it lacks")
    if frozen := registry.ledger.slot(slot).frozen:
        raise Refused(f"promotions in {slot} are frozen ({frozen}); run `interlock resume {slot}` first")
    return _grant_authority(registry, candidate, reason, actor)


def _grant_authority(registry: Registry, candidate: Candidate, reason: str, actor: str) -> Candidate:
    if registry.slots[candidate.slot].slot.canary.controllers:
        position = registry.traffic.position(candidate.slot)
        return registry.ledger.move(candidate, Move.CANARY, reason, actor, position=position)
    return _promote(registry, candidate, reason, actor)


def _promote(registry: Registry, candidate: Candidate, reason: str, actor: str) -> Candidate:
    ledger, slot = registry.ledger, candidate.slot
    with ledger.transaction():
        if incumbent := registry.incumbent(slot):
            ledger.move(incumbent, Move.REPLACE, f"replaced by {candidate.id}", actor)
        return ledger.move(candidate, Move.PROMOTE, reason, actor, position=registry.traffic.position(slot))


def reject(registry: Registry, candidate: Candidate, reason: str, actor: str) -> Candidate:
    if candidate.state is State.PROMOTED:
        raise Refused(f"{candidate.id} is live; take it out with `interlock rollback {candidate.slot}`")
    with registry.ledger.transaction():
        rejected = registry.ledger.move(candidate, Move.REJECT, reason, actor)
        reject_copies(registry, candidate.slot)
    return rejected


def unfit(registry: Registry, candidate: Candidate) -> str | None:
    """Why a once promoted model may not take authority under the slot as it is today."""
    if not registry.fits(candidate):
        return "the slot's inputs or outputs have changed since it passed"
    proof = candidate.proof
    if proof and proof["status"] == "fail" and proof["policy"] == registry.slots[candidate.slot].policy:
        return f"under today's limits it {proof['summary']}"
    return None


def roll_back(registry: Registry, slot: str, to: str | None, reason: str, actor: str) -> dict[str, Any]:
    """Quarantines the incumbent and any canary, restores `to` (by default the model before), and freezes the slot."""
    registry.frozen(slot)
    ledger, incumbent = registry.ledger, registry.incumbent(slot)
    canaries = ledger.candidates(State.CANARY, slot=slot)
    target, passed_over = _rollback_target(registry, slot, to)
    if incumbent is None and not canaries and (to is None or target is None):
        raise Refused(f"{slot} has no promoted model to roll back")
    if incumbent is None and to is None:
        target = None
    with ledger.transaction():
        for canary in canaries:
            ledger.move(canary, Move.REJECT, f"withdrawn by a rollback: {reason}", actor)
        if incumbent:
            ledger.move(incumbent, Move.ROLL_BACK, f"rolled back: {reason}", actor)
        if target:
            ledger.move(
                target,
                Move.RESTORE,
                f"restored by a rollback: {reason}",
                actor,
                position=registry.traffic.position(slot),
            )
        ledger.append("frozen", slot, {"reason": f"rolled back by {actor}: {reason}"}, actor=actor)
        reject_copies(registry, slot)
    answer = {"from": incumbent and incumbent.id, "to": target and target.id, "passed_over": passed_over}
    return answer | {"unproved": bool(target and not _proved_today(registry, target))}


def _rollback_target(registry: Registry, slot: str, to: str | None) -> tuple[Candidate | None, str | None]:
    earlier = registry.ledger.slot(slot).earlier
    if to is None and (incumbent := registry.incumbent(slot)):
        while earlier and _discredited(registry, registry.ledger.find(earlier[-1]), incumbent):
            earlier = earlier[:-1]
    if to == NO_MODEL or (to is None and not earlier):
        return None, None
    target = registry.ledger.find(to or earlier[-1])
    if target.id not in earlier:
        raise Refused(f"{target.id} is not an earlier model of {slot}; choose from {', '.join([*earlier, NO_MODEL])}")
    if (problem := unfit(registry, target)) is None:
        return target, None
    if to is None:
        return None, f"{target.id} was not restored: {problem}"
    raise Refused(f"{target.id} cannot be restored: {problem}")


def _discredited(registry: Registry, earlier: Candidate, incumbent: Candidate) -> bool:
    """A copy of the model that is being rolled back, or of one that was rolled back after `earlier` had retired."""
    copies = registry.ledger.taken_out(earlier)
    rolled_back = any(each.move == Move.ROLL_BACK and each.changed_seq > earlier.changed_seq for each in copies)
    return rolled_back or earlier.likeness == incumbent.likeness


def resume(registry: Registry, slot: str, reason: str, actor: str) -> None:
    if not registry.ledger.slot(slot).frozen:
        raise Refused(f"{slot} is not frozen")
    registry.ledger.append("resumed", slot, {"reason": reason}, actor=actor)


def _proved_today(registry: Registry, candidate: Candidate) -> bool:
    """Whether the envelope was judged under today's policy, whatever came of it."""
    judged_under = (candidate.passed["basis"]["policy"], (candidate.proof or {}).get("policy"))
    return registry.slots[candidate.slot].policy in judged_under


def proofs_due(registry: Registry, slot: str) -> list[Candidate]:
    """The incumbent and the last models before it, if they passed under another policy. Alerts on a failed proof."""
    state, policy = registry.ledger.slot(slot), registry.slots[slot].policy
    due = []
    for role, identity in (("incumbent", state.live), ("rollback target", next(reversed(state.earlier), None))):
        candidate = registry.ledger.get(identity or "")
        problem = candidate and unfit(registry, candidate)
        registry.notes.alert(Alert.PROOF, slot, f"the {role} {identity}: {problem}" if problem else None, role)
    for candidate in map(registry.ledger.find, filter(None, [state.live, *reversed(state.earlier[-PROVED_AGAIN:])])):
        if registry.fits(candidate) and not _proved_today(registry, candidate):
            due.append(candidate)
    void = state.live and registry.ledger.certified_under(state.live) not in (None, policy)
    message = f"the policy was edited after the single look that certified {state.live}; the certificate is void"
    registry.notes.alert(Alert.CERTIFICATE, slot, message if void else None)
    return due

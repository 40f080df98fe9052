"""From arrival to verdict: receiving a candidate, opening a look, and recording what the gates said."""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from interlock.artifacts.errors import BadConfig, BadEnvironment, Refused
from interlock.artifacts.intake import MAX_FILES
from interlock.controller.durable import is_there
from interlock.daemon.ledger import DAEMON
from interlock.daemon.lifecycle import Move, State
from interlock.daemon.notes import Alert
from interlock.daemon.promotion import reject_copies
from interlock.daemon.records import Candidate
from interlock.daemon.registry import Registry
from interlock.daemon.verdicts import candidate_id, verdict_body
from interlock.gates.result import Check, Findings, GateResult


def receive(registry: Registry, slot: str, name: str, files: Mapping[str, str], source: str, actor: str) -> Candidate:
    """`files` maps paths to digests in the store. The same bytes are the same candidate, whatever their name."""
    ledger, store = registry.ledger, registry.state.store
    registry.frozen(slot)
    for path, digest in files.items():
        if len(files) > MAX_FILES or path.startswith("/") or ".." in PurePosixPath(path).parts:
            raise BadConfig(f"{path!r} is not a path inside a candidate")
        if not is_there(store.path(digest)):
            raise BadConfig(f"{path!r} was not uploaded")
    tree = store.put_json(dict(files))
    known = ledger.get(identity := candidate_id(slot, tree))
    with ledger.transaction():
        if known is None:
            ledger.append("received", slot, {"name": name, "tree": tree, "source": source}, identity, actor)
            return ledger.find(identity)
        renamed = name not in ledger.names(known)
        if renamed or known.tree is None or source not in ("inbox", known.source):
            ledger.append("alias", slot, {"name": name, "source": source, "tree": tree}, identity, actor)
        # Only the gates' own refusal lapses. An operator's, or a failed trial, stands until `regate`.
        refused_by_gates = known.move == Move.FAIL and known.verdict is not None and known.verdict["status"] == "fail"
        offered_again = renamed or source != "inbox"
        if refused_by_gates and offered_again and known.verdict and known.verdict["basis"] != registry.basis(slot):
            return ledger.move(known, Move.REGATE, "offered again under a changed policy, data or incumbent", actor)
    return ledger.find(identity)


def refuse_arrival(registry: Registry, slot: str, name: str, fingerprint: str, cause: Check) -> Candidate:
    """Quarantines something in the inbox of which no copy can be taken, so that it shows in `status`."""
    ledger = registry.ledger
    identity = candidate_id(slot, name, cause.message, fingerprint)
    if known := ledger.get(identity):
        return known
    body = verdict_body(registry.state.store, [GateResult.of("export", Findings([cause]))])
    with ledger.transaction():
        ledger.append("received", slot, {"name": name, "tree": None, "source": "inbox"}, identity)
        ledger.append("verdict", slot, body | {"basis": None, "manifest": None}, identity)
        return ledger.move(ledger.find(identity), Move.FAIL, cause.message)


def withdraw(registry: Registry, candidate: Candidate) -> None:
    """Forgets the first part of a copy, once the rest has come or the copy was given up."""
    registry.ledger.append("withdrawn", candidate.slot, {"name": candidate.name}, candidate.id)


def open_look(registry: Registry, candidate: Candidate, policy: str, model: str, sealed: list[str]) -> None:
    """Records that `model` is about to be scored on each of `sealed`, or raises BadEnvironment to forbid it.

    A model pays once per holdout, so a restart or a new threshold is free. The baselines' looks are recorded too,
    and not charged. A budget of 1 is a certification: the look is tied to `policy`, whatever the budget later becomes.
    """
    ledger, slot = registry.ledger, candidate.slot
    budget = registry.frozen(slot).slot.looks.budget
    earlier = [[look for look in ledger.looks(digest) if look["model"] == model] for digest in sealed]
    if not all(earlier) and any(look["certifies"] for looks in earlier for look in looks):
        raise BadEnvironment(
            "the holdout's rows were edited after its single look; put them back, or supply a fresh holdout"
        )
    with ledger.transaction():
        for digest in sealed:
            looks = ledger.looks(digest)
            seen = {look["model"] for look in looks}
            certified = next((look for look in looks if look["certifies"]), None)
            spent = sum(look["charged"] for look in looks)
            if certified and certified["model"] == model and certified["certifies"] != policy:
                raise BadEnvironment(
                    "the policy was edited after this holdout's single look, which voids the certificate; "
                    "put the policy back, or supply a fresh holdout"
                )
            if model not in seen and (certified or spent >= budget):
                raise BadEnvironment(f"all {spent} of the holdout's looks are spent; supply a fresh holdout")
            charges = {each.model["identity"]: 0 for _, each in registry.baselines(slot)} | {model: 1}
            for identity, charged in charges.items():
                if identity not in seen:
                    certifies = policy if charged and budget == 1 else None
                    body = {"sealed": digest, "model": identity, "charged": charged, "certifies": certifies}
                    ledger.append("look", slot, body | {"policy": policy}, candidate.id)


def count_looks(registry: Registry, slot: str, sealed: list[str] | None = None) -> None:
    """Notes how many looks are left on the slot's present holdout, and alerts when they run low."""
    frozen, notes = registry.frozen(slot), registry.notes
    known = notes.get("looks").get((slot, ""), {})
    holdout = frozen.holdout or known.get("holdout")  # one that cannot be read has not been replaced
    if sealed is None:
        sealed = known.get("sealed", []) if known.get("holdout") == holdout else []
    elif known.get("holdout") == holdout and known.get("policy") == frozen.policy:
        sealed = sorted({*sealed, *known["sealed"]})
    policy = frozen.slot.looks
    spent = max((sum(look["charged"] for look in registry.ledger.looks(each)) for each in sealed), default=0)
    left = max(0, policy.budget - spent)
    body = {"sealed": sealed, "holdout": holdout, "policy": frozen.policy, "spent": spent, "left": left}
    notes.set("looks", slot, "", body)
    message = f"{left} of {policy.budget} looks at the holdout are left; supply a fresh holdout"
    notes.alert(Alert.LOOKS, slot, message if spent >= policy.warning else None)


def record_verdict(registry: Registry, identity: str, body: dict[str, Any]) -> bool:
    """False if the verdict came too late: the candidate has moved on, or what the verdict rests on has changed."""
    ledger = registry.ledger
    candidate = ledger.get(identity)
    if candidate is None or candidate.state is not State.RECEIVED or candidate.slot not in registry.slots:
        return False
    if body["basis"] != registry.basis(candidate.slot):
        return False
    before = candidate.verdict or {}
    with ledger.transaction():
        if any(before.get(key) != body[key] for key in ("status", "summary", "basis")):
            ledger.append("verdict", candidate.slot, body, identity)
        if body["status"] != "blocked":
            ledger.move(candidate, Move.PASS if body["status"] == "pass" else Move.FAIL, body["summary"])
        if body["status"] == "pass":
            reject_copies(registry, candidate.slot)
    return True


def regate(registry: Registry, candidate: Candidate, reason: str, actor: str = DAEMON) -> Candidate:
    registry.frozen(candidate.slot)
    if candidate.tree is None:
        raise Refused(f"there is no stored copy of {candidate.name}; offer it again")
    if candidate.state is State.RECEIVED:
        return candidate
    return registry.ledger.move(candidate, Move.REGATE, reason, actor, asked=True)

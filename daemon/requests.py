"""What the commands ask of the daemon through its socket. An answer is sent only once its effect is on the disk."""

import asyncio
import json
import re
import time
from collections.abc import Callable
from typing import Any

from interlock.artifacts.errors import BadConfig, BadEnvironment
from interlock.artifacts.keys import load_keys
from interlock.controller import traffic
from interlock.controller.names import checked_name, checked_url
from interlock.daemon import admission, promotion
from interlock.daemon.access import READERS, new_token, tls_files, token_digest
from interlock.daemon.control import Request
from interlock.daemon.lifecycle import State
from interlock.daemon.records import Candidate
from interlock.daemon.service import Service
from interlock.daemon.traffic import FEED
from interlock.daemon.views import follows

# These act on the slot as its file now stands. Taking a model out never waits for a table to be read.
_AFTER_RELOAD = ("/slot", "/submit", "/regate", "/approve", "/resume", "/enroll")
_CATCH_UP = 15.0


class Requests:
    def __init__(self, service: Service) -> None:
        self.service = service
        self.registry, self.ledger = service.registry, service.ledger
        self._urgently = service.registry.reserve.urgently
        self.port = service.site.address[1]
        self._handlers: dict[str, Callable[..., Any]] = {
            "/slot": self.slot,
            "/submit": self.submit,
            "/regate": self.regate,
            "/approve": self.approve,
            "/reject": self.reject,
            "/rollback": self.rollback,
            "/behind": self.behind,
            "/resume": self.resume,
            "/enroll": self.enroll,
            "/revoke": self.revoke,
        }

    async def __call__(self, request: Request) -> Any:
        if request.path == "/files":
            return await asyncio.to_thread(self.registry.state.store.put, request.body)
        if feed := re.fullmatch(r"/slots/([^/]+)/traffic", request.path):
            body = request.body.read(traffic.MAX_BYTES + 1)
            return {"rows": await self.service.take_traffic(feed[1], FEED, body, request.content_type)}
        if request.path not in self._handlers:
            raise BadConfig(f"the running daemon does not know {request.path}; restart it after an upgrade")
        fields = json.load(request.body)
        if not fields.get("reason", "-").strip():
            raise BadConfig("--reason must say why")
        if request.path in _AFTER_RELOAD:
            await self.service.reload()
        if request.path == "/approve":
            await self._hear_out(self.ledger.find(fields["candidate"]))
        return self._handlers[request.path](request.actor, **fields)

    async def _hear_out(self, candidate: Candidate) -> None:
        """Traffic that was acknowledged before an approval may fail the model, so it is judged first."""
        if candidate.state is not State.SHADOW:
            return
        position, deadline = self.registry.traffic.position(candidate.slot), time.monotonic() + _CATCH_UP
        while position > (candidate.seat or {})["position"] and not self.service.trials.has_read(candidate, position):
            if time.monotonic() > deadline:
                raise BadEnvironment(
                    f"the shadow of {candidate.id} has not yet judged the latest traffic; try again, and see "
                    "`interlock status` if this lasts"
                )
            await asyncio.sleep(0.02)

    def slot(self, actor: str, slot: str) -> dict[str, Any]:
        return self.registry.frozen(slot).to_record()

    def submit(self, actor: str, slot: str, name: str, files: dict[str, str]) -> dict[str, Any]:
        return self._judge_soon(admission.receive(self.registry, slot, name, files, "submit", actor))

    def regate(self, actor: str, candidate: str, reason: str) -> dict[str, Any]:
        return self._judge_soon(admission.regate(self.registry, self.ledger.find(candidate), reason, actor))

    def _judge_soon(self, candidate: Candidate) -> dict[str, Any]:
        self.service.judges.try_again(candidate)
        self.service.notes.save()
        self.service.wake()
        return self._answer(candidate)

    def approve(self, actor: str, candidate: str, reason: str) -> dict[str, Any]:
        return self._settled(promotion.approve(self.registry, self.ledger.find(candidate), reason, actor))

    def reject(self, actor: str, candidate: str, reason: str) -> dict[str, Any]:
        found = self.ledger.find(candidate)
        return self._settled(self._urgently(lambda: promotion.reject(self.registry, found, reason, actor)))

    def _settled(self, candidate: Candidate) -> dict[str, Any]:
        if candidate.slot in self.registry.slots:
            self.service.settle(candidate.slot)
        return self._answer(candidate)

    def _answer(self, candidate: Candidate) -> dict[str, Any]:
        now = self.ledger.find(candidate.id)
        return {"id": now.id, "slot": now.slot, "name": now.name, "state": now.state}

    def rollback(self, actor: str, slot: str, to: str | None, reason: str) -> dict[str, Any]:
        answer = self._urgently(lambda: promotion.roll_back(self.registry, slot, to, reason, actor))
        self.service.settle(slot)
        return answer | {"held": self.ledger.slot(slot).held}

    def behind(self, actor: str, slot: str) -> list[str]:
        """The enrolled controllers that have not reported the latest release. In a held slot, none was told."""
        state, fleet = self.ledger.slot(slot), self.service.notes.get("fleet")
        enrolled = self.ledger.enrolled(slot)
        return [name for name in enrolled if state.held or not follows(fleet.get((slot, name), {}), state)]

    def resume(self, actor: str, slot: str, reason: str) -> None:
        self.registry.frozen(slot)
        with self.ledger.transaction():
            held = self.ledger.slot(slot).held
            promotion.resume(self.registry, slot, reason, actor)
            if held:
                promotion.advance(self.registry, slot)
                self.service.publisher.take_over(slot)
        self.service.settle(slot)

    def enroll(self, actor: str, slot: str, name: str, url: str | None) -> dict[str, Any]:
        """A name that is enrolled again gets a new token, and its old one stops working."""
        site = self.service.site
        try:
            checked_name(name)
            url = url and checked_url(url, private=True)
        except ValueError as error:
            raise BadConfig(f"{name!r} cannot be enrolled: {error}") from None
        signature = None if slot == READERS else self.registry.frozen(slot).slot.signature.to_json()
        host, tls = site.address[0], tls_files(site)
        if url is None and signature and host in ("0.0.0.0", "::"):
            raise BadConfig(f"the daemon listens on every address; give --url https://HOST:{self.port}")
        url = url or f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{self.port}"
        certificate = tls.certificate.read_text(encoding="ascii") if tls else None
        token, root = new_token(), load_keys(self.service.keys_folder).trust_root.decode()
        self.ledger.append("enrolled", slot, {"name": name, "digest": token_digest(token)}, actor=actor)
        return {"token": token, "url": url, "root": root, "signature": signature, "certificate": certificate}

    def revoke(self, actor: str, slot: str, name: str, reason: str) -> None:
        """With no slot, a reader of that name; failing that, the one controller of that name."""
        places = [slot] if slot else [READERS, *(each.name for each in self.ledger.slots())]
        enrolled = {place: self.ledger.enrolled(place) for place in places}
        holding = [place for place in places if name in enrolled[place]]
        if not holding:
            names = sorted({each for names in enrolled.values() for each in names})
            raise BadConfig(f"{name!r} is not enrolled; these are: {', '.join(names) or 'none'}")
        if len(holding) > 1 and READERS not in holding:
            raise BadConfig(f"{name!r} is enrolled in {', '.join(holding)}; say which with --slot")
        slot = holding[0]
        self._urgently(lambda: self.ledger.append("revoked", slot, {"name": name, "reason": reason}, actor=actor))
        self.service.notes.set("fleet", slot, name, None)

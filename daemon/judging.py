"""Hands candidates to workers, and keeps the three kinds of failure apart.

A bad model is quarantined. A bad environment or a bug of ours leaves the candidate waiting, with an alert, and it is
tried again later, or at once when what its verdict rests on changes.
"""

import asyncio
import logging
import sqlite3
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from interlock.artifacts.confine.client import require_room
from interlock.artifacts.errors import BadEnvironment
from interlock.daemon import admission, promotion
from interlock.daemon.inbox import Inbox, printable
from interlock.daemon.lifecycle import State
from interlock.daemon.notes import Alert
from interlock.daemon.records import Candidate
from interlock.daemon.registry import Registry
from interlock.daemon.site import Site
from interlock.daemon.verdicts import verdict_body
from interlock.daemon.workers import Worker, WorkerBug, WorkerLost, last_line

log = logging.getLogger("interlock")

_LONGEST_WAIT = 3600.0
_LONG_STEPS = ("reproducibility", "generalisation", "rollout")


@dataclass
class _Attempts:
    """What is known of one candidate under one basis, since the daemon started."""

    basis: dict[str, Any]
    failures: int = 0
    deaths: int = 0
    not_before: float = 0.0
    incomplete: dict[str, Any] | None = None  # a verdict that is held back, as the rest of the copy may come


class Judges:
    def __init__(self, registry: Registry, site: Site, inbox: Inbox, wake: Callable[[], None]) -> None:
        self.registry = registry
        self.site = site
        self.quiet_since: dict[str, float] = {}
        self.private: list[Path] = []
        self._inbox = inbox
        self._wake = wake
        self._idle: list[Worker] = []
        self._running: dict[str, tuple[Candidate, dict[str, Any], asyncio.Task[None]]] = {}
        self._attempts: dict[str, _Attempts] = {}

    @property
    def busy(self) -> int:
        return len(self._running)

    def try_again(self, candidate: Candidate | None = None) -> None:
        """Ends the wait of one blocked candidate, or of all."""
        for identity, attempts in self._attempts.items():
            if candidate is None or candidate.id == identity:
                attempts.not_before = 0.0
        if candidate and candidate.id not in self._running:
            self.registry.notes.set("progress", candidate.slot, candidate.id, None)

    def dispatch(self) -> None:
        """Starts what can be started. A slot with nothing running never waits for another slot's worker."""
        registry = self.registry
        due = [each for slot in registry.slots for each in promotion.proofs_due(registry, slot)]
        due += [each for each in registry.ledger.candidates(State.RECEIVED) if each.slot in registry.slots]
        bases = {slot: registry.basis(slot) for slot in {each.slot for each in due}}
        self._forget({each.id: bases[each.slot] for each in due})
        load = Counter((each.slot, each.state is State.RECEIVED) for each, _, _ in self._running.values())
        for candidate in due:
            attempts = self._attempts.setdefault(candidate.id, _Attempts(bases[candidate.slot]))
            lane = (candidate.slot, candidate.state is State.RECEIVED)
            if attempts.incomplete:
                self._settle_incomplete(candidate, attempts.incomplete)
            elif candidate.id in self._running or time.monotonic() < attempts.not_before:
                continue
            elif self.busy < self.site.worker_count or not load[lane]:
                load[lane] += 1
                task = asyncio.create_task(self._attend(candidate, attempts, self.job_for(candidate)))
                self._running[candidate.id] = (candidate, attempts.basis, task)
                task.add_done_callback(partial(self._finished, candidate))

    async def stop(self) -> None:
        tasks = [task for _, _, task in self._running.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(worker.stop() for worker in self._idle))

    def job_for(self, candidate: Candidate) -> dict[str, Any]:
        registry, slot = self.registry, candidate.slot
        job = {"manifest": registry.slots[slot].manifest, "counterexamples": registry.ledger.counterexamples(slot)}
        if candidate.state is not State.RECEIVED:
            return job | {"kind": "prove", "model": candidate.model}
        incumbent = registry.incumbent(slot)
        return job | {
            "kind": "judge",
            "tree": candidate.tree,
            "baselines": [[role, each.id, each.model] for role, each in registry.baselines(slot)],
            "unfit_incumbent": incumbent.id if incumbent and not registry.fits(incumbent) else None,
        }

    async def run(self, job: dict[str, Any], **callbacks: Any) -> Any:
        """Runs one job on a warm worker, or on a new one. No failure counts while the disk is full."""
        state = self.registry.state
        scratch = tempfile.TemporaryDirectory(dir=state.scratch, ignore_cleanup_errors=True)
        self._idle = [worker for worker in self._idle if worker.alive]
        worker = self._idle.pop() if self._idle else await Worker.start(self.site.worker_memory_gib)
        site: dict[str, Any] = {
            "state": str(state.root),
            "scratch": scratch.name,
            "private": list(map(str, self.private)),
        }
        site |= {"dask": self.site.dask, "processes": self.site.worker_count}
        try:
            result = await worker.run(job | site, self._time_limit, **callbacks)
            if job["kind"] in ("judge", "prove") and result["status"] == "fail":
                require_room(state.scratch)
            return result
        except WorkerLost:
            require_room(state.scratch)
            raise
        finally:
            asyncio.get_running_loop().run_in_executor(None, scratch.cleanup)
            if worker.alive and len(self._idle) < self.site.worker_count:
                self._idle.append(worker)
            else:
                await worker.stop()

    def _time_limit(self, step: str) -> float:
        return self.site.training_timeout if step.startswith(_LONG_STEPS) else self.site.gate_timeout

    def _forget(self, due: dict[str, dict[str, Any]]) -> None:
        """Drops work and memory that no longer serve: the candidate has moved on, or its basis has changed."""
        for identity, (_, basis, task) in self._running.items():
            if due.get(identity) != basis and not task.cancelling():
                task.cancel()
        self._attempts = {key: each for key, each in self._attempts.items() if due.get(key) == each.basis}
        self.quiet_since = {key: since for key, since in self.quiet_since.items() if key in due}
        notes = self.registry.notes
        for slot, key in list(notes.get("alert")):
            kind, _, identity = key.partition(" ")
            if kind in (Alert.BLOCKED, Alert.BUG) and slot and identity not in due:
                notes.alert(Alert(kind), slot, None, identity)
        for slot, identity in list(notes.get("progress")):
            if identity not in due:
                notes.set("progress", slot, identity, None)

    def _finished(self, candidate: Candidate, task: asyncio.Task[None]) -> None:
        del self._running[candidate.id]
        self._wake()

    async def _attend(self, candidate: Candidate, attempts: _Attempts, job: dict[str, Any]) -> None:
        notes, slot = self.registry.notes, candidate.slot
        kind, problem = Alert.BLOCKED, None
        try:
            body = await self._hear(candidate, attempts, job)
            notes.set("progress", slot, candidate.id, None)
            problem = self._record(candidate, attempts, body | {"basis": attempts.basis, "manifest": job["manifest"]})
        except WorkerLost as lost:
            log.warning("%s: the worker on %s %s; trying again", slot, candidate.id, lost)
            return
        except (BadEnvironment, OSError, sqlite3.OperationalError) as error:
            problem = f"waits: {error}"
        except Exception as error:
            log.error("%s: a bug in Interlock, on %s:\n%s", slot, candidate.id, error, exc_info=_ours(error))
            kind, problem = Alert.BUG, f"waits on a bug in Interlock: {last_line(error)}"
        if problem:
            attempts.not_before = time.monotonic() + min(
                _LONGEST_WAIT, self.site.retry * 2 ** min(attempts.failures, 20)
            )
            attempts.failures += 1
            notes.set("progress", slot, candidate.id, {"step": problem, "blocked": True, "at": self.registry.clock()})
            notes.alert(kind, slot, f"{candidate.id} {problem}", candidate.id)

    async def _hear(self, candidate: Candidate, attempts: _Attempts, job: dict[str, Any]) -> dict[str, Any]:
        registry = self.registry

        def on_progress(step: str) -> None:
            registry.notes.set("progress", candidate.slot, candidate.id, {"step": step, "blocked": False})

        def open_look(model: str, sealed: list[str]) -> None:
            if registry.ledger.get(candidate.id) is None or registry.basis(candidate.slot) != attempts.basis:
                raise BadEnvironment("the slot changed while this candidate was judged")
            try:
                admission.open_look(registry, candidate, attempts.basis["policy"], model, sealed)
            finally:
                admission.count_looks(registry, candidate.slot, sealed)

        try:
            return dict(await self.run(job, on_progress=on_progress, open_look=open_look))
        except WorkerLost as lost:
            attempts.deaths += 1
            return verdict_body(registry.state.store, [lost.verdict(attempts.deaths)])

    def _record(self, candidate: Candidate, attempts: _Attempts, body: dict[str, Any]) -> str | None:
        """Returns what the candidate still waits on."""
        incomplete = body.pop("incomplete", False)
        if candidate.state is not State.RECEIVED:
            if body["status"] != "blocked":
                self.registry.ledger.append(
                    "proof", candidate.slot, body | {"policy": body["basis"]["policy"]}, candidate.id
                )
        elif incomplete and candidate.source == "inbox":
            attempts.incomplete = body
            step = f"waits for the rest of the copy ({body['summary'].partition(': ')[2]})"
            self.registry.notes.set("progress", candidate.slot, candidate.id, {"step": step, "blocked": False})
        else:
            admission.record_verdict(self.registry, candidate.id, body)
        return body["summary"] if body["status"] == "blocked" else None

    def _settle_incomplete(self, candidate: Candidate, body: dict[str, Any]) -> None:
        places = self.registry.ledger.arrivals_of(candidate.id)
        quiet = time.monotonic() - self.quiet_since.setdefault(candidate.id, time.monotonic())
        changing = set(places) & set(map(printable, list(self._inbox.changing)))
        if candidate.source == "inbox" and candidate.move == "" and not places:
            admission.withdraw(self.registry, candidate)
        elif candidate.move or candidate.source != "inbox" or (quiet >= self.site.patience and not changing):
            admission.record_verdict(self.registry, candidate.id, body)


def _ours(error: Exception) -> bool:
    """A worker's traceback is already in its message."""
    return not isinstance(error, WorkerBug)

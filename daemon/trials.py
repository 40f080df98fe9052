"""Keeps one worker reading live traffic for every shadow, canary and promoted model, and acts on what it finds."""

import logging
import sqlite3
import time
from collections.abc import Callable
from typing import Any

from interlock.artifacts.errors import BadEnvironment
from interlock.artifacts.store import digest_of
from interlock.daemon import promotion
from interlock.daemon.notes import Alert
from interlock.daemon.records import Candidate
from interlock.daemon.registry import Registry
from interlock.daemon.site import Site
from interlock.daemon.workers import Worker, WorkerBug, WorkerLost, last_line
from interlock.gates.result import GateResult

log = logging.getLogger("interlock")

_WITHOUT_TRAFFIC = 5.0  # seconds between readings when only time has passed
_TIME_LIMIT = 120.0


class Trials:
    def __init__(self, registry: Registry, site: Site, settle: Callable[[], None]) -> None:
        self.registry = registry
        self.site = site
        self._settle = settle
        self._worker: Worker | None = None
        self._read: dict[str, tuple[int | None, float, int]] = {}  # by key: the position read to, when, and keep_from
        self._deaths: dict[str, int] = {}
        self._not_before: dict[str, float] = {}

    async def observe(self) -> bool:
        """One round over all slots. True if there is more to read at once."""
        jobs = {slot: self._jobs(slot) for slot in self.registry.slots}
        keys = {job["key"] for each in jobs.values() for _, job in each}
        for memory in (self._read, self._deaths, self._not_before):
            for key in memory.keys() - keys:
                del memory[key]
        for slot, trials in jobs.items():
            self._forget(slot, {job["trial"] for _, job in trials})
            for candidate, job in trials:
                if self._due(slot, job["key"]):
                    await self._observe(candidate, job)
            # A model may have taken a seat meanwhile, and the traffic from then on is its evidence.
            needed = [self._read.get(job["key"], (0, 0, job["seat"]["position"]))[2] for _, job in self._jobs(slot)]
            self.registry.traffic.prune(slot, min(needed, default=self.registry.traffic.position(slot)))
        return any(position is None for key, (position, _, _) in self._read.items() if key not in self._not_before)

    def has_read(self, candidate: Candidate, position: int) -> bool:
        """Whether this candidate's trial, if it has one, has judged the traffic up to `position`."""
        keys = [job["key"] for each, job in self._jobs(candidate.slot) if each.id == candidate.id]
        return all((self._read.get(key, (None,))[0] or 0) >= position for key in keys)

    async def stop(self) -> None:
        if self._worker:
            await self._worker.stop()

    def _jobs(self, slot: str) -> list[tuple[Candidate, dict[str, Any]]]:
        registry = self.registry
        if slot not in registry.slots:
            return []
        frozen, incumbent = registry.slots[slot], registry.incumbent(slot)
        incumbent = incumbent if incumbent and registry.fits(incumbent) else None
        return [
            (
                candidate,
                {
                    "kind": "observe",
                    "state": str(registry.state.root),
                    "manifest": frozen.manifest,
                    "trial": promotion.TRIALS[candidate.state],
                    "key": digest_of([candidate.id, candidate.seat, frozen.policy, frozen.data]),
                    "seat": candidate.seat,
                    "model": _described(candidate),
                    "incumbent": _described(incumbent) if incumbent and incumbent != candidate else None,
                },
            )
            for candidate in filter(None, [promotion.seated(registry, slot), incumbent])
        ]

    def _forget(self, slot: str, running: set[str]) -> None:
        notes = self.registry.notes
        for trial in set(promotion.TRIALS.values()) - running:
            notes.set("trial", slot, trial, None)
            notes.alert(Alert.TRIAL, slot, None, trial)
        if "watch" not in running:
            notes.alert(Alert.WATCH, slot, None)

    def _due(self, slot: str, key: str) -> bool:
        position, at, _ = self._read.get(key, (None, 0.0, 0))
        news = position != self.registry.traffic.position(slot) or time.monotonic() - at > _WITHOUT_TRAFFIC
        return news and time.monotonic() >= self._not_before.get(key, 0.0)

    async def _observe(self, candidate: Candidate, job: dict[str, Any]) -> None:
        registry, slot, key, trial = self.registry, candidate.slot, job["key"], job["trial"]
        position, problem = registry.traffic.position(slot), None
        try:
            result = await self._ask(job | {"now": registry.clock()})
            keep_from = result.evidence.get("keep_from", job["seat"]["position"])
            if any(current["key"] == key for _, current in self._jobs(slot)):
                promotion.record_trial(registry, candidate, result)
                self._settle()
            self._read[key] = (None if result.evidence.get("behind") else position, time.monotonic(), keep_from)
            self._not_before.pop(key, None)
        except (BadEnvironment, OSError, sqlite3.OperationalError, WorkerLost, WorkerBug) as error:
            if isinstance(error, WorkerBug):
                log.error("%s: a bug in Interlock, in the %s of %s:\n%s", slot, trial, candidate.id, error)
            problem = f"the {trial} of {candidate.id} is held up: {last_line(error)}"
            self._not_before[key] = time.monotonic() + min(self.site.retry, _WITHOUT_TRAFFIC)
        registry.notes.alert(Alert.TRIAL, slot, problem, trial)

    async def _ask(self, job: dict[str, Any]) -> GateResult:
        if self._worker is None or not self._worker.alive:
            self._worker = await Worker.start(self.site.worker_memory_gib)
        try:
            result = await self._worker.run(job, lambda _: min(_TIME_LIMIT, self.site.gate_timeout))
        except WorkerLost as lost:
            if job["trial"] == "watch":
                raise
            self._deaths[job["key"]] = deaths = self._deaths.get(job["key"], 0) + bool(lost.step)
            return lost.verdict(deaths)
        self._deaths.pop(job["key"], None)
        return GateResult.from_json(result)


def _described(candidate: Candidate) -> list[Any]:
    return [candidate.id, candidate.model, candidate.passed["manifest"]]

"""The daemon's parts, and the loops that move them. Everything that touches the ledger runs on one thread."""

import asyncio
import contextlib
import logging
import os
import shutil
import sqlite3
import time
from collections.abc import Awaitable, Callable
from functools import partial

from interlock.artifacts.errors import BadConfig, BadEnvironment
from interlock.artifacts.keys import has_keys, keys_folder, make_keys
from interlock.controller.durable import sync_folder
from interlock.daemon import admission, promotion, retention
from interlock.daemon.configuration import Configuration, Loaded
from interlock.daemon.inbox import Arrival, Inbox, printable
from interlock.daemon.judging import Judges
from interlock.daemon.notes import Alert
from interlock.daemon.publishing import Publisher
from interlock.daemon.records import Record
from interlock.daemon.registry import Registry
from interlock.daemon.site import Site
from interlock.daemon.state import StateFolder
from interlock.daemon.trials import Trials
from interlock.daemon.views import describe

log = logging.getLogger("interlock")

_TICK = 1.0
_IDLE_TICK = 2.5  # systemd's watchdog is fed only if a cycle began in the last 3 s
_FIRST_SWEEP = 600.0
_SHORTEST_PAUSE = 0.005


class Service:
    """Made inside the running event loop. When the constructor returns, recovery is over."""

    def __init__(self, config: Configuration, clock: Callable[[], float] = time.time) -> None:
        self.config = config
        self.state = StateFolder(config.site.state)
        self.registry = Registry(self.state, clock)
        self.ledger, self.notes = self.registry.ledger, self.registry.notes
        self.last_cycle = time.monotonic()
        self._work, self._files, self._traffic = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._reloading = asyncio.Lock()
        first_run = self.ledger.head()[0] == 0
        self._sweep()
        self.keys_folder = keys_folder(self.site.keys, self.state.root)
        if first_run and not has_keys(self.keys_folder):
            make_keys(self.keys_folder, clock())
        elif first_run and os.access(self.keys_folder, os.W_OK):
            sync_folder(self.keys_folder)  # the start that made them may have failed just there
        if first_run:
            self.site.inbox.mkdir(parents=True, exist_ok=True)
        self.publisher = Publisher(self.registry, self.keys_folder)
        loop = asyncio.get_running_loop()
        taken = self.ledger.arrivals()
        self.inbox = Inbox(self.site, self.state.store, taken, lambda: loop.call_soon_threadsafe(self._files.set))
        self.judges = Judges(self.registry, self.site, self.inbox, self.wake)
        self.trials = Trials(self.registry, self.site, self.settle)
        self.ledger.listeners.append(self._recorded)
        self._adopt(self.registry.reserve.urgently(config.load))

    @property
    def site(self) -> Site:
        return self.config.site

    def wake(self) -> None:
        self._work.set()

    async def take_traffic(self, slot: str, sender: str, body: bytes, content_type: str) -> int:
        """Returns the number of rows once they are on the disk."""
        registry = self.registry
        signature = registry.frozen(slot).slot.signature
        rows = await asyncio.to_thread(
            registry.traffic.append, slot, sender, body, content_type, signature, registry.clock()
        )
        self._traffic.set()
        return rows

    def settle(self, slot: str | None = None) -> None:
        """Makes the moves that are due, and publishes them. With `slot`, a failure to publish is raised."""
        for name in [slot] if slot else self.registry.slots:
            try:
                self.registry.reserve.urgently(partial(promotion.advance, self.registry, name))
            except (OSError, sqlite3.OperationalError) as error:
                raise BadEnvironment(f"the change is recorded but not published, and is tried again: {error}") from None
            with contextlib.suppress(*([] if slot else [BadEnvironment])):
                self.publisher.publish(name)

    async def reload(self, *, force: bool = False, settled: bool = False) -> None:
        """A bad config keeps the old one in force, with an alert."""
        async with self._reloading:
            if not (force or await asyncio.to_thread(self.config.changed, settled=settled)):
                return
            try:
                loaded = await asyncio.to_thread(self.registry.reserve.urgently, self.config.load)
                self._adopt(loaded)
            except (BadConfig, BadEnvironment) as error:
                self.notes.alert(Alert.CONFIG, "", f"the old config stays in force: {error}")
            except (OSError, sqlite3.OperationalError) as error:
                self.config.forget()
                self.notes.alert(Alert.CONFIG, "", f"the edit is not yet in force, and is being tried again: {error}")

    async def run(self) -> None:
        """Until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.repeat("cycle", self._cycle, self._work))
            tasks.create_task(self.repeat("intake", self._take_in, self._files))
            tasks.create_task(self.repeat("trials", self._observe, self._traffic))
            tasks.create_task(self.repeat("config", self._watch_config, asyncio.Event()))
            await asyncio.sleep(min(_FIRST_SWEEP, self.site.retention))
            tasks.create_task(self.repeat("retention", self._retain, asyncio.Event()))

    async def close(self) -> None:
        await asyncio.gather(self.judges.stop(), self.trials.stop())
        self.inbox.close()
        with contextlib.suppress(sqlite3.Error):
            self.notes.save()
        self.ledger.close()

    async def repeat(self, name: str, step: Callable[[], Awaitable[float]], wake: asyncio.Event) -> None:
        """`step` says how long it can wait. Whatever goes wrong in it, the loop goes on."""
        while True:
            wake.clear()
            pause, disk, bug = _TICK, None, None
            try:
                pause = await step()
            except (OSError, sqlite3.OperationalError, BadEnvironment) as error:
                disk = f"the state folder cannot be used: {error}"
            except Exception as error:
                bug = f"a bug in Interlock, in its {name} loop: {error!r}"
                if ("", f"{Alert.BUG} {name}") not in self.notes.get("alert"):
                    log.exception(bug)
            self.notes.alert(Alert.DISK, "", disk, name)
            self.notes.alert(Alert.BUG, "", bug, name)
            await asyncio.sleep(_TICK if disk or bug else _SHORTEST_PAUSE)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await wake.wait()

    async def _cycle(self) -> float:
        self.last_cycle = time.monotonic()
        self.settle()
        self.judges.dispatch()
        self.notes.save()
        self.registry.keep_room()
        return _TICK / 4 if self.judges.busy else _TICK if self.notes.get("progress") else _IDLE_TICK

    async def _observe(self) -> float:
        return 0 if await self.trials.observe() else _IDLE_TICK

    async def _watch_config(self) -> float:
        await self.reload(settled=True)
        return _TICK

    async def _retain(self) -> float:
        retention.mark(self.registry, self.site.retention)
        if freed := await asyncio.to_thread(retention.sweep, self.state, time.time()):
            log.info("site: freed %d bytes that are no longer needed", freed)
        return retention.GRACE

    async def _take_in(self) -> float:
        try:
            arrivals, gone = await asyncio.to_thread(self.inbox.poll, set(self.registry.slots))
        except OSError as error:
            self.notes.alert(Alert.INBOX, "", f"candidates cannot be taken from {self.site.inbox}: {error.strerror}")
            self.inbox.rescan_soon()
            await asyncio.sleep(_TICK)
            return 0
        self.notes.alert(Alert.INBOX, "", self.inbox.problem)
        for place in gone:
            self.ledger.forget_arrival(*place)
            del self.inbox.taken[place]
        for arrival in arrivals:
            self._receive(arrival)
            await asyncio.sleep(0)  # a long queue must not hold up a rollback
        return self.inbox.pause()

    def _receive(self, arrival: Arrival) -> None:
        slot, name = place = printable(arrival.place)
        if not arrival.refusal and slot not in self.registry.slots:
            return
        with self.ledger.transaction():
            if arrival.refusal:
                candidate = admission.refuse_arrival(self.registry, slot, name, arrival.fingerprint, arrival.refusal)
            else:
                candidate = admission.receive(self.registry, slot, name, arrival.files, "inbox", "inbox")
            self.ledger.remember_arrival(slot, name, arrival.fingerprint, candidate.id)
        self.inbox.taken[place] = arrival.fingerprint
        self.judges.quiet_since[candidate.id] = arrival.quiet_since
        self.wake()

    def _adopt(self, loaded: Loaded) -> None:
        self.registry.reserve.urgently(lambda: self.registry.adopt(loaded.slots))
        self.inbox.site = self.judges.site = self.trials.site = loaded.site
        self.judges.private = [loaded.site.state, loaded.site.inbox, self.keys_folder, *loaded.tables]
        self.notes.alert(Alert.CONFIG, "", None)
        for name in self.registry.slots:
            admission.count_looks(self.registry, name)
            with contextlib.suppress(OSError):  # the inbox's own alert covers this
                (loaded.site.inbox / name).mkdir(exist_ok=True)
        self.judges.try_again()
        self.publisher.check_again()
        self.inbox.rescan_soon()
        with contextlib.suppress(BadEnvironment):  # the config is in force; the next cycle tries again, and alerts
            self.settle()
        self.wake()

    def _recorded(self, record: Record) -> None:
        subject = " ".join(filter(None, [record.slot or "site", record.candidate]))
        if record.kind != "verdict":  # the transition that follows says the same
            log.info("%s: %s (%s)", subject, describe(record), record.actor)
        self.wake()
        self._traffic.set()

    def _sweep(self) -> None:
        for store in (self.state.store, self.state.sealed):
            store.sweep()
        for leftover in self.state.scratch.iterdir():
            with contextlib.suppress(RecursionError):  # a child's tree, if its warden died before it was measured
                shutil.rmtree(leftover, ignore_errors=True)

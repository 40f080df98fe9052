"""A model behind the dual gate, kept up to date in the background.

Three threads serve the loop, so that none waits for another's trouble: one watches `current`, one polls and reports,
and one sends traffic. With the daemon away, the model that is loaded keeps running.
"""

import logging
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from interlock.controller.config import Config
from interlock.controller.courtesy import giving_way
from interlock.controller.installed import Installed, Stamp, Unsaved
from interlock.controller.loop import Decision, Lane, Loop, Measured
from interlock.controller.outbox import Outbox
from interlock.controller.puller import Puller
from interlock.controller.release import Entry, Refused, Release
from interlock.controller.trust import Unreachable

TICK = 0.1
SEND_EVERY = 1.0
CLOSE_WITHIN = 5.0

log = logging.getLogger("interlock.controller")


class Controller:
    """`fallback(x)` gives the command whenever the model may not. Close it, or use it in a `with` block."""

    def __init__(self, config: Config, fallback: Callable[[Any], Any], clock: Callable[[], float] = time.time) -> None:
        if not callable(fallback):
            raise TypeError("fallback must be a function from one row of inputs to a command")
        self.config = config
        self._puller = Puller(config, clock)
        self._outbox = Outbox(self._puller.link)
        self._loop = Loop(fallback, self._outbox, Lane(config))
        self.step = self._loop.step
        self.reset = self._loop.reset

        self._installed: Installed | None = None
        self._seen: tuple[Stamp, Installed | None] = (None, None)
        self._unsaved: tuple[Stamp, Installed | None] = (None, None)  # what stands in for `current` at that stamp
        self._pending: Lane | None = None
        self._retired: Lane | None = None
        self._errors = dict.fromkeys(("load", "pull", "report", "traffic"), "")
        self._following, self._switching, self._measuring = threading.Lock(), threading.Lock(), threading.Lock()
        self._closing, self._news = threading.Event(), threading.Event()
        self._attempt("load", self._follow)
        self.activate()
        self._news.clear()
        jobs = (self._watch, self._poll, self._send)
        self._threads = [threading.Thread(target=job, name=f"interlock{job.__name__}", daemon=True) for job in jobs]
        for thread in self._threads:
            thread.start()

    @classmethod
    def from_config(cls, path: str | os.PathLike[str], fallback: Callable[[Any], Any]) -> Self:
        """Starts at once from the model in `current/`, if there is one. Raises BadControllerConfig."""
        return cls(Config.read(Path(path)), fallback)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Sends what is left, and gives up on that after a few seconds. From then on the fallback acts."""
        self._closing.set()
        self._news.set()
        deadline = time.monotonic() + CLOSE_WITHIN
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        self._puller.link.close()
        with self._switching:  # no rollback could reach the model any more
            self._pending = None
            self._offer(Lane(self.config, self._installed.release if self._installed else None))

    def outcome(self, decision: Decision, measured: Measured = None, hazard: bool = False) -> None:
        """The true value for an earlier step, or that a hazard followed it. Any thread may call it."""
        with self._measuring:
            self._loop.outcome(decision, measured, hazard)

    @property
    def model(self) -> str:
        """The id of the model that the next step will use, or empty."""
        return self._loop.offered.model

    @property
    def pending(self) -> str:
        """The id of the model that waits for `activate()`, or empty."""
        return lane.model if (lane := self._pending) else ""

    def activate(self) -> bool:
        """Swaps in the model that is pending, if any, and starts an episode. Call it from the loop's thread."""
        with self._switching:
            lane, self._pending = self._pending, None
            if lane is None:
                return False
            self._offer(lane)
        self.reset()
        return True

    def status(self) -> dict[str, Any]:
        """What is reported to the daemon."""
        loop = self._loop
        with self._switching:
            installed, model, pending = self._installed, self.model, self.pending
        problem = installed.problem if installed else ""
        errors = (self._errors["load"], self._errors["pull"], problem, loop.error, self._errors["traffic"])
        report = self._puller.describe(installed, model, "; ".join(filter(None, errors)) or self._errors["report"])
        rejections, steps = dict(loop.rejections), loop.steps
        return report | {
            "pending": pending,
            "self_test": "fail" if self._errors["load"] else report["self_test"],
            "steps": steps,
            "model_steps": steps - sum(rejections.values()),
            "drops": loop.dropped_steps + loop.dropped_outcomes + self._outbox.dropped,
            "rejections": rejections,
        }

    def _watch(self) -> None:
        while not self._closing.wait(TICK):
            self._attempt("load", self._follow)

    def _poll(self) -> None:
        due = time.monotonic()
        while not self._closing.is_set():
            if time.monotonic() >= due:
                due = time.monotonic() + self.config.poll
                self._attempt("pull", self._pull)
                self._attempt("load", self._follow)
            self._news.clear()
            self._attempt("report", self._report)
            if not self._closing.is_set():
                self._news.wait(max(0.0, due - time.monotonic()))
        self._attempt("report", self._report)

    def _send(self) -> None:
        period = min(SEND_EVERY, self.config.poll)
        due = time.monotonic() + period
        while not self._closing.wait(TICK / 2):
            if time.monotonic() >= due or (self._outbox.crowded and not self._errors["traffic"]):
                self._attempt("traffic", self._outbox.flush)
                due = time.monotonic() + period
        self._attempt("traffic", self._outbox.flush)

    def _attempt(self, job: str, work: Callable[[], str | None]) -> None:
        """`work` returns what went wrong, or None to leave the last word standing. No fault ends a thread."""
        bug = None
        try:
            with giving_way:
                error = work()
        except (Refused, Unreachable, OSError) as cause:
            error = str(cause)
        except Exception as cause:
            error, bug = f"internal error: {cause!r}", cause
        if error is not None and error != self._errors[job]:
            self._errors[job] = error
            if error:
                log.warning("%s", error, exc_info=bug)

    def _pull(self) -> str:
        try:
            self._puller.pull()
        except Unsaved as error:
            self._unsaved = (error.stamp, error.installed)
            return f"{error}; it is in force until this process ends"
        return ""

    def _report(self) -> str:
        return self._puller.send_report(self.status())

    def _follow(self) -> str | None:
        """Loads `current` if it has changed, whoever changed it."""
        with self._following:
            if self._loop.lane is self._loop.offered:
                self._retired = None
            stamp, unsaved = self._puller.shelf.stamp(), self._unsaved
            seen = unsaved if unsaved[0] == stamp else (stamp, None)
            if seen == self._seen or (installed := seen[1] or self._puller.shelf.read()) is None:
                return None
            release, running = installed.release, self._loop.offered
            lane, error = self._build(release, installed.model)
            pending = None
            same = lane.entry and running.entry and lane.entry.identity == running.entry.identity
            if error or (lane.entry and not same and (lane.recurrent or running.recurrent)):
                # The running model stays for now, but only under the new limits, and only if it still may.
                pending = None if error else lane
                stays = running.entry and any(running.model == each.id for each in installed.lineage(release))
                lane = self._build(release, running.entry if stays else None)[0]
            with self._switching:
                if self._loop.offered is not running or self._closing.is_set():  # activate() or close() came between
                    return None
                self._seen, self._installed, self._pending = seen, installed, pending
                self._offer(lane)
            if installed.problem:
                log.warning("%s", installed.problem)
            log.info("release %d: running %s", release.serial, lane.entry.name if lane.entry else "no model")
            return error

    def _build(self, release: Release, entry: Entry | None) -> tuple[Lane, str]:
        if entry is None:
            return Lane(self.config, release), ""
        try:
            entry = self._puller.fetched(entry)
            return Lane(self.config, release, entry, self._puller.load(entry, release)), ""
        except Refused as error:
            return Lane(self.config, release), f"{entry.name} ({entry.id}) was not loaded: {error}"

    def _offer(self, lane: Lane) -> None:
        self._retired = self._loop.lane  # so that its memory is freed in the background, and not in a step
        self._loop.offered = lane
        self._news.set()

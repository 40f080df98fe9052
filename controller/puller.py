"""Brings the machine in step with the published release: verify, self-test, swap, report."""

import contextlib
import json
import time
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import onnxruntime as ort
from tuf.api.exceptions import DownloadError

from interlock.controller.config import Config
from interlock.controller.courtesy import read_json
from interlock.controller.engine import Engine
from interlock.controller.installed import KEPT_MODELS, Installed, Shelf, Stamp, Unsaved, locked
from interlock.controller.link import Link
from interlock.controller.manifest import gate_for
from interlock.controller.release import Entry, Refused, Release
from interlock.controller.runner import Model, ModelError
from interlock.controller.selftest import check_golden, check_latency
from interlock.controller.trust import Offer, Trust

RETEST_AFTER = 60.0  # a machine that was too slow may only have been busy
MAX_ERROR_LENGTH = 1000

_golden = lru_cache(maxsize=1)(read_json)  # a swap reads the same file three times


class Puller:
    def __init__(self, config: Config, clock: Callable[[], float] = time.time) -> None:
        self.config = config
        self.shelf = Shelf(config.folder)
        self.link = Link(config)
        self._trust = Trust(config, self.link, clock)
        self._settled: tuple[Offer, Stamp, Installed] | None = None
        self._failures: dict[tuple[Any, ...], tuple[float, str]] = {}
        self._model: Model | None = None

    def pull(self) -> Installed:
        """Raises Refused or Unreachable, and changes nothing, if no release can be believed.

        A release that is believed always gives its limits. If its model cannot be used, the result has a `problem`.
        Raises Unsaved if the disk takes nothing at all.
        """
        with locked(self._trust.folder):
            self.shelf.reserve.fill()
            offer = self._trust.refresh()
            if self._settled and self._settled[:2] == (offer, self.shelf.stamp()) and not self._settled[2].problem:
                return self._settled[2]
            stamp, installed = self._settle(lambda installed: installed or Installed(offer.release), offer)
            self._settled = (offer, stamp, installed)
            return installed

    def revert(self) -> Installed:
        """Goes back one model under today's limits, with no network. The model that is left is held off."""

        def hold(installed: Installed | None) -> Installed:
            if installed is None or installed.model is None:
                raise Refused("no model is installed, so there is nothing to revert")
            return replace(installed, held=(*installed.held, installed.model.identity))

        return self._settle(hold)[1]

    def resume(self) -> None:
        """Lifts every hold. The next pull installs the release's model."""
        while True:
            stamp, installed = self.shelf.stamp(), self.shelf.read()
            if installed is None or not installed.held:
                return
            model = installed.model and self.fetched(installed.model)
            if self.shelf.commit(replace(installed, model=model, held=()), stamp):
                return

    def load(self, entry: Entry, release: Release) -> Engine:
        """The model under this release's limits, once it has passed its golden vectors here. Raises Refused."""
        if mismatch := self.config.mismatch(release.signature):
            raise Refused(mismatch)
        if entry.shape != release.signature.shape:
            raise Refused("it was gated for other inputs or outputs than the slot now has")
        onnx, vectors = self.fetched(entry).content
        golden = _golden(vectors)
        try:
            model = self._model
            if model is None or model.identity != entry.identity:
                model = Model(onnx, entry.binding)
            engine = Engine(model, gate_for(release, entry, golden["training_distance"]))
        except ModelError as error:
            raise Refused(f"ONNX Runtime {ort.__version__} cannot run it: {error}") from None
        check_golden(engine, golden)
        self._model = model
        return engine

    def describe(self, installed: Installed | None, running: str, error: str) -> dict[str, Any]:
        """The report of a controller whose model is `running`, without its counts."""
        offered = installed and self._offered(installed.release)
        wanted = offered[0] if offered else None
        problem = installed.problem if installed else ""
        return {
            "controller": self.config.name,
            "serial": installed and installed.release.serial,
            "model": running,
            "canary": bool(installed and installed.canary and installed.model and installed.model.id == running),
            "in_step": installed is not None and not problem and running == (wanted.id if wanted else ""),
            "held": bool(installed and wanted and wanted.identity in installed.held),
            "pending": "",
            "self_test": "fail" if problem else "pass" if running else None,
            "latency": installed and installed.latency,
            "steps": 0,
            "model_steps": 0,
            "drops": 0,
            "rejections": {},
            "error": (error or problem)[:MAX_ERROR_LENGTH],
            "runtime": ort.__version__,
            "poll": self.config.poll,
        }

    def send_report(self, report: dict[str, Any]) -> str:
        """Returns why it could not be sent, if so."""
        try:
            if self.config.url:
                self.link.post("report", json.dumps(report).encode(), "application/json")
        except DownloadError as error:
            return f"the report was not taken: {error}"
        return ""

    def _offered(self, release: Release) -> list[Entry]:
        canary = release.canary if release.takes_canary(self.config.name) else None
        return [entry for entry in (canary, release.model) if entry]

    def _settle(
        self, start: Callable[[Installed | None], Installed], offer: Offer | None = None
    ) -> tuple[Stamp, Installed]:
        """Downloads and tests run outside the lock, so a revert never waits for the network."""
        while True:
            stamp, before = self.shelf.stamp(), None
            with contextlib.suppress(*([Refused] if offer else [])):
                before = self.shelf.read()
            after = self._choose(start(before), offer)
            if after == before and self.shelf.intact(after.model):
                return stamp, after
            try:
                if committed := self.shelf.commit(after, stamp):
                    return committed, after
            except OSError as error:
                old = before and before.model
                if offer and old and old != after.model and (not after.model or old.id in after.release.withdrawn):
                    self.shelf.discard(old)
                raise Unsaved(after, stamp, error) from error

    def _choose(self, installed: Installed, offer: Offer | None) -> Installed:
        """The first model that passes: the canary, the release's own, then those that ran here before."""
        release = offer.release if offer else installed.release
        for entry in self._offered(release):
            if installed.has_seen_withdrawn(entry):
                raise Refused(
                    f"release {release.serial} offers {entry.name} ({entry.id}), which release "
                    f"{installed.release.serial} withdrew; the daemon's state is an older copy, so roll it back again"
                )
        lineage = installed.lineage(release)
        offered = [entry for entry in self._offered(release) if entry.identity not in installed.held]
        problem = ""
        for entry in (*offered, *lineage):
            try:
                entry, latency = self._admit(entry, release, installed, offer)
            except Refused as error:
                problem = problem or f"{entry.name} ({entry.id}) was not installed: {error}"
                continue
            earlier = tuple(each for each in lineage if each.id != entry.id)[:KEPT_MODELS]
            return Installed(release, entry, entry == release.canary, earlier, installed.held, problem, latency)
        problem = problem or self.config.mismatch(release.signature) or ""
        return Installed(release, None, False, tuple(lineage[:KEPT_MODELS]), installed.held, problem)

    def _admit(
        self, entry: Entry, release: Release, installed: Installed, offer: Offer | None
    ) -> tuple[Entry, float | None]:
        test = (entry.identity, entry.files, entry.max_latency, release.serial)
        failed_at, cause = self._failures.get(test, (None, ""))
        if failed_at is not None and time.monotonic() - failed_at < RETEST_AFTER:
            raise Refused(cause)
        entry = self.fetched(entry, offer)
        known = [each for each in (installed.model, *installed.earlier) if each]
        timed = any((each.identity, each.max_latency) == (entry.identity, entry.max_latency) for each in known)
        latency = installed.latency if installed.model and installed.model.identity == entry.identity else None
        try:
            engine = self.load(entry, release)
            if entry.max_latency is not None and not timed:
                latency = check_latency(engine, _golden(entry.content[1]), entry.max_latency)
            try:
                self.shelf.store(entry)
            except OSError as error:
                raise Refused(f"it cannot be stored on this machine: {error.strerror}") from None
        except Refused as error:
            recent = {key: failure for key, failure in self._failures.items() if key[-1] == release.serial}
            self._failures = recent | {test: (time.monotonic(), str(error))}
            raise
        return entry, latency

    def fetched(self, entry: Entry, offer: Offer | None = None) -> Entry:
        """The entry with its files, from this machine if they are here."""

        def fetch(digest: str) -> bytes:
            if (content := self.shelf.content(digest)) is not None:
                return content
            if offer is None:
                raise Refused("its files on this machine are missing or damaged")
            return self._trust.download(offer.targets, digest)

        return entry if entry.content else replace(entry, content=tuple(map(fetch, entry.files)))

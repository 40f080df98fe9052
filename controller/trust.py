"""Decides which release to believe, by the TUF client workflow.

python-tuf works on a scratch copy of the trusted metadata. The copy is kept only once it has proved to be this slot's,
or another slot's higher version numbers would lock this one's out. A disk that cannot be written must not keep out a
rollback, so the scratch copy is in memory, and so is what is trusted until the disk takes it.
"""

import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tuf.api import exceptions
from tuf.api.metadata import Metadata, Root, TargetFile, Targets
from tuf.ngclient import FetcherInterface, Updater, UpdaterConfig

from interlock.controller.config import BadControllerConfig, Config
from interlock.controller.durable import write_atomically
from interlock.controller.link import Link
from interlock.controller.release import RELEASE_FILE, Refused, Release

CLOCK_SLACK = 86400  # more than any mistake of time zone
_MEMORY = "/dev/shm"
_ROLES = ("targets.json", "snapshot.json", "timestamp.json")


class Unreachable(Exception):
    """No release could be fetched, so there was none to judge."""


@dataclass(frozen=True)
class Offer:
    release: Release
    targets: Targets
    timestamp: bytes


class _Primed(FetcherInterface):
    """Answers with the timestamp that the poll has just fetched."""

    def __init__(self, link: Link, timestamp: bytes) -> None:
        self._link, self._timestamp = link, timestamp

    def download_bytes(self, url: str, max_length: int) -> bytes:
        return self._timestamp if url.endswith("/timestamp.json") else self._link.download_bytes(url, max_length)

    def _fetch(self, url: str) -> Iterator[bytes]:
        return self._link.fetch(url)


class Trust:
    """The caller holds the lock on `folder`."""

    def __init__(self, config: Config, link: Link, clock: Callable[[], float]) -> None:
        self._slot, self._link, self._clock = config.slot, link, clock
        self._root = config.read_file(config.root)
        try:
            root = Metadata[Root].from_bytes(self._root)
            root.signed.verify_delegate("root", root.signed_bytes, root.signatures)
        except exceptions.RepositoryError, AttributeError, ValueError:
            raise BadControllerConfig(f"{config.root} is not a trust root; `interlock enroll` writes it") from None
        self.folder = config.folder / "trust"
        self._offer: Offer | None = None
        self._unsaved: dict[str, tuple[bytes | None, bytes]] = {}  # by name: what the disk has, and what it should

    def refresh(self) -> Offer:
        """While nothing changes this is one request, and gives the same object. Raises Refused or Unreachable."""
        try:
            url = f"{self._link.releases}/metadata/timestamp.json"
            timestamp = self._link.download_bytes(url, UpdaterConfig.timestamp_max_length)
            offer = self._offer
            if offer is None or not (offer.timestamp == timestamp == self._kept("timestamp.json")):
                offer = self._offer = self._verify(timestamp)
        except exceptions.DownloadLengthMismatchError as error:
            raise Refused(str(error)) from None
        except exceptions.DownloadError as error:
            raise Unreachable(f"{error}{self._clock_note()}") from None
        except exceptions.RepositoryError as error:
            raise Refused(self._explain(error)) from None
        finally:
            self._save()
        self._check_clock(offer.targets)
        return offer

    def download(self, targets: Targets, digest: str) -> bytes:
        target = next((each for each in targets.targets.values() if each.hashes.get("sha256") == digest), None)
        if target is None:
            raise Refused(f"the file {digest[:12]} is missing or damaged here, and the release does not hold it")
        try:
            return self._download(target)
        except exceptions.DownloadError as error:
            raise Refused(f"{target.path} did not arrive whole: {error}") from None

    def _download(self, target: TargetFile) -> bytes:
        url = f"{self._link.releases}/targets/{target.hashes['sha256']}.{target.path}"
        content = self._link.download_bytes(url, target.length)
        try:
            target.verify_length_and_hashes(content)
        except exceptions.LengthOrHashMismatchError:
            raise Refused(f"{target.path} differs from the file that was signed, in its hash or length") from None
        return content

    def _verify(self, timestamp: bytes) -> Offer:
        place = _MEMORY if os.access(_MEMORY, os.W_OK) else None
        with tempfile.TemporaryDirectory(prefix="interlock-", dir=place) as folder:
            scratch = Path(folder)
            (scratch / "root_history").mkdir()
            for name in {*_ROLES, *_roots(self.folder), *self._unsaved}:
                if (content := self._kept(name)) is not None:
                    (scratch / name).write_bytes(content)
            try:
                fetcher = _Primed(self._link, timestamp)
                Updater(
                    str(scratch), f"{self._link.releases}/metadata/", fetcher=fetcher, bootstrap=self._root
                ).refresh()
            finally:
                self._keep(scratch, _roots(scratch))
            targets = Metadata[Targets].from_file(str(scratch / "targets.json")).signed
            if (slot := _note(targets).get("slot")) != self._slot:
                raise Refused(f"the release is for the slot {slot}, and this controller is enrolled in {self._slot}")
            self._check_clock(targets)
            self._keep(scratch, _ROLES)
        content = self._download(targets.targets[RELEASE_FILE])
        try:
            return Offer(Release.from_json(json.loads(content)), targets, timestamp)
        except (LookupError, TypeError, ValueError) as error:
            raise Refused(f"{RELEASE_FILE} is signed but cannot be read: {error!r}") from None

    def _kept(self, name: str) -> bytes | None:
        stored = self._stored(name)
        if name in self._unsaved and self._unsaved[name][0] != stored:  # another process has written it since
            del self._unsaved[name]
        return self._unsaved[name][1] if name in self._unsaved else stored

    def _stored(self, name: str) -> bytes | None:
        try:
            return (self.folder / name).read_bytes()
        except FileNotFoundError:
            return None

    def _keep(self, scratch: Path, names: Iterable[str]) -> None:
        for name in names:
            if (content := (scratch / name).read_bytes()) != self._kept(name):
                self._unsaved[name] = (self._stored(name), content)

    def _save(self) -> None:
        with contextlib.suppress(OSError):
            for name in list(self._unsaved):
                write_atomically(self.folder / name, self._kept(name) or b"")
                self._unsaved.pop(name, None)

    def _check_clock(self, targets: Targets) -> None:
        now, signed, expires = self._clock(), _note(targets)["signed"], targets.expires.timestamp()
        if now < signed - CLOCK_SLACK:
            raise Refused(
                f"this machine's clock says {_day(now)}, but the release was signed on {_day(signed)}; "
                "expiry cannot be judged, so updates are refused until the clock is set"
            )
        if now >= expires:
            raise Refused(self._expired(f"the release's metadata expired on {_day(expires)}"))

    def _expired(self, what: str) -> str:
        return (
            f"{what}; updates are refused until the daemon renews it, "
            f"or this machine's clock is set if it is not {_day(self._clock())}"
        )

    def _clock_note(self) -> str:
        """With the daemon away, the last trusted metadata still shows a clock that is far out."""
        try:
            self._check_clock(Metadata[Targets].from_bytes(self._kept("targets.json") or b"").signed)
        except Refused as error:
            return f"; also, {error}"
        except exceptions.RepositoryError:
            pass
        return ""

    def _explain(self, error: exceptions.RepositoryError) -> str:
        match error:
            case exceptions.ExpiredMetadataError():
                return self._expired(f"the release's metadata has expired ({error})")
            case exceptions.BadVersionNumberError():
                return f"an older release was offered again ({error})"
            case exceptions.UnsignedMetadataError():
                return f"the release does not bear the signature of a trusted key ({error})"
        return f"the release's metadata is damaged ({error})"


def _roots(folder: Path) -> list[str]:
    return [f"root_history/{path.name}" for path in folder.glob("root_history/*.root.json")]


def _note(targets: Targets) -> dict[str, Any]:
    """The slot and the time of signing, which the daemon notes on `release.json`."""
    target = targets.targets.get(RELEASE_FILE)
    return dict(target.custom or {}) if target else {}


def _day(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M} UTC"

"""One slot's releases as a TUF repository of static files: `<folder>/<slot>/metadata` and `<folder>/<slot>/targets`.

Snapshots are consistent: every file but `timestamp.json` has its version or hash in its name and is written first. So
the rename of `timestamp.json` is the commit, and a crash at any write leaves the earlier release whole.
"""

import contextlib
import json
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tuf.api.exceptions import RepositoryError
from tuf.api.metadata import Metadata, MetaFile, Root, Snapshot, TargetFile, Targets, Timestamp

from interlock.artifacts.errors import BadEnvironment
from interlock.artifacts.keys import Keys
from interlock.controller.durable import PARTIAL_PREFIX, is_there, sync_folder, write_atomically
from interlock.controller.release import RELEASE_FILE, Refused, Release

LIFETIME = 7 * 86400
RENEW_AFTER = 86400
KEPT_VERSIONS = 8  # for controllers and mirrors that are part of the way through an earlier one

_DAMAGE = (FileNotFoundError, RepositoryError, LookupError, AttributeError, ValueError, Refused)


@dataclass(frozen=True)
class Repository:
    """`folder` holds every slot's repository, and nothing secret. There must be one writer at a time."""

    folder: Path
    slot: str
    keys: Keys

    @property
    def trust_root(self) -> bytes:
        return self.keys.trust_root

    def publish(self, release: Release, now: float) -> None:
        if release.slot != self.slot:
            raise ValueError(f"a release of {release.slot} does not belong in the repository of {self.slot}")
        targets = {}
        for name, content in release.files().items():
            targets[name] = TargetFile.from_data(name, content, ["sha256"])
            _ensure(_target_path(self.folder / self.slot, targets[name]), content)
        self._sign(targets, now)

    def published(self) -> Release | None:
        return published_release(self.folder, self.slot, self.keys.roots)

    def renew(self, now: float) -> bool:
        """Signs the same release again if it is a day old, or the keys or the clock have changed. Cheap otherwise."""
        try:
            current = self._current()
        except _DAMAGE:
            return False
        self._write_roots()
        age = now - (current.signed.expires.timestamp() - LIFETIME)
        if -60 <= age < RENEW_AFTER and self.keys.signer.public_key.keyid in current.signatures:
            return False
        self._sign(current.signed.targets, now)
        return True

    def expiry(self) -> dict[str, float]:
        """When `root` and `timestamp` expire, in Unix seconds. Snapshot and targets expire with the timestamp."""
        times = {"root": self.keys.root.expires.timestamp()}
        try:
            return times | {"timestamp": self._current().signed.expires.timestamp()}
        except _DAMAGE:
            return times

    @property
    def _metadata(self) -> Path:
        return self.folder / self.slot / "metadata"

    def _current(self) -> Metadata[Targets]:
        return _current_targets(self._metadata, self.keys.roots)

    def _versions(self) -> list[int]:
        return sorted(int(path.name.partition(".")[0]) for path in self._metadata.glob("[0-9]*.targets.json"))

    def _sign(self, targets: dict[str, TargetFile], now: float) -> None:
        # Milliseconds since 1970, so that versions still rise after the state is restored from an older backup.
        version = max(int(now * 1000), max(self._versions(), default=0) + 1)
        expires = datetime.fromtimestamp(int(now) + LIFETIME, UTC)
        targets[RELEASE_FILE].unrecognized_fields["custom"] = {"slot": self.slot, "signed": int(now)}

        def write(name: str, signed: Targets | Snapshot | Timestamp) -> MetaFile:
            metadata: Metadata[Any] = Metadata(signed)
            metadata.sign(self.keys.signer)
            content = metadata.to_bytes()
            write_atomically(self._metadata / name, content)
            return MetaFile.from_data(version, content, ["sha256"])

        self._write_roots()
        listed = write(f"{version}.targets.json", Targets(version, expires=expires, targets=targets))
        listed = write(f"{version}.snapshot.json", Snapshot(version, expires=expires, meta={"targets.json": listed}))
        write("timestamp.json", Timestamp(version, expires=expires, snapshot_meta=listed))
        self._prune()

    def _write_roots(self) -> None:
        if is_there(newer := self._metadata / f"{len(self.keys.roots) + 1}.root.json"):
            raise BadEnvironment(f"the signing key is older than {newer}; controllers trust only the rotated one")
        for version, root in enumerate(self.keys.roots, 1):
            _ensure(self._metadata / f"{version}.root.json", root)

    def _prune(self) -> None:
        versions, wanted = self._versions(), set()
        for version in versions[:-KEPT_VERSIONS]:
            for role in ("snapshot", "targets"):
                (self._metadata / f"{version}.{role}.json").unlink(missing_ok=True)
        for version in versions[-KEPT_VERSIONS:]:
            try:
                listed = Metadata[Targets].from_bytes((self._metadata / f"{version}.targets.json").read_bytes())
                wanted |= {_target_path(self.folder / self.slot, each) for each in listed.signed.targets.values()}
            except _DAMAGE:
                continue
        for path in (*self.folder.joinpath(self.slot, "targets").iterdir(), *self._metadata.glob(f"{PARTIAL_PREFIX}*")):
            if path not in wanted:
                path.unlink()


def published_release(folder: Path, slot: str, roots: tuple[bytes, ...]) -> Release | None:
    """What controllers are offered, without the models' bytes. None if nothing is, or if any of it is damaged."""
    try:
        files = _current_targets(folder / slot / "metadata", roots).signed.targets
        for target in files.values():
            with _target_path(folder / slot, target).open("rb") as file:
                target.verify_length_and_hashes(file)
        release = Release.from_json(json.loads(_target_path(folder / slot, files[RELEASE_FILE]).read_bytes()))
    except _DAMAGE:
        return None
    return release if release.slot == slot else None


def published_roots(folder: Path, slot: str) -> tuple[bytes, ...]:
    """The repository's own root metadata, as far as each version is vouched for by the one before."""
    roots: list[bytes] = []
    with contextlib.suppress(*_DAMAGE):
        while True:
            content = (folder / slot / "metadata" / f"{len(roots) + 1}.root.json").read_bytes()
            root = Metadata[Root].from_bytes(content)
            for voucher in (*roots[-1:], content):
                Metadata[Root].from_bytes(voucher).signed.verify_delegate("root", root.signed_bytes, root.signatures)
            roots.append(content)
    return tuple(roots)


def _current_targets(metadata: Path, roots: tuple[bytes, ...]) -> Metadata[Targets]:
    """Only what one of the site's keys signed: renewing must not put a signature on a file that someone changed."""

    def read_listed(role: str, listed: MetaFile) -> Metadata[Any]:
        content = (metadata / f"{listed.version}.{role}.json").read_bytes()
        listed.verify_length_and_hashes(content)
        return Metadata.from_bytes(content)

    timestamp = Metadata[Timestamp].from_bytes((metadata / "timestamp.json").read_bytes())
    signed = (timestamp.signed_bytes, timestamp.signatures)
    trusted = (Metadata[Root].from_bytes(root).signed for root in reversed(roots))
    if not any(root.get_verification_result("timestamp", *signed) for root in trusted):
        raise RepositoryError("the timestamp is not signed by this site")
    return read_listed("targets", read_listed("snapshot", timestamp.signed.snapshot_meta).signed.meta["targets.json"])


def _target_path(repository: Path, target: TargetFile) -> Path:
    return repository / "targets" / f"{target.hashes['sha256']}.{target.path}"


def _ensure(path: Path, content: bytes) -> None:
    if not (is_there(path) and path.read_bytes() == content):
        write_atomically(path, content)
    else:
        sync_folder(path.parent)  # the attempt that wrote it may have failed just there

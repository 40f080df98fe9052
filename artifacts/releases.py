"""One slot's releases as a TUF repository of static files: `<folder>/<slot>/metadata` and `<folder>/<slot>/targets`.

Snapshots are consistent: every file but `timestamp.json` has its version or hash in its name and is written first. So
the rename of `timestamp.json` is the commit, and a crash at any write leaves the earlier release whole.
"""

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tuf.api.exceptions import RepositoryError
from tuf.api.metadata import Metadata, MetaFile, Snapshot, TargetFile, Targets, Timestamp

from interlock.artifacts.errors import BadEnvironment
from interlock.artifacts.keys import Keys
from interlock.controller.durable import PARTIAL_PREFIX, write_atomically
from interlock.controller.release import RELEASE_FILE, Refused, Release

LIFETIME = 7 * 86400
RENEW_AFTER = 86400
KEPT_VERSIONS = 8  # for controllers and mirrors that are part of the way through an earlier one

_DAMAGE = (FileNotFoundError, RepositoryError, LookupError, ValueError, Refused)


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
            _ensure(self._target_path(targets[name]), content)
        self._sign(targets, now)

    def published(self) -> Release | None:
        """What controllers are offered, without the models' bytes. None if nothing is, or if any of it is damaged."""
        try:
            files = self._current().signed.targets
            for target in files.values():
                with self._target_path(target).open("rb") as file:
                    target.verify_length_and_hashes(file)
            release = Release.from_json(json.loads(self._target_path(files[RELEASE_FILE]).read_bytes()))
        except _DAMAGE:
            return None
        return release if release.slot == self.slot else None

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

    def _target_path(self, target: TargetFile) -> Path:
        return self.folder / self.slot / "targets" / f"{target.hashes['sha256']}.{target.path}"

    def _read(self, name: str) -> Metadata[Any]:
        return Metadata.from_bytes((self._metadata / name).read_bytes())

    def _current(self) -> Metadata[Targets]:
        """Only what one of our own keys signed: renewing must not put a signature on a file that someone changed."""
        timestamp = self._read("timestamp.json")
        roots = (Metadata.from_bytes(root).signed for root in reversed(self.keys.roots))
        signed = (timestamp.signed_bytes, timestamp.signatures)
        if not any(root.get_verification_result("timestamp", *signed) for root in roots):
            raise RepositoryError("the timestamp is not signed by this site")
        snapshot = self._read_listed("snapshot", timestamp.signed.snapshot_meta)
        return self._read_listed("targets", snapshot.signed.meta["targets.json"])

    def _read_listed(self, role: str, listed: MetaFile) -> Metadata[Any]:
        content = (self._metadata / f"{listed.version}.{role}.json").read_bytes()
        listed.verify_length_and_hashes(content)
        return Metadata.from_bytes(content)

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
        if (newer := self._metadata / f"{len(self.keys.roots) + 1}.root.json").exists():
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
                wanted |= set(map(self._target_path, self._read(f"{version}.targets.json").signed.targets.values()))
            except _DAMAGE:
                continue
        for path in (*self.folder.joinpath(self.slot, "targets").iterdir(), *self._metadata.glob(f"{PARTIAL_PREFIX}*")):
            if path not in wanted:
                path.unlink()


def _ensure(path: Path, content: bytes) -> None:
    if not (path.exists() and path.read_bytes() == content):
        write_atomically(path, content)

"""A site's release keys, all Ed25519.

`root.pem` vouches for the signing key, and is needed only to rotate, so it can live offline. `signing.json` holds the
signing key together with every version of the root metadata, so that one rename changes both.
"""

import json
import os
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from cryptography.hazmat.primitives.serialization import load_pem_private_key
from securesystemslib.signer import CryptoSigner
from tuf.api.exceptions import RepositoryError
from tuf.api.metadata import Metadata, Root

from interlock.artifacts.errors import BadConfig, BadEnvironment
from interlock.controller.durable import is_there, write_atomically

SIGNING_FILE = "signing.json"
ROOT_KEY_FILE = "root.pem"
ROOT_LIFETIME = 10 * 365 * 86400

_PEM = re.compile(rb"-----BEGIN PRIVATE KEY-----.+?-----END PRIVATE KEY-----", re.DOTALL)


@dataclass(frozen=True)
class Keys:
    """`roots` is the root metadata from version 1 on. Every slot's repository carries the same."""

    signer: CryptoSigner
    roots: tuple[bytes, ...]

    @property
    def trust_root(self) -> bytes:
        return self.roots[-1]

    @property
    def root(self) -> Root:
        return Metadata[Root].from_bytes(self.trust_root).signed


def keys_folder(configured: Path | None, state: Path) -> Path:
    """The site's own choice, else systemd's credentials if the keys are among them, else `<state>/keys`."""
    credentials = os.environ.get("CREDENTIALS_DIRECTORY")
    if configured is None and credentials and is_there(Path(credentials, SIGNING_FILE)):
        return Path(credentials)
    return configured or state / "keys"


def has_keys(folder: Path) -> bool:
    return is_there(folder / SIGNING_FILE)


def make_keys(folder: Path, now: float) -> Keys:
    if has_keys(folder):
        raise BadConfig(f"{folder} already has keys; new ones would cut off every controller, so rotate them instead")
    root_key = folder / ROOT_KEY_FILE
    if not is_there(root_key):
        write_atomically(root_key, CryptoSigner.generate_ed25519().private_bytes, 0o600)
    return _vouch(folder, (), _read_root_keys(root_key)[-1:], now)


def load_keys(folder: Path) -> Keys:
    path = folder / SIGNING_FILE
    try:
        fields = json.loads(path.read_bytes())
        keys = Keys(_signer(fields["key"].encode()), tuple(root.encode() for root in fields["roots"]))
        vouched = keys.signer.public_key.keyid in keys.root.roles["targets"].keyids
    except OSError as error:
        raise BadEnvironment(f"{path}: {error.strerror}; releases cannot be signed without it") from None
    except ValueError, LookupError, TypeError, AttributeError, RepositoryError:
        vouched = False
    if not vouched:
        raise BadEnvironment(f"{path} is damaged; restore it from a backup")
    return keys


def rotate_keys(folder: Path, now: float, root_key: Path | None = None, replace_root: bool = False) -> Keys:
    """Replaces the signing key, and extends the root's life. Controllers follow without being enrolled again."""
    keys, path = load_keys(folder), root_key or folder / ROOT_KEY_FILE
    trusted = keys.root.roles["root"].keyids
    signers = [signer for signer in _read_root_keys(path) if signer.public_key.keyid in trusted][:1]
    if not signers:
        raise BadConfig(f"{path} is not the current root key of {folder / SIGNING_FILE}")
    if not replace_root:
        return _vouch(folder, keys.roots, signers, now)
    # The file holds both keys until the new one is vouched for, so a crash loses neither.
    signers.append(CryptoSigner.generate_ed25519())
    write_atomically(path, b"".join(signer.private_bytes for signer in signers), 0o600)
    keys = _vouch(folder, keys.roots, signers, now)
    write_atomically(path, signers[-1].private_bytes, 0o600)
    return keys


def _vouch(folder: Path, roots: tuple[bytes, ...], root_signers: list[CryptoSigner], now: float) -> Keys:
    """Adds a root that names a new signing key, and the last of `root_signers` as the root key."""
    signer = CryptoSigner.generate_ed25519()
    root = Root(len(roots) + 1, expires=datetime.fromtimestamp(int(now) + ROOT_LIFETIME, UTC))
    root.add_key(root_signers[-1].public_key, "root")
    for role in ("targets", "snapshot", "timestamp"):
        root.add_key(signer.public_key, role)
    metadata = Metadata(root)
    for root_signer in root_signers:
        metadata.sign(root_signer, append=True)
    keys = Keys(signer, (*roots, metadata.to_bytes()))
    fields = {"key": signer.private_bytes.decode(), "roots": [each.decode() for each in keys.roots]}
    path = folder / SIGNING_FILE
    before = path.stat() if roots else None
    write_atomically(path, json.dumps(fields, indent=1).encode(), 0o600)
    if before and os.geteuid() == 0:  # after a rotation under sudo, the daemon must still be able to read it
        os.chown(path, before.st_uid, before.st_gid)
    return keys


def _read_root_keys(path: Path) -> list[CryptoSigner]:
    try:
        signers = [_signer(pem) for pem in _PEM.findall(path.read_bytes())]
    except OSError as error:
        raise BadConfig(f"{path}: {error.strerror}; if the root key is kept offline, name its file") from None
    except ValueError:
        signers = []
    if not signers:
        raise BadConfig(f"{path} is not an unencrypted private key in PEM form")
    return signers


def _signer(pem: bytes) -> CryptoSigner:
    return CryptoSigner(load_pem_private_key(pem, None))

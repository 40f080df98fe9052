"""Tokens, TLS and rate limits for the HTTP side. Only a token's digest is kept."""

import datetime
import hashlib
import secrets
import time
from dataclasses import dataclass, field

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from interlock.controller.durable import is_there, write_atomically
from interlock.daemon.site import Site, Tls
from interlock.daemon.state import StateFolder

# Read-only tokens, for Prometheus and the status pages, are enrolled under this in place of a slot.
READERS = ""
REQUESTS_PER_SECOND = 500.0
BURST = 2000.0


def new_token() -> str:
    return secrets.token_urlsafe(32)


def token_digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


@dataclass
class RateLimit:
    """A token bucket for each enrolled client, so one that floods cannot starve the rest."""

    buckets: dict[tuple[str, str], tuple[float, float]] = field(default_factory=dict)

    def allows(self, client: tuple[str, str]) -> bool:
        now = time.monotonic()
        level, at = self.buckets.get(client, (BURST, now))
        level = min(BURST, level + (now - at) * REQUESTS_PER_SECOND)
        self.buckets[client] = (level - (level >= 1), now)
        return level >= 1


def tls_files(site: Site) -> Tls | None:
    """The site's certificate. Off loopback with none given, a self-signed one, which clients pin."""
    if site.tls or site.on_loopback:
        return site.tls
    state = StateFolder(site.state)
    files = Tls(certificate=state.root / "certificate.pem", key=state.root / "sealed" / "certificate.key")
    if not (is_there(files.certificate) and is_there(files.key)):
        _make_certificate(files)
    return files


def _make_certificate(files: Tls) -> None:
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "interlock")])
    # It is pinned, so its dates protect nothing, and they must not stop a controller whose clock is wrong.
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC))
        .not_valid_after(datetime.datetime(9999, 12, 31, tzinfo=datetime.UTC))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("interlock")]), critical=False)
        .sign(key, hashes.SHA256())
    )
    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    write_atomically(files.key, private, 0o600)
    write_atomically(files.certificate, certificate.public_bytes(serialization.Encoding.PEM))

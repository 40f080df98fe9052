"""HTTP to the daemon and to a mirror of its releases. The token goes to the daemon alone."""

import hashlib
import re
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

import urllib3
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from tuf.api.exceptions import DownloadError, DownloadHTTPError, DownloadLengthMismatchError
from tuf.ngclient import FetcherInterface

from interlock.controller.config import BadControllerConfig, Config

CHUNK_BYTES = 1 << 16
MAX_REPLY_BYTES = 4096
SLOWEST = 1024  # bytes a second, so that a trickle cannot hold back the next poll for ever

# One more try at once covers a kept-alive connection that the server has closed. Every request can be repeated safely.
_RETRY = urllib3.Retry(1, redirect=False, allowed_methods=None, respect_retry_after_header=False)


class Link(FetcherInterface):
    """Failures are TUF's DownloadError, or its DownloadHTTPError for a refusal."""

    def __init__(self, config: Config) -> None:
        self._api = config.url and f"{config.url}/api/v1/slots/{config.slot}"
        self.releases = (config.releases_url or f"{config.url}/releases") + f"/{config.slot}"
        self._credentials = _credentials(config)
        pin: dict[str, Any] = {}
        if config.certificate is not None:
            pin = {"assert_fingerprint": _fingerprint(config), "cert_reqs": "NONE"}
        self._daemon = urllib3.PoolManager(maxsize=2, timeout=config.timeout, retries=_RETRY, **pin)
        self._mirror = urllib3.PoolManager(timeout=config.timeout, retries=_RETRY) if config.releases_url else None

    def close(self) -> None:
        for pool in (self._daemon, self._mirror):
            if pool is not None:
                pool.clear()

    def post(self, endpoint: str, body: bytes, content_type: str) -> None:
        headers = self._credentials | {"Content-Type": content_type}
        with closing(_request(self._daemon, "POST", f"{self._api}/{endpoint}", headers, body)) as reply:
            _read(reply, MAX_REPLY_BYTES)

    def download_bytes(self, url: str, max_length: int) -> bytes:
        with closing(self._fetch(url)) as chunks:
            content = _read(chunks, max_length)
        if len(content) > max_length:
            raise DownloadLengthMismatchError(f"{url} is longer than the {max_length} bytes that it may have")
        return content

    def _fetch(self, url: str) -> Generator[bytes]:
        headers = {"Cache-Control": "no-cache"} if url.endswith("/timestamp.json") else {}
        if self._mirror is not None:
            return _request(self._mirror, "GET", url, headers)
        return _request(self._daemon, "GET", url, headers | self._credentials)


def _request(
    pool: urllib3.PoolManager, method: str, url: str, headers: dict[str, str], body: bytes | None = None
) -> Generator[bytes]:
    try:
        response = pool.request(method, url, body=body, headers=headers, redirect=False, preload_content=False)
        deadline = time.monotonic() + pool.connection_pool_kw["timeout"]
        try:
            if not 200 <= response.status < 300:
                said = " ".join(response.read(MAX_REPLY_BYTES).decode(errors="replace").split())[:200]
                said = "" if said.startswith("<") else "".join(filter(str.isprintable, said))
                raise DownloadHTTPError(f"{url} answers {response.status} {said}".strip(), response.status)
            while chunk := response.read1(CHUNK_BYTES):
                if time.monotonic() > (deadline := deadline + len(chunk) / SLOWEST):
                    raise DownloadError(f"{url} arrives at less than {SLOWEST} bytes a second")
                yield chunk
        finally:
            response.close()  # a reply that was read to its end has already given its connection back
            response.release_conn()
    except urllib3.exceptions.HTTPError as error:
        cause = getattr(error, "reason", None) or error
        raise DownloadError(f"no whole answer from {url}: {cause.__cause__ or cause}") from None


def _read(chunks: Iterator[bytes], limit: int) -> bytes:
    """Stops soon after `limit`."""
    content = bytearray()
    for chunk in chunks:
        content += chunk
        if len(content) > limit:
            break
    return bytes(content)


def _credentials(config: Config) -> dict[str, str]:
    if config.token_file is None:
        return {}
    token = config.read_file(config.token_file).decode("utf-8-sig", errors="replace").strip()
    if not re.fullmatch(r"[!-~]+", token):
        raise BadControllerConfig(f"{config.token_file} must hold the token from `interlock enroll`, and nothing else")
    return {"Authorization": f"Bearer {token}"}


def _fingerprint(config: Config) -> str:
    assert config.certificate is not None
    content = config.read_file(config.certificate)
    try:
        return hashlib.sha256(x509.load_pem_x509_certificate(content).public_bytes(Encoding.DER)).hexdigest()
    except ValueError:
        raise BadControllerConfig(f"{config.certificate} is not a certificate in PEM form") from None

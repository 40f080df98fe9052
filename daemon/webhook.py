"""Tells another system of each transition, in order and at least once, signed as Standard Webhooks specifies.

The ledger is the queue. All that is kept besides is the number of the last record that the receiver accepted, so a
restart loses nothing, and a receiver that is down costs no memory.
"""

import asyncio
import base64
import contextlib
import hmac
import http.client
import json
import threading
import time
from concurrent.futures import Future
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlsplit

from interlock.artifacts.errors import BadConfig
from interlock.daemon.notes import Alert
from interlock.daemon.reader import Reader
from interlock.daemon.records import Record
from interlock.daemon.service import Service
from interlock.daemon.site import Webhook

TIMEOUT = 10.0
FIRST_WAIT, LONGEST_WAIT = 1.0, 300.0
SHORTEST_KEY = 16

_IDLE = 10.0
_CURSOR = ("webhook", "", "")
_PENDING = "FROM records WHERE seq > ? AND kind = 'transition'"


def read_key(path: Path) -> bytes:
    """The file's text without the space around it, or the bytes behind a `whsec_` secret."""
    try:
        text = path.read_text(encoding="utf-8-sig").strip()
        key = base64.b64decode(text[6:] + "==") if text.startswith("whsec_") else text.encode()
    except OSError as error:
        raise BadConfig(f"webhook.secret: {path}: {error.strerror}") from None
    except ValueError:
        raise BadConfig(f"webhook.secret: {path} is not UTF-8 text, or is not base64 after whsec_") from None
    if len(key) < SHORTEST_KEY or not text.isprintable():
        raise BadConfig(f"webhook.secret: {path} must hold one line, with a key of {SHORTEST_KEY} bytes or more")
    return key


def delivered_to(reader: Reader) -> int | None:
    """None while no webhook is set."""
    cursor: int | None = reader.notes(_CURSOR[0]).get(_CURSOR[1:])
    return cursor


def backlog(reader: Reader) -> int:
    cursor = delivered_to(reader)
    return 0 if cursor is None else int(reader.db.execute(f"SELECT count(*) {_PENDING}", [cursor]).fetchone()[0])


class Sender:
    """A webhook that is newly set starts from the present. A new URL or key takes over the backlog."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._cursor = delivered_to(service.ledger)
        self._unheard = service.ledger.head()[0]  # the head when it was last known that no webhook was set
        self._failed: tuple[Webhook | None, float, float] = (None, 0.0, 0.0)  # with what, until when, and the wait

    async def step(self) -> float:
        """Sends at most one transition. Returns how long the next step can wait, if no record comes."""
        ledger, webhook = self._service.ledger, self._service.site.webhook
        if webhook is None:
            self._unheard = ledger.head()[0]
            self._advance(None)
            return _IDLE
        if self._cursor is None:
            self._advance(self._unheard)
        failed_with, not_before, wait = self._failed
        if webhook == failed_with and time.monotonic() < not_before:
            return FIRST_WAIT
        row = ledger.db.execute(f"SELECT * {_PENDING} ORDER BY seq LIMIT 1", [self._cursor]).fetchone()
        if row is None:
            return _IDLE
        record = Record.from_row(row)
        if problem := await _attempt(webhook, record):
            wait = min(LONGEST_WAIT, 2 * wait) if webhook == failed_with else FIRST_WAIT
            self._failed = (webhook, time.monotonic() + wait, wait)
            self._service.notes.alert(Alert.WEBHOOK, "", f"transitions wait for the webhook: {problem}")
            return FIRST_WAIT
        self._advance(record.seq)
        return 0

    def _advance(self, cursor: int | None) -> None:
        if cursor != self._cursor:
            self._service.ledger.write_notes({_CURSOR: cursor})
            self._cursor, self._failed = cursor, (None, 0.0, 0.0)
            self._service.notes.alert(Alert.WEBHOOK, "", None)


async def _attempt(webhook: Webhook, record: Record) -> str | None:
    """What went wrong. It runs on a thread of its own, so a receiver that stalls holds up neither work nor a stop."""
    outcome: Future[str | None] = Future()
    outcome.set_running_or_notify_cancel()

    def send() -> None:
        try:
            outcome.set_result(_post(webhook, record))
        except (BadConfig, OSError, ValueError, http.client.HTTPException) as error:
            outcome.set_result(str(error) or type(error).__name__)

    threading.Thread(target=send, daemon=True).start()
    try:
        async with asyncio.timeout(3 * TIMEOUT):
            return await asyncio.wrap_future(outcome)
    except TimeoutError:
        return "timed out"


def _post(webhook: Webhook, record: Record) -> str | None:
    """Redirects are not followed. No message holds the URL, whose path may be a secret."""
    url, body = urlsplit(webhook.url), _event(record)
    identity, now = f"msg_{record.hash[:32]}", str(int(time.time()))
    signature = hmac.digest(read_key(webhook.secret), f"{identity}.{now}.".encode() + body, "sha256")
    headers = {
        "content-type": "application/json",
        "user-agent": "interlock",
        "webhook-id": identity,
        "webhook-timestamp": now,
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }
    if url.username is not None or not url.hostname:
        return "webhook.url needs a host, and takes no user or password"
    kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    with contextlib.closing(kind(url.hostname, url.port or kind.default_port, timeout=TIMEOUT)) as connection:
        connection.request("POST", (url.path or "/") + (url.query and f"?{url.query}"), body, headers)
        with connection.getresponse() as response:
            return None if 200 <= response.status < 300 else f"{url.hostname} answered {response.status}"


def _event(record: Record) -> bytes:
    data = {"sequence": record.seq, "slot": record.slot, "id": record.candidate, "actor": record.actor}
    data |= {key: record.body[key] for key in ("name", "from", "to", "move", "reason")}
    at = datetime.fromtimestamp(record.at, UTC).isoformat()
    return json.dumps({"type": "candidate.transition", "timestamp": at, "data": data}).encode()

"""The daemon as a process: its sockets, its signals and systemd."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import sqlite3
import ssl
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

import uvicorn

from interlock.artifacts.errors import BadConfig, BadEnvironment
from interlock.daemon import control
from interlock.daemon.access import tls_files
from interlock.daemon.configuration import Configuration
from interlock.daemon.lifecycle import State
from interlock.daemon.notes import Alert
from interlock.daemon.notify import notify, watchdog_period
from interlock.daemon.requests import Requests
from interlock.daemon.service import Service
from interlock.daemon.site import Site
from interlock.daemon.terminal import inert
from interlock.daemon.verdict_file import VerdictFiles
from interlock.daemon.views import awaits_approval
from interlock.daemon.web import application
from interlock.daemon.webhook import Sender

log = logging.getLogger("interlock")

_SYSLOG_PRIORITIES = {"CRITICAL": 2, "ERROR": 3, "WARNING": 4}


class _OneLine(logging.Formatter):
    """Only a bug's traceback takes more lines. They are indented, so that none can pass for a decision."""

    def __init__(self) -> None:
        super().__init__()
        status = os.fstat(sys.stderr.fileno())
        self._journal = os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"

    def format(self, record: logging.LogRecord) -> str:
        text = record.getMessage()
        first, *rest = text.split("\n") if record.levelno >= logging.ERROR else [text]
        if record.exc_info:
            rest += self.formatException(record.exc_info).split("\n")
        level = f"<{_SYSLOG_PRIORITIES.get(record.levelname, 6)}>" if self._journal else f"{record.levelname.lower()}: "
        return "\n".join(level + inert(line) for line in (first, *(f"  {line}" for line in rest if line)))


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def run(path: Path) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_OneLine())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    log.setLevel(logging.INFO)
    asyncio.run(_serve(path))


async def _serve(path: Path) -> None:
    loop, stop, hang_up = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
    for number, event in ((signal.SIGTERM, stop), (signal.SIGINT, stop), (signal.SIGHUP, hang_up)):
        loop.add_signal_handler(number, event.set)
    service = Service(Configuration(path))
    try:
        requests, server, listener = Requests(service), _web_server(service), _listen(service.site)
        requests.port = listener.getsockname()[1]
        async with control.serving(service.state, requests), asyncio.TaskGroup() as tasks:
            tasks.create_task(server.serve([listener]))
            followers = {"verdicts": VerdictFiles(service).step, "webhook": Sender(service).step}
            loops = [tasks.create_task(each) for each in (service.run(), _reload_on(hang_up, service), _ping(service))]
            loops += [tasks.create_task(_follow(service, name, step)) for name, step in followers.items()]
            log.info(
                "ready on %s:%d, with %s", service.site.address[0], requests.port, ", ".join(service.registry.slots)
            )
            notify("READY=1", _status(service))
            await stop.wait()
            notify("STOPPING=1")
            server.should_exit = True
            for task in loops:
                task.cancel()
    finally:
        await service.close()
    log.info("stopped")


def _listen(site: Site) -> socket.socket:
    try:
        listener = site.open_port()
    except OSError as error:
        raise BadEnvironment(f"cannot listen on {site.listen}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _web_server(service: Service) -> _Server:
    tls = tls_files(service.site)
    config = uvicorn.Config(
        application(service),
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=2,
        ssl_certfile=tls.certificate if tls else None,
        ssl_keyfile=tls.key if tls else None,
    )
    try:
        config.load()
    except (OSError, ssl.SSLError) as error:
        raise BadConfig(f"tls: the certificate and key cannot be used: {error}") from None
    return _Server(config)


async def _follow(service: Service, name: str, step: Callable[[], Awaitable[float]]) -> None:
    """Runs `step` after each record, and when the time that it gave is up."""
    recorded = asyncio.Event()
    service.ledger.listeners.append(lambda _: recorded.set())
    await service.repeat(name, step, recorded)


async def _reload_on(hang_up: asyncio.Event, service: Service) -> None:
    while await hang_up.wait():
        hang_up.clear()
        notify("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
        try:
            await service.reload(force=True)
        except Exception:
            log.exception("a bug in Interlock, in a reload")
        else:
            if ("", Alert.CONFIG) not in service.notes.get("alert"):
                log.info("site: reloaded")
        notify("READY=1", _status(service))


async def _ping(service: Service) -> None:
    """Pings only while the working loop turns."""
    if "NOTIFY_SOCKET" not in os.environ:
        return
    period = min(watchdog_period() or 5.0, 5.0)
    while True:
        await asyncio.sleep(period)
        if time.monotonic() - service.last_cycle < max(period, 3.0):
            notify("WATCHDOG=1", _status(service))


def _status(service: Service) -> str:
    """The line that `systemctl status` shows."""
    ledger, slots = service.ledger, service.registry.slots
    alerts = sorted(service.notes.get("alert").values(), key=lambda alert: -alert["since"])
    try:
        live = sum(bool(slot.live) for slot in ledger.slots() if slot.name in slots)
        waiting = sum(map(awaits_approval, ledger.candidates(State.SHADOW)))
    except sqlite3.Error as error:
        return f"STATUS=the ledger cannot be read: {error}"
    trouble = f"alerts: {len(alerts)}, the latest: {inert(alerts[0]['message'])[:300]}" if alerts else "no alerts"
    return (
        f"STATUS={live} of {len(slots)} slots live, {service.judges.busy} at the gates, {waiting} to approve; {trouble}"
    )

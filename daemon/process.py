"""The daemon as a process: its sockets, its signals and systemd."""

import asyncio
import contextlib
import logging
import signal
import socket
import ssl
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import uvicorn

from interlock.artifacts.errors import BadConfig, BadEnvironment
from interlock.daemon import control
from interlock.daemon.access import tls_files
from interlock.daemon.configuration import Configuration
from interlock.daemon.notify import notify, watchdog_period
from interlock.daemon.requests import Requests
from interlock.daemon.service import Service
from interlock.daemon.site import Site
from interlock.daemon.terminal import inert
from interlock.daemon.web import application

log = logging.getLogger("interlock")


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"{record.levelname.lower()}: {inert(record.message)}"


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
            loops = [tasks.create_task(each) for each in (service.run(), _reload_on(hang_up, service), _ping(service))]
            log.info(
                "ready on %s:%d, with %s", service.site.address[0], requests.port, ", ".join(service.registry.slots)
            )
            notify("READY=1")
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
        family = socket.AF_INET6 if ":" in site.address[0] else socket.AF_INET
        listener = socket.create_server(site.address, family=family, backlog=2048)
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
        ssl_certfile=tls and tls.certificate,
        ssl_keyfile=tls and tls.key,
    )
    try:
        config.load()
    except (OSError, ssl.SSLError) as error:
        raise BadConfig(f"tls: the certificate and key cannot be used: {error}") from None
    return _Server(config)


async def _reload_on(hang_up: asyncio.Event, service: Service) -> None:
    while await hang_up.wait():
        hang_up.clear()
        notify("RELOADING=1")
        await service.reload(force=True)
        notify("READY=1")


async def _ping(service: Service) -> None:
    """Pings only while the working loop turns."""
    period = min(watchdog_period() or 5.0, 5.0)
    while True:
        if time.monotonic() - service.last_cycle < max(period, 3.0):
            notify("WATCHDOG=1", f"STATUS={service.judges.busy} at the gates, {len(service.notes.get('alert'))} alerts")
        await asyncio.sleep(period)

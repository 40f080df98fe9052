"""The daemon's HTTP side: the controllers' API, /healthz, and what operators and Prometheus read."""

import time
from collections.abc import Awaitable, Callable
from itertools import starmap

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from interlock.daemon.access import READERS
from interlock.daemon.api import Api
from interlock.daemon.metrics import collector_for
from interlock.daemon.pages import Pages
from interlock.daemon.service import Service

STALLED_AFTER = 30.0

Endpoint = Callable[[Request], Awaitable[Response]]


def application(service: Service) -> Starlette:
    api, collector, pages = Api(service), collector_for(service), Pages(service)

    def for_readers(path: str, endpoint: Endpoint) -> Route:
        async def guarded(request: Request) -> Response:
            if not service.site.on_loopback:
                api.admit(request, READERS)
            return await endpoint(request)

        return Route(path, guarded)

    async def health(request: Request) -> Response:
        stalled = time.monotonic() - service.last_cycle > STALLED_AFTER
        return PlainTextResponse("stalled\n" if stalled else "ok\n", 503 if stalled else 200)

    async def metrics(request: Request) -> Response:
        return Response(generate_latest(collector), media_type=CONTENT_TYPE_LATEST)

    read_only = {"/metrics": metrics, "/": pages.site, "/slots/{slot}": pages.slot, "/reports/{id}": pages.report}
    return Starlette(routes=[*api.routes(), Route("/healthz", health), *starmap(for_readers, read_only.items())])

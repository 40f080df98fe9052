"""The controllers' HTTP API: releases, reports and traffic. Each needs the slot's own token, on loopback too."""

import base64
import re
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route

from interlock.controller import traffic
from interlock.controller.durable import is_there
from interlock.daemon.access import READERS, RateLimit, token_digest
from interlock.daemon.service import Service

MAX_REPORT_BYTES = 64 << 10

_Count = Annotated[int, Field(ge=0, lt=2**63)]
_Word = Annotated[str, Field(max_length=128)]


class Report(BaseModel):
    """What a controller says of itself. Other keys are ignored, so that newer controllers can send more."""

    serial: _Count | None = None
    model: _Word = ""
    pending: _Word = ""
    canary: bool = False
    in_step: bool = False
    held: bool = False
    self_test: _Word | None = None
    latency: float | None = Field(None, allow_inf_nan=False)
    poll: float | None = Field(None, allow_inf_nan=False)
    steps: _Count = 0
    model_steps: _Count = 0
    drops: _Count = 0
    rejections: dict[_Word, _Count] = Field({}, max_length=256)
    error: str = Field("", max_length=4000)
    runtime: _Word = ""


class Api:
    def __init__(self, service: Service) -> None:
        self.service = service
        self._rate = RateLimit()

    def routes(self) -> list[Route]:
        return [
            Route("/releases/{slot}/{kind}/{name}", self.release_file),
            Route("/api/v1/slots/{slot}/report", self.report, methods=["POST"]),
            Route("/api/v1/slots/{slot}/traffic", self.traffic, methods=["POST"]),
        ]

    def admit(self, request: Request, slot: str) -> str:
        """The name of the client, whose token must be for `slot`."""
        token = bearer_or_password(request)
        holder = self.service.ledger.token_holder(token_digest(token)) if token else None
        if holder is None:
            scheme = 'Basic realm="interlock"' if slot == READERS else "Bearer"
            raise HTTPException(401, "this needs a token from `interlock enroll`", {"WWW-Authenticate": scheme})
        if holder[0] != slot:
            raise HTTPException(403, "this token is for something else")
        if not self._rate.allows(holder):
            raise HTTPException(429, "too many requests", {"Retry-After": "1"})
        if slot != READERS and slot not in self.service.registry.slots:
            raise HTTPException(404, "this slot is no longer in the site's config")
        return holder[1]

    async def release_file(self, request: Request) -> Response:
        slot, kind, name = (request.path_params[key] for key in ("slot", "kind", "name"))
        self.admit(request, slot)
        path = self.service.state.releases / slot / kind / name
        if (
            kind not in ("metadata", "targets")
            or not re.fullmatch(r"\w[\w.-]{0,200}", name, re.ASCII)
            or not is_there(path)
        ):
            raise HTTPException(404)
        if kind == "targets":
            return FileResponse(path, media_type="application/octet-stream")
        return Response(path.read_bytes(), media_type="application/json", headers={"Cache-Control": "no-cache"})

    async def report(self, request: Request) -> Response:
        slot = request.path_params["slot"]
        name = self.admit(request, slot)
        try:
            report = Report.model_validate_json(await _body(request, MAX_REPORT_BYTES))
        except ValidationError as error:
            first = error.errors()[0]
            raise HTTPException(400, f"{'.'.join(map(str, first['loc'])) or 'the body'}: {first['msg']}") from None
        self.service.notes.set("fleet", slot, name, report.model_dump() | {"at": self.service.registry.clock()})
        return Response(status_code=204)

    async def traffic(self, request: Request) -> Response:
        slot = request.path_params["slot"]
        name = self.admit(request, slot)
        body = await _body(request, traffic.MAX_BYTES)
        try:
            rows = await self.service.take_traffic(slot, name, body, request.headers.get("content-type", ""))
        except traffic.BadTraffic as error:
            raise HTTPException(400, str(error)) from None
        except OSError:
            raise HTTPException(503, "the batch could not be stored; send it again", {"Retry-After": "5"}) from None
        return JSONResponse({"rows": rows})


def bearer_or_password(request: Request) -> str:
    """A browser can give a token only as a password."""
    scheme, _, value = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return value.strip() if scheme.lower() == "bearer" else ""
    try:
        return base64.b64decode(value).decode().partition(":")[2]
    except ValueError:
        return ""


async def _body(request: Request, limit: int) -> bytes:
    chunks, size, too_large = [], 0, HTTPException(413, f"a body may have {limit} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    try:
        async for chunk in request.stream():
            if (size := size + len(chunk)) > limit:
                raise too_large
            chunks.append(chunk)
    except ClientDisconnect:
        raise HTTPException(400, "the body was cut short") from None
    return b"".join(chunks)

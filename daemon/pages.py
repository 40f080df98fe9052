"""Read-only status pages. Links are relative, so the pages work behind a proxy's prefix too."""

import asyncio
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from interlock.artifacts.errors import BadEnvironment
from interlock.daemon.html import CONTENT_POLICY, render
from interlock.daemon.lifecycle import State
from interlock.daemon.metrics import standing
from interlock.daemon.service import Service
from interlock.daemon.views import describe, slot_view
from interlock.daemon.workers import WorkerLost

ON_THE_FRONT_PAGE = 6
ON_A_SLOTS_PAGE = 200

_HEADERS = {"Content-Security-Policy": f"{CONTENT_POLICY}; frame-ancestors 'self'", "X-Content-Type-Options": "nosniff"}


class Pages:
    def __init__(self, service: Service) -> None:
        self.service = service
        self._drawing = asyncio.Lock()

    async def site(self, request: Request) -> Response:
        names = list(self.service.registry.slots)
        slots = [self._slot(name, ON_THE_FRONT_PAGE) for name in names]
        strays = self.service.ledger.recent(names, ON_THE_FRONT_PAGE, outside=True)
        return _page(render("site.html", top="./", slots=slots, strays=strays, alerts=self._alerts()))

    async def slot(self, request: Request) -> Response:
        if (name := request.path_params["slot"]) not in self.service.registry.slots:
            raise HTTPException(404, "there is no such slot")
        fields = {
            "slot": self._slot(name, ON_A_SLOTS_PAGE),
            "alerts": [alert for alert in self._alerts() if alert["slot"] == name],
            "trials": [trial for (slot, _), trial in self.service.notes.get("trial").items() if slot == name],
            "records": [(each, describe(each)) for each in self.service.ledger.latest(name, ON_A_SLOTS_PAGE)],
        }
        return _page(render("slot.html", top="../", **fields))

    async def report(self, request: Request) -> Response:
        """A worker draws it, one at a time, so that the daemon's own process stays small."""
        if (candidate := self.service.ledger.get(request.path_params["id"])) is None:
            raise HTTPException(404, "there is no such candidate")
        async with self._drawing:
            try:
                return _page(await self.service.judges.run({"kind": "report", "candidate": candidate.id}))
            except (BadEnvironment, WorkerLost) as error:
                raise HTTPException(503, f"the report cannot be made: {error}") from None

    def _slot(self, name: str, most: int) -> dict[str, Any]:
        ledger, progress = self.service.ledger, self.service.notes.get("progress")
        counts, recent = ledger.counts(), ledger.recent([name], most)
        for row in recent:
            row["reason"] = progress.get((name, row["id"]), {"step": row["reason"]})["step"]
        view = slot_view(ledger, state := ledger.slot(name))
        for each in view["controllers"]:
            each["standing"] = standing(each if "at" in each else None, state, self.service.registry.clock())
        release = state.release or {}
        view["unpublished"] = (
            state.held or release.get("model") != state.live or "model" in release.get("unreadable", ())
        )
        return view | {"counts": {state: counts.get((name, state), 0) for state in State}, "recent": recent}

    def _alerts(self) -> list[dict[str, Any]]:
        return [{"slot": slot, **alert} for (slot, _), alert in self.service.notes.get("alert").items()]


def _page(html: str) -> Response:
    return HTMLResponse(html, headers=_HEADERS)

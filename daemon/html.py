"""The templates behind reports and status pages. Everything is escaped, and nothing is loaded from anywhere."""

import time
from functools import cache
from typing import Any

import jinja2

from interlock.daemon.terminal import inert

CONTENT_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value == int(value) and abs(value) < 1e9 else f"{value:.5g}"


def _interval(bounds: tuple[float, float] | None) -> str:
    return "not declared" if bounds is None else f"{bounds[0]:.7g} to {bounds[1]:.7g}"


def _utc(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(at))


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("interlock.daemon"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # Control characters and direction marks in a name could make one text look like another.
        finalize=lambda value: inert(value) if type(value) is str else value,
    )
    templates.filters |= {"number": _number, "interval": _interval, "utc": _utc}
    return templates


def render(template: str, **fields: Any) -> str:
    return _templates().get_template(template).render(content_policy=CONTENT_POLICY, **fields)

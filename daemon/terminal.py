"""Results as people read them in a terminal. Names and messages come from candidates, so they are never markup."""

import json
import sys
import textwrap
import time
from collections.abc import Iterable, Mapping, Sequence
from shutil import get_terminal_size
from typing import Any

import click

_COLOURS = {
    **dict.fromkeys(("pass", "STAGING", "PROMOTED"), "green"),
    **dict.fromkeys(("fail", "QUARANTINE"), "red"),
    **dict.fromkeys(("waived", "blocked", "RECEIVED"), "yellow"),
    **dict.fromkeys(("SHADOW", "CANARY"), "cyan"),
}
_CHECKS_SHOWN = 8


def inert(text: object) -> str:
    """One line that cannot move the cursor, set a colour or forge another line."""
    text = str(text)
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def when(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))


def _painted(word: str, width: int = 0) -> str:
    return click.style(word.ljust(width), fg=_COLOURS[word], bold=True) if word in _COLOURS else word.ljust(width)


def print_error(error: Exception) -> None:
    print("interlock:", "\n".join(map(inert, str(error).split("\n"))), file=sys.stderr)


def print_json(value: Any) -> None:
    print(json.dumps(value, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """On a terminal, the last column is cut to fit."""
    lines = [list(header), *([inert(cell) for cell in row] for row in rows)]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header) - 1)]
    room = max(20, get_terminal_size().columns - sum(widths) - 2 * len(widths)) if sys.stdout.isatty() else sys.maxsize
    click.echo(
        "\n".join(
            "  ".join(
                [*map(_painted, cells, widths, strict=True), last if len(last) <= room else last[: room - 3] + "..."]
            ).rstrip()
            for *cells, last in lines
        )
    )


def print_verdict(verdict: Mapping[str, Any], every_check: bool = False) -> None:
    """`verdict` is what `check --json` and `show --json` print."""
    click.echo(f"{_painted(verdict['state'])}  {inert(verdict['name'])}  ({verdict['id']}, {inert(verdict['slot'])})")
    for line in filter(
        None, dict.fromkeys([verdict.get("reason"), verdict.get("progress"), *verdict.get("notes", ())])
    ):
        _paragraph(line, "")
    click.echo()
    for gate in [*verdict["gates"], *verdict.get("trials", ())]:
        checks = [check for check in gate["checks"] if every_check or not check["passed"]]
        passed = sum(check["passed"] for check in gate["checks"])
        count = f"{passed} of {len(gate['checks'])} checks" if gate["checks"] else ""
        remark = "; ".join(filter(None, [count, inert(gate["note"])]))
        click.echo(f"  {gate['name']:<16} {_painted(gate['status'], 8)} {remark}".rstrip())
        for check in checks if every_check else checks[:_CHECKS_SHOWN]:
            mark = "ok" if check["passed"] else "?" if check["blocked"] else "x"
            _paragraph(f"{mark} {check['message']}", " " * 6)
        if not every_check and len(checks) > _CHECKS_SHOWN:
            click.echo(f"      and {len(checks) - _CHECKS_SHOWN} more; --all shows every check")


def _paragraph(text: str, indent: str) -> None:
    width = get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    click.echo(textwrap.fill(inert(text), width, initial_indent=indent, subsequent_indent=indent + "  "))


class Progress:
    """One line on standard error that is rewritten in place, where that is a terminal."""

    def __call__(self, step: str) -> None:
        if sys.stderr.isatty():
            print(f"\r\x1b[K{inert(step)[: get_terminal_size().columns - 1]}", end="", file=sys.stderr, flush=True)

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        self("")

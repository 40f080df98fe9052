"""`interlock doctor`."""

import sys
import time
from dataclasses import asdict
from pathlib import Path

import click

from interlock.daemon.commands import BAD_USAGE, app, config_option, json_option
from interlock.daemon.terminal import inert, print_json

_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red"}


@app.command()
@config_option
@json_option
def doctor(config: Path | None, as_json: bool) -> None:
    """Check the site: config, data, permissions, keys and disk. Also confinement and the clock. Exits 2 on a fault."""
    from interlock.daemon.doctor import examine

    findings = []
    for finding in examine(config, time.time()):
        findings.append(finding)
        if not as_json:
            level = click.style(finding.level.ljust(4), fg=_COLOURS[finding.level], bold=True)
            lines = [*finding.message.split("\n"), *([f"-> {finding.mend}"] if finding.mend else [])]
            click.echo(f"{level}  {finding.topic:<12} " + f"\n{'':19}".join(map(inert, lines)))
    if as_json:
        print_json({"findings": [asdict(finding) for finding in findings]})
    sys.exit(BAD_USAGE if any(finding.level == "fail" for finding in findings) else 0)

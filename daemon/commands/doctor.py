import time
from dataclasses import asdict

import typer

from interlock.daemon.commands import BAD_USAGE, Config, Json, app
from interlock.daemon.terminal import inert, print_json

_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red"}


@app.command()
def doctor(config: Config = None, as_json: Json = False) -> None:
    """Check config, data, permissions, confinement, keys, clock and disk. Exits 2 if something must be mended."""
    from interlock.daemon.doctor import examine

    findings = []
    for finding in examine(config, time.time()):
        findings.append(finding)
        if not as_json:
            level = typer.style(finding.level.ljust(4), fg=_COLOURS[finding.level], bold=True)
            lines = [*finding.message.split("\n"), *([f"-> {finding.mend}"] if finding.mend else [])]
            typer.echo(f"{level}  {finding.topic:<12} " + f"\n{'':19}".join(map(inert, lines)))
    if as_json:
        print_json({"findings": [asdict(finding) for finding in findings]})
    raise typer.Exit(BAD_USAGE if any(finding.level == "fail" for finding in findings) else 0)

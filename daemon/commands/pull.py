"""`interlock pull`, which runs on the machine."""

from pathlib import Path
from typing import Annotated

import typer

from interlock.daemon.commands import app


@app.command()
def pull(
    config: Annotated[Path, typer.Option("--config", "-c", help="From `interlock enroll`.")] = Path("controller.yaml"),
    once: Annotated[bool, typer.Option("--once", help="Pull once and exit.")] = False,
    revert: Annotated[bool, typer.Option("--revert", help="Go back one model, with no daemon, and hold.")] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Lift the hold of --revert, and pull once.")] = False,
) -> None:
    """On a machine: verify, self-test and install its slot's releases in current/."""
    from interlock.controller import sidecar

    raise typer.Exit(sidecar.pull(config, once, revert, resume))

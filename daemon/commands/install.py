from pathlib import Path
from typing import Annotated

import typer

from interlock.daemon.commands import app


@app.command()
def install(
    controller: Annotated[bool, typer.Option("--controller", help="For a machine that only pulls models.")] = False,
    root: Annotated[Path, typer.Option(file_okay=False, help="Install into this tree, such as an image.")] = Path("/"),
) -> None:
    """Install the systemd unit, its users, folders and keys. Run it again after an upgrade."""
    from interlock.daemon import installation

    for step in installation.install(root.resolve(), controller):
        typer.echo(step)
    if controller:
        typer.echo("next: copy the folder from `interlock enroll` to /var/lib/interlock-pull/NAME, and then run")
        typer.echo("  systemctl enable --now interlock-pull@NAME")
    else:
        typer.echo("next: put slot files in /etc/interlock/slots and holdouts in /etc/interlock/data, and then run")
        typer.echo("  interlock doctor && systemctl enable --now interlock")

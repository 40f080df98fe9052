"""`interlock install`."""

from pathlib import Path

import click

from interlock.daemon.commands import a_path, app


@app.command()
@click.option("--controller", is_flag=True, help="For a machine that only pulls models.")
@click.option("--root", type=a_path(file_okay=False), default="/", help="Install into this tree, such as an image.")
def install(controller: bool, root: Path) -> None:
    """Install the systemd unit, its users, folders and keys. Run it again after an upgrade."""
    from interlock.daemon import installation

    for step in installation.install(root.resolve(), controller):
        click.echo(step)
    if controller:
        click.echo("next: copy the folder from `interlock enroll` to /var/lib/interlock-pull/NAME, and then run")
        click.echo("  systemctl enable --now interlock-pull@NAME")
    else:
        click.echo("next: put slot files in /etc/interlock/slots and holdouts in /etc/interlock/data, and then run")
        click.echo("  interlock doctor && systemctl enable --now interlock")

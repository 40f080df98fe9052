"""`interlock pull`, which runs on the machine."""

import sys
from pathlib import Path

import click

from interlock.daemon.commands import a_path, app


@app.command()
@click.option("--config", "-c", type=a_path(), default="controller.yaml", help="From `interlock enroll`.")
@click.option("--once", is_flag=True, help="Pull once and exit.")
@click.option("--revert", is_flag=True, help="Go back one model, with no daemon, and hold.")
@click.option("--resume", is_flag=True, help="Lift the hold of --revert, and pull once.")
def pull(config: Path, once: bool, revert: bool, resume: bool) -> None:
    """On a machine: verify, self-test and install releases. They go in current/, beside the config."""
    from interlock.controller import sidecar

    sys.exit(sidecar.pull(config, once, revert, resume))

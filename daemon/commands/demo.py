"""`interlock demo`."""

import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import click

from interlock.artifacts.errors import BadConfig
from interlock.controller.durable import is_there
from interlock.daemon.commands import a_path, app


@app.command()
@click.argument(
    "name",
    type=click.Choice(["fusion", "breeder", "burner", "arm"], case_sensitive=False),
    default="fusion",
    help="The default, fusion, is both the breeder and the burner.",
)
@click.option("--keep", type=a_path(file_okay=False), help="Run in this new folder, and keep it.")
@click.option("--serve", is_flag=True, help="Then leave the daemon running until Ctrl-C.")
@click.option("--port", type=click.IntRange(1, 65535), help="On loopback. Default: any free one.")
def demo(name: str, keep: Path | None, serve: bool, port: int | None) -> None:
    """Run the whole lifecycle on a simulated example. Exits 1 if an outcome is not the expected one."""
    if keep and is_there(keep) and any(keep.iterdir()):
        raise BadConfig(f"--keep: {keep} is not empty; name a new folder")
    if port and name == "arm":
        raise BadConfig("--port is for the fusion machines; the arm takes any free port")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack:
        folder = (keep or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="interlock-demo-")))).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        if name == "arm":
            _arm(folder, serve)
        else:
            from interlock.examples.fusion.story import run

            run(folder, ("breeder", "burner") if name == "fusion" else (name,), port, serve)
    if keep:
        click.echo(f"The site is kept in {keep}. `interlock status` and `interlock run` work there.")


def _arm(folder: Path, serve: bool) -> None:
    from interlock.examples.arm import run
    from interlock.examples.harness import Daemon

    if code := run(folder):
        sys.exit(code)
    if serve:
        with Daemon(folder) as daemon:
            daemon.serve()

"""`interlock demo`."""

import signal
import tempfile
from contextlib import ExitStack
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from interlock.artifacts.errors import BadConfig
from interlock.daemon.commands import app


class Example(StrEnum):
    FUSION = "fusion"
    BREEDER = "breeder"
    BURNER = "burner"
    ARM = "arm"


@app.command()
def demo(
    name: Annotated[Example, typer.Argument(case_sensitive=False, help="fusion is both machines.")] = Example.FUSION,
    keep: Annotated[Path | None, typer.Option(file_okay=False, help="Run in this new folder, and keep it.")] = None,
    serve: Annotated[bool, typer.Option("--serve", help="Then leave the daemon running until Ctrl-C.")] = False,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="On loopback. Default: any free one.")] = None,
) -> None:
    """Run the whole lifecycle on a simulated example. Exits 1 if an outcome is not the expected one."""
    if keep and keep.exists() and any(keep.iterdir()):
        raise BadConfig(f"--keep: {keep} is not empty; name a new folder")
    if port and name is Example.ARM:
        raise BadConfig("--port is for the fusion machines; the arm takes any free port")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack:
        folder = (keep or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="interlock-demo-")))).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        if name is Example.ARM:
            _arm(folder, serve)
        else:
            from interlock.examples.fusion.story import run

            run(folder, ("breeder", "burner") if name is Example.FUSION else (name.value,), port, serve)
    if keep:
        typer.echo(f"The site is kept in {keep}. `interlock status` and `interlock run` work there.")


def _arm(folder: Path, serve: bool) -> None:
    from interlock.examples.arm import run
    from interlock.examples.harness import Daemon

    if code := run(folder):
        raise typer.Exit(code)
    if serve:
        with Daemon(folder) as daemon:
            daemon.serve()

"""The author's rehearsal: the gates alone, with no daemon and no state."""

import os
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from interlock.daemon.commands import AllChecks, Json, app, exit_for
from interlock.daemon.terminal import Progress, print_json, print_verdict


@app.command()
def check(
    slot: Annotated[Path, typer.Argument(metavar="SLOT.yaml")],
    candidate: Annotated[Path, typer.Argument(exists=True, help="A folder, an archive or a model file.")],
    incumbent: Annotated[Path | None, typer.Option(exists=True, help="A candidate to compare with.")] = None,
    as_json: Json = False,
    every_check: AllChecks = False,
) -> None:
    """Run the gates on a candidate, with no daemon and no record."""
    from interlock.artifacts.confine.client import warm_up

    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as in the daemon's workers: on small products, threads only spin
    warm_up(candidate, incumbent or candidate)  # torch loads on another core, while the gates and tables load here
    from interlock.daemon.rehearsal import rehearse

    with tempfile.TemporaryDirectory(prefix="interlock-") as scratch, Progress() as progress:
        verdict = rehearse(slot, candidate, incumbent, Path(scratch), progress)
    print_json(verdict) if as_json else print_verdict(verdict, every_check)
    raise exit_for(verdict["status"])

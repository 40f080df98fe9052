"""The author's rehearsal: the gates alone, with no daemon and no state."""

import os
import tempfile
from pathlib import Path

import click

from interlock.daemon.commands import (
    a_path,
    all_checks_option,
    app,
    candidate_argument,
    exit_for,
    json_option,
    slot_file_argument,
)
from interlock.daemon.terminal import Progress, print_json, print_verdict


@app.command()
@slot_file_argument
@candidate_argument
@click.option("--incumbent", type=a_path(exists=True), help="A candidate to compare with.")
@json_option
@all_checks_option
def check(slot: Path, candidate: Path, incumbent: Path | None, as_json: bool, every_check: bool) -> None:
    """Run the gates on a candidate, with no daemon and no record."""
    from interlock.artifacts.confine.client import warm_up

    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as in the daemon's workers: on small products, threads only spin
    warm_up(candidate, incumbent or candidate)  # torch loads on another core, while the gates and tables load here
    from interlock.daemon.rehearsal import rehearse

    with tempfile.TemporaryDirectory(prefix="interlock-") as scratch, Progress() as progress:
        verdict = rehearse(slot, candidate, incumbent, Path(scratch), progress)
    print_json(verdict) if as_json else print_verdict(verdict, every_check)
    exit_for(verdict["status"])

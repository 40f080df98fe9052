"""`interlock guard`."""

import shlex
import tempfile
from pathlib import Path

import click

from interlock.daemon.commands import a_path, app, candidate_argument, json_option, slot_file_argument
from interlock.daemon.terminal import inert, print_json, print_table

_OFTEN = 0.05


@app.command()
@slot_file_argument
@candidate_argument
@click.option("--out", type=a_path(), required=True, metavar="DIR", help="The new candidate's folder.")
@json_option
def guard(slot: Path, candidate: Path, out: Path, as_json: bool) -> None:
    """Add a clamp, abstention and calibration to a plain model. The result is a new candidate."""
    from interlock.daemon.guarding import guard_candidate

    with tempfile.TemporaryDirectory(prefix="interlock-") as scratch:
        fitted = guard_candidate(slot, candidate, out, Path(scratch))
    added, table = fitted.guard, fitted.table
    if as_json:
        clamped = {name: {"table": rows, "range": wide} for name, (rows, wide) in fitted.clamped.items()}
        figures = {"table": table, "clamped": clamped, "abstains": fitted.abstains, "temperature": added.temperature}
        return print_json({"out": str(out), **figures, "notes": fitted.notes})
    click.echo(inert(f"Wrote {out}."))
    if fitted.clamped:
        print_table(
            ("  THE CLAMP ACTS ON", f"IN {table}", "OVER THE WHOLE RANGE"),
            ((f"  {name}", f"{rows:.2%}", f"{wide:.2%}") for name, (rows, wide) in fitted.clamped.items()),
        )
    places = "outside the regime and far from the training rows" if added.neighbourhoods else "outside the regime"
    click.echo(f"It abstains {places}: inside the regime, on {fitted.abstains:.1%} of {table}.")
    if added.sigma:
        click.echo(f"Its {'own sigma is rescaled' if added.sigma.own else 'sigma is fitted'} to its errors on {table}.")
    if added.temperature:
        click.echo(f"Its scores are divided by a temperature of {added.temperature:.3g}, fitted on {table}.")
    often = [name for name, (rows, _) in fitted.clamped.items() if rows > _OFTEN]
    notes = [f"the clamp often decides {', '.join(often[:8])}; the model may want retraining"] * bool(often)
    for note in [*fitted.notes, *notes]:
        click.secho(inert(f"Note: {note}."), fg="yellow")
    click.echo(inert(f"Then: interlock check {shlex.join([str(slot), str(out)])}"))
    return None

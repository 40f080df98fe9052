"""One module per group of commands. Each imports what it needs when it runs, so that `--help` stays quick."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(
    help="Gate, shadow and sign control models before a machine may run them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Json = Annotated[bool, typer.Option("--json", help="Print JSON for programs.")]
Config = Annotated[
    Path | None,
    typer.Option("--config", "-c", help="Site file. Default: ./interlock.yaml, then /etc/interlock/interlock.yaml."),
]
AllChecks = Annotated[bool, typer.Option("--all", help="Print the checks that passed too.")]
CandidateId = Annotated[str, typer.Argument(metavar="ID", help="A candidate's id, the start of it, or its name.")]
SlotName = Annotated[str, typer.Argument(metavar="SLOT")]

REFUSED = 1
BAD_USAGE = 2


def exit_for(status: str) -> typer.Exit:
    """A verdict that could not be reached is the environment's fault, and no refusal on the merits."""
    return typer.Exit({"pass": 0, "fail": REFUSED}.get(status, BAD_USAGE))

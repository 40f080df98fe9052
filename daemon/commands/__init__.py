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

REFUSED = 1
BAD_USAGE = 2

"""Commands that print what the YAML files may hold."""

from enum import StrEnum
from typing import Annotated

import typer

from interlock.daemon.commands import app


class Kind(StrEnum):
    SITE = "site"
    SLOT = "slot"
    PROFILE = "profile"
    CANDIDATE = "candidate"


@app.command()
def schema(kind: Annotated[Kind, typer.Argument(case_sensitive=False)]) -> None:
    """Print the JSON Schema of a YAML file, so that an editor can complete it."""
    from interlock.daemon.schemas import json_schema

    typer.echo(json_schema(kind), nl=False)


@app.command()
def profile() -> None:
    """Print the standard profile: every setting that a slot gets unless it says otherwise."""
    from interlock.daemon.schemas import standard_profile

    typer.echo(standard_profile(), nl=False)

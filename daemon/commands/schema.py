"""Commands that print what the YAML files may hold."""

import click

from interlock.daemon.commands import app


@app.command()
@click.argument("kind", type=click.Choice(["site", "slot", "profile", "candidate"], case_sensitive=False))
def schema(kind: str) -> None:
    """Print the JSON Schema of a YAML file, for an editor."""
    from interlock.daemon.schemas import json_schema

    click.echo(json_schema(kind), nl=False)


@app.command()
def profile() -> None:
    """Print the standard profile. It holds every setting that a slot gets unless it says otherwise."""
    from interlock.daemon.schemas import standard_profile

    click.echo(standard_profile(), nl=False)

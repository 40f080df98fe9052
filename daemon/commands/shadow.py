"""`interlock shadow feed`."""

from pathlib import Path
from typing import Annotated

import typer

from interlock.daemon.commands import Config, SlotName, app

shadow = typer.Typer(help="Give recorded traffic to a slot's shadow.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(shadow, name="shadow")


@shadow.command()
def feed(
    slot: SlotName,
    table: Annotated[Path, typer.Argument(help="CSV, Parquet or NPZ.")],
    config: Config = None,
) -> None:
    """Send a table as traffic: the inputs, `acted_<output>`, and `<output>` where it was measured."""
    from interlock.daemon.feed import feed_table
    from interlock.daemon.site import load_site

    print(feed_table(load_site(config), slot, table))

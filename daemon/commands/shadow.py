"""`interlock shadow feed`."""

from pathlib import Path

import click

from interlock.daemon.commands import a_path, app, config_option, slot_argument


@app.group()
def shadow() -> None:
    """Give recorded traffic to a slot's shadow."""


@shadow.command()
@slot_argument
@click.argument("table", type=a_path(), help="CSV, Parquet or NPZ.")
@config_option
def feed(slot: str, table: Path, config: Path | None) -> None:
    """Send a table as traffic. It holds the inputs, `acted_<output>`, and `<output>` where it was measured."""
    from interlock.daemon.feed import feed_table
    from interlock.daemon.site import load_site

    print(feed_table(load_site(config), slot, table))

"""Commands that check, copy and restore the state folder. They work while the daemon is down."""

import getpass
import sys
import tempfile
from pathlib import Path

import click

from interlock.artifacts.errors import BadConfig
from interlock.daemon.commands import REFUSED, a_path, app, config_option, id_argument, json_option
from interlock.daemon.terminal import Progress, inert, print_json


@app.command()
@config_option
@json_option
def audit(config: Path | None, as_json: bool) -> None:
    """Verify the ledger and every stored file. The hash chain is held to the head that each release signed."""
    from interlock.artifacts.keys import keys_folder
    from interlock.daemon import audit
    from interlock.daemon.site import load_site
    from interlock.daemon.state import StateFolder

    site = load_site(config)
    result = audit.audit(StateFolder(site.state), keys_folder(site.keys, site.state))
    if as_json:
        print_json(vars(result))
    else:
        whole = f"{result.records} records and {result.files} files are whole; signed through {result.signed_through}"
        for line in [*(result.problems or [whole]), *(f"not checked: {each}" for each in result.unchecked)]:
            click.echo(inert(line))
    sys.exit(REFUSED if result.problems else 0)


@app.command()
@id_argument
@config_option
@json_option
def replay(candidate: str, config: Path | None, as_json: bool) -> None:
    """Derive a verdict again from stored bytes. Exits 1 if anything differs."""
    from interlock.daemon import replay
    from interlock.daemon.commands.inspect import open_state
    from interlock.daemon.site import load_site

    _, reader = open_state(config)
    with tempfile.TemporaryDirectory(prefix="interlock-") as scratch, Progress() as progress:
        result = replay.replay(load_site(config), reader, reader.find(candidate), Path(scratch), progress)
    if as_json:
        print_json(result)
    else:
        lines = [f"{name} was {old}, and is now {new}" for name, (old, new) in result["changed_tools"].items()]
        outcome = "the same" if result["same"] else "DIFFERENT"
        click.echo(f"{result['id']}: {outcome} (recorded {result['recorded']}, replayed {result['replayed']})")
        for line in [*result["differences"], *lines]:
            click.echo(f"  {inert(line)}")
    sys.exit(0 if result["same"] else REFUSED)


@app.command()
@click.argument("folder", type=a_path(), help="A new or empty folder.")
@config_option
def backup(folder: Path, config: Path | None) -> None:
    """Copy the state, with its holdouts and any keys in it. The daemon can keep running."""
    from interlock.daemon.backup import back_up
    from interlock.daemon.site import load_site
    from interlock.daemon.state import StateFolder

    site = load_site(config)
    for name, place in (("inbox", site.inbox), ("state folder", site.state)):
        if folder.resolve().is_relative_to(place.resolve()):
            raise BadConfig(f"{folder} is in the {name}; a backup holds the holdouts, and needs a place of its own")
    records = back_up(StateFolder(site.state), folder)
    click.echo(f"{folder} holds {records} records, and passes its audit")


@app.command()
@click.argument("folder", type=a_path(exists=True, file_okay=False))
@config_option
def restore(folder: Path, config: Path | None) -> None:
    """Fill an empty state folder from a backup. Nothing is published until each slot is resumed."""
    from interlock.daemon import backup
    from interlock.daemon.site import load_site
    from interlock.daemon.state import StateFolder

    slots = backup.restore(folder, StateFolder(load_site(config).state), getpass.getuser())
    click.echo("Restored. Start the daemon, repeat any rollback or revocation made since the backup, and then run:")
    for slot in slots:
        click.echo(f"  interlock resume {slot} --reason ...")

"""One module per group of commands. Each imports what it needs when it runs, so that every command starts quickly."""

import sys
from functools import partial
from pathlib import Path
from typing import NoReturn

import click

REFUSED = 1
BAD_USAGE = 2


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="interlock", message="%(prog)s %(version)s")
def app() -> None:
    """Gate, shadow and sign control models before a machine may run them.

    Exit codes: 0 passed or done, 1 refused on the merits, 2 bad usage, config or environment.
    """


# Whoever opens a path says why it cannot be read, and what to do about it.
a_path = partial(click.Path, path_type=Path, readable=False)

config_option = click.option(
    "--config", "-c", type=a_path(), help="Site file. Default: ./interlock.yaml, then /etc/interlock/interlock.yaml."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON for programs.")
all_checks_option = click.option("--all", "every_check", is_flag=True, help="Print the checks that passed too.")
reason_option = click.option("--reason", required=True, help="Why. It goes in the ledger.")
id_argument = click.argument("candidate", metavar="ID", help="A candidate's id, the start of it, or its name.")
slot_argument = click.argument("slot")
slot_file_argument = click.argument("slot", type=a_path(), metavar="SLOT.yaml")
candidate_argument = click.argument("candidate", type=a_path(exists=True), help="A folder, an archive or a model file.")


def exit_for(status: str) -> NoReturn:
    """A verdict that could not be reached is the environment's fault, and no refusal on the merits."""
    sys.exit({"pass": 0, "fail": REFUSED}.get(status, BAD_USAGE))

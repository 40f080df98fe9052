"""The `interlock` command: loads the commands, and turns our errors into messages and exit codes."""

import importlib
import pkgutil
import signal
import sys

import click

from interlock.artifacts.errors import BadCandidate, InterlockError, Refused
from interlock.daemon import commands
from interlock.daemon.terminal import print_error


def load_commands() -> click.Group:
    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}")
    return commands.app


def main() -> None:
    try:
        load_commands().main(prog_name="interlock", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(commands.BAD_USAGE)
    except click.Abort:  # Click's own code for an interrupt is 1, which here means a refusal
        sys.exit(128 + signal.SIGINT)
    except (InterlockError, OSError) as error:
        print_error(error)
        sys.exit(commands.REFUSED if isinstance(error, BadCandidate | Refused) else commands.BAD_USAGE)

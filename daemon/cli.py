"""The `interlock` command: loads the commands, and turns our errors into messages and exit codes."""

import importlib
import pkgutil
import sys

from interlock.artifacts.errors import BadCandidate, InterlockError, Refused
from interlock.daemon import commands
from interlock.daemon.terminal import print_error


@commands.app.callback()
def _group() -> None:
    """Exit codes: 0 passed or done, 1 refused on the merits, 2 bad usage, config or environment."""


def main() -> None:
    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}")
    try:
        commands.app(prog_name="interlock")
    except (InterlockError, OSError) as error:
        print_error(error)
        sys.exit(commands.REFUSED if isinstance(error, BadCandidate | Refused) else commands.BAD_USAGE)

"""`interlock run`."""

import sys
from pathlib import Path

from interlock.daemon.commands import app, config_option
from interlock.daemon.terminal import print_error

EX_CONFIG = 78


@app.command()
@config_option
def run(config: Path | None) -> None:
    """Run the daemon in the foreground. Exits 78 on a bad config."""
    from interlock.artifacts.errors import BadConfig
    from interlock.daemon import process
    from interlock.daemon.locate import find_site

    try:
        process.run(find_site(config))
    except BadConfig as error:
        print_error(error)
        sys.exit(EX_CONFIG)

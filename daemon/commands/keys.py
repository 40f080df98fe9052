"""`interlock rotate-keys`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from interlock.daemon.commands import Config, app


@app.command("rotate-keys")
def rotate_keys(
    config: Config = None,
    root_key: Annotated[Path | None, typer.Option(help="The root key, if it is kept offline.")] = None,
    replace_root: Annotated[
        bool, typer.Option("--replace-root", help="Replace the root key too, in its file.")
    ] = False,
    folder: Annotated[Path | None, typer.Option(help="The folder of signing.json. Default: the site's.")] = None,
) -> None:
    """Replace the key that signs releases. Controllers follow by themselves."""
    from interlock.artifacts import keys
    from interlock.daemon.site import load_site

    if folder is None:
        site = load_site(config)
        folder = keys.keys_folder(site.keys, site.state)
    root = keys.rotate_keys(folder, time.time(), root_key, replace_root).root
    print(f"Root version {root.version} is valid until {root.expires:%Y-%m-%d}. Back up {folder / keys.SIGNING_FILE}.")
    print("The daemon signs with the new key at its next renewal; restart it if systemd passes it the key.")

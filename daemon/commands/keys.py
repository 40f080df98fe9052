"""`interlock rotate-keys`."""

import time
from pathlib import Path

import click

from interlock.daemon.commands import a_path, app, config_option


@app.command()
@config_option
@click.option("--root-key", type=a_path(), help="The root key, if it is kept offline.")
@click.option("--replace-root", is_flag=True, help="Replace the root key too, in its file.")
@click.option("--folder", type=a_path(), help="The folder of signing.json. Default: the site's.")
def rotate_keys(config: Path | None, root_key: Path | None, replace_root: bool, folder: Path | None) -> None:
    """Replace the key that signs releases. Controllers follow by themselves."""
    from interlock.artifacts import keys
    from interlock.daemon.site import load_site

    if folder is None:
        site = load_site(config)
        folder = keys.keys_folder(site.keys, site.state)
    root = keys.rotate_keys(folder, time.time(), root_key, replace_root).root
    print(f"Root version {root.version} is valid until {root.expires:%Y-%m-%d}. Back up {folder / keys.SIGNING_FILE}.")
    print("The daemon signs with the new key at its next renewal; restart it if systemd passes it the key.")

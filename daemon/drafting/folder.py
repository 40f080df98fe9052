"""Writes a drafted slot, and the site around it if there is none. Nothing that exists is overwritten."""

import time
from pathlib import Path

from interlock import configs
from interlock.artifacts.dataset import Dataset
from interlock.artifacts.errors import BadConfig
from interlock.artifacts.keys import has_keys, keys_folder, make_keys
from interlock.controller.durable import is_there
from interlock.daemon.drafting.draft import Draft, slot_text
from interlock.daemon.schemas import write_schemas
from interlock.daemon.site import load_site
from interlock.daemon.state import StateFolder
from interlock.gates.policy import load_slot


def write_site(folder: Path, name: str, draft: Draft) -> Path:
    """Gives the slot's file."""
    files = {**draft.files, f"slots/{name}.yaml": slot_text(name, draft).encode()}
    for path, content in reversed(files.items()):
        if is_there(folder / path) and (folder / path).read_bytes() != content:
            raise BadConfig(f"{folder / path} exists; give the slot another --name, or use another folder")
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).touch(0o600 if "-holdout." in path else 0o666)
        (folder / path).write_bytes(content)
    write_schemas(folder / "schemas")
    config = folder / "interlock.yaml"
    if not is_there(config):
        config.write_bytes(Path(configs.__file__).with_name("interlock.yaml").read_bytes())
    site = load_site(config)
    (site.inbox / name).mkdir(parents=True, exist_ok=True)
    if not is_there(site.state) and not has_keys(keys := keys_folder(site.keys, site.state)):
        StateFolder(site.state).create()
        make_keys(keys, time.time())
    return folder / "slots" / f"{name}.yaml"


def problems(slot_file: Path) -> list[str]:
    """What would keep a slot with nothing left to fill in from judging a candidate."""
    try:
        return Dataset(load_slot(slot_file)).review()
    except BadConfig as error:
        return str(error).splitlines()

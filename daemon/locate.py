"""Finds the site file and the state folder."""

from pathlib import Path

from interlock.artifacts.errors import BadConfig
from interlock.artifacts.yamltext import read_yaml
from interlock.controller.durable import is_there
from interlock.daemon.state import StateFolder

DEFAULT_PATHS = (Path("interlock.yaml"), Path("/etc/interlock/interlock.yaml"))


def find_site(path: Path | None) -> Path:
    found = path or next((each for each in DEFAULT_PATHS if is_there(each)), None)
    if found is None:
        places = " or ".join(map(str, DEFAULT_PATHS))
        raise BadConfig(f"there is no {places}; name the site file with -c, or make one with `interlock init`")
    return found


def find_state(path: Path | None) -> StateFolder:
    """Reads only the `state` key, so that `status` and `rollback` still work after a bad edit of another."""
    site = find_site(path)
    state = read_yaml(site)[0].get("state")
    if not isinstance(state, str):
        raise BadConfig(f"{site}: state: is needed, and must name a folder")
    return StateFolder(site.absolute().parent / state)

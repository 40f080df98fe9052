"""Puts the units, users, folders and keys of a deployed site in place. Running it again changes no site's own file."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from importlib.resources import as_file, files
from pathlib import Path
from shutil import copyfile

from interlock.artifacts.errors import BadEnvironment
from interlock.artifacts.keys import has_keys, make_keys
from interlock.controller.durable import is_there, write_atomically
from interlock.daemon.state import StateFolder

SITE = Path("etc/interlock")
STATE = Path("var/lib/interlock")
MONITORING = Path("usr/local/share/interlock")
COMMAND = Path("usr/local/bin/interlock")

_SHIPPED_BIN = "/opt/interlock/bin"
_HIDDEN_FROM_UNITS = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")


def install(root: Path, controller: bool) -> Iterator[str]:
    """Yields what was done. A `root` other than / is an image or a package being built, and is not started."""
    live, program = root == Path("/"), Path(sys.executable).with_name("interlock")
    if os.geteuid() != 0:
        raise BadEnvironment("installing needs root; run it with sudo")
    if live:
        _require_reachable(program)
    name, unit = ("interlock-pull", "interlock-pull@.service") if controller else ("interlock", "interlock.service")
    users, folders = (root / "etc" / f"{kind}.d" / f"{name}.conf" for kind in ("sysusers", "tmpfiles"))
    quoted = str(program.parent).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    umask = os.umask(0o022)
    try:
        for path, text in {
            root / "etc/systemd/system" / unit: _shipped(unit).replace(_SHIPPED_BIN, quoted),
            users: _shipped(f"{name}.sysusers"),
            folders: _shipped(f"{name}.tmpfiles"),
        }.items():
            write_atomically(path, text.encode())
            yield f"wrote {path}"
        elsewhere = [] if live else [f"--root={root}"]
        _run("systemd-sysusers", *elsewhere, users.name)
        _run("systemd-tmpfiles", *elsewhere, "--create", folders.name)
        yield "made the users, groups and folders"
        if not os.path.lexists(link := root / COMMAND):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(program)
        if not controller:
            yield from _install_site(root)
    finally:
        os.umask(umask)
    if live and Path("/run/systemd/system").is_dir():
        _run("systemctl", "daemon-reload")


def _install_site(root: Path) -> Iterator[str]:
    if not is_there(config := root / SITE / "interlock.yaml"):
        write_atomically(config, _shipped("interlock.yaml").encode())
        yield f"wrote {config}"
    if not has_keys(keys := root / SITE / "keys"):
        if is_there(StateFolder(root / STATE).ledger):
            raise BadEnvironment(f"this site has run before, so new keys would cut off its controllers; restore {keys}")
        make_keys(keys, time.time())
        yield f"made keys in {keys}; back them up, and keep root.pem offline"
    with as_file(files("interlock.configs").joinpath("prometheus")) as prometheus:
        for source in (*prometheus.rglob("*.*"), *prometheus.with_name("grafana").rglob("*.*")):
            if source.suffix in (".yml", ".json"):
                target = root / MONITORING / source.relative_to(prometheus.parent)
                target.parent.mkdir(parents=True, exist_ok=True)
                copyfile(source, target)
    yield f"wrote the files for Prometheus and Grafana to {root / MONITORING}"


def _require_reachable(program: Path) -> None:
    for path in (program, Path(sys.base_prefix), Path(sys.executable).resolve(), Path(__file__).resolve()):
        hidden = any(path.is_relative_to(folder) for folder in _HIDDEN_FROM_UNITS)
        if hidden or not all(each.stat().st_mode & 0o005 for each in (path, *path.parents)):
            raise BadEnvironment(
                f"the service could not reach {path}; with umask 022, install Interlock on a Python that lies outside "
                "any home folder: python3.14 -m venv /opt/interlock"
            )


def _shipped(name: str) -> str:
    return files("interlock.systemd").joinpath(name).read_text(encoding="utf-8")


def _run(*command: str) -> None:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise BadEnvironment(f"{command[0]} failed: {done.stderr.strip()}")

"""Limits the files that this process and its descendants can open."""

import os
import site
import stat
import struct
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from interlock.artifacts.confine.libc import call

SCOPES_SIGNALS = 6

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _REMOVE_DIR, _REMOVE_FILE = (1 << bit for bit in range(6))
_MAKE_DIR, _MAKE_FILE, _REFER, _TRUNCATE = 1 << 7, 1 << 8, 1 << 13, 1 << 14
_ON_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_READ = _EXECUTE | _READ_FILE | _READ_DIR
# No links, FIFOs or devices: whatever the parent later opens in the folder is a plain file of the child's.
_WRITE = _READ | _ON_FILES | _REMOVE_DIR | _REMOVE_FILE | _MAKE_DIR | _MAKE_FILE | _REFER

_SYSTEM = (
    "/bin",
    "/usr/bin",
    "/lib64",
    "/usr/lib64",
    "/usr/lib/locale",
    "/usr/share/zoneinfo",
    "/etc/ld.so.cache",
    "/dev/urandom",
    "/dev/zero",
    "/proc/cpuinfo",
    "/proc/meminfo",
    "/sys/devices/system/cpu",
)


def version() -> int:
    """Raises OSError where the kernel has no Landlock."""
    return call("syscall", _CREATE_RULESET, 0, 0, 1)


def restrict(abi: int, writable: Path, readable: Iterable[Path], private: Collection[Path]) -> None:
    """Nothing under `private` can be read, unless it is under `writable` or `readable` as well."""
    handled = (1 << {1: 13, 2: 14, 3: 15, 4: 15}.get(abi, 16)) - 1
    attributes = struct.pack("QQQ", handled, 3 if abi >= 4 else 0, 3 if abi >= SCOPES_SIGNALS else 0)
    ruleset = call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)

    def allow(path: Path, rights: int) -> None:
        descriptor = os.open(path, os.O_PATH)
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            rights &= _ON_FILES
        call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", rights & handled, descriptor), 0)
        os.close(descriptor)

    allow(writable, _WRITE)
    allow(Path(os.devnull), _ON_FILES)
    for path in readable:
        allow(path, _READ)
    hidden = {path.resolve() for path in private}
    above = {parent for path in hidden for parent in path.parents}
    for path, rights in _installation():
        with suppress(FileNotFoundError, PermissionError):
            path = path.resolve()
            if path in above:
                allow(path, _READ_DIR)  # imports list a folder before they open a file in it
            for part in _without(path, hidden, above) if rights == _READ else [path]:
                allow(part, rights)
    call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _installation() -> Iterator[tuple[Path, int]]:
    """Python, its packages and the system's libraries. Never a whole prefix, home or checkout, where sites live."""
    multiarch = f"{os.uname().machine}-linux-gnu"
    trees = [*_SYSTEM, f"/lib/{multiarch}", f"/usr/lib/{multiarch}", sysconfig.get_path("stdlib"), sys.executable]
    trees += [*site.getsitepackages(), f"{sys.prefix}/pyvenv.cfg", sysconfig.get_config_var("DESTSHARED") or os.devnull]
    trees += [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    yield from ((Path(tree), _READ) for tree in trees)
    for folder in {Path(sys.base_prefix, "lib"), Path(sys.prefix, "lib"), Path("/lib"), Path("/usr/lib")}:
        yield from ((library, _READ) for library in folder.glob("*.so*") if library.is_file())
    for entry in (Path(entry) for entry in sys.path if Path(entry).is_absolute() and entry not in trees):
        if holds_packages(entry):  # a layered environment, added by a .pth file
            yield entry, _READ
        elif entry.is_dir():
            yield from _sources(entry, entry.glob("*.py"))
            for package in entry.glob("*/__init__.py"):
                yield from _sources(entry, package.parent.rglob("*.py"))
    for name in ("artifacts", "controller", "examples", "gates"):
        spec = find_spec(f"interlock.{name}")
        for location in map(Path, (spec and spec.submodule_search_locations) or ()):
            yield from _sources(location, location.rglob("*.py"))


def holds_packages(folder: Path) -> bool:
    """Packages are installed here. Any other folder on the path is somebody's checkout."""
    return any(folder.glob("*.dist-info/RECORD"))


def _sources(folder: Path, files: Iterable[Path]) -> Iterator[tuple[Path, int]]:
    """A checkout may hold a site, so only its source files are opened up."""
    yield folder, _READ_DIR
    yield from ((file, _READ) for file in files if not file.is_symlink())


def _without(path: Path, hidden: Collection[Path], above: Collection[Path]) -> Iterator[Path]:
    """Landlock can only allow, so a tree that holds something hidden is allowed piece by piece."""
    if path in hidden or path.is_symlink():
        return
    if path not in above:
        yield path
        return
    for entry in path.iterdir():
        yield from _without(entry, hidden, above)

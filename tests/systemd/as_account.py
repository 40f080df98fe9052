"""Runs a command as another account: as_account.py UID GID[,GID...] UNIT|- COMMAND...

With a unit, it also takes on that unit's umask and system-call filter, built with libseccomp as systemd builds it.
"""

import ctypes
import errno
import os
import subprocess
import sys
from pathlib import Path

ALLOW, ERRNO = 0x7FFF0000, 0x00050000
CLONE_NEWNS, MS_BIND, MS_REC, MS_PRIVATE = 0x20000, 0x1000, 0x4000, 0x40000
libc = ctypes.CDLL(None, use_errno=True)


def settings(unit, key):
    lines = Path(unit).read_text().splitlines()
    return [line.partition("=")[2] for line in lines if line.startswith(f"{key}=")]


def allowed_calls(unit):
    listing = subprocess.run(["systemd-analyze", "syscall-filter"], capture_output=True, text=True, check=True).stdout
    groups = {}
    for block in listing.split("\n\n"):
        words = [line.strip() for line in block.splitlines() if line.strip() and not line.strip().startswith("#")]
        if words:
            groups[words[0]] = words[1:]

    def expand(names):
        return {call for name in names for call in (expand(groups[name]) if name[0] == "@" else [name])}

    calls = expand(["@default"])
    for line in settings(unit, "SystemCallFilter"):
        calls = calls - expand(line[1:].split()) if line[0] == "~" else calls | expand(line.split())
    return calls


def load_filter(calls, error):
    seccomp = ctypes.CDLL("libseccomp.so.2")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(seccomp.seccomp_init(ERRNO | error))
    for call in calls:
        if (number := seccomp.seccomp_syscall_resolve_name(call.encode())) >= 0:
            assert seccomp.seccomp_rule_add(context, ctypes.c_uint32(ALLOW), number, 0) == 0
    assert seccomp.seccomp_load(context) == 0  # this also sets no_new_privs


def mount(source, target, kind, flags):
    if libc.mount(os.fsencode(source), os.fsencode(target), kind, flags, b"mode=755" if kind else None):
        raise OSError(ctypes.get_errno(), f"cannot mount on {target}")


def show_python():
    """Python or the checkout may lie in root's home. In a private mount namespace, that holds just those two."""
    named = [Path(sys.prefix), Path(sys.base_prefix), Path(__file__).parents[2]]
    needed = sorted({*named, *(path.resolve() for path in named)})  # a link to Python may lie there too
    assert libc.unshare(CLONE_NEWNS) == 0
    mount("none", "/", None, MS_REC | MS_PRIVATE)
    held = {path: os.open(path, os.O_PATH) for path in needed}
    for path, descriptor in held.items():
        closed = [above for above in reversed(path.parents) if above.exists() and not above.stat().st_mode & 1]
        if closed:
            mount("tmpfs", closed[0], b"tmpfs", 0)
        if not path.exists():
            path.mkdir(parents=True)
            mount(f"/proc/self/fd/{descriptor}", path, None, MS_BIND | MS_REC)


def main(uid, gids, unit, *command):
    calls = None if unit == "-" else allowed_calls(unit)
    os.umask(0o022)
    show_python()
    groups = [int(gid) for gid in gids.split(",")]
    os.setgroups(groups)
    os.setgid(groups[0])
    os.setuid(int(uid))
    os.chdir("/")
    if calls:
        os.umask(int(settings(unit, "UMask")[0], 8))
        load_filter(calls, getattr(errno, settings(unit, "SystemCallErrorNumber")[0]))
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])

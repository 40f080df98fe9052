"""System calls that Python does not wrap."""

import ctypes
import os
import struct

PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
PR_SET_SECCOMP = 22
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38

_PIDFD_OPEN = 434
_CAPABILITY_VERSION_3 = 0x20080522
_CAP_DAC_READ_SEARCH = 1 << 2

_libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: object) -> int:
    """Integers are passed at full width, since `syscall` and `prctl` are variadic."""
    result: int = getattr(_libc, function)(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def prctl(option: int, first: object, second: object = 0) -> None:
    call("prctl", option, first, second, 0, 0)


def pidfd_open(pid: int) -> int:
    """Portable builds of Python, such as uv's, lack `os.pidfd_open`."""
    return call("syscall", _PIDFD_OPEN, pid, 0)


def drop_capabilities() -> None:
    """Root keeps only the right to read, which Landlock bounds: its Python may lie in another user's home."""
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION_3, 0))
    held = ctypes.create_string_buffer(24)
    call("capget", header, held)
    if any(held.raw):
        kept = struct.unpack_from("I", held)[0] & _CAP_DAC_READ_SEARCH
        call("capset", header, struct.pack("6I", kept, kept, 0, 0, 0, 0))

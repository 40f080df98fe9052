"""A disk that fails, or loses power, at a chosen system call.

Work runs in a forked child, under a seccomp filter that stops it at every call that changes a file, SQLite's included.
The parent lets the call go on, fails it or kills the child, and keeps count of what has been synced.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import select
import shutil
import signal
import socket
import stat
import struct
import traceback
import warnings
from pathlib import Path

import pytest

from interlock.artifacts.confine.libc import pidfd_open

needs_x86 = pytest.mark.skipif(os.uname().machine != "x86_64", reason="the system calls are numbered for x86_64")

KILL = -1
# By number: which argument is the descriptor (or the folder of the path), and which is the path.
_GROWS = {1: (0, None), 18: (0, None), 20: (0, None), 40: (0, None), 285: (0, None), 326: (2, None)}  # the writes
_GROWS |= {257: (0, 1), 83: (None, 0), 258: (0, 1), 82: (None, 1), 264: (2, 3), 316: (2, 3)}  # creat, mkdir, rename
_GROWS |= {86: (None, 1), 265: (2, 3), 88: (None, 1), 266: (1, 2)}  # link, symlink
_SHRINKS = {77: (0, None), 84: (None, 0), 87: (None, 0), 263: (0, 1)}  # ftruncate, rmdir, unlink
_SYNCS = {74: (0, None), 75: (0, None), 306: (0, None)}
_CALLS = _GROWS | _SHRINKS | _SYNCS
_OPENAT, _SYNCFS, _SECCOMP, _AT_FDCWD = 257, 306, 317, -100
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_BEGIN, _MEND = 1 << 24, 1 << 25  # descriptors that no process has: syncing one is a word to the parent
_UNREAD = ("reserve", "ledger.sqlite-shm")  # nothing reads their content after a restart


def begin():
    """In the child: calls are counted from here on."""
    with contextlib.suppress(OSError):
        os.fsync(_BEGIN)


def mend():
    """In the child: the disk works from here on."""
    with contextlib.suppress(OSError):
        os.fsync(_MEND)


class Disk:
    """Watches one folder, all of which counts as synced at first. An image is a sorted tuple of its entries."""

    def __init__(self, folder):
        self.folder, self.calls = folder, 0
        self._synced = {}  # by inode: a file's bytes, or a folder's entries
        self._sync_all(folder)

    def run(self, work, nth=None, fault=None, at_each_call=lambda: None):
        """Whether the fault fired. EIO fails the Nth call alone. ENOSPC fails every one from then on but removals."""
        ours, theirs = socket.socketpair()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if child == 0:
            _work(work, theirs)
        with ours, theirs:
            theirs.close()
            listener = socket.recv_fds(ours, 1, 1)[1][0]
        counting, fired, self.calls = False, False, 0
        try:
            for identity, pid, number, arguments in _calls(listener, child):
                error = 0
                if number in _SYNCS and arguments[0] in (_BEGIN, _MEND):
                    counting = arguments[0] == _BEGIN
                elif _target(pid, arguments, *_CALLS[number]).is_relative_to(self.folder):
                    if counting:
                        at_each_call()
                        full = fault == errno.ENOSPC and self.calls >= nth and number not in _SHRINKS
                        if self.calls == nth or full:
                            fired, error = True, fault if full or fault != errno.ENOSPC else 0
                        self.calls += 1
                    if error == KILL:
                        return True
                    if number == _SYNCFS and not error:
                        self._sync_all(self.folder)
                    elif number in _SYNCS and not error:
                        self._sync(Path(f"/proc/{pid}/fd/{arguments[0]}"))
                with contextlib.suppress(FileNotFoundError):
                    fcntl.ioctl(listener, _SEND, struct.pack("QqiI", identity, 0, -error, not error))
        finally:
            os.kill(child, signal.SIGKILL)
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            os.close(listener)
        assert code == 0, f"the work failed, with {fault} at call {nth}"
        return fired

    def as_it_is(self):
        """What is left if the process is killed now."""
        return tuple(sorted(self._walk(self.folder, self.folder.stat().st_ino, True, True)))

    def after_power_cuts(self):
        """Unsynced bytes are lost. In one image unsynced names are lost too, and in the other they have got through."""
        root = self.folder.stat().st_ino
        return [tuple(sorted(self._walk(self.folder, root, names, False))) for names in (False, True)]

    def _walk(self, folder, inode, names, contents):
        for name, (child, mode, link) in (_entries(folder) if names else self._synced.get(inode, {})).items():
            path = folder / name
            if stat.S_ISDIR(mode):
                yield str(path), mode, b""
                yield from self._walk(path, child, names, contents)
            else:
                yield str(path), mode, link or (path.read_bytes() if contents else self._synced.get(child, b""))

    def _sync(self, path):
        self._synced[path.stat().st_ino] = _entries(path) if path.is_dir() else path.read_bytes()

    def _sync_all(self, path):
        self._sync(path)
        for name, (_, _, link) in _entries(path).items() if path.is_dir() else ():
            if not link:
                self._sync_all(path / name)


def crashes(folder, work):
    """Leaves the folder, in turn, in each state that killing `work` at one of its system calls would leave."""

    def counted():
        begin()
        work()

    disk, images = Disk(folder), set()
    disk.run(counted, at_each_call=lambda: images.add(disk.as_it_is()))
    for nth, image in enumerate(sorted(images)):
        lay(image, folder)
        yield nth


def lay(image, folder):
    """Makes the folder hold this image and nothing else."""
    shutil.rmtree(folder)
    folder.mkdir()
    for name, mode, content in image:
        if stat.S_ISDIR(mode):
            Path(name).mkdir()
        elif stat.S_ISLNK(mode):
            Path(name).symlink_to(os.fsdecode(content))
        else:
            Path(name).write_bytes(content)


def _entries(folder):
    found = {}
    for entry in os.scandir(folder):
        if entry.name not in _UNREAD:
            link = os.fsencode(Path(entry).readlink()) if entry.is_symlink() else b""
            found[entry.name] = (entry.inode(), entry.stat(follow_symlinks=False).st_mode, link)
    return found


def _work(work, channel):
    try:
        socket.send_fds(channel, [b"."], [_listen()])
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _listen():
    load, equals, has, give, notify, allow = 0x20, 0x15, 0x45, 0x06, 0x7FC00000, 0x7FFF0000
    program = [(load, 0, 0, 0)]
    for number in _CALLS.keys() - {_OPENAT}:
        program += [(equals, 0, 1, number), (give, 0, 0, notify)]
    program += [(equals, 0, 3, _OPENAT), (load, 0, 0, 32), (has, 0, 1, os.O_CREAT), (give, 0, 0, notify)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in [*program, (give, 0, 0, allow)]))
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(38, 1, 0, 0, 0)  # no new privileges
    listener = libc.syscall(_SECCOMP, 1, 8, struct.pack("HP", len(program) + 1, ctypes.addressof(code)))
    assert listener >= 0, os.strerror(ctypes.get_errno())
    return listener


def _calls(listener, child):
    ended = pidfd_open(child)
    try:
        while True:
            ready = select.select([listener, ended], [], [], 60)[0]
            assert ready, "the work hangs"
            if ended in ready:
                return
            try:
                fcntl.ioctl(listener, _RECEIVE, notice := bytearray(80))
            except FileNotFoundError:  # the caller has gone
                continue
            identity, pid, _, number, _, _, *arguments = struct.unpack("QIIiIQ6Q", notice)
            yield identity, pid, number, arguments
    finally:
        os.close(ended)


def _target(pid, arguments, descriptor, path):
    number = _AT_FDCWD if descriptor is None else ctypes.c_int(arguments[descriptor]).value
    try:
        base = Path(f"/proc/{pid}/cwd" if number == _AT_FDCWD else f"/proc/{pid}/fd/{number}").readlink()
        if path is None:
            return base
        with Path(f"/proc/{pid}/mem").open("rb", buffering=0) as memory:
            return base / os.fsdecode(os.pread(memory.fileno(), 4096, arguments[path]).partition(b"\0")[0])
    except OSError:
        return Path("/")

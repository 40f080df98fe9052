"""Watches one job from outside its confinement, and ends every process of it.

The child leads a process group that no descendant can leave, so one signal ends them all. That happens when the child
exits, when it passes a limit, and when the client hangs up or dies.
"""

import json
import os
import select
import signal
import socket
import stat
import subprocess
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from interlock.artifacts.confine import child, libc
from interlock.artifacts.confine.job import MAX_DEPTH, MAX_FILES, MAX_PROCESSES, MAX_THREADS, Breach, Job, Outcome

POLL_SECONDS = 0.05
OUTPUT_BYTES = 8192


def serve(client: socket.socket) -> None:
    os.setsid()  # a signal to the daemon's group must leave the warden to clear up
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    libc.prctl(libc.PR_SET_CHILD_SUBREAPER, 1)
    with client.makefile("rb") as lines:
        job = Job(**json.loads(lines.readline()))
    output, child_output = os.pipe()
    faults, child_faults = os.pipe()
    pid = os.fork()
    if pid == 0:
        child.start(job, child_output, child_faults)
    os.close(child_output)
    os.close(child_faults)
    try:
        fault = os.read(faults, 4096).decode(errors="replace")  # returns once the child is confined
        client.sendall(b"%d\n" % pid)
        breach, tail = _watch(job, pid, client, output)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with suppress(ChildProcessError):
            while True:
                os.wait()
    tail += os.read(output, 1 << 20)
    if _overfull(job, []):
        breach = "disk"
    if breach == "disk":  # the tree may be too deep for shutil
        subprocess.run(["chmod", "-R", "u+rwx", job.folder], check=False)
        subprocess.run(["rm", "-rf", job.folder], check=False)
    outcome = Outcome(status, tail[-OUTPUT_BYTES:].decode(errors="replace"), breach, fault)
    client.sendall(json.dumps(asdict(outcome)).encode() + b"\n")


def _watch(job: Job, pid: int, client: socket.socket, output: int) -> tuple[Breach | None, bytes]:
    started = checked = time.monotonic()
    ended = libc.pidfd_open(pid)
    watched, tail = [ended, client.fileno(), output], b""
    while True:
        ready = select.select(watched, [], [], POLL_SECONDS)[0]
        if ended in ready or client.fileno() in ready:
            return None, tail
        if output in ready:
            if not (more := os.read(output, 1 << 16)):
                watched.remove(output)
            tail = (tail + more)[-OUTPUT_BYTES:]
        if (now := time.monotonic()) - started > job.seconds:
            return "time", tail
        if now - checked >= POLL_SECONDS:
            if breach := _breach(job, pid):
                return breach, tail
            checked = time.monotonic()


def _breach(job: Job, group: int) -> Breach | None:
    """Limits on the job as a whole. The kernel's own are per process or per user, and root is exempt from some."""
    members, threads, pages = [], 0, 0
    for entry in Path("/proc").iterdir():
        with suppress(ProcessLookupError, FileNotFoundError, PermissionError):
            if entry.name.isdigit() and os.getpgid(int(entry.name)) == group:
                fields = (entry / "stat").read_bytes().rpartition(b")")[2].split()
                members.append(entry)
                threads, pages = threads + int(fields[17]), pages + int(fields[21])
        if len(members) > MAX_PROCESSES or threads > MAX_THREADS:
            return "processes"
    if pages * os.sysconf("SC_PAGE_SIZE") > job.memory:
        return "memory"
    return "disk" if _overfull(job, members) else None


def _overfull(job: Job, members: list[Path]) -> bool:
    sizes: dict[int, int] = {}
    for member in members:  # a deleted file takes room for as long as it is open
        with suppress(OSError):
            for descriptor in (member / "fd").iterdir():
                with suppress(OSError):
                    if stat.S_ISREG((status := descriptor.stat()).st_mode) and not status.st_nlink:
                        sizes[status.st_ino] = status.st_size
    folders, count = [(Path(job.folder), 0)], 0
    while folders:
        folder, depth = folders.pop()
        try:
            for entry in folder.iterdir():
                status, count = entry.lstat(), count + 1
                sizes[status.st_ino] = status.st_size
                if stat.S_ISDIR(status.st_mode):
                    folders.append((entry, depth + 1))
                if count > MAX_FILES or depth > MAX_DEPTH:
                    return True
        except FileNotFoundError, NotADirectoryError:
            continue
        except OSError:  # a folder that cannot be measured could hold anything
            return True
    return sum(sizes.values()) >= job.disk

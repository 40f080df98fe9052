"""Runs jobs in confined children. This process never loads torch."""

import errno
import json
import os
import re
import shutil
import signal
import site
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from interlock.artifacts.confine import landlock, seccomp
from interlock.artifacts.confine.job import MAX_FILES, MAX_PROCESSES, MAX_THREADS, Job, Outcome, Warmth
from interlock.artifacts.errors import BadCandidate, BadEnvironment

HASH_SEED = 7919

_WARMTH = {".pt2": Warmth.PROGRAMS, ".pt": Warmth.TORCH, ".pth": Warmth.TORCH, ".safetensors": Warmth.TORCH}


class _Server:
    """Started on first use and again if it has died. It exits when this process does, on the end of its socket."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def send(self, warmth: Warmth, descriptors: list[int]) -> None:
        with self.lock:
            if self.running is None or self.running[0].poll() is not None:
                self.forget()
                self.running = self._start()
            socket.send_fds(self.running[1], [bytes([warmth])], descriptors)

    def forget(self) -> None:
        if self.running:
            self.running[1].close()
        self.running = None

    def after_fork(self) -> None:
        self.lock = threading.Lock()
        self.forget()

    @staticmethod
    def _start() -> tuple[subprocess.Popen[bytes], socket.socket]:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        added = [Path(entry).absolute() for entry in os.environ.get("PYTHONPATH", "").split(":") if entry]
        environment = {
            "PYTHONPATH": ":".join(str(entry) for entry in added if landlock.holds_packages(entry)),
            "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
            "LANG": "C.UTF-8",
            "USER": "candidate",
            "PYTHONUSERBASE": site.getuserbase(),
            "PYTHONHASHSEED": str(HASH_SEED),
            "PYTHONUNBUFFERED": "1",
            "ORT_DISABLE_TELEMETRY": "1",
            **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
            **{name: os.environ[name] for name in ("LD_LIBRARY_PATH", "TMPDIR") if name in os.environ},
        }
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "interlock.artifacts.confine.server", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment,
                cwd="/",
                start_new_session=True,
            )
        return process, ours


_server = _Server()
_private: set[str] = set()
os.register_at_fork(after_in_child=_server.after_fork)


def warm_up(*candidates: Path) -> None:
    """Starts loading torch in the background, if the files' names suggest it. A wrong guess costs only time."""
    suffixes = {path.suffix.lower() for each in candidates for path in (each, *each.glob("*"))}
    wanted = [_WARMTH[suffix] for suffix in suffixes & _WARMTH.keys()]
    if wanted and confinement_problem() is None:
        _server.send(max(wanted), [])


def keep_private(*paths: Path) -> None:
    """No later child can read these, even if they lie inside Python's own folders."""
    _private.update(str(path.absolute()) for path in paths)


def confinement_problem() -> str | None:
    """Why this machine cannot run a candidate's code, if it cannot."""
    if sys.platform != "linux" or os.uname().machine not in seccomp.ARCHITECTURES:
        return "confinement needs Linux on x86_64 or aarch64"
    try:
        landlock.version()
    except OSError as error:
        return (
            f"Landlock is not available ({error.strerror}); it needs Linux 5.13 with `landlock` in the lsm= boot "
            "option, and a container or unit that allows the three landlock_* system calls"
        )
    return None


def run(job: Job, warmth: Warmth, gate: str, what: str) -> None:
    """Returns if the command succeeded. Otherwise raises BadCandidate, about `what`, or BadEnvironment."""
    if problem := confinement_problem():
        raise BadEnvironment(f"this candidate holds code, which is only run confined, and {problem}")
    outcome = _submit(replace(job, private=[*job.private, *sorted(_private)]), warmth)
    if outcome.fault:
        raise BadEnvironment(f"a child could not be confined, so the candidate's code was not run: {outcome.fault}")
    if outcome.breach:
        passed = {
            "time": f"ran for more than {job.seconds:g} s",
            "memory": f"used more than {job.memory >> 20} MiB of memory",
            "disk": f"wrote more than {job.disk >> 20} MiB or {MAX_FILES} files, or folders too deep or unreadable",
            "processes": f"started more than {MAX_PROCESSES} processes or {MAX_THREADS} threads",
        }
        raise BadCandidate(f"{gate}.{outcome.breach}_limit", f"{what} {passed[outcome.breach]}, and was stopped")
    if outcome.status:
        require_room(Path(job.folder))
        # What it had written may be gone by now, so it is believed if the disk has less than it was allowed to use.
        if os.strerror(errno.ENOSPC) in outcome.output and (free := shutil.disk_usage(job.folder).free) < job.disk:
            raise BadEnvironment(f"{what} ran out of room: the disk of {job.folder} has {free >> 20} MiB free")
        raise BadCandidate(f"{gate}.crashed", f"{what} {_ending(outcome, job)}")


def require_room(folder: Path) -> None:
    """A child's word that the disk was full is not taken: the disk is tried."""
    try:
        with tempfile.TemporaryFile(dir=folder) as trial:
            os.posix_fallocate(trial.fileno(), 0, 8 << 20)
    except OSError as error:
        raise BadEnvironment(f"cannot write in {folder}: {error.strerror}") from None


def printable(text: str, most: int = 600) -> str:
    """A child's words as one short line, with nothing that a terminal would act on."""
    line = " ".join("".join(c if c.isprintable() else " " for c in re.sub(r"\x1b\[[\d;]*m", "", text)).split())
    return line if len(line) <= most else line[: most - 3] + "..."


def _submit(job: Job, warmth: Warmth) -> Outcome:
    ours, theirs = socket.socketpair()
    group = b""
    with ours, ours.makefile("rb") as replies, suppress(ConnectionError):
        with theirs:
            _server.send(warmth, [theirs.fileno()])
        ours.sendall(json.dumps(asdict(job)).encode() + b"\n")
        group = replies.readline()
        if reply := replies.readline():
            return Outcome(**json.loads(reply))
    if group:
        with suppress(ProcessLookupError):
            os.killpg(int(group), signal.SIGKILL)
    raise BadEnvironment("the process that confines candidates was lost; the machine may be short of memory")


def _ending(outcome: Outcome, job: Job) -> str:
    how = f"exited with status {outcome.status}"
    if outcome.status < 0:
        how = f"was ended by signal {-outcome.status} ({signal.strsignal(-outcome.status)})"
    lines = outcome.output.replace(f"{job.cwd}/", "").strip().splitlines()
    places = re.findall(r'^  File "([^/<][^"]*)", line (\d+)', "\n".join(lines), re.MULTILINE)
    said = [line for line in lines if not line.startswith((" ", "Traceback"))][-1 if places else -3 :]
    message = how + (f" at {printable(':'.join(places[-1]), 100)}" if places else "")
    message += f": {printable(' '.join(said))}" if said else ""
    if "MemoryError" in message or "allocate" in message:
        return f"{message} (it may use {job.memory >> 20} MiB of memory)"
    if "ModuleNotFoundError" in message:
        return f"{message} (it can import only its own files and what is installed beside Interlock)"
    if re.search(r"multiprocessing/(synchronize|heap|shared_memory|managers|connection)\.py", outcome.output):
        return f"{message} (it runs confined, where process pools cannot start: use threads, or num_workers=0)"
    if "Permission" in message or "not permitted" in message or "name resolution" in message:
        return f"{message} (it runs confined: no network, and no files but its own folder and the training table)"
    return message

"""The confined process: it gives up its rights, and then runs the job's command."""

import atexit
import gc
import importlib
import os
import resource
import runpy
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from interlock.artifacts.confine import landlock, libc, seccomp
from interlock.artifacts.confine.job import Job

PYTHONS = ("python", "python3")


def start(job: Job, output: int, faults: int) -> NoReturn:
    """`faults` is closed before foreign code runs, so what the warden reads there cannot be forged."""
    try:
        _confine(job, output, faults)
    except BaseException as error:
        os.write(faults, f"{type(error).__name__}: {error}".encode())
        os._exit(1)
    os.close(faults)
    status = 1
    try:
        status = _run(job.command, fresh="PYTHONHASHSEED" in job.env)
        # What the interpreter does as it exits, without the half second that unloading torch takes.
        for thread in threading.enumerate():
            if thread is not threading.current_thread() and not thread.daemon:
                thread.join()
        atexit._run_exitfuncs()
        gc.collect()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


def _confine(job: Job, output: int, faults: int) -> None:
    os.setsid()
    libc.prctl(libc.PR_SET_PDEATHSIG, signal.SIGKILL)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.closerange(3, faults)
    os.closerange(faults + 1, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    os.chdir(job.cwd)
    temporary = Path(job.folder, "tmp")
    temporary.mkdir(exist_ok=True)
    os.environ.update(job.env, HOME=str(temporary), TMPDIR=str(temporary), TORCHINDUCTOR_CACHE_DIR=str(temporary))
    if "tempfile" in sys.modules:
        sys.modules["tempfile"].tempdir = None  # type: ignore[attr-defined]
    for limit, most in (
        (resource.RLIMIT_DATA, job.memory),
        (resource.RLIMIT_FSIZE, job.disk),
        (resource.RLIMIT_NOFILE, 256),
        (resource.RLIMIT_CORE, 0),
    ):
        ceiling = resource.getrlimit(limit)[1]
        most = most if ceiling == resource.RLIM_INFINITY else min(most, ceiling)
        resource.setrlimit(limit, (most, most))
    libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
    abi = landlock.version()
    landlock.restrict(abi, Path(job.folder), map(Path, job.readable), [Path(path) for path in job.private])
    libc.drop_capabilities()
    seccomp.restrict(signals_are_scoped=abi >= landlock.SCOPES_SIGNALS)


def _run(command: Sequence[str], fresh: bool) -> int:
    """A Python script or module runs in this warm process, unless it could tell the difference."""
    program, *arguments = command
    try:
        if program in PYTHONS and arguments and not fresh:
            if arguments[0] == "-m" and arguments[1:] and not _shadows(Path.cwd()):
                _reset(Path.cwd(), arguments[1:])
                runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
                return 0
            if arguments[0].endswith(".py") and not _shadows(folder := Path(arguments[0]).absolute().parent):
                _reset(folder, arguments)
                runpy.run_path(str(Path(arguments[0]).absolute()), run_name="__main__")
                return 0
        program = sys.executable if program in PYTHONS else program
        os.execvp(program, [program, *arguments])
    except SystemExit as leaving:
        if leaving.code is None or isinstance(leaving.code, int):
            return (leaving.code or 0) & 0xFF
        print(leaving.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    return 1


def _shadows(folder: Path) -> bool:
    """A module of the candidate's has the name of one that is already loaded."""
    names = [path.stem for path in folder.glob("*.py")] + [path.parent.name for path in folder.glob("*/__init__.py")]
    return any(name in sys.modules and name != "__main__" for name in names)


def _reset(folder: Path, arguments: Sequence[str]) -> None:
    """Forked children would otherwise share random numbers, and a recipe with no seed would seem to repeat."""
    sys.argv = list(arguments)
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()

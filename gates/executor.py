"""Where heavy work runs: local processes, or an existing Dask cluster.

A job is a function and one argument that holds all it needs, so its result cannot depend on who ran it.
"""

import logging
import os
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import (
    FIRST_COMPLETED,
    BrokenExecutor,
    CancelledError,
    Executor,
    Future,
    ProcessPoolExecutor,
    wait,
)
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from multiprocessing.context import SpawnContext, SpawnProcess
from typing import Any

from interlock.artifacts.errors import BadEnvironment

CONNECT_SECONDS = 10


class _Spawner(SpawnContext):
    """Remembers its processes, to kill one that hangs in native code; `kill_workers` would not await its end."""

    def __init__(self) -> None:
        self._made: list[SpawnProcess] = []

    def Process(self, *args: Any, **kwargs: Any) -> SpawnProcess:  # type: ignore[override]
        self._made.append(SpawnProcess(*args, **kwargs))
        return self._made[-1]

    def kill(self) -> None:
        for process in self._made:
            if process.pid is not None:
                process.kill()


class Workers(Executor):
    """A Dask cluster if `address` names its scheduler, else `processes` local ones (by default one a core).

    Nothing starts or connects before the first job. Local processes end with `shutdown`, or with this process.
    """

    def __init__(self, address: str | None = None, processes: int | None = None) -> None:
        self.address = address
        self.processes = processes
        self._executor: Executor | None = None
        self._cleanup = ExitStack()
        self.losses: tuple[type[BaseException], ...] = (BrokenExecutor, CancelledError)

    def submit[Result](self, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        if self._executor is None:
            self._executor = self._connect(self.address) if self.address else self._start()
        return self._executor.submit(function, *args, **kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Abandons unfinished jobs. A later job starts afresh."""
        self._executor = None
        self._cleanup.close()

    def _start(self) -> Executor:
        context = _Spawner()
        lifeline, held = context.Pipe(duplex=False)
        pool = ProcessPoolExecutor(self.processes, context, initializer=_hold, initargs=(lifeline,))
        for step in (lifeline.close, held.close, pool.shutdown, context.kill):  # run last to first
            self._cleanup.callback(step)
        return pool

    def _connect(self, address: str) -> Executor:
        try:
            import distributed
        except ImportError:
            raise BadEnvironment("the site names a Dask scheduler: pip install 'interlock[cluster]'") from None
        # It logs a lost scheduler as a traceback, and in our logs those mean a bug. The job's failure tells of it.
        logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
        try:
            client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise BadEnvironment(f"the Dask scheduler at {address} cannot be reached: {error}") from None
        self._cleanup.callback(client.close)
        self.losses = (CancelledError, distributed.KilledWorker, ImportError, OSError)
        executor: Executor = client.get_executor(pure=False)
        return executor


def _hold(lifeline: Connection) -> None:
    """Ends this process when the other end of the pipe closes, which the kernel does if the parent dies."""

    def watch() -> None:
        with suppress(EOFError):
            lifeline.recv()
        os._exit(0)

    os.dup2(2, 1)  # what a simulator prints must not end up in a command's JSON
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def run_jobs[Job, Result](
    executor: Executor | None,
    function: Callable[[Job], Result],
    jobs: Sequence[Job],
    patience: float,
    progress: Callable[[int], None] = lambda done: None,
) -> list[Result]:
    """Results in the order of `jobs`. With no executor they run in this process, and nothing limits their time.

    Raises BadEnvironment if workers are lost for good, or if no job ends within `patience` seconds.
    """
    if executor is None:
        results = []
        for job in jobs:
            results.append(function(job))
            progress(len(results))
        return results
    try:
        futures = [executor.submit(function, job) for job in jobs]
        pending = set(futures)
        while pending:
            done, pending = wait(pending, patience, FIRST_COMPLETED)
            if not done:
                raise TimeoutError
            progress(len(jobs) - len(pending))
            if any(future.exception() for future in done):
                break
        # Of several errors the first job's is raised, whichever came back first.
        return [future.result(patience) for future in futures]
    except BaseException as error:
        if isinstance(executor, Workers):
            executor.shutdown()
        if isinstance(error, TimeoutError):
            raise BadEnvironment(f"no job ended within {patience:g} s: it hangs, or there is no free worker") from None
        if isinstance(error, executor.losses if isinstance(executor, Workers) else BrokenExecutor):
            cause = (
                f"{type(error).__name__}: {error}"
                if str(error)
                else "its jobs were cancelled, as when a scheduler stops"
            )
            raise BadEnvironment(f"a worker was lost ({cause})") from None
        raise

"""Worker processes, which load the models that the daemon's own process never does. They die with the daemon.

Each side writes lines of JSON. A worker sends `progress` and `look` while it works, and ends a job with `result`,
`environment` or `bug`.
"""

import asyncio
import contextlib
import json
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, Self

from interlock.artifacts.errors import BadEnvironment
from interlock.gates.result import Check, Findings, GateResult

# One death may be the machine's doing, such as the OOM killer's. A third on the same candidate is the candidate's.
DEATHS_BEFORE_BLAME = 3
_MAX_LINE = 64 << 20
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_DAEMON_ONLY = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID", "CREDENTIALS_DIRECTORY")


class WorkerLost(Exception):
    """The process died, or was ended for taking too long. `step` is the last that it reported."""

    def __init__(self, step: str, cause: str, timed_out: bool = False) -> None:
        super().__init__(cause)
        self.step = step
        self.timed_out = timed_out

    def verdict(self, deaths: int) -> GateResult:
        """The failure of the gate or trial that was running. Raises unless the model is to blame."""
        gate = self.step.partition(":")[0]
        if not gate:
            raise BadEnvironment(f"a worker {self} before it had read the model") from None
        if deaths < DEATHS_BEFORE_BLAME and not self.timed_out:
            raise self
        message = f"the worker {self} in {self.step}; the model may loop for ever or need too much memory"
        return GateResult.of(gate, Findings([Check(f"{gate}.worker_lost", False, message)]))


class WorkerBug(Exception):
    """Our own code raised. The message is the traceback."""


def last_line(error: Exception) -> str:
    """Of a worker's traceback, the line that names the error."""
    return str(error).strip().rpartition("\n")[2] or type(error).__name__


def _refuse(model: str, sealed: list[str]) -> None:
    raise BadEnvironment("this job may not look at a holdout")


class Worker:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process

    @classmethod
    async def start(cls, memory_gib: float) -> Self:
        environment = {key: value for key, value in os.environ.items() if key not in _DAEMON_ONLY} | _ONE_THREAD
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "interlock.daemon.worker", str(os.getpid()), str(int(memory_gib * 2**30))),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env=environment,
            limit=_MAX_LINE,
            start_new_session=True,
        )
        return cls(process)

    @property
    def alive(self) -> bool:
        return self._process.returncode is None

    async def run(
        self,
        job: dict[str, Any],
        time_limit: Callable[[str], float],
        on_progress: Callable[[str], None] = lambda _: None,
        open_look: Callable[[str, list[str]], None] = _refuse,
    ) -> Any:
        """`time_limit` gives, for the last step reported, how long the worker may stay silent."""
        step = ""
        self._send(job)
        try:
            while line := await self._receive(time_limit(step)):
                message = json.loads(line)
                if "progress" in message:
                    on_progress(step := message["progress"])
                elif "look" in message:
                    self._send({"forbidden": _forbids(open_look, **message["look"])})
                else:
                    break
            else:
                code = await self._process.wait()
                raise WorkerLost(step, f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with {code}")
        except TimeoutError:
            await self.stop()
            raise WorkerLost(step, f"made no progress for {time_limit(step):g} s", timed_out=True) from None
        except BaseException:
            await self.stop()
            raise
        if "bug" in message:
            await self.stop()
            raise WorkerBug(message["bug"])
        if "environment" in message:
            raise BadEnvironment(message["environment"])
        return message["result"]

    async def stop(self) -> None:
        if self.alive:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        await self._process.wait()

    async def _receive(self, seconds: float) -> bytes:
        assert self._process.stdout is not None
        return await asyncio.wait_for(self._process.stdout.readline(), seconds)

    def _send(self, message: dict[str, Any]) -> None:
        assert self._process.stdin is not None
        self._process.stdin.write(json.dumps(message).encode() + b"\n")


def _forbids(open_look: Callable[[str, list[str]], None], model: str, sealed: list[str]) -> str | None:
    try:
        open_look(model, sealed)
    except BadEnvironment as error:
        return str(error)
    return None

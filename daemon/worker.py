"""A worker process's main loop: one job in, one answer out. The other end is in workers.py."""

import json
import os
import resource
import signal
import sys
import traceback
from pathlib import Path
from typing import Any

from interlock.artifacts.confine.libc import PR_SET_PDEATHSIG, prctl
from interlock.artifacts.errors import BadEnvironment


class Channel:
    """Takes over standard input and output, so that nothing a library prints can pass for an answer."""

    def __init__(self) -> None:
        self._in = os.fdopen(os.dup(0), "rb")
        self._out = os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)

    def receive(self) -> dict[str, Any]:
        line = self._in.readline()
        return dict(json.loads(line)) if line else sys.exit(0)

    def send(self, **message: Any) -> None:
        try:
            self._out.write(json.dumps(message).encode() + b"\n")
            self._out.flush()
        except BrokenPipeError:  # the daemon has died, and its signal is on the way
            os._exit(0)

    def progress(self, step: str) -> None:
        self.send(progress=step)

    def open_look(self, model: str, sealed: list[str]) -> None:
        """Returns once the look is in the ledger."""
        self.send(look={"model": model, "sealed": sealed})
        if reason := self.receive()["forbidden"]:
            raise BadEnvironment(reason)


def _perform(job: dict[str, Any], channel: Channel) -> Any:
    """Each kind of job imports only what it needs."""
    if job["kind"] == "observe":
        from interlock.daemon.observing import observe

        return observe(job, channel.progress)
    if job["kind"] == "report":
        from interlock.daemon.report import report_by_id

        return report_by_id(Path(job["state"]), job["candidate"])
    from interlock.daemon.jobs import perform

    return perform(job, channel.progress, channel.open_look)


def main(daemon: int, memory: int) -> None:
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != daemon:
        return
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (memory if hard < 0 else min(memory, hard), hard))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would hold the holdout
    channel = Channel()
    while True:
        job = channel.receive()
        try:
            channel.send(result=_perform(job, channel))
        except (BadEnvironment, OSError) as error:
            channel.send(environment=str(error))
        except MemoryError:
            channel.send(environment="the gates ran out of memory; raise worker_memory_gib in the site file")
        except Exception:
            channel.send(bug=traceback.format_exc())


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))

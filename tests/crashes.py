"""Stops some work dead at its Nth change to the disk, for each N in turn."""

import itertools
import os
import sys
import traceback
import warnings
from pathlib import Path

_CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.symlink"}
_CRASHED = 77


def crashes(work):
    """Yields after each crash, and ends once `work` gets through. The caller puts the files back each time."""
    for nth in itertools.count():
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if child == 0:
            _run_until(nth, work)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code in (0, _CRASHED)
        if code == 0:
            return
        yield nth


def _run_until(nth, work):
    changes = itertools.count()

    def hook(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in _CHANGES) and next(changes) == nth:
            if writes and not isinstance(arguments[0], int) and not Path(arguments[0]).is_dir():
                os.close(os.open(arguments[0], arguments[2], 0o600))  # made or emptied, and never filled
            os._exit(_CRASHED)

    try:
        sys.addaudithook(hook)
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)

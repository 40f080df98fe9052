"""Keeps background work from holding the interpreter's lock while a control loop waits for it."""

import json
import sys
import threading
from typing import Any

SWITCH_INTERVAL = 1e-4  # Python's own is 5 ms


class _GivingWay:
    """Shortens the process's switch interval until the last such work ends, unless the application sets another."""

    def __init__(self) -> None:
        self._lock, self._working = threading.Lock(), 0
        self._usual = self._short = 0.0

    def __enter__(self) -> None:
        with self._lock:
            if not self._working:
                self._usual = sys.getswitchinterval()
                sys.setswitchinterval(min(SWITCH_INTERVAL, self._usual))
                self._short = sys.getswitchinterval()
            self._working += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._working -= 1
            if not self._working and sys.getswitchinterval() == self._short:
                sys.setswitchinterval(self._usual + 1e-7)  # it is rounded down to a microsecond


giving_way = _GivingWay()


def read_json(content: bytes) -> Any:
    """The parser is one call into C, which lets no other thread run unless it has to call back into Python."""
    return json.loads(content, parse_float=lambda text: float(text))

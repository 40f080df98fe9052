"""Room that is set aside on the disk, so that a model can still be taken out when the disk is full."""

import contextlib
import errno
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

RESERVE_FILE = "reserve"

_T = TypeVar("_T")


def out_of_room(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


@dataclass
class Reserve:
    folder: Path
    size: int
    is_full: Callable[[Exception], bool] = out_of_room

    def fill(self) -> None:
        """Takes as much as there is room for. The bytes are random, as a file system may compress zeros away."""
        with contextlib.suppress(OSError), (self.folder / RESERVE_FILE).open("ab", buffering=0) as file:
            while (missing := self.size - file.tell()) > 0:
                file.write(os.urandom(min(missing, 1 << 20)))

    def spend(self) -> None:
        with contextlib.suppress(OSError):
            (self.folder / RESERVE_FILE).unlink()

    def urgently(self, work: Callable[[], _T]) -> _T:
        """If the disk is full, `work` is done again with the reserve's room."""
        try:
            return work()
        except Exception as error:
            if not self.is_full(error):
                raise
        self.spend()
        try:
            return work()
        finally:
            self.fill()

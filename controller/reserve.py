"""Room that is set aside on the disk, so that a model can still be taken out when the disk is full."""

import contextlib
import errno
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

RESERVE_FILE = "reserve"
FIRST_PIECE = 256 << 10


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

    def urgently[T](self, work: Callable[[], T]) -> T:
        """If the disk is full, `work` is done again with the reserve's room.

        That is given up in growing pieces. Whatever filled the disk may take what is free, above all after a kill.
        """
        piece, left = FIRST_PIECE, True
        try:
            while True:
                try:
                    return work()
                except Exception as error:
                    if not (left and self.is_full(error)):
                        raise
                piece, left = piece * 4, self._spend(piece)
        finally:
            if piece > FIRST_PIECE:
                self.fill()

    def _spend(self, piece: int) -> bool:
        """Whether any is left."""
        path = self.folder / RESERVE_FILE
        with contextlib.suppress(OSError):
            if (kept := path.stat().st_size - piece) > 0:
                with path.open("r+b") as file:
                    file.truncate(kept)
                return True
        with contextlib.suppress(OSError):
            path.unlink()
        return False

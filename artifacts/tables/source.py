"""What the readers of each table format have in common. No message ever quotes a cell."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Protocol

import pyarrow as pa

from interlock.artifacts.errors import InterlockError

MAX_COLUMNS = 20_000
MAX_CELLS = 2_000_000_000
MAX_LINE = 1 << 20
MAX_UNPACKED_BYTES = 2 << 30  # of compressed text, and of any part of a binary file that is unpacked in one piece
BATCH_CELLS = 1 << 19


class BadTable(InterlockError):
    """A table cannot be read. The caller knows whose table it is, and so who is at fault."""


class Source(Protocol):
    names: list[str]
    units: dict[int, str]  # by column, where they stand apart from the names

    def declared_rows(self, columns: Sequence[int]) -> int:
        """As far as the file says without being read through; else 0."""

    def batches(
        self, columns: Sequence[int], numeric: Collection[int], decimal: Callable[[], str | None]
    ) -> Iterator[list[pa.Array]]:
        """The chosen columns, some rows at a time. `numeric` ones come as numbers or, failing that, as text.

        `decimal` gives the decimal mark, once the rows so far have settled it.
        """


def folded(name: str) -> str:
    """Names match in any letter case and spacing."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", name).strip("\ufeff\"' \t").casefold())


def without_unit(name: str) -> str:
    """`Flow (kg/s)` and `Flow [kg/s]` give `Flow`."""
    return re.sub(r"\s*(\([^()]*\)|\[[^\[\]]*\])\s*$", "", name)

"""A slot's tables, each read when it is first wanted and again when its file changes.

A fault in the slot's data raises BadEnvironment, and one in a candidate's own table BadCandidate. No message quotes a
cell.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import combinations
from pathlib import Path
from typing import Literal

from interlock.artifacts.dataset.leaks import Leak, leaks
from interlock.artifacts.dataset.table import Table
from interlock.artifacts.errors import BadCandidate, BadEnvironment
from interlock.artifacts.slot import Slot

Tier = Literal["train", "validation", "holdout", "ood", "probes"]


class Dataset:
    """Under `rehearsal`, a slot's validation table stands in for its holdout, which is then never opened."""

    def __init__(self, slot: Slot, rehearsal: bool = False) -> None:
        self.slot, self.rehearsal = slot, rehearsal
        self._tables: dict[str, tuple[object, Table]] = {}
        self._leaks: tuple[tuple[Table, ...], list[Leak]] = (), []

    @property
    def scored_on(self) -> Literal["validation", "holdout"]:
        """The table that `holdout` gives."""
        return "validation" if self.rehearsal and self.slot.data.validation else "holdout"

    @property
    def train(self) -> Table | None:
        return self._tier("train")

    @property
    def validation(self) -> Table | None:
        return self._tier("validation")

    @property
    def holdout(self) -> Table | None:
        return self._tier(self.scored_on)

    @property
    def ood(self) -> Table | None:
        return self._tier("ood")

    @property
    def probes(self) -> Table | None:
        return self._tier("probes")

    def training(self, own: Path | None = None) -> Table | None:
        """What a candidate was trained on: its `own` table, or else the slot's."""
        return self.train if own is None else self._read("own", own)

    def write_training(self, folder: Path, own: Path | None = None, altered: bool = False) -> Path:
        """Writes the file for $INTERLOCK_TRAIN. `altered` shuffles the labels among the rows, from a fixed seed."""
        from interlock.artifacts.dataset.clean import write_clean
        from interlock.artifacts.dataset.files import MAX_TRAINING_CELLS, open_file

        path = own or self.slot.data.train
        if path is None:
            raise BadEnvironment(
                "there is no training table: set `data.train` in the slot, or `train` in the candidate"
            )
        self.training(own)
        with _blame("train", self.slot.data.train):
            like = self.slot.data.train and open_file(self.slot.data.train, self.slot)
        folder.mkdir(parents=True, exist_ok=True)
        with _blame("own" if own else "train", path):
            file = open_file(path, self.slot, max_cells=MAX_TRAINING_CELLS)
            return write_clean(file, self.slot, like or file, folder, altered)

    def leaks(self, own: Path | None = None) -> list[Leak]:
        """Overlaps between the slot's tiers or, given a candidate's `own` table, between that and the holdout."""
        if own is not None:
            holdout = self.holdout
            if holdout is None:
                return []
            credited = max(4 * len(holdout), 2 * len(self.train or ()))
            return leaks(holdout, self._read("own", own), self.slot, credited)
        tiers = tuple(dict.fromkeys(table for table in (self.holdout, self.validation, self.train) if table))
        if self._leaks[0] != tiers:
            self._leaks = (
                tiers,
                [leak for held, seen in combinations(tiers, 2) for leak in leaks(held, seen, self.slot)],
            )
        return self._leaks[1]

    def review(self) -> list[str]:
        """What would keep candidates from being judged on this data, one sentence each."""
        problems, tables = [], {}
        tiers: tuple[Tier, ...] = ("train", "validation", self.scored_on, "ood", "probes")
        for tier in dict.fromkeys(tiers):
            try:
                if (table := self._tier(tier)) is not None:
                    tables[tier] = table
            except BadEnvironment as error:
                problems.append(str(error))
        signature = self.slot.signature
        for tier, table in tables.items():
            outside = (~signature.range.within(table.sample.x)).mean(axis=0)
            if outside.any() and tier != "ood":
                problems.append(
                    f"data.{tier}: {outside.max():.2%} of the rows have {signature.input_names[outside.argmax()]} "
                    "outside its `range`, which should be all that the sensor can report"
                )
        with suppress(BadEnvironment):  # a table that cannot be read is listed above
            problems += [leak.message for leak in self.leaks()]
        return problems

    def _tier(self, tier: Tier) -> Table | None:
        path = getattr(self.slot.data, tier)
        return None if path is None else self._read(tier, path)

    def _read(self, role: str, path: Path) -> Table:
        from interlock.artifacts.dataset.files import MAX_TRAINING_CELLS, open_file, read_table
        from interlock.artifacts.tables.source import MAX_CELLS

        stamp = stamp_of(path)
        if role not in self._tables or self._tables[role][0] != stamp:
            self._tables.pop(role, None)
            name = "the candidate's training table" if role == "own" else f"data.{role}"
            with _blame(role, path):
                limit = MAX_TRAINING_CELLS if role == "own" else MAX_CELLS
                table = read_table(open_file(path, self.slot, role not in ("ood", "probes"), limit), self.slot, name)
            if stamp_of(path) != stamp:
                raise BadEnvironment(f"{name}: {path} changed while it was read")
            self._tables[role] = stamp, table
        return self._tables[role][1]


def stamp_of(path: Path) -> object:
    """Differs once the file has been written to or replaced."""
    with suppress(OSError):
        status = path.stat()
        return path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None


@contextmanager
def _blame(role: str, path: Path | None) -> Iterator[None]:
    from interlock.artifacts.tables import BadTable

    try:
        yield
    except BadTable as error:
        if role == "own" and path is not None:
            message = str(error).replace(str(path), path.name)
            raise BadCandidate("export.training_table", f"the candidate's training table {message}") from None
        raise BadEnvironment(f"data.{role}: {error}") from None
    except OSError as error:
        raise BadEnvironment(f"a table could not be stored: {error.strerror}") from None

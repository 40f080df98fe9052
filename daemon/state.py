"""The state folder. Operators' group may read the ledger and the store; only the service reads `sealed` and `keys`."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from interlock.artifacts.store import Store
from interlock.controller.durable import make_folder, sync_folder


@dataclass(frozen=True)
class StateFolder:
    root: Path

    @property
    def ledger(self) -> Path:
        return self.root / "ledger.sqlite"

    @property
    def store(self) -> Store:
        """Candidates' files, ONNX files, policies and evidence."""
        return Store(self.root / "store")

    @property
    def sealed(self) -> Store:
        """The slots' tables, as they were when each policy was frozen."""
        return Store(self.root / "sealed" / "store")

    @property
    def tables(self) -> Path:
        """Links into `sealed`, under the names that the tables had."""
        return self.root / "sealed" / "tables"

    @property
    def looks(self) -> Path:
        return self.root / "sealed" / "looks"

    @property
    def scratch(self) -> Path:
        return self.root / "sealed" / "scratch"

    @property
    def keys(self) -> Path:
        return self.root / "keys"

    @property
    def releases(self) -> Path:
        return self.root / "releases"

    @property
    def traffic(self) -> Path:
        return self.root / "traffic"

    def create(self) -> None:
        make_folder(self.root.parent)
        self.root.mkdir(mode=0o750, exist_ok=True)
        (self.root / "sealed").mkdir(mode=0o700, exist_ok=True)
        for folder in (self.store.folder, self.sealed.folder, self.tables, self.looks, self.scratch, self.releases):
            folder.mkdir(exist_ok=True)
        for store in (self.store, self.sealed):
            store.claim()
        for folder in (self.root / "sealed", self.root):
            sync_folder(folder)
        with contextlib.suppress(PermissionError):  # then someone else made the state folder
            sync_folder(self.root.parent)

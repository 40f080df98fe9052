"""Frees the files of models that were quarantined long ago, and files that no record names.

Evidence, policies, tables and every model that was ever released stay.
"""

import contextlib

from interlock.daemon.holdings import holdings
from interlock.daemon.lifecycle import State
from interlock.daemon.reader import Reader
from interlock.daemon.registry import Registry
from interlock.daemon.state import StateFolder

# A file that was put this lately may be about to be named by a record.
GRACE = 86400.0


def mark(registry: Registry, age: float) -> None:
    ledger, now = registry.ledger, registry.clock()
    with ledger.transaction():
        for candidate in ledger.candidates(State.QUARANTINE, changed_before=now - age):
            moves = {record.body.get("to") for record in ledger.records(candidate=candidate.id)}
            if not moves & {State.CANARY, State.PROMOTED}:
                reason = f"{candidate.name} has been in quarantine for {(now - candidate.changed_at) / 86400:.0f} days"
                ledger.append("freed", candidate.slot, {"reason": reason}, candidate.id)


def sweep(state: StateFolder, now: float) -> int:
    """Returns the bytes freed. It only reads the ledger, so it can run on another thread."""
    with contextlib.closing(Reader.open(state.ledger)) as reader:
        reader.db.execute("BEGIN")
        held = holdings(reader, state.store)
        if held.unlisted or any(slot.held for slot in reader.slots()):  # the ledger may not name all that matters
            return 0
    freed = 0
    for store, names in ((state.store, held.store), (state.sealed, held.sealed)):
        for digest in set(store.digests()) - names.keys():
            if (status := store.path(digest).stat()).st_mtime < now - GRACE:
                store.path(digest).unlink()
                freed += status.st_size
    return freed

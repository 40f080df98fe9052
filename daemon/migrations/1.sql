-- The history. Each hash covers the record and the hash before it.
CREATE TABLE records (
    seq INTEGER PRIMARY KEY,
    at REAL NOT NULL,
    kind TEXT NOT NULL,
    slot TEXT NOT NULL,
    candidate TEXT NOT NULL,
    actor TEXT NOT NULL,
    body TEXT NOT NULL,
    hash TEXT NOT NULL
) STRICT;
CREATE INDEX records_by_slot ON records (slot, seq);
CREATE INDEX records_by_candidate ON records (candidate, seq);

-- The present. These tables follow from the records alone, and `audit` derives them again.
CREATE TABLE candidates (
    id TEXT PRIMARY KEY,
    slot TEXT NOT NULL,
    name TEXT NOT NULL,
    state TEXT NOT NULL,
    reason TEXT NOT NULL,
    source TEXT NOT NULL,
    tree TEXT,
    received_seq INTEGER NOT NULL,
    received_at REAL NOT NULL,
    changed_seq INTEGER NOT NULL,
    changed_at REAL NOT NULL,
    move TEXT NOT NULL,
    verdict TEXT,
    seat TEXT,
    trials TEXT NOT NULL,
    proof TEXT
) STRICT;
CREATE INDEX candidates_by_state ON candidates (state, slot);
CREATE TABLE aliases (candidate TEXT NOT NULL, name TEXT NOT NULL, PRIMARY KEY (candidate, name)) STRICT;
CREATE TABLE slots (
    name TEXT PRIMARY KEY,
    policy TEXT,
    live TEXT,
    earlier TEXT NOT NULL,
    frozen TEXT,
    held TEXT,
    release TEXT
) STRICT;
CREATE TABLE looks (
    sealed TEXT NOT NULL,
    model TEXT NOT NULL,
    slot TEXT NOT NULL,
    seq INTEGER NOT NULL,
    charged INTEGER NOT NULL,
    certifies TEXT,
    PRIMARY KEY (sealed, model)
) STRICT;
CREATE TABLE tokens (slot TEXT NOT NULL, name TEXT NOT NULL, digest TEXT NOT NULL UNIQUE, PRIMARY KEY (slot, name)) STRICT;
CREATE TABLE counterexamples (slot TEXT NOT NULL, row TEXT NOT NULL, seq INTEGER NOT NULL, PRIMARY KEY (slot, row)) STRICT;

-- Working memory, outside the chain: nothing here decides anything.
CREATE TABLE arrivals (
    slot TEXT NOT NULL,
    name TEXT NOT NULL,
    fingerprint TEXT NOT NULL,
    candidate TEXT NOT NULL,
    PRIMARY KEY (slot, name)
) STRICT;
CREATE TABLE notes (
    topic TEXT NOT NULL,
    slot TEXT NOT NULL,
    key TEXT NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (topic, slot, key)
) STRICT;

"""Which stored files the ledger names. `audit` checks that they are whole, and retention spares them."""

import contextlib
from dataclasses import dataclass, field

from interlock.artifacts.errors import BadEnvironment
from interlock.artifacts.store import Store
from interlock.daemon.reader import Reader


@dataclass(frozen=True)
class Holdings:
    """Each maps a digest to what the file is. `unlisted` has the candidates whose list of files is unreadable."""

    store: dict[str, str] = field(default_factory=dict)
    sealed: dict[str, str] = field(default_factory=dict)
    unlisted: list[str] = field(default_factory=list)


def holdings(reader: Reader, store: Store) -> Holdings:
    """Evidence is held for ever. A candidate's own files and its model are held until retention frees them."""
    held, trees = Holdings(), reader.trees()
    for identity, tree in trees.items():
        held.store[tree] = f"the list of the files of {identity}"
        held.unlisted.append(identity)
        with contextlib.suppress(BadEnvironment):
            held.store.update({digest: f"{path} of {identity}" for path, digest in store.get_json(tree).items()})
            held.unlisted.pop()
    for record in reader.records():
        body, place = record.body, f"record {record.seq}"
        held.store.update(
            {body[key]: f"the {key} of {place}" for key in ("evidence", "manifest", "job") if body.get(key)}
        )
        if record.kind == "policy":
            held.sealed.update(dict.fromkeys(body["files"], f"a table of {place}"))
        if record.kind == "verdict" and body["model"] and record.seq > reader.freed_at(record.candidate):
            model = body["model"]
            held.store.update(
                {model[key]: f"the model of {record.candidate}" for key in ("onnx", "prepared") if key in model}
            )
            if "train" in model:
                held.sealed[model["train"][0]] = f"the training table of {record.candidate}"
    return held

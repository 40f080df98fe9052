"""Freezes a slot's policy and data under digests before anything is scored, and opens them again by digest.

Workers never read the slot's own files, so an edit in the middle of a verdict cannot reach it.
"""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from interlock.artifacts.errors import BadEnvironment
from interlock.artifacts.store import digest_of
from interlock.controller.durable import is_there, make_folder
from interlock.daemon.state import StateFolder
from interlock.gates.policy import SlotPolicy

_FILE = "$file"


@dataclass(frozen=True)
class FrozenSlot:
    """`policy` and `data` do not depend on the names or places of files. `manifest` names the whole, in the store.

    `code` is the digest of the slot's own simulator, which is part of the policy and is not stored.
    """

    slot: SlotPolicy
    manifest: str
    policy: str
    data: str
    files: tuple[str, ...]
    unreadable: tuple[str, ...]
    code: str | None

    @property
    def holdout(self) -> str | None:
        """The digest of the holdout's file, if the slot has one that could be read."""
        path = self.slot.data.holdout
        return path.parent.name if path and path.parent.name in self.files else None

    def to_record(self) -> dict[str, Any]:
        return {"manifest": self.manifest, "policy": self.policy, "data": self.data, "files": list(self.files)}


def files_of(slot: SlotPolicy) -> list[Path]:
    found: list[Path] = []
    _swap(_fields(slot), Path, found.append)
    return found


def code_files(slot: SlotPolicy) -> list[Path]:
    return _code(slot)[1]


def _code(slot: SlotPolicy) -> tuple[str | None, list[Path]]:
    """The digest and the files of the slot's own simulator. If it cannot be read, the rollout gate says why."""
    with contextlib.suppress(BadEnvironment):
        if slot.gates.rollout and not slot.gates.rollout.waive:
            code = slot.gates.rollout.code(slot)
            return code.digest, [slot.folder / name for name in code.files]
    return None, []


def code_changed(frozen: FrozenSlot) -> bool:
    return _code(frozen.slot)[0] != frozen.code


def verify_code(frozen: FrozenSlot) -> None:
    if code_changed(frozen):
        raise BadEnvironment("the slot's simulator has been edited since this policy was frozen")


def freeze(slot: SlotPolicy, state: StateFolder) -> FrozenSlot:
    def seal(path: Path) -> dict[str, Any]:
        try:
            if not (is_there(path) and path.is_file()):
                return {_FILE: None, "name": path.name, "problem": f"{path} is missing, or is not a file"}
            file = path.open("rb")
        except OSError as error:
            return {_FILE: None, "name": path.name, "problem": f"{path}: {error.strerror}"}
        with file:
            return {_FILE: state.sealed.put(file), "name": path.name}

    document = {"slot": _swap(_fields(slot), Path, seal), "folder": str(slot.folder), "code": _code(slot)[0]}
    return thaw(state.store.put_json(document), state)


def thaw(manifest: str, state: StateFolder) -> FrozenSlot:
    document = state.store.get_json(manifest)
    references: list[dict[str, Any]] = []

    def place(reference: dict[str, Any]) -> Path:
        references.append(reference)
        return table_path(state, reference[_FILE], reference["name"])

    slot = SlotPolicy.model_validate(_swap(document["slot"], dict, place) | {"folder": document["folder"]})
    return FrozenSlot(
        slot,
        manifest,
        policy=digest_of([_swap(document["slot"], dict, lambda _: _FILE), document["code"]]),
        code=document["code"],
        data=digest_of([reference[_FILE] for reference in references]),
        files=tuple(reference[_FILE] for reference in references if reference[_FILE]),
        unreadable=tuple(reference["problem"] for reference in references if not reference[_FILE]),
    )


# For workers, whose jobs name the same few manifests again and again.
thaw_once = lru_cache(maxsize=64)(thaw)


def verify_files(frozen: FrozenSlot, state: StateFolder) -> None:
    """The data opens only against the digests that were frozen."""
    if frozen.unreadable:
        raise BadEnvironment("; ".join(frozen.unreadable))
    for digest in frozen.files:
        if problem := state.sealed.problem(digest):
            raise BadEnvironment(f"the frozen copy {digest[:12]} of a table {problem}; reload the daemon to mend it")


def table_path(state: StateFolder, digest: str | None, name: str) -> Path:
    """A sealed file under the name that it had, which tells its format."""
    path = state.tables / (digest or "missing") / name
    with contextlib.suppress(FileExistsError, PermissionError):  # an operator may read the policy, and not its tables
        if digest and not path.is_symlink():
            make_folder(path.parent)
            path.symlink_to(os.path.relpath(state.sealed.path(digest), path.parent))
    return path


def _fields(slot: SlotPolicy) -> dict[str, Any]:
    """Every setting, defaults included, so that a later change of a default cannot alter a frozen policy."""
    fields = slot.model_dump(exclude={"folder", "profile"}, by_alias=True)
    return fields | {"gates": {name: policy for name, policy in fields["gates"].items() if policy is not None}}


def _swap(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """Replaces each path (`kind` is Path) or each reference to a frozen file (`kind` is dict)."""
    if isinstance(value, kind) and (not isinstance(value, dict) or _FILE in value):
        return replace(value)
    if isinstance(value, dict):
        return {key: _swap(item, kind, replace) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_swap(item, kind, replace) for item in value]
    return value

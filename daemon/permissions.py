"""Who may open a path, going by its mode, its ACL and the folders above it."""

import grp
import os
import pwd
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from interlock.controller.durable import is_there

_NOBODY = -1
_NAMED_USER, _OWNING_GROUP, _NAMED_GROUP = 0x02, 0x04, 0x08


@dataclass(frozen=True)
class Account:
    name: str
    group: str
    uid: int
    gids: tuple[int, ...] = ()

    @classmethod
    def of(cls, uid: int) -> Self:
        try:
            user = pwd.getpwuid(uid)
            gids = (user.pw_gid, *os.getgrouplist(user.pw_name, user.pw_gid))
            return cls(user.pw_name, grp.getgrgid(user.pw_gid).gr_name, uid, gids)
        except KeyError:
            return cls(str(uid), str(os.getegid()), uid, (os.getegid(), *os.getgroups()))

    def may(self, path: Path, access: int) -> bool:
        """`access` is os.R_OK or os.W_OK."""
        path = path.resolve()
        return self.uid == 0 or (all(self._has(above, os.X_OK) for above in path.parents) and self._has(path, access))

    def _has(self, path: Path, access: int) -> bool:
        status = path.stat()
        if status.st_uid == self.uid:
            return bool(status.st_mode >> 6 & access)
        mask = status.st_mode >> 3 & 7
        entries = _acl(path) or [(_OWNING_GROUP, mask, 0)]
        own = [bits for tag, bits, uid in entries if tag == _NAMED_USER and uid == self.uid]
        shared = [
            bits
            for tag, bits, gid in entries
            if {_OWNING_GROUP: status.st_gid, _NAMED_GROUP: gid}.get(tag) in self.gids
        ]
        if matched := own or shared:
            return any(bits & mask & access for bits in matched)
        return bool(status.st_mode & access)


def others_who_may(path: Path, access: int, inbox: Path, service: Account) -> str | None:
    """Names everyone, or the authors: the inbox's group, unless that is the service's own."""
    if Account("", "", _NOBODY).may(path, access):
        return "every user"
    authors = inbox.stat().st_gid if is_there(inbox) else None
    if authors is not None and authors != service.gids[0] and Account("", "", _NOBODY, (authors,)).may(path, access):
        return "the inbox's group"
    return None


def _acl(path: Path) -> list[tuple[int, ...]]:
    try:
        return list(struct.iter_unpack("<HHI", os.getxattr(path, "system.posix_acl_access")[4:]))
    except OSError:
        return []

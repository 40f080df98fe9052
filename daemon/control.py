"""The daemon's side of its Unix socket. The socket's permissions decide who may ask, and the kernel says who did."""

import asyncio
import contextlib
import json
import logging
import pwd
import socket
import sqlite3
import struct
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from interlock.artifacts.errors import BadConfig, BadEnvironment, Refused
from interlock.artifacts.intake import MAX_BYTES, open_folder
from interlock.controller.traffic import BadTraffic
from interlock.daemon.client import SOCKET_NAME, socket_address
from interlock.daemon.state import StateFolder

log = logging.getLogger("interlock")

_IN_MEMORY = 16 << 20


@dataclass(frozen=True)
class Request:
    path: str
    content_type: str
    body: IO[bytes]
    actor: str


Handler = Callable[[Request], Awaitable[Any]]


@contextlib.asynccontextmanager
async def serving(state: StateFolder, handle: Handler) -> AsyncIterator[None]:
    """The caller holds the ledger's lock, so a socket that is already there is a dead daemon's."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            if header := await reader.readline():
                reply = await _reply(state, handle, header, reader, _peer(writer.get_extra_info("socket")))
                writer.write(json.dumps(reply).encode() + b"\n")
                await writer.drain()

    path = state.root / SOCKET_NAME
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    with open_folder(state.root) as folder:
        listener.bind(socket_address(folder))
    path.chmod(0o660)
    server = await asyncio.start_unix_server(answer, sock=listener)
    try:
        yield
    finally:
        server.close()
        path.unlink(missing_ok=True)


async def _reply(state: StateFolder, handle: Handler, line: bytes, reader: asyncio.StreamReader, actor: str) -> Any:
    try:
        header = json.loads(line)
        if (left := header["length"]) > MAX_BYTES:
            raise BadConfig(f"a request may have {MAX_BYTES >> 30} GiB")
        with tempfile.SpooledTemporaryFile(_IN_MEMORY, dir=str(state.scratch)) as body:
            while left > 0:
                left -= body.write(await reader.readexactly(min(left, 1 << 20)))
            body.seek(0)
            return {"result": await handle(Request(header["path"], header["type"], body, actor))}
    except Refused as error:
        return {"error": "refused", "message": str(error)}
    except (BadConfig, BadTraffic, json.JSONDecodeError, asyncio.IncompleteReadError) as error:
        return {"error": "usage", "message": str(error)}
    except (BadEnvironment, OSError, sqlite3.OperationalError) as error:
        return {"error": "environment", "message": str(error)}
    except Exception as error:
        log.exception("a bug in Interlock, in a command from %s", actor)
        return {"error": "environment", "message": f"a bug in Interlock ({error!r}); the daemon's log has the rest"}


def _peer(connection: socket.socket) -> str:
    pid, uid, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    name = _user(uid)
    # Under sudo, the audit login id still names the person.
    with contextlib.suppress(OSError, ValueError), Path(f"/proc/{pid}/loginuid").open("rb") as file:
        if (login := int(file.read())) not in (uid, 2**32 - 1):
            return f"{_user(login)} as {name}"
    return name


def _user(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"

"""The command line's side of the daemon's Unix socket.

A request is a line of JSON (`path`, `type`, `length`) and then the body. The reply is a line of JSON.
"""

import contextlib
import json
import os
import socket
from pathlib import Path
from typing import Any, BinaryIO

from interlock.artifacts.errors import BadConfig, BadEnvironment, Refused
from interlock.artifacts.intake import open_folder

SOCKET_NAME = "control.sock"
ERRORS: dict[str, type[Exception]] = {"refused": Refused, "usage": BadConfig, "environment": BadEnvironment}


def socket_address(folder: int) -> str:
    """A socket's path may have only 107 bytes, so it is reached through its open folder."""
    return f"/proc/self/fd/{folder}/{SOCKET_NAME}"


class Client:
    def __init__(self, state: Path) -> None:
        self.state = state

    def call(self, path: str, **fields: Any) -> Any:
        return self.post(path, json.dumps(fields).encode(), "application/json")

    def post(self, path: str, body: bytes | BinaryIO, content_type: str) -> Any:
        length = len(body) if isinstance(body, bytes) else os.fstat(body.fileno()).st_size
        with _connect(self.state) as connection, connection.makefile("rb") as replies:
            try:
                connection.sendall(json.dumps({"path": path, "type": content_type, "length": length}).encode() + b"\n")
                if isinstance(body, bytes):
                    connection.sendall(body)
                elif length:
                    connection.sendfile(body, 0, length)
                connection.shutdown(socket.SHUT_WR)
            except BrokenPipeError, ConnectionResetError:
                pass  # the daemon refused early, and its reply says why
            line = b""
            with contextlib.suppress(ConnectionResetError):
                line = replies.readline()
        if not line.endswith(b"\n"):
            raise BadEnvironment("the daemon stopped before it answered; see `interlock status` for what took effect")
        reply = json.loads(line)
        if "error" in reply:
            raise ERRORS[reply["error"]](reply["message"])
        return reply["result"]


def daemon_runs(state: Path) -> bool:
    try:
        _connect(state).close()
    except BadEnvironment as error:
        return isinstance(error.__cause__, PermissionError)
    return True


def _connect(state: Path) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        with open_folder(state) as folder:
            connection.connect(socket_address(folder))
    except OSError as error:
        connection.close()
        if isinstance(error, PermissionError):
            raise BadEnvironment(f"you may not use {state / SOCKET_NAME}; join its group") from error
        raise BadEnvironment(f"no daemon is running on {state}; start it with `interlock run`") from error
    return connection

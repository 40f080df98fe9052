"""The site file, interlock.yaml."""

import glob
import os
import socket
from pathlib import Path
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from interlock.artifacts.errors import BadConfig
from interlock.artifacts.yamlfile import BadKey, Document, RelativePath, Schema, Seconds, listed
from interlock.controller.durable import is_there
from interlock.controller.names import is_loopback
from interlock.daemon.locate import find_site


class Tls(Schema):
    certificate: RelativePath
    key: RelativePath


class Webhook(Schema):
    url: str = Field(pattern=r"^https?://[^\s/@]+(/\S*)?$", description="Gets a POST for each change of state.")
    secret: RelativePath = Field(description="A file with the key that signs each POST.")


class Site(Schema):
    inbox: RelativePath = Field(description="Candidates arrive as <inbox>/<slot>/<folder, archive or model file>.")
    state: RelativePath = Field(description="The ledger, the store and the releases. It must be on a local disk.")
    slots: Annotated[tuple[RelativePath, ...], BeforeValidator(listed)] = Field(
        min_length=1, description="Slot files. Wildcards are allowed."
    )
    listen: str = Field("127.0.0.1:9464", description="host:port. Off loopback, TLS and tokens are needed.")
    tls: Tls | None = Field(None, description="Default: off loopback, a self-signed certificate is made.")
    keys: RelativePath | None = Field(None, description="Default: systemd's credentials, else <state>/keys.")
    webhook: Webhook | None = None
    settle: Seconds = Field(1.0, description="How long a file must stay unchanged before it is read.")
    patience: Seconds = Field(60.0, description="How long an incomplete candidate may stall before it is refused.")
    rescan: Seconds = Field(5.0, gt=0, description="Time between scans of the inbox, for changes that gave no event.")
    retry: Seconds = Field(30.0, gt=0, description="First wait before a blocked candidate is tried again. It doubles.")
    retention: Seconds = Field(90 * 86400.0, description="How long the files of a quarantined model are kept.")
    workers: int | None = Field(None, ge=1, description="Candidates judged at once. Default: one per core, up to 4.")
    dask: str | None = Field(None, description="A Dask scheduler's address, to run episodes on. Default: locally.")
    worker_memory_gib: float = Field(8.0, ge=0.5, description="Memory that the gates may use on one candidate.")
    gate_timeout: Seconds = Field(900.0, gt=0, description="Time that a gate may take without showing progress.")
    training_timeout: Seconds = Field(43200.0, gt=0, description="The same, for gates that run a recipe or episodes.")

    @field_validator("listen")
    @classmethod
    def _is_an_address(cls, listen: str) -> str:
        host, _, port = listen.rpartition(":")
        if not (host and port.isdecimal() and int(port) < 65536):
            raise ValueError("write it as host:port, such as 127.0.0.1:9464")
        return listen

    @model_validator(mode="after")
    def _state_is_out_of_authors_reach(self) -> Self:
        state, inbox = self.state.resolve(), self.inbox.resolve()
        if state.is_relative_to(inbox):
            raise BadKey(("state",), "must not be inside the inbox, where authors write")
        return self

    @property
    def address(self) -> tuple[str, int]:
        host, _, port = self.listen.rpartition(":")
        return host.strip("[]"), int(port)

    @property
    def on_loopback(self) -> bool:
        return is_loopback(self.address[0])

    @property
    def worker_count(self) -> int:
        return self.workers or min(4, len(os.sched_getaffinity(0)))

    def open_port(self) -> socket.socket:
        """Raises OSError."""
        family = socket.AF_INET6 if ":" in self.address[0] else socket.AF_INET
        return socket.create_server(self.address, family=family, backlog=2048)

    def slot_files(self) -> list[Path]:
        found: list[Path] = []
        for pattern in self.slots:
            # The site's own folder may have brackets in its name, so only what does not exist is a pattern.
            base = next(folder for folder in (pattern, *pattern.parents) if is_there(folder))
            rest = str(pattern.relative_to(base))
            matches = [base] if base == pattern else [base / name for name in glob.glob(rest, root_dir=base)]  # noqa: PTH207
            if not matches:
                raise BadConfig(f"slots: no file matches {pattern}")
            found += sorted(matches)
        return list(dict.fromkeys(found))


def load_site(path: Path | None) -> Site:
    return Document.read(find_site(path)).validate(Site)

"""What a release holds, and its form as files: `release.json`, and for each model an ONNX file and golden vectors."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from interlock.controller.binding import Binding
from interlock.controller.digests import canonical, sha256
from interlock.controller.prediction import Abstention
from interlock.controller.risk import Routing
from interlock.controller.signature import Interval, Signature

# Raised with any change that an older controller would misread or ignore at its peril.
FORMAT = 1
RELEASE_FILE = "release.json"
MODEL_FILES = ("model.onnx", "golden.json")
CANARY_FILES = ("canary.onnx", "canary-golden.json")


class Refused(Exception):
    """A release or its model cannot be trusted or used. The message says why."""


@dataclass(frozen=True)
class Entry:
    """One model. `files` holds the SHA-256 of its ONNX file and of its golden vectors.

    `shape` is the `Signature.shape` that it was gated under. `max_latency` bounds the p99 of one row, in seconds.
    `regime` is where it was validated, if the slot's regime has grown since. It acts only inside both.
    """

    id: str
    name: str
    files: tuple[str, str]
    shape: list[Any]
    binding: Binding
    abstention: Abstention
    max_latency: float | None
    evidence: Mapping[str, Any]
    content: tuple[bytes, ...] = field(default=(), compare=False, repr=False)
    regime: tuple[Interval, ...] = ()

    @classmethod
    def of(
        cls,
        id: str,
        name: str,
        onnx: bytes,
        binding: Binding,
        abstention: Abstention,
        prepared: Mapping[str, Any],
        evidence: Mapping[str, Any],
        max_latency: float | None = None,
    ) -> Self:
        """An entry to publish. `prepared` is what `selftest.prepare_model` made."""
        # The centres go with the golden vectors, so that the descriptions that every swap reads and writes stay small.
        golden = canonical({**prepared["golden"], "training_distance": prepared["training_distance"]})
        files, evidence = (sha256(onnx), sha256(golden)), json.loads(canonical(evidence))
        return cls(id, name, files, prepared["shape"], binding, abstention, max_latency, evidence, (onnx, golden))

    @property
    def identity(self) -> str:
        return self.binding.identity(self.files[0])

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "name": self.name,
            "onnx_sha256": self.files[0],
            "golden_sha256": self.files[1],
            "shape": self.shape,
            "binding": self.binding.to_json(),
            "abstention": self.abstention.to_json(),
            "max_latency": self.max_latency,
            "evidence": self.evidence,
            **({"regime": self.regime} if self.regime else {}),
        }

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        return cls(
            fields["id"],
            fields["name"],
            (fields["onnx_sha256"], fields["golden_sha256"]),
            fields["shape"],
            Binding.from_json(fields["binding"]),
            Abstention.from_json(fields["abstention"]),
            fields["max_latency"],
            fields["evidence"],
            regime=tuple((low, high) for low, high in fields.get("regime", ())),
        )


@dataclass(frozen=True)
class Release:
    """`withdrawn` lists the candidates that must not act again, even where this release's model cannot be used."""

    serial: int
    slot: str
    signature: Signature
    routing: Routing
    ledger_sequence: int
    ledger_hash: str
    model: Entry | None = None
    canary: Entry | None = None
    canary_controllers: tuple[str, ...] = ()
    withdrawn: tuple[str, ...] = ()

    def takes_canary(self, controller: str) -> bool:
        return self.canary is not None and controller in self.canary_controllers

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "serial": self.serial,
            "slot": self.slot,
            "signature": self.signature.to_json(),
            "routing": self.routing.to_json(),
            "ledger": {"sequence": self.ledger_sequence, "hash": self.ledger_hash},
            "model": self.model and self.model.to_json(),
            "canary": self.canary and self.canary.to_json(),
            "canary_controllers": self.canary_controllers,
            "withdrawn": self.withdrawn,
        }

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        if fields["format"] != FORMAT:
            raise Refused(
                f"the release has format {fields['format']}, and this version reads {FORMAT}; upgrade Interlock"
            )
        return cls(
            fields["serial"],
            fields["slot"],
            Signature.from_json(fields["signature"]),
            Routing.from_json(fields["routing"]),
            fields["ledger"]["sequence"],
            fields["ledger"]["hash"],
            fields["model"] and Entry.from_json(fields["model"]),
            fields["canary"] and Entry.from_json(fields["canary"]),
            tuple(fields["canary_controllers"]),
            tuple(fields["withdrawn"]),
        )

    def files(self) -> dict[str, bytes]:
        """By target name. The entries must have been made by `Entry.of`."""
        files = {RELEASE_FILE: canonical(self.to_json())}
        for names, entry in ((MODEL_FILES, self.model), (CANARY_FILES, self.canary)):
            if entry is not None:
                files |= zip(names, entry.content, strict=True)
        return files

"""The offset and scale that a candidate keeps beside its model."""

import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from interlock.artifacts.candidate import Candidate, Scaling
from interlock.artifacts.errors import BadCandidate, BadConfig, Incomplete
from interlock.artifacts.export.wiring import Array
from interlock.artifacts.yamlfile import Document
from interlock.artifacts.yamltext import MAX_BYTES
from interlock.controller.signature import Signature

_KEYS = {"offset": "offset", "mean": "offset", "center": "offset", "scale": "scale", "std": "scale"}


@dataclass(frozen=True)
class Affine:
    offset: Array
    scale: Array


@dataclass(frozen=True)
class Units:
    """The model sees `(x - offset) / scale`, and its value means `value * scale + offset`."""

    inputs: Affine | None
    outputs: Affine | None

    @classmethod
    def of(cls, candidate: Candidate, signature: Signature) -> Self:
        if candidate.manifest.output_scaling and signature.task == "classification":
            raise BadCandidate("export.scaling", "a classifier has no value for `output_scaling` to scale")
        return cls(
            _affine(candidate, "input_scaling", len(signature.inputs)),
            _affine(candidate, "output_scaling", len(signature.outputs)),
        )

    def scaled(self, x: Array) -> Array:
        return x if self.inputs is None else (x.astype(np.float64) - self.inputs.offset) / self.inputs.scale


def _affine(candidate: Candidate, key: str, count: int) -> Affine | None:
    given: Scaling | str | None = getattr(candidate.manifest, key)
    if given is None:
        return None
    fields = _read(candidate.folder / given) if isinstance(given, str) else given.model_dump()
    parts = {_KEYS.get(str(name).lower().rstrip("_")): value for name, value in fields.items()}
    try:
        if None in parts or len(parts) != len(fields) or not parts:
            raise ValueError(f"has the keys {list(fields)[:10]}, and needs `offset` (or mean) and `scale` (or std)")
        offset, scale = (np.array(parts.get(*each), dtype=np.float64).ravel() for each in (("offset", 0), ("scale", 1)))
        if not {offset.size, scale.size} <= {1, count}:
            raise ValueError(f"has {offset.size} offsets and {scale.size} scales, and the slot has {count} columns")
        if not (np.abs([*offset, *scale, *(1 / scale[scale != 0])]) < 1e38).all() or not scale.all():
            raise ValueError("must hold finite numbers, and no scale of 0 (use 1 for a constant column)")
    except (ValueError, TypeError, OverflowError) as error:
        raise BadCandidate("export.scaling", f"`{key}` {error}") from None
    return Affine(np.resize(offset, count), np.resize(scale, count))


def _read(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise BadCandidate("export.scaling", f"{path.name} is larger than {MAX_BYTES >> 20} MiB")
        if path.suffix.lower() == ".npz":
            with zipfile.ZipFile(path) as archive, np.load(path, allow_pickle=False) as arrays:
                if sum(member.file_size for member in archive.infolist()) > 8 * MAX_BYTES:
                    raise BadCandidate("export.scaling", f"{path.name} unpacks to more than 8 MiB")
                return dict(arrays)
        return dict(json.loads(path.read_bytes())) if path.suffix.lower() == ".json" else Document.read(path).fields
    except (BadConfig, json.JSONDecodeError) as error:
        cause = str(error).replace(f"{path.parent}/", "")
        raise Incomplete("export.scaling", f"{path.name} is cut short or mistyped: {cause}") from None
    except ValueError, TypeError, OSError, EOFError, RecursionError, MemoryError, zipfile.BadZipFile:
        raise Incomplete("export.scaling", f"{path.name} cannot be read as JSON, YAML or .npz") from None

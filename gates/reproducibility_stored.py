"""The files beside a recipe that could hold weights, and whether one of them holds the submitted model's."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

from interlock.artifacts.candidate import Candidate
from interlock.artifacts.export.graph import FLOATS, tensors
from interlock.artifacts.export.wiring import Array
from interlock.controller.runner import Model

SOURCE = (".py", ".pyc", ".sh")
SETTINGS_BYTES = 16 << 10
FEWEST_NUMBERS = 4  # a tensor with fewer different ones may be found in a file by chance


def stored_files(candidate: Candidate) -> tuple[str, ...]:
    """Every file but source, short text, and those that the manifest gives another use."""
    manifest, folder = candidate.manifest, candidate.folder
    named = (*candidate.products, manifest.train, manifest.guard, manifest.input_scaling, manifest.output_scaling)
    used = [folder / f"{name}{suffix}" for name in named if isinstance(name, str) for suffix in ("", ".data")]
    return tuple(
        path.relative_to(folder).as_posix()
        for path in sorted(folder.rglob("*"))
        if path.is_file() and path.suffix not in SOURCE and not any(map(path.is_relative_to, used))
        if path.stat().st_size > SETTINGS_BYTES or not _is_text(path.read_bytes())
    )


def _is_text(content: bytes) -> bool:
    return b"\0" not in content and content.decode(errors="ignore").encode() == content


def holder_of(model: Model, control: Model | None, folder: Path, stored: tuple[str, ...]) -> str:
    """The file that holds, number for number, most of the weights that depend on the labels; or "".

    Those are the ones that the `control` model lacks, so a frozen encoder or a normaliser does not count.
    """
    if control is None:
        return ""
    fixed = {weights.tobytes() for weights in _weights(control)}
    learnt = [weights for weights in _weights(model) if weights.tobytes() not in fixed]
    for name in stored:
        for reading in _readings((folder / name).read_bytes()):
            if 2 * sum(each.size for each in learnt if _holds(reading, each)) > sum(each.size for each in learnt):
                return name
    return ""


def _weights(model: Model) -> Iterator[Array]:
    for tensor in tensors(onnx.load_from_string(model.onnx)):
        weights = onnx.numpy_helper.to_array(tensor)
        if tensor.data_type in FLOATS and len(np.unique(weights)) >= FEWEST_NUMBERS:
            yield weights.astype(np.float32)


def _readings(content: bytes) -> Iterator[bytes]:
    """The file as it is and, for weights that were kept as float64, as the float32 that they round to."""
    yield content
    for offset in range(min(8, len(content))):
        with np.errstate(all="ignore"):
            rounded = np.frombuffer(content, np.float64, (len(content) - offset) // 8, offset).astype(np.float32)
        yield rounded.tobytes()


def _holds(reading: bytes, weights: Array) -> bool:
    """By rows or by columns."""
    return weights.tobytes() in reading or weights.tobytes("F") in reading

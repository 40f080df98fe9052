"""Tells what a model file is from its bytes, without loading it, and whether all of it has arrived."""

import json
import math
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from interlock.artifacts.archive import MAX_BYTES as MAX_UNPACKED
from interlock.artifacts.candidate import check_size
from interlock.artifacts.errors import BadCandidate, Incomplete

Format = Literal["onnx", "pt2", "torchscript", "pickle", "safetensors"]

DESCRIPTIONS: dict[Format, str] = {
    "onnx": "ONNX",
    "pt2": "a torch.export program",
    "torchscript": "TorchScript",
    "pickle": "a torch.save file",
    "safetensors": "safetensors weights",
}
_TO_ONNX = "export it to ONNX"
_FOREIGN = (
    (0, b"version https://git-lfs", "a Git LFS pointer, not the model", "run `git lfs pull` and submit it again"),
    (0, b"\x89HDF\r\n", "a Keras HDF5 file", f"{_TO_ONNX} with tf2onnx or model.export(format='onnx')"),
    (4, b"TFL3", "a TensorFlow Lite file", _TO_ONNX),
    (4, b"ORTM", "in ONNX Runtime's own .ort format", "submit the .onnx file that it was made from"),
    (0, b"GGUF", "a GGUF file", _TO_ONNX),
    (0, b"\x93NUMPY", "a NumPy array", "save the weights as safetensors, and name a `factory`"),
    (0, b"\x1f\x8b", "compressed with gzip", "unpack it, or name an archive of a whole candidate .tar.gz"),
)
_LEGACY_TORCH = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"


def identify(path: Path) -> Format:
    if path.is_dir():
        raise BadCandidate("export.format", f"{path.name} is a folder, not a model file or an MLflow model")
    if not path.exists():
        raise Incomplete("export.missing_file", f"{path.name} is not there")
    check_size(path)
    with path.open("rb") as file:
        head = file.read(512)
    if not head:
        raise Incomplete("export.empty", f"{path.name} is empty: it has zero bytes")
    if not any(head):
        raise Incomplete("export.cut_short", f"{path.name} starts with nothing but zeros; its copy did not finish")
    for offset, magic, what, advice in _FOREIGN:
        if head.startswith(magic, offset):
            raise BadCandidate("export.format", f"{path.name} is {what}; {advice}")
    if head.startswith(b"PK\x03\x04"):
        return _zipped(path)
    if head[8:9] == b"{" and head[5:8] == bytes(3):
        _check_safetensors(path)
        return "safetensors"
    if head.startswith(b"\x80") and _LEGACY_TORCH in head[:32]:
        return "pickle"
    if head.startswith(b"\x80") and head[1:2] in b"\2\3\4\5":
        raise BadCandidate(
            "export.format", f"{path.name} is a Python pickle; {_TO_ONNX} (for scikit-learn, with skl2onnx)"
        )
    if head.startswith(b"\x08"):  # protobuf: field 1, the IR version
        return "onnx"
    if len(head.rstrip(b"\0")) < 16:
        raise cut_short(path, "only its first few bytes are there")
    what = "a web page" if head.lstrip().startswith(b"<") else "text" if head.isascii() else "of an unknown kind"
    raise BadCandidate("export.format", f"{path.name} is {what}, not ONNX, .pt2, TorchScript or PyTorch weights")


def cut_short(path: Path, why: str) -> Incomplete:
    return Incomplete("export.cut_short", f"{path.name} is cut short or damaged ({why}); copy it again")


def refuse_unwritten_tail(path: Path, tensors: Sequence[tuple[int, int, bool]]) -> None:
    """For formats with no checksum. `tensors` gives where each starts and ends, and whether it is a weight matrix.

    A copy into a preallocated file leaves a run of zeros at the end. Biases may be zero, weights pruned and a whole
    layer unused. So the run counts only if it reaches into a matrix, starts where no author's zeros would, and is too
    long to be chance, given the zeros in the other matrices.
    """
    content = np.fromfile(path, dtype=np.uint8)
    written = len(content) - int((content[::-1] != 0).argmax()) if content.any() else 0
    spans = [(start, end) for start, end, is_matrix in tensors if is_matrix]
    missing = sum(max(0, end - max(start, written)) for start, end in spans) // 4
    if not missing:
        return
    if written % 512 and any(end == written for _, end, _ in tensors):
        return
    before = np.concatenate([content[start : min(end, written)] for start, end in spans])
    words = before[: len(before) // 4 * 4].view(np.uint32)
    if not words.size or missing * math.log((np.count_nonzero(words == 0) + 1) / (len(words) + 2)) < math.log(1e-4):
        raise Incomplete(
            "export.cut_short",
            f"the last {len(content) - written} bytes of {path.name} are zeros where weights should be, as in a copy "
            "that did not finish; if those weights really are zero, submit a .pt file or a single .onnx file",
        )


def _zipped(path: Path) -> Format:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            if sum(member.file_size for member in members) > MAX_UNPACKED:
                raise BadCandidate("export.too_large", f"{path.name} unpacks to more than {MAX_UNPACKED >> 30} GiB")
            if any(member.CRC for member in members) and (damaged := archive.testzip()):
                raise cut_short(path, f"{damaged[:100]!r} fails its checksum")
    except zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError:
        raise cut_short(path, "its zip directory is missing or wrong") from None
    names = {member.filename.rpartition("/")[2] for member in members}
    if names & {"archive_format", "serialized_exported_program.json"}:
        return "pt2"
    if "data.pkl" in names:
        return "torchscript" if "constants.pkl" in names else "pickle"
    what, advice = "a zip archive with no PyTorch model in it", "name an archive of a whole candidate .zip"
    if "model.weights.h5" in names:
        what, advice = "a Keras model", f"{_TO_ONNX} with model.export(format='onnx')"
    elif names and all(name.endswith(".npy") for name in names):
        what, advice = "a NumPy archive", "save the weights as safetensors, and name a `factory`"
    raise BadCandidate("export.format", f"{path.name} is {what}; {advice}")


def _check_safetensors(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = 8 + int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(start - 8, 16 << 20)))
        header.pop("__metadata__", None)
        spans = {name: [start + int(at) for at in tensor["data_offsets"]] for name, tensor in header.items()}
        size = max((end for _, end in spans.values()), default=start)
        tensors = [(a, b, "weight" in name and len(header[name]["shape"]) > 1) for name, (a, b) in spans.items()]
    except ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError:
        raise cut_short(path, "its safetensors header cannot be read") from None
    if path.stat().st_size < size:
        raise cut_short(path, f"it has {path.stat().st_size} of {size} bytes")
    refuse_unwritten_tail(path, tensors)

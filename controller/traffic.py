"""The batches that controllers post: what they saw and did, and later what was measured.

A batch is a few named columns of equal length. The JSON form holds them as lists. The binary form is `MAGIC`, the
header's length as a little-endian uint32, a JSON header, and then each column's little-endian cells, row by row, in
the order of `COLUMNS`.
"""

import json
import re
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from interlock.controller.signature import Floats, Mask, Signature

BINARY = "application/x-interlock-traffic"
JSON = "application/json"
MAGIC = b"ILT1"

MAX_BYTES = 8 << 20
MAX_JSON_BYTES = 1 << 20
MAX_HEADER_BYTES = 16 << 10
MAX_ROWS = 65_536
MAX_SIGNALS = 64
MAX_STEP = 2**53  # what every JSON library holds exactly

# The widest cells come first, so that every column is aligned.
COLUMNS = {
    "step": "<i8",
    "time": "<f8",
    "inputs": "<f4",
    "signals": "<f4",
    "acted": "<f4",
    "proposed": "<f4",
    "measured": "<f4",
    "model_seconds": "<f4",
    "fallback_seconds": "<f4",
    "by_model": "u1",
    "start": "u1",
    "hazard": "u1",
}
_MATRICES = ("inputs", "signals", "acted", "proposed", "measured")
_FLAGS = ("by_model", "start", "hazard")
_LATE = ("step", "measured", "hazard")
_LABELS = ("stream", "model", "signal_names")
_LABEL = re.compile(r"[A-Za-z0-9._-]{1,64}")


class BadTraffic(ValueError):
    """The body is not a batch for this slot. The message says why."""


@dataclass(frozen=True)
class Batch:
    """Steps (with `inputs` and `acted`), or outcomes of earlier steps (`step`, and `measured` or `hazard`).

    `stream` names one run of one control loop, and `step` rises within it. Batches of steps are sent in order, and a
    step that was already received is ignored, so sending again is always safe. `model` is the candidate id of the
    model that was loaded for all these steps, or empty. NaN stands for "not known".
    """

    stream: str
    step: NDArray[np.int64]
    inputs: Floats | None = None
    acted: Floats | None = None
    by_model: Mask | None = None
    model: str = ""
    proposed: Floats | None = None
    signals: Floats | None = None
    signal_names: tuple[str, ...] = ()
    model_seconds: Floats | None = None
    fallback_seconds: Floats | None = None
    start: Mask | None = None
    hazard: Mask | None = None
    measured: Floats | None = None
    time: Floats | None = None

    def __len__(self) -> int:
        return len(self.step)

    @property
    def columns(self) -> dict[str, NDArray[Any]]:
        return {name: column for name in COLUMNS if (column := getattr(self, name)) is not None}

    def take(self, rows: slice | NDArray[Any]) -> Self:
        taken: dict[str, Any] = {name: column[rows] for name, column in self.columns.items()}
        return replace(self, **taken)

    def encode(self) -> bytes:
        """The binary form."""
        columns = self.columns
        widths = {name: column.shape[1] if name in _MATRICES else 1 for name, column in columns.items()}
        header = json.dumps(self._labels() | {"rows": len(self), "columns": widths}).encode()
        header += b" " * (-len(header) % 8)
        with np.errstate(over="ignore"):
            cells = [np.asarray(column, dtype=COLUMNS[name]).tobytes() for name, column in columns.items()]
        return b"".join([MAGIC, len(header).to_bytes(4, "little"), header, *cells])

    def to_json(self) -> dict[str, Any]:
        """The JSON form."""
        lists = {name: np.where(np.isfinite(cells), cells, None).tolist() for name, cells in self.columns.items()}  # type: ignore[call-overload]
        return self._labels() | lists

    def _labels(self) -> dict[str, Any]:
        return {name: label for name in _LABELS if (label := getattr(self, name))}


def rows_per_batch(signature: Signature, signals: int = 0) -> int:
    """The most rows that fit a binary batch with every column."""
    row_bytes = 27 + 4 * (len(signature.inputs) + 3 * len(signature.outputs) + signals)
    return min(MAX_ROWS, (MAX_BYTES - MAX_HEADER_BYTES - 8) // row_bytes)


def decode(body: bytes, content_type: str, signature: Signature) -> Batch:
    """Raises BadTraffic, and nothing else, for any body that is not a batch for `signature`."""
    form = content_type.partition(";")[0].strip().lower()
    if form not in (BINARY, JSON):
        raise BadTraffic(f"Content-Type must be {BINARY} or {JSON}, not {form[:80]!r}")
    limit = MAX_BYTES if form == BINARY else MAX_JSON_BYTES
    if len(body) > limit:
        raise BadTraffic(f"a batch in {form} may have {limit >> 20} MiB; send fewer rows at once")
    labels, columns = _read_binary(body) if form == BINARY else _read_json(body)
    stream, model, names = _read_labels(labels)
    outputs = len(signature.outputs)
    _check_shapes(columns, dict.fromkeys(_MATRICES, outputs) | {"inputs": len(signature.inputs), "signals": len(names)})
    _check_cells(columns, signature)
    flags = {name: columns[name].astype(np.bool_) for name in _FLAGS if name in columns}
    if names and "signals" not in columns:
        raise BadTraffic("signal_names needs a column `signals`")
    if not model and "by_model" in flags and flags["by_model"].any():
        raise BadTraffic("by_model says that a model acted, so `model` must name it")
    fields: dict[str, Any] = columns | flags
    return Batch(stream=stream, model=model, signal_names=names, **fields)


def _read_object(text: bytes, known: tuple[str, ...], what: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadTraffic(f"{what} is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise BadTraffic(f"{what} must be a JSON object")
    if unknown := [key for key in fields if key not in known]:
        raise BadTraffic(f"unknown key {unknown[0][:80]!r} in {what}; the keys are {', '.join(known)}")
    return fields


def _read_binary(body: bytes) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    if len(body) < 8 or body[:4] != MAGIC:
        raise BadTraffic(f"a binary batch starts with {MAGIC.decode()} and the length of its header")
    at = 8 + int.from_bytes(body[4:8], "little")
    if at > min(len(body), 8 + MAX_HEADER_BYTES):
        raise BadTraffic(f"the header's length must be little-endian, inside the body, and at most {MAX_HEADER_BYTES}")
    header = _read_object(body[8:at], (*_LABELS, "rows", "columns"), "the header")
    rows, widths = header.get("rows"), header.get("columns")
    if type(rows) is not int or not 1 <= rows <= MAX_ROWS:
        raise BadTraffic(f"rows must be a whole number from 1 to {MAX_ROWS}")
    if not isinstance(widths, dict):
        raise BadTraffic("columns must map each column's name to its cells per row")
    for name, width in widths.items():
        if name not in COLUMNS:
            raise BadTraffic(f"unknown column {name[:80]!r}; the columns are {', '.join(COLUMNS)}")
        if type(width) is not int or not 0 <= width <= MAX_BYTES or (name not in _MATRICES and width != 1):
            raise BadTraffic(f"columns.{name} must be {'its cells per row' if name in _MATRICES else 1}")
    size = at + sum(rows * width * np.dtype(COLUMNS[name]).itemsize for name, width in widths.items())
    if size != len(body):
        raise BadTraffic(f"the header describes {size} bytes, and the body has {len(body)}")
    columns = {}
    for name, kind in COLUMNS.items():
        if name in widths:
            cells = np.frombuffer(body, kind, rows * widths[name], at)
            at += cells.nbytes
            cells = cells if cells.flags.aligned else cells.copy()
            columns[name] = cells.reshape(rows, widths[name]) if name in _MATRICES else cells
    return header, columns


def _read_json(body: bytes) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    fields = _read_object(body, (*_LABELS, *COLUMNS), "the body")
    return fields, {name: _read_list(name, fields[name]) for name in COLUMNS if fields.get(name) is not None}


def _read_list(name: str, rows: Any) -> NDArray[Any]:
    matrix = name in _MATRICES
    if not isinstance(rows, list) or (matrix and not all(isinstance(row, list) for row in rows)):
        raise BadTraffic(f"{name} must be a list with one {'list' if matrix else 'value'} for each step")
    kinds = {type(cell) for row in (rows if matrix else [rows]) for cell in row}
    allowed, wanted = {int, float, type(None)}, "numbers, or null where one is not known"
    if name == "step":
        allowed, wanted = {int}, "whole numbers"
    if name in _FLAGS:
        allowed, wanted = {int, bool}, "true or false"
    if not kinds <= allowed:
        raise BadTraffic(f"{name} must hold {wanted}")
    try:
        with np.errstate(over="ignore"):
            return np.array(rows, dtype=COLUMNS[name])
    except OverflowError:
        raise BadTraffic(f"{name} holds a number that is out of range") from None
    except ValueError:
        raise BadTraffic(f"the rows of {name} differ in length") from None


def _read_labels(fields: dict[str, Any]) -> tuple[str, str, tuple[str, ...]]:
    stream, model, names = fields.get("stream"), fields.get("model") or "", fields.get("signal_names") or []
    if not isinstance(stream, str) or not _LABEL.fullmatch(stream):
        raise BadTraffic("stream is needed: up to 64 letters, digits, dots and dashes, new for each run of the loop")
    if not isinstance(model, str) or (model and not _LABEL.fullmatch(model)):
        raise BadTraffic("model must be the candidate id from the release's manifest")
    if not isinstance(names, list) or not all(isinstance(name, str) and 0 < len(name) <= 128 for name in names):
        raise BadTraffic("signal_names must be a list of names")
    if len(set(names)) < len(names) or len(names) > MAX_SIGNALS:
        raise BadTraffic(f"signal_names may list {MAX_SIGNALS} names, each once")
    return stream, model, tuple(names)


def _check_shapes(columns: dict[str, NDArray[Any]], widths: dict[str, int]) -> None:
    rows = len(columns.get("step", ()))
    if not 1 <= rows <= MAX_ROWS:
        raise BadTraffic(f"step must number 1 to {MAX_ROWS} rows")
    if any(name not in _LATE for name in columns):
        if missing := [name for name in ("inputs", "acted") if name not in columns]:
            raise BadTraffic(f"a batch of steps needs {missing[0]}; a batch of outcomes has only {', '.join(_LATE)}")
    elif len(columns) == 1:
        raise BadTraffic("a batch needs inputs and acted, or else measured or hazard")
    for name, column in columns.items():
        if len(column) != rows:
            raise BadTraffic(f"{name} has {len(column)} rows, and step has {rows}")
        if name in _MATRICES and column.shape[1] != widths[name]:
            source = "signal_names lists" if name == "signals" else "the slot has"
            raise BadTraffic(f"{name} has {column.shape[1]} cells a row, and {source} {widths[name]}")


def _check_cells(columns: dict[str, NDArray[Any]], signature: Signature) -> None:
    step = columns["step"]
    if step.min() < 0 or step.max() > MAX_STEP:
        raise BadTraffic("step must lie between 0 and 2^53")
    if "inputs" in columns and (step[1:] <= step[:-1]).any():
        raise BadTraffic("step must rise from row to row")
    for name in _FLAGS:
        if name in columns and columns[name].max() > 1:
            raise BadTraffic(f"{name} must hold true or false (1 or 0)")
    for name in ("model_seconds", "fallback_seconds"):
        if name in columns and (columns[name] < 0).any():
            raise BadTraffic(f"{name} cannot be negative")
    if (classes := signature.outputs[0].classes) and "measured" in columns:
        known = columns["measured"][np.isfinite(columns["measured"])]
        if not np.isin(known, np.arange(len(classes))).all():
            raise BadTraffic(f"measured must hold the index of a class, from 0 to {len(classes) - 1}")

"""The parent's side of work on a PyTorch file. A child's reply is read as JSON and raw numbers, never unpickled."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from interlock.artifacts.candidate import Candidate, StateTensor
from interlock.artifacts.confine import client
from interlock.artifacts.confine.job import Job, Warmth
from interlock.artifacts.errors import BadCandidate, Incomplete
from interlock.artifacts.export.form import Original
from interlock.artifacts.export.formats import Format
from interlock.artifacts.export.vetting import read_onnx
from interlock.artifacts.export.wiring import Array, Tensors
from interlock.artifacts.slot import Slot

MAX_REPLY_BYTES = 32 << 20
MAX_COLUMNS = 1 << 18

_CODES = ("format", "load", "weights", "nan_weights", "inputs", "outputs", "not_repeatable", "state", "run", "convert")


@dataclass(frozen=True)
class Pass:
    """The first `rows` probes in batches of `size`, with state carried through runs of `steps`."""

    rows: int
    size: int
    steps: int = 1


@dataclass(frozen=True)
class Results:
    """A pass is None if the model cannot take batches of that size."""

    passes: Sequence[Tensors | None]
    recurrent: bool = False
    float64: bool = False


class _Reply(BaseModel):
    problem: tuple[str, str] | None = None
    state: list[StateTensor] = []
    notes: Annotated[list[str], Field(max_length=8)] = []
    passes: list[dict[str, Annotated[int, Field(ge=1, le=MAX_COLUMNS)]] | None] = []
    recurrent: bool = False
    float64: bool = False


def private_paths(slot: Slot) -> list[str]:
    tables = (slot.data.train, slot.data.validation, slot.data.holdout, slot.data.ood, slot.data.probes)
    return [str(path.absolute()) for path in tables if path]


def convert(
    candidate: Candidate, file: Path, kind: Format, x: Array, slot: Slot, scratch: Path
) -> tuple[Original, list[str]]:
    """The model as ONNX, and notes on what was done to it."""
    request = {"task": "export", "opset": slot.edge.opset}
    reply, folder = _ask(candidate, file, kind, x, slot, scratch, request, "export")
    if not (folder / "model.onnx").is_file():
        raise _malformed("export")
    try:
        graph, _ = read_onnx(folder / "model.onnx")
    except Incomplete:
        raise _malformed("export") from None
    taken = {each.name for each in graph.graph.input}
    unread = {entry.output for entry in reply.state if entry.input not in taken}  # written, but only as a cache
    for output in [output for output in graph.graph.output if output.name in unread]:
        graph.graph.output.remove(output)
    state = tuple(entry for entry in reply.state if entry.input in taken)
    manifest = candidate.manifest.model_copy(update={"state": state} if reply.state else {})
    return Original(graph, manifest), [client.printable(note, 200) for note in reply.notes]


def evaluate(
    candidate: Candidate,
    file: Path,
    kind: Format,
    x: Array,
    passes: Sequence[Pass],
    slot: Slot,
    scratch: Path,
    gate: str,
) -> Results:
    request = {"task": "evaluate", "passes": [vars(each) for each in passes]}
    reply, folder = _ask(candidate, file, kind, x, slot, scratch, request, gate)
    if len(reply.passes) != len(passes) or not reply.passes[0]:
        raise _malformed(gate)
    results: list[Tensors | None] = []
    for number, (asked, widths) in enumerate(zip(passes, reply.passes, strict=True)):
        path = folder / f"{number}.float64"
        if widths is None or widths != reply.passes[0]:  # an output with no batch axis
            results.append(None)
            continue
        if not path.is_file() or path.stat().st_size != 8 * asked.rows * sum(widths.values()):
            raise _malformed(gate)
        parts = np.split(np.fromfile(path).reshape(asked.rows, -1), np.cumsum(list(widths.values()))[:-1], axis=1)
        results.append({client.printable(name, 200): part for name, part in zip(widths, parts, strict=True)})
    return Results(results, reply.recurrent, reply.float64)


def _ask(
    candidate: Candidate,
    file: Path,
    kind: Format,
    x: Array,
    slot: Slot,
    scratch: Path,
    request: dict[str, Any],
    gate: str,
) -> tuple[_Reply, Path]:
    folder = Path(tempfile.mkdtemp(dir=scratch, prefix="child-")).absolute()
    manifest = candidate.manifest.model_dump(include={"factory", "arguments", "inputs", "outputs", "state"})
    request |= {"file": str(file.absolute()), "kind": kind, "manifest": manifest, "names": slot.signature.input_names}
    (folder / "request.json").write_text(json.dumps(request))
    x.astype(np.float64).tofile(folder / "rows.float64")
    home = str(candidate.folder.absolute())
    job = Job(
        ["python", "-m", "interlock.artifacts.export.torch_job", str(folder), home],
        folder=str(folder),
        cwd=str(folder),
        seconds=slot.edge.export_timeout,
        memory=slot.edge.export_memory,
        readable=[home],
        private=private_paths(slot),
    )
    warmth = Warmth.PROGRAMS if kind == "pt2" else Warmth.TORCH
    client.run(job, warmth, gate, f"loading and running {file.name}")
    path = folder / "reply.json"
    try:
        if not path.is_file() or path.stat().st_size > MAX_REPLY_BYTES:
            raise _malformed(gate)
        reply = _Reply.model_validate_json(path.read_bytes())
    except ValidationError:
        raise _malformed(gate) from None
    if reply.problem:
        client.require_room(folder)
        what, message = reply.problem[0], client.printable(reply.problem[1].replace(f"{home}/", ""), 900)
        if what == "missing_file":
            raise Incomplete(f"{gate}.missing_file", message)
        raise BadCandidate(f"{gate}.{what if what in _CODES else 'load'}", message)
    return reply, folder


def _malformed(gate: str) -> BadCandidate:
    return BadCandidate(f"{gate}.malformed", "the candidate's code exited early, or spoilt the results of its own run")

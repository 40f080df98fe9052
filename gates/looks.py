"""A model's predictions on the holdout: computed once, stored, and read back a chunk at a time.

The file is named for the model, the holdout's rows and their order. It holds no input and no label, and ends with a
digest of its name and content, so one that was damaged or swapped is computed again.
"""

import hashlib
import os
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from interlock.artifacts.dataset import stamp_of
from interlock.artifacts.dataset.table import SKETCH_SIZE, Table
from interlock.artifacts.errors import BadCandidate, BadEnvironment
from interlock.controller.durable import is_there, make_folder, partial_path, sync_folder, write_atomically
from interlock.controller.prediction import Prediction
from interlock.controller.signature import Floats

if TYPE_CHECKING:
    from interlock.controller.runner import Model

BATCH_TOLERANCE = 0.01  # of an output's magnitude, which leaves room for fp16
HEAVY_BYTES = 100_000  # a smaller model spends its time in Python, where a second thread only waits


def look(folder: Path, model: Model, table: Table) -> Iterator[Prediction]:
    """One prediction for each of `table.chunks()`."""
    path = folder / f"{model.identity}.{table.digest}.{table.arrangement}.npy"
    try:
        if not _is_whole(path, stamp_of(path)):
            _store(path, model, table)
        with path.open("rb") as file:
            record = _header(file)[1]
            for start in range(0, len(table), table.chunk_rows):
                stored = np.fromfile(file, record, min(table.chunk_rows, len(table) - start))
                yield Prediction({role: np.ascontiguousarray(stored[role]) for role in model.binding.outputs})
    except OSError as error:
        raise BadEnvironment(f"predictions could not be kept in {folder}: {error.strerror}") from None


def budgets(folder: Path, table: Table) -> list[str]:
    """The holdouts that a look at `table` is charged to: itself, and each earlier one that has half its rows or more.

    So cutting or mending a few rows gives no new budget. The share is estimated from bottom-k sketches.
    """
    digests = {table.digest}
    if not is_there(own := folder / f"{table.digest}.sketch"):
        write_atomically(own, table.sketch.astype("<u8").tobytes())
    for path in folder.glob("*.sketch"):
        earlier = np.fromfile(path, "<u8")
        comparable = table.sketch if len(earlier) < SKETCH_SIZE else table.sketch[table.sketch <= earlier[-1]]
        if 2 * np.isin(comparable, earlier).sum() >= max(len(comparable), 1):
            digests.add(path.stem)
    return sorted(digests)


def predictions(model: Model, table: Table) -> Iterator[Prediction]:
    """One for each of `table.chunks()`. A recurrent model runs through each sequence from its initial state."""
    if model.binding.state is None:
        with ThreadPoolExecutor(1) as pool:
            yield from (_same_alone(model, rows.x, _in_halves(model, rows.x, pool)) for rows, _ in table.chunks())
        return
    whole = model.predict(table.x, table.starts)
    for start in range(0, len(table), table.chunk_rows):
        yield whole.rows(slice(start, start + table.chunk_rows))


def _same_alone(model: Model, x: Floats, prediction: Prediction) -> Prediction:
    """A controller runs one row at a time, so some rows of the first batch and of the last are run again that way.

    One row may differ honestly, where rounding takes it over a step in the model.
    """
    rows = np.unique(np.array([0, 1, 2, -3, -2, -1]) % len(x))
    alone = [model.predict(x[row : row + 1]).tensors for row in rows]
    for role, tensor in prediction.tensors.items():
        batched, single = tensor[rows].astype(np.float64), np.vstack([each[role] for each in alone])
        with np.errstate(invalid="ignore"):
            room = BATCH_TOLERANCE * np.abs(batched).max(axis=0) + 1e-5
            differs = (np.abs(batched - single) > room) | (np.isnan(batched) != np.isnan(single))
        if differs.any(axis=1).sum() > 1:
            message = f"a row's {role} is not the same alone as in a batch; a model must not depend on the batch's size"
            raise BadCandidate("parity.batch_dependent", message)
    return prediction


def _in_halves(model: Model, x: Floats, pool: Executor) -> Prediction:
    """On two cores. The cut falls between batches, so the result is the same as on one."""
    from interlock.controller.runner import BATCH_ROWS

    cut = len(x) // (2 * BATCH_ROWS) * BATCH_ROWS
    if not cut or model.binding.single_row or len(model.onnx) < HEAVY_BYTES:
        return model.predict(x)
    first, second = pool.submit(model.predict, x[:cut]), model.predict(x[cut:])
    return Prediction.joined([first.result().tensors, second.tensors])


def _store(path: Path, model: Model, table: Table) -> None:
    make_folder(path.parent)
    with partial_path(path.parent) as partial:
        with partial.open("x+b") as file:
            for prediction in predictions(model, table):
                record = np.dtype([(role, "<f4", part.shape[1:]) for role, part in prediction.tensors.items()])
                if not file.tell():
                    header = {"descr": record.descr, "fortran_order": False, "shape": (len(table),)}
                    np.lib.format.write_array_header_1_0(file, header)
                file.write(np.hstack(list(prediction.tensors.values()), dtype="<f4").data)
            file.write(_digest(path.name, file, file.tell()))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    sync_folder(path.parent)


def _header(file: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    np.lib.format.read_magic(file)
    shape, _, record = np.lib.format.read_array_header_1_0(file)
    return shape, record


def _digest(name: str, file: IO[bytes], length: int) -> bytes:
    digest = hashlib.sha256(name.encode())
    file.seek(0)
    for start in range(0, length, 1 << 20):
        digest.update(file.read(min(1 << 20, length - start)))
    return digest.digest()


@lru_cache(maxsize=64)
def _is_whole(path: Path, stamp: object) -> bool:
    """Several gates read one file, so it is hashed again only when its `stamp` has changed."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        return _digest(path.name, file, path.stat().st_size - hashlib.sha256().digest_size) == file.read()
    return False

"""The command of a confined child: exports a PyTorch model, or runs it on probes."""

import json
import os
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from interlock.artifacts.candidate import Manifest
from interlock.artifacts.errors import BadCandidate
from interlock.artifacts.export.torch_core import EachAlone, TorchCore
from interlock.artifacts.export.torch_export import to_onnx
from interlock.artifacts.export.torch_load import load
from interlock.artifacts.export.wiring import Array, Tensors, drive, state_outputs

MAPPED_ROWS = 256


def answer(folder: Path) -> dict[str, Any]:
    request = json.loads((folder / "request.json").read_text())
    manifest = Manifest(model=("model",), **request["manifest"])
    x = np.fromfile(folder / "rows.float64").reshape(-1, len(request["names"]))
    core = TorchCore(load(Path(request["file"]), request["kind"], manifest), manifest, request["names"], x)
    if request["task"] == "export":
        return to_onnx(core, manifest, x, request["opset"], folder / "model.onnx")
    passes = [
        _evaluate(core, manifest, x[: each["rows"]], each["size"], each["steps"], folder / f"{number}.float64")
        for number, each in enumerate(request["passes"])
    ]
    return {"passes": passes, "recurrent": core.recurrent, "float64": core.float64}


def _evaluate(
    core: TorchCore, manifest: Manifest, x: Array, size: int, steps: int, path: Path
) -> dict[str, int] | None:
    if size > 1 and (core.recurrent or core.wiring.batch):
        return None
    try:
        outputs = _drive(core, manifest, x, size, steps)
    except BadCandidate:
        if size == 1:
            raise
        return None
    for name in state_outputs(core.wiring, manifest, list(outputs)):
        del outputs[name]
    np.concatenate(list(outputs.values()), axis=1).tofile(path)
    return {name: table.shape[1] for name, table in outputs.items()}


def _drive(core: TorchCore, manifest: Manifest, x: Array, size: int, steps: int) -> Tensors:
    if size == 1 and (alone := EachAlone(core)).possible:
        with suppress(BadCandidate):  # vmap refuses some operators, such as those whose shape depends on a value
            return drive(alone, core.wiring, manifest, x, MAPPED_ROWS)
    return drive(core, core.wiring, manifest, x, size, steps)


def main(folder: Path, home: str) -> None:
    warnings.simplefilter("ignore")
    sys.dont_write_bytecode = True
    sys.path[0] = home
    os.chdir(home)
    try:
        reply = answer(folder)
    except BadCandidate as error:
        reply = {"problem": [error.code.partition(".")[2], error.message]}
    (folder / "reply.json").write_text(json.dumps(reply))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])

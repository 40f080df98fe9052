"""`interlock guard`: a copy of a candidate, with a guard fitted to its model."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import yaml

from interlock.artifacts.candidate import MANIFEST, Candidate, open_candidate
from interlock.artifacts.confine.client import keep_private
from interlock.artifacts.dataset import Dataset
from interlock.artifacts.errors import BadConfig
from interlock.artifacts.export.pipeline import export_opened
from interlock.artifacts.guard.fit import Fitted, fit_guard
from interlock.artifacts.guard.spec import FILE
from interlock.artifacts.intake import copy_candidate
from interlock.controller.durable import is_there
from interlock.daemon.manifest import files_of
from interlock.gates.policy import load_slot


def guard_candidate(slot_file: Path, source: Path, out: Path, scratch: Path) -> Fitted:
    """A guard that the candidate already has is replaced."""
    if is_there(out) and (not out.is_dir() or any(out.iterdir())):
        raise BadConfig(f"--out: {out} is not empty; name a new folder")
    slot = load_slot(slot_file)
    keep_private(*files_of(slot))
    for name in ("copy", "opened"):
        (scratch / name).mkdir()
    opened = open_candidate(copy_candidate(source, scratch / "copy"), scratch / "opened")
    plain = replace(opened, manifest=opened.manifest.model_copy(update={"guard": None}))
    data = Dataset(slot, rehearsal=True)
    model = export_opened(plain, slot, data, scratch).model
    calibrate = not slot.gates.calibration.waive
    fitted = fit_guard(model, slot.signature, data.training(plain.train), data.validation, calibrate)
    if not (plain.manifest.recipe or slot.gates.reproducibility.waive):
        fitted.notes.append("it has no recipe, so it will fail reproducibility unless the slot waives that gate")
    _write(opened, fitted, out)
    return fitted


def _write(candidate: Candidate, fitted: Fitted, out: Path) -> None:
    """Whole or not at all, since `out` may be in an inbox."""
    name = candidate.manifest.guard or FILE
    if not candidate.manifest.guard and is_there(candidate.folder / name):
        raise BadConfig(f"the candidate has a file of its own called {name}; rename it")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".guard-") as hidden:
        folder = Path(hidden, "candidate")
        folder.mkdir()
        for path in sorted(candidate.folder.rglob("*")):
            if path.is_dir():
                (folder / path.relative_to(candidate.folder)).mkdir()
            elif path.parent != candidate.folder or path.name.lower() not in (MANIFEST, "candidate.yml"):
                shutil.copyfile(path, folder / path.relative_to(candidate.folder))
        fields = candidate.manifest.model_dump(mode="json", exclude_defaults=True) | {"guard": name}
        (folder / MANIFEST).write_text(yaml.safe_dump(fields, sort_keys=False, default_flow_style=None))
        (folder / name).write_text(fitted.guard.model_dump_json(exclude_defaults=True) + "\n")
        folder.rename(out)

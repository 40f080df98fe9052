"""Runs a candidate's recipe, confined, in a copy of its folder from which the model has been taken."""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from interlock.artifacts.candidate import Candidate
from interlock.artifacts.confine import client
from interlock.artifacts.confine.job import Job, Warmth
from interlock.artifacts.errors import BadCandidate
from interlock.artifacts.export.offline import private_paths
from interlock.artifacts.slot import Slot

SECONDS = 600
MEMORY = 8 << 30


def run_recipe(
    candidate: Candidate,
    slot: Slot,
    table: Path,
    scratch: Path,
    *,
    env: Mapping[str, str] | None = None,
    files: Mapping[str, Path] | None = None,
    without: Sequence[str] = (),
    seconds: float = SECONDS,
    memory: int = MEMORY,
) -> Candidate:
    """The candidate as the recipe left it.

    Each of `files` is copied in, and named by its environment variable. The files in `without` are left out.
    """
    manifest = candidate.manifest
    require_recipe(candidate)
    folder = Path(tempfile.mkdtemp(dir=scratch, prefix="recipe-")).absolute()
    work = _copy(candidate, folder / "candidate", without)
    variables = dict(env or {})
    for name, file in {"INTERLOCK_TRAIN": table, **(files or {})}.items():
        (folder / name.lower()).mkdir()
        variables[name] = str(shutil.copyfile(file, folder / name.lower() / file.name))
    job = Job(manifest.recipe, str(folder), str(work), seconds, memory, private=private_paths(slot), env=variables)
    client.run(job, _warmth(candidate), "reproducibility", "the recipe")
    rebuilt = Candidate(work, manifest.model_copy(update={"edge": None, "seeds": ()}))
    for name in manifest.model:
        if not rebuilt.model_file(name).is_file():
            client.require_room(folder)
            raise BadCandidate("reproducibility.no_model", f"the recipe finished without writing {name}")
    return rebuilt


def require_recipe(candidate: Candidate) -> None:
    if not candidate.manifest.recipe:
        raise BadCandidate(
            "reproducibility.no_recipe",
            "the candidate has no recipe; add `recipe: [python, train.py]` to candidate.yaml, with a script that reads "
            "$INTERLOCK_TRAIN and writes the model file, or ask for the slot to waive this gate",
        )


def _copy(candidate: Candidate, work: Path, without: Sequence[str]) -> Path:
    products = [candidate.folder / name for name in (*candidate.products, *without)]
    left_out = {*products, *(path.with_name(f"{path.name}.data") for path in products)}

    def ignored(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(folder, name) in left_out]

    shutil.copytree(candidate.folder, work, ignore=ignored, copy_function=shutil.copyfile)
    for path in (work, *work.rglob("*")):
        path.chmod(0o700)
    return work


def _warmth(candidate: Candidate) -> Warmth:
    """A guess from the source. A wrong one costs only time."""
    source = b"".join(path.read_bytes() for path in candidate.folder.rglob("*.py") if path.is_file())
    if b"torch" not in source:
        return Warmth.NUMPY
    if b"onnx.export" in source and b"dynamo=False" not in source:
        return Warmth.EXPORTER
    return Warmth.PROGRAMS if b"torch.export" in source else Warmth.TRAINING

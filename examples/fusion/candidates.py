"""The demo's candidates: three sound ones, and one for each gate to stop."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from interlock.examples.harness import run_recipe

SLOTS = {"breeder": "breeder-heating", "burner": "burner-fuelling"}
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 2048\n"


@dataclass(frozen=True)
class Entry:
    """`stopped_by` is the one gate that must fail it; empty for a sound model."""

    machine: str
    name: str
    story: str
    stopped_by: str = ""
    options: str = ""
    manifest: Mapping[str, Any] = field(default_factory=dict)

    @property
    def slot(self) -> str:
        return SLOTS[self.machine]

    def train(self, site: Path) -> Path:
        """Writes the candidate's folder."""
        folder = site / "candidates" / self.name
        folder.mkdir(parents=True)
        shutil.copyfile(Path(__file__).with_name(f"{self.machine}_recipe.py"), folder / "train.py")
        recipe = ["python", "train.py", *self.options.split()]
        run_recipe(folder, recipe, site / "data" / f"{self.machine}-train.csv")
        model = "model.pt2" if self.machine == "breeder" else "model.onnx"
        manifest = {"model": model, "outputs": ["value", "sigma", "abstain"], "recipe": recipe, **self.manifest}
        (folder / "candidate.yaml").write_text(yaml.safe_dump(manifest, sort_keys=False, default_flow_style=None))
        if self.stopped_by == "export":
            (folder / model).write_text(LFS_POINTER)
        if self.stopped_by == "reproducibility":
            shutil.copyfile(folder / model, folder / "checkpoint.onnx")
            (folder / "train.py").write_text('import shutil\n\nshutil.copy("checkpoint.onnx", "model.onnx")\n')
        return folder


FIRST = Entry("breeder", "heating-v1", "a PyTorch network, briefly trained", options="--steps 44")
SECOND = Entry("breeder", "heating-v2", "the same network, trained for longer", options="--steps 250")
BURNERS = (
    Entry("burner", "fuelling-v1", "a sound model, with modest claims", manifest={"claims": {"availability": 0.93}}),
    Entry("burner", "lfs-pointer", "checked out without Git LFS", "export"),
    Entry("burner", "missing-input", "trained without the helium share", "accuracy", "--ignore helium_share"),
    Entry("burner", "overconfident", "its sigma is half its error", "calibration", "--sigma-scale 0.5"),
    Entry("burner", "loose-clamp", "availability is clamped at 0.9998", "envelope", "--max-availability 0.9998"),
    Entry(
        "burner", "stale-edge", "its edge file has an old normaliser", "parity", "--stale-edge", {"edge": "edge.onnx"}
    ),
    Entry("burner", "never-doubts", "it acts at any plug field above the regime", "abstention", "--max-field 40"),
    Entry("burner", "copied-weights", "its recipe only copies a checkpoint", "reproducibility"),
    Entry("burner", "overclaims", "it claims 0.9998 availability", "claims", "", {"claims": {"availability": 0.9998}}),
)

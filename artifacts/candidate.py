"""A candidate's files, and what its candidate.yaml says about them."""

import re
import shlex
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from interlock.artifacts.archive import is_archive, is_clutter, unpack
from interlock.artifacts.edge_policy import MAX_MODEL_BYTES
from interlock.artifacts.errors import BadCandidate, BadConfig, Incomplete
from interlock.artifacts.yamlfile import AnyCase, Arguments, BadKey, Document, Interval, Names, Schema, listed

MANIFEST = "candidate.yaml"
MLFLOW_MANIFEST = "MLmodel"
MAX_MODELS = 32

OutputRole = Literal[
    "value", "sigma", "abstain", "logits", "probabilities", "confidence", "variance", "log_sigma", "log_variance",
    "state", "ignore",
]  # fmt: skip
ROLES: tuple[str, ...] = get_args(OutputRole)


def _inside(name: str) -> str:
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or "\0" in name or len(name.encode(errors="replace")) > 255:
        raise ValueError("must be a path inside the candidate's folder")
    return str(path)


def _words(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else value


def _roles(value: Any) -> Any:
    return re.split(r"[,\s]+", value) if isinstance(value, str) else value


File = Annotated[str, Field(min_length=1), AfterValidator(_inside)]
Files = Annotated[tuple[File, ...], BeforeValidator(listed), Field(max_length=MAX_MODELS)]
Numbers = Annotated[tuple[float, ...], BeforeValidator(listed), Field(min_length=1)]
Claimed = Annotated[
    Annotated[float, Tag("number")] | Annotated[Interval, Tag("interval")],
    Discriminator(lambda value: "interval" if isinstance(value, list | tuple) else "number"),
]
AnyRole = Annotated[OutputRole, AnyCase]


class InputTensor(Schema):
    name: str | None = Field(None, description="The tensor's name. Without names, entries are taken in order.")
    columns: Names = Field((), description="The slot's inputs, or groups of them, that fill it, in row-major order.")
    shape: tuple[Annotated[int, Field(ge=1)], ...] | None = Field(None, description="Of one row, without the batch.")


class StateTensor(Schema):
    input: str | None = Field(None, description="Without names, entries describe the state tensors in order.")
    output: str | None = None
    shape: tuple[Annotated[int, Field(ge=1, le=1 << 16)], ...] | None = Field(None, description="For a batch of 1.")
    initial: Numbers | None = Field(None, description="One number, or one per element. Default: zeros.")
    range: Interval | None = Field(None, description="Where the envelope is proved. Default: measured, with margin.")


class Scaling(Schema):
    """The model works in units of `(x - offset) / scale`."""

    offset: Numbers = (0.0,)
    scale: Numbers = (1.0,)


class Predicted(Schema):
    check: str = Field(pattern=r"^\w+\.\w+$", description="A check's code, such as accuracy.rmse.")
    subject: str = ""
    value: float | None = None
    band: Interval


class Manifest(Schema):
    model: Files = Field((), description="The offline model. Several files are an ensemble, whose spread is sigma.")
    factory: str | None = Field(None, pattern=r"^[\w./]+:[\w.]+$", description="module:function, for bare weights.")
    arguments: Arguments = Field({}, description="Passed to the factory.")
    edge: File | None = Field(None, description="A ready-made ONNX file. It ships, and parity holds it to `model`.")
    inputs: tuple[InputTensor, ...] = ()
    outputs: Annotated[tuple[AnyRole, ...] | dict[AnyRole, Names], BeforeValidator(_roles)] = Field(
        (), description="Each output's role, in order; or each role's tensors, by name."
    )
    state: tuple[StateTensor, ...] = ()
    input_scaling: Scaling | File | None = Field(None, description="Offset and scale, or a file that holds them.")
    output_scaling: Scaling | File | None = None
    guard: File | None = Field(None, description="Written by `interlock guard`. Export builds it into the ONNX file.")
    recipe: Annotated[tuple[Annotated[str, Field(pattern=r"^[^\x00]*$")], ...], BeforeValidator(_words)] = Field(
        (), description="The command that writes `model` again."
    )
    train: File | None = Field(None, description="Its own training table.")
    seeds: Files = Field((), description="Model files from different training seeds, for a gate to choose among.")
    claims: dict[str, Claimed] = Field({}, description="Figures that the author claims, by name.")
    regime: dict[str, Interval] = Field({}, description="The regime that the author claims, per input.")
    predicted: tuple[Predicted, ...] = Field((), description="Results that the author expects, stated beforehand.")
    description: str = ""

    @model_validator(mode="after")
    def _names_a_model(self) -> Self:
        if not self.model and not self.seeds:
            raise BadKey(("model",), "is needed: the model's file")
        if self.seeds and (self.edge or len(self.model) > 1):
            raise BadKey(("seeds",), "cannot be used with `edge` or an ensemble")
        if len(set(self.model)) < len(self.model):
            raise BadKey(("model",), "names a file twice")
        return self


@dataclass(frozen=True)
class Candidate:
    folder: Path
    manifest: Manifest

    @property
    def train(self) -> Path | None:
        return self.folder / self.manifest.train if self.manifest.train else None

    @property
    def products(self) -> list[str]:
        """The files that a recipe must do without."""
        return [*self.manifest.model, *self.manifest.seeds, *filter(None, [self.manifest.edge])]

    def with_model(self, name: str) -> Candidate:
        return Candidate(self.folder, self.manifest.model_copy(update={"model": (name,)}))

    def model_file(self, name: str) -> Path:
        """The file itself, or the one that an MLflow folder points to."""
        path = self.folder / name
        return _mlflow_model(path) if (path / MLFLOW_MANIFEST).is_file() else path


def open_candidate(path: Path, scratch: Path) -> Candidate:
    """`scratch` is an empty folder, for what must be unpacked."""
    if path.is_file() and is_archive(path):
        path = unpack(path, scratch / "unpacked")
    elif not path.is_dir():
        (folder := scratch / "lone").mkdir()
        for file in (path, *(path.parent.glob("*.onnx.data") if path.suffix.lower() == ".onnx" else ())):
            check_size(file)
            shutil.copyfile(file, folder / file.name)  # a child is given a folder, and no neighbours with it
        return Candidate(folder, Manifest.model_construct(model=(path.name,)))
    entries = [entry for entry in path.iterdir() if not is_clutter(entry.name)]
    while len(entries) == 1 and entries[0].is_dir():
        path = entries[0]
        entries = [entry for entry in path.iterdir() if not is_clutter(entry.name)]
    manifests = [entry for entry in entries if entry.name.lower() in (MANIFEST, "candidate.yml")]
    if len(manifests) > 1:
        raise BadCandidate("export.manifest", f"there are two manifests; keep only {MANIFEST}")
    if manifests:
        candidate = Candidate(path, _read_manifest(manifests[0]))
    elif (path / MLFLOW_MANIFEST).is_file():
        candidate = Candidate(path, Manifest(model=(".",)))
    else:
        raise Incomplete("export.no_manifest", f"the folder has no {MANIFEST}; the shortest is `model: model.onnx`")
    for key, name in _needed(candidate):
        if not (path / name).exists():
            alike = [entry.name for entry in entries if entry.name.lower() == name.lower()]
            hint = f"; there is {alike[0]}, and letter case matters" if alike else ""
            raise Incomplete("export.missing_file", f"{MANIFEST} names {name} in `{key}`, and it is not there{hint}")
    return candidate


def check_size(path: Path) -> None:
    if (size := path.stat().st_size) > MAX_MODEL_BYTES:
        raise BadCandidate("export.too_large", f"{path.name} has {size >> 20} MiB; a model file may have 1 GiB")


def _read_manifest(path: Path) -> Manifest:
    try:
        return Document.read(path).validate(Manifest)
    except BadConfig as error:
        whole = path.is_file() and path.read_bytes().rstrip(b"\0").endswith(b"\n") and "is needed" not in str(error)
        kind = BadCandidate if whole and "special characters" not in str(error) else Incomplete
        raise kind("export.manifest", str(error).replace(f"{path.parent}/", "")) from None


def _needed(candidate: Candidate) -> Iterator[tuple[str, str]]:
    manifest = candidate.manifest
    for key in ("model", "seeds", "edge", "train", "input_scaling", "output_scaling", "guard"):
        names = listed(getattr(manifest, key))
        yield from ((key, name) for name in (names if isinstance(names, list | tuple) else ()))
    if len(manifest.recipe) > 1 and re.fullmatch(r"[\w-][\w/-]{0,200}\.(py|sh)", manifest.recipe[1]):
        yield "recipe", manifest.recipe[1]


def _mlflow_model(folder: Path) -> Path:
    try:
        flavors = Document.read(folder / MLFLOW_MANIFEST).fields["flavors"]
        if "onnx" in flavors:
            return folder / _inside(flavors["onnx"]["data"])
        if "pytorch" in flavors:
            data = folder / _inside(flavors["pytorch"]["model_data"])
            return next(iter(sorted(data.glob("model.pt*"))), data / "model.pth")
    except BadConfig, LookupError, TypeError, ValueError, AttributeError:
        raise Incomplete(
            "export.manifest", f"{MLFLOW_MANIFEST} does not say where in its folder the model is"
        ) from None
    raise BadCandidate(
        "export.format",
        f"this MLflow model's flavors are {', '.join(map(str, flavors))}; log it with the onnx or pytorch flavor",
    )

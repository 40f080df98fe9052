"""Loads a PyTorch file, on the CPU and in eval mode. This runs foreign code, so only confined children import it."""

import importlib
import pickle
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch.jit import _serialization

from interlock.artifacts.candidate import Manifest
from interlock.artifacts.errors import BadCandidate
from interlock.artifacts.export.torch_eval import program_to_eval, trace_to_eval

_CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "weights")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "model.")


@contextmanager
def blamed(code: str, doing: str) -> Iterator[None]:
    """Whatever foreign code raises is the candidate's fault, and is told with the line of the author's own file."""
    try:
        yield
    except BadCandidate:
        raise
    except Exception as error:
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(sys.path[0])]
        place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        while type(error).__module__.startswith("torch.onnx") and isinstance(error.__cause__, Exception):
            error = error.__cause__  # the exporter's own message says only how to report a bug
        lines = str(error).strip().splitlines() or [""]
        said = lines[-1] if "TorchScript" in lines[0] else " ".join(lines[:4])
        if isinstance(error, ModuleNotFoundError | FileNotFoundError):
            code, said = "missing_file", f"{said}; put it in the candidate's folder"
        elif isinstance(error, PermissionError):
            said += "; a candidate's code runs confined, with no network, and may only read its own folder"
        raise BadCandidate(f"export.{code}", f"{doing}{place}: {type(error).__name__}: {said}") from None


def load(path: Path, kind: str, manifest: Manifest) -> Any:
    """A module, or an exported program."""
    with blamed("load", f"{path.name} could not be loaded"):
        if kind == "pt2":
            model = program_to_eval(_load_program(path))
        elif kind == "torchscript":
            model = trace_to_eval(_serialization.load(path, map_location="cpu").eval())
        else:
            model = _load_module(path, kind, manifest)
            model.eval()
    for name, tensor in (model.state_dict if kind == "pt2" else model.state_dict()).items():
        if isinstance(tensor, torch.Tensor) and tensor.isnan().any():
            raise BadCandidate("export.nan_weights", f"the weights {name!r} hold NaN; training diverged")
    return model


def _load_program(path: Path) -> Any:
    """torch.export.load has no `map_location`, so each device is read as the CPU."""
    from torch._export.serde import serialize
    from torch.export.pt2_archive import _package

    for module in (serialize, _package):
        module.deserialize_device = lambda _: torch.device("cpu")  # type: ignore[attr-defined]
    torch.serialization.register_package(0, lambda _: None, lambda storage, _: storage)
    with path.open("rb") as file:
        return torch.export.load(file)


def _load_module(path: Path, kind: str, manifest: Manifest) -> torch.nn.Module:
    sys.path += [str(code) for code in (path.parent.parent / "code",) if code.is_dir()]  # where MLflow keeps it
    if kind == "safetensors":
        saved: Any = safetensors.torch.load(path.read_bytes())
    else:
        try:
            saved = torch.load(path, map_location="cpu", weights_only=False)
        except EOFError, pickle.UnpicklingError:
            raise BadCandidate("export.missing_file", f"{path.name} is cut short; copy it again") from None
        except AttributeError as error:
            raise BadCandidate(
                "export.load", f"{path.name} is a pickled module whose class is not here ({error}); save it as .pt2"
            ) from None
    if isinstance(saved, Mapping):
        saved = next((saved[k] for k in _CHECKPOINT_KEYS if isinstance(saved.get(k), Mapping | torch.nn.Module)), saved)
    if isinstance(saved, torch.nn.Module):
        return saved
    if not isinstance(saved, Mapping):
        raise BadCandidate("export.format", f"{path.name} holds a {type(saved).__name__}, not a model or its weights")
    if manifest.factory is None:
        raise BadCandidate(
            "export.format",
            f"{path.name} holds weights and no model; put it in a folder with the model's code, and add "
            "`factory: module:function` to candidate.yaml",
        )
    return _fill(_build(manifest.factory, manifest.arguments), dict(saved), path)


def _build(factory: str, arguments: Mapping[str, Any]) -> torch.nn.Module:
    source, _, function = factory.partition(":")
    name = source.removesuffix(".py").replace("/", ".")
    if Path(f"{name}.py").is_file():
        sys.modules.pop(name, None)  # the candidate's own module outranks one of the same name that is loaded
    with blamed("load", f"the factory {factory} failed"):
        model = reduce(getattr, function.split("."), importlib.import_module(name))(**arguments)  # type: ignore[operator]
    if not isinstance(model, torch.nn.Module):
        raise BadCandidate("export.load", f"the factory {factory} gave a {type(model).__name__}, not a torch.nn.Module")
    return model


def _fill(model: torch.nn.Module, weights: dict[str, Any], path: Path) -> torch.nn.Module:
    wanted = model.state_dict(keep_vars=True)
    for prefix in _WRAPPER_PREFIXES:  # DataParallel, torch.compile and Lightning each add one
        if not weights.keys() & wanted.keys() and all(name.startswith(prefix) for name in weights):
            weights = {name.removeprefix(prefix): tensor for name, tensor in weights.items()}
    given = {id(wanted[name]) for name in weights.keys() & wanted.keys()}  # tied weights are stored once
    missing = [name for name, tensor in wanted.items() if id(tensor) not in given and "num_batches_tracked" not in name]
    for names, how in ((missing, "lacks"), ([name for name in weights if name not in wanted], "has no place for")):
        if names:
            who = path.name if how == "lacks" else "the factory's model"
            raise BadCandidate("export.weights", f"{who} {how} {len(names)} tensors: {', '.join(map(str, names[:8]))}")
    with blamed("weights", f"{path.name} does not fit the factory's model"):
        if any(t.dtype == torch.float64 and wanted[name].dtype == torch.float32 for name, t in weights.items()):
            model.double()  # the weights must not be rounded before parity has seen them
        torch.nn.Module.load_state_dict(model, weights, strict=False)
    return model

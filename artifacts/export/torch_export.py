"""Writes a loaded PyTorch model as ONNX. State that it kept in buffers becomes inputs and outputs."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from interlock.artifacts.candidate import Manifest, StateTensor
from interlock.artifacts.errors import BadCandidate
from interlock.artifacts.export.torch_core import TorchCore
from interlock.artifacts.export.torch_load import blamed
from interlock.artifacts.export.wiring import Array, feeds_for

OPSET = 18


class _Explicit(torch.nn.Module):
    """Tensors in and tensors out, with the hidden state last on both sides."""

    def __init__(self, core: TorchCore) -> None:
        super().__init__()
        self.inner, self.core = core.module, core
        self.training = False

    def train(self, mode: bool = True) -> "_Explicit":
        return self

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        core, count = self.core, len(self.core.ports)
        saved = {name: core.get(name) for name in core.hidden}
        for name, state in zip(core.hidden, tensors[count:], strict=True):
            core.put(name, state.clone())
        outputs = (*core.call(*(tensor.clone() for tensor in tensors[:count])).values(), *map(core.get, core.hidden))
        for name, tensor in saved.items():
            core.put(name, tensor)
        return outputs


def to_onnx(core: TorchCore, manifest: Manifest, x: Array, opset: int | None, path: Path) -> dict[str, Any]:
    if core.hidden and core.wiring.memories:
        raise BadCandidate(
            "export.state", "the model takes state as an argument and keeps more in buffers; use one way"
        )
    outputs = list(core.run(feeds_for(core.wiring, np.resize(x, (core.wiring.batch or 1, x.shape[1])))))
    core.reset()
    rows = core.wiring.batch or (3 if _takes_batches(core, x) else 1)
    example = (*core.tensors(feeds_for(core.wiring, np.resize(x, (rows, x.shape[1])))), *core.hidden.values())
    inputs = [f"{port.name}_" if port.name in outputs else port.name for port in core.ports]
    free = {name: {0: "batch"} for name in inputs} if rows > 1 and not core.wiring.batch else None
    options: dict[str, Any] = {
        "input_names": [*inputs, *(f"{name}.in" for name in core.hidden)],
        "output_names": [*outputs, *(f"{name}.out" for name in core.hidden)],
        "opset_version": min(opset or OPSET, OPSET),
    }
    with blamed("convert", "the model could not be converted to ONNX"), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        if core.program and not core.hidden:
            _capture(core.program, None, path, options)
        elif core.program:
            _capture(_Explicit(core), example, path, options)
        elif isinstance(core.module, torch.jit.ScriptModule):
            model, arguments = _explicit_script(core, example) if core.hidden else (core.module, core.nest(example))
            torch.onnx.export(model, arguments, path, dynamo=False, dynamic_axes=free, **options)
        else:
            try:  # tracing takes a twentieth of the time, and capture knows more operators
                torch.onnx.export(_Explicit(core), example, path, dynamo=False, dynamic_axes=free, **options)
            except RuntimeError:
                _capture(_Explicit(core), example, path, options)
    branches = [each for each in said if "to a Python" in str(each.message) and "site-packages" not in each.filename]
    notes = [f"{Path(w.filename).name}:{w.lineno} reads a tensor in Python, which a trace fixes" for w in branches[:1]]
    notes += [f"hidden state made explicit: {', '.join(core.hidden)}"] if core.hidden else []
    declared = [*manifest.state, *[StateTensor()] * len(core.hidden)]
    state = [
        {"input": f"{name}.in", "output": f"{name}.out", "initial": saved.ravel().tolist(), "range": entry.range}
        for (name, saved), entry in zip(core.hidden.items(), declared, strict=False)
    ]
    return {"state": state, "notes": notes}


def _takes_batches(core: TorchCore, x: Array) -> bool:
    try:
        return all(tensor.shape[:1] == (3,) for tensor in core.run(feeds_for(core.wiring, x[:3])).values())
    except BadCandidate:
        return False


def _capture(model: Any, example: Any, path: Path, options: dict[str, Any]) -> None:
    program = torch.onnx.export(model, example or (), dynamo=True, verbose=False, **options)
    assert program is not None
    path.write_bytes(program.model_proto.SerializeToString())


def _explicit_script(core: TorchCore, example: tuple[torch.Tensor, ...]) -> tuple[Any, tuple[Any, ...]]:
    """The script as a function that takes its state and returns the next.

    Freezing leaves the state as the only attributes, and each read of one becomes the value last stored.
    """
    graph = torch._C._freeze_module(core.module._c)._get_method("forward").graph.copy()
    owner = next(graph.inputs())
    paths, current = {owner.unique(): ""}, {}
    graph.setInsertPoint(next(iter(graph.nodes())))
    for name in core.hidden:
        state = graph.addInput()
        state.setType(torch._C.TensorType.get())
        current[name] = graph.insert("aten::clone", [state])
    accesses = [node for node in graph.nodes() if node.kind() in ("prim::GetAttr", "prim::SetAttr")]
    for node in accesses:
        name = f"{paths[node.inputsAt(0).unique()]}.{node.s('name')}".lstrip(".")
        if node.kind() == "prim::SetAttr":
            current[name] = node.inputsAt(1)
        elif name in current:
            node.output().replaceAllUsesWith(current[name])
        else:
            paths[node.output().unique()] = name
    for node in reversed(accesses):
        if not any(output.uses() for output in node.outputs()):
            node.destroy()
    if owner.uses():
        raise BadCandidate(
            "export.state",
            f"the script changes its hidden state ({', '.join(core.hidden)}) inside a branch or a loop; take the state "
            "as an argument and return its next value",
        )
    graph.eraseInput(0)
    graph.setInsertPoint(graph.return_node())
    results = [next(graph.outputs()), *(current[name] for name in core.hidden)]
    together = graph.insertNode(graph.create("prim::TupleConstruct", results)).output()
    together.setType(torch._C.TupleType([value.type() for value in results]))
    graph.eraseOutput(0)
    graph.registerOutput(together)
    return torch._C._create_function_from_graph("forward", graph), tuple(tensor.clone() for tensor in example)

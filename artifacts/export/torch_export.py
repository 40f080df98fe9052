"""Writes a loaded PyTorch model as ONNX. State that it kept in buffers becomes inputs and outputs."""

import io
import operator
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from interlock.artifacts.candidate import Manifest, StateTensor
from interlock.artifacts.errors import BadCandidate
from interlock.artifacts.export.torch_core import TorchCore
from interlock.artifacts.export.torch_load import blamed
from interlock.artifacts.export.wiring import Array, Tensors, drive, feeds_for
from interlock.controller.runner import open_session

OPSET = 18

Example = tuple[torch.Tensor, ...]
Way = Callable[[TorchCore, Example, dict[str, Any], list[str]], bytes]

# A program made of these alone has no shapes, branches or side effects that a trace could get wrong.
_TRACEABLE = frozenset(
    """abs add addmm amax amin any batch_norm bitwise_or cat chunk clamp clamp_max clamp_min conv1d conv2d div dropout
    elu exp flatten full_like ge gelu gt hardtanh layer_norm le leaky_relu linear log log_softmax logical_or lt matmul
    maximum mean minimum mm mul neg ones_like pow relu rsub select sigmoid silu slice softmax softplus split sqrt square
    squeeze stack sub sum tanh to unsqueeze where zeros_like __or__ __and__ _assert_tensor_metadata""".split()  # noqa: SIM905
)


class _Explicit(torch.nn.Module):
    """Tensors in and tensors out, with the hidden state last on both sides."""

    def __init__(self, core: TorchCore) -> None:
        super().__init__()
        self.inner, self.core = core.module, core
        self.training = False

    def train(self, mode: bool = True) -> _Explicit:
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
    """Tries each way of exporting until one matches the model on `x`. If none does, parity will say so."""
    if core.hidden and core.wiring.memories:
        raise BadCandidate("export.state", "the model takes state as an argument and keeps more in buffers; use one")
    wanted = drive(core, core.wiring, manifest, x)
    core.reset()
    inputs = [f"{port.name}_" if port.name in wanted else port.name for port in core.ports]
    options: dict[str, Any] = {
        "input_names": [*inputs, *(f"{name}.in" for name in core.hidden)],
        "output_names": [*wanted, *(f"{name}.out" for name in core.hidden)],
        "opset_version": min(opset or OPSET, OPSET),
    }
    content, failure = b"", None
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for way, rows, free in _ways(core, x):
            example = (*core.tensors(feeds_for(core.wiring, np.resize(x, (rows, x.shape[1])))), *core.hidden.values())
            try:
                with blamed("convert", "the model could not be converted to ONNX"):
                    written = way(core, example, options, inputs if free else [])
                    matches = _matches(written, core, options, x, wanted, 1 if free else rows)
            except BadCandidate as error:
                failure = failure or error
                continue
            # What Python read from a tensor may be only the batch size, so a trace at one size has the last word.
            final = matches or (not free and bool(_branches(said)))
            content = written if final else content or written
            if final:
                break
    if not content:
        raise failure or AssertionError
    path.write_bytes(content)
    notes = [
        f"{Path(w.filename).name}:{w.lineno} reads a tensor in Python, which a trace fixes" for w in _branches(said)
    ]
    notes += [f"hidden state made explicit: {', '.join(core.hidden)}"] if core.hidden else []
    declared = [*manifest.state, *[StateTensor()] * len(core.hidden)]
    state = [
        {"input": f"{name}.in", "output": f"{name}.out", "initial": saved.ravel().tolist(), "range": entry.range}
        for (name, saved), entry in zip(core.hidden.items(), declared, strict=False)
    ]
    return {"state": state, "notes": notes}


def _ways(core: TorchCore, x: Array) -> Iterator[tuple[Way, int, bool]]:
    """Each way, with the rows of its example and whether its batch is free. A trace is the quicker by far."""
    simple = core.program is None or all(map(_is_traceable, core.program.graph.nodes))
    if not simple:
        yield _capture, core.wiring.batch or 1, False
    elif not core.recurrent and _takes_batches(core, x):
        yield _trace, 3, True
    if simple or core.wiring.batch:
        yield _trace, core.wiring.batch or 1, False
    if simple and not isinstance(core.module, torch.jit.ScriptModule):
        yield _capture, core.wiring.batch or 1, False


def _takes_batches(core: TorchCore, x: Array) -> bool:
    try:
        return all(tensor.shape[:1] == (3,) for tensor in core.run(feeds_for(core.wiring, x[:3])).values())
    except BadCandidate, ValueError:
        return False


def _is_traceable(node: torch.fx.Node) -> bool:
    name = getattr(getattr(node.target, "_schema", None), "name", "").removeprefix("aten::")
    unused = name == "sym_size" and not node.users
    return node.op in ("placeholder", "output") or node.target is operator.getitem or name in _TRACEABLE or unused


def _branches(said: Sequence[warnings.WarningMessage]) -> list[warnings.WarningMessage]:
    return [each for each in said if "to a Python" in str(each.message) and each.filename.startswith(sys.path[0])][:1]


def _matches(content: bytes, core: TorchCore, options: dict[str, Any], x: Array, wanted: Tensors, rows: int) -> bool:
    if core.float64:  # the runtime lacks many float64 operators, and the graph has yet to be narrowed
        return True
    session = open_session(content)
    taken = {each.name for each in session.get_inputs()}
    for at in range(len(x)):
        tensors = [*core.tensors(feeds_for(core.wiring, x[[at] * rows])), *core.hidden.values()]
        feeds = {
            name: each.numpy() for name, each in zip(options["input_names"], tensors, strict=True) if name in taken
        }
        for got, table in zip(session.run(None, feeds), wanted.values(), strict=False):
            if got.size != rows * table.shape[1]:
                return False
            if not np.allclose(got.reshape(rows, -1)[0], table[at], 1e-3, 1e-3 * np.abs(table).mean(), equal_nan=True):
                return False
    return True


def _trace(core: TorchCore, example: Example, options: dict[str, Any], free: list[str]) -> bytes:
    model: Any = _Explicit(core)
    if isinstance(core.module, torch.jit.ScriptModule):
        example = tuple(tensor.clone() for tensor in example)
        model, example = (_explicit_script(core), example) if core.hidden else (core.module, core.nest(example))
    axes = {name: {0: "batch"} for name in free}
    try:
        torch.onnx.export(model, example, file := io.BytesIO(), dynamo=False, dynamic_axes=axes, **options)  # type: ignore[arg-type]
    finally:
        core.reset()
    return file.getvalue()


def _capture(core: TorchCore, example: Example, options: dict[str, Any], free: list[str]) -> bytes:
    captured = core.program if core.program and not core.hidden else torch.export.export(_Explicit(core), example)
    for node in captured.graph.nodes:  # the exporter fails on clamp(0, 40.0), whose bounds are of two types
        if "clamp" in str(node.target) and any(type(each) is float for each in node.args):
            node.args = tuple(float(each) if type(each) is int else each for each in node.args)
    captured.graph_module.recompile()
    program = torch.onnx.export(captured, dynamo=True, verbose=False, **options)
    assert program is not None
    return bytes(program.model_proto.SerializeToString())


def _explicit_script(core: TorchCore) -> Any:
    """The script as a function that takes its state and returns the next.

    Freezing leaves the state as the only attributes, and each read of one becomes the value last stored.
    """
    graph: Any = torch._C._freeze_module(core.module._c)._get_method("forward").graph.copy()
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
    return torch._C._create_function_from_graph("forward", graph)

"""A loaded PyTorch model behind one way of calling it, with any state that it hides found out."""

import copy
import inspect
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from interlock.artifacts.candidate import Manifest
from interlock.artifacts.errors import BadCandidate
from interlock.artifacts.export.torch_load import blamed
from interlock.artifacts.export.wiring import Array, Port, Tensors, feeds_for, wire

_BOOKKEEPING = {*vars(torch.nn.Module()), "_flat_weights", "_flat_weight_refs", "num_batches_tracked"}


class TorchCore:
    """`hidden` holds the tensors that a call changes, by name, with their values as they were saved."""

    def __init__(self, model: Any, manifest: Manifest, names: Sequence[str], x: Array) -> None:
        self.program = model if isinstance(model, torch.export.ExportedProgram) else None
        with blamed("load", "the model could not be prepared"):
            self.module: Any = model.module(check_guards=False) if self.program else model
            if self.program:  # a program fixed at one batch size may well work at another, and export tries that
                self.module.validate_inputs = False
                self.in_spec = self.program.call_spec.in_spec  # `call_spec` builds a class each time it is read
            self.held = _holdings(self.module)
            floats = [each for each in self.held.values() if torch.is_tensor(each) and each.is_floating_point()]
            self.ports: Sequence[Port] = _declared(self.program) if self.program else self._arguments(manifest, floats)
        self.float64 = any(each.dtype == torch.float64 for each in floats) or self.ports[0].dtype == "float64"
        self.wiring = wire(self.ports, manifest, names)
        self.hidden: dict[str, torch.Tensor] = {}
        self._find_hidden_state(x)

    @property
    def recurrent(self) -> bool:
        return bool(self.hidden or self.wiring.memories)

    def call(self, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        """Inputs in the order of `ports`. The outputs keep their names if they have any."""
        if self.program:
            arguments, keywords = self.unflatten(tensors)
            return flatten(self.module(*arguments, **keywords))
        return flatten(self.module(*self.nest(tensors)))

    def unflatten(self, tensors: Sequence[Any]) -> Any:
        return pytree.tree_unflatten(tensors, self.in_spec)

    def nest(self, tensors: Sequence[Any]) -> tuple[Any, ...]:
        """An LSTM takes its two states as one argument."""
        last = self.arity - 1
        return tuple(tensors) if len(tensors) <= self.arity else (*tensors[:last], tuple(tensors[last:]))

    def tensors(self, feeds: Tensors) -> list[torch.Tensor]:
        return [torch.from_numpy(feeds[port.name]) for port in self.ports]

    def run(self, feeds: Tensors, each_alone: bool = False) -> Tensors:
        try:
            with torch.no_grad():
                tensors = self.tensors(feeds)
                outputs = torch.vmap(self.call)(*(t[:, None] for t in tensors)) if each_alone else self.call(*tensors)
            return {name: tensor.detach().to(torch.float64, copy=True).numpy() for name, tensor in outputs.items()}
        except Exception:
            shapes = ", ".join(f"{port.dtype} {list(feeds[port.name].shape)}" for port in self.ports)
            with blamed("run", f"the model failed on an input of {shapes}"):
                raise

    def reset(self) -> None:
        for name, saved in self.hidden.items():
            self.put(name, saved.clone())

    def put(self, name: str, tensor: torch.Tensor) -> None:
        setattr(*self._place(name), tensor)

    def get(self, name: str) -> torch.Tensor:
        return getattr(*self._place(name))  # type: ignore[no-any-return]

    def _place(self, name: str) -> tuple[Any, str]:
        *path, attribute = name.split(".")
        owner = self.module
        for part in path:
            owner = getattr(owner, part)
        return owner, attribute

    def _arguments(self, manifest: Manifest, floats: Sequence[torch.Tensor]) -> list[Port]:
        if isinstance(self.module, torch.jit.ScriptModule):
            schema = self.module._c._get_method("forward").schema
            listed = [(each.name, each.has_default_value()) for each in schema.arguments[1:]]
        else:
            parameters = inspect.signature(self.module.forward).parameters.values()
            listed = [(p.name, p.default is not p.empty) for p in parameters if p.kind <= p.VAR_POSITIONAL]
        self.arity = len(listed)
        fed = max(len(manifest.inputs), 1)
        # Where no argument is left for it, an entry with no shape is about state in a buffer.
        passed = [entry for entry in manifest.state if entry.shape or self.arity > fed]
        count = max(sum(not optional for _, optional in listed), fed + len(passed))
        names = [name for name, _ in listed[:count]] + [f"argument_{at}" for at in range(len(listed), count)]
        weights = [*self.module.parameters(), *floats]
        dtype = str(weights[0].dtype).removeprefix("torch.") if weights else "float32"
        if dtype not in ("float16", "float32", "float64"):
            self.module.float()
            dtype = "float32"
        return [Port(name, None, dtype) for name in names]

    def _find_hidden_state(self, x: Array) -> None:
        before = {name: _copy(value) for name, value in self.held.items()}
        rows = [np.resize(x[at:], (self.wiring.batch or 1, x.shape[1])) for at in range(min(len(x), 12))]
        first = [self.run(feeds_for(self.wiring, row)) for row in rows]
        after = {name: _copy(value) for name, value in _holdings(self.module).items()}
        changed = {name: value for name, value in after.items() if not _same(before.get(name), value)}
        for name, value in changed.items():
            if torch.is_tensor(value) and torch.is_tensor(was := before.get(name)) and was.shape == value.shape:
                self.hidden[name] = was
        self.reset()
        again = [self.run(feeds_for(self.wiring, row)) for row in rows]
        for name, value in _holdings(self.module).items():  # a cache ends as it did before, and a counter does not
            if not _same(after.get(name), value):
                raise _unexportable(name) if name not in self.hidden else _not_repeatable()
        self.reset()
        if not all(
            np.array_equal(one[name], other.get(name, ()), equal_nan=True)
            for one, other in zip(first, again, strict=True)
            for name in one
        ):
            if loose := changed.keys() - self.hidden.keys():
                raise _unexportable(min(loose))
            raise _not_repeatable()
        if self.hidden:
            self.wiring = replace(self.wiring, batch=self.wiring.batch or 1)


@dataclass(frozen=True)
class EachAlone:
    """Takes many rows in one call, and shows the model a batch of one for each, so that no row can sway another."""

    core: TorchCore

    @property
    def ports(self) -> Sequence[Port]:
        return self.core.ports

    @property
    def possible(self) -> bool:
        """Only an exported program is known to hold nothing but torch's operators."""
        core, wiring = self.core, self.core.wiring
        plain = wiring.batch in (None, 1) and all(feed.batched for feed in wiring.feeds)
        return core.program is not None and plain and not core.recurrent

    def run(self, feeds: Tensors) -> Tensors:
        return self.core.run(feeds, each_alone=True)

    def reset(self) -> None:
        self.core.reset()


def flatten(result: Any) -> dict[str, torch.Tensor]:
    if type(result) is tuple and result and all(map(torch.is_tensor, result)):  # the usual case, once for every probe
        return {f"output_{at}": tensor for at, tensor in enumerate(result)}
    named = result._asdict() if hasattr(result, "_asdict") else result
    leaves = [leaf for leaf in pytree.tree_leaves(result) if leaf is not None]
    if not leaves or not all(map(torch.is_tensor, leaves)):
        raise BadCandidate("export.outputs", f"the model must return tensors, and it returns {type(result).__name__}")
    if isinstance(named, Mapping) and all(map(torch.is_tensor, named.values())):
        return {str(name): tensor for name, tensor in named.items()}
    return {f"output_{at}": leaf for at, leaf in enumerate(leaves)}


def _declared(program: Any) -> list[Port]:
    values = {node.name: node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"}
    ports = []
    for name in program.graph_signature.user_inputs:
        if not torch.is_tensor(value := values.get(name)):
            raise BadCandidate("export.inputs", f"the program takes {name!r}, which is not a tensor; export it without")
        shape = tuple(size if isinstance(size, int) else None for size in value.shape)
        ports.append(Port(name, shape, str(value.dtype).removeprefix("torch.")))
    return ports


def _holdings(model: Any) -> dict[str, Any]:
    """Everything that the modules keep between calls, but their parameters."""
    held = {}
    for prefix, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            graphs = [module._c._get_method(method).inlined_graph for method in module._c._method_names()]
            names = {node.s("name") for graph in graphs for node in graph.findAllNodes("prim::GetAttr")}
            own = {name: module._c.getattr(name) for name in sorted(names) if module._c.hasattr(name)}
        else:
            own = dict(vars(module))
        for name, value in (own | dict(module.named_buffers(recurse=False))).items():
            plain = value is None or isinstance(value, torch.Tensor | np.ndarray | int | float | list | tuple | deque)
            if plain and name not in _BOOKKEEPING and not isinstance(value, torch.nn.Parameter):
                held[f"{prefix}.{name}".lstrip(".")] = value
    return held


def _copy(value: Any) -> Any:
    if isinstance(value, list | tuple | deque):
        return [_copy(item) for item in value]
    return (
        value.detach().clone() if torch.is_tensor(value) else copy.copy(value) if type(value) is np.ndarray else value
    )


def _same(before: Any, after: Any) -> bool:
    if isinstance(after, list | tuple | deque):
        return isinstance(before, list) and len(before) == len(after) and all(map(_same, before, after, strict=True))
    if isinstance(after, torch.Tensor):
        return torch.is_tensor(before) and before.shape == after.shape and bool(torch.equal(before, after))
    if isinstance(after, np.ndarray):
        return bool(np.array_equal(before, after))
    return not isinstance(after, int | float) or repr(before) == repr(after)


def _not_repeatable() -> BadCandidate:
    return BadCandidate(
        "export.not_repeatable",
        "the model is not repeatable: in eval mode it gave two answers for one input. Look for dropout with "
        "training=True, for sampling, and for state kept outside its buffers",
    )


def _unexportable(name: str) -> BadCandidate:
    return BadCandidate(
        "export.state",
        f"the model keeps hidden state in {name!r} from call to call, which an export would freeze; keep it in a "
        "registered buffer of fixed shape, or take it as an argument and return its next value",
    )

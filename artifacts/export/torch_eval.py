"""Eval mode for graphs that were captured in training mode, where `.eval()` no longer has any effect.

Only calls made by torch's own Dropout and BatchNorm modules are switched, as `.eval()` would have done. Dropout that an
author left on by calling the function stays on, and is refused as not repeatable.
"""

import re
from typing import Any

import torch

from interlock.artifacts.errors import BadCandidate

_MODULES = re.compile(r"(Alpha|FeatureAlpha)?Dropout(\dd)?|(Sync)?BatchNorm(\dd)?|LSTM|GRU|RNN")
_FLAGS = ("train", "training")


def program_to_eval(program: Any) -> Any:
    for node in list(program.graph.nodes):
        stack = list(node.meta.get("nn_module_stack", {}).values())
        owner, _, kind = str(stack[-1][1]).rpartition(".") if stack else ("", "", "")
        schema = getattr(node.target, "_schema", None)
        if schema is None or not owner.startswith("torch.nn.") or not _MODULES.fullmatch(kind):
            continue
        for position, argument in enumerate(schema.arguments[: len(node.args)]):
            if argument.name == "running_mean" and node.args[position] is None:
                raise _no_statistics()
            if argument.name in _FLAGS and node.args[position] is True:
                node.update_arg(position, False)
        if schema.name == "aten::add_" and not node.users:  # BatchNorm's count of batches
            program.graph.erase_node(node)
    program.graph_module.recompile()
    return program


def trace_to_eval(model: Any) -> Any:
    for module in model.modules():
        if not _MODULES.fullmatch(module.original_name):
            continue
        for method in module._c._method_names():
            graph = module._c._get_method(method).graph
            for node in (node for node in graph.nodes() if node.schema() != "(no schema)"):
                for position, argument in enumerate(torch._C.parse_schema(node.schema()).arguments):
                    if argument.name == "running_mean" and node.inputsAt(position).type().kind() == "NoneType":
                        raise _no_statistics()
                    if argument.name in _FLAGS and node.inputsAt(position).toIValue() is True:
                        graph.setInsertPoint(node)
                        node.replaceInput(position, graph.insertConstant(False))
    return model


def _no_statistics() -> BadCandidate:
    return BadCandidate(
        "export.run",
        "a BatchNorm has no running statistics, so a row's result depends on its batch, and a controller runs one row "
        "at a time; train it with track_running_stats=True, or use LayerNorm",
    )

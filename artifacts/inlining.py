"""Replaces an ONNX file's local functions by their bodies, where that leaves what the runtime computes unchanged."""

import onnx

_RUNTIME_DOMAINS = ("ai.onnx", "com.microsoft", "com.ms", "org.pytorch")


class NotInlinable(Exception):
    """The message names the function, and says why."""


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    if not model.functions:
        return model
    from onnx.inliner import inline_local_functions

    for function in model.functions:
        if not function.domain or function.domain.startswith(_RUNTIME_DOMAINS):
            raise NotInlinable(f"the function {function.name!r}, for which the runtime may use an operator of its own")
        if function.attribute_proto:  # onnx's inliner drops them
            raise NotInlinable(f"the function {function.name!r}, whose attributes have defaults")
    return inline_local_functions(model)

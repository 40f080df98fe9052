"""The operator sets that an ONNX file imports."""

from onnx import ModelProto


def versions(model: ModelProto, domain: str = "") -> set[int]:
    """A file may import a domain more than once, and the standard one under two names."""
    return {entry.version for entry in model.opset_import if entry.domain in (domain, domain or "ai.onnx")}


def opset(model: ModelProto, domain: str = "") -> int:
    return max(versions(model, domain), default=0)

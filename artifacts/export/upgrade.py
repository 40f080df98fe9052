"""Brings the members of an ensemble to one opset, since they become one graph. Parity runs them as they came."""

from collections.abc import Sequence

import onnx
from onnx import ModelProto
from onnx.version_converter import ConvertError, convert_version

from interlock.artifacts.confine.client import printable
from interlock.artifacts.errors import BadCandidate
from interlock.artifacts.export.graph import nodes
from interlock.artifacts.opsets import opset


def at_one_opset(models: Sequence[ModelProto]) -> list[ModelProto]:
    models = list(models)
    for domain in ("", "ai.onnx.ml"):
        users = [at for at, model in enumerate(models) if not domain or any(n.domain == domain for n in nodes(model))]
        newest = max((opset(models[at], domain) for at in users), default=0)
        for at in users:
            try:
                models[at] = _upgraded(models[at], domain, newest)
            except (ConvertError, RuntimeError, onnx.shape_inference.InferenceError, onnx.defs.SchemaError) as error:
                raise BadCandidate(
                    "export.ensemble",
                    f"member {at + 1} has {domain or 'ONNX'} opset {opset(models[at], domain)} and another has "
                    f"{newest}, to which it cannot be converted ({printable(str(error), 200)}); export all at one",
                ) from None
    return models


def _upgraded(model: ModelProto, domain: str, version: int) -> ModelProto:
    if opset(model, domain) == version:
        return model
    if not domain:
        return convert_version(model, version)
    # onnx has no converter for ai.onnx.ml, where no attribute has changed its meaning from one version to the next.
    for node in nodes(model):
        if node.domain == domain and onnx.defs.get_schema(node.op_type, version, domain).deprecated:
            raise RuntimeError(f"{node.op_type} was withdrawn")
    upgraded = ModelProto()
    upgraded.CopyFrom(model)
    for entry in upgraded.opset_import:
        if entry.domain == domain:
            entry.version = version
    return upgraded

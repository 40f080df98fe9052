"""Reads an ONNX file that nobody has vouched for, and refuses what no controller should be sent."""

from pathlib import Path, PurePosixPath

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped, unused-ignore]
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from interlock.artifacts.edge_policy import MAX_MODEL_BYTES, EdgePolicy
from interlock.artifacts.errors import BadCandidate, Incomplete
from interlock.artifacts.export.formats import cut_short, refuse_unwritten_tail
from interlock.artifacts.export.graph import FLOATS, constants, graphs, prune, subgraphs, tensors
from interlock.artifacts.export.loops import refuse_unbounded_loops
from interlock.artifacts.export.runtime import invalid
from interlock.artifacts.inlining import NotInlinable, inlined
from interlock.artifacts.opsets import opset

MAX_NODES = 50_000

_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")
# Where each takes its weights, and their zero point.
_INTEGER_PRODUCTS = {"ConvInteger": (1, 3), "MatMulInteger": (1, 3), "QLinearConv": (3, 5), "QLinearMatMul": (3, 5)}
_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")


def read_onnx(path: Path) -> tuple[ModelProto, bytes | None]:
    """The model, whole, and the file's bytes if they alone say the same."""
    content = path.read_bytes()
    try:
        model = ModelProto.FromString(content)
    except DecodeError, UnicodeDecodeError:
        raise cut_short(path, "it does not parse as ONNX") from None
    if not model.HasField("graph") or not model.opset_import or not all(each.version for each in model.opset_import):
        raise cut_short(path, "it has no graph or no opset")
    _count_nodes(model)
    if not _names_are_text(model):
        raise cut_short(path, "a name in it is not text")
    changed = _embed_external_data(model, path)
    if model.functions:
        try:
            model, changed = inlined(model), True
        except NotInlinable as error:
            raise BadCandidate("export.invalid", f"the file has {error}; export it without functions") from None
        except (RuntimeError, onnx.checker.ValidationError) as error:
            raise invalid(error) from None
    _vet(model)
    refuse_unbounded_loops(model)
    changed |= _unsign_weights(model)
    return model, None if changed else content


def _unsign_weights(model: ModelProto) -> bool:
    """Unsigned bytes times signed ones saturate on x86 processors that lack VNNI. Adding 128 to the weights and to
    their zero point gives the same product, which is then exact everywhere."""
    graph, stored = model.graph, constants(model.graph)
    products = [node for node in graph.node if node.op_type in _INTEGER_PRODUCTS]
    if not products:
        return False
    typed = onnx.shape_inference.infer_shapes(model).graph
    values = (*typed.input, *typed.value_info, *typed.output)
    unsigned = {value.name for value in values if value.type.tensor_type.elem_type == TensorProto.UINT8}
    before = len(graph.initializer)
    for node in products:
        places = _INTEGER_PRODUCTS[node.op_type]
        inputs = [*node.input, "", ""][: max(len(node.input), places[1] + 1)]
        weights, zero = (stored.get(inputs[place]) for place in places)
        if (
            inputs[0] in unsigned
            and weights
            and weights.data_type == TensorProto.INT8
            and (zero or not inputs[places[1]])
        ):
            for place, tensor in zip(places, (weights, zero), strict=True):
                levels = numpy_helper.to_array(tensor).astype(np.int16) if tensor else np.array(0)
                inputs[place] = f"{node.output[0]}/unsigned {place}"
                graph.initializer.append(numpy_helper.from_array(np.asarray(levels + 128, np.uint8), inputs[place]))
            node.input[:] = inputs
    if changed := len(graph.initializer) > before:
        model.ir_version = max(model.ir_version, 4)
        prune(graph)
    return changed


def check_fits(model: ModelProto, size: int, edge: EdgePolicy) -> None:
    for what, found, most in (("opset", opset(model), edge.opset), ("ir_version", model.ir_version, edge.ir_version)):
        if most and found > most:
            raise BadCandidate(
                f"export.{what}",
                f"the edge file has {what.replace('ir_', 'IR ')} {found}, and the slot's controllers run at most "
                f"{most} (edge.{what}); export it again for {most} or lower",
            )
    if size > edge.max_size:
        raise BadCandidate(
            "export.too_large",
            f"the edge file has {size:,} bytes, and the slot allows {edge.max_size:,} (edge.max_size)",
        )


def _names_are_text(message: Message) -> bool:
    """Protobuf hands over a string that is not UTF-8 as bytes."""
    for field, value in message.ListFields():
        items = [value] if isinstance(value, Message | str | bytes) else value
        if field.type == field.TYPE_STRING and not all(isinstance(item, str) for item in items):
            return False
        if field.type == field.TYPE_MESSAGE and not all(map(_names_are_text, items)):
            return False
    return True


def _count_nodes(model: ModelProto) -> None:
    """With functions expanded, since a few that call each other twice make a graph of any size."""
    bodies = {(function.domain, function.name): function.node for function in model.functions}
    pending, count = list(model.graph.node), 0
    while pending:
        node, count = pending.pop(), count + 1
        pending += [*bodies.get((node.domain, node.op_type), ()), *(n for g in subgraphs(node) for n in g.node)]
        if count + len(pending) > MAX_NODES:
            raise BadCandidate("export.too_large", f"the graph has more than {MAX_NODES:,} nodes")


def _vet(model: ModelProto) -> None:
    for tensor in tensors(model):
        if tensor.data_type in FLOATS:
            try:
                values = numpy_helper.to_array(tensor)
            except (ValueError, TypeError, OverflowError) as error:
                raise invalid(error) from None
            if np.isnan(values).any() and (values.size > 1 or values.ndim):
                raise BadCandidate("export.nan_weights", f"the weights {tensor.name!r} hold NaN; training diverged")
    for graph in graphs(model.graph):
        known = constants(graph)
        for node in graph.node:
            if node.domain not in _DOMAINS:
                raise BadCandidate(
                    "export.custom_operator",
                    f"{node.op_type} is from the domain {node.domain!r}, and controllers run only standard operators; "
                    "submit the file as it was before any runtime optimised it",
                )
            if node.op_type in _RANDOM or _is_training(node, known):
                raise BadCandidate(
                    "export.not_repeatable",
                    f"the model is not repeatable: its {node.op_type} is random or in training mode; export it in eval "
                    "mode, and give the mean of a distribution, not a sample",
                )


def _is_training(node: NodeProto, known: dict[str, TensorProto]) -> bool:
    if node.op_type == "Dropout" and len(node.input) > 2 and node.input[2]:
        mode = known.get(node.input[2])
        return mode is None or any(mode.raw_data) or any(mode.int32_data)
    return any(attribute.name == "training_mode" and attribute.i for attribute in node.attribute)


def _embed_external_data(model: ModelProto, path: Path) -> bool:
    stored: dict[Path, list[tuple[int, int, bool]]] = {}
    room = MAX_MODEL_BYTES
    for tensor in (tensor for tensor in tensors(model) if tensor.data_location == TensorProto.EXTERNAL):
        fields = {entry.key: str(entry.value) for entry in tensor.external_data}
        location = fields.get("location", "")
        file = path.parent / location
        strange = "\0" in location or len(location) > 200 or ".." in PurePosixPath(location).parts
        if strange or not file.resolve().is_relative_to(path.parent.resolve()):
            raise BadCandidate(
                "export.external_data",
                f"{path.name} keeps weights at {location[:200]!r}, outside its folder; that file was not read",
            )
        if not file.is_file():
            raise Incomplete("export.missing_file", f"{path.name} keeps its weights in {location!r}, which is missing")
        size = file.stat().st_size
        if not all(fields.get(key, "0").isdecimal() and len(fields.get(key, "")) < 20 for key in ("offset", "length")):
            raise BadCandidate("export.external_data", f"{path.name} gives a bad offset or length in {location!r}")
        start = int(fields.get("offset", 0))
        length = int(fields.get("length", max(size - start, 0)))
        if start + length > size:
            raise cut_short(file, f"it has {size} of at least {start + length} bytes")
        if (room := room - length) < 0 or size > MAX_MODEL_BYTES:
            raise BadCandidate("export.too_large", f"the weights of {path.name} take more than 1 GiB")
        tensor.raw_data = np.fromfile(file, np.uint8, length, offset=start).tobytes()
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        stored.setdefault(file, []).append((start, start + length, len(tensor.dims) > 1))
    for file, spans in stored.items():
        refuse_unwritten_tail(file, spans)
    return bool(stored)

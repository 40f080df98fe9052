"""Runs an ONNX graph as its author wrote it, before it has the controllers' form."""

import threading

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, helper

from interlock.artifacts.confine.client import printable
from interlock.artifacts.errors import BadCandidate
from interlock.artifacts.export.graph import FLOATS, nodes
from interlock.artifacts.export.wiring import Port, Tensors
from interlock.controller.runner import open_session, ort  # type: ignore[attr-defined]

CALL_SECONDS = 10.0


def invalid(error: Exception) -> BadCandidate:
    return BadCandidate("export.invalid", f"ONNX Runtime cannot load or run the model: {printable(str(error))}")


def ports_of(graph: GraphProto) -> list[Port]:
    stored = {tensor.name for tensor in graph.initializer}
    ports = []
    for value in (value for value in graph.input if value.name not in stored):
        kind = value.type.tensor_type
        if kind.elem_type not in (
            *FLOATS[:3],
            TensorProto.INT32,
            TensorProto.INT64,
            TensorProto.BOOL,
            TensorProto.UINT8,
        ):
            raise BadCandidate("export.inputs", f"the model's input {value.name!r} is not a tensor of numbers")
        shape = tuple(size.dim_value if size.dim_value > 0 else None for size in kind.shape.dim)
        dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type).name
        ports.append(Port(value.name, shape if kind.HasField("shape") else None, dtype))
    return ports


class RuntimeCore:
    """An ONNX graph as it came, on ONNX Runtime."""

    def __init__(self, model: ModelProto) -> None:
        self.ports = ports_of(model.graph)
        self.session = open_session(model.SerializeToString())
        self.names = [output.name for output in model.graph.output]
        self.loops = any(node.op_type == "Loop" for node in nodes(model))

    def reset(self) -> None:
        pass

    def run(self, feeds: Tensors) -> Tensors:
        options = ort.RunOptions()
        timer = threading.Timer(CALL_SECONDS, setattr, (options, "terminate", True)) if self.loops else None
        try:
            if timer:
                timer.start()
            return numeric(dict(zip(self.names, self.session.run(self.names, feeds, options), strict=True)))
        except Exception as error:
            if options.terminate:
                raise BadCandidate("export.time_limit", f"one call of the model ran for {CALL_SECONDS:g} s") from None
            raise invalid(error) from None
        finally:
            if timer:
                timer.cancel()


def numeric(outputs: Tensors) -> Tensors:
    return {name: np.asarray(tensor, dtype=np.float64) for name, tensor in outputs.items()}

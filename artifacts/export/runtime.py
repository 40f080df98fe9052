"""Runs an ONNX graph as its author wrote it, before it has the controllers' form."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, helper

from interlock.artifacts.confine.client import printable
from interlock.artifacts.errors import BadCandidate
from interlock.artifacts.export.graph import FLOATS
from interlock.artifacts.export.loops import has_loop
from interlock.artifacts.export.wiring import Port, Tensors
from interlock.controller.runner import Model, open_session, ort  # type: ignore[attr-defined]
from interlock.controller.signature import Floats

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
        self.loops = has_loop(model)

    def reset(self) -> None:
        pass

    def run(self, feeds: Tensors) -> Tensors:
        with _in_time("") if self.loops else nullcontext() as options:
            try:
                return numeric(dict(zip(self.names, self.session.run(self.names, feeds, options), strict=True)))
            except Exception as error:
                raise invalid(error) from None


def require_an_end(model: Model, x: Floats) -> None:
    """For a graph with a Loop, before a call that nothing could stop. Any other error is left to that call."""
    state = model.binding.state
    feeds = {model.binding.input: x.astype(np.float32)} | ({state.input: model.initial_state(len(x))} if state else {})
    with _in_time(f" on {len(x):,} rows") as options, suppress(Exception):
        model.session.run(None, feeds, options)


@contextmanager
def _in_time(where: str) -> Iterator[ort.RunOptions]:
    options = ort.RunOptions()
    timer = threading.Timer(CALL_SECONDS, setattr, (options, "terminate", True))
    timer.start()
    try:
        yield options
    finally:
        timer.cancel()
        if options.terminate:
            advice = "check when its Loop ends" + (", or fix its batch size at 1" if where else "")
            raise BadCandidate(
                "export.time_limit", f"one call of the model ran for {CALL_SECONDS:g} s{where}; {advice}"
            )


def numeric(outputs: Tensors) -> Tensors:
    return {name: np.asarray(tensor, dtype=np.float64) for name, tensor in outputs.items()}

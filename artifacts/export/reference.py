"""ONNX's own evaluator, which is written in numpy and shares no code with ONNX Runtime."""

from functools import cached_property
from typing import Any

import numpy as np
from onnx import ModelProto, helper

from interlock.artifacts.errors import BadCandidate
from interlock.artifacts.export.runtime import numeric, ports_of
from interlock.artifacts.export.wiring import Array, Tensors
from interlock.artifacts.opsets import opset


class ReferenceCore:
    def __init__(self, model: ModelProto) -> None:
        self.model, self.ports = model, ports_of(model.graph)
        self.names = [output.name for output in model.graph.output]

    @cached_property
    def evaluator(self) -> Any:
        from onnx.reference import ReferenceEvaluator
        from onnx.reference.op_run import OpRun
        from onnx.reference.ops.op_rnn import RNN_14

        class BatchNormalization(OpRun):
            """Before opset 14 the evaluator takes a `momentum` to mean training, and exporters always write one."""

            def _run(self, x: Array, *statistics: Array, epsilon: float = 1e-5, **_: Any) -> tuple[Array]:
                scale, bias, mean, variance = (each.reshape(-1, *[1] * (x.ndim - 2)) for each in statistics)
                return ((scale * (x - mean) / np.sqrt(variance + epsilon) + bias).astype(x.dtype),)

        class RNN(RNN_14):
            """The evaluator knows no Relu cell."""

            def choose_act(self, name: str, alpha: float | None, beta: float | None) -> Any:
                others: Any = super().choose_act
                return (lambda x: np.maximum(x, 0)) if name == "Relu" else others(name, alpha, beta)

        mended: list[type[OpRun]] = [BatchNormalization, RNN]
        if opset(self.model) < 13:
            mended += map(_over_trailing_axes, ("Softmax", "LogSoftmax", "Hardmax"))
        return ReferenceEvaluator(self.model, new_ops=mended)

    def reset(self) -> None:
        pass

    def run(self, feeds: Tensors) -> Tensors:
        try:
            with np.errstate(all="ignore"):
                return numeric(dict(zip(self.names, self.evaluator.run(None, feeds), strict=True)))
        except Exception as error:
            raise BadCandidate(
                "parity.no_reference",
                f"ONNX's reference evaluator cannot run this file ({error!s:.300}), so there is nothing to compare it "
                "with; submit the PyTorch model as `model`, and this file as `edge`",
            ) from None


def _over_trailing_axes(name: str) -> type[Any]:
    """Before opset 13 these take every axis from `axis` on as one. The evaluator knows only their later meaning."""
    from onnx.reference import ReferenceEvaluator
    from onnx.reference.op_run import OpRun

    later: Any = ReferenceEvaluator(helper.make_node(name, ["x"], ["y"], axis=-1))

    def run(self: OpRun, x: Array, **_: Any) -> tuple[Array]:
        axis = next((each.i for each in self.onnx_node.attribute if each.name == "axis"), 1)
        (y,) = later.run(None, {"x": x.reshape(*x.shape[:axis], -1)})
        return (y.reshape(x.shape),)

    return type(name, (OpRun,), {"_run": run})

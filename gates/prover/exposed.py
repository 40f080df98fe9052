"""Checks the prover's model of each node against the runtime. At the outputs, a clamp can hide that they differ."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper

from interlock.controller.runner import ModelError, open_session
from interlock.controller.signature import Floats
from interlock.gates.prover.intervals import Bounds
from interlock.gates.prover.lowering import Lowered
from interlock.gates.prover.program import Unsupported


class Exposed:
    """The model with every tensor that the proof rests on as an output. `model` is changed."""

    def __init__(self, model: onnx.ModelProto, lowered: Lowered) -> None:
        self._needed = lowered.program.feeding(np.concatenate(list(lowered.outputs.values())))
        self._tensors = {name: t.ids for name, t in lowered.computed.items() if self._needed[t.ids].any()}
        self._makers = {name: node.op_type for node in model.graph.node for name in node.output}
        # The tensors inside a local function have no name in the file.
        self._names = [name for name in self._tensors if name in self._makers]
        outputs = {value.name for value in model.graph.output}
        model.graph.output.extend(helper.make_empty_tensor_value_info(n) for n in self._names if n not in outputs)
        try:
            self._session = open_session(model.SerializeToString())
        except ModelError as error:
            raise Unsupported(f"a check of its own, which ONNX Runtime cannot load ({error})") from error

    def compare(self, feed: Mapping[str, Floats], bounds: Bounds) -> None:
        """`bounds` are those of the one point in `feed`."""
        try:
            results = self._session.run(self._names, feed)
        except Exception as error:  # The runtime's errors share no base class.
            raise Unsupported(f"a check of its own, which ONNX Runtime cannot run ({error})") from error
        for name, seen in zip(self._names, results, strict=False):
            ids = self._tensors[name]
            needed = self._needed[ids]
            if seen.shape != ids.shape or not bounds.admit(ids[needed], seen[needed].astype(np.float64)):
                raise Unsupported(
                    f"a check of its own: ONNX Runtime's {name!r} is not what {self._makers[name]} defines"
                )

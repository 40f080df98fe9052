"""Checks the prover's model of each node against the runtime. At the outputs, a clamp can hide that they differ."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from interlock.controller.runner import ModelError, open_session
from interlock.controller.signature import Floats
from interlock.gates.prover.builder import Symbolic, Tensor
from interlock.gates.prover.intervals import Bounds, propagate
from interlock.gates.prover.lowering import Lowered, lower
from interlock.gates.prover.program import Unsupported

_OWN_INPUT = "interlock.prover/alone/"
_SHAPES = ("Shape", "Size")


class Exposed:
    """The model with every tensor that the proof rests on as an output."""

    def __init__(self, model: onnx.ModelProto, lowered: Lowered) -> None:
        self._needed = lowered.program.feeding(np.concatenate(list(lowered.outputs.values())))
        # The tensors inside a local function have no name in the file.
        self._makers = {name: node.op_type for node in model.graph.node for name in node.output}
        # Constant folding takes a Shape from inference, which can disagree with the kernel that makes the tensor.
        self._tensors = {
            name: tensor
            for name, tensor in lowered.computed.items()
            if name in self._makers
            and (self._needed[tensor.ids].any() if isinstance(tensor, Symbolic) else self._makers[name] in _SHAPES)
        }
        outputs = {value.name for value in model.graph.output}
        more = [helper.make_empty_tensor_value_info(name) for name in self._tensors if name not in outputs]
        # Protobuf merges messages whose bytes are joined, which spares a copy of the weights.
        added = onnx.ModelProto(graph=onnx.GraphProto(output=more))
        try:
            self._session = open_session(model.SerializeToString() + added.SerializeToString())
        except ModelError as error:
            raise Unsupported(f"a check of its own, which ONNX Runtime cannot load ({error})") from error

    def compare(self, feed: Mapping[str, Floats], bounds: Bounds) -> None:
        """`bounds` are those of the one point in `feed`."""
        try:
            results = self._session.run(list(self._tensors), feed)
        except Exception as error:  # The runtime's errors share no base class.
            raise Unsupported(f"a check of its own, which ONNX Runtime cannot run ({error})") from error
        for (name, ours), seen in zip(self._tensors.items(), results, strict=False):
            if seen.shape != ours.shape or not self._agree(ours, seen, bounds):
                raise Unsupported(
                    f"a check of its own: ONNX Runtime's {name!r} is not what {self._makers[name]} defines"
                )

    def _agree(self, ours: Tensor, seen: NDArray[Any], bounds: Bounds) -> bool:
        if not isinstance(ours, Symbolic):
            return np.array_equal(seen, ours)
        if seen.dtype == np.float16:  # As an output it is rounded, whatever it was computed in.
            with np.errstate(over="ignore"):
                bounds = replace(bounds, low=bounds.low.astype(seen.dtype), high=bounds.high.astype(seen.dtype))
        needed = self._needed[ours.ids]
        return bounds.admit(ours.ids[needed], seen[needed].astype(np.float64))


def compare_nodes_alone(model: onnx.ModelProto, lowered: Lowered, feed: Mapping[str, Floats]) -> None:
    """Gives each node random inputs of its own. Behind a narrow peak, all that the model's inputs give it is zero."""
    random, feed, apart = np.random.default_rng(0), dict(feed), onnx.ModelProto()
    apart.CopyFrom(model)
    made = []
    for node in apart.graph.node:
        results = [name for name in node.output if isinstance(lowered.computed.get(name), Symbolic)]
        for place, name in enumerate(node.input if results else ()):
            if isinstance(tensor := lowered.computed.get(name), Symbolic) and tensor.dtype == np.float32:
                node.input[place] = own = _OWN_INPUT + name
                if own not in feed:
                    feed[own] = random.normal(size=tensor.shape).astype(np.float32)
                    apart.graph.input.append(helper.make_tensor_value_info(own, onnx.TensorProto.FLOAT, tensor.shape))
        made += results
    if made:
        alone = lower(apart, {name: values.shape for name, values in feed.items()}, made, machine=True)
        point = np.concatenate([values.ravel() for values in feed.values()], dtype=np.float64)
        Exposed(apart, alone).compare(feed, propagate(alone.program, point, point))

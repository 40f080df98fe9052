"""Runs an ONNX file. Gates, shadow and controllers all use this, so what is judged is what will run."""

import hashlib

import numpy as np
import onnxruntime as ort

from interlock.controller.binding import Binding
from interlock.controller.prediction import Prediction
from interlock.controller.signature import Floats, Mask

# Activations of this many rows stay in the processor's cache.
BATCH_ROWS = 1024
# Every basic optimiser but ConstantFolding. A fused or rewritten graph can give other results than the one that was
# proved, while weights that are transposed or widened at each step would cost many times the step.
REWRITERS = (
    "CommonSubexpressionElimination;ConstantSharing;DoubleQDQPairsRemover;FreeDimensionOverrideTransformer;"
    "GeluFusionL1;LayerNormFusionL1;Level1_RuleBasedTransformer;MatMulAddFusion;ReshapeFusion;"
    "SliceConcatToSpaceToDepthFusion;TransposeOptimizer"
)


class ModelError(Exception):
    """ONNX Runtime could not load or run the file. Its own errors share no base class."""


def session_options() -> ort.SessionOptions:
    """The graph runs as written, and on one thread, so that results repeat and a control loop keeps its core."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("optimization.disable_specified_optimizers", REWRITERS)
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    return options


def open_session(onnx: bytes) -> ort.InferenceSession:
    try:
        return ort.InferenceSession(onnx, session_options(), providers=["CPUExecutionProvider"])
    except Exception as error:
        raise ModelError(str(error)) from error


class Model:
    def __init__(self, onnx: bytes, binding: Binding) -> None:
        self.onnx = onnx
        self.binding = binding
        self.digest = hashlib.sha256(onnx).hexdigest()
        self.identity = binding.identity(self.digest)
        self.session = open_session(onnx)
        self._fetch = [*binding.outputs.values(), *([binding.state.output] if binding.state else [])]

    def initial_state(self, rows: int) -> Floats | None:
        state = self.binding.state
        return None if state is None else np.tile(np.array(state.initial, dtype=np.float32), (rows, 1))

    def step(self, x: Floats, state: Floats | None = None, batch: int = BATCH_ROWS) -> tuple[Prediction, Floats | None]:
        """Independent rows, each from its own state (by default the initial one). Also gives the next states."""
        x = np.ascontiguousarray(x, dtype=np.float32)
        state = self.initial_state(len(x)) if state is None else np.ascontiguousarray(state, dtype=np.float32)
        size = 1 if self.binding.single_row else batch
        batches = [
            self._run(x[at : at + size], None if state is None else state[at : at + size])
            for at in range(0, len(x), size)
        ]
        columns = batches[0] if len(batches) == 1 else [np.concatenate(parts) for parts in zip(*batches, strict=True)]
        return Prediction(dict(zip(self.binding.outputs, columns, strict=False))), (
            None if state is None else columns[-1]
        )

    def predict(self, x: Floats, starts: Mask | None = None) -> Prediction:
        """One or more rows. With `starts`, a recurrent model takes them in order and resets where that is true."""
        if self.binding.state is None or starts is None:
            return self.step(x)[0]
        steps, state = [], None
        for row, start in zip(x, starts, strict=True):
            prediction, state = self.step(row[None], None if start else state)
            steps.append(prediction.tensors)
        return Prediction.joined(steps)

    def _run(self, x: Floats, state: Floats | None) -> list[Floats]:
        feed = {self.binding.input: x}
        if self.binding.state is not None and state is not None:
            feed[self.binding.state.input] = state
        try:
            tensors = self.session.run(self._fetch, feed)
            return [np.asarray(tensor, dtype=np.float32).reshape(len(x), -1) for tensor in tensors]
        except Exception as error:
            raise ModelError(str(error)) from error

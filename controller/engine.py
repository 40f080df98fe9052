"""Runs one model on one row, in place: ONNX Runtime reads and writes the cells of the dual gate's own row."""

import functools

import numpy as np
import onnxruntime as ort

from interlock.controller.routing import DualGate, RowGate
from interlock.controller.runner import Model, ModelError


class Engine:
    """`run()` reads the row's inputs and state, and writes its outputs and `next_state`. For one thread at a time."""

    def __init__(self, model: Model, gate: DualGate) -> None:
        self.model = model
        self.gate = RowGate(gate)
        self.cells = {name: self.gate.row[part] for name, part in gate.parts.items()}
        self.state = self.cells.get("state")
        self.next_state = None if self.state is None else self.state.copy()
        binding, session = model.binding, model.session
        inputs = {binding.input: self.cells["x"]}
        outputs = [(name, self.cells[role]) for role, name in binding.outputs.items()]
        if binding.state and self.state is not None and self.next_state is not None:
            inputs[binding.state.input] = self.state
            outputs.append((binding.state.output, self.next_state))
        self.reset()
        self.cells["x"][...] = gate.signature.regime.low / 2 + gate.signature.regime.high / 2

        self._bound = session.io_binding()
        # An output that is not float32, or that plays two roles, is copied to its cells after each run.
        self._copies = []
        targets = {}
        try:
            trial = session.run([name for name, _ in outputs], {name: cells[None] for name, cells in inputs.items()})
            for name, cells in inputs.items():
                self._bound.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(cells[None]))
            for (name, cells), tensor in zip(outputs, trial, strict=True):
                if tensor.size != cells.size:
                    raise ValueError(
                        f"output {name!r} has {tensor.size} numbers a row, and the slot needs {cells.size}"
                    )
                if name not in targets:
                    targets[name] = cells if tensor.dtype == cells.dtype else np.empty(cells.size, tensor.dtype)
                    self._bound.bind_output(name, "cpu", 0, tensor.dtype.type, tensor.shape, targets[name].ctypes.data)
                if targets[name] is not cells:
                    self._copies.append((cells, targets[name]))
        except Exception as error:
            raise ModelError(str(error)) from error
        self._run = functools.partial(session.run_with_iobinding, self._bound)
        self.run = self._run_and_copy if self._copies else self._run

    def reset(self) -> None:
        if self.state is not None and self.model.binding.state is not None:
            self.state[...] = self.model.binding.state.initial

    def advance(self) -> None:
        """Takes the state that the last run left."""
        if self.state is not None:
            self.state[...] = self.next_state

    def _run_and_copy(self) -> None:
        self._run()
        for cells, tensor in self._copies:
            cells[...] = tensor

"""Recurrent cells, unrolled over their sequence."""

import numpy as np

from interlock.gates.prover import curves
from interlock.gates.prover.builder import Symbolic, Tensor, rearranged
from interlock.gates.prover.operators import Call, operator
from interlock.gates.prover.ops_products import matmul
from interlock.gates.prover.program import Unsupported


@operator("LSTM", "GRU", "RNN")
def _recurrent(call: Call) -> list[Tensor]:
    b, x, size = call.builder, call.x, call.attribute("hidden_size")
    usual = {"LSTM": [b"Sigmoid", b"Tanh", b"Tanh"], "GRU": [b"Sigmoid", b"Tanh"], "RNN": [b"Tanh"]}[call.op]
    activations = call.attribute("activations", usual)
    rectified = call.op == "RNN" and activations == [b"Relu"]
    if call.attribute("direction", "forward") != "forward" or not (activations == usual or rectified):
        raise Unsupported("a cell that runs backwards, or has unusual activations")
    clipped = call.attribute("clip") is not None
    if clipped or call.attribute("input_forget") or call.attribute("layout") or call.has(7):
        raise Unsupported("a cell with clip, input_forget, layout or peepholes")
    if (call.constant(4, x.shape[0]) != x.shape[0]).any():
        raise Unsupported("sequences of unequal length")
    forward, back = call.constant(1)[0].T, call.constant(2)[0].T
    forward_bias, back_bias = np.split(call.constant(3, np.zeros((1, 2 * forward.shape[1])))[0], 2)
    zeros = np.zeros((1, x.shape[1], size), dtype=x.dtype)
    hidden, cell = (b.symbolic(rearranged(call[i] if call.has(i) else zeros, lambda a: a[0])) for i in (5, 6))

    def part(tensor: Symbolic, gate: int) -> Symbolic:
        return Symbolic(tensor.ids[:, gate * size : (gate + 1) * size], x.dtype)

    # The cells have kernels of their own for these, which are coarser than the plain operators'.
    def sigmoid(tensor: Symbolic) -> Symbolic:
        return b.curve(curves.SIGMOID, tensor, widen=4)

    def tanh(tensor: Symbolic) -> Symbolic:
        return b.curve(curves.TANH, tensor, widen=4)

    def gates(row: Symbolic, state: Symbolic) -> Symbolic:
        both = Symbolic(np.concatenate([row.ids, state.ids], axis=1), x.dtype)
        return b.add(b.add(matmul(b, both, np.concatenate([forward, back])), forward_bias), back_bias)

    history = []
    for ids in x.ids:
        row = Symbolic(ids, x.dtype)
        z = gates(row, hidden)
        if call.op == "RNN":
            hidden = b.leaky(z, 0.0) if rectified else tanh(z)
        elif call.op == "LSTM":
            cell = b.add(b.multiply(sigmoid(part(z, 2)), cell), b.multiply(sigmoid(part(z, 0)), tanh(part(z, 3))))
            hidden = b.multiply(sigmoid(part(z, 1)), tanh(cell))
        else:
            keep, reset = sigmoid(part(z, 0)), sigmoid(part(z, 1))
            if call.attribute("linear_before_reset", 0):
                recalled = b.multiply(reset, part(b.add(matmul(b, hidden, back), back_bias), 2))
                fresh = b.add(part(b.add(matmul(b, row, forward), forward_bias), 2), recalled)
            else:
                fresh = part(gates(row, b.multiply(reset, hidden)), 2)
            hidden = b.add(b.multiply(b.affine(keep, -1.0, 1.0), tanh(fresh)), b.multiply(keep, hidden))
        history.append(hidden.ids[None])
    return [Symbolic(ids, x.dtype) for ids in (np.stack(history), hidden.ids[None], cell.ids[None])]

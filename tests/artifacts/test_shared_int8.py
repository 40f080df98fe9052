import numpy as np
import onnx
import pytest
from prover_graphs import graph

from interlock.artifacts.export.vetting import read_onnx
from interlock.controller.runner import open_session


@pytest.mark.parametrize("second", ["w, step, other_zero", "other_w, step, zero"])
def test_layers_that_share_an_int8_tensor_can_be_run(tmp_path, second):
    body = "q = QuantizeLinear(x, step, middle); d = DequantizeLinear(q, step, middle);"
    body += "a = DequantizeLinear(w, step, zero); m = MatMul(d, a);"
    body += "r = QuantizeLinear(m, step, middle); e = DequantizeLinear(r, step, middle);"
    body += f"b = DequantizeLinear({second}); n = MatMul(e, b);"
    body += "s = QuantizeLinear(n, step, middle); y = DequantizeLinear(s, step, middle)"
    w, zero = np.eye(2, dtype=np.int8) * 100, np.int8(0)
    model = graph(body, 2, w=w, other_w=w, zero=zero, other_zero=zero, step=0.01, middle=np.uint8(128))
    onnx.save(model, tmp_path / "model.onnx")
    session = open_session(read_onnx(tmp_path / "model.onnx")[0].SerializeToString())
    np.testing.assert_allclose(session.run(None, {"x": np.float32([[0.5, -0.25]])})[0], [[0.5, -0.25]], atol=1e-6)

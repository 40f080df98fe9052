import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from prover_graphs import graph

from interlock.artifacts.export.vetting import read_onnx
from interlock.controller.runner import open_session


@pytest.mark.parametrize(
    "product",
    [
        "m = MatMulInteger(q, w); y = Cast<to=1>(m)",
        "m = MatMulInteger(q, w, middle, zero); n = MatMulInteger(q, w); s = Add(m, n); y = Cast<to=1>(s)",
        "m = QLinearMatMul(q, step, middle, w, step, zero, coarse, middle); y = DequantizeLinear(m, coarse, middle)",
    ],
)
def test_signed_weights_of_an_integer_product_ship_unsigned_with_the_same_result(tmp_path, product):
    stored = {"w": np.int8([[127, -128], [127, 5]]), "zero": np.int8(-3), "middle": np.uint8(128)}
    model = graph(f"q = QuantizeLinear(x, step, middle); {product}", 2, step=0.01, coarse=0.1, **stored)
    onnx.save(model, tmp_path / "model.onnx")
    shipped, feed = read_onnx(tmp_path / "model.onnx")[0], {"x": np.float32([[1.25, 1.1]])}
    assert onnx.TensorProto.INT8 not in {tensor.data_type for tensor in shipped.graph.initializer}
    (seen,) = open_session(shipped.SerializeToString()).run(None, feed)
    np.testing.assert_array_equal(seen, ReferenceEvaluator(model).run(None, feed)[0])

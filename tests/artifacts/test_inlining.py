import numpy as np
import onnx
import pytest

from interlock.artifacts.errors import BadCandidate
from interlock.artifacts.export.vetting import read_onnx
from interlock.controller.runner import open_session


def read(folder, declared, given):
    text = f"""
    <ir_version: 9, opset_import: ["" : 17, "own" : 1]>
    main (float[batch, 1] x) => (float[batch, 1] y) {{ y = own.Leak{given}(x) }}
    <domain: "own", opset_import: ["" : 17]>
    Leak <{declared}> (x) => (y) {{ y = LeakyRelu<alpha: float = @k>(x) }}"""
    onnx.save(onnx.parser.parse_model(text), folder / "model.onnx")
    return read_onnx(folder / "model.onnx")[0]


def test_a_function_is_inlined_with_the_attributes_of_its_call(tmp_path):
    model = read(tmp_path, "k", "<k = 5.0>")
    assert not model.functions
    assert open_session(model.SerializeToString()).run(None, {"x": np.float32([[-1]])})[0] == -5


def test_a_function_that_inlining_would_change_is_refused(tmp_path):
    with pytest.raises(BadCandidate, match="'Leak', whose attributes have defaults"):
        read(tmp_path, "k: float = 5.0", "")

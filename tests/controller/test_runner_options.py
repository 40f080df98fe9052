"""The envelope is proved for the graph as written, so the runtime may fold constants and change nothing else."""

import re
from pathlib import Path

import onnxruntime as ort
from prover_graphs import graph

from interlock.controller import runner

# These run at every level, and only place casts around float16 operators, or copies between devices.
UNAVOIDABLE = {"CastFloat16Transformer", "MemcpyTransformer", "RemoveDuplicateCastTransformer"}


def test_this_runtime_applies_no_optimiser_but_constant_folding(capfd):
    options = runner.session_options()
    options.log_severity_level = 1
    ort.InferenceSession(graph("y = Relu(x)", 1).SerializeToString(), options, providers=["CPUExecutionProvider"])
    assert set(re.findall(r"GraphTransformer (\w+) modified", capfd.readouterr().err)) - UNAVOIDABLE == {
        "ConstantFolding"
    }


def test_the_cpp_example_turns_off_the_same_optimisers():
    source = (Path(__file__).parents[2] / "examples" / "cpp" / "controller.cpp").read_text()
    assert f'"{runner.REWRITERS}"' in re.sub(r'"\s+"', "", source)

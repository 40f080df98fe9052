"""Small models and a scripted plant, shared by the tests of closed-loop gates."""

import tempfile
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from interlock.artifacts.dataset import Dataset
from interlock.controller.binding import Binding
from interlock.controller.runner import Model
from interlock.gates.case import Baseline, Case
from interlock.gates.policy import load_slot
from interlock.gates.sequence import Hearing, judge_candidate, run_gate

WAIVED = "".join(
    f"  {name}: {{waive: not under test}}\n"
    for name in ("accuracy", "calibration", "envelope", "parity", "abstention", "reproducibility")
)
CARTPOLE = """name: cartpole
task: classification
inputs: [{name: obs, count: 4, range: [-10, 10]}]
outputs: [{name: push, classes: [left, right]}]
"""
LINE = """name: line
inputs: [{name: position, range: [-10, 10]}, {name: clock, range: [0, 10000]}]
outputs: [{name: push, limits: [-2, 2]}]
"""
# Earns what it pushes, and falls off at a position of 5.
PLANT = """
import gymnasium, numpy as np

class Line(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1e4, 1e4, (2,))
    action_space = gymnasium.spaces.Box(-2, 2, (1,))

    def __init__(self, wind=0.0, spread=0.0, limit=None):
        self.wind, self.spread, self.limit = wind, spread, limit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.clock = self.np_random.uniform(-self.spread, self.spread), 0
        return np.array([self.position, 0.0]), {}

    def gust(self, push):
        return self.np_random.normal(0, self.wind)

    def step(self, action):
        push = float(action[0])
        self.position += push + self.gust(push)
        self.clock += 1
        info = {"home": abs(self.position) < 0.1, "far": self.position > 3, "error": [self.position, -self.clock / 10]}
        return np.array([self.position, self.clock]), push, abs(self.position) >= 5, self.clock == self.limit, info

def homing(env):
    return lambda x: [np.clip(-x[0], -2, 2)]

def idle(env):
    return lambda x: [0]
"""


def graph_bytes(nodes, weights, inputs, outputs, batch="batch"):
    def tensors(widths):
        return [helper.make_tensor_value_info(name, TensorProto.FLOAT, [batch, n]) for name, n in widths.items()]

    constants = [numpy_helper.from_array(np.asarray(value, np.float32), name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "test", tensors(inputs), tensors(outputs), constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9).SerializeToString()


def linear(weights, bias=0.0, role="value", batch="batch"):
    rows, columns = np.shape(weights)
    nodes = [helper.make_node("Gemm", ["x", "w", "b"], ["y"])]
    onnx = graph_bytes(nodes, {"w": weights, "b": np.broadcast_to(bias, columns)}, {"x": rows}, {"y": columns}, batch)
    return Model(onnx, Binding("x", {role: "y"}, single_row=batch == 1))


def pusher(push=0.0, gain=0.0, batch="batch"):
    return linear([[gain], [0]], push, batch=batch)


def balancer(*gains):
    return linear([[0, gain] for gain in gains or (0.1, 0.5, 10, 2)], role="logits")


def write_slot(folder, head, gate, settings, plant=""):
    folder.mkdir(exist_ok=True)
    (folder / "plant.py").write_text(PLANT + plant)
    (folder / "slot.yaml").write_text(f"{head}gates:\n{WAIVED}  {gate}: {{{settings}}}\n")
    return load_slot(folder / "slot.yaml")


def case_for(slot, model, incumbent=None, **fields):
    baselines = [Baseline("incumbent", incumbent)] if incumbent else []
    return Case(slot, model, Dataset(slot), slot.folder, slot.folder / "looks", baselines=baselines, **fields)


def roll(slot, model, incumbent=None, open_look=lambda model, sealed: None, **fields):
    return run_gate("rollout", slot.gates.rollout, case_for(slot, model, incumbent, **fields), open_look)


def check(result, code):
    return next(each for each in result.checks if each.code == code)


def failed(result):
    return {each.code for each in result.checks if not each.passed}


def hear(slot, files, **fields):
    """The verdict on a candidate made of `files`."""
    root = Path(tempfile.mkdtemp(dir=slot.folder))
    for name in ("candidate", "scratch"):
        (root / name).mkdir()
    for name, content in files.items():
        (root / "candidate" / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return judge_candidate(root / "candidate", Hearing(slot, Dataset(slot), root / "scratch", root / "looks", **fields))


def judge(slot, onnx, manifest="", files=None, **fields):
    """Each gate's result, by name."""
    verdict = hear(
        slot, {"model.onnx": onnx, "candidate.yaml": f"model: model.onnx\n{manifest}\n", **(files or {})}, **fields
    )
    assert verdict.export is not None, verdict.gates[0].checks
    return {result.name: result for result in verdict.gates}

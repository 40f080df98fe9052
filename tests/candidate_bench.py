"""A small slot, and candidates written into it, for the tests of export, parity and reproducibility."""

import importlib
import itertools
import textwrap
import warnings

import numpy as np
import onnx
import onnx.parser
import pytest
import yaml

from interlock.artifacts.dataset import Dataset
from interlock.artifacts.errors import BadCandidate
from interlock.artifacts.export import export_candidate
from interlock.gates.case import Case
from interlock.gates.policy import load_slot
from interlock.gates.sequence import run_gate

INPUTS = [{"name": name, "range": [-10, 10], "regime": [-2, 2]} for name in ("a", "b", "c", "d")]
WAIVED = ("accuracy", "calibration", "abstention")
X = np.random.default_rng(5).uniform(-3, 3, (9, 4)).astype(np.float32)


def graph(body, inputs="float[N,4] x", outputs="float[N,2] y", opset=17, ir=8, domains="", **weights):
    model = onnx.parser.parse_model(
        f'<ir_version: {ir}, opset_import: ["" : {opset}{domains}]> model ({inputs}) => ({outputs}) {{ {body} }}'
    )
    for name, value in weights.items():
        array = np.asarray(value)
        keeps = array.dtype != np.float64 or "double" in inputs
        model.graph.initializer.append(onnx.numpy_helper.from_array(array if keeps else array.astype("f"), name))
    return model


W = np.random.default_rng(1).normal(size=(4, 2))


def linear(weights=W, **options):
    return graph("y = MatMul(x, w)", w=weights, **options)


def mlp(seed=0, inputs=4, outputs=2):
    import torch

    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(inputs, 32), torch.nn.Tanh(), torch.nn.Linear(32, outputs))


def script(module):
    import torch

    return lambda path: torch.jit._script.script(module).save(str(path))


def traced(module, shape=(1, 4)):
    import torch

    return lambda path: torch.jit._trace.trace(module, torch.zeros(shape), check_trace=False).save(str(path))


def program(module, batch=None, dtype=None):
    import torch

    free = None if batch else ({0: torch.export.Dim("batch")},)
    example = (torch.zeros(batch or 3, 4, dtype=dtype),)
    return lambda path: torch.export.save(torch.export.export(module, example, dynamic_shapes=free), path)


def weights(module):
    import torch

    return lambda path: torch.save(module.state_dict(), path)


class Bench:
    def __init__(self, folder, inputs=INPUTS, outputs=2, gates=None, tables=True, **settings):
        self.folder, self.numbers = folder, itertools.count()
        if isinstance(outputs, int):
            outputs = [{"name": name, "limits": [-50, 50]} for name in ("u", "v")[:outputs]]
        fields = {"name": "bench", "inputs": inputs, "outputs": outputs, **settings}
        fields["gates"] = {name: {"waive": "not under test"} for name in WAIVED} | (gates or {})
        if tables and inputs is INPUTS:
            fields["data"] = {"train": "train.csv", "holdout": "holdout.csv"}
            for seed, name in enumerate(fields["data"].values()):
                random = np.random.default_rng(seed)
                x = random.uniform(-2, 2, (400, 4))
                y = (x @ W + random.normal(0, 0.1, (400, 2)))[:, : len(outputs)]
                y = y > 0 if "task" in settings else y
                header = ",".join(column["name"] for column in (*inputs, *outputs))
                np.savetxt(folder / name, np.hstack([x, y]), "%.6g", ",", header=header, comments="")
        (folder / "slot.yaml").write_text(yaml.safe_dump(fields))
        self.slot = load_slot(folder / "slot.yaml")
        self.data = Dataset(self.slot)

    def fresh(self):
        (folder := self.folder / f"folder-{next(self.numbers)}").mkdir()
        return folder

    def candidate(self, files, **manifest):
        """The first file is the model, unless the manifest says otherwise."""
        folder = self.fresh()
        for name, content in files.items():
            (path := folder / name).parent.mkdir(exist_ok=True, parents=True)
            if callable(content):
                with warnings.catch_warnings(action="ignore"):
                    content(path)
            elif isinstance(content, str):
                path.write_text(textwrap.dedent(content))
            else:
                path.write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
        manifest = {"model": next(iter(files))} | manifest
        (folder / "candidate.yaml").write_text(yaml.safe_dump(manifest, sort_keys=False))
        return folder

    def from_source(self, source, **manifest):
        """Weights and a factory, from source that defines `Net`. Also gives the module itself."""
        import torch

        source = "import torch\nfrom torch import nn\n" + textwrap.dedent(source)
        (path := self.fresh() / "net.py").write_text(source)
        spec = importlib.util.spec_from_file_location("net", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        torch.manual_seed(0)
        net = module.Net()
        return self.candidate({"w.pt": weights(net), "net.py": source}, factory="net:Net", **manifest), net

    def export(self, path):
        return export_candidate(path, self.slot, self.data, self.fresh())

    def refusal(self, path):
        with pytest.raises(BadCandidate) as caught:
            self.export(path)
        return caught.value

    def gate(self, name, export):
        case = Case(self.slot, export.model, self.data, self.fresh(), self.fresh(), export)
        return run_gate(name, getattr(self.slot.gates, name), case, lambda *_: None)

    def faithful(self, path):
        """An export that has passed parity."""
        export = self.export(path)
        assert not (failed := failures(self.gate("parity", export))), failed
        return export


def failures(result):
    return {check.code: check.message for check in result.checks if not check.passed}

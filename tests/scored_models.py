"""Small simulated slots, and ONNX models whose errors are known exactly, for the gates that score on a holdout.

The plant is y = 3 a + b + noise, with a and b in [-1, 1]. The classifier's log-odds are 6 a + 2 b.
"""

from types import SimpleNamespace

import numpy as np
import onnx.parser

from interlock.artifacts.dataset import Dataset
from interlock.controller.binding import Binding
from interlock.controller.runner import Model
from interlock.gates.case import Baseline, Case
from interlock.gates.policy import SlotPolicy
from interlock.gates.sequence import run_gate

NOISE = 0.2
OUTSIDE = "Greater(Max(Abs(a), Abs(b)), 1.0)"


def model(state=None, **roles):
    """Each role is an expression in ONNX operators over the columns `a` and `b`, such as `Add(Mul(3.0, a), b)`."""
    import ast

    lines = []

    def emit(node):
        if isinstance(node, ast.Name):
            return node.id
        if isinstance(node, ast.Call):
            attributes = {"Cast": "<to = 1>", "Concat": "<axis = 1>", "Softmax": "<axis = 1>"}.get(node.func.id, "")
            text = f"{node.func.id} {attributes} ({', '.join([emit(each) for each in node.args])})"
        else:
            text = f"Constant <value = float {{{float(ast.literal_eval(node))!r}}}> ()"
        lines.append(f"t{len(lines)} = {text}")
        return f"t{len(lines) - 1}"

    outputs = roles | ({"next": state[0]} if state else {})
    for role, expression in outputs.items():
        result = emit(ast.parse(expression, mode="eval").body)
        lines.append(f"{role} = Add({result}, zero)")
    graph = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 18]>
        g (float[n, 2] x {", float[n, 1] h" if state else ""}) => ({", ".join(f"float[n, ?] {r}" for r in outputs)}) {{
            a, b = Split <axis = 1, num_outputs = 2> (x)
            zero = Sub(a, a)
            {chr(10).join(lines)}
        }}"""
    )
    return Model(graph.SerializeToString(), Binding("x", {role: role for role in roles}, state=state and state[1]))


def regressor(error="0.0", sigma=str(NOISE), abstain=f"Cast({OUTSIDE})"):
    roles = {"value": f"Add(Add(Mul(3.0, a), b), {error})", "sigma": sigma, "abstain": abstain}
    return model(**{role: text for role, text in roles.items() if text})


def classifier(scale=1.0, shift=0.0, abstain=f"Cast({OUTSIDE})"):
    logit = f"Add(Mul({scale}, Add(Mul(6.0, a), Mul(2.0, b))), {shift})"
    return model(logits=f"Concat(zero, {logit})", **({"abstain": abstain} if abstain else {}))


def plant(rows, seed, task="regression", noise=lambda a: NOISE):
    random = np.random.default_rng(seed)
    a, b = random.uniform(-1, 1, (2, rows))
    if task == "classification":
        return {"a": a, "b": b, "y": (random.logistic(size=rows) < 6 * a + 2 * b).astype(int)}
    return {"a": a, "b": b, "y": 3 * a + b + noise(a) * random.normal(size=rows)}


def make_slot(folder, task="regression", gates=None, data=None, **tables):
    tables = {"train": plant(2000, 1, task), "holdout": plant(3000, 2, task)} | tables
    paths = {tier: folder / f"{tier}.npz" for tier, columns in tables.items() if columns is not None}
    for tier, path in paths.items():
        np.savez(path, **tables[tier])
    limit = {"max_rmse": 0.3} if task == "regression" else {"max_error_rate": 0.2}
    gates = {"reproducibility": {"waive": "not under test"}} | (gates or {})
    return SlotPolicy(
        name="simulated",
        task=task,
        inputs=[{"name": name, "range": [-5, 5], "regime": [-1, 1]} for name in "ab"],
        outputs=[{"name": "y", **({"limits": [-50, 50]} if task == "regression" else {"classes": ["no", "yes"]})}],
        data=paths | (data or {}),
        gates=gates | {"accuracy": limit | gates.get("accuracy", {})},
        folder=folder,
    )


def make_case(slot, candidate, incumbent=None, best=None, own=None, rehearsal=False):
    baselines = [Baseline(role, each) for role, each in (("incumbent", incumbent), ("best so far", best)) if each]
    exported = SimpleNamespace(candidate=SimpleNamespace(train=own))
    return Case(slot, candidate, Dataset(slot, rehearsal), slot.folder, slot.folder / "looks", exported, baselines)


def run(gate, slot, candidate, looks=None, **others):
    record = lambda _, sealed: looks is None or looks.extend(sealed)  # noqa: E731
    return run_gate(gate, getattr(slot.gates, gate), make_case(slot, candidate, **others), record)


def failed(result):
    return {check.code for check in result.checks if not check.passed}


def said(result):
    return "\n".join(check.message for check in result.checks)

"""The heater of `sites`, set up for the live judges with no daemon."""

import itertools

import numpy as np
import onnx
from sites import merged, model, plant, slot_fields

from interlock.artifacts.dataset.table import Table
from interlock.controller.binding import Binding
from interlock.controller.prediction import Abstention
from interlock.controller.routing import DualGate
from interlock.controller.runner import Model
from interlock.controller.traffic import Batch
from interlock.gates.live.bench import Bench, Pilot
from interlock.gates.live.training import Training
from interlock.gates.policy import SlotPolicy

BINDING = Binding("x", {role: role for role in ("value", "sigma", "abstain")})
TRAINING_SEED = 1
_streams = itertools.count()


def slot(**changes):
    return SlotPolicy.model_validate(merged(slot_fields(), changes))


def pilot(policy, content, name="new", binding=BINDING):
    gate = DualGate(policy.signature, policy.routing.settings, binding, Abstention())
    return Pilot(name, Model(content, binding), gate)


def bench(content=None, incumbent=None, binding=BINDING, **changes):
    policy = slot(**changes)
    training = Training.of(Table.of(plant(2000, TRAINING_SEED)[0]))
    old = incumbent and pilot(policy, incumbent, "old", binding)
    return Bench(policy, pilot(policy, content or model(), binding=binding), old, training)


def graph(signature, body):
    return onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["" : 17]> g {signature} {{ {body} }}'
    ).SerializeToString()


def steps(rows=2000, seed=7, shift=0.0, worse=1.0, **columns):
    """A new stream, with outcomes. The plant is off its law by `shift`, and what acted errs by `worse`."""
    x, y = plant(rows, seed)
    acted = y + np.random.default_rng(seed + 1000).normal(0, worse, rows).astype(np.float32)
    fields = {"stream": f"s{next(_streams)}", "step": np.arange(rows), "inputs": x, "acted": acted[:, None]}
    return Batch(**fields | {"measured": y[:, None] + np.float32(shift)} | columns)


def verdict(judge, *batches, now=0.0, controller="arm"):
    for batch in batches:
        judge.add(controller, batch, now)
    return judge.result(now)


def failed(result):
    return {check.code for check in result.checks if not check.passed and not check.blocked}


def waiting(result):
    return {check.code for check in result.checks if check.blocked}


def check(result, code):
    return next(each for each in result.checks if each.code == code)

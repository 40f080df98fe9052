"""Hunts for one input at which a shipped file and its rebuild part ways, as a patch too small for samples makes them.

The two graphs are subtracted, and the envelope's prover looks for a breach. Only an input that ONNX Runtime confirms
counts, so another layout of the graph is no fault.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import onnx

from interlock.artifacts import probes
from interlock.artifacts.errors import BadCandidate
from interlock.artifacts.export.builder import Builder
from interlock.artifacts.export.upgrade import at_one_opset
from interlock.controller.binding import Binding
from interlock.controller.runner import Model, ModelError
from interlock.controller.signature import Box, Floats, Output, Signature
from interlock.gates.parity_gaps import subject_of
from interlock.gates.reproducibility_gaps import spread

ROLES = ("value", "sigma", "logits", "probabilities")
ROWS = 2048
STEPS = 20_000
SECONDS = 120
# One input may differ by this many tolerances; or, as where the file is quantised, by this many times the p99.
TOLERANCES = 25
TAILS = 10
NEARBY = 1e-4  # of the regime


@dataclass(frozen=True)
class Patch:
    """The worst difference found, and its limit, as shares of the output's spread."""

    subject: str
    where: str
    share: float
    limit: float


def find_patch(
    shipped: Model, rebuilt: Model, signature: Signature, tolerance: float, progress: Callable[[str], None]
) -> Patch | None:
    """Inside the regime. None if the models have state or fit in no one graph, or the search meets a step or NaN."""
    from interlock.gates.prover.safety import settle
    from interlock.gates.prover.witness import Witness

    if shipped.binding.state or rebuilt.binding.state:
        return None
    x = probes.uniform(signature.regime, ROWS, 24)
    widths = {role: table.shape[1] for role, table in shipped.predict(x[:1]).tensors.items() if role in ROLES}
    try:
        twin = _subtracted(shipped, rebuilt, len(signature.inputs), widths)
        usual = np.quantile(np.nan_to_num(np.abs(twin.predict(x).command)), 0.99, axis=0)
    except BadCandidate, ModelError, KeyError:
        return None
    subjects = [subject_of(signature, role, column) for role, width in widths.items() for column in range(width)]
    columns = np.nan_to_num(_table(shipped, x, widths), posinf=0, neginf=0).T
    spreads = np.array([spread(subject, column) for subject, column in zip(subjects, columns, strict=True)])
    limits = np.maximum(TOLERANCES * tolerance * spreads, TAILS * usual).astype(np.float32).tolist()
    inputs = tuple(replace(each, range=each.regime or each.range) for each in signature.inputs)
    outputs = tuple(Output(f"gap_{at}", (-limit, limit)) for at, limit in enumerate(limits))
    witness = Witness(twin, replace(signature, task="regression", inputs=inputs, outputs=outputs, rule_texts=()))
    witness.finite.outcome = "proved"  # that is the envelope's question
    witness.replay(x)
    settle(witness, STEPS, SECONDS, progress)
    worst = max(witness.claims, key=lambda claim: claim.worst / claim.limit)
    if worst.where is None:
        return None
    reach = NEARBY * (signature.regime.high - signature.regime.low)
    near = probes.corners(Box(worst.where - reach, worst.where + reach), 256)
    value = _table(shipped, worst.where[None], widths)[0, worst.index]
    # A step whose side rounding has picked ends the search, and so does a NaN. The rebuild then gives the same nearby.
    if witness.breached and (np.abs(_table(rebuilt, near, widths)[:, worst.index] - value) <= worst.limit).any():
        return None
    where = ", ".join(f"{name}={value!s}" for name, value in zip(signature.input_names[:12], worst.where, strict=False))
    size = float(spreads[worst.index])
    return Patch(subjects[worst.index], where + ", ..." * (len(inputs) > 12), worst.worst / size, worst.limit / size)


def _subtracted(one: Model, other: Model, inputs: int, widths: dict[str, int]) -> Model:
    """A model whose value is the first one's outputs less the other's, side by side."""
    single = one.binding.single_row or other.binding.single_row
    graphs = at_one_opset([onnx.load_from_string(model.onnx) for model in (one, other)])
    builder, batch = Builder(), 1 if single else "batch"
    x, sides = builder.input("x", batch, inputs), []
    for prefix, model, graph in zip(("one/", "other/"), (one, other), graphs, strict=True):
        builder.include(graph, prefix, {model.binding.input: x})
        roles = [builder.reshape(prefix + model.binding.outputs[role], [-1, width]) for role, width in widths.items()]
        sides.append(builder.side_by_side([builder.cast(role, "float32") for role in roles]))
    builder.output("gap", builder.op("Sub", *sides), batch, sum(widths.values()))
    return Model(builder.model().SerializeToString(), Binding("x", {"value": "gap"}, single))


def _table(model: Model, x: Floats, roles: Iterable[str]) -> Floats:
    said = model.predict(x).tensors
    return np.hstack([said[role] for role in roles], dtype=np.float64)

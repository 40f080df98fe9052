"""Builds a guard around a model's graph, from operators whose bounds the envelope's prover follows with no search."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from onnx import ModelProto

from interlock.artifacts.export.builder import Builder
from interlock.artifacts.export.wrap import INPUT, STATE_IN, STATE_OUT
from interlock.artifacts.guard.spec import Affine, Clamp, Guard, Neighbourhood, Sigma, unusable
from interlock.controller.binding import Binding
from interlock.controller.prediction import ABSTAIN_AT
from interlock.controller.runner import Model, ModelError
from interlock.controller.signature import Signature

PREFIX = "guarded/"
LEAST_PROBABILITY = 1e-6
OWN_SIGMA = (1e-12, 1e12)
FEATURE_REACH = 4.0  # standard deviations


class _Graph(Builder):
    def apply(self, kind: str, tensor: str, values: ArrayLike) -> str:
        return self.op(kind, tensor, self.constant(values))

    def between(self, tensor: str, low: ArrayLike, high: ArrayLike) -> str:
        return self.apply("Min", self.apply("Max", tensor, low), high)

    def affine(self, tensor: str, layer: Affine) -> str:
        return self.apply("Add", self.apply("MatMul", tensor, layer.weights), layer.bias)

    def total(self, tensor: str, width: int) -> str:
        return self.apply("MatMul", tensor, np.ones((width, 1)))

    def flag(self, kind: str, tensor: str, threshold: ArrayLike) -> str:
        return self.cast(self.apply(kind, tensor, threshold), "float32")


def guarded(model: Model, guard: Guard, signature: Signature) -> Model:
    try:
        built = _build(model, guard, signature)
        built.predict(np.stack([signature.regime.low, signature.regime.high]))
    except (ModelError, ValueError, LookupError) as error:
        raise unusable(f"the guard does not fit this model ({str(error)[:200]})") from None
    return built


def _build(model: Model, guard: Guard, signature: Signature) -> Model:
    binding, graph = model.binding, _Graph()
    batch = 1 if binding.single_row else "batch"
    feeds = {binding.input: graph.input(INPUT, batch, len(signature.inputs))}
    if binding.state:
        feeds[binding.state.input] = graph.input(STATE_IN, batch, len(binding.state.initial))
    graph.include(ModelProto.FromString(model.onnx), PREFIX, feeds)
    classes = len(signature.outputs[0].classes)
    widths = dict.fromkeys(("value", "sigma"), len(signature.outputs)) | {"logits": classes, "probabilities": classes}
    roles = {role: graph.reshape(PREFIX + name, [-1, widths.get(role, 1)]) for role, name in binding.outputs.items()}

    if guard.clamp:
        roles["value"] = _clamped(graph, roles["value"], guard.clamp)
    if guard.sigma:
        roles["sigma"] = _sigma(graph, roles, guard.sigma)
    if guard.temperature:
        if "logits" not in roles:
            roles["logits"] = graph.op("Log", graph.between(roles["probabilities"], LEAST_PROBABILITY, 1))
        roles["logits"] = graph.apply("Mul", roles["logits"], 1 / guard.temperature)
        roles = {role: tensor for role, tensor in roles.items() if role not in ("probabilities", "confidence")}
    roles["abstain"] = _abstain(graph, guard, roles.get("abstain"))

    for role, tensor in roles.items():
        graph.output(role, tensor, batch, widths.get(role, 1))
    state = binding.state and replace(binding.state, input=STATE_IN, output=STATE_OUT)
    if binding.state:
        graph.output(STATE_OUT, PREFIX + binding.state.output, batch, len(binding.state.initial))
    content = graph.model().SerializeToString(deterministic=True)
    return Model(content, Binding(INPUT, {role: role for role in roles}, binding.single_row, state))


def _clamped(graph: _Graph, value: str, clamp: Clamp) -> str:
    """The hardware's limits come last, so they hold even where a rule cannot."""
    for kind, layers in (("Max", clamp.floors), ("Min", clamp.ceilings)):
        for layer in layers:
            value = graph.op(kind, value, graph.affine(INPUT, layer))
    return graph.between(value, clamp.low, clamp.high)


def _sigma(graph: _Graph, roles: dict[str, str], sigma: Sigma) -> str:
    centred = graph.apply("Sub", graph.side_by_side([INPUT, roles["value"]]), sigma.mean)
    z = graph.between(graph.apply("Mul", centred, sigma.scale), -FEATURE_REACH, FEATURE_REACH)
    features = graph.side_by_side([z, graph.op("Tanh", graph.affine(z, sigma.hidden))])
    fitted = graph.op("Exp", graph.between(graph.affine(features, sigma.head), sigma.low, sigma.high))
    return graph.op("Mul", fitted, graph.between(roles["sigma"], *OWN_SIGMA)) if sigma.own else fitted


def _abstain(graph: _Graph, guard: Guard, own: str | None) -> str:
    width = len(guard.inputs)
    outside = graph.op(
        "Add", graph.flag("Less", INPUT, guard.regime_low), graph.flag("Greater", INPUT, guard.regime_high)
    )
    reasons = [graph.total(outside, width)]
    if guard.holes:
        picked = graph.columns(INPUT, [hole.input for hole in guard.holes], width)
        above = graph.flag("Greater", picked, [hole.low for hole in guard.holes])
        below = graph.flag("Less", picked, [hole.high for hole in guard.holes])
        reasons.append(graph.total(graph.op("Mul", above, below), len(guard.holes)))
    inside = graph.between(INPUT, guard.regime_low, guard.regime_high)  # keeps the squares finite
    reasons += [_far(graph, inside, each) for each in guard.neighbourhoods]
    if own:  # written so that a flag of NaN abstains
        reasons.append(graph.op("Sub", graph.constant(1), graph.flag("Less", own, ABSTAIN_AT)))
    return graph.apply("Min", graph.fold("Add", reasons), 1)


def _far(graph: _Graph, x: str, near: Neighbourhood) -> str:
    """1 - |z - c|^2 is positive for each centre c that is near."""
    z = graph.apply("Mul", graph.apply("Sub", x, near.mean), near.scale)
    if near.rotation:
        z = graph.apply("MatMul", z, near.rotation)
    centres = np.array(near.centres)
    closeness = graph.apply("Add", graph.apply("MatMul", z, 2 * centres.T), 1 - (centres**2).sum(axis=1))
    closeness = graph.op("Sub", closeness, graph.total(graph.op("Mul", z, z), centres.shape[1]))
    return graph.flag("Less", graph.total(graph.op("Relu", closeness), len(centres)), 1e-30)

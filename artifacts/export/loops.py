"""Refuses a Loop that some input could keep turning, as that would stop a control loop, and no trial need find it.

A Loop whose turns follow from constants and shapes alone takes as long on every row, so the timed trials cover it.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper

from interlock.artifacts.errors import BadCandidate
from interlock.artifacts.export.graph import constants, nodes, subgraphs

MAX_TURNS = 10_000

_MEASURES = ("Shape", "Size", "SequenceLength")
# Operators whose outputs' shapes follow the values of their inputs, from this one on.
_SIZED_FROM = dict.fromkeys(("ConstantOfShape", "NonMaxSuppression", "NonZero", "Range", "Unique"), 0) | dict.fromkeys(
    ("Compress", "Expand", "OneHot", "Pad", "Reshape", "Resize", "Slice", "Split", "SplitToSequence", "Tile", "TopK"), 1
)

_Fact = tuple[str, str]  # "value" or "shape", and a tensor's name


def has_loop(model: ModelProto) -> bool:
    return any(node.op_type == "Loop" for node in nodes(model))


def refuse_unbounded_loops(model: ModelProto) -> None:
    if has_loop(model):
        _bound(model.graph, _varying(model), {}, MAX_TURNS, conditional=False)


def _bound(graph: GraphProto, varying: set[str], known: dict[str, int], most: int, conditional: bool) -> None:
    """`conditional`: whether this graph runs at all, or how often, depends on the input's values."""
    known = known | _whole_numbers(graph)
    for node in graph.node:
        steered = conditional or not varying.isdisjoint(_controls(node))
        for inner in subgraphs(node):
            turns = _most_turns(node, inner, known) if node.op_type == "Loop" and steered else 1
            if turns > most:
                raise BadCandidate(
                    "export.unbounded_loop",
                    f"the input's values decide how long the Loop {(node.name or ''.join(node.output[:1]))[:80]!r} "
                    f"runs, so one row could hang a controller; give it a constant trip count of at most {most:,}, "
                    "as in `for _ in range(50)` with a `break`, or `while error > tolerance and i < 50`",
                )
            _bound(inner, varying, known, most // max(1, int(turns)), steered)


def _whole_numbers(graph: GraphProto) -> dict[str, int]:
    known = {}
    for name, tensor in constants(graph).items():
        if tensor.data_type in (TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL) and math.prod(tensor.dims) == 1:
            with suppress(ValueError):  # ONNX Runtime will name the damage
                known[name] = int(numpy_helper.to_array(tensor).item())
    return known


def _most_turns(loop: NodeProto, body: GraphProto, known: dict[str, int]) -> float:
    """By its trip count, or by a counter in its condition, which is how PyTorch writes a `break`."""
    known = known | _whole_numbers(body)
    starts = {each.name: 0 for each in body.input[:1]}
    steps = {
        (tuple(node.output), name)
        for node in body.node
        if node.op_type == "Add"
        for name, step in zip(node.input, reversed(node.input), strict=True)
        if known.get(step) == 1
    }
    for first, before, after in zip(loop.input[2:], body.input[2:], body.output[1:], strict=False):
        if first in known and ((after.name,), before.name) in steps:
            starts[before.name] = starts[after.name] = known[first]
    lasts = _lasting(body, starts, known, {})
    counts = [known.get(name, math.inf) for name in loop.input[:1]]
    return min([*counts, *(lasts.get(each.name, math.inf) + 1 for each in body.output[:1])], default=math.inf)


def _lasting(
    graph: GraphProto, starts: dict[str, int], known: dict[str, int], outer: dict[str, float]
) -> dict[str, float]:
    """For each condition that must turn false, the most turns for which it can be true."""
    known = known | _whole_numbers(graph)
    lasts: dict[str, float] = outer | {name: 0 for name, value in known.items() if not value}
    for node in graph.node:
        match node.op_type, list(node.input), list(node.output):
            case "Less" | "LessOrEqual", [counter, end], [output] if counter in starts and end in known:
                lasts[output] = known[end] - starts[counter] + (node.op_type == "LessOrEqual")
            case "And" | "Identity" | "Cast", inputs, [output]:
                lasts[output] = min((lasts.get(name, math.inf) for name in inputs), default=math.inf)
            case "If", _, outputs:
                branches = [(each, _lasting(each, starts, known, lasts)) for each in subgraphs(node)]
                given = [[inner.get(port.name, math.inf) for port in each.output] for each, inner in branches]
                lasts |= zip(outputs, map(max, zip(*given, strict=False)), strict=False)
    return lasts


def _controls(node: NodeProto) -> list[str]:
    """The tensors that decide whether, and how often, a node's subgraphs run."""
    if node.op_type == "Loop":
        return [*node.input[:2], *(each.name for body in subgraphs(node) for each in body.output[:1])]
    return list(node.input[:1]) if node.op_type == "If" else []


def _varying(model: ModelProto) -> set[str]:
    """The tensors that may differ between two inputs of one shape."""
    follows: defaultdict[_Fact, list[_Fact]] = defaultdict(list)
    for node in nodes(model):
        for cause, effect in _flows(node):
            follows[cause].append(effect)
    stored = {tensor.name for tensor in model.graph.initializer}
    pending = [("value", each.name) for each in model.graph.input if each.name not in stored]
    reached: set[_Fact] = set()
    while pending:
        if (fact := pending.pop()) not in reached and fact[1]:
            reached.add(fact)
            pending += [("value", fact[1]), *follows[fact]]
    return {name for _, name in reached}


def _flows(node: NodeProto) -> Iterator[tuple[_Fact, _Fact]]:
    sizes = [*node.input[_SIZED_FROM.get(node.op_type, len(node.input)) :], *_controls(node)]
    yield from ((("value", name), ("shape", output)) for name in sizes for output in node.output)
    for source, target in _passes(node):
        if node.op_type in _MEASURES:
            yield ("shape", source), ("value", target)
        else:
            yield from (((kind, source), (kind, target)) for kind in ("value", "shape"))


def _passes(node: NodeProto) -> Iterator[tuple[str, str]]:
    """A Loop's variables are followed one by one, so that a counter stays apart from the data beside it."""
    sources = list(node.input[:1] if node.op_type == "CastLike" else node.input)
    targets = list(node.output)
    for body in subgraphs(node):
        takes, gives = ([each.name for each in ports] for ports in (body.input, body.output))
        if node.op_type == "Loop":
            for pairs in ((sources[1:], takes[1:]), (gives, takes[1:]), (gives[1:], targets), (sources[2:], targets)):
                yield from zip(*pairs, strict=False)
            return
        sources, targets = sources + gives, targets + takes
    yield from ((source, target) for source in sources for target in targets)

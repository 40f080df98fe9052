"""Walks an ONNX graph, with its subgraphs and functions."""

from collections.abc import Iterator

from onnx import GraphProto, ModelProto, NodeProto, TensorProto

FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)


def graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from graphs(inner)


def nodes(model: ModelProto) -> Iterator[NodeProto]:
    return (node for graph in graphs(model.graph) for node in graph.node)


def tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Every stored tensor, wherever it is."""
    holders = [node for function in model.functions for node in function.node]
    inner = [each for node in holders for graph in subgraphs(node) for each in graphs(graph)]
    sparse = []
    for graph in (*graphs(model.graph), *inner):
        yield from graph.initializer
        sparse += graph.sparse_initializer
        holders += graph.node
    for attribute in (attribute for node in holders for attribute in node.attribute):
        yield from ([attribute.t] if attribute.HasField("t") else attribute.tensors)
        sparse += [attribute.sparse_tensor] if attribute.HasField("sparse_tensor") else attribute.sparse_tensors
    yield from (part for tensor in sparse for part in (tensor.values, tensor.indices))


def constants(graph: GraphProto) -> dict[str, TensorProto]:
    made = {node.output[0]: a.t for node in graph.node if node.op_type == "Constant" for a in node.attribute}
    return {tensor.name: tensor for tensor in graph.initializer} | {k: t for k, t in made.items() if t.data_type}


def reads(node: NodeProto) -> set[str]:
    """Its inputs, and what its subgraphs take from outside."""
    inner = [each for graph in subgraphs(node) for each in graphs(graph)]
    used = {name for graph in inner for part in graph.node for name in part.input}
    return {*node.input, *used, *(output.name for graph in inner for output in graph.output)} - {""}


def needed_for(graph: GraphProto, outputs: set[str]) -> set[str]:
    needed = set(outputs)
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed |= reads(node)
    return needed


def prune(graph: GraphProto) -> None:
    needed = needed_for(graph, {output.name for output in graph.output})
    stored = {tensor.name for tensor in graph.initializer}
    for at in reversed(range(len(graph.node))):
        if not needed.intersection(graph.node[at].output):
            del graph.node[at]
    for items, kept in ((graph.initializer, needed), (graph.input, {value.name for value in graph.input} - stored)):
        for at in reversed(range(len(items))):
            if items[at].name not in kept:
                del items[at]


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [graph for each in node.attribute for graph in ([each.g] if each.HasField("g") else each.graphs)]

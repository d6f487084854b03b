"""A loaded model as a node of a graph. Its nodes take that node's place, under numbers that no name leads to."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from ops.core.declare import unlisted
from ops.core.errors import OpError, quoted
from ops.core.schema import Op, Port
from ops.core.spec import Spec
from ops.graph.graph import Graph, GraphNode
from ops.graph.marks import MARK
from ops.graph.wanted import check_inputs
from opserve.dtypes import Array


def _nothing(*_: Array) -> Array:
    return np.array(True)


_ENTRY = unlisted("Entry(X...) -> Y: bool", _nothing, shape=lambda *_: ())


def entry_of(model: Graph) -> Op:
    """Stands for the model until it is nested. It then stays to check the inputs, but nothing reads it."""
    names = list(model.inputs)

    def validate(*inputs: Spec) -> None:
        try:
            check_inputs(model, dict(zip(names, inputs, strict=True)))
        except OpError as error:
            error.loc = ("inputs", names.index(str(error.loc[1])))
            raise

    ports = tuple(
        Port(quoted(x), "", f"T{k}", frozenset([model.declared[x].dtype]), no_gradient=x in model.without_gradient)
        for k, x in enumerate(names)
    )
    return dataclasses.replace(_ENTRY, name="The model", inputs=ports, validate=validate)


def nested(graph: Graph, models: Mapping[Op, Graph]) -> Graph:
    """The graph with each model's nodes after its entry. A model that stands in it twice has its weights once."""
    nodes: list[GraphNode] = []
    weights, widened, size = dict(graph.weights), dict(graph.widened), graph.size
    stored: dict[Graph, dict[int, int]] = {}
    for node in graph.nodes:
        if (model := models.get(node.op)) is None:
            nodes.append(node)
            continue
        if len(node.outputs) > len(model.outputs):
            names = ", ".join(map(quoted, model.outputs))
            detail = f"The model gives {len(model.outputs)} output(s), {names}, but the node names {len(node.outputs)}."
            raise node.origin.blame(OpError("arity", detail, ("outputs",)))
        if model not in stored:
            stored[model] = {value: size + value for value in model.weights}
            weights |= {size + value: array for value, array in model.weights.items()}
            widened |= {size + half: size + copy for half, copy in model.widened.items()}
        known: dict[int | None, int | None] = {None: None}
        known.update([*stored[model].items(), *zip(model.inputs.values(), node.inputs, strict=True)])
        nodes.append(node._replace(outputs=(size + model.size,)))
        for op, inputs, outputs, attrs, inner in model.nodes:
            origin = node.origin._replace(within=f"the model's {inner.label[:1].lower()}{inner.label[1:]}")
            reads = tuple(known[x] for x in inputs)
            known.update((y, size + y) for y in outputs)
            nodes.append(GraphNode(op, reads, tuple(size + y for y in outputs), attrs, origin))
        for name, output in zip(model.outputs, node.outputs, strict=False):
            nodes.append(GraphNode(MARK, (known[model.names[name]],), (output,), {}, node.origin))
        size += model.size + 1
    whole = dataclasses.replace(graph, nodes=nodes, size=size, weights=weights, widened=widened)
    for model, numbers in stored.items():
        whole.packings.borrowed |= {value: (model.packings, own) for own, value in numbers.items()}
    return whole

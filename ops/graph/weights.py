"""A model's weights: read-only, with what follows from them computed once."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from ops.core.formulas import converted
from ops.core.schema import Op
from ops.formula.lowering import inlined
from ops.formula.term import Term, make
from ops.formula.tracing import Tracer
from ops.graph.graph import Graph, GraphNode
from ops.graph.trace import Step, Trace
from ops.runtime.budget import Budget
from opserve.dtypes import FLOAT32, HALVES, Array, DType


def read_only(array: Array) -> Array:
    """The array in memory of its own, so that it is aligned and keeps nothing larger alive. No call can change it."""
    if array.base is not None:
        distinct = array[tuple([slice(None if stride else 1) for stride in array.strides])]
        own = np.array(distinct, order="C")
        array = own if own.shape == array.shape else np.broadcast_to(own, array.shape)
    array.flags.writeable = False
    return array


def _needed(graph: Graph) -> list[GraphNode]:
    needed: set[int | None] = set(graph.names.values())
    nodes = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            nodes.append(node)
            needed.update(node.inputs)
    return nodes[::-1]


def _computed(node: GraphNode, weights: Mapping[int, Array]) -> dict[int, Array]:
    """The node's outputs that follow from weights alone. One that draws random numbers has none."""
    if node.op.unfold or not all(x is None or x in weights for x in node.inputs):
        return {}
    trace = Trace(Graph({}, [], {}, (), 0), Budget())
    inputs = [None if x is None else trace.constant(weights[x]) for x in node.inputs]
    made = trace.add(node.op, inputs, node.attrs, node.origin, len(node.outputs))
    if trace.key is not None and trace.steps_between([trace.key], made):
        return {}
    return dict(zip(node.outputs, map(trace.value, made), strict=True))


def folded(graph: Graph, keep_nodes: bool) -> Graph:
    """The graph with every value that follows from weights alone made a weight, less what no name needs.

    With `keep_nodes` the nodes that made those values stay. They never run again, but gradients pass through them.
    The weights are taken out of `graph`, so that each is freed as soon as what replaces it is made.
    """
    weights, nodes, needed = graph.weights, [], _needed(graph)
    readers = Counter([*graph.names.values(), *(x for node in needed for x in node.inputs)])
    for node in needed:
        weights |= _computed(node, weights)
        if keep_nodes or node.outputs[0] not in weights:
            nodes.append(node)
        else:
            readers.subtract(node.inputs)
            for value in {x for x in node.inputs if x is not None and not readers[x]}:
                del weights[value]
    readers.update(x for node in nodes for x in node.outputs)
    kept = {value: read_only(weights.pop(value)) for value in [*weights] if readers[value]}
    return dataclasses.replace(graph, nodes=nodes, weights=kept)


def _widens_whole(op: Op) -> bool:
    return not (op.is_formula or op.moves_data)


def with_widened(graph: Graph) -> Graph:
    """The graph with a float32 copy of each half-precision weight that a kernel would widen on every call."""
    read = {value for node in graph.nodes if _widens_whole(node.op) for value in node.inputs}
    halves = [value for value, weight in graph.weights.items() if value in read and weight.dtype in HALVES]
    widened = {value: graph.size + index for index, value in enumerate(halves)}
    copies = {copy: read_only(converted(graph.weights[value], FLOAT32)) for value, copy in widened.items()}
    return dataclasses.replace(graph, weights=graph.weights | copies, widened=widened, size=graph.size + len(copies))


def _widening(dtype: DType) -> Term:
    return inlined(Tracer(make("input", dtype, (), 0)).astype(FLOAT32).term)


def reading_widened(steps: Sequence[Step], graph: Graph, known: dict[int, Array]) -> list[Step]:
    """The steps, made to read those copies. A cast that would make one again is dropped, and its result `known`."""
    kept = []
    for step in steps:
        op, copies = step.call.op, [None if x is None else graph.widened.get(x, x) for x in step.inputs]
        if (
            copies
            and (half := step.inputs[0]) in graph.widened
            and step.call.formula is _widening(graph.weights[half].dtype)
        ):
            known[step.outputs[0]] = graph.weights[graph.widened[half]]
        else:
            kept.append(step._replace(inputs=tuple(copies)) if _widens_whole(op) else step)
    return kept

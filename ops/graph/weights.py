"""A model's weights: kept in a form that kernels can recognise, with what follows from them computed once."""

import dataclasses

import numpy as np

from ops.budget import Budget
from ops.graph.graph import Graph
from ops.graph.trace import Trace
from opserve.dtypes import Array


def as_weight(array: Array) -> Array:
    """The array read-only and in memory of its own, which tells a kernel that it may cache a repacked form."""
    if array.base is not None:
        array = np.array(array, order="C")
    array.flags.writeable = False
    return array


def folded(graph: Graph, keep_nodes: bool) -> Graph:
    """The graph with every value that follows from weights alone made a weight, less what no name needs.

    With `keep_nodes` the nodes that made those values stay. They never run again, but gradients pass through them.
    """
    trace = Trace(graph, Budget())
    constant: set[int | None] = {None, *graph.weights}
    for op, inputs, outputs, attrs, origin in graph.nodes:
        if constant.issuperset(inputs):
            constant.update(trace.add(op, inputs, attrs, origin, len(outputs), outputs))
    needed: set[int | None] = set(graph.names.values())
    nodes = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs) and (keep_nodes or not constant.issuperset(node.outputs)):
            nodes.append(node)
            needed.update(node.inputs)
    weights = {value: as_weight(trace.value(value)) for value in needed & constant if value is not None}
    return dataclasses.replace(graph, nodes=nodes[::-1], weights=weights)

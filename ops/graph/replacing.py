"""A model in which a caller gives some inner values, in place of what it would compute there."""

import dataclasses
from collections.abc import Collection

from ops.graph.graph import Declared, Graph
from ops.graph.wanted import Key, Wanted


def with_replaced(graph: Graph, given: Collection[str], wanted: Wanted, moving: Collection[Key]) -> Graph:
    """The graph with those `given` names that are inner values as inputs, less all that the request then needs no more.

    `moving` are the keys of its tangents.
    """
    inner = [name for name in given if name not in graph.inputs and name in graph.names]
    if not inner or graph.hides_internals:
        return graph
    own = {name: value for value, name in enumerate(inner, graph.size)}
    new: dict[int | None, int] = {graph.names[name]: value for name, value in own.items()}
    nodes = [node._replace(inputs=tuple([new.get(x, x) for x in node.inputs])) for node in graph.nodes]
    # What was computed from weights at load no longer holds if one of them is replaced.
    changed: set[int | None] = set(own.values())
    for node in nodes:
        if not changed.isdisjoint(node.inputs):
            changed.update(node.outputs)

    names = graph.inputs | graph.names | own
    asked = (*(graph.outputs if wanted.outputs is None else wanted.outputs), *(wanted.wrt or ()), *moving)
    needed: set[int | None] = {names.get(key) if isinstance(key, str) else key for key in asked}
    needed.update(names.get(name) for name in (*wanted.stop_gradients, *given))
    kept = []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)

    declared = {name: Declared(known.dtype, None) for name in inner if (known := graph.declared_inner(name))}
    replaced = dataclasses.replace(
        graph,
        inputs={name: value for name, value in graph.inputs.items() if value in needed} | own,
        nodes=kept[::-1],
        names={name: value for name, value in (graph.names | own).items() if value in needed},
        size=graph.size + len(own),
        weights={value: array for value, array in graph.weights.items() if value not in changed},
        widened={value: copy for value, copy in graph.widened.items() if value not in changed},
        declared=graph.declared | declared,
    )
    # The key of a plan holds the data of the model's own inputs alone.
    replaced.deciding = tuple(name for name in graph.deciding if name in replaced.inputs)
    return replaced

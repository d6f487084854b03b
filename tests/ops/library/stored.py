"""A chain of ops whose weights are stored, as a loaded model's are."""

from ops.graph.graph import NamedNode, Origin, build_graph
from ops.inprocess import Function


def model(*layers):
    """From `x` to `y`. Each layer is an op's name, its attributes and its weights."""
    values = ["x", *(f"after {k}" for k in range(len(layers) - 1)), "y"]
    nodes, stored = [], {}
    for k, (name, attrs, *weights) in enumerate(layers):
        own = {f"weight {k}.{position}": w for position, w in enumerate(weights)}
        nodes.append(NamedNode(name, [values[k], *own], [values[k + 1]], attrs, Origin()))
        stored |= own
    return Function(build_graph(["x"], nodes, ["y"], stored))

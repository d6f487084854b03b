"""A model's node spelled out as several of ours, so that what follows from its weights is computed once, on loading."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ops.core.declare import unlisted_composite
from ops.core.gradient import Expression, Node, Symbol
from ops.core.schema import Op
from ops.core.spec import Shape, Spec
from ops.graph.graph import NamedNode
from ops.graph.model import ModelError
from ops.onnx.opsets import NodeList
from opserve.dtypes import ALL, FLOAT32, INT64

Name: TypeAlias = str | None
Spelling: TypeAlias = Callable[..., Name | Sequence[Name]]
"""Takes a `Writer`, the node's inputs and its attributes. Gives the names of its outputs."""


def _order(rank: int, source: int, destination: int) -> list[int]:
    order = list(range(rank))
    if rank > 1:
        order.insert(destination % rank, order.pop(source))
    return order


def _moved_shape(x: Spec, *, source: int, destination: int) -> Shape:
    return tuple(x.shape[axis] for axis in _order(x.ndim, source, destination))


def _moved(x: Symbol, *, source: int, destination: int) -> Expression:
    return Node("Transpose", x, perm=_order(x.ndim, source, destination)) if x.ndim > 1 else x


_MOVE_AXIS = unlisted_composite("MoveAxis(X) -> Y", _moved, types={"T": ALL}, moves_data=True, shape=_moved_shape)


class Writer:
    """Calling it adds a node, and gives the name of its result."""

    def __init__(self, node: NamedNode, target: NodeList) -> None:
        self.output_count = len(node.outputs)
        self.target = target
        self.nodes: list[NamedNode] = []
        self._node = node

    def __call__(self, op: str | Op, /, *inputs: Name, **attrs: Any) -> str:
        return self.several(1, op, *inputs, **attrs)[0]

    def several(self, count: int, op: str | Op, /, *inputs: Name, **attrs: Any) -> list[str]:
        names = [self.target.fresh(str(op)) for _ in range(count)]
        self.nodes.append(NamedNode(op, inputs, names, attrs, self._node.origin))
        return names

    def wants(self, output: int) -> bool:
        return any(self._node.outputs[output : output + 1])

    def require(self, condition: object, what: str) -> None:
        if not condition:
            raise ModelError(f"{self._node.origin.label} has {what}, which opserve does not support.")

    def constant(self, numbers: Any, dtype: Any = INT64) -> str:
        return self.target.constant(np.array(numbers, dtype))

    def number(self, numbers: Any, like: Name) -> str:
        return self("CastLike", self.constant(numbers, FLOAT32), like)

    def plus(self, x: str, *others: Name) -> str:
        """The sum of those that are given."""
        for other in filter(None, others):
            x = self("Add", x, other)
        return x

    def scaled(self, x: str, factor: float) -> str:
        return x if factor == 1 else self("Scale", x, scale=factor)

    def moved(self, x: Name, source: int, destination: int) -> str:
        """As `np.moveaxis`. A vector stays as it is."""
        return self(_MOVE_AXIS, x, source=source, destination=destination)

    def over_channels(self, last: int, x: Name, compute: Callable[[Name], str]) -> str:
        """`compute` takes and gives channels first. With `last`, so they are not in `x` or the result."""
        return self.moved(compute(self.moved(x, -1, 1)), 1, -1) if last else compute(x)


def add_spelled(node: NamedNode, spelling: Spelling, target: NodeList) -> None:
    writer, inputs = Writer(node, target), [name or None for name in node.inputs]
    try:
        inspect.signature(spelling).bind(writer, *inputs, **node.attrs)
    except TypeError as error:
        raise ModelError(f"{node.origin.label} is a form of its op that opserve does not support: {error}.") from None
    given = spelling(writer, *inputs, **node.attrs)
    results = [given] if given is None or isinstance(given, str) else [*given]
    names: dict[Name, Name] = {}
    for index, output in enumerate(node.outputs):
        if output:
            writer.require(index < len(results) and results[index], f"an output at position {index}")
            names[results[index]] = output
    for made in writer.nodes:
        reads, writes = ([names.get(name, name) for name in side] for side in (made.inputs, made.outputs))
        # Only the model's own nodes are folded, so those that prepare a weight leave a branch or a loop's body.
        is_derived = all(not name or name in target.weights or name in target.derived for name in reads)
        target.derived.update(writes if is_derived else ())
        (target.outermost if is_derived else target.nodes).append(made._replace(inputs=reads, outputs=writes))

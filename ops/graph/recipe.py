"""The expressions that an op's rule gives, turned into steps of a trace."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ops.core.call import Call, input_ports
from ops.core.errors import KernelError, OpError
from ops.core.gradient import KEY, Expression, Node, NodeOutput, Wire
from ops.core.registry import op_of
from ops.core.schema import Op
from ops.graph.graph import Origin

if TYPE_CHECKING:
    from ops.graph.trace import Trace

_UNTYPED = (int, float, list, tuple)


def node_attrs(node: Node, inherited: Mapping[str, Any]) -> dict[str, Any]:
    """The node's own attributes and, for a gradient op, those of the forward call that it takes."""
    op = op_of(node)
    taken = {name: value for name, value in inherited.items() if name in op.attrs} if op.is_gradient else {}
    return taken | node.attrs


def _node_of(expression: Expression) -> Node | None:
    if isinstance(expression, NodeOutput):
        return expression.node
    return expression if isinstance(expression, Node) else None


def nodes_behind(expression: Expression, done: Mapping[Node, Any]) -> list[Node]:
    """In running order, the nodes that are not `done`. An unrolled loop is too deep for recursion."""
    ordered: dict[Node, None] = {}
    pending = [(_node_of(expression), False)]
    while pending:
        node, ready = pending.pop()
        if node is None or node in done or node in ordered:
            continue
        if ready:
            ordered[node] = None
        else:
            pending += [(node, True), *[(_node_of(x), False) for x in reversed(node.inputs)]]
    return list(ordered)


class Recipe:
    """What one rule gave for one call. Layers repeat, so each node's attributes are read once."""

    def __init__(self, expressions: Sequence[Expression], author: str, inherited: Mapping[str, Any] | None = None):
        self.expressions = expressions
        self._author = author
        self._inherited = inherited or {}
        self._attrs: dict[Node, dict[str, Any]] = {}

    def fault(self, detail: str, origin: Origin) -> Exception:
        """The op's author is at fault, and not the caller."""
        return origin.blame(KernelError("op_failed", f"{detail} The fault is in {self._author}."))

    def attrs(self, node: Node, op: Op, present: list[bool], origin: Origin) -> dict[str, Any]:
        if node not in self._attrs:
            try:
                op.check_arity(present + [False] * (len(op.inputs) - len(present)))
                self._attrs[node] = op.read_attrs(node_attrs(node, self._inherited))
            except OpError as error:
                raise self.fault(error.detail, origin) from None
        return self._attrs[node]


class Emitter:
    """Appends a recipe's expressions to a trace, with `wired` giving the value of each wire."""

    def __init__(self, trace: "Trace", recipe: Recipe, wired: Callable[[Wire], int | None], origin: Origin) -> None:
        self._trace = trace
        self._recipe = recipe
        self._wired = wired
        self._origin = origin
        self._emitted: dict[Node, tuple[int, ...]] = {}

    @np.errstate(over="ignore")  # A constant may be too large for the dtype that it takes.
    def __call__(self, expression: Expression) -> int | None:
        for node in nodes_behind(expression, self._emitted):
            self._emitted[node] = self._add(node)
        return self._value(expression)

    def _add(self, node: Node) -> tuple[int, ...]:
        trace, op = self._trace, op_of(node)
        untyped = {k: x for k, x in enumerate(node.inputs) if isinstance(x, _UNTYPED)}
        inputs = [None if k in untyped else self._value(x) for k, x in enumerate(node.inputs)]
        present = [value is not None or k in untyped for k, value in enumerate(inputs)]
        attrs = self._recipe.attrs(node, op, present, self._origin)
        for position, numbers in untyped.items():
            inputs[position] = trace.constant(np.array(numbers, trace.demanded(op, inputs, position)))
        return trace.add(op, inputs, attrs, self._origin, node.num_outputs)

    def _value(self, expression: Expression) -> int | None:
        if expression is None:
            return None
        if isinstance(expression, Wire):
            return self._wired(expression)
        if (node := _node_of(expression)) is None:
            return self._trace.constant(np.asarray(expression))
        index = expression.index if isinstance(expression, NodeOutput) else 0
        if not 0 <= index < len(self._emitted[node]):
            raise self._recipe.fault(f"{op_of(node).name} has no output {index}.", self._origin)
        return self._emitted[node][index]


def expansion(
    trace: "Trace", recipe: Recipe, call: Call, inputs: Sequence[int | None], origin: Origin
) -> tuple[int, ...]:
    """Append the recipe of the call's decomposition, and give its outputs."""
    op, ports = call.op, input_ports(call.op, len(inputs))

    @functools.cache
    def wired(wire: Wire) -> int | None:
        if wire == KEY and op.composite:
            return trace.next_key()
        if wire.role != "I" or not 0 <= wire.index < len(inputs):
            raise recipe.fault(f"The call has no {wire}.", origin)
        if (value := inputs[wire.index]) is None:
            return None
        value = trace.stopped(value) if ports[wire.index].no_gradient else value
        return value if op.moves_data else trace.widened(value)

    emit, results = Emitter(trace, recipe, wired, origin.inside(op)), []
    for expression, spec in zip(recipe.expressions, call.outputs, strict=True):
        if (value := emit(expression)) is None or trace.specs[value].shape != spec.shape:
            given = "None" if value is None else f"the shape {list(trace.specs[value].shape)}"
            raise recipe.fault(f"{op.name} gave {given}, but its rule says {list(spec.shape)}.", origin)
        results.append(trace.cast(value, spec.dtype))
    return tuple(results)

"""The backward pass: each step's gradient maker, appended to the trace as ordinary steps."""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from ops.core.call import Call, input_ports
from ops.core.errors import FAILURES, KernelError, OpError
from ops.core.gradient import Expression, Forward, Node, NodeOutput, Wire
from ops.core.registry import find
from ops.core.schema import Op
from ops.core.spec import Spec
from ops.graph.graph import Origin
from ops.graph.trace import Step, Trace
from opserve.dtypes import FLOAT32, FLOATS, HALVES, DType, widened


def gradient_expressions(op: Op, forward: Forward) -> list[Expression]:
    """What the op's gradient maker gives for each input of one call."""
    if op.gradient is None:
        kind = "is a gradient op and has no gradient itself" if op.is_gradient else "has no gradient"
        raise OpError("no_gradient", f"{op.name} {kind}.")
    try:
        made = op.gradient(forward) if callable(op.gradient) else op.gradient
    except FAILURES as error:
        raise op.explain(error)  # noqa: B904
    return made if isinstance(made, list) else [made]


def node_attrs(node: Node, forward: Forward) -> dict[str, Any]:
    op = find(node.op)
    inherited = {name: value for name, value in forward.attrs.items() if name in op.attrs} if op.is_gradient else {}
    return inherited | node.attrs


def _carriers(step: Step, varying: Container[int]) -> list[tuple[int, int]]:
    """The position and value of each varying input through which a gradient can pass."""
    ports = input_ports(step.call.op, len(step.inputs))
    return [(k, x) for k, x in enumerate(step.inputs) if x is not None and x in varying and not ports[k].no_gradient]


def _miswired(step: Step, fault: str) -> Exception:
    """The op's author is at fault, and not the caller."""
    detail = f"{fault} The fault is in the gradient maker of {step.call.op.name}."
    return step.origin.blame(KernelError("op_failed", detail))


class Backward:
    """Gradients of half-precision values travel as float32 and are rounded once, at the end."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._gradients: dict[int, int] = {}
        self._expressions: dict[tuple[Call, tuple[bool, ...]], tuple[Forward, list[Expression]]] = {}
        self._attrs: dict[tuple[Call, Node], dict[str, Any]] = {}
        self._recomputed: dict[tuple[int, ...], tuple[int, ...]] = {}
        self._casts: dict[tuple[int, DType], int] = {}

    @np.errstate(over="ignore")  # A constant may be too large for the dtype that it takes.
    def run(self, seeds: Sequence[tuple[int, int]], wrt: Sequence[int]) -> list[int]:
        """The gradient of each of `wrt`, given pairs of a value and the gradient that arrives at it."""
        trace = self._trace
        varying = set(wrt)
        reached = []
        for step in trace.steps:
            if not varying.isdisjoint(step.inputs) and (wanted := _carriers(step, varying)):
                varying.update([value for value in step.outputs if trace.specs[value].dtype in FLOATS])
                reached.append((step, wanted))
        for value, seed in seeds:
            self._accumulate(value, seed, Origin())
        for step, wanted in reversed(reached):
            if any(flowing := tuple([value in self._gradients for value in step.outputs])):
                self._differentiate(step, wanted, flowing)
        return [
            self._cast(self._gradients[value], trace.specs[value].dtype)
            if value in self._gradients
            else trace.filled(trace.specs[value], 0)
            for value in wrt
        ]

    def _made(self, step: Step, flowing: tuple[bool, ...]) -> tuple[Forward, list[Expression]]:
        call = step.call
        if (call, flowing) not in self._expressions:
            forward = Forward(
                [Spec(widened(x.dtype), x.shape) if isinstance(x, Spec) else x for x in call.inputs],
                [Spec(widened(spec.dtype), spec.shape) for spec in call.outputs],
                call.attrs,
                flowing,
            )
            try:
                self._expressions[call, flowing] = forward, gradient_expressions(call.op, forward)
            except OpError as error:
                raise step.origin.blame(error)  # noqa: B904
        return self._expressions[call, flowing]

    def _differentiate(self, step: Step, wanted: Sequence[tuple[int, int]], flowing: tuple[bool, ...]) -> None:
        forward, expressions = self._made(step, flowing)
        emitted: dict[Node, tuple[int, ...]] = {}
        for position, value in wanted:
            expression = expressions[position] if position < len(expressions) else None
            if (gradient := self._emit(expression, step, forward, emitted)) is not None:
                self._accumulate(value, gradient, step.origin)

    def _emit(
        self, expression: Expression, step: Step, forward: Forward, emitted: dict[Node, tuple[int, ...]]
    ) -> int | None:
        trace = self._trace
        if expression is None:
            return None
        if isinstance(expression, Wire):
            return self._wired(expression, step, forward)
        if not isinstance(expression, (Node, NodeOutput)):
            return trace.constant(np.asarray(expression))
        node, index = (expression, 0) if isinstance(expression, Node) else (expression.node, expression.index)
        if node not in emitted:
            op = find(node.op)
            untyped = {k: x for k, x in enumerate(node.inputs) if isinstance(x, (int, float, list, tuple))}
            inputs = [
                None if k in untyped else self._emit(x, step, forward, emitted) for k, x in enumerate(node.inputs)
            ]
            if (attrs := self._attrs.get((step.call, node))) is None:
                present = [value is not None or k in untyped for k, value in enumerate(inputs)]
                try:
                    op.check_arity(present + [False] * (len(op.inputs) - len(present)))
                    attrs = self._attrs[step.call, node] = op.read_attrs(node_attrs(node, forward))
                except OpError as error:
                    raise _miswired(step, error.detail) from None
            for position, numbers in untyped.items():
                inputs[position] = trace.constant(np.array(numbers, trace.demanded(op, inputs, position)))
            emitted[node] = trace.add(op, inputs, attrs, step.origin, node.num_outputs)
        if not 0 <= index < len(emitted[node]):
            raise _miswired(step, f"{node.op} has no output {index}.")
        return emitted[node][index]

    def _wired(self, wire: Wire, step: Step, forward: Forward) -> int | None:
        values = step.inputs if wire.role == "I" else step.outputs
        if not 0 <= wire.index < len(values):
            fault = f"The call has no {wire}."
            raise _miswired(step, fault) from IndexError(fault)
        if (value := values[wire.index]) is None:
            return None
        if wire.role == "GO":
            return (
                self._gradients[value]
                if value in self._gradients
                else self._trace.filled(forward.outputs[wire.index], 0)
            )
        if wire.role == "O" and self._trace.specs[value].dtype in HALVES:
            value = self._unrounded(step)[wire.index]
        return self._widened(value)

    def _unrounded(self, step: Step) -> tuple[int, ...]:
        """The outputs computed again in float32. In half precision they may have overflowed, or lost what matters."""
        call = step.call
        ports = input_ports(call.op, len(step.inputs))
        halves = [port for port, x in zip(ports, call.inputs, strict=True) if x is not None and x.dtype in HALVES]
        if call.op.moves_data or not halves or not all(FLOAT32 in port.dtypes for port in halves):
            return step.outputs
        if step.outputs not in self._recomputed:
            inputs = [None if value is None else self._widened(value) for value in step.inputs]
            self._recomputed[step.outputs] = self._trace.add(
                call.op, inputs, call.attrs, step.origin, call.output_count
            )
        return self._recomputed[step.outputs]

    def _accumulate(self, value: int, gradient: int, origin: Origin) -> None:
        trace = self._trace
        spec = trace.specs[value]
        if trace.specs[gradient].shape != spec.shape:
            (gradient,) = trace.add(find("BroadcastGradient"), [gradient], {"shape": spec.shape}, origin)
        gradient = self._cast(gradient, widened(spec.dtype))
        if value in self._gradients:
            (gradient,) = trace.add(find("Add"), [self._gradients[value], gradient], {}, origin)
        self._gradients[value] = gradient

    def _widened(self, value: int) -> int:
        return self._cast(value, widened(self._trace.specs[value].dtype))

    def _cast(self, value: int, dtype: DType) -> int:
        if self._trace.specs[value].dtype == dtype:
            return value
        if (value, dtype) not in self._casts:
            cast = find("Cast")
            (self._casts[value, dtype],) = self._trace.add(cast, [value], cast.read_attrs({"to": dtype}), Origin())
        return self._casts[value, dtype]

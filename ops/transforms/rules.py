"""Each step's one derivative rule, applied on a trace. Forward mode and reverse mode both work from it."""

import copy
from collections.abc import Collection, Container, Hashable, Mapping, Sequence
from typing import NamedTuple

from ops.core.call import input_ports
from ops.core.errors import FAILURES, OpError
from ops.core.gradient import Expression, Forward, Wire
from ops.core.registry import find, op_of
from ops.core.schema import Op
from ops.core.spec import Spec
from ops.graph.recipe import Emitter, Recipe, nodes_behind
from ops.graph.trace import Step, Trace
from opserve.dtypes import FLOAT32, FLOATS, HALVES, widened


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


def wide(spec: Spec) -> Spec:
    """Derivatives of half-precision values travel as float32 and are rounded once, at the end."""
    return Spec(widened(spec.dtype), spec.shape)


class Link(NamedTuple):
    """A step through which a derivative passes."""

    step: Step
    varying: dict[int, int]
    """The inputs that it passes through, by position."""


class Expansion(NamedTuple):
    """A step's decomposition, on marks of its inputs so that it shares no step with the rest of the trace."""

    inputs: dict[int, int]
    outputs: tuple[int, ...]


def _varying(step: Step, values: Container[int]) -> dict[int, int]:
    ports = input_ports(step.call.op, len(step.inputs))
    return {k: x for k, x in enumerate(step.inputs) if x is not None and x in values and not ports[k].no_gradient}


def _is_one_product(expression: Expression) -> bool:
    return [op_of(node) for node in nodes_behind(expression, {})] in ([], [find("Mul")])


class Rules:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._recipes: dict[Hashable, Recipe] = {}
        self._expansions: dict[tuple[int, ...], Expansion] = {}
        self._hoists = False

    def hoisting(self) -> "Rules":
        """For a derivative that will be batched: each elementwise slope is found once for all directions."""
        rules = copy.copy(self)
        rules._hoists = True
        return rules

    def path(self, sources: Collection[int], results: Collection[int]) -> list[Link]:
        """In running order, the steps through which a derivative passes between `sources` and `results`."""
        trace = self.trace
        reached, links = set(sources), []
        for step in trace.steps_between(sources, results):
            if varying := _varying(step, reached):
                reached.update([value for value in step.outputs if trace.specs[value].dtype in FLOATS])
                links.append(Link(step, varying))
        needed, kept = set(results), []
        for link in reversed(links):
            if any(value in needed and value in reached for value in link.step.outputs):
                needed.update(link.varying.values())
                kept.append(link)
        return kept[::-1]

    def expansion(self, step: Step) -> Expansion | None:
        """What the step is differentiated through, if its op has a decomposition in place of a gradient maker."""
        if step.call.op.gradient is not None or step.call.op.decomposition is None:
            return None
        if step.outputs not in self._expansions:
            marks = {k: self.trace.marked(x) for k, x in enumerate(step.inputs) if x is not None}
            outputs = self.trace.expand(step.call, [marks.get(k) for k in range(len(step.inputs))], step.origin)
            self._expansions[step.outputs] = Expansion(marks, outputs)
        return self._expansions[step.outputs]

    def recipe(self, step: Step, flowing: tuple[bool, ...], wanted: Collection[int] = ()) -> Recipe:
        """An expression for each input of the step, given whether a gradient arrives at each output."""
        call = step.call
        positions = None if call.op.elementwise else tuple(wanted)
        if (key := (call, flowing, positions)) not in self._recipes:
            inputs = [wide(x) if isinstance(x, Spec) else x for x in call.inputs]
            forward = Forward(inputs, [*map(wide, call.outputs)], call.attrs, flowing, positions)
            try:
                made = gradient_expressions(call.op, forward)
            except OpError as error:
                raise step.origin.blame(error)  # noqa: B904
            padded = [*made, *[None] * (len(inputs) - len(made))]
            self._recipes[key] = Recipe(padded, f"the gradient maker of {call.op.name}", call.attrs)
        return self._recipes[key]

    def is_diagonal(self, step: Step, position: int) -> bool:
        """Whether the expression for an input only scales each element of the gradient that arrives."""
        call = step.call
        if not call.op.elementwise:
            return False
        nodes = nodes_behind(self.recipe(step, (True,)).expressions[position], {})
        source = call.inputs[position]
        return (source is not None and source.shape == call.outputs[0].shape) or all(
            op_of(x).elementwise for x in nodes
        )

    def applied(self, step: Step, arriving: Sequence[int | None], positions: Collection[int]) -> Mapping[int, int]:
        """The maker's expressions for the inputs at `positions`, less those where nothing flows."""
        if not (self._hoists and step.call.op.elementwise and (gradient := arriving[0]) is not None):
            return self._emitted(step, arriving, positions)
        trace, expressions = self.trace, self.recipe(step, (True,)).expressions
        hoisted = [k for k in positions if not _is_one_product(expressions[k]) and self.is_diagonal(step, k)]
        slopes = self._emitted(step, [trace.filled(trace.specs[gradient], 1, chained=True)], hoisted)
        dtype = trace.specs[gradient].dtype
        products = {k: trace.apply("Mul", gradient, trace.cast(slope, dtype)) for k, slope in slopes.items()}
        return products | self._emitted(step, arriving, [k for k in positions if k not in hoisted])

    def _emitted(self, step: Step, arriving: Sequence[int | None], positions: Collection[int]) -> dict[int, int]:
        trace, recipe = self.trace, self.recipe(step, tuple([value is not None for value in arriving]), positions)

        def wired(wire: Wire) -> int | None:
            values = step.inputs if wire.role == "I" else step.outputs
            if not 0 <= wire.index < len(values):
                fault = f"The call has no {wire}."
                raise recipe.fault(fault, step.origin) from IndexError(fault)
            if (value := values[wire.index]) is None:
                return None
            if wire.role == "GO":
                gradient = arriving[wire.index]
                return trace.filled(wide(trace.specs[value]), 0) if gradient is None else gradient
            if wire.role == "O" and trace.specs[value].dtype in HALVES:
                value = self._unrounded(step)[wire.index]
            return trace.widened(value)

        emit = Emitter(trace, recipe, wired, step.origin)
        return {k: value for k in positions if (value := emit(recipe.expressions[k])) is not None}

    def _unrounded(self, step: Step) -> tuple[int, ...]:
        """The outputs computed again in float32. In half precision they may have overflowed, or lost what matters."""
        call = step.call
        ports = input_ports(call.op, len(step.inputs))
        halves = [port for port, x in zip(ports, call.inputs, strict=True) if x is not None and x.dtype in HALVES]
        if call.op.moves_data or not halves or not all(FLOAT32 in port.dtypes for port in halves):
            return step.outputs
        inputs = [None if value is None else self.trace.widened(value) for value in step.inputs]
        return self.trace.add(call.op, inputs, call.attrs, step.origin, call.output_count)

"""Steps lifted out of a trace, to be run many times and to be traced again for their derivatives."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ops.core.spec import Spec
from ops.graph.graph import Graph
from ops.graph.marks import without_marks
from ops.graph.program import Optimisations, Program
from ops.graph.trace import Step, Trace
from ops.runtime.budget import Budget
from ops.runtime.cache import cached
from opserve.dtypes import Array


def scratch_trace() -> Trace:
    return Trace(Graph({}, [], {}, (), 0), Budget())


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Body:
    """It holds nothing of the trace that it came from, so a cached plan may keep it."""

    steps: Sequence[Step]
    specs: Mapping[int, Spec]
    inputs: Sequence[int]
    constants: Mapping[int, Array]
    results: Sequence[int]
    chained: Collection[int]

    @cached
    def program(self) -> Program:
        steps, results = without_marks(self.steps, self.results)
        return Program(steps, self.specs, self.inputs, self.constants, results, Optimisations())

    @property
    def flops(self) -> int:
        return sum(step.call.flops for step in without_marks(self.steps, self.results)[0])

    def reopened(self) -> tuple[Trace, list[int], list[int]]:
        """A new trace of the steps, with the placeholders of the inputs, and the results."""
        trace = scratch_trace()
        formals = [trace.placeholder(self.specs[x], x in self.chained) for x in self.inputs]
        own = dict(zip(self.inputs, formals, strict=True))
        for value, array in self.constants.items():
            own[value] = trace.constant(array)
            if value in self.chained:
                own[value] = trace.marked(own[value])
                trace.chained.add(own[value])
        for call, inputs, outputs, origin in self.steps:
            sources = [None if x is None else own[x] for x in inputs]
            own.update(zip(outputs, trace.add(call.op, sources, call.attrs, origin, call.output_count), strict=True))
        return trace, formals, [own[value] for value in self.results]


def _steps_from(trace: Trace, formals: Collection[int], results: Collection[int]) -> list[Step]:
    """The steps between, less those that only lead to another formal."""
    needed, kept = set[int | None](results).difference(formals), []
    for step in reversed(trace.steps_between(formals, results)):
        if not needed.isdisjoint(step.outputs):
            kept.append(step)
            needed.update(x for x in step.inputs if x not in formals)
    return kept[::-1]


def formals_behind(trace: Trace, formals: Collection[int], results: Collection[int]) -> set[int]:
    """Those of the formals that the results read."""
    read = {x for step in _steps_from(trace, formals, results) for x in step.inputs}.union(results)
    return {x for x in formals if x in read}


def lifted(trace: Trace, formals: Sequence[int], results: Sequence[int], closed: bool) -> tuple[Body, list[int]]:
    """The body from `formals` to `results`, and the other values that it reads, which are its further inputs.

    If it is `closed` those are all constants. Otherwise floats stay inputs, since even a weight has a gradient.
    """
    steps = _steps_from(trace, set(formals), results)
    inside = {*formals, *(value for step in steps for value in step.outputs)}
    read = dict.fromkeys([*(x for step in steps for x in step.inputs if x is not None), *results])
    pairs: list[tuple[Any, Any]] = [pair for x in steps for pair in zip(x.inputs, x.call.inputs, strict=True)]
    constants = {value: given for value, given in pairs if isinstance(given, np.ndarray)}
    outside = []
    for value in read:
        if value not in inside and value not in constants:
            if closed or (value in trace.foldable and trace.specs[value].dtype.kind in "biu"):
                constants[value] = trace.value(value)
            else:
                outside.append(value)
    inputs, specs = [*formals, *outside], {value: trace.specs[value] for value in (*inside, *read)}
    chained = trace.chained.intersection([*inputs, *constants])
    return Body(steps, specs, inputs, constants, results, chained), outside

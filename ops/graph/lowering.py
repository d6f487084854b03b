"""From the steps of a trace to a program."""

from collections.abc import Mapping, Sequence

from ops.graph.graph import Graph
from ops.graph.marks import without_marks
from ops.graph.methods import with_methods
from ops.graph.program import Optimisations, Program
from ops.graph.trace import Step, Trace
from ops.graph.weights import reading_widened
from opserve.dtypes import Array


def program_of(
    trace: Trace,
    steps: Sequence[Step],
    inputs: Sequence[int],
    constants: Mapping[int, Array],
    results: Sequence[int],
    optimisations: Optimisations,
) -> Program:
    return Program(with_methods(steps, results, trace), trace.specs, inputs, constants, results, optimisations)


def lowered(
    graph: Graph, trace: Trace, inputs: Sequence[int], results: Sequence[int], optimisations: Optimisations
) -> Program:
    """The program of all the steps that `results` need, less those whose values can be computed now."""
    if optimisations.fold:
        computed = trace.steps_behind(results, trace.foldable)
        for value in (*results, *(value for step in computed for value in step.inputs)):
            if value is not None and value in trace.foldable:
                trace.value(value)
    steps, results = without_marks(trace.steps_behind(results, trace.known), results)
    if graph.widened:
        steps = reading_widened(steps, graph, trace.known)
    return program_of(trace, steps, inputs, trace.known, results, optimisations)

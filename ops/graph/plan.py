"""A checked question with the program that answers it, and the cache of them."""

import math
from collections import Counter
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ops.core.call import input_ports
from ops.core.errors import LimitError, OpError
from ops.core.schema import Cost, named_ports
from ops.core.spec import Spec
from ops.graph.graph import Graph
from ops.graph.marks import without_marks
from ops.graph.program import Optimisations, Program
from ops.graph.trace import Given, Step, Trace
from ops.graph.wanted import (
    Key,
    Named,
    Wanted,
    check_inputs,
    clashing_dimension,
    look_up,
    resolve_seed,
    resolve_wrt,
)
from ops.graph.weights import reading_widened
from ops.runtime.budget import Budget
from ops.runtime.cache import BoundedCache
from ops.transforms.jacobian import JacobianProgram
from ops.transforms.reverse import gradients
from ops.transforms.rules import Rules
from opserve.dtypes import FLOATS, MAX_RANK, Array, DType

KEYED_ELEMENTS = 2 * MAX_RANK
"""An input that decides a shape is part of the key up to this size. A larger one makes a plan for one use."""
CACHE_BYTES = 64 << 20
# What a cached plan keeps alive, at most: for each step and value, and for each distinct call.
BYTES_PER_STEP = 512
BYTES_PER_CALL = 2048

ALL_OPTIMISATIONS = Optimisations()


@dataclass(frozen=True, eq=False, slots=True)
class Plan:
    program: Program | JacobianProgram
    feeds: tuple[DType, ...]
    """The dtype of each input and then of each output gradient, in the order given."""
    outputs: tuple[str, ...]
    gradients: tuple[str, ...]
    results: tuple[Spec, ...]
    """Of the outputs and then the gradients."""
    cost: Cost
    memory: int
    work: int

    @np.errstate(all="ignore")
    def run(self, given: Sequence[Given], overwrite: bool = False) -> list[Array]:
        """The outputs and then the gradients. They may share memory with the inputs, the plan and each other."""
        arrays: Sequence[Any] = given
        for x in given:
            if not isinstance(x, np.ndarray):
                arrays = [
                    x if isinstance(x, np.ndarray) else x.typed(t) for x, t in zip(arrays, self.feeds, strict=True)
                ]
                break
        return self.program.run(arrays, overwrite)


plans: BoundedCache[Plan] = BoundedCache(CACHE_BYTES)


def _keyed(graph: Graph, name: str, given: Given) -> bool:
    return name in graph.deciding and not isinstance(given, Spec) and math.prod(given.shape) <= KEYED_ELEMENTS


def plan_key(graph: Graph, wanted: Wanted, inputs: Mapping[str, Given], seeds: Mapping[Key, Given]) -> Hashable:
    key: list[Hashable] = [graph.identity, wanted, len(inputs)]
    for name, x in (*inputs.items(), *seeds.items()) if seeds else inputs.items():
        key += (name, x.shape, x.dtype if isinstance(x, (np.ndarray, Spec)) else ("untyped", x.boolean))
    for name in graph.deciding:
        if name in inputs and _keyed(graph, name, x := inputs[name]):
            key += (name, x.tobytes() if isinstance(x, np.ndarray) else repr(x))
    return tuple(key)


def get_plan(
    graph: Graph, wanted: Wanted, inputs: Mapping[str, Given], seeds: Mapping[Key, Given], budget: Budget
) -> Plan:
    """The plan from the cache, or a new one."""
    key = plan_key(graph, wanted, inputs, seeds)
    if (plan := plans.get(key)) is None:
        trace = Trace(graph, budget)
        plan = make_plan(graph, trace, wanted, inputs, seeds)
        if not trace.read_data:
            size = (len(trace.steps) + len(trace.specs)) * BYTES_PER_STEP + (len(trace.calls) + 2) * BYTES_PER_CALL
            plans.put(key, plan, size + trace.memory + trace.constant_bytes + graph.written_bytes)
    return plan


def trace_forward(graph: Graph, trace: Trace, inputs: Mapping[str, Given]) -> tuple[dict[str, int], tuple[str, ...]]:
    """Infer every node. Returns the values that may be asked for by name, and the default outputs."""
    check_inputs(graph, inputs)
    for name, given in inputs.items():
        trace.feed(graph.inputs[name], name, given, _keyed(graph, name, given))
        if name in graph.declared:
            trace.settle(graph.inputs[name], graph.declared[name].dtype)
    values: tuple[int, ...] = ()
    try:
        for op, sources, outputs, attrs, origin in graph.nodes:
            values = trace.add(op, sources, attrs, origin, graph.output_count if graph.op else len(outputs), outputs)
    except OpError as error:
        if type(error) is OpError and error.code != "data_needed" and (clash := clashing_dimension(graph, inputs)):
            clash.detail += f" {error.detail}"
            raise clash from None
        raise
    for value in graph.inputs.values():
        trace.settle(value)
    if graph.op is None:
        return graph.names, graph.outputs
    names = {name: value for (name, _), value in zip(named_ports(graph.op.outputs, len(values)), values, strict=True)}
    return names, tuple(names)


def make_plan(
    graph: Graph,
    trace: Trace,
    wanted: Wanted,
    inputs: Mapping[str, Given],
    seeds: Mapping[Key, Given],
    optimisations: Optimisations = ALL_OPTIMISATIONS,
) -> Plan:
    names, default_outputs = trace_forward(graph, trace, inputs)
    asked = default_outputs if wanted.outputs is None else wanted.outputs
    outputs = [(name, look_up(name, names, "value", ("outputs", index))) for index, name in enumerate(asked)]
    feeds = [graph.inputs[name] for name in inputs]
    shown = [] if wanted.gradients_only else outputs
    results = [value for _, value in shown]
    wrt: Named = []
    if wanted.differentiate:
        wrt = resolve_wrt(graph, trace, wanted.wrt)
        seeded = _seed(graph, trace, wanted, outputs, seeds)
        if seeds:
            feeds += [seed for _, seed in seeded]
        results += gradients(Rules(trace), seeded, [value for _, value in wrt])

    cost = _cost(without_marks(trace.steps_behind(results, graph.weights), results)[0], trace, graph.weights)
    if optimisations.fold:
        computed = trace.steps_behind(results, trace.foldable)
        for value in (*results, *(value for step in computed for value in step.inputs)):
            if value is not None and value in trace.foldable:
                trace.value(value)
    steps, results = without_marks(trace.steps_behind(results, trace.known), results)
    if graph.widened:
        steps = reading_widened(steps, graph, trace.known)
    specs = [trace.specs[value] for value in results]
    program: Program | JacobianProgram
    if wanted.jacobian:
        program = JacobianProgram(
            steps, trace.specs, feeds, trace.known, results, optimisations, seeded[0][1], len(shown)
        )
        specs[len(shown) :] = program.jacobians
        if any(spec.ndim > MAX_RANK for spec in specs):
            raise LimitError("rank_limit", f"The Jacobian would be past the fixed limit of {MAX_RANK} on rank.")
        if any(math.prod(filter(None, spec.shape)) >= 2**56 for spec in specs):
            raise LimitError("memory_limit", "The Jacobian would be past any memory limit (OPSERVE_MAX_MEMORY).")
    else:
        program = Program(steps, trace.specs, feeds, trace.known, results, optimisations)
    return Plan(
        program,
        tuple(trace.specs[value].dtype for value in feeds),
        tuple(name for name, _ in shown),
        tuple(name for name, _ in wrt),
        tuple(specs),
        cost,
        trace.memory + program.memory,
        trace.work + program.work,
    )


def _seed(
    graph: Graph, trace: Trace, wanted: Wanted, outputs: Named, seeds: Mapping[Key, Given]
) -> list[tuple[int, int]]:
    """Pairs of an output and the value that holds the gradient arriving at it."""
    by_name = dict(outputs)
    floats = [value for value in by_name.values() if trace.specs[value].dtype in FLOATS]
    if not floats:
        subject = graph.op.name if graph.op else "The graph"
        raise OpError("no_gradient", f"{subject} has no gradient here: none of its outputs is a float.")
    if wanted.jacobian:
        if seeds:
            raise OpError("invalid_request", "Give either jacobian or output_grads, not both.", ("jacobian",))
        if len(outputs) != 1:
            detail = f"A Jacobian needs exactly one output, but there are {len(outputs)}."
            raise OpError("invalid_request", detail, ("jacobian",))
        seed = trace.fresh()
        trace.feed(seed, "", trace.specs[floats[0]])
        trace.chained.add(seed)
        return [(floats[0], seed)]
    if not seeds:
        return [(value, trace.filled(trace.specs[value], 1, chained=True)) for value in floats]
    seeded = []
    for key, given in seeds.items():
        value, seed = resolve_seed(trace, outputs, by_name, key, given), trace.fresh()
        trace.feed(seed, str(key), given)
        trace.settle(seed, trace.specs[value].dtype)
        trace.chained.add(seed)
        seeded.append((value, seed))
    return seeded


def _cost(steps: Sequence[Step], trace: Trace, weights: Container[int]) -> Cost:
    read = {value for step in steps for value in step.inputs}
    parameters = {
        value
        for call, values, _, _ in (*steps, *trace.composites)
        for port, value in zip(input_ports(call.op, len(values)), values, strict=True)
        if value is not None and value in read and (port.parameter or value in weights)
    }
    calls = Counter(step.call for step in steps).items()
    return Cost(
        sum(count * call.flops for call, count in calls),
        sum(count * tensor.nbytes for call, count in calls for tensor in call.read),
        sum(count * spec.nbytes for call, count in calls for spec in call.outputs),
        sum(trace.specs[value].nbytes for value in parameters),
    )

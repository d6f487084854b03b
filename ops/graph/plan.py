"""A checked question with the program that answers it, and the cache of them."""

import math
from collections import Counter
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, TypeVar

import numpy as np

from ops.core.call import WORK_PER_ELEMENT, input_ports
from ops.core.errors import OpError
from ops.core.schema import Cost, named_ports
from ops.core.seeds import Seed
from ops.core.spec import Spec
from ops.graph.graph import Graph
from ops.graph.lowering import lowered
from ops.graph.marks import without_marks
from ops.graph.program import Optimisations, Program
from ops.graph.replacing import with_replaced
from ops.graph.resizing import Lines, place_of
from ops.graph.trace import Given, Step, Trace
from ops.graph.wanted import (
    Asked,
    Field,
    Key,
    Named,
    Wanted,
    check_fields,
    check_inputs,
    check_outputs,
    check_tensors,
    checked_wrt,
    clashing_dimension,
    fed_seeds,
    fed_tangents,
    outputs_named,
    sources_named,
)
from ops.runtime.budget import Budget
from ops.runtime.cache import BoundedCache
from ops.transforms.batch import Batcher
from ops.transforms.derivatives import derivatives
from opserve.dtypes import MAX_RANK, Array, DType

KEYED_ELEMENTS = 2 * MAX_RANK
"""An input that decides a shape is part of the key up to this size. A larger one makes a plan for one use."""
CACHE_BYTES = 64 << 20

ALL_OPTIMISATIONS = Optimisations()
NO_TANGENTS: Mapping[Key, Given] = MappingProxyType({})

Item = TypeVar("Item")


@dataclass(eq=False, slots=True)
class Plan:
    program: Program
    feeds: tuple[DType, ...]
    """The dtype of each input, then of each output gradient and then of each tangent, in the order given."""
    names: Mapping[Field, tuple[str, ...]]
    """Of the results, field by field. A field that was not asked for is absent, except `outputs`."""
    results: tuple[Spec, ...]
    cost: Cost
    memory: int
    work: int
    chunk: int = 0
    """The most directions that it takes in one pass."""
    draws: bool = False
    """Whether the program takes the key of a seed, after the feeds."""
    drew: bool = False
    """Whether a shape came from a draw. The plan then holds that key, and serves one request."""

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.names["outputs"]

    @property
    def gradients(self) -> tuple[str, ...]:
        return self.names.get("gradients", ())

    def by_field(self, items: Iterable[Item]) -> dict[Field, list[tuple[str, Item]]]:
        """One item for each result, under its field and with its name."""
        remaining = iter(items)
        return {field: list(zip(names, remaining, strict=False)) for field, names in self.names.items()}

    @np.errstate(all="ignore")
    def typed(self, given: Sequence[Any]) -> list[Array]:
        return [x if isinstance(x, np.ndarray) else x.typed(t) for x, t in zip(given, self.feeds, strict=True)]

    @np.errstate(all="ignore")
    def run(self, given: Sequence[Given], overwrite: bool = False, seed: Seed | None = None) -> list[Array]:
        """The results, which may share memory with the inputs, the plan and each other."""
        arrays: Sequence[Any] = given
        for x in given:
            if not isinstance(x, np.ndarray):
                arrays = self.typed(given)
                break
        return self.program.run([*arrays, (seed or Seed()).key()] if self.draws else arrays, overwrite)


plans: BoundedCache[Plan] = BoundedCache(CACHE_BYTES)
_lines: Lines[Plan] = Lines()


def is_keyed(graph: Graph, name: str, given: Given) -> bool:
    return name in graph.deciding and not isinstance(given, Spec) and math.prod(given.shape) <= KEYED_ELEMENTS


def plan_key(
    graph: Graph,
    wanted: Wanted,
    inputs: Mapping[str, Given],
    seeds: Mapping[Key, Given],
    tangents: Mapping[Key, Given] = NO_TANGENTS,
) -> Hashable:
    key: list[Hashable] = [graph.identity, wanted, len(inputs), len(seeds)]
    for name, x in (*inputs.items(), *seeds.items(), *tangents.items()) if seeds or tangents else inputs.items():
        key += (name, x.shape, x.dtype if isinstance(x, (np.ndarray, Spec)) else ("untyped", x.boolean))
    for name in graph.deciding:
        if name in inputs and is_keyed(graph, name, x := inputs[name]):
            key += (name, x.tobytes() if isinstance(x, np.ndarray) else repr(x))
    return tuple(key)


def known_plan(
    graph: Graph,
    wanted: Wanted,
    inputs: Mapping[str, Given],
    seeds: Mapping[Key, Given],
    tangents: Mapping[Key, Given],
    key: Hashable,
) -> Plan | None:
    """The plan of this key if it takes no planning: an elementwise one follows from two others of its graph."""
    if (place := place_of(graph, wanted, inputs, seeds, tangents)) is None or (line := _lines.get(place[0])) is None:
        return None
    like, (_, shape, size) = line.like, place
    *cost, memory, work = line.figures_at(size)
    results = tuple([Spec(spec.dtype, shape) if spec.shape else spec for spec in like.results])
    plan = Plan(line.program, like.feeds, like.names, results, Cost(*cost), memory, work)
    if _lines.has_seen(key):
        plans.put(key, plan, line.held)
    return plan


def _follows_its_shape(plan: Plan) -> bool:
    """The gradient of a scalar is a sum over the shape, which may have been folded into a constant."""
    return not plan.draws and all(spec.shape for _, spec in plan.by_field(plan.results).get("gradients", ()))


def get_plan(
    graph: Graph,
    wanted: Wanted,
    inputs: Mapping[str, Given],
    seeds: Mapping[Key, Given],
    budget: Budget,
    tangents: Mapping[Key, Given] = NO_TANGENTS,
    seed: Seed | None = None,
) -> Plan:
    """The plan from the cache, or a new one. It takes fewer directions at a time if that meets the memory limit."""
    key = plan_key(graph, wanted, inputs, seeds, tangents)
    plan, thrift = plans.get(key) or known_plan(graph, wanted, inputs, seeds, tangents, key), 1
    while plan is None or (plan.chunk > 1 and plan.memory > budget.max_memory):
        graph = with_replaced(graph, inputs, wanted, tangents)
        trace = Trace(graph, budget, seed)
        plan = make_plan(graph, trace, wanted, inputs, seeds, tangents=tangents, thrift=thrift)
        if sum(spec.nbytes for spec in plan.results) > budget.max_memory and plan.chunk > 1:
            break
        if not trace.read_data:
            held = trace.own_bytes + trace.memory + trace.constant_bytes + graph.written_bytes + plan.program.own_bytes
            plans.put(key, plan, held)
            if _follows_its_shape(plan) and (place := place_of(graph, wanted, inputs, seeds, tangents)):
                _lines.learn(place, plan, plan.program, (*plan.cost, plan.memory, plan.work), held)
        thrift *= 8
    return plan


def trace_forward(
    graph: Graph, trace: Trace, inputs: Mapping[str, Given], marked: Container[int] = (), stopped: Container[int] = ()
) -> tuple[dict[str, int], tuple[str, ...], dict[int, int]]:
    """Infer every node. Returns the values that may be asked for by name, the default outputs, and the marks.

    Each of the inner values that are `marked` gets a mark to differentiate by. No derivative passes those `stopped`.
    """
    check_inputs(graph, inputs)
    for name, given in inputs.items():
        trace.feed(graph.inputs[name], name, given, is_keyed(graph, name, given))
        if name in graph.declared:
            trace.settle(graph.inputs[name], graph.declared[name].dtype)
    marks: dict[int, int] = {}

    def seen(value: int) -> int:
        """The value as its readers have it."""
        mark = marks.get(value, value)
        return trace.stopped(mark) if value in stopped else mark

    values: tuple[int, ...] = ()
    try:
        for op, sources, outputs, attrs, origin in graph.nodes:
            if marks or stopped:
                trace.settle_inputs(op, sources)
                sources = tuple([None if value is None else seen(value) for value in sources])
            values = trace.add(op, sources, attrs, origin, len(outputs) or graph.output_count, outputs)
            marks.update({value: trace.marked(value) for value in outputs if value in marked})
    except OpError as error:
        if type(error) is OpError and error.code != "data_needed" and (clash := clashing_dimension(graph, inputs)):
            clash.detail += f" {error.detail}"
            raise clash from None
        raise
    for value in graph.inputs.values():
        trace.settle(value)
    if graph.op:
        ports = named_ports(graph.op.outputs, len(values))
        names = {name: value for (name, _), value in zip(ports, values, strict=True)}
        return names, tuple(names), marks
    names = {name: seen(value) for name, value in graph.names.items()} if marks or stopped else graph.names
    return names, graph.outputs, marks


def _asked(
    graph: Graph,
    trace: Trace,
    wanted: Wanted,
    inputs: Mapping[str, Given],
    seeds: Mapping[Key, Given],
    tangents: Mapping[Key, Given],
) -> Asked:
    check_fields(wanted, bool(seeds), bool(tangents))
    wrt = sources_named(graph, wanted.wrt or (), "wrt")
    moving = sources_named(graph, list(tangents), "tangents", by_key=True)
    stops = sources_named(graph, wanted.stop_gradients, "stop_gradients")
    marked, stopped = ({value for _, value in named} for named in ([*wrt, *moving], stops))
    names, usual, marks = trace_forward(graph, trace, inputs, marked, stopped)
    wrt, moving = ([(name, marks.get(value, value)) for name, value in named] for named in (wrt, moving))
    outputs = outputs_named(names, usual if wanted.outputs is None else wanted.outputs)
    for field, named in (("outputs", outputs), ("wrt", wrt), ("tangents", moving), ("stop_gradients", stops)):
        check_tensors(trace, named, field)
    if wanted.differentiate:
        wrt = checked_wrt(graph, trace, None if wanted.wrt is None else wrt)
    directions = fed_tangents(graph, trace, moving, tangents, wanted.stacked)
    if wanted.differentiate or tangents:
        check_outputs(graph, trace, outputs, wanted.jacobian)
    return Asked(outputs, wrt, fed_seeds(trace, outputs, seeds, wanted.stacked and not tangents), directions)


def _one_of(stack: Given) -> Spec:
    assert isinstance(stack, np.ndarray | Spec)
    return Spec(stack.dtype, stack.shape[1:])


def make_plan(
    graph: Graph,
    trace: Trace,
    wanted: Wanted,
    inputs: Mapping[str, Given],
    seeds: Mapping[Key, Given],
    optimisations: Optimisations = ALL_OPTIMISATIONS,
    tangents: Mapping[Key, Given] = NO_TANGENTS,
    thrift: int = 1,
) -> Plan:
    if wanted.callers:
        inputs = {name: x if is_keyed(graph, name, x) else _one_of(x) for name, x in inputs.items()}
        seeds, tangents = ({key: _one_of(x) for key, x in group.items()} for group in (seeds, tangents))
    asked, batcher = _asked(graph, trace, wanted, inputs, seeds, tangents), Batcher(trace, optimisations, thrift)
    fields: dict[Field, Named] = {"outputs": [] if wanted.gradients_only else asked.outputs}
    if wanted.differentiate or tangents:
        fields |= derivatives(batcher, wanted, asked)
    feeds = [*(graph.inputs[name] for name in inputs), *(value for _, value in (*asked.seeds, *asked.tangents))]
    results = [value for named in fields.values() for _, value in named]
    if wanted.callers:
        shared = {graph.inputs[name] for name, x in inputs.items() if not isinstance(x, Spec)}
        stacks = {x: batcher.stack_for(x, wanted.callers) for x in feeds if x not in shared}
        feeds, results = [stacks.get(x, x) for x in feeds], batcher.mapped(stacks, results)
    steps = without_marks(trace.steps_behind(results, graph.weights), results)[0]
    cost, drew = _cost(steps, trace, graph.weights), trace.key in trace.known
    keys = [] if trace.key is None or drew or not any(trace.key in step.inputs for step in steps) else [trace.key]
    program = lowered(graph, trace, [*feeds, *keys], results, optimisations)
    # A result that is named again is computed once, but written each time.
    repeated = sum((count - 1) * trace.specs[value].size for value, count in Counter(results).items())
    return Plan(
        program,
        tuple(trace.specs[value].dtype for value in feeds),
        {field: tuple(name for name, _ in named) for field, named in fields.items()},
        tuple(trace.specs[value] for value in results),
        cost,
        trace.memory + program.memory,
        trace.work + program.work + WORK_PER_ELEMENT * repeated,
        batcher.largest_chunk,
        bool(keys),
        drew,
    )


def _cost(steps: Sequence[Step], trace: Trace, weights: Container[int]) -> Cost:
    read = {value for step in steps for value in step.inputs}
    parameters = {
        value
        for call, values, _, origin in (*steps, *trace.composites)
        for port, value in zip(input_ports(call.op, len(values)), values, strict=True)
        if value is not None and value in read and ((port.parameter and not origin.within) or value in weights)
    }
    calls = Counter(step.call for step in steps).items()
    return Cost(
        sum(count * call.flops for call, count in calls),
        sum(count * tensor.nbytes for call, count in calls for tensor in call.read),
        sum(count * spec.nbytes for call, count in calls for spec in call.outputs),
        sum(trace.specs[value].nbytes for value in parameters),
    )

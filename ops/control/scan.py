"""The one step that every loop becomes: a body run a known number of times, on values of fixed shapes.

Its gradient is such a step too, which runs backwards, so it has derivatives of every order.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from ops.control.body import Body, formals_behind, lifted
from ops.core.attributes import Unchecked
from ops.core.batching import Batching, Stack
from ops.core.call import WORK_PER_CALL
from ops.core.gradient import GO, Expression, Forward, I, Lazy, Node
from ops.core.schema import Op
from ops.core.spec import Spec
from ops.graph.program import Optimisations
from ops.graph.trace import Trace
from ops.runtime.budget import checkpoint
from ops.transforms.batch import Batcher
from ops.transforms.independence import Broken, carried
from ops.transforms.loop import ports_for
from ops.transforms.reverse import adjoints
from ops.transforms.rules import Rules, wide
from opserve.dtypes import FLOATS, HALVES, Array

Source = TypeVar("Source")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Scan:
    """The body takes the states, a slice of each stack, and what all rounds share. It gives the next states, and the
    slices to collect. The step takes and gives the same, with whole stacks."""

    body: Body
    states: int
    stacks: int
    rounds: int
    backwards: bool
    guarded: bool
    """A last input says whether any round runs. If none does, the states pass through and the rest is zeros."""

    @property
    def outputs(self) -> list[Spec]:
        specs = [self.body.specs[value] for value in self.body.results]
        return [*specs[: self.states], *(stacked(spec, self.rounds) for spec in specs[self.states :])]

    def is_stack(self, position: int) -> bool:
        return self.states <= position < self.states + self.stacks


def stacked(spec: Spec, count: int) -> Spec:
    return Spec(spec.dtype, (count, *spec.shape))


def closure(start: Iterable[int], more: Callable[[set[int]], Iterable[int]]) -> set[int]:
    """The least set that holds `start` and to which `more` adds nothing. A state may affect another rounds later."""
    found = set(start)
    while not found.issuperset(added := set(more(found))):
        found |= added
    return found


@dataclasses.dataclass
class Rounds(Generic[Source]):
    """A scan that is being put together on a trace. The keys are the placeholders that its body reads."""

    trace: Trace
    count: int
    initial: dict[int, Source] = dataclasses.field(default_factory=dict)
    following: dict[int, int] = dataclasses.field(default_factory=dict)
    """Each state's value in the next round."""
    stacks: dict[int, Source] = dataclasses.field(default_factory=dict)
    shared: dict[int, Source] = dataclasses.field(default_factory=dict)
    backwards: bool = False
    guard: Source | None = None

    def formals_for(self, results: Iterable[int]) -> set[int]:
        """The placeholders that the results depend on, in any round."""
        formals = {*self.initial, *self.stacks, *self.shared}
        return closure(
            formals_behind(self.trace, formals, list(results)),
            lambda found: formals_behind(self.trace, formals, [self.following[x] for x in found & {*self.initial}]),
        )

    def scan(self, finals: Sequence[int], collected: Sequence[int], closed: bool) -> tuple[Scan, list[Any]]:
        """The step and its inputs, less what these results do not need. Its first states are `finals`."""
        read = self.formals_for([*finals, *collected])
        states = list(dict.fromkeys([*finals, *(x for x in self.initial if x in read)]))
        stacks, shared = ([x for x in formals if x in read] for formals in (self.stacks, self.shared))
        results = [*(self.following[x] for x in states), *collected]
        body, outside = lifted(self.trace, [*states, *stacks, *shared], results, closed)
        given, guard = self.initial | self.stacks | self.shared, [] if self.guard is None else [self.guard]
        scan = Scan(body, len(states), len(stacks), self.count, self.backwards, bool(guard))
        return scan, [*(given[x] for x in (*states, *stacks, *shared)), *outside, *guard]

    def terms(self, finals: Sequence[int], collected: Sequence[int]) -> list[Lazy]:
        """The last value of some states, then the stack of each of `collected`, where the sources are expressions."""
        scan, inputs = self.scan(finals, collected, closed=True)
        node = Node(op_for(scan), *inputs, scan=scan)
        return [node.output(k) for k in (*range(len(finals)), *range(scan.states, len(scan.outputs)))]


def _run(*arrays: Array, scan: Scan) -> list[Array]:
    first, last = scan.states, scan.states + scan.stacks
    states, stacks, shared = list(arrays[:first]), arrays[first:last], arrays[last : len(scan.body.inputs)]
    runs = not scan.guarded or arrays[-1].item()
    collected = [(np.empty if runs else np.zeros)(spec.shape, spec.dtype) for spec in scan.outputs[first:]]
    run = scan.body.program.run
    for index in range(scan.rounds if runs else 0)[:: -1 if scan.backwards else 1]:
        checkpoint()
        states = run([*states, *[x[index, ...] for x in stacks], *shared])
        for whole in reversed(collected):
            whole[index] = states.pop()
    return [*map(np.array, states), *collected]


def _as_given(scan: Scan, trace: Trace, formals: Sequence[int], results: Sequence[int]) -> Rounds[Expression]:
    """The reopened scan, on the wires of its own step. A gradient's wires carry half precision as float32."""
    rounds = Rounds[Expression](trace, scan.rounds, backwards=scan.backwards)
    rounds.guard = I(len(formals)) if scan.guarded else None
    rounds.following = dict(zip(formals[: scan.states], results, strict=False))
    for k, formal in enumerate(formals):
        dtype = trace.specs[formal].dtype
        role = rounds.initial if k < scan.states else rounds.stacks if scan.is_stack(k) else rounds.shared
        role[formal] = Node("Cast", I(k), to=dtype) if dtype in HALVES else I(k)
    return rounds


class _Flow(NamedTuple):
    """Where a derivative passes through a body."""

    sources: list[int]
    states: list[int]


def _flow(rules: Rules, following: Mapping[int, int], wanted: Collection[int], seeded: Collection[int]) -> _Flow:
    specs = rules.trace.specs
    floats = {state: value for state, value in following.items() if specs[state].dtype in FLOATS}

    def moved(sources: set[int]) -> list[int]:
        reached = sources.union(*(link.step.outputs for link in rules.path(sources, [*floats.values()])))
        return [state for state, value in floats.items() if value in reached]

    sources = closure(wanted, moved)

    def felt(results: set[int]) -> list[int]:
        needed = results.union(*(link.varying.values() for link in rules.path(sources, results)))
        return [value for state, value in floats.items() if state in needed and state in sources]

    results = closure(seeded, felt)
    return _Flow(sorted(sources), [state for state, value in floats.items() if state in sources and value in results])


def gradients(scan: Scan, arriving: Sequence[Expression], wanted: Iterable[int]) -> list[Expression]:
    """For the `wanted` inputs of the step, given the gradient that arrives at each output, or None.

    One scan runs forward again to keep the states. Another goes back over them, and computes each round anew.
    """
    trace, formals, results = scan.body.reopened()
    rules, forward = Rules(trace), _as_given(scan, trace, formals, results)
    seeded = [k for k, gradient in enumerate(arriving) if gradient is not None]
    asked = [formals[k] for k in wanted]
    flow = _flow(rules, forward.following, asked, [results[k] for k in seeded])
    back = Rounds[Expression](trace, scan.rounds, backwards=not scan.backwards, guard=forward.guard)

    def derivative_of(value: int) -> int:
        return trace.placeholder(wide(trace.specs[value]), chained=True)

    def zeros(value: int) -> Array:
        spec = wide(trace.specs[value])
        return np.broadcast_to(np.zeros((), spec.dtype), spec.shape)

    # A guard may pass a state's gradient on though the body does not.
    states = {*flow.states, *(formals[k] for k in seeded if k < scan.states and formals[k] in asked)}
    totals = {state: derivative_of(state) for state in sorted(states)}
    seeds = [(forward.following[state], total) for state, total in totals.items()]
    for k in seeded:
        if k >= scan.states:
            seeds.append((results[k], slice_ := derivative_of(results[k])))
            back.stacks[slice_] = arriving[k]
    found = adjoints(rules, seeds, flow.sources)
    for k, formal in enumerate(formals):
        if formal in totals:
            total = totals[formal]
            back.initial[total] = arriving[k] if k in seeded else zeros(formal)
            back.following[total] = found[formal] if formal in found else trace.filled(trace.specs[total], 0)
        elif formal in forward.shared and formal in found and formal in asked:
            total = totals[formal] = derivative_of(formal)
            back.initial[total], back.following[total] = zeros(formal), trace.apply("Add", total, found[formal])
    sliced = [x for x in asked if x in forward.stacks and x in found]
    summed = [x for x in asked if x in totals]
    if not (sliced or summed):
        return []

    read = formals_behind(trace, {*formals}, [*back.following.values(), *(found[x] for x in sliced)])
    if kept := [state for state in forward.initial if state in read]:
        back.stacks.update(zip(kept, forward.terms([], kept), strict=True))
    back.stacks |= forward.stacks
    back.shared = forward.shared
    terms = back.terms([totals[x] for x in summed], [found[x] for x in sliced])
    made = dict(zip([*summed, *sliced], terms, strict=True))
    return [made.get(formal) for formal in formals]


def _gradient(call: Forward) -> list[Expression]:
    assert call.wanted is not None
    arriving: list[Expression] = [GO(k) if flows else None for k, flows in enumerate(call.flowing)]
    return gradients(call.attrs["scan"], arriving, call.wanted)


def _swapped(term: Lazy, rank: int) -> Lazy:
    return Node("Transpose", term, perm=[1, 0, *range(2, rank)])


def _stack(call: Stack) -> list[Lazy] | None:
    """One scan of the batched body."""
    scan: Scan = call.attrs["scan"]
    if scan.guarded and call.stacked[-1]:
        return None
    trace, formals, results = scan.body.reopened()
    following = dict(zip(formals[: scan.states], results, strict=False))
    varying = closure(
        [formal for formal, has_axis in zip(formals, call.stacked, strict=False) if has_axis],
        lambda found: [state for state, value in following.items() if formals_behind(trace, found, [value])],
    )
    own = {x: trace.placeholder(stacked(trace.specs[x], call.count), x in trace.chained) for x in sorted(varying)}
    found = Batcher(trace, Optimisations()).batched(own, results, call.count)
    rounds = Rounds[Expression](trace, scan.rounds, backwards=scan.backwards)
    rounds.guard = I(len(formals)) if scan.guarded else None
    for k, formal in enumerate(formals):
        inner, outer = (own[formal], call.whole(k)) if formal in own else (formal, I(k))
        if k < scan.states:
            result = found.get(results[k], results[k])
            rounds.initial[inner], rounds.following[inner] = outer, trace.expanded(result, trace.specs[inner].shape)
        elif scan.is_stack(k):
            rounds.stacks[inner] = _swapped(outer, call.inputs[k].ndim + 1) if formal in own else outer
        else:
            rounds.shared[inner] = outer
    terms = rounds.terms([*rounds.initial], [found.get(x, x) for x in results[scan.states :]])
    for k, spec in enumerate(call.outputs):
        if not (formals[k] in own if k < scan.states else results[k] in found):
            terms[k] = Node("Expand", terms[k], (call.count, *spec.shape))
        elif k >= scan.states:
            terms[k] = _swapped(terms[k], spec.ndim + 1)
    return terms


def _sample_strides(attrs: Mapping[str, Any], strides: Mapping[int, int], count: int) -> list[Any]:
    """Samples stay apart if they lie within each slice, and every round keeps them apart and in their places."""
    scan: Scan = attrs["scan"]
    trace, formals, results = scan.body.reopened()
    mixed = [False] * len(results)
    given: dict[int, Any] = {formals[k]: stride for k, stride in strides.items()}
    if any(trace.specs[x].size % (stride * count) for x, stride in given.items()):
        return mixed
    while True:
        found = carried(trace, given, results, count)
        states = {x: found[y] for x, y in zip(formals[: scan.states], results, strict=False) if y in found}
        for state, stride in states.items():
            if isinstance(stride, Broken):
                return [stride] * len(results)
            if given.get(state, stride) != stride:
                return mixed
        if states.items() <= given.items():
            return [*map(given.get, formals[: scan.states]), *map(found.get, results[scan.states :])]
        given |= states


def work_of_a_round(body: Body) -> int:
    return body.program.work + WORK_PER_CALL + (len(body.inputs) + len(body.results)) * WORK_PER_CALL // 8


_SCAN = Op(
    name="Scan",
    family="",
    doc="",
    inputs=(),
    outputs=(),
    attrs={"scan": Unchecked("scan")},
    kernel=_run,
    elementwise=False,
    moves_data=True,
    shape=lambda *_, scan: [spec.shape for spec in scan.outputs],
    flops=lambda *_, scan: scan.rounds * scan.body.flops,
    work=lambda *_, scan: scan.rounds * work_of_a_round(scan.body),
    scratch=lambda *_, scan: scan.body.program.memory + sum(spec.nbytes for spec in scan.outputs[: scan.states]),
    gradient=_gradient,
    batch=Batching(_stack, inner=_sample_strides),
)


def op_for(scan: Scan) -> Op:
    """The op whose ports fit the scan, which a call gives it as its attribute `scan`."""
    inputs = [scan.body.specs[value] for value in scan.body.inputs] + [Spec(np.dtype(bool), ())] * scan.guarded
    return dataclasses.replace(_SCAN, inputs=ports_for(inputs), outputs=ports_for(scan.outputs))

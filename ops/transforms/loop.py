"""A step that runs other steps again and again, on one slice or one chunk of its stacks at a time."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ops.core.call import WORK_PER_CALL
from ops.core.schema import Op, Port
from ops.core.spec import Spec
from ops.graph.graph import Origin
from ops.graph.lowering import program_of
from ops.graph.marks import without_marks
from ops.graph.program import Optimisations, Program
from ops.graph.trace import Step, Trace
from ops.runtime.budget import checkpoint
from opserve.dtypes import NAMES, Array


@dataclasses.dataclass(frozen=True, repr=False)
class _Body:
    program: Program
    stacks: int
    """How many of the inputs are cut. The others are shared."""
    count: int
    chunk: int | None
    """None if the program takes slices, which lack the first axis."""
    results: list[Spec]
    flops: int

    @property
    def passes(self) -> int:
        return -(-self.count // (self.chunk or 1))


def _run(*arrays: Array, body: _Body) -> list[Array]:
    stacks, shared, chunk = arrays[: body.stacks], arrays[body.stacks :], body.chunk
    results = [np.empty(spec.shape, spec.dtype) for spec in body.results]
    for start in range(0, body.count, chunk or 1):
        checkpoint()
        # The last chunk overlaps the one before, so that one program serves all.
        at = (slice(min(start, body.count - chunk), start + chunk) if chunk else start, ...)
        for result, part in zip(results, body.program.run([*[x[at] for x in stacks], *shared]), strict=True):
            result[at] = part
        del part
    return results


def _work(*_: Any, body: _Body) -> int:
    copies = (body.stacks + len(body.results)) * WORK_PER_CALL // 8
    return body.passes * (body.program.work + WORK_PER_CALL + copies)


_LOOP = Op(
    name="Loop",
    family="",
    doc="",
    inputs=(),
    outputs=(),
    attrs={},
    kernel=_run,
    elementwise=False,
    moves_data=True,
    shape=lambda *_, body: [spec.shape for spec in body.results],
    flops=lambda *_, body: body.passes * body.flops,
    work=_work,
    scratch=lambda *_, body: body.program.memory,
)


def ports_for(specs: Sequence[Spec]) -> tuple[Port, ...]:
    return tuple(Port(str(k), "", NAMES[spec.dtype], frozenset({spec.dtype})) for k, spec in enumerate(specs))


def steps_on_demand(trace: Trace, sources: Collection[int], results: Sequence[int]) -> list[Step]:
    """The steps between. For one result, each comes just when it is needed, so that a value's readers can fuse."""
    steps = trace.steps_between(sources, results)
    if len(results) != 1:
        return steps
    waiting, ordered = {value: step for step in steps for value in step.outputs}, []
    pending: list[int | Step | None] = [*results]
    while pending:
        if isinstance(item := pending.pop(), Step):
            ordered.append(item)
        elif item is not None and (step := waiting.get(item)):
            for value in step.outputs:
                del waiting[value]
            pending += [step, *reversed(step.inputs)]
    return ordered


def looped(
    trace: Trace, stacks: Mapping[int, int], results: Sequence[int], chunk: int | None, optimisations: Optimisations
) -> tuple[int, ...]:
    """The whole of each result, given the whole of each of some placeholders. What needs none of them runs once."""
    steps, results = without_marks(steps_on_demand(trace, stacks, results), results)
    inside = {None, *stacks, *(value for step in steps for value in step.outputs)}
    read = dict.fromkeys([*(x for step in steps for x in step.inputs), *results])
    outside = [value for value in read if value is not None and value not in inside]
    shared = [value for value in outside if not (optimisations.fold and value in trace.foldable)]
    constants = {value: trace.value(value) for value in set(outside).difference(shared)}
    (count,) = {trace.specs[stack].shape[0] for stack in stacks.values()}
    body = _Body(
        program_of(trace, steps, [*stacks, *shared], constants, results, optimisations),
        len(stacks),
        count,
        chunk,
        [Spec(dtype, (count, *shape[chunk is not None :])) for dtype, shape in map(trace.specs.__getitem__, results)],
        sum(step.call.flops for step in steps),
    )
    inputs = [*stacks.values(), *shared]
    op = dataclasses.replace(_LOOP, inputs=ports_for([trace.specs[x] for x in inputs]), outputs=ports_for(body.results))
    return trace.add(op, inputs, {"body": body}, Origin())

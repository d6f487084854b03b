"""Steps that only give a value another number, so that derivatives can tell its readers apart. They never run."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from ops.core.batching import Batching, Stack
from ops.core.declare import unlisted
from ops.core.gradient import GO, STEP
from opserve.dtypes import ALL, Array

if TYPE_CHECKING:
    from ops.graph.trace import Step


def _same(x: Array) -> Array:
    return x


_BATCH = Batching(Stack.again, keeps_order=True)
MARK = unlisted("Mark(X) -> Y", _same, types={"T": ALL}, view=True, replays=True, gradient=GO(0), batch=_BATCH)
STOP = unlisted(
    "Stop(X) -> Y", _same, types={"T": ALL}, view=True, replays=True, gradient=STEP, no_gradient=["X"], batch=_BATCH
)


def without_marks(steps: Sequence["Step"], results: Sequence[int]) -> tuple[list["Step"], list[int]]:
    """The steps and results, reading through every mark. Steps that only marks kept apart are merged."""
    same: dict[int, int] = {}
    made: dict[Hashable, tuple[int, ...]] = {}
    kept = []
    for step in steps:
        renamed = not same.keys().isdisjoint(step.inputs)
        if renamed:
            step = step._replace(inputs=tuple([None if x is None else same.get(x, x) for x in step.inputs]))
        if step.call.op in (MARK, STOP):
            (source,) = step.inputs
            assert source is not None
            same[step.outputs[0]] = source
        elif (earlier := made.setdefault((step.call, *step.inputs), step.outputs)) != step.outputs and renamed:
            same.update(zip(step.outputs, earlier, strict=True))
        else:
            kept.append(step)
    return kept, [same.get(value, value) for value in results]

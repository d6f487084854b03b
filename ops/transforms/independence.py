"""The proof that samples stay apart: that no sample of the results reads the data of another.

A value's samples are placed by a stride. Its element at flat index i belongs to sample i // stride % count, which no
reshape changes. Each other step must carry them along one of its op's lanes.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ops.core.batching import Lane, Site
from ops.core.errors import FAILURES, OpError
from ops.core.spec import Shape
from ops.graph.trace import Step, Trace


class Broken(NamedTuple):
    """Stands for the stride of a value whose samples cannot be told apart."""

    step: Step
    reason: str

    def error(self) -> Exception:
        detail = f"{self.step.call.op.name} {self.reason}."
        return self.step.origin.blame(OpError("samples_not_independent", detail))


_MIXES = "mixes the samples along axis 0, so they are not independent"


def sample_strides(trace: Trace, sources: Sequence[int], results: Sequence[int], count: int) -> dict[int, int]:
    """The stride of each value between `sources` and `results`, which all hold `count` samples along axis 0.

    Raises an OpError that names the node where the proof fails. A sample's result may still depend on `count` or on
    its place, through shapes and through values that no source reaches.
    """
    specs = trace.specs
    if count < 2:
        values = (*sources, *(y for step in trace.steps_between(sources, results) for y in step.outputs))
        return {value: specs[value].size for value in values}
    found = carried(trace, {x: specs[x].size // count for x in sources if specs[x].size}, results, count)
    for value in results:
        if isinstance(stride := found.get(value), Broken):
            raise stride.error()
        if stride not in (None, specs[value].size // count):
            raise Broken(_mover(trace, value, found), "moves the samples away from axis 0").error()
    return {value: stride for value, stride in found.items() if isinstance(stride, int)}


def _mover(trace: Trace, value: int, found: Mapping[int, int | Broken]) -> Step:
    """The last step after which `value`'s samples do not come first."""
    while True:
        step = trace.steps[trace.maker[value]]
        alike = [x for x in step.inputs if x in trace.maker and trace.specs[x].size == trace.specs[value].size]
        if not (same := [x for x in alike if x is not None and found.get(x) == found[value]]):
            return step
        value = same[0]


def carried(
    trace: Trace, given: Mapping[int, int | Broken], results: Sequence[int], count: int
) -> dict[int, int | Broken]:
    found = dict(given)
    for step in trace.steps_between(given, results):
        if placed := {k: found[x] for k, x in enumerate(step.inputs) if x is not None and x in found}:
            for value, stride in zip(step.outputs, _through(trace, step, placed, count), strict=True):
                if stride is not None and trace.specs[value].size:
                    clashes = isinstance(stride, int) and found.get(value, stride) != stride
                    found[value] = Broken(step, _MIXES) if clashes else stride
    return found


def _through(trace: Trace, step: Step, placed: Mapping[int, int | Broken], count: int) -> Sequence[int | Broken | None]:
    call, strides = step.call, {k: stride for k, stride in placed.items() if isinstance(stride, int)}
    batching, each = call.op.batching, len(step.outputs)
    if len(strides) < len(placed):
        return [next(stride for stride in placed.values() if isinstance(stride, Broken))] * each
    if batching.keeps_order:
        return [strides[0] if strides.keys() == {0} else Broken(step, _MIXES)] * each
    if batching.inner:
        return [Broken(step, _MIXES) if x is False else x for x in batching.inner(call.attrs, strides, count)]
    if batching.lanes:
        shapes = {k: trace.specs[x].shape for k, x in enumerate(step.inputs) if x is not None}
        if call.op.elementwise and {shapes[k] for k in strides} == {call.outputs[0].shape}:
            (stride, *others) = set(strides.values())
            return [Broken(step, _MIXES) if others else stride] * each
        try:
            site = Site(call.op, call.inputs, call.outputs, call.attrs, data=functools.partial(trace.input_of, step))
            lanes = list(batching.lanes(site))
        except FAILURES as error:
            raise step.origin.blame(call.op.explain(error))  # noqa: B904
        for lane in lanes:
            ways = {_way(shapes[k], _axis(lane.inputs, k), stride, count) for k, stride in strides.items()}
            if len(ways) == 1 and (way := ways.pop()):
                return _along(step, lane, *way)
        return [Broken(step, _MIXES)] * each
    if call.op.decomposition is None:
        return [Broken(step, "does not declare that it keeps samples apart")] * each
    inputs = [None if x is None else trace.marked(x) for x in step.inputs]
    outputs = trace.expand(call, inputs, step.origin)
    inner = carried(
        trace, {x: strides[k] for k, x in enumerate(inputs) if x is not None and k in strides}, outputs, count
    )
    return [inner.get(value) for value in outputs]


def _axis(axes: Sequence[int | None], position: int) -> int | None:
    return axes[position] if position < len(axes) else None


def _way(shape: Shape, axis: int | None, stride: int, count: int) -> tuple[int, int] | None:
    """The axis's length and how many steps along it one sample takes, if the samples lie along it alone."""
    if axis is None:
        return None
    run, rest = divmod(stride, math.prod(shape[axis:][1:]))
    return None if rest or shape[axis] % (run * count) else (shape[axis], run)


def _along(step: Step, lane: Lane, length: int, run: int) -> list[int | Broken]:
    return [
        run * math.prod(spec.shape[axis:][1:])
        if (axis := _axis(lane.outputs, index)) is not None and spec.shape[axis] == length
        else Broken(step, _MIXES)
        for index, spec in enumerate(step.call.outputs)
    ]

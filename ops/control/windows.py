"""Reads of a tensor at a place that follows from a loop's round number, as `x[i]` and `x[i : i + 3]` are."""

from collections.abc import Sequence

import numpy as np

from ops.control.scan import Rounds, op_for
from ops.core.registry import find
from ops.graph.graph import Origin
from ops.graph.program import Optimisations
from ops.graph.trace import Trace, UnsettledError
from ops.transforms.batch import Batcher
from opserve.dtypes import FLOATS, INT64

# Windows that overlap are gathered ahead while they take at most this many times the tensor's memory.
_MOST_OVERLAP = 32


def numbers_of(trace: Trace, rounds: range) -> int:
    return trace.apply("Range", *[trace.constant(np.array(x, INT64)) for x in (rounds.start, rounds.stop, 1)])


def moved_axis(trace: Trace, value: int, source: int, target: int) -> int:
    order = [axis for axis in range(trace.specs[value].ndim) if axis != source]
    order.insert(target, source)
    return value if source == target else trace.apply("Transpose", value, perm=order)


def moving_slice(trace: Trace, inputs: Sequence[int | None], origin: Origin) -> tuple[int, ...]:
    """A Slice whose bounds change with the round, as a Gather. Raises UnsettledError unless they move evenly."""
    data, starts, ends, axes, steps = (*inputs, None, None)[:5]
    assert data is not None and starts is not None and ends is not None
    shape = trace.specs[data].shape
    axis, step = ([usual] if x is None else trace.value(x).tolist() for x, usual in ((axes, 0), (steps, 1)))
    bounds = [trace.specs[x] for x in (starts, ends)]
    is_simple = step == [1] and all(x.shape == (1,) and x.dtype.kind == "i" for x in bounds)
    if not is_simple or axis not in [[k] for k in range(-len(shape), len(shape))]:
        raise UnsettledError
    size = shape[axis[0]]
    for number, rounds in reversed(trace.rounds):
        if not 1 < len(rounds) <= size or not trace.steps_between([number], [starts, ends]):
            continue
        found = Batcher(trace, Optimisations()).batched(
            {number: numbers_of(trace, rounds)}, [starts, ends], len(rounds)
        )
        each = np.broadcast_arrays(*[trace.value(found.get(x, x)).astype(INT64).ravel() for x in (starts, ends)])
        first, last = (np.clip(np.where(x < 0, x + size, x), 0, size) for x in each)
        stride = first[min(1, len(first) - 1)] - first[0]
        if not np.ptp(last - first) and (np.diff(first) == stride).all():
            moved = trace.apply("Mul", number, trace.constant(np.array(stride)))
            places = trace.apply("Add", moved, trace.constant(np.arange(first[0], last[0]) - stride * rounds.start))
            return trace.add(gather := find("Gather"), [data, places], gather.read_attrs({"axis": axis[0]}), origin)
    raise UnsettledError


def gather_ahead(rounds: Rounds[int], number: int, results: Sequence[int]) -> None:
    """Make a stack of each such read. In the body its gradient would be as large as x, and the time quadratic."""
    trace, stacks = rounds.trace, {}
    changing = {*rounds.initial, *rounds.stacks}
    steps = trace.steps_between(changing, results)
    changing.update(value for step in steps for value in step.outputs)
    for call, inputs, outputs, origin in steps:
        if call.op is not find("Gather") or call.outputs[0].dtype not in FLOATS:
            continue
        data, index = inputs
        assert data is not None and index is not None
        is_small = rounds.count * call.written <= _MOST_OVERLAP * trace.specs[data].size
        if not is_small or data in changing:
            continue
        formals = rounds.formals_for([index])
        if FLOATS.isdisjoint(trace.specs[x].dtype for x in formals):
            if formals == {number}:
                numbers = {number: rounds.stacks[number]}
                indices = Batcher(trace, Optimisations()).batched(numbers, [index], rounds.count)[index]
            else:  # The model counts for itself.
                scan, given = rounds.scan([], [index], closed=False)
                indices = trace.add(op_for(scan), given, {"scan": scan}, origin)[-1]
            (gathered,) = trace.add(call.op, [data, indices], call.attrs, origin)
            stacks[outputs[0]] = moved_axis(trace, gathered, call.attrs["axis"] % trace.specs[data].ndim, 0)
    rounds.stacks |= stacks

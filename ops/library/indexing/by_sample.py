"""Sequences in a batch, each rearranged or written to at a place of its own."""

from typing import Literal

import numpy as np

from ops import Array, Draw, Lazy, Node, Sample, Shape, Spec, Symbol, along, composite, require
from ops.core.declare import unlisted
from ops.core.gradient import reshaped
from ops.core.spec import checked_axis, require_shape
from ops.library.shape.arguments import with_size
from opserve.dtypes import ALL


def _bounded(numbers: Array, *, most: int, name: str) -> Array:
    fits = numbers.min() >= 0 and numbers.max() <= most
    require(fits, name, f"needs each of {name} to be from 0 to {most}.", "index_out_of_range")
    return numbers


_BOUNDED = unlisted("RangeCheck(X: int64) -> Y: int64", _bounded, view=True, batch=along())


def _steps(count: int) -> Lazy:
    return Node("Range", np.array(0), count, 1)


def _reversed_shape(x: Spec, lengths: Spec, *, batch_axis: int, time_axis: int) -> Shape:
    require({batch_axis, time_axis} == {0, 1}, "time_axis", "needs one of batch_axis and time_axis to be 0, and one 1.")
    require(x.ndim >= 2, "input", f"needs input to have two axes or more, but it has the shape {list(x.shape)}.")
    require_shape(lengths, (x.shape[batch_axis],), "sequence_lens")
    return x.shape


def _reverse_samples(draw: Draw) -> Sample:
    x, time = draw.floats(draw.shape(2, 3)), draw.integer(0, 1)
    return Sample(x, draw.integers((x.shape[1 - time],), 0, x.shape[time]), time_axis=time, batch_axis=1 - time)


@composite(
    "ReverseSequence(input, sequence_lens: int64) -> Y",
    types={"T": ALL},
    onnx=True,
    moves_data=True,
    shape=_reversed_shape,
    example=Sample([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]], [3, 2], batch_axis=0, time_axis=1),
    samples=_reverse_samples,
    large=lambda draw: Sample(draw.floats((128, 32, 256)), draw.integers((32,), 1, 128)),
)
def reverse_sequence(x: Symbol, lengths: Symbol, *, batch_axis: int = 1, time_axis: int = 0) -> Lazy:
    """Each sequence of a batch with its first steps in reverse order, and the rest as they are.

    sequence_lens: How many steps of each sequence to reverse.
    batch_axis: The axis of the sequences, 0 or 1.
    time_axis: The axis of their steps: the other of the two.
    """
    steps, swap = _steps(x.shape[time_axis]), [1, 0, *range(2, x.ndim)]
    ends = reshaped(Node(_BOUNDED, lengths, most=x.shape[time_axis], name="sequence_lens"), (-1, 1))
    sources = Node("Unsqueeze", Node("Where", steps < ends, ends - 1 - steps, steps), [2])
    result = Node("GatherND", Node("Transpose", x, perm=swap) if batch_axis else x, sources, batch_dims=1)
    return Node("Transpose", result, perm=swap) if batch_axis else result


def _cache_shape(cache: Spec, update: Spec, starts: Spec | None, *, axis: int) -> Shape:
    axis = checked_axis(axis, cache.ndim)
    require(axis > 0, "axis", "cannot write along axis 0, which holds the batch.", "invalid_axis")
    fits = update.ndim == cache.ndim and update.shape[axis] <= cache.shape[axis]
    fits = fits and with_size(update.shape, axis) == with_size(cache.shape, axis)
    wanted = f"the shape of past_cache, {list(cache.shape)}, or be shorter along axis {axis}"
    require(fits, "update", f"needs update to have {wanted}, but it has {list(update.shape)}.")
    if starts is not None:
        require_shape(starts, cache.shape[:1], "write_indices")
    return cache.shape


def _scatter_samples(draw: Draw) -> Sample:
    cache = draw.floats(draw.shape(2, 3, smallest=1))
    axis, mode = draw.integer(1, cache.ndim - 1), draw.choice("linear", "circular")
    count = draw.integer(1, cache.shape[axis])
    starts = draw.integers(cache.shape[:1], 0, cache.shape[axis] - count if mode == "linear" else 9)
    return Sample(
        cache, draw.floats(with_size(cache.shape, axis, count)), draw.choice(None, starts), axis=axis, mode=mode
    )


@composite(
    "TensorScatter(past_cache, update, write_indices?: int64) -> present_cache",
    types={"T": ALL},
    onnx=True,
    moves_data=True,
    shape=_cache_shape,
    example=Sample([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]], [[8.0], [9.0]], [2, 0], axis=1),
    samples=_scatter_samples,
    large=lambda draw: Sample(draw.floats((4, 8, 512, 64)), draw.floats((4, 8, 4, 64)), [0, 100, 200, 300]),
)
def tensor_scatter(
    cache: Symbol,
    update: Symbol,
    starts: Symbol | None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Lazy:
    """A cache of keys or values, with new steps written into each sequence.

    past_cache: [batch, …], with the steps along `axis`.
    update: The new steps.
    write_indices: The step at which each sequence is written, 0 by default.
    present_cache: The cache after writing.
    axis: The axis of the steps.
    mode: Whether writing past the end is refused, or goes on at the start.
    """
    axis %= cache.ndim
    size, count = cache.shape[axis], update.shape[axis]
    places = reshaped(_steps(count), (count, *[1] * (cache.ndim - 1 - axis)))
    if starts is not None:
        wraps = mode == "circular"
        first = Node("Mod", starts, size) if wraps else Node(_BOUNDED, starts, most=size - count, name="write_indices")
        places = Node("Mod", reshaped(first, (-1, *[1] * (cache.ndim - 1))) + places, size)
    return Node("ScatterElements", cache, Node("Expand", places, update.shape), update, axis=axis)

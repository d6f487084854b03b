"""Tensors cut into parts, and parts joined."""

import functools
import itertools
from typing import Any

import numpy as np

from ops import Array, Draw, Ints, Sample, Shape, Spec, Tensor, op, require
from ops.core.batching import Site, Stack, along, past_the_stack
from ops.core.call import MAX_OUTPUTS
from ops.core.gradient import GO, Expression, Forward, Gradients, I, Lazy, Node
from ops.core.methods import Method, Setting
from ops.core.spec import checked_axes, checked_axis, require_shape
from ops.library.adjoints import adjoint
from ops.library.shape.arguments import LARGE_IMAGES, LARGE_TOKENS, checked_sizes, listed, with_size
from ops.library.shape.reshaping import VIEW
from ops.runtime.acts import assign, made
from ops.runtime.layout import zeros
from opserve.dtypes import ALL

_BOUNDS = ["starts", "ends", "axes", "steps"]


def _ranges(shape: Shape, starts: Array, ends: Array, axes: Array | None, steps: Array | None) -> list[range]:
    """The positions that a slice takes along every axis."""
    firsts = listed(starts, "starts")
    for name, tensor in zip(_BOUNDS[1:], (ends, axes, steps), strict=True):
        require_shape(starts if tensor is None else tensor, starts.shape, name)
    if axes is None:
        require(len(firsts) <= len(shape), "starts", f"got {len(firsts)} starts for a tensor of rank {len(shape)}.")
    chosen = range(len(firsts)) if axes is None else checked_axes(axes.tolist(), len(shape))
    strides = [1] * len(firsts) if steps is None else steps.tolist()
    require(0 not in strides, "steps", "needs steps other than 0.", "invalid_value")
    ranges = [range(size) for size in shape]
    for axis, start, end, step in zip(chosen, firsts, ends.tolist(), strides, strict=True):
        size, backwards = shape[axis], step < 0
        start = min(max(start + size * (start < 0), 0), size - backwards)
        end = min(max(end + size * (end < 0), -backwards), size - backwards)
        ranges[axis] = range(start, end, step)
    return ranges


def _index(ranges: list[range]) -> tuple[slice, ...]:
    return tuple(
        slice(taken.start, None if taken.stop < 0 else taken.stop, taken.step) if len(taken) > 1
        else slice(taken.start, taken.start + len(taken))
        for taken in ranges
    )  # fmt: skip


def _sliced_axes(call: Site) -> list[int]:
    shape = call.attrs.get("shape", call.inputs[0].shape)
    return [axis for axis, taken in enumerate(_ranges(shape, *call.inputs[1:])) if taken != range(shape[axis])]


def _slice_stack(call: Stack) -> list[Lazy]:
    _, starts, _, axes, _ = call.inputs
    shape = {"shape": (call.count, *call.outputs[0].shape)} if "shape" in call.attrs else {}
    return call.again({3: past_the_stack(range(starts.size) if axes is None else axes)}, **shape)


_SLICE_BATCH = along(acts_on=_sliced_axes)._replace(stack=_slice_stack)


def _slice_samples(draw: Draw) -> Sample:
    x = draw.floats(draw.shape(1))
    count = draw.integer(0, x.ndim)
    steps = np.array([draw.choice(1, 1, 2, -1, -2) for _ in range(count)], np.int64)
    starts, ends = draw.integers((count,), 0, 1), draw.integers((count,), 2, 6)
    if draw.flag():
        return Sample(x, starts, draw.choice(ends, -starts - 1))
    axes = draw.rng.permutation(x.ndim)[:count] - draw.choice(0, x.ndim)
    return Sample(x, np.where(steps < 0, ~starts, starts), np.where(steps < 0, ~ends, ends), axes, steps)


def _slice_method(_: Setting, data: Spec, *bounds: Any) -> Method:
    index = _index(_ranges(data.shape, *bounds))
    return Method("view", lambda data, *_: data[index], replays=True)


def _slice_gradient_method(_: Setting, dy: Spec, *bounds: Any, shape: Ints) -> Method:
    return Method("zeros", functools.partial(_placed, shape, _index(_ranges(shape, *bounds))), replays=True)


def _placed(shape: Shape, index: tuple[slice, ...], dy: Array, *_: object) -> Array:
    dx = zeros(shape, dy.dtype)
    assign(dx[index] if index else dx, dy)
    return dx


@op(
    "Slice(data, starts: Tind, ends: Tind, axes?: Tind, steps?: Tind) -> output",
    shape=lambda data, *bounds: tuple(map(len, _ranges(data.shape, *bounds))),
    decides_shape=_BOUNDS,
    gradient=lambda call: Node("SliceGradient", GO(0), I(1), I(2), I(3), I(4), shape=call.inputs[0].shape),
    method=_slice_method,
    batch=_SLICE_BATCH,
    example=Sample([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]], [1], [3], [1]),
    samples=_slice_samples,
    large=lambda draw: Sample(draw.floats(LARGE_TOKENS), [256], [768], [2]),
    **VIEW,
)
def slice_of(data: Array, starts: Array, ends: Array, axes: Array | None, steps: Array | None) -> Array:
    """A regularly spaced part of the input. Negative positions count from the end, and any past an end are clamped.

    starts: The first position on each sliced axis.
    ends: The position before which each stops.
    axes: The axes to slice. By default the leading ones.
    steps: The distance between positions, negative to go backwards. By default 1.
    """
    return data[_index(_ranges(data.shape, starts, ends, axes, steps))]


def _slice_gradient_shape(dy: Spec, starts: Array, ends: Array, *optional: Array | None, shape: Ints) -> Shape:
    require_shape(dy, tuple(map(len, _ranges(checked_sizes(shape, "shape"), starts, ends, *optional))), "dY")
    return shape


@op(
    "SliceGradient(dY, starts: Tind, ends: Tind, axes?: Tind, steps?: Tind) -> dX",
    shape=_slice_gradient_shape,
    decides_shape=_BOUNDS,
    moves_data=True,
    scratch=lambda *_: 0,
    gradient=adjoint("Slice", I(1), I(2), I(3), I(4)),
    method=_slice_gradient_method,
    batch=_SLICE_BATCH,
    gradient_of="Slice",
)
def slice_gradient(
    dy: Array, starts: Array, ends: Array, axes: Array | None, steps: Array | None, *, shape: Ints
) -> Array:
    """Zeros, with dY in the place that Slice took.

    starts: As given to Slice.
    ends: As given to Slice.
    axes: As given to Slice.
    steps: As given to Slice.
    shape: The shape of the tensor that was sliced.
    """
    return _placed(shape, _index(_ranges(shape, starts, ends, axes, steps)), dy)


def _concat_shape(*parts: Spec, axis: int) -> Shape:
    first = parts[0].shape
    axis = checked_axis(axis, len(first))
    for position, part in enumerate(parts):
        require(
            part.ndim == len(first) and with_size(part.shape, axis) == with_size(first, axis),
            f"inputs_{position}",
            f"needs shapes that differ only on axis {axis}, but got {list(first)} and {list(part.shape)}.",
        )
    return with_size(first, axis, sum(part.shape[axis] for part in parts))


def _concat_gradient(call: Forward) -> Gradients:
    """Split's gradient is Concat again, where that of slices would be a sum of as many whole tensors."""
    axis = call.attrs["axis"]
    sizes = [part.shape[axis] for part in call.inputs]
    gradients: list[Expression] = []
    for first in range(0, len(sizes), MAX_OUTPUTS):
        start, some = sum(sizes[:first]), sizes[first : first + MAX_OUTPUTS]
        joined = GO(0) if some == sizes else Node("Slice", GO(0), [start], [start + sum(some)], [axis])
        gradients += map(Node("Split", joined, some, axis=axis).output, range(len(some)))
    return gradients


def _concat_samples(draw: Draw) -> Sample:
    shape = draw.shape(1)
    axis = draw.axis(len(shape))
    parts = [draw.floats(with_size(shape, axis % len(shape), draw.size())) for _ in range(draw.integer(1, 3))]
    return Sample(*parts, axis=axis)


@op(
    "Concat(inputs...) -> concat_result",
    types={"T": ALL},
    onnx=True,
    moves_data=True,
    shape=_concat_shape,
    replays=True,
    scratch=lambda *_: 0,
    gradient=_concat_gradient,
    batch=along(axes="axis"),
    example=Sample([[1.0], [2.0]], [[3.0, 4.0], [5.0, 6.0]], axis=1),
    samples=_concat_samples,
    large=lambda draw: Sample(draw.floats(LARGE_IMAGES), draw.floats(LARGE_IMAGES), axis=1),
)
def concat(*parts: Array, axis: int) -> Array:
    """The inputs joined end to end.

    inputs: Tensors whose shapes agree on every other axis.
    concat_result: The joined tensor.
    axis: The axis along which they are joined.
    """
    return made(np.concatenate, parts, axis)


def _part_sizes(total: int, split: Array | None, num_outputs: int | None, output_count: int | None) -> Ints:
    if split is not None:
        require(num_outputs is None, "num_outputs", "takes either split or num_outputs, not both.")
        sizes = checked_sizes(listed(split, "split", MAX_OUTPUTS), "split")
        require(sizes and sum(sizes) == total, "split", f"needs one or more sizes in split that add up to {total}.")
        return sizes
    count = output_count if num_outputs is None else num_outputs
    require(count and 0 < count <= MAX_OUTPUTS, "num_outputs", f"needs split, or num_outputs from 1 to {MAX_OUTPUTS}.")
    assert count
    size = -(-total // count)
    return tuple(min(size, max(total - part * size, 0)) for part in range(count))


def _split_shapes(
    x: Tensor, split: Array | None, *, axis: int, num_outputs: int | None, output_count: int | None
) -> list[Shape]:
    axis = checked_axis(axis, x.ndim)
    return [with_size(x.shape, axis, size) for size in _part_sizes(x.shape[axis], split, num_outputs, output_count)]


def _split_samples(draw: Draw) -> Sample:
    x, count = draw.floats(draw.shape(1)), draw.integer(1, 3)
    axis = draw.axis(x.ndim)
    sizes = draw.rng.multinomial(x.shape[axis], [1 / count] * count)
    return draw.choice(
        Sample(x, sizes, axis=axis), Sample(x, axis=axis, num_outputs=count), Sample(x, axis=axis, output_count=count)
    )


@op(
    "Split(input, split?: int64) -> outputs...",
    shape=_split_shapes,
    decides_shape=["split"],
    gradient=lambda call: Node("Concat", *map(GO, range(len(call.outputs))), axis=call.attrs["axis"]),
    batch=along(axes="axis"),
    example=Sample([1.0, 2.0, 3.0, 4.0, 5.0], [2, 3]),
    samples=_split_samples,
    large=lambda draw: Sample(draw.floats((4, 128, 2304)), axis=2, num_outputs=3),
    **VIEW,
)
def split_up(
    x: Array, split: Array | None, *, axis: int = 0, num_outputs: int | None = None, output_count: int
) -> list[Array]:
    """The input cut into consecutive parts.

    split: The size of each part.
    outputs: The parts, in order.
    axis: The axis to cut.
    num_outputs: In place of split, a number of equal parts. Their size is rounded up, and the last get what is left.
    """
    edges = itertools.accumulate(_part_sizes(x.shape[axis], split, num_outputs, output_count), initial=0)
    leading = (slice(None),) * (axis % x.ndim)
    return [x[(*leading, slice(start, end))] for start, end in itertools.pairwise(edges)]

"""The arithmetic of pooling. Windows are clipped to the image, so padding takes no memory and never wins a tie."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ops import Array, DType, checkpoint
from ops.library.convolution.window import Axes, Axis, allocate, memory_order
from ops.runtime.summation import accurate_sum
from opserve.dtypes import FLOAT64, FLOATS, INT64

_PIECE = 1 << 19
_LONG_SUM = 64


def _clipped(start: int, step: int, count: int, size: int) -> tuple[slice, slice]:
    """Which terms of an arithmetic sequence lie in range(size), and where."""
    first = max(-(start // step), 0)
    stop = max(min(-((start - size) // step), count), first)
    begin = start + first * step
    return slice(first, stop), slice(begin, begin + (stop - first) * step, step)


def _tap(axis: Axis, tap: int) -> tuple[slice, slice]:
    """The windows whose cell number `tap` lies in the image, and those cells."""
    return _clipped(tap * axis.dilation - axis.before, axis.stride, axis.windows, axis.size)


def _window(axis: Axis, window: int) -> tuple[slice, slice]:
    """The taps of one window that lie in the image, and their cells."""
    return _clipped(window * axis.stride - axis.before, axis.dilation, axis.kernel, axis.size)


def _passes(axis: Axis, position: int) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
    """Indices of windows and of their cells that cover an axis: tap by tap, or window by window if that is shorter."""
    lead = (slice(None),) * position
    for k in range(min(axis.kernel, axis.windows)):
        checkpoint()
        windows, cells = _tap(axis, k) if axis.kernel <= axis.windows else (slice(k, k + 1), _window(axis, k)[1])
        if cells.start < cells.stop:
            yield (*lead, windows), (*lead, cells)


def pieces(x: Array) -> list[tuple[slice, slice]]:
    """Sets of whole planes of `x` that are close in memory and about fill the cache."""
    batch, channels = x.shape[:2]
    planes = max(_PIECE // max(math.prod(x.shape[2:]), 1), 1)
    images, step = max(planes // channels, 1), channels if x.strides[1] == x.itemsize else planes
    starts = itertools.product(range(0, batch, images), range(0, channels, step))
    return [(slice(image, image + images), slice(channel, channel + step)) for image, channel in starts]


def _resized(x: Array, position: int, size: int, value: float, dtype: DType) -> Array:
    result = allocate((*x.shape[:position], size, *x.shape[position + 1 :]), dtype, memory_order(x))
    result[...] = value
    return result


def _shrinking_first(axes: Axes) -> list[tuple[int, Axis]]:
    """The axes in an order that keeps every partial result within the size of the input or the output."""
    return sorted(enumerate(axes, 2), key=lambda entry: entry[1].windows > entry[1].size)


def maxima(x: Array, axes: Axes) -> Array:
    lowest = -np.inf if x.dtype in FLOATS else np.iinfo(x.dtype).min
    for position, axis in _shrinking_first(axes):
        y = _resized(x, position, axis.windows, lowest, x.dtype)
        for windows, cells in _passes(axis, position):
            part = x[cells] if axis.kernel <= axis.windows else x[cells].max(position, keepdims=True)
            np.maximum(y[windows], part, out=y[windows])
        x = y
    return x


def _sum_dtype(x: Array, axis: Axis) -> DType:
    return FLOAT64 if min(axis.kernel, axis.windows) > _LONG_SUM else x.dtype


def sums(x: Array, axes: Axes) -> Array:
    for position, axis in _shrinking_first(axes):
        y = _resized(x, position, axis.windows, 0, _sum_dtype(x, axis))
        for windows, cells in _passes(axis, position):
            part = x[cells] if axis.kernel <= axis.windows else accurate_sum(x[cells], (position,), keepdims=True)
            np.add(y[windows], part, out=y[windows])
        x = y
    return x


def spread_sums(y: Array, axes: Axes) -> Array:
    """The adjoint of `sums`."""
    for position, axis in reversed(_shrinking_first(axes)):
        x = _resized(y, position, axis.size, 0, _sum_dtype(y, axis))
        for windows, cells in _passes(axis, position):
            np.add(x[cells], y[windows], out=x[cells])
        y = x
    return y


def cell_counts(axes: Axes, with_padding: bool, dtype: DType) -> Array:
    """The divisor of each window's mean.

    What `ceil_mode` adds beyond the pads is not padding to PyTorch and onnxruntime, but it is to ONNX's test suite,
    in a case with dilations. PyTorch has no dilated mean, so it counts only along a dilated axis.
    """
    counts = np.ones((), dtype)
    for axis in axes:
        end = axis.size + axis.after if axis.dilation == 1 else axis.extent
        low, high = (-axis.before, end) if with_padding else (0, axis.size)
        starts = np.arange(axis.windows) * axis.stride - axis.before
        first, stop = (-((starts - edge) // axis.dilation) for edge in (low, high))
        inside = np.minimum(stop, axis.kernel) - np.maximum(first, 0)
        counts = np.multiply.outer(counts, np.maximum(inside, 1).astype(dtype))
    return counts


def _offsets(counts: Sequence[int], steps: Sequence[int], start: int = 0) -> Array:
    """A grid of positions. Those far out in the padding wrap around, and their sums inside the image still hold."""
    offsets = np.array(start % 2**64, np.uint64)
    for count, step in zip(counts, steps, strict=True):
        offsets = np.add.outer(offsets, np.arange(count, dtype=np.uint64) * (step % 2**64))
    return offsets.view(INT64)


def first_maxima(x: Array, y: Array, axes: Axes, steps: Sequence[int]) -> Array:
    """Where each window first holds its maximum `y`, as the index in `x` times `steps`, or -1 if it is all padding."""
    by_taps = math.prod(axis.kernel for axis in axes) <= math.prod(y.shape[2:])
    return (_first_by_taps if by_taps else _first_by_windows)(x, y, axes, steps)


def _first_by_taps(x: Array, y: Array, axes: Axes, steps: Sequence[int]) -> Array:
    kernel = [axis.kernel for axis in axes]
    taps, order = math.prod(kernel), memory_order(y)
    # Earlier taps score higher, so a running maximum of small integers finds the first without a branch.
    best = allocate(y.shape, np.min_scalar_type(taps), order, zeroed=True)
    hits = allocate(y.shape, best.dtype, order)
    has_nan = np.isnan(y.max())
    for number, tap in enumerate(itertools.product(*map(range, kernel))):
        checkpoint()
        windows, cells = ((..., *index) for index in zip(*map(_tap, axes, tap), strict=True))
        hit = x[cells] == y[windows]
        if has_nan:
            hit |= np.isnan(x[cells])
        hits[...] = 0
        hits[windows] = hit.view(np.uint8)
        hits *= taps - number
        np.maximum(best, hits, out=best)
    spatial = list(zip(axes, steps[2:], strict=True))
    by_score = np.append(_offsets(kernel, [axis.dilation * step for axis, step in spatial]), 0)[::-1]
    indices = by_score.take(best.transpose(order)).transpose(np.argsort(order))
    indices += _offsets(y.shape[:2], steps[:2]).reshape(*y.shape[:2], *[1] * len(axes))
    corner = -sum(axis.before * step for axis, step in spatial)
    indices += _offsets(y.shape[2:], [axis.stride * step for axis, step in spatial], corner)
    if not best.all():
        indices[best == 0] = -1
    return indices


def _first_by_windows(x: Array, y: Array, axes: Axes, steps: Sequence[int]) -> Array:
    indices = np.full(y.shape, -1, INT64)
    planes = _offsets(y.shape[:2], steps[:2])
    for window in np.ndindex(y.shape[2:]):
        checkpoint()
        cells = [_window(axis, k)[1] for axis, k in zip(axes, window, strict=True)]
        if (part := x[:, :, *cells]).size:
            found = np.unravel_index(part.reshape(*planes.shape, -1).argmax(-1), part.shape[2:])
            places = ((at.start + k * at.step) * step for at, k, step in zip(cells, found, steps[2:], strict=True))
            indices[(..., *window)] = planes + sum(places)
    return indices

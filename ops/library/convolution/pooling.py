"""The arithmetic of pooling, as formulas over the windows of one axis at a time.

Windows are clipped to the image, so padding takes no memory and never wins a tie.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ops import Array, DType, Values, checkpoint
from ops.formula import fused
from ops.library.convolution.window import Axis, Index, Window, added
from ops.runtime.acts import assign, fixed
from ops.runtime.layout import allocate, memory_order
from opserve.dtypes import FLOAT64, FLOATS, INT64

_LONG_SUM = 64


def _passes(axis: Axis, position: int) -> Iterator[tuple[Index, Index, slice]]:
    """Windows, their cells and the taps, with no cell twice: tap by tap, or window by window if that is shorter."""
    lead = (slice(None),) * position
    for k in range(min(axis.kernel, axis.windows)):
        checkpoint()
        if axis.kernel <= axis.windows:
            taps, (windows, cells) = slice(k, k + 1), axis.reach(k)
        else:
            windows, (taps, cells) = slice(k, k + 1), axis.held(k)
        if cells.start < cells.stop:
            yield (*lead, windows), (*lead, cells), taps


def _runs(axis: Axis) -> Iterator[tuple[slice, int, slice]]:
    """Runs of windows that have the same taps in the image: the windows, their first cell and the taps."""
    window = 0
    while window < axis.windows:
        checkpoint()
        start = window * axis.stride - axis.before
        first, stop = (min(max(-((start - edge) // axis.dilation), 0), axis.kernel) for edge in (0, axis.size))
        # The run ends when the tap before its first enters the image, or its last one leaves.
        crossings = [edge - start - (tap - 1) * axis.dilation for tap, edge in ((first, 0), (stop, axis.size)) if tap]
        end = min([axis.windows, *(window - (-distance // axis.stride) for distance in crossings)])
        yield slice(window, end), start + first * axis.dilation, slice(first, stop)
        window = end


def _resized(x: Array, position: int, size: int, dtype: DType) -> Array:
    return allocate((*x.shape[:position], size, *x.shape[position + 1 :]), dtype, memory_order(x.strides))


def _numbers(taps: slice, axis: Axis) -> Array:
    return fixed(np.arange(taps.start, taps.stop, dtype=np.int32 if axis.kernel < 2**31 else INT64))


def _reduced(
    formula: Callable[..., object], x: Array, position: int, axis: Axis, *empty: np.generic, numbered: bool = False
) -> list[Array]:
    """The formula's results for each window along one axis. `empty` has those for a window of nothing but padding.

    The formula takes the cells, with the taps as a last axis, and if `numbered` also the number of each tap.
    """
    lead = (slice(None),) * position
    results = [_resized(x, position, axis.windows, value.dtype) for value in empty]
    for windows, cell, taps in _runs(axis):
        outputs = [y[*lead, windows, ..., None] for y in results]
        if taps.start == taps.stop:
            for out, value in zip(outputs, empty, strict=True):
                assign(out, value)
            continue
        count, length, step = windows.stop - windows.start, taps.stop - taps.start, x.strides[position]
        shape, strides = [*x.shape, length], [*x.strides, axis.dilation * step if length > 1 else 0]
        shape[position], strides[position] = count, axis.stride * step if count > 1 else 0
        cells = as_strided(x[*lead, cell:], shape, strides)
        formula(cells, *[_numbers(taps, axis)] if numbered else [], out=outputs)
    return results


@fused
def _largest(cells: Values) -> Values:
    return np.max(cells, -1, keepdims=True)


@fused
def _largest_and_first(cells: Values, taps: Values) -> tuple[Values, Values]:
    largest = np.max(cells, -1, keepdims=True)
    holds_it = (cells == largest) | (cells != cells)
    return largest, -np.max(np.where(holds_it, -taps, np.iinfo(taps.dtype).min), -1, keepdims=True)


@fused
def _total(cells: Values) -> Values:
    return np.sum(cells, -1, keepdims=True)


@fused
def _wide_total(cells: Values) -> Values:
    return np.sum(cells, -1, FLOAT64, keepdims=True)


@fused
def _added_where_chosen(total: Values, dy: Values, chosen: Values, tap: Values) -> Values:
    return total + np.where(chosen == tap, dy, 0)


def _shrinking_first(axes: Window) -> list[tuple[int, Axis]]:
    """The axes in an order that keeps every partial result within the size of the input or the output."""
    return sorted(enumerate(axes, 2), key=lambda entry: entry[1].windows > entry[1].size)


def _lowest(dtype: DType) -> np.generic:
    lowest: np.generic = dtype.type(-np.inf if dtype in FLOATS else np.iinfo(dtype).min)
    return lowest


def maxima(x: Array, axes: Window) -> Array:
    for position, axis in _shrinking_first(axes):
        (x,) = _reduced(_largest, x, position, axis, _lowest(x.dtype))
    return x


def choices(x: Array, axes: Window) -> tuple[Array, list[Array]]:
    """The maxima, and for each axis the tap that holds the first one, or -1.

    The last axis is pooled first, so an earlier row wins a tie before an earlier column does.
    """
    chosen: list[Array] = []
    for position, axis in reversed(list(enumerate(axes, 2))):
        none = _numbers(slice(-1, 0), axis)[0]
        x, first = _reduced(_largest_and_first, x, position, axis, _lowest(x.dtype), none, numbered=True)
        chosen.insert(0, first)
    return x, chosen


def flat_indices(chosen: Sequence[Array], axes: Window, steps: Sequence[int]) -> Array:
    """From `choices`, each maximum's index in the image times `steps`, or -1."""
    index: list[Array] = list(np.indices(chosen[0].shape, sparse=True))
    found = np.ones(chosen[0].shape, bool)
    for position, (axis, taps) in enumerate(zip(axes, chosen, strict=True), 2):
        tap = taps[*index].astype(INT64)
        found &= tap >= 0
        if not found.any():
            break
        index[position] = np.where(found, index[position] * axis.stride + tap * axis.dilation - axis.before, 0)
    return np.where(found, sum(places * step for places, step in zip(index, steps, strict=True)), -1)


def spread_to_maxima(dy: Array, chosen: Sequence[Array], axes: Window) -> Array:
    """The adjoint of taking the cells that `choices` found."""
    for position, (axis, first) in enumerate(zip(axes, chosen, strict=True), 2):
        dx = _resized(first, position, axis.size, dy.dtype)
        assign(dx, 0)
        for windows, cells, taps in _passes(axis, position):
            numbers = _numbers(taps, axis).reshape(-1, *[1] * (dy.ndim - 1 - position))
            _added_where_chosen(dx[cells], dy[windows], first[windows], numbers, out=dx[cells])
        dy = dx
    return dy


def sums(x: Array, axes: Window) -> Array:
    for position, axis in _shrinking_first(axes):
        formula, dtype = (_wide_total, FLOAT64) if min(axis.kernel, axis.size) > _LONG_SUM else (_total, x.dtype)
        (x,) = _reduced(formula, x, position, axis, dtype.type(0))
    return x


def spread_sums(y: Array, axes: Window) -> Array:
    """The adjoint of `sums`."""
    for position, axis in reversed(_shrinking_first(axes)):
        x = _resized(y, position, axis.size, FLOAT64 if min(axis.kernel, axis.windows) > _LONG_SUM else y.dtype)
        assign(x, 0)
        for windows, cells, _ in _passes(axis, position):
            added(x[cells], y[windows], out=x[cells])
        y = x
    return y


def cell_counts(axes: Window, with_padding: bool, dtype: DType) -> Array:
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
    return fixed(counts)

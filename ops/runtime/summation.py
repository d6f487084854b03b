"""Sums that are fast and stay accurate along any axis. NumPy adds pairwise only along the contiguous one.

BLAS adds up short stretches in the tensor's own dtype, and their totals are added in float64. Throughout, `axes`
are distinct and counted from the front.
"""

import functools
import math

import numpy as np

from ops.core.spec import Shape
from ops.runtime.layout import kept_shape, memory_order
from opserve.dtypes import FLOAT32, FLOAT64, Array

Axes = tuple[int, ...]

# BLAS spreads a stretch over its accumulators, so that none takes more than about 32 terms.
_ROW_STRETCH = 1024
_COLUMN_STRETCH = 64
_SHORT_ROW = 128
# Below this many elements one plain call in float64 is quickest.
_SMALL = 2048
_ONES = {dtype: np.ones(_ROW_STRETCH, dtype) for dtype in (FLOAT32, FLOAT64)}


def term_count(shape: Shape, axes: Axes) -> int:
    return math.prod(map(shape.__getitem__, axes))


def wide_sum(x: Array, axes: Axes, times: Array | None = None) -> Array:
    """The float64 sum of floats, or of their products with `times` of the same shape and dtype. It keeps the axes."""
    if x.size > _SMALL and x.dtype in _ONES:
        total = _blocked_sum(x, axes, times)
        flat = total.ravel("K")
        if x.dtype == FLOAT64 or math.isfinite(flat.dot(flat)):
            return total
    # float32 products and partial sums cannot overflow in float64.
    terms = x if times is None else np.multiply(x, times, dtype=FLOAT64)
    return np.asarray(np.add.reduce(terms, axes, FLOAT64, keepdims=True))


def wide_mean(x: Array, axes: Axes) -> Array:
    """The float64 mean, which is finite even where the sum is not. It keeps the axes."""
    count = term_count(x.shape, axes)
    mean = np.asarray(wide_sum(x, axes) / count)
    if x.dtype == FLOAT64 and not (finite := np.isfinite(mean)).all():
        shrink = 0.5 ** count.bit_length()
        return np.where(finite, mean, wide_sum(x * shrink, axes) / (count * shrink))
    return mean


def accurate_sum(x: Array, axes: Axes, keepdims: bool = False) -> Array:
    """The sum in the dtype of `x`."""
    total = np.sum(x, axes, x.dtype, keepdims=True) if x.dtype.kind in "biu" else wide_sum(x, axes)
    total = np.asarray(total, x.dtype)
    return total if keepdims else total.squeeze(axes)


@functools.lru_cache(maxsize=256)
def broadcast_axes(shape: Shape, full: Shape) -> Axes:
    """The axes of `full` along which `shape` is stretched."""
    padded = (1,) * (len(full) - len(shape)) + shape
    return tuple(axis for axis, size in enumerate(padded) if size != full[axis])


def sum_to_shape(x: Array, shape: Shape) -> Array:
    """Undo a broadcast from `shape`."""
    axes = broadcast_axes(shape, x.shape)
    return (accurate_sum(x, axes) if axes else x).reshape(shape)


def _blocked_sum(x: Array, axes: Axes, times: Array | None) -> Array:
    if not x.flags.c_contiguous:
        order = memory_order(x.strides)
        moved = np.ascontiguousarray(x.transpose(order))
        total = _blocked_sum(moved, tuple(map(order.index, axes)), None if times is None else times.transpose(order))
        return total.transpose([order.index(axis) for axis in range(x.ndim)])
    folded, summed, remaining = _first_stage(x.shape, axes)
    factors = None if times is None else np.ascontiguousarray(times).reshape(folded)
    total = (_row_sums if len(folded) == 2 else _column_sums)(x.reshape(folded), factors).reshape(summed)
    return wide_sum(total, remaining) if remaining else total.astype(FLOAT64, copy=False)


@functools.lru_cache(maxsize=256)
def _first_stage(shape: Shape, axes: Axes) -> tuple[Shape, Shape, Axes]:
    """A shape whose second axis is the longest run of summed ones, the shape after that sum, and the axes left."""
    start, stop = _longest_run(shape, axes)
    outer, length, inner = (math.prod(part) for part in (shape[:start], shape[start:stop], shape[stop:]))
    summed = kept_shape(shape, tuple(range(start, stop)))
    return (outer, length, inner) if inner > 1 else (outer, length), summed, tuple(a for a in axes if summed[a] > 1)


def _longest_run(shape: Shape, axes: Axes) -> tuple[int, int]:
    """The bounds of the neighbouring summed axes that hold the most terms."""
    best, most, start, terms = (0, 0), 1, 0, 1
    for axis, size in enumerate(shape):
        if size > 1 and axis not in axes:
            start, terms = axis + 1, 1
        elif (terms := terms * size) > most:
            best, most = (start, axis + 1), terms
    return best


def _row_sums(rows: Array, factors: Array | None) -> Array:
    count, length = rows.shape
    ones = _ONES[rows.dtype]
    total: Array
    if length < _SHORT_ROW:
        total = rows @ ones[:length] if factors is None else np.einsum("ij,ij->i", rows, factors)
    elif length <= _ROW_STRETCH:
        total = np.vecdot(rows, ones[:length] if factors is None else factors)
    else:
        whole = length - length % _ROW_STRETCH
        cut = (count, -1, _ROW_STRETCH)
        parts = np.vecdot(rows[:, :whole].reshape(cut), ones if factors is None else factors[:, :whole].reshape(cut))
        total = parts.sum(1, FLOAT64)
        if whole < length:
            total += _row_sums(rows[:, whole:], None if factors is None else factors[:, whole:])
    return total


def _column_sums(lanes: Array, times: Array | None) -> Array:
    """Sums over the middle of three axes."""
    outer, length, inner = lanes.shape
    total: Array
    if length <= _COLUMN_STRETCH:
        total = _ONES[lanes.dtype][:length] @ lanes if times is None else np.einsum("ijk,ijk->ik", lanes, times)
        return total
    # Each stretch takes rows that lie far apart, which makes one wide matrix however narrow the rows are.
    whole = length - length % _COLUMN_STRETCH
    cut = (outer, _COLUMN_STRETCH, -1)
    parts = _column_sums(lanes[:, :whole].reshape(cut), None if times is None else times[:, :whole].reshape(cut))
    total = _column_sums(parts.reshape(outer, -1, inner).astype(FLOAT64, copy=False), None)
    if whole < length:
        total += _column_sums(lanes[:, whole:], None if times is None else times[:, whole:])
    return total

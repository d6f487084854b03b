"""Arithmetic between a large tensor and a small one that broadcasts to it, near the speed of two contiguous ones."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ops import Array, Shape, checkpoint
from ops.runtime.layout import memory_order
from ops.runtime.parallel import even_slices, for_each, threads_for
from ops.runtime.summation import Axes

_LARGE = 32_768
_PIECE = 131_072
# NumPy copies runs shorter than its buffer before it works on them. From this length on, that costs more than it saves.
_LONG_RUN = 256
_TILE = 4096
# The few passes of a softmax, in flops of a matrix product.
_WORK_PER_ELEMENT = 128


class _Layout(NamedTuple):
    order: list[int]
    run: int
    """How many elements in a row the operand steps through evenly, or stays the same for."""
    repeats: bool
    """Whether the operand lies whole along the innermost axes."""


@functools.lru_cache(maxsize=256)
def _layout(shape: Shape, strides: Shape, operand_shape: Shape) -> _Layout:
    order = memory_order(strides)
    padded = (1,) * (len(shape) - len(operand_shape)) + operand_shape
    outwards = [axis for axis in reversed(order) if shape[axis] > 1]
    varies, run = padded[outwards[0]] > 1, 1
    while outwards and (padded[outwards[0]] > 1) == varies:
        run *= shape[outwards.pop(0)]
    return _Layout(order, run, varies and all(padded[axis] == 1 for axis in outwards))


def stretch(combine: np.ufunc, x: Array, operand: Array, out: Array | None = None) -> Array:
    """`combine(x, operand)` in the dtype of `x`, and in its layout unless `out` is given."""
    operand = operand.astype(x.dtype, copy=False)
    out = np.empty_like(x) if out is None else out
    order, run, repeats = _layout(x.shape, out.strides, operand.shape) if x.size >= _LARGE else ([], 0, False)
    if (
        repeats
        and run < _TILE // 2
        and x.transpose(order).flags.c_contiguous
        and out.transpose(order).flags.c_contiguous
    ):
        row = operand.reshape((1,) * (x.ndim - operand.ndim) + operand.shape).transpose(order).reshape(1, run)
        _in_tiles(combine, x.ravel("K"), row.repeat(_TILE // run + 1, 0).ravel(), out.ravel("K"))
    elif run >= _LONG_RUN:
        with np.errstate():
            np.setbufsize(_LONG_RUN)
            combine(x, operand, out=out)
    else:
        combine(x, operand, out=out)
    return out


def _in_tiles(combine: np.ufunc, x: Array, tile: Array, out: Array) -> None:
    """Tiles are longer than half of NumPy's buffer, so it leaves them uncopied."""
    whole = x.size - x.size % tile.size
    combine(x[:whole].reshape(-1, tile.size), tile, out=out[:whole].reshape(-1, tile.size))
    combine(x[whole:], tile[: x.size - whole], out=out[whole:])


def pieces(x: Array, whole_axis: int | None = None) -> Iterator[tuple[slice, ...]]:
    """Indices that cut `x` along its outermost axis, unless that is `whole_axis`, so that temporaries stay cached."""
    axis = next(axis for axis in memory_order(x.strides) if x.shape[axis] > 1) if x.size > _PIECE else whole_axis
    if axis is None or axis == whole_axis:
        yield ()
        return
    step = max(1, _PIECE * x.shape[axis] // x.size)
    for start in range(0, x.shape[axis], step):
        checkpoint()
        yield (*[slice(None)] * axis, slice(start, start + step))


def piece_of(operand: Array, piece: tuple[slice, ...]) -> Array:
    """The part of an operand of full rank that broadcasts to a piece."""
    return operand[piece] if piece and operand.shape[len(piece) - 1] > 1 else operand


def by_lines(fill: Callable[..., object], axes: Axes, x: Array, *others: Array) -> Array:
    """An array like `x`, from `fill(x, *others, axes, out)`. Threads take parts that are whole along `axes`."""
    out = np.empty_like(x)
    threads = threads_for(_WORK_PER_ELEMENT * x.size)
    free = [axis for axis in memory_order(x.strides) if x.shape[axis] > 1 and axis not in axes] if threads > 1 else []
    if not free:
        fill(x, *others, axes, out)
        return out
    parts = [(*[slice(None)] * free[0], at) for at in even_slices(x.shape[free[0]], threads)]
    for_each(lambda at: fill(x[at], *[other[at] for other in others], axes, out[at]), parts, threads)
    return out

"""Winograd's 3×3 convolution, which makes a 4×4 or 2×2 block of results with 36 or 16 multiplications.

A tile of the image and the filter are evaluated as polynomials at a few points on each axis, multiplied there, and
interpolated back. That rounds up to five times as coarsely as the direct sum, and relative to the whole tile. So it
serves only a model's stored float32 weights, and a convolution sent in a request always gets the direct sum.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ops import Array, Shape, checkpoint
from ops.library.convolution.window import Axes, Index, window_counts
from ops.library.reduction.stretching import stretch
from ops.runtime import blas
from ops.runtime.layout import cuts
from ops.runtime.parallel import divide, even_slices, for_each, threads_for
from opserve.dtypes import FLOAT32

# For each side of a block, with infinity as the last point. Thirds round half as coarsely as the usual 0, ±1 and ±2.
_POINTS = {2: (0.0, 1.0, -1.0), 4: (0.0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)}
_TILES_AT_ONCE = 256
_FILTERS_AT_ONCE = 64
# Matrices that lie a power of 2 apart would compete for the same lines of the cache.
_GAP = 16


class _Transforms(NamedTuple):
    tile: Array
    filter: Array
    """For both axes at once. The others are for one."""
    block: Array


@functools.cache
def _transforms(side: int) -> _Transforms:
    tile, kernel, block = (
        np.vstack([np.vander(_POINTS[side], terms, increasing=True), np.eye(terms)[-1]])
        for terms in (side + 2, 3, side)
    )
    return _Transforms(*(m.astype(FLOAT32, "C") for m in (np.linalg.inv(tile).T, np.kron(kernel, kernel), block.T)))


def _blocks(sizes: Shape, side: int) -> list[int]:
    return [-(-size // side) for size in sizes]


@functools.lru_cache(maxsize=256)
def best_side(batch: int, w_shape: Shape, axes: Axes) -> int:
    """The side of the block that is fastest, or 0 for the direct sum."""
    plain = all(a.kernel == 3 and a.stride == a.dilation == 1 and min(a.before, a.after) >= 0 for a in axes)
    if len(axes) != 2 or not plain or not all(w_shape):
        return 0
    # Fetching the weights takes as long as 25 more positions.
    costs: dict[int, float] = {0: 9 * (25 + batch * math.prod(window_counts(axes)))}
    filters_as_tiles = 18 if blas.skips_packing() else 35
    for side in _POINTS:
        tiles = batch * math.prod(_blocks(window_counts(axes), side))
        # Each side of a tile takes as long as 35 more channels.
        costs[side] = (side + 2) ** 2 * (filters_as_tiles + tiles * (1 + 35 / w_shape[0] + 35 / w_shape[1]))
    return min(costs, key=costs.__getitem__)


def allowed(w: Array) -> bool:
    """Only stored weights are both read-only and the owners of their memory."""
    return w.dtype == FLOAT32 and w.base is None and not w.flags.writeable


def scratch(batch: int, w_shape: Shape, axes: Axes, side: int) -> int:
    """The elements that one piece holds at most."""
    down, across = _blocks(tuple(max(axis.size, axis.windows) for axis in axes), side)
    tiles, channels = min(batch * down * across, max(_TILES_AT_ONCE, across)), max(w_shape[:2])
    return (side + 2) ** 2 * (3 * tiles * channels + _FILTERS_AT_ONCE * channels + _GAP)


def _overlapping(x: Array, axis: int, side: int) -> Array:
    """`axis` of a contiguous array cut into tiles, as two axes."""
    shape, strides = list(x.shape), list(x.strides)
    shape[axis : axis + 1] = (shape[axis] - 2) // side, side + 2
    strides.insert(axis, side * strides[axis])
    return np.ndarray(shape, x.dtype, x, 0, strides)


def _region(x: Array, top: int, left: int, height: int, width: int) -> Array:
    """A part of channels-last `x`, with zeros where it lies outside."""
    region = np.zeros((len(x), height, width, x.shape[-1]), FLOAT32)
    inside = x[:, max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
    region[:, max(-top, 0) :, max(-left, 0) :][:, : inside.shape[1], : inside.shape[2]] = inside
    return region


def _evaluated(region: Array, side: int) -> Array:
    """The tiles at each pair of points, as (point, point, batch, down, across, channel)."""
    transform = _transforms(side).tile
    rows = transform @ _overlapping(region.reshape(*region.shape[:2], -1), 1, side)
    columns = _overlapping(rows.reshape(*rows.shape[:3], *region.shape[2:]), 3, side)
    batch, down, points, across, _, channels = columns.shape
    tiles = np.empty((points, points, batch, down, across, channels), FLOAT32)
    np.matmul(transform, columns, out=tiles.transpose(2, 3, 0, 4, 1, 5))
    return tiles


def _multiplied(tiles: Array, w: Array, side: int, transposed: bool) -> Array:
    """The tiles times the filters, which are transformed a few at a time."""
    transform = np.asfortranarray(_transforms(side).filter[:, :: -1 if transposed else 1])
    taps = w.reshape(*w.shape[:2], 9).transpose((0, 2, 1) if transposed else (1, 2, 0))
    channels, _, filters = taps.shape
    values = tiles.reshape(len(transform), -1, channels)
    points, count, _ = values.shape
    products = np.empty((points, count, filters), FLOAT32)
    step = min(_FILTERS_AT_ONCE, filters)
    parts = even_slices(count, -(-count * channels * step // blas.UNPACKED) if blas.skips_packing() else 1)

    def multiply(starts: Iterator[int]) -> None:
        buffer = np.empty((points, channels * step + _GAP), FLOAT32)[:, _GAP:].reshape(points, channels, step)
        for start in starts:
            checkpoint()
            some, evaluated = slice(start, start + step), buffer[..., : filters - start]
            np.matmul(transform, taps[..., some], out=evaluated.swapaxes(0, 1))
            for part in parts:
                np.matmul(values[:, part], evaluated, out=products[:, part, some])

    divide(multiply, range(0, filters, step), threads_for(2 * values.size * filters))
    return products.reshape(*tiles.shape[:-1], filters)


def _interpolate(products: Array, side: int, out: Array) -> None:
    transform = _transforms(side).block
    by_column = products.reshape(*products.shape[:2], -1).swapaxes(0, 1)
    rows = (transform @ by_column).reshape(len(products), side, *products.shape[2:])
    np.matmul(transform, rows.transpose(2, 3, 1, 4, 0, 5), out=out.reshape(*out.shape[:3], -1, side, rows.shape[-1]))


def convolve(
    x: Array, w: Array, bias: Array | None, axes: Axes, side: int, transposed: bool, threads: int
) -> Array | None:
    """The convolution or its adjoint in x. None if it is not finite, as an infinity here spoils its whole tile."""
    vertical, horizontal = (axis.mirrored() if transposed else axis for axis in axes)
    down, across = _blocks((vertical.windows, horizontal.windows), side)
    image, filters = x.transpose(0, 2, 3, 1), w.shape[int(transposed)]
    y = np.empty((len(x), down, side, across * side * filters), FLOAT32)
    biases = None if bias is None else bias[None].repeat(side * across, 0).ravel()
    squares = []

    def fill(cut: Index) -> None:
        images, rows = (slice(cut[0], cut[0] + 1), cut[1]) if len(cut) == 2 else (cut[0], slice(0, down))
        out, top = y[images, rows], side * rows.start - vertical.before
        region = _region(image[images], top, -horizontal.before, side * out.shape[1] + 2, side * across + 2)
        _interpolate(_multiplied(_evaluated(region, side), w, side, transposed), side, out)
        if biases is not None:
            stretch(np.add, out, biases, out)
        squares.append(np.vdot(out, out))

    # Each piece transforms all the filters, so with few tiles the threads divide the filters instead.
    share = -(-len(x) * down // threads) if len(x) * down * across > filters else len(x) * down
    for_each(fill, cuts((len(x), down), max(min(_TILES_AT_ONCE // across, share), 1)), threads)
    if not all(map(math.isfinite, squares)):
        return None
    cropped = y.reshape(len(x), down * side, -1, filters)[:, : vertical.windows, : horizontal.windows]
    return np.ascontiguousarray(cropped).transpose(0, 3, 1, 2)

"""Winograd's F(4×4, 3×3) convolution, which needs a quarter of the multiplications.

A 6×6 tile and the filter are evaluated as polynomials at six points on each axis, multiplied there, and interpolated
back. That rounds three to five times as coarsely as the direct sum, and relative to the whole tile. So it serves only
a model's stored float32 weights, and a convolution sent in a request always gets the direct sum.
"""

import functools
import math

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ops import Array, Shape, checkpoint
from ops.blocks import _cuts as cuts
from ops.library.convolution.window import Axes, window_counts
from opserve.dtypes import FLOAT32

# With infinity as the sixth. These round half as coarsely as the usual 0, ±1 and ±2.
_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
_STEP, _TILE = 4, 6
_TILES_AT_ONCE = 256
_FILTER_PAIRS_AT_ONCE = 1 << 14


@functools.cache
def _transforms() -> tuple[Array, Array, Array]:
    """For one axis of a tile, for both axes of a filter, and for one axis of the result."""

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    tile, kernel, result = np.linalg.inv(evaluation(_TILE)).T, evaluation(3), evaluation(_STEP).T
    return tile.astype(FLOAT32, "C"), np.kron(kernel, kernel).astype(FLOAT32), result.astype(FLOAT32, "C")


def _tiles(sizes: Shape) -> list[int]:
    return [-(-size // _STEP) for size in sizes]


def pays(batch: int, w_shape: Shape, axes: Axes) -> bool:
    """Whether it applies and is faster. The constants price the transforms, in tiles and in channels."""
    plain = all(a.kernel == 3 and a.stride == a.dilation == 1 and min(a.before, a.after) >= 0 for a in axes)
    if len(axes) != 2 or not plain or not all(w_shape):
        return False
    tiles = batch * math.prod(_tiles(window_counts(axes)))
    cost = _TILE**2 * (35 + tiles * (1 + 35 / w_shape[0] + 35 / w_shape[1]))
    return cost < 9 * batch * math.prod(window_counts(axes))


def allowed(w: Array) -> bool:
    """Only stored weights are both read-only and the owners of their memory."""
    return w.dtype == FLOAT32 and w.base is None and not w.flags.writeable


def scratch(batch: int, w_shape: Shape, axes: Axes) -> int:
    """The elements that one piece holds at most."""
    down, across = _tiles(tuple(max(axis.size, axis.windows) for axis in axes))
    tiles, channels = min(batch * down * across, max(_TILES_AT_ONCE, across)), max(w_shape[:2])
    return 3 * _TILE**2 * tiles * channels + 45 * min(max(_FILTER_PAIRS_AT_ONCE, channels), channels**2)


def _overlapping(x: Array, axis: int) -> Array:
    """`axis` cut into tiles, as two axes."""
    shape, strides = list(x.shape), list(x.strides)
    shape[axis : axis + 1] = (shape[axis] - 2) // _STEP, _TILE
    strides.insert(axis, _STEP * strides[axis])
    return as_strided(x, shape, strides)


def _evaluated(x: Array, top: int, left: int, down: int, across: int) -> Array:
    """The tiles of channels-last `x` from a corner that may lie outside it, as (6, 6, batch, down, across, channel)."""
    transform = _transforms()[0]
    batch, channels = len(x), x.shape[-1]
    padded = np.zeros((batch, _STEP * down + 2, _STEP * across + 2, channels), FLOAT32)
    inside = x[:, max(top, 0) : max(top + padded.shape[1], 0), : max(left + padded.shape[2], 0)]
    padded[:, max(-top, 0) :, -left:][:, : inside.shape[1], : inside.shape[2]] = inside
    rows = transform @ _overlapping(padded.reshape(*padded.shape[:2], -1), 1)
    tiles = np.empty((_TILE, _TILE, batch, down, across, channels), FLOAT32)
    columns = _overlapping(rows.reshape(batch, down, _TILE, -1, channels), 3)
    np.matmul(transform, columns, out=tiles.transpose(2, 3, 0, 4, 1, 5))
    return tiles


def _multiplied(tiles: Array, w: Array, transposed: bool) -> Array:
    """At each of the 36 points, the tiles times the filters. Those are transformed a few at a time, and never kept."""
    transform = _transforms()[1][:, ::-1].copy() if transposed else _transforms()[1]
    filters, channels = w.shape[int(transposed)], tiles.shape[-1]
    values = tiles.reshape(_TILE**2, -1, channels)
    products = np.empty((*values.shape[:2], filters), FLOAT32)
    step = max(_FILTER_PAIRS_AT_ONCE // channels, 1)
    for start in range(0, filters, step):
        checkpoint()
        some = w[:, start : start + step] if transposed else w[start : start + step]
        evaluated = (transform @ some.reshape(*some.shape[:2], 9).mT).swapaxes(0, 1)
        np.matmul(values, evaluated if transposed else evaluated.mT, out=products[..., start : start + step])
    return products.reshape(*tiles.shape[:-1], filters)


def _interpolate(products: Array, out: Array) -> None:
    transform = _transforms()[2]
    _, _, batch, down, across, filters = products.shape
    rows = (transform @ products.reshape(_TILE, -1)).reshape(_STEP, *products.shape[1:])
    np.matmul(transform, rows.transpose(2, 3, 0, 4, 1, 5), out=out.reshape(batch, down, _STEP, across, _STEP, filters))


def convolve(x: Array, w: Array, bias: Array | None, axes: Axes, transposed: bool = False) -> Array | None:
    """The convolution or its adjoint in x. None if it is not finite, as an infinity here spoils its whole tile."""
    height, width = (axis.size if transposed else axis.windows for axis in axes)
    top, left = (axis.before - 2 if transposed else -axis.before for axis in axes)
    down, across = _tiles((height, width))
    image = np.moveaxis(x, 1, -1)[:, :, max(left, 0) :]
    y = np.empty((len(x), down, _STEP, _STEP * across, w.shape[int(transposed)]), FLOAT32)
    for cut in cuts((len(x), down), max(_TILES_AT_ONCE // across, 1)):
        images, rows = (slice(cut[0], cut[0] + 1), cut[1]) if len(cut) == 2 else (cut[0], slice(0, down))
        out = y[images, rows]
        corner = top + _STEP * rows.start, min(left, 0)
        _interpolate(_multiplied(_evaluated(image[images], *corner, out.shape[1], across), w, transposed), out)
        if bias is not None:
            lines = out.reshape(-1, out[0, 0, 0].size)
            lines += np.tile(bias, _STEP * across)
        if not np.isfinite(np.vdot(out, out)):
            return None
    return np.moveaxis(np.ascontiguousarray(y.reshape(len(x), -1, *y.shape[3:])[:, :height, :width]), -1, 1)

"""Winograd's 3×3 convolution, which makes a 2×2 block of results with 16 multiplications in place of 36.

Each 4×4 tile of the image and each filter is transformed into 16 numbers, called points. At each point a matrix product
sums over the channels, and the 16 sums are transformed back into the block.

With 2×2 blocks, no result depends on a cell outside its own window. Larger blocks would save more multiplications, but
they add in the tile's other cells and subtract them again, so a huge or NaN cell would spoil its neighbours' results.
"""

import math

import numpy as np

from ops import Array, Shape, Values, checkpoint
from ops.formula import fused
from ops.library.convolution.window import (
    Index,
    Window,
    channels_first,
    channels_last,
    new_image,
    padded,
    stays_planar,
    window_counts,
)
from ops.runtime import blas
from ops.runtime.acts import copy_of, do
from ops.runtime.layout import cuts, empty
from ops.runtime.parallel import even_slices, for_each, threads_for
from opserve.dtypes import FLOAT32

_POINTS = 16
_FILTER_TO_POINTS = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], FLOAT32)
_FEWEST_CHANNELS = 16
_FEWEST_PRODUCTS = 8_000_000
# The image is processed in pieces, each with about this many elements of transformed tiles and products.
_PIECE = 1 << 21
_TILES_FOR_FULL_SPEED = 128
# The output channels in one panel, which is a block of columns of the packed filters.
_PANEL = 64
# Padding between the points' matrices. If they lay a power of 2 apart, they would evict each other from the cache.
_GAP = 16


def _blocks(sizes: Shape) -> Shape:
    return tuple(-(-size // 2) for size in sizes)


def pays(batch: int, w_shape: Shape, axes: Window) -> bool:
    """Whether the method applies, and is faster than the direct sum."""
    plain = all(a.kernel == 3 and a.stride == a.dilation == 1 and 0 <= a.before <= 2 >= a.after >= 0 for a in axes)
    positions, tiles = (batch * math.prod(sizes) for sizes in (window_counts(axes), _blocks(window_counts(axes))))
    large = min(w_shape[:2]) >= _FEWEST_CHANNELS and positions * math.prod(w_shape) >= _FEWEST_PRODUCTS
    # Compare 16 products with a row for each tile against 9 with a row for each position. Reading a product's weights
    # from memory costs about as much as 10 more rows.
    return len(axes) == 2 and plain and large and _POINTS * (tiles + 10) < 9 * (positions + 10)


def _tiles_at_once(w_shape: Shape) -> int:
    return max(_PIECE // (_POINTS * sum(w_shape[:2])), _TILES_FOR_FULL_SPEED)


def scratch(batch: int, w_shape: Shape, axes: Window) -> int:
    """An upper bound on the temporary elements that one piece of the image needs."""
    down, across = _blocks(tuple(max(axis.size, axis.windows) + 2 for axis in axes))
    tiles = min(max(_tiles_at_once(w_shape), across) + across, batch * down * across)
    return 2 * _POINTS * (tiles + _GAP) * sum(w_shape[:2])


def pack(w: Array, transposed: bool) -> Array:
    """The filters as (point, panel, input channel, output channel of the panel)."""
    taps = w[..., ::-1, ::-1].transpose(2, 3, 0, 1) if transposed else w.transpose(2, 3, 1, 0)
    inputs, outputs = taps.shape[2:]
    # If BLAS multiplies small matrices without copying them, a narrow panel can stay in the cache for all the tiles.
    width = _PANEL if blas.skips_packing() and outputs % _PANEL == 0 else outputs
    panels = taps.reshape(3, 3, inputs, -1, width).swapaxes(2, 3).reshape(9, -1)
    points = np.matmul(
        np.kron(_FILTER_TO_POINTS, _FILTER_TO_POINTS), panels, out=empty((_POINTS, w.size // 9), FLOAT32)
    )
    return np.reshape(points, (_POINTS, -1, inputs, width))


@fused
def _to_points(a: Values, b: Values, c: Values, d: Values) -> Values:
    """The input transform along one axis: four neighbouring cells give four points."""
    return a - c, b + c, c - b, d - b


@fused
def _to_block(*points: Values) -> Values:
    """The output transform: 16 points, row by row, give the 2×2 block, column by column."""

    def along_one_axis(a: Values, b: Values, c: Values, d: Values) -> Values:
        return a + b + c, b - c + d

    left, right = zip(*[along_one_axis(*points[start : start + 4]) for start in range(0, _POINTS, 4)], strict=True)
    return *along_one_axis(*left), *along_one_axis(*right)


def _at_points(points: int, shape: Shape, planar: bool) -> Array:
    """An empty array of (point, image, down, across, channel)."""
    if not planar:
        return empty((points, math.prod(shape) + _GAP), FLOAT32)[:, _GAP:].reshape(points, *shape)
    planes = empty((points, shape[-1] + 1, math.prod(shape[:-1]) + _GAP), FLOAT32)[:, 1:, _GAP:]
    return channels_last(planes.reshape(points, shape[-1], *shape[:-1]))


def _transformed(region: Array, planar: bool) -> Array:
    """Transform each 4×4 tile of a padded part of the image, first down its columns and then along its rows."""
    images, height, width, channels = region.shape
    rows = _at_points(4, (images, height // 2 - 1, width, channels), planar)
    _to_points(*[region[:, k : height - 2 + k : 2] for k in range(4)], out=list(rows))
    tiles = _at_points(_POINTS, (images, height // 2 - 1, width // 2 - 1, channels), planar)
    _to_points(*[rows[..., k : width - 2 + k : 2, :] for k in range(4)], out=[tiles[k::4] for k in range(4)])
    return tiles


def _multiplied(tiles: Array, filters: Array, planar: bool) -> Array:
    _, panels, inputs, width = filters.shape
    products = _at_points(_POINTS, (*tiles.shape[1:-1], panels * width), planar)
    rows, out = tiles.reshape(_POINTS, 1, -1, inputs), products.reshape(_POINTS, -1, panels, width).swapaxes(1, 2)
    threads = threads_for(2 * products.size * inputs)
    count = rows.shape[2]
    parts = even_slices(count, -(-count * inputs * width // blas.UNPACKED) if blas.skips_packing() else 1)

    def multiply(points: slice) -> None:
        for part in parts:
            do(np.matmul, rows[points, :, part], filters[points], out[points, :, part])

    for_each(multiply, even_slices(_POINTS, threads), threads)
    return products


def convolve(x: Array, filters: Array, axes: Window, threads: int) -> Array:
    """Convolve with `filters` from `pack`. The transforms subtract, so a window that holds an infinity may give NaN."""
    (height, width), outputs = window_counts(axes), filters.shape[1] * filters.shape[3]
    down, across = _blocks((height, width))
    image, planar = channels_last(x), stays_planar(x)
    y = new_image((len(x), 2 * down, 2 * across, outputs), FLOAT32, planar)

    def fill(cut: Index) -> None:
        checkpoint()
        images, band = cut if len(cut) == 2 else (*cut, slice(0, down))
        out = y[images, 2 * band.start : 2 * band.stop]
        rows, columns = out.shape[1:3]
        vertical = axes[0]._replace(before=axes[0].before - 2 * band.start, windows=rows)
        region = padded(image[images], (vertical, axes[1]._replace(windows=columns)), planar)
        products = _multiplied(_transformed(region, planar), filters, planar)
        _to_block(*products, out=[out[:, i::2, j::2] for j in range(2) for i in range(2)])

    # Every piece reads all the filters, so splitting a few tiles among threads would not pay. The threads then share
    # the 16 products of one piece instead.
    tiles = len(x) * down * across
    count = max(-(-tiles // _tiles_at_once((outputs, x.shape[1]))), threads if tiles > outputs else 1)
    for_each(fill, cuts((len(x), down), -(-len(x) * down // count), keepdims=True), threads)
    return channels_first(copy_of(y[:, :height, :width], "K") if height % 2 or width % 2 else y)

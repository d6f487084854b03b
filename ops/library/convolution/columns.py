"""Convolution and its two adjoints as matrix products with the unfolded windows, a piece at a time.

Inside this file a tensor's axes are (group, batch, *spatial, channel), and the windows' axes are those followed by the
kernel's. The order in memory is chosen apart from that, so that copies move long runs.
"""

import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from ops import Array, Shape, checkpoint
from ops.core.methods import Packer
from ops.library.convolution.window import (
    FEW_CHANNELS,
    Axes,
    Axis,
    Index,
    added,
    channels_first,
    channels_last,
    is_pointwise,
    new_image,
    overlap,
    padded,
    stays_planar,
    window_counts,
    window_view,
)
from ops.library.linalg.multiplying import multiply_into
from ops.runtime.layout import allocate, cuts
from ops.runtime.parallel import divide
from opserve.dtypes import FLOAT64

_PIECE = 1 << 19
_ROWS_FOR_FULL_SPEED = 512
_SMALL_MATRIX = 1 << 18
_TERMS = 1024
"""The most positions that one product sums in the input's precision."""


def piece_size(w_shape: Shape) -> int:
    """How many elements are unfolded at once: what the cache holds, or enough to pay for reading large weights."""
    return max(_PIECE, min(2 * w_shape[0], _ROWS_FOR_FULL_SPEED) * math.prod(w_shape[1:]))


def _split(x: Array, group: int) -> Array:
    return x.reshape(len(x), group, x.shape[1] // group, *x.shape[2:]).transpose(1, 0, *range(3, x.ndim + 1), 2)


def _joined(x: Array) -> Array:
    group, batch, *spatial, channels = x.shape
    return x.transpose(1, 0, -1, *range(2, x.ndim - 1)).reshape(batch, group * channels, *spatial)


def _matrices(w: Array, group: int, channels_inmost: bool, flipped: bool = False) -> Array:
    """The filters as (group, filter, depth). Convolving with `flipped` ones transposes a convolution of stride 1."""
    filters = w.reshape(group, -1, *w.shape[1:])
    if flipped:
        filters = np.flip(filters, tuple(range(3, filters.ndim))).swapaxes(1, 2)
    cells = filters.transpose(0, 1, *range(3, filters.ndim), 2) if channels_inmost else filters
    return np.ascontiguousarray(cells).reshape(*cells.shape[:2], -1)


def _by_depth(w: Array, group: int, channels_inmost: bool, flipped: bool) -> Array:
    """As (group, depth, filter), which is how BLAS reads a small factor fastest."""
    return np.ascontiguousarray(_matrices(w, group, channels_inmost, flipped).mT)


def _product(left: Array, right: Array, out: Array) -> None:
    # matmul leaves BLAS for a slow loop when a vector is broadcast, or there is nothing to sum.
    left = left.copy() if 0 in left.strides[1:] else left
    if left.shape[-1] == 1:
        np.multiply(left, right, out=out)
    else:
        multiply_into(out, left, right)


class Unfolding:
    """The layout of one convolution's windows. `source` is the tensor that arrives, on either side of it."""

    def __init__(self, source: Array, w_shape: Shape, axes: Axes, group: int, is_stored: bool = False) -> None:
        self.axes, self.group, self.rank = axes, group, len(axes)
        self.positions = (group, len(source), *window_counts(axes))
        self.cell = w_shape[1:]
        self.depth = math.prod(self.cell)
        self.rows = piece_size(w_shape) // self.depth
        self.pointwise = is_pointwise(axes)
        self.planar = w_shape[1] < FEW_CHANNELS or stays_planar(source)
        # Whole runs of channels unfold fastest, but the weights must then be reordered to match.
        self.channels_inmost = not self.planar and (is_stored or math.prod(self.positions) > 2 * w_shape[0])

    def weights_of(self, matrix: Array) -> Array:
        if self.channels_inmost:
            return np.moveaxis(matrix.reshape(-1, *self.cell[1:], self.cell[0]), -1, 1)
        return matrix.reshape(-1, *self.cell)

    def zeros(self, sizes: Shape, like: Array) -> Array:
        image = new_image((*self.positions[:2], *sizes, self.cell[0]), like.dtype, self.planar)
        image[...] = 0
        return image

    def windows(self, x: Array) -> Array:
        image = _split(x, self.group)
        return window_view(image if self.pointwise else padded(image, self.axes, self.planar), self.axes)

    def indices(self, threads: int = 1) -> list[Index]:
        """Of the pieces. Each thread gets one, unless that leaves too few rows to pay for reading the weights."""
        share = max(-(-math.prod(self.positions) // threads), _ROWS_FOR_FULL_SPEED // 2)
        return cuts(self.positions, min(self.rows, share), keepdims=True)

    def pieces(self, windows: Array, indices: Iterable[Index]) -> Iterator[tuple[Index, Array, Array]]:
        """Each piece's index, and a buffer for it seen both as windows and as (group, position, depth)."""
        places, channel = range(1, self.rank + 2), self.rank + 2
        taps = range(channel + 1, windows.ndim)
        cell = [*taps, channel] if self.channels_inmost else [channel, *taps]
        shape: Shape = ()
        for index in indices:
            checkpoint()
            if windows[index].shape != shape:
                shape = windows[index].shape
                buffer = allocate(shape, windows.dtype, [0, *cell, *places] if self.planar else [0, *places, *cell])
                matrix = buffer.transpose(0, *places, *cell).reshape(shape[0], -1, self.depth)
            yield index, buffer, matrix

    def disjoint_parts(self, piece: Array) -> Iterator[Index]:
        """Parts of a piece in which no cell of the image occurs twice: its taps, or its windows if they are fewer."""
        counts, kernel = piece.shape[2 : self.rank + 2], self.cell[1:]
        lead, looped = ((...,), kernel) if math.prod(kernel) <= math.prod(counts) else ((slice(None),) * 2, counts)
        return ((*lead, *at) for at in itertools.product(*map(range, looped)))

    def unfold(self, windows: Array, indices: Iterable[Index]) -> Iterator[tuple[Index, Array]]:
        for index, buffer, matrix in self.pieces(windows, indices):
            piece = windows[index]
            if self.pointwise:
                yield index, piece.reshape(matrix.shape)
                continue
            for part in [(...,)] if self.planar or self.channels_inmost else self.disjoint_parts(piece):
                buffer[part] = piece[part]
            yield index, matrix


def _rows(piece: Array) -> Array:
    return piece.reshape(len(piece), -1, piece.shape[-1])


def mix_channels(x: Array, w: Array, packed: Packer, transposed: bool) -> Array:
    """A convolution with windows of one cell, or its transpose. There is nothing to unfold."""
    weights: Array = w.reshape(len(w), -1)
    image = channels_last(x)
    if not transposed:
        weights = (
            packed(_by_depth, w, 1, False, False)[0] if packed.is_stored and w.size <= _SMALL_MATRIX else weights.T
        )
    y = new_image((*image.shape[:-1], weights.shape[1]), x.dtype, planar := stays_planar(x))
    images = (len(x),) if planar else ()
    _product(image.reshape(*images, -1, x.shape[1]), weights, y.reshape(*images, -1, y.shape[-1]))
    return channels_first(y)


def convolve(x: Array, w: Array, packed: Packer, axes: Axes, group: int, threads: int, flipped: bool = False) -> Array:
    filters = group * w.shape[1] if flipped else len(w)
    unfolding = Unfolding(x, (filters, x.shape[1] // group, *w.shape[2:]), axes, group, packed.is_stored)
    form = (group, unfolding.channels_inmost, flipped)
    weights = packed(_by_depth, w, *form) if packed.is_stored else _matrices(w, *form).mT
    batch, counts = len(x), window_counts(axes)
    y = channels_first(new_image((batch, *counts, filters), x.dtype, planar=False))
    if stays_planar(x) or (unfolding.planar and filters < FEW_CHANNELS * group):
        y = np.empty((filters, batch, *counts), x.dtype).swapaxes(0, 1)
    windows, features = unfolding.windows(x), _split(y, group)

    def fill(indices: Iterator[Index]) -> None:
        for index, matrix in unfolding.unfold(windows, indices):
            _product(matrix, weights[index[0]], _rows(features[index]))

    divide(fill, unfolding.indices(threads), threads)
    return y


def _rounds(indices: list[Index], first: Axis, threads: int) -> list[list[list[Index]]]:
    """The pieces in rounds of runs, such that no two runs of one round touch the same cell."""
    images = [list(run) for _, run in itertools.groupby(indices, lambda index: index[:2])]
    if len(images) < threads and len(indices[0]) == 3:
        band = indices[0][2]
        if band.stop * first.stride >= (first.kernel - 1) * first.dilation:
            # A band of rows then overlaps only its two neighbours.
            return [[[index] for run in images for index in run[parity::2]] for parity in (0, 1)]
    return [images]


def spread(y: Array, w: Array, packed: Packer, axes: Axes, group: int, threads: int) -> Array:
    """The adjoint of `convolve` in x: each element of `y` adds its filter to its window."""
    unfolding = Unfolding(y, w.shape, axes, group, packed.is_stored)
    weights = packed(_matrices, w, group, True) if unfolding.channels_inmost else _matrices(w, group, False)
    features, (inner, outer, borders) = _split(y, group), overlap(axes)
    x = unfolding.zeros(tuple(axis.size for axis in axes), y)
    canvas = unfolding.zeros(tuple(axis.extent for axis in axes), y) if borders else x[inner]
    windows = window_view(canvas, axes)
    overlapping = any((axis.kernel - 1) * axis.dilation >= axis.stride and axis.windows > 1 for axis in axes)

    def add(runs: Iterator[list[Index]]) -> None:
        for index, buffer, matrix in unfolding.pieces(windows, itertools.chain.from_iterable(runs)):
            _product(_rows(features[index]), weights[index[0]], matrix)
            piece = windows[index]
            if not overlapping:
                piece[...] = buffer
                continue
            for part in unfolding.disjoint_parts(piece):
                added(piece[part], buffer[part], out=piece[part])

    for runs in _rounds(unfolding.indices(min(threads, group * len(y))), axes[0], threads):
        divide(add, runs, threads)
    if borders:
        x[inner] = canvas[outer]
    return _joined(x)


def correlate(x: Array, y: Array, w_shape: Shape, axes: Axes, group: int) -> Array:
    """The adjoint of `convolve` in w."""
    unfolding = Unfolding(x, w_shape, axes, group)
    features = _split(y, group)
    long_sum = math.prod(unfolding.positions[1:]) > 16 * min(unfolding.rows, _TERMS)
    total = np.zeros((group, w_shape[0] // group, unfolding.depth), FLOAT64 if long_sum else x.dtype)
    for index, matrix in unfolding.unfold(unfolding.windows(x), unfolding.indices()):
        rows = _rows(features[index])
        for start in range(0, rows.shape[1], _TERMS):
            total[index[0]] += rows[:, start : start + _TERMS].mT @ matrix[:, start : start + _TERMS]
    return unfolding.weights_of(total)

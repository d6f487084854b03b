"""Convolution and its two adjoints as matrix products with the unfolded windows, a piece at a time.

Inside this file a tensor's axes are (group, batch, *spatial, channel), and the windows' axes are those followed by the
kernel's. The order in memory is chosen apart from that, so that copies move long runs.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ops import Array, Shape, Spec, checkpoint
from ops.core.methods import Packer
from ops.library.convolution.window import (
    FEW_CHANNELS,
    Axis,
    Index,
    Window,
    added,
    channels_first,
    channels_last,
    copied,
    is_pointwise,
    new_image,
    padded,
    stays_planar,
    window_counts,
    window_view,
)
from ops.library.linalg.multiplying import multiply_into
from ops.library.linalg.panels import by_panels
from ops.runtime.acts import assign, contiguous, copy_of, do, reshape
from ops.runtime.layout import aligned, allocate, cuts, empty, zeros
from ops.runtime.parallel import divide
from opserve.dtypes import FLOAT64

_PIECE = 1 << 19
_ROWS_FOR_FULL_SPEED = 512
_SMALL_MATRIX = 1 << 17
_TERMS = 1024
"""The most positions that one product sums in the input's precision."""


def piece_size(w_shape: Shape) -> int:
    """How many elements are unfolded at once: what the cache holds, or enough to pay for reading large weights."""
    return max(_PIECE, min(2 * w_shape[0], _ROWS_FOR_FULL_SPEED) * math.prod(w_shape[1:]))


def _split(x: Array, group: int) -> Array:
    return x.reshape(len(x), group, x.shape[1] // group, *x.shape[2:]).transpose(1, 0, *range(3, x.ndim + 1), 2)


def _joined(x: Array) -> Array:
    group, batch, *spatial, channels = x.shape
    return reshape(x.transpose(1, 0, -1, *range(2, x.ndim - 1)), batch, group * channels, *spatial)


def _matrices(w: Array, group: int, channels_inmost: bool, flipped: bool = False) -> Array:
    """The filters as (group, filter, depth). Convolving with `flipped` ones transposes a convolution of stride 1."""
    filters = w.reshape(group, -1, *w.shape[1:])
    if flipped:
        filters = np.flip(filters, tuple(range(3, filters.ndim))).swapaxes(1, 2)
    cells = filters.transpose(0, 1, *range(3, filters.ndim), 2) if channels_inmost else filters
    return contiguous(cells).reshape(*cells.shape[:2], -1)


def _by_depth(w: Array, group: int, channels_inmost: bool, flipped: bool) -> Array:
    """As (group, depth, filter), which is how BLAS reads a small factor fastest."""
    return aligned(_matrices(w, group, channels_inmost, flipped).mT)


def _product(left: Array, right: Array, out: Array) -> None:
    # matmul leaves BLAS for a slow loop when a vector is broadcast, or there is nothing to sum.
    left = copy_of(left) if 0 in left.strides[1:] else left
    if left.shape[-1] == 1:
        do(np.multiply, left, right, out)
    else:
        multiply_into(out, left, right)


class Unfolding:
    """The layout of one convolution's windows. `source` is the tensor that arrives, on either side of it."""

    def __init__(
        self, source: Array, w_shape: Shape, axes: Window, group: int, is_stored: bool = False, planar: bool = False
    ) -> None:
        self.axes, self.group, self.rank = axes, group, len(axes)
        self.positions = (group, len(source), *window_counts(axes))
        self.cell = w_shape[1:]
        self.depth = math.prod(self.cell)
        self.rows = piece_size(w_shape) // self.depth
        self.pointwise = is_pointwise(axes)
        self.planar = planar or w_shape[1] < FEW_CHANNELS or stays_planar(source)
        # Whole runs of channels unfold fastest, but the weights must then be reordered to match.
        self.channels_inmost = not self.planar and (is_stored or math.prod(self.positions) > 2 * w_shape[0])

    def weights_of(self, matrix: Array) -> Array:
        if self.channels_inmost:
            return np.moveaxis(matrix.reshape(-1, *self.cell[1:], self.cell[0]), -1, 1)
        return matrix.reshape(-1, *self.cell)

    def zeros(self, sizes: Shape, like: Array) -> Array:
        image = new_image((*self.positions[:2], *sizes, self.cell[0]), like.dtype, self.planar)
        assign(image, 0)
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
                yield index, reshape(piece, *matrix.shape)
                continue
            if self.planar:
                copied(piece, out=buffer)
            else:
                for part in [(...,)] if self.channels_inmost else self.disjoint_parts(piece):
                    assign(buffer[part], piece[part])
            yield index, matrix


def _rows(piece: Array) -> Array:
    return reshape(piece, len(piece), -1, piece.shape[-1])


def _multiplier(
    w: Array, packed: Packer, unfolding: Unfolding, to_features: bool, flipped: bool = False
) -> Callable[[Array, slice, Array], None]:
    """Writes the product of a piece with the filters of its groups: from windows to features, or back."""
    form = (unfolding.group, unfolding.channels_inmost, flipped)
    is_view = not flipped and (not unfolding.channels_inmost or unfolding.depth == w.shape[1])
    # A weight has one set of panels for each direction, so only one form may be cut into them.
    panel_packer = packed if packed.is_stored and form == (1, True, False) else None

    def matrices() -> Array:
        return _matrices(w, *form) if is_view else np.asarray(packed(_matrices, w, *form))

    @functools.cache
    def factor() -> Array:
        if to_features and packed.is_stored:
            return np.asarray(packed(_by_depth, w, *form))
        return matrices().mT if to_features else matrices()

    def multiply(left: Array, groups: slice, out: Array) -> None:
        if with_panels := by_panels(left, Spec(w.dtype, (len(w), unfolding.depth)), panel_packer, to_features):
            assign(out, with_panels(left, matrices()[0]))
        else:
            _product(left, factor()[groups], out)

    return multiply


def channel_mixer(source: Spec, w_shape: Shape, packed: Packer, transposed: bool) -> Callable[[Array, Array], Array]:
    """A convolution with windows of one cell, or its transpose. There is nothing to unfold."""
    inputs, outputs = w_shape[:2] if transposed else w_shape[1::-1]
    shape = (source.shape[0], *source.shape[2:], outputs)
    rows, matrix = Spec(source.dtype, (*shape[:-1], inputs)), Spec(source.dtype, w_shape[:2])
    with_panels = by_panels(rows, matrix, packed if packed.is_stored else None, not transposed)
    repacks = packed.is_stored and not transposed and matrix.size <= _SMALL_MATRIX

    def mix(x: Array, w: Array) -> Array:
        image, weights, planar = channels_last(x), w.reshape(matrix.shape), stays_planar(x)
        if with_panels and not planar:
            return channels_first(with_panels(image, weights))
        weights = packed(_by_depth, w, 1, False, False)[0] if repacks else weights if transposed else weights.T
        y, images = new_image(shape, x.dtype, planar), shape[:1] if planar else ()
        _product(reshape(image, *images, -1, inputs), weights, y.reshape(*images, -1, outputs))
        return channels_first(y)

    return mix


def convolve(
    x: Array, w: Array, packed: Packer, axes: Window, group: int, threads: int, flipped: bool = False
) -> Array:
    filters = group * w.shape[1] if flipped else len(w)
    unfolding = Unfolding(x, (filters, x.shape[1] // group, *w.shape[2:]), axes, group, packed.is_stored)
    multiply = _multiplier(w, packed, unfolding, to_features=True, flipped=flipped)
    batch, counts = len(x), window_counts(axes)
    y = channels_first(new_image((batch, *counts, filters), x.dtype, planar=False))
    if stays_planar(x) or (unfolding.planar and filters < FEW_CHANNELS * group):
        y = empty((filters, batch, *counts), x.dtype).swapaxes(0, 1)
    windows, features = unfolding.windows(x), _split(y, group)

    def fill(indices: Iterator[Index]) -> None:
        for index, matrix in unfolding.unfold(windows, indices):
            multiply(matrix, index[0], _rows(features[index]))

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


def spreads_in_two_steps(w_shape: Shape, axes: Window, group: int) -> bool:
    """With few channels a tap has little to add, so the number of passes decides the time."""
    *others, last = axes
    return group == 1 and w_shape[1] < FEW_CHANNELS and 1 < last.kernel <= 16 and _windows_overlap(tuple(others))


def _windows_overlap(axes: Window) -> bool:
    return any((axis.kernel - 1) * axis.dilation >= axis.stride and axis.windows > 1 for axis in axes)


def _taps_as_channels(w: Array) -> Array:
    return np.moveaxis(w, -1, 2).reshape(len(w), -1, *w.shape[2:-1], 1)


def spread(y: Array, w: Array, packed: Packer, axes: Window, group: int, threads: int) -> Array:
    """The adjoint of `convolve` in x: each element of `y` adds its filter to its window."""
    if not spreads_in_two_steps(w.shape, axes, group):
        x = _spread(y, w, packed, Unfolding(y, w.shape, axes, group, packed.is_stored), threads)
        return copy_of(x, "K") if any(axis.covered > axis.size for axis in axes) else x
    # The taps of the last axis first stay apart, as channels.
    *others, last = axes
    filters = packed(_taps_as_channels, w)
    first_axes = (*others, Axis(last.windows, 1, 1, 1, 0, 0, last.windows))
    by_tap = _spread(y, filters, Packer(), Unfolding(y, filters.shape, first_axes, 1, planar=True), threads)
    by_tap = by_tap.reshape(len(y), w.shape[1], last.kernel, *by_tap.shape[2:])
    x = zeros((len(y), w.shape[1], *(axis.size for axis in axes)), y.dtype)
    for tap in range(last.kernel):
        windows, cells = last.reach(tap)
        added(x[..., cells], by_tap[:, :, tap, ..., windows], out=x[..., cells])
    return x


def _spread(y: Array, w: Array, packed: Packer, unfolding: Unfolding, threads: int) -> Array:
    axes, group = unfolding.axes, unfolding.group
    multiply = _multiplier(w, packed, unfolding, to_features=False)
    features = _split(y, group)
    before = [max(axis.before, 0) for axis in axes]
    canvas = unfolding.zeros(tuple(axis.covered for axis in axes), y)
    windows = window_view(canvas[:, :, *[slice(max(-axis.before, 0), None) for axis in axes]], axes)

    def add(runs: Iterator[list[Index]]) -> None:
        for index, buffer, matrix in unfolding.pieces(windows, itertools.chain.from_iterable(runs)):
            multiply(_rows(features[index]), index[0], matrix)
            piece = windows[index]
            if not _windows_overlap(axes):
                assign(piece, buffer)
                continue
            for part in unfolding.disjoint_parts(piece):
                added(piece[part], buffer[part], out=piece[part])

    for runs in _rounds(unfolding.indices(min(threads, group * len(y))), axes[0], threads):
        divide(add, runs, threads)
    return _joined(canvas[:, :, *[slice(k, k + axis.size) for k, axis in zip(before, axes, strict=True)]])


def correlate(x: Array, y: Array, w_shape: Shape, axes: Window, group: int) -> Array:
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

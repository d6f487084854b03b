"""Convolutions as a formula over the windows: depthwise ones, and those with tiny filters."""

import math

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ops import Array, Shape, Values, checkpoint
from ops.formula import fused
from ops.library.convolution.window import (
    Axis,
    Window,
    channels_first,
    channels_last,
    is_planar,
    new_image,
    overlap,
    padded,
    phases,
    window_counts,
    window_view,
)
from ops.runtime.acts import assign, fixed
from ops.runtime.layout import aligned, cuts
from opserve.dtypes import FLOAT64

_FEWEST_CHANNELS = 8
_MOST_TAPS = 256
LONGEST_SUM = 4096
"""The most positions that one formula sums."""


def applies(w_shape: Shape, group: int) -> bool:
    few_taps = math.prod(w_shape[2:]) <= _MOST_TAPS and len(w_shape) <= 5
    return w_shape[:2] == (group, 1) and group >= _FEWEST_CHANNELS and few_taps


def pack(w: Array) -> Array:
    """The filters as (channel, *kernel), with the channels of one tap side by side in memory."""
    return aligned(w.reshape(len(w), -1).T).T.reshape(len(w), *w.shape[2:])


@fused
def _weighted_sum(cells: Values, weights: Values, bias: Values, *, rank: int) -> Values:
    return np.sum(cells * weights, tuple(range(-rank, 0)), keepdims=True) + bias


@fused
def _filtered(cells: Values, weights: Values, *, rank: int) -> Values:
    return np.sum(cells * weights, tuple(range(3, 4 + rank)), keepdims=True)


@fused
def _wide_sum_of_products(cells: Values, features: Values, *, places: int) -> Values:
    return np.sum(cells * features, tuple(range(-places - 1, -1)), FLOAT64, keepdims=True)


def _windows(x: Array, axes: Window) -> Array:
    return window_view(padded(channels_last(x), axes, is_planar(x)), axes)


def _joins_rows(x: Array, axes: Window) -> bool:
    """Whether to take each padded plane as one long row, which fills the vectors.

    The windows that wrap from the end of a row to the start of the next are then computed too, and thrown away.
    """
    plain = len(axes) == 2 and all(axis.stride == 1 for axis in axes) and bool(overlap(axes)[2])
    return plain and is_planar(x) and x.shape[1] > 1 and 4 * axes[1].windows < 4 * axes[1].extent < 5 * axes[1].windows


def _joined(x: Array, axes: Window) -> Array:
    """(image, row, column, ...) as (image, place, ...), where the rows lie a padded row apart in memory."""
    length = (axes[0].windows - 1) * axes[1].extent + axes[1].windows
    return as_strided(x, (len(x), length, *x.shape[3:]), (x.strides[0], *x.strides[2:]))


def convolve(x: Array, filters: Array, axes: Window, bias: Array | None = None) -> Array:
    """`filters` is packed."""
    windows, rank = _windows(x, axes), len(axes)
    addend = fixed(np.zeros((), x.dtype)) if bias is None else bias.reshape(-1, *[1] * rank)
    if not _joins_rows(x, axes):
        return channels_first(_weighted_sum(windows, filters, addend, rank=rank).reshape(windows.shape[: x.ndim]))
    y = new_image((len(x), axes[0].windows, axes[1].extent, x.shape[1]), x.dtype, planar=True)[:, :, : axes[1].windows]
    _weighted_sum(_joined(windows, axes), filters, addend, rank=rank, out=_joined(y, axes)[..., None, None])
    return channels_first(y)


def convolve_tiny(x: Array, w: Array, axes: Window, group: int) -> Array:
    """Any convolution, one output channel at a time. That pays only if there are few weights."""
    rank = len(axes)
    windows = window_view(padded(channels_last(x), axes, planar=True), axes)
    cells = windows.transpose(0, *range(rank + 1, windows.ndim), *range(1, rank + 1))
    filters = w.reshape(group, -1, *w.shape[1:], *[1] * rank)
    y = _filtered(cells.reshape(len(x), group, 1, -1, *cells.shape[2:]), filters, rank=rank)
    return y.reshape(len(x), len(w), *window_counts(axes))


def spread(y: Array, filters: Array, axes: Window) -> Array:
    """The adjoint of `convolve` in x. The cells of each phase of the stride gather from `y` with their own taps."""
    if all(axis.stride == 1 for axis in axes):
        return convolve(y, np.flip(filters, tuple(range(1, filters.ndim))), tuple(axis.mirrored() for axis in axes))
    planar, rank, zero = is_planar(y), len(axes), fixed(np.zeros((), y.dtype))
    x = new_image((len(y), *(axis.size for axis in axes), y.shape[1]), y.dtype, planar)
    whole, parts = phases(axes)
    if len(parts) < math.prod(min(axis.stride, axis.size) for axis in axes):
        assign(x, 0)
    features = padded(channels_last(y), whole, planar)
    for cells, taps, skipped, gathering in parts:
        out = x[:, *cells, :, *[None] * rank]
        _weighted_sum(window_view(features[:, *skipped], gathering), filters[:, *taps], zero, rank=rank, out=out)
    return channels_first(x)


def _correlated(windows: Array, features: Array) -> Array:
    """For features of (*places, channel), and windows that have the kernel's axes after those."""
    places, rank = features.ndim - 1, windows.ndim - features.ndim
    cells = windows.transpose(*range(features.ndim, windows.ndim), *range(features.ndim))
    total = np.zeros((*cells.shape[:rank], features.shape[-1]), FLOAT64)
    for cut in cuts(features.shape[:-1], LONGEST_SUM, keepdims=True):
        checkpoint()
        part = cells[*[slice(None)] * rank, *cut]
        total += _wide_sum_of_products(part, features[cut], places=places).reshape(total.shape)
    return np.moveaxis(total, -1, 0)[:, None]


def correlate(x: Array, y: Array, axes: Window) -> Array:
    """The adjoint of `convolve` in w."""
    windows = _windows(x, axes)
    if _joins_rows(x, axes):
        # Zeros silence the windows that wrap, unless those hold an infinity.
        widened = (
            Axis(axis.windows, 1, 1, 1, 0, 0, n)
            for axis, n in zip(axes, (axes[0].windows, axes[1].extent), strict=True)
        )
        features = padded(channels_last(y), tuple(widened), planar=True)
        if np.isfinite(total := _correlated(_joined(windows, axes), _joined(features, axes))).all():
            return total
    return _correlated(windows, channels_last(y))

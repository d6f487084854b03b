"""Convolutions as a formula over the windows: depthwise ones, and those with tiny filters."""

import math

import numpy as np

from ops import Array, Shape, Values, checkpoint
from ops.formula import fused
from ops.library.convolution.window import (
    Axes,
    channels_first,
    channels_last,
    is_planar,
    new_image,
    padded,
    phases,
    window_counts,
    window_view,
)
from ops.runtime.layout import aligned, cuts
from opserve.dtypes import FLOAT64

_FEWEST_CHANNELS = 8
_MOST_TAPS = 256
LONGEST_SUM = 2048
"""The most positions that one formula sums."""


def applies(w_shape: Shape, group: int) -> bool:
    few_taps = math.prod(w_shape[2:]) <= _MOST_TAPS and len(w_shape) <= 5
    return w_shape[:2] == (group, 1) and group >= _FEWEST_CHANNELS and few_taps


def pack(w: Array) -> Array:
    """The filters as (channel, *kernel), with the channels of one tap side by side in memory."""
    return np.moveaxis(aligned(np.moveaxis(w[:, 0], 0, -1)), -1, 0)


@fused
def _weighted_sum(cells: Values, weights: Values, *, rank: int) -> Values:
    return np.sum(cells * weights, tuple(range(-rank, 0)), keepdims=True)


@fused
def _filtered(cells: Values, weights: Values, *, rank: int) -> Values:
    return np.sum(cells * weights, tuple(range(3, 4 + rank)), keepdims=True)


@fused
def _wide_sum_of_products(cells: Values, features: Values, *, rank: int) -> Values:
    return np.sum(cells * features, tuple(range(rank + 1)), FLOAT64, keepdims=True)


def _windows(x: Array, axes: Axes) -> Array:
    return window_view(padded(channels_last(x), axes, is_planar(x)), axes)


def convolve(x: Array, filters: Array, axes: Axes) -> Array:
    """`filters` is packed."""
    y = _weighted_sum(_windows(x, axes), filters, rank=len(axes))
    return channels_first(y.reshape(y.shape[: x.ndim]))


def convolve_tiny(x: Array, w: Array, axes: Axes, group: int) -> Array:
    """Any convolution, one output channel at a time. That pays only if there are few weights."""
    rank = len(axes)
    windows = window_view(padded(channels_last(x), axes, planar=True), axes)
    cells = windows.transpose(0, *range(rank + 1, windows.ndim), *range(1, rank + 1))
    filters = w.reshape(group, -1, *w.shape[1:], *[1] * rank)
    y = _filtered(cells.reshape(len(x), group, 1, -1, *cells.shape[2:]), filters, rank=rank)
    return y.reshape(len(x), len(w), *window_counts(axes))


def spread(y: Array, filters: Array, axes: Axes) -> Array:
    """The adjoint of `convolve` in x. The cells of each phase of the stride gather from `y` with their own taps."""
    planar, rank = is_planar(y), len(axes)
    x = new_image((len(y), *(axis.size for axis in axes), y.shape[1]), y.dtype, planar)
    whole, parts = phases(axes)
    if len(parts) < math.prod(min(axis.stride, axis.size) for axis in axes):
        x[...] = 0
    features = padded(channels_last(y), whole, planar)
    for cells, taps, skipped, gathering in parts:
        out = x[:, *cells, :, *[None] * rank]
        _weighted_sum(window_view(features[:, *skipped], gathering), filters[:, *taps], rank=rank, out=out)
    return channels_first(x)


def correlate(x: Array, y: Array, axes: Axes) -> Array:
    """The adjoint of `convolve` in w."""
    windows, features = _windows(x, axes), channels_last(y)[..., *[None] * len(axes)]
    total = np.zeros(windows.shape[x.ndim - 1 :], FLOAT64)
    for cut in cuts((len(x), *window_counts(axes)), LONGEST_SUM, keepdims=True):
        checkpoint()
        total += _wide_sum_of_products(windows[cut], features[cut], rank=len(axes)).reshape(total.shape)
    return total[:, None]

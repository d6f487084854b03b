"""Convolution with one small filter for each channel. Being no matrix product, it runs along the channels."""

import math

import numpy as np

from ops import Array, Shape, checkpoint
from ops.library.convolution.columns import piece_size
from ops.library.convolution.window import Axes, overlap, window_view
from ops.runtime.layout import cuts
from ops.runtime.parallel import for_each

SLOWDOWN = 16
"""How much longer a flop takes here than in a matrix product."""
_FEWEST_CHANNELS = 8
_MOST_TAPS = 128


def applies(w_shape: Shape, group: int) -> bool:
    few_taps = math.prod(w_shape[2:]) <= _MOST_TAPS and len(w_shape) <= 5
    return w_shape[:2] == (group, 1) and group >= _FEWEST_CHANNELS and few_taps


def _padded_zeros(like: Array, axes: Axes) -> Array:
    return np.zeros((len(like), *(axis.extent for axis in axes), like.shape[1]), like.dtype)


def convolve(x: Array, w: Array, bias: Array | None, axes: Axes, threads: int) -> Array:
    padded, (inner, outer) = _padded_zeros(x, axes), overlap(axes)
    padded[outer] = np.moveaxis(x, 1, -1)[inner]
    windows = window_view(padded, axes)
    # At a stride of 1 a whole row is one run in memory, and meets the filters repeated to its length.
    row = axes[-1]
    repeats = row.windows if row.stride == 1 and row.windows * w.size <= piece_size(w.shape) else 1
    runs = windows.reshape(*windows.shape[: len(axes)], -1, repeats * len(w), *w.shape[2:])
    filters = np.tile(np.ascontiguousarray(np.moveaxis(w[:, 0], 0, -1)), repeats)
    taps = "ijk"[: len(axes)]
    y: Array = np.empty(runs.shape[: len(axes) + 2], x.dtype)
    rows = math.prod(y.shape[:2])
    pieces = cuts(y.shape[:2], -(-rows // threads))
    for_each(lambda at: np.einsum(f"...c{taps},{taps}c->...c", runs[at], filters, out=y[at]), pieces, threads)
    if bias is not None:
        y += np.tile(bias, repeats)
    return np.moveaxis(y.reshape(windows.shape[: y.ndim]), -1, 1)


def spread(y: Array, w: Array, axes: Axes) -> Array:
    """The adjoint of `convolve` in x."""
    padded, (inner, outer) = _padded_zeros(y, axes), overlap(axes)
    windows, features = window_view(padded, axes), np.ascontiguousarray(np.moveaxis(y, 1, -1))
    for tap in np.ndindex(w.shape[2:]):
        checkpoint()
        cells = windows[..., *tap]
        cells += features * w[:, 0][..., *tap].copy()
    x = np.zeros((len(y), *(axis.size for axis in axes), len(w)), y.dtype)
    x[inner] = padded[outer]
    return np.moveaxis(x, -1, 1)

"""Equal windows get equal results, to the last bit.

BLAS rounds a row of a product by where it falls in a tile, and Winograd's method by where it falls in a block. A
MaxPool over a flat region would then pick its winners at random. So each window gets a 64-bit hash of its cells, and
takes the result of the first window of its image that has the same hash.
"""

import math

import numpy as np

from ops import Array, Shape, Values
from ops.formula import fused
from ops.library.convolution import depthwise
from ops.library.convolution.window import Window
from opserve.dtypes import BY_NAME

_UINT64 = BY_NAME["uint64"]
_ODD = 0x9E3779B97F4A7C15


def _scrambled(bits: Values, key: Values) -> Values:
    """0 stays 0, so a cell of zeros hashes as the padding does."""
    product = (bits ^ bits >> 31) * key
    return (product ^ product >> 32) * _ODD


def _first_keys(count: int) -> Array:
    keys: Array = _scrambled(np.arange(1, count + 1, dtype=_UINT64), _ODD) | 1
    return keys


_USUAL_KEYS = _first_keys(1024)


def _keys(shape: Shape) -> Array:
    count = math.prod(shape)
    return (_USUAL_KEYS[:count] if count <= len(_USUAL_KEYS) else _first_keys(count)).reshape(shape)


@fused
def _hashed_channels(x: Values, keys: Values) -> Values:
    bits = np.where(x == 0, 0, x).view(f"u{x.itemsize}").astype(_UINT64)
    return np.sum(_scrambled(bits, keys), 2, keepdims=True)


def _grouped(x: Array, group: int) -> Array:
    return x.reshape(len(x), group, -1, *x.shape[2:])


def unify(source: Array, result: Array, axes: Window, group: int, transposed: bool) -> None:
    """Make the ties exact in `result`, which is the convolution of `source` or its transpose."""
    channels = _grouped(source, group)
    cells = _hashed_channels(channels, _keys((channels.shape[2], *[1] * len(axes))))[:, :, 0]
    taps = _keys((1, *(axis.kernel for axis in axes)))
    hashes = (depthwise.spread if transposed else depthwise.convolve)(cells, taps, axes)
    flat = (hashes + _keys((*hashes.shape[:2], *[1] * len(axes)))).ravel()
    ordered = np.sort(flat)
    if (differs := ordered[1:] != ordered[:-1]).all():
        return
    is_new = np.append(True, differs)
    order = np.argsort(flat)
    first = np.minimum.reduceat(order, np.flatnonzero(is_new))[np.cumsum(is_new) - 1]
    copies, originals = (np.unravel_index(places[order != first], hashes.shape) for places in (order, first))
    rows = np.moveaxis(_grouped(result, group), 2, -1)
    rows[copies] = rows[originals]

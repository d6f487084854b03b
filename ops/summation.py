"""Sums that stay accurate along any axis. NumPy adds pairwise only along the contiguous one."""

import numpy as np

from ops.spec import Shape
from opserve.dtypes import FLOAT32, FLOAT64, Array


def accurate_sum(x: Array, axes: tuple[int, ...], keepdims: bool = False) -> Array:
    """The sum over `axes`, which are distinct and counted from the front, in the dtype of `x`."""
    total = np.sum(x, axes, FLOAT64 if x.dtype == FLOAT32 else x.dtype, keepdims=keepdims)
    return np.asarray(total, x.dtype)


def sum_to_shape(x: Array, shape: Shape) -> Array:
    """Undo a broadcast from `shape`."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != x.shape[axis])
    return (accurate_sum(x, axes) if axes else x).reshape(shape)

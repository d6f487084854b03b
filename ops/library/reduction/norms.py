"""Norms whose terms neither overflow nor underflow."""

from typing import NamedTuple

import numpy as np

from ops import Array
from ops.runtime.summation import Axes, wide_sum
from opserve.dtypes import FLOAT32, FLOAT64

# A sum of squares between the reciprocal of this and itself has lost nothing to the ends of the dtype's range.
SAFE_SQUARES = {FLOAT32: 1e24, FLOAT64: 1e200}


class Measured(NamedTuple):
    """A tensor and its float64 norm, both counted in `unit`."""

    values: Array
    norm: Array
    unit: Array | float


def is_safe(squares: Array, like: Array) -> bool:
    bound = SAFE_SQUARES[like.dtype]
    return bool(np.count_nonzero((squares > 1 / bound) & (squares < bound)) == squares.size)


def rescaled(x: Array, axes: Axes, least: float = 0.0) -> tuple[Array, Array]:
    """`x` divided exactly by a power of 2 near its largest magnitude along `axes`, or near `least`; and that power."""
    peak = np.maximum(np.abs(x).max(axes, keepdims=True, initial=0), least, dtype=FLOAT64)
    peak[~np.isfinite(peak) | (peak == 0)] = 1
    unit = np.ldexp(0.5, np.frexp(peak)[1])
    return x / unit.astype(x.dtype), unit


def measure(x: Array, axes: Axes, order: int) -> Measured:
    """The norm of order 1 or 2 along `axes`, which it keeps."""

    def powers(values: Array) -> Array:
        return wide_sum(values, axes, values) if order == 2 else wide_sum(np.abs(values), axes)

    unit: Array | float = 1.0
    if not is_safe(total := powers(x), x):
        x, unit = rescaled(x, axes)
        total = powers(x)
    return Measured(x, np.sqrt(total) if order == 2 else total, unit)

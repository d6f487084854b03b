"""Sums of exponentials, for ReduceLogSumExp, the Softmax ops and cross entropy. No tensor here is empty."""

import numpy as np

from ops import Array
from ops.summation import Axes, wide_sum

# Within this distance of 0, float32 holds any exponential and any sum of them at full precision.
_TAME = 60.0


def _is_tame(x: Array) -> bool:
    return bool(x.min() > -_TAME and x.max() < _TAME)


def _below_peak(x: Array, axes: Axes) -> tuple[Array, Array]:
    """`x` less its maximum along `axes`, and that maximum. Positive infinities count as equal to each other."""
    peak = x.max(axes, keepdims=True)
    shifted = x - peak
    if not peak.max() < np.inf:
        shifted[(x == np.inf) & (peak == np.inf)] = 0
    return shifted, peak


def softmax_over(x: Array, axes: Axes) -> Array:
    powers: Array
    if _is_tame(x):
        powers = np.exp(x)
    else:
        powers, _ = _below_peak(x, axes)
        np.exp(powers, out=powers)
    powers /= wide_sum(powers, axes).astype(x.dtype)
    return powers


def log_partition(x: Array, axes: Axes) -> tuple[Array, Array, Array]:
    """`x` less its maximum, that maximum, and the float64 log of the sum of the former's exponentials."""
    shifted, peak = _below_peak(x, axes)
    powers = np.exp(shifted)
    total = wide_sum(powers, axes)
    logarithm = np.log(total)
    if (dominated := total < 1.5).any():
        # The peak's own 1 swamps the other terms, so they are added without it.
        powers *= powers < 1
        np.log1p(wide_sum(powers, axes), out=logarithm, where=dominated)
    return shifted, peak, logarithm


def log_softmax_over(x: Array, axes: Axes) -> Array:
    shifted, _, logarithm = log_partition(x, axes)
    shifted -= logarithm.astype(x.dtype)
    return shifted


def log_sum_exp(x: Array, axes: Axes) -> Array:
    if _is_tame(x):
        result: Array = np.log(wide_sum(np.exp(x), axes))
        # Near 0 the rounding of the sum would be a large part of its logarithm.
        if np.abs(result).min() > 0.5:
            return result
    _, peak, logarithm = log_partition(x, axes)
    return np.where(np.isinf(peak), peak, peak + logarithm)

"""Sums of exponentials, for ReduceLogSumExp, the Softmax ops and cross entropy. No tensor here is empty."""

from typing import NamedTuple

import numpy as np

from ops import Array
from ops.library.reduction.extremes import extreme
from ops.library.reduction.stretching import by_lines, stretch
from ops.runtime.summation import Axes, wide_sum

# Within this distance of 0, float32 holds any exponential and any sum of them at full precision.
_TAME = 60.0


class Partition(NamedTuple):
    """x is `values` + `shift`, and `logarithm` is log Σ exp `values`, in float64."""

    values: Array
    shift: Array | float
    logarithm: Array
    spare: Array
    """Memory like that of x, which the caller may overwrite."""

    def log_softmax(self) -> Array:
        return stretch(np.subtract, self.values, self.logarithm, self.spare)


def _below_peak(x: Array, axes: Axes, out: Array | None = None) -> tuple[Array, Array]:
    """`x` less its maximum along `axes`, and that maximum. Positive infinities count as equal to each other."""
    peak = extreme(np.maximum, x, axes)
    shifted = stretch(np.subtract, x, peak, out)
    if not peak.max() < np.inf:
        shifted[(x == np.inf) & (peak == np.inf)] = 0
    return shifted, peak


def _fill_softmax(x: Array, axes: Axes, out: Array) -> None:
    np.exp(x if x.min() > -_TAME and x.max() < _TAME else _below_peak(x, axes, out)[0], out=out)
    stretch(np.divide, out, wide_sum(out, axes), out)


def softmax_over(x: Array, axes: Axes) -> Array:
    return by_lines(_fill_softmax, axes, x)


def log_partition(x: Array, axes: Axes) -> Partition:
    highest = x.max()
    if highest < _TAME and x.min() > -_TAME:
        powers = np.exp(x)
        total = wide_sum(powers, axes)
        logarithm = np.log(total)
        size = np.abs(logarithm)
        # No shift is needed if the logarithm cancels neither within itself nor against an element.
        if size.min() > 0.5 and (logarithm - highest >= np.maximum(size / 4, 0.5)).all():
            return Partition(x, 0.0, logarithm, powers)
        shifted, peak = _below_peak(x, axes)
        peak_power: Array | float = np.exp(peak, dtype=total.dtype)
    else:
        shifted, peak = _below_peak(x, axes)
        powers, peak_power = np.exp(shifted), 1.0
        total = wide_sum(powers, axes)
    total /= peak_power
    logarithm = np.log(total)
    if (dominated := total < 1.5).any():
        # The peak's own term swamps the others, so they are added without it.
        powers *= shifted < 0
        np.log1p(wide_sum(powers, axes) / peak_power, out=logarithm, where=dominated)
    return Partition(shifted, peak, logarithm, powers)


def log_sum_exp(x: Array, axes: Axes) -> Array:
    _, shift, logarithm, _ = log_partition(x, axes)
    return np.where(np.isinf(shift), shift, shift + logarithm)

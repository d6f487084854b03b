"""Formulas over sums of exponentials, for ReduceLogSumExp, the Softmax ops and cross entropy."""

import numpy as np

from ops import Values
from ops.formula import formula, rarely, times
from ops.library.reduction.norms import total
from ops.runtime.summation import Axes
from opserve.dtypes import FLOAT64

# Past this probability, a difference from 1 has lost digits that the other probabilities still hold.
_DOMINANT = 0.75


def below(x: Values, peak: Values) -> Values:
    """x − peak, where positive infinities count as equal to each other."""
    return np.where(x == np.inf, 0, x - peak)


def log_partition(x: Values, axes: Axes) -> tuple[Values, Values]:
    """The largest element of each row, and log Σ exp of the row less that."""
    peak = np.max(x, axes, keepdims=True)
    shifted = below(x, peak)
    powers = np.exp(shifted)
    quick = np.sum(powers, axes, FLOAT64, keepdims=True) - 1
    # Where the peak's own term swamps the others, they are added without it.
    careful = total((shifted == 0).astype(FLOAT64), axes) - 1 + total(np.where(shifted == 0, 0, powers), axes)
    return peak, np.log1p(rarely(quick < (0.5 if x.dtype == FLOAT64 else 2**-20), careful, quick).astype(x.dtype))


@formula(pull=lambda dy, x, axes: through_softmax(softmax(x, axes=axes), dy, axes=axes))
def softmax(x: Values, *, axes: Axes) -> Values:
    powers = np.exp(below(x, np.max(x, axes, keepdims=True)))
    return powers * (1 / total(powers, axes))


@formula(pull=lambda dy, x, axes: through_log_softmax(log_softmax(x, axes=axes), dy, axes=axes))
def log_softmax(x: Values, *, axes: Axes) -> Values:
    peak, logarithm = log_partition(x, axes)
    return below(x, peak) - logarithm


@formula(pull=lambda dy, x, axes: dy * softmax(x, axes=axes))
def log_sum_exp(x: Values, *, axes: Axes) -> Values:
    peak, logarithm = log_partition(x, axes)
    return np.where(np.isinf(peak), peak, peak + logarithm)


def _centred(weights: Values, x: Values, axes: Axes) -> Values:
    """x − Σ weights · x."""
    rough = x - total(times(weights, x), axes)
    # Under weights that add up to 1, the weighted sum is now 0 but for what the subtraction lost.
    add_up = abs(total(weights, axes) - 1) < 8 * np.finfo(x.dtype).eps
    lost = total(times(weights, rough), axes)
    dominated = np.max(weights, axes, keepdims=True) > _DOMINANT
    return rough - rarely(dominated, np.where(add_up & np.isfinite(lost), lost, 0), np.zeros_like(x))


@formula(
    pull=[
        lambda g, y, dy, axes: g * _centred(y, dy, axes) - dy * total(g * y, axes),
        lambda g, y, dy, axes: through_softmax(y, g, axes=axes),
    ]
)
def through_softmax(y: Values, dy: Values, *, axes: Axes) -> Values:
    return times(y, _centred(y, dy, axes))


@formula(
    pull=[
        lambda g, y, dy, axes: -g * np.exp(y) * total(dy, axes),
        lambda g, y, dy, axes: _centred(np.exp(y), g, axes),
    ]
)
def through_log_softmax(y: Values, dy: Values, *, axes: Axes) -> Values:
    """dy − exp y · Σ dy. A dominant element's own term is taken out of the sum, since it would cancel."""
    dominant, weights = y > float(np.log(_DOMINANT)), np.exp(y)
    own, others = np.sum(np.where(dominant, dy, 0), axes, keepdims=True), total(np.where(dominant, 0, dy), axes)
    careful = 0 - times(np.expm1(y), dy) - times(weights, own - dy + others)
    return rarely(dominant, careful, dy - times(weights, own + others))

"""Reductions that add."""

import numpy as np

from ops import Array, Node, Shape, Symbol, Term
from ops.formula import fused
from ops.library.reduction.exponentials import log_sum_exp, softmax
from ops.library.reduction.norms import measure, rescaled
from ops.library.reduction.signature import composite_gradient, reduction, reduction_gradient, summed
from ops.library.reduction.stretching import stretch
from ops.library.zero_wins import times_upstream
from ops.runtime.layout import kept_shape
from ops.runtime.summation import Axes, accurate_sum, term_count, wide_mean, wide_sum
from opserve.dtypes import FLOATS, UNSIGNED


@reduction("ReduceSum", reads="", work=512, scratch=3)
def reduce_sum(x: Array, axes: Axes) -> Array:
    """The sum along axes, which stays accurate however long they are."""
    return accurate_sum(x, axes)


@composite_gradient("ReduceSum", reads="")
def reduce_sum_gradient(shape: Shape, dy: Term, axes: Axes) -> Term:
    """dY repeated along the reduced axes."""
    return Node("Expand", dy, shape)


@reduction("ReduceMean", reads="")
def reduce_mean(x: Array, axes: Axes) -> Array:
    """The mean along axes.

    The sum behind it cannot overflow. An integer mean is rounded towards 0. The mean of nothing is NaN, or 0 for
    integers.
    """
    if x.dtype in FLOATS:
        return wide_mean(x, axes)
    if not (count := term_count(x.shape, axes)):
        return np.zeros(kept_shape(x.shape, axes), x.dtype)
    quotients, remainders = np.divmod(x, count, dtype=np.uint64 if x.dtype in UNSIGNED else np.int64)
    carried, left = np.divmod(accurate_sum(remainders, axes), count)
    floor = accurate_sum(quotients, axes) + carried
    return np.asarray(floor + ((floor < 0) & (left > 0)))


@composite_gradient("ReduceMean", reads="")
def reduce_mean_gradient(shape: Shape, dy: Term, axes: Axes) -> Term:
    """dY over the number of terms, repeated along the reduced axes."""
    return Node("Expand", dy / term_count(shape, axes), shape)


@reduction("ReduceSumSquare", reads="X", flops=2)
def reduce_sum_square(x: Array, axes: Axes) -> Array:
    """The sum of squares along axes."""
    return wide_sum(x, axes, x) if x.dtype in FLOATS else accurate_sum(x * x, axes)


@composite_gradient("ReduceSumSquare", reads="X")
def reduce_sum_square_gradient(x: Symbol, dy: Term, axes: Axes) -> Term:
    """2 · X · dY."""
    return x * dy * 2


@reduction("ReduceL1", reads="X", flops=2)
def reduce_l1(x: Array, axes: Axes) -> Array:
    """The sum of magnitudes along axes."""
    return accurate_sum(np.abs(x), axes)


@composite_gradient("ReduceL1", reads="X")
def reduce_l1_gradient(x: Symbol, dy: Term, axes: Axes) -> Term:
    """dY · sign X, which is 0 where X is."""
    return Node("Sign", x) * dy


@reduction("ReduceL2", reads="X", flops=2, work=4096, scratch=8)
def reduce_l2(x: Array, axes: Axes) -> Array:
    """The Euclidean norm along axes.

    It is right even where the squares overflow or underflow. An integer norm is rounded down.
    """
    _, norm, unit = measure(x if x.dtype in FLOATS else x.astype(np.float64), axes, 2)
    norm *= unit
    return norm if x.dtype in FLOATS else norm.astype(np.uint64)


def _turning(x: Symbol, unit: Term, direction: Term, axes: Axes) -> Term:
    """The part of the direction that lies across the unit vector, over the norm. It is 0 where the norm is."""
    norm = Node("ReduceL2", x, axes, noop_with_empty_axes=True)
    zero = Node("Equal", norm, 0)
    return Node("Where", zero, 0, direction - unit * summed(direction * unit, axes)) / Node("Where", zero, 1, norm)


@reduction_gradient("ReduceL2", reads="X", curvature=_turning, work=4096)
def reduce_l2_gradient(x: Array, dy: Array, axes: Axes) -> Array:
    """dY · X / ‖X‖, and 0 where the norm is."""
    values, norm, _ = measure(x, axes, 2)
    norm[norm == 0] = 1
    return times_upstream(stretch(np.divide, values, norm), dy)


def _sum_in_units(x: Array, axes: Axes) -> tuple[Array, Array | float]:
    """The sum as a product of two factors, which are finite even if it overflows."""
    total = wide_sum(x, axes)
    if np.isfinite(total).all():
        return total, 1.0
    values, unit = rescaled(x, axes, 1.0)
    return wide_sum(values, axes), unit


@reduction("ReduceLogSum", reads="X", types=FLOATS, work=1024, domain=(0.1, 2.0))
def reduce_log_sum(x: Array, axes: Axes) -> Array:
    """The logarithm of the sum along axes."""
    total, unit = _sum_in_units(x, axes)
    return np.asarray(np.log(total) + np.log(unit))


@reduction_gradient(
    "ReduceLogSum", reads="X", curvature=lambda x, slopes, direction, axes: -summed(direction * slopes, axes) * slopes
)
def reduce_log_sum_gradient(x: Array, dy: Array, axes: Axes) -> Array:
    """dY over the sum of X, repeated along the reduced axes."""
    total, unit = _sum_in_units(x, axes)
    quotient = np.where((dy == 0) | np.isinf(total), 0, dy / total / unit)
    return np.broadcast_to(quotient.astype(x.dtype), x.shape)


@reduction("ReduceLogSumExp", reads="X", types=FLOATS, flops=4, work=4096)
def reduce_log_sum_exp(x: Array, axes: Axes) -> Array:
    """log Σ exp x along axes, which overflows only where the result does."""
    return fused(log_sum_exp)(x, axes=axes) if x.size else np.full(kept_shape(x.shape, axes), -np.inf)


def change_of_softmax(softmax: Term, direction: Term, axes: Axes) -> Term:
    """The second centring removes what the first lost where one weight is near 1."""
    centred = direction - summed(softmax * direction, axes)
    return softmax * (centred - summed(softmax * centred, axes))


@reduction_gradient("ReduceLogSumExp", reads="X", curvature=lambda x, *rest: change_of_softmax(*rest), work=4096)
def reduce_log_sum_exp_gradient(x: Array, dy: Array, axes: Axes) -> Array:
    """dY times the softmax of X over the reduced axes."""
    return times_upstream(fused(softmax)(x, axes=axes), dy)

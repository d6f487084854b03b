"""Reductions that add."""

import numpy as np

from ops import Array, Ints, Lazy, Node, Shape, Symbol, Values
from ops.formula import fused, rarely, times
from ops.library.reduction.exponentials import log_sum_exp, softmax
from ops.library.reduction.norms import average, euclidean_norm, in_safe_range, total, unit_vector
from ops.library.reduction.signature import composite_gradient, formula_gradient, reduction
from ops.runtime.layout import kept_shape
from ops.runtime.summation import Axes, accurate_sum, term_count, wide_mean, wide_sum
from opserve.dtypes import FLOAT64, FLOATS, UNSIGNED


@reduction("ReduceSum", reads="", work=512, scratch=3, rows=total)
def reduce_sum(x: Array, axes: Axes) -> Array:
    """The sum along axes, which stays accurate however long they are."""
    return accurate_sum(x, axes)


@composite_gradient("ReduceSum", reads="")
def reduce_sum_gradient(shape: Shape, dy: Lazy, axes: Axes) -> Lazy:
    """dY repeated along the reduced axes."""
    return Node("Expand", dy, shape)


def _mean(x: Values, axes: Axes) -> Values:
    wide, zoom = in_safe_range(x, axes)
    quick = average(x, axes)
    return rarely(~np.isfinite(quick), average(wide, axes) / zoom, quick) if x.dtype == FLOAT64 else quick


@reduction("ReduceMean", reads="", rows=_mean)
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
def reduce_mean_gradient(shape: Shape, dy: Lazy, axes: Axes) -> Lazy:
    """dY over the number of terms, repeated along the reduced axes."""
    return Node("Expand", dy / term_count(shape, axes), shape)


@reduction("ReduceSumSquare", reads="X", flops=2, rows=lambda x, axes: total(x * x, axes))
def reduce_sum_square(x: Array, axes: Axes) -> Array:
    """The sum of squares along axes."""
    return wide_sum(x, axes, x) if x.dtype in FLOATS else accurate_sum(x * x, axes)


@composite_gradient("ReduceSumSquare", reads="X")
def reduce_sum_square_gradient(x: Symbol, dy: Lazy, axes: Axes) -> Lazy:
    """2 · X · dY."""
    return x * dy * 2


@reduction("ReduceL1", reads="X", flops=2, rows=lambda x, axes: total(abs(x), axes))
def reduce_l1(x: Array, axes: Axes) -> Array:
    """The sum of magnitudes along axes."""
    return accurate_sum(np.abs(x), axes)


@composite_gradient("ReduceL1", reads="X")
def reduce_l1_gradient(x: Symbol, dy: Lazy, axes: Axes) -> Lazy:
    """dY · sign X, which is 0 where X is."""
    return Node("Sign", x) * dy


@reduction("ReduceL2", reads="X", flops=2, work=4096, scratch=8, rows=euclidean_norm)
def reduce_l2(x: Array, axes: Axes) -> Array:
    """The Euclidean norm along axes.

    It is right even where the squares overflow or underflow. An integer norm is rounded down.
    """
    norm = fused(euclidean_norm)(x if x.dtype in FLOATS else x.astype(FLOAT64), axes=axes)
    return norm if x.dtype in FLOATS else norm.astype(np.uint64)


@formula_gradient("ReduceL2", reads="X")
def reduce_l2_gradient(x: Values, dy: Values, *, axes: Ints) -> Values:
    """dY · X / ‖X‖, and 0 where the norm is."""
    return times(dy, unit_vector(x, axes=axes, p=2))


def _log_sum(x: Values, axes: Axes) -> Values:
    wide, zoom = in_safe_range(x, axes, 1.0)
    plain = total(x.astype(FLOAT64), axes)
    return rarely(~np.isfinite(plain), np.log(total(wide, axes)) - np.log(zoom), np.log(plain)).astype(x.dtype)


@reduction("ReduceLogSum", reads="X", types=FLOATS, work=1024, domain=(0.1, 2.0), rows=_log_sum)
def reduce_log_sum(x: Array, axes: Axes) -> Array:
    """The logarithm of the sum along axes."""
    return fused(_log_sum)(x, axes=axes)


@formula_gradient("ReduceLogSum", reads="X")
def reduce_log_sum_gradient(x: Values, dy: Values, *, axes: Ints) -> Values:
    """dY over the sum of X, repeated along the reduced axes."""
    wide, zoom = in_safe_range(x, axes, 1.0)
    return times(dy.astype(FLOAT64), zoom / total(wide, axes))


@reduction("ReduceLogSumExp", reads="X", types=FLOATS, flops=4, work=4096, rows=log_sum_exp)
def reduce_log_sum_exp(x: Array, axes: Axes) -> Array:
    """log Σ exp x along axes, which overflows only where the result does."""
    return fused(log_sum_exp)(x, axes=axes) if x.size else np.full(kept_shape(x.shape, axes), -np.inf)


@formula_gradient("ReduceLogSumExp", reads="X")
def reduce_log_sum_exp_gradient(x: Values, dy: Values, *, axes: Ints) -> Values:
    """dY times the softmax of X over the reduced axes."""
    return times(dy, softmax(x, axes=axes))

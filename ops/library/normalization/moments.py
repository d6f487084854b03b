"""Standardizing along axes, and its gradients: the arithmetic of Layer, RMS, Group, Instance and BatchNormalization."""

import math
from typing import NamedTuple

import numpy as np

from ops import Array, Shape, checkpoint
from ops.library.reduction.norms import is_safe, rescaled
from ops.library.reduction.stretching import piece_of, pieces, stretch
from ops.runtime.summation import Axes, broadcast_axes, sum_to_shape, term_count, wide_mean, wide_sum

_ROWS_AT_ONCE = 128


class Moments(NamedTuple):
    """The standardized tensor is (values − offset) · factor. All but `values` are float64 and keep the axes."""

    values: Array
    offset: Array
    factor: Array
    mean: Array
    variance: Array
    inverse_deviation: Array


def moments_of(x: Array, axes: Axes, epsilon: float, centred: bool = True) -> Moments:
    """The statistics along `axes`. If not `centred`, the mean is taken to be 0."""
    count = term_count(x.shape, axes)
    squares = wide_sum(x, axes, x) / count
    mean = wide_mean(x, axes) if centred else np.zeros(squares.shape)
    values, offset = x, mean
    variance = squares - (squared_mean := mean * mean)
    if np.count_nonzero(squared_mean <= variance) < variance.size:
        # The difference of squares has cancelled.
        values, offset = _less_mean(x, mean, axes) if centred else x, np.zeros(mean.shape)
        variance = wide_sum(values, axes, values) / count
    padded = variance + epsilon
    if not x.size or is_safe(padded, x):
        factor = 1 / np.sqrt(padded)
        return Moments(values, offset, factor, mean, variance, factor)
    # Halved, no element can be further from the mean than the dtype reaches.
    halves = _less_mean(x / 2, mean / 2, axes) if centred else x / 2
    values, unit = rescaled(halves, axes, min(math.sqrt(abs(epsilon)), 1.0))
    variance = wide_sum(values, axes, values) / count
    factor = (variance + epsilon / 4 / unit / unit) ** -0.5
    return Moments(values, np.zeros(mean.shape), factor, mean, variance * unit * unit * 4, factor / unit / 2)


def _less_mean(x: Array, mean: Array, axes: Axes) -> Array:
    deviations = stretch(np.subtract, x, mean)
    # A large mean was rounded by an amount that matters beside the deviations.
    return stretch(np.subtract, deviations, wide_mean(deviations, axes), deviations)


def affine(x: Array, factor: Array, term: Array | None, out: Array | None = None) -> Array:
    """x · factor + term, in the dtype and layout of `x`."""
    y = stretch(np.multiply, x, factor, out)
    return y if term is None else stretch(np.add, y, term, y)


def normalized(moments: Moments, scale: Array | None = None, bias: Array | None = None) -> Array:
    """The standardized tensor times `scale`, plus `bias`."""
    values, offset, factor = moments[:3]
    term = -offset * factor if np.count_nonzero(offset) else None
    if scale is None:
        return affine(values, factor, term)
    if 8 * np.broadcast(factor, scale).size > values.size:
        standardized = affine(values, factor, term)
        return affine(standardized, scale, bias, out=standardized)
    if term is not None:
        bias = term * scale if bias is None else term * scale + bias
    return affine(values, factor * scale, bias)


class PlaneSums(NamedTuple):
    """Σ dY and Σ dY · values over axes along which neither the scale nor the statistics vary."""

    plain: Array
    weighted: Array

    def parameter_gradients(self, moments: Moments, shape: Shape) -> list[Array]:
        """The gradients of a scale and a bias of this shape, as vectors."""
        if not moments.values.size:
            return [np.zeros(math.prod(shape)) for _ in self]
        standardized = (self.weighted - moments.offset * self.plain) * moments.factor
        return [sum_to_shape(terms, shape).reshape(-1) for terms in (standardized, self.plain)]


def plane_sums(moments: Moments, dy: Array, axes: Axes) -> PlaneSums:
    return PlaneSums(wide_sum(dy, axes), wide_sum(moments.values, axes, dy))


def input_gradient(
    moments: Moments,
    axes: Axes,
    scale: Array,
    dy: Array,
    centred: bool = True,
    d_mean: Array | None = None,
    d_variance: Array | None = None,
    sums: PlaneSums | None = None,
) -> Array:
    """The gradient of the input, given those of the normalized tensor and perhaps of the statistics.

    `sums` saves passes where the scale is the same over whole planes.
    """
    values, offset, factor, _, _, inverse_deviation = moments
    count = term_count(values.shape, axes)
    if centred and count == 1:
        # A lone element standardizes to 0 whatever it is. The sums below would leave their rounding.
        return np.zeros_like(values) if d_mean is None else d_mean.astype(values.dtype)
    if sums is not None:
        dx = stretch(np.multiply, dy, scale * inverse_deviation)
        total, along = (wide_sum(partial * scale, axes) for partial in sums)
    else:
        dx = stretch(np.multiply, dy, scale)
        total, along = wide_sum(dx, axes) if centred else np.zeros(offset.shape), wide_sum(dx, axes, values)
        stretch(np.multiply, dx, inverse_deviation, dx)
    slope = (along - offset * total) * (factor * factor / count) * inverse_deviation
    if d_variance is not None:
        slope = slope - 2 / count * d_variance * factor / inverse_deviation
    for piece in pieces(dx):
        dx[piece] -= stretch(np.multiply, values[piece], piece_of(slope, piece))
    if not centred:
        return dx
    level = offset * slope - total * inverse_deviation / count
    return stretch(np.add, dx, level if d_mean is None else level + d_mean / count, dx)


def scale_gradient(moments: Moments, dy: Array, shape: Shape) -> Array:
    """The gradient of a scale of this shape."""
    values, offset, factor = moments[:3]
    if not values.size:
        return np.zeros(shape)
    width = math.prod(shape)
    by_rows = factor.size * width == values.size and not any(size > 1 for size in factor.shape[-len(shape) :])
    if by_rows and width >= _ROWS_AT_ONCE:
        rows = (array.reshape(len(factor.flat), -1) for array in (values, dy, factor, offset * factor))
        return _weighted_columns(*rows).reshape(shape)
    return wide_sum(normalized(moments), broadcast_axes(shape, values.shape), dy).reshape(shape)


def _weighted_columns(values: Array, dy: Array, factor: Array, term: Array) -> Array:
    """Σ dy · (values · factor − term) down each column, with the weights of the rows applied by BLAS."""
    total = np.zeros(values.shape[1])
    factor, term = factor[:, 0].astype(dy.dtype), term[:, 0].astype(dy.dtype)
    for start in range(0, len(values), _ROWS_AT_ONCE):
        checkpoint()
        rows = slice(start, start + _ROWS_AT_ONCE)
        total += factor[rows] @ (values[rows] * dy[rows]) - term[rows] @ dy[rows]
    return total

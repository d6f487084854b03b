"""Standardizing along axes, and its gradients: the arithmetic of Layer, RMS, Group, Instance and BatchNormalization."""

import math
from typing import NamedTuple

import numpy as np

from ops import Array, Shape
from ops.library.reduction.norms import is_safe, rescaled
from ops.summation import Axes, broadcast_axes, sum_to_shape, term_count, wide_mean, wide_sum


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
    if not (squared_mean <= variance).all():
        # The difference of squares has cancelled.
        values, offset = _less_mean(x, mean, axes) if centred else x, np.zeros(mean.shape)
        variance = wide_sum(values, axes, values) / count
    padded = variance + epsilon
    if not x.size or is_safe(padded, x):
        factor = padded**-0.5
        return Moments(values, offset, factor, mean, variance, factor)
    # Halved, no element can be further from the mean than the dtype reaches.
    halves = _less_mean(x / 2, mean / 2, axes) if centred else x / 2
    values, unit = rescaled(halves, axes, min(math.sqrt(abs(epsilon)), 1.0))
    variance = wide_sum(values, axes, values) / count
    factor = (variance + epsilon / 4 / unit / unit) ** -0.5
    return Moments(values, np.zeros(mean.shape), factor, mean, variance * unit * unit * 4, factor / unit / 2)


def _less_mean(x: Array, mean: Array, axes: Axes) -> Array:
    deviations: Array = x - mean.astype(x.dtype)
    # A large mean was rounded by an amount that matters beside the deviations.
    deviations -= wide_mean(deviations, axes).astype(x.dtype)
    return deviations


def affine(x: Array, factor: Array, term: Array | None, out: Array | None = None) -> Array:
    """x · factor + term, in the dtype and layout of `x`."""
    y: Array = np.multiply(x, factor.astype(x.dtype, copy=False), out=np.empty_like(x) if out is None else out)
    if term is not None:
        y += term.astype(x.dtype, copy=False)
    return y


def normalized(moments: Moments, scale: Array | None = None, bias: Array | None = None) -> Array:
    """The standardized tensor times `scale`, plus `bias`."""
    values, offset, factor = moments[:3]
    term = -offset * factor if offset.any() else None
    if scale is None:
        return affine(values, factor, term)
    if 8 * np.broadcast(factor, scale).size > values.size:
        standardized = affine(values, factor, term)
        return affine(standardized, scale, bias, out=standardized)
    if term is not None:
        bias = term * scale if bias is None else term * scale + bias
    return affine(values, factor * scale, bias)


def input_gradient(
    moments: Moments,
    axes: Axes,
    scale: Array,
    dy: Array,
    centred: bool = True,
    d_mean: Array | None = None,
    d_variance: Array | None = None,
) -> Array:
    """The gradient of the input, given those of the normalized tensor and perhaps of the statistics."""
    values, offset, factor, _, _, inverse_deviation = moments
    count = term_count(values.shape, axes)
    dx = np.multiply(dy, scale, out=np.empty_like(values))
    level = wide_sum(dx, axes) / count if centred else np.zeros(offset.shape)
    slope = (wide_sum(dx, axes, values) / count - offset * level) * factor * factor
    if d_variance is not None:
        slope = slope - 2 / count * d_variance * factor / inverse_deviation / inverse_deviation
    dx -= affine(values, slope, level - offset * slope if centred else None)
    return affine(dx, inverse_deviation, None if d_mean is None else d_mean / count, out=dx)


def scale_gradient(moments: Moments, dy: Array, shape: Shape) -> Array:
    """The gradient of a scale of this shape."""
    values, offset, factor = moments[:3]
    stretched = broadcast_axes(shape, values.shape)
    # Along axes where neither the scale nor the statistics vary, the sums can come first.
    if (shared := tuple(axis for axis in stretched if factor.shape[axis] == 1)) and term_count(
        values.shape, shared
    ) > 8:
        return sum_to_shape((wide_sum(values, shared, dy) - offset * wide_sum(dy, shared)) * factor, shape)
    return wide_sum(normalized(moments), stretched, dy).reshape(shape)

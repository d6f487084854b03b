"""Formulas for sums and norms whose terms neither overflow nor underflow."""

import numpy as np

from ops import Values
from ops.formula import formula, times
from ops.runtime.summation import Axes
from opserve.dtypes import FLOAT64

# Between this and its reciprocal, float64 holds any square and any sum of them.
_SAFE = 2.0**300


def total(x: Values, axes: Axes) -> Values:
    """The sum of each row, taken in float64 and rounded once."""
    return np.sum(x, axes, FLOAT64, keepdims=True).astype(x.dtype)


def average(x: Values, axes: Axes) -> Values:
    return np.mean(x, axes, FLOAT64, keepdims=True).astype(x.dtype)


def in_safe_range(x: Values, axes: Axes, least: float = 0.0) -> tuple[Values, Values]:
    """x in float64, times a power of 2 for each row that suits its largest magnitude, or `least`; and that power."""
    if x.dtype != FLOAT64:
        return x.astype(FLOAT64), 1.0
    peak = np.maximum(np.max(abs(x), axes, keepdims=True), least)
    zoom = np.where(peak > _SAFE, _SAFE**-2, np.where(peak < 1 / _SAFE, _SAFE**2, 1.0))
    return x * zoom, zoom


def _measured(x: Values, axes: Axes, p: int) -> tuple[Values, Values, Values]:
    wide, zoom = in_safe_range(x, axes)
    return wide, np.sqrt(total(wide * wide, axes)) if p == 2 else total(abs(wide), axes), zoom


def euclidean_norm(x: Values, *, axes: Axes) -> Values:
    _, norm, zoom = _measured(x, axes, 2)
    return (norm / zoom).astype(x.dtype)


def _slope_of_norm(x: Values, axes: Axes, p: int) -> Values:
    return unit_vector(x, axes=axes, p=p) if p == 2 else np.sign(x)


@formula(pull=lambda g, x, axes, p: -g * (r := _inverse_norm(x, axes=axes, p=p)) * r * _slope_of_norm(x, axes, p))
def _inverse_norm(x: Values, *, axes: Axes, p: int) -> Values:
    _, norm, zoom = _measured(x, axes, p)
    return np.where(norm == 0, 0, zoom / norm).astype(x.dtype)


def through_unit_vector(dy: Values, x: Values, *, axes: Axes, p: int) -> Values:
    along = total(times(dy, unit_vector(x, axes=axes, p=p)), axes)
    return times(dy - times(along, _slope_of_norm(x, axes, p)), _inverse_norm(x, axes=axes, p=p))


@formula(pull=through_unit_vector)
def unit_vector(x: Values, *, axes: Axes, p: int) -> Values:
    """x over its norm of order 1 or 2, and 0 where that is."""
    wide, norm, _ = _measured(x, axes, p)
    norm = np.where(norm == 0, np.inf, norm)
    return wide / norm if x.dtype == FLOAT64 else (wide * (1 / norm)).astype(x.dtype)

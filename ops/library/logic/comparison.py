"""Tests of numbers, which give booleans."""

from typing import Any

import numpy as np

from ops import Sample, Values, pointwise
from opserve.dtypes import ALL, NUMBERS

_COMPARISON: dict[str, Any] = {
    "onnx": True,
    "broadcast": True,
    "no_gradient": ["A", "B"],
    "example": Sample([1.0, 2.0, 3.0], 2.0),
}


@pointwise("Equal(A, B) -> C: bool", types={"T": ALL}, breaks_ties=True, **_COMPARISON)
def equal(a: Values, b: Values) -> Values:
    """Whether A = B, with broadcasting. NaN equals nothing."""
    return a == b


@pointwise("Greater(A, B) -> C: bool", types={"T": NUMBERS}, **_COMPARISON)
def greater(a: Values, b: Values) -> Values:
    """Whether A > B, with broadcasting."""
    return a > b


@pointwise("GreaterOrEqual(A, B) -> C: bool", types={"T": NUMBERS}, **_COMPARISON)
def greater_or_equal(a: Values, b: Values) -> Values:
    """Whether A ≥ B, with broadcasting."""
    return a >= b


@pointwise("Less(A, B) -> C: bool", types={"T": NUMBERS}, **_COMPARISON)
def less(a: Values, b: Values) -> Values:
    """Whether A < B, with broadcasting."""
    return a < b


@pointwise("LessOrEqual(A, B) -> C: bool", types={"T": NUMBERS}, **_COMPARISON)
def less_or_equal(a: Values, b: Values) -> Values:
    """Whether A ≤ B, with broadcasting."""
    return a <= b


@pointwise("IsNaN(X) -> Y: bool", onnx=True, no_gradient=["X"], example=[1.0, np.nan, np.inf])
def is_nan(x: Values) -> Values:
    """Whether each element is NaN."""
    return np.isnan(x)


@pointwise("IsInf(X) -> Y: bool", onnx=True, no_gradient=["X"], example=[1.0, -np.inf, np.inf])
def is_inf(x: Values, *, detect_negative: bool = True, detect_positive: bool = True) -> Values:
    """Whether each element is infinite.

    detect_negative: Whether −∞ counts.
    detect_positive: Whether +∞ counts.
    """
    return (x == -np.inf) & detect_negative | (x == np.inf) & detect_positive

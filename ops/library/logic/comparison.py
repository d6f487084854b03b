"""Tests of numbers, which give booleans."""

from typing import Any

import numpy as np

from ops import Array, Sample, pointwise
from opserve.dtypes import ALL, NUMBERS

_COMPARISON: dict[str, Any] = {
    "onnx": True,
    "broadcast": True,
    "no_gradient": ["A", "B"],
    "example": Sample([1.0, 2.0, 3.0], 2.0),
}


@pointwise("Equal(A, B) -> C: bool", types={"T": ALL}, **_COMPARISON)
def equal(a: Array, b: Array, *, out: Array) -> None:
    """Whether A = B, with broadcasting. NaN equals nothing."""
    np.equal(a, b, out=out)


@pointwise("Greater(A, B) -> C: bool", types={"T": NUMBERS}, **_COMPARISON)
def greater(a: Array, b: Array, *, out: Array) -> None:
    """Whether A > B, with broadcasting."""
    np.greater(a, b, out=out)


@pointwise("GreaterOrEqual(A, B) -> C: bool", types={"T": NUMBERS}, **_COMPARISON)
def greater_or_equal(a: Array, b: Array, *, out: Array) -> None:
    """Whether A ≥ B, with broadcasting."""
    np.greater_equal(a, b, out=out)


@pointwise("Less(A, B) -> C: bool", types={"T": NUMBERS}, **_COMPARISON)
def less(a: Array, b: Array, *, out: Array) -> None:
    """Whether A < B, with broadcasting."""
    np.less(a, b, out=out)


@pointwise("LessOrEqual(A, B) -> C: bool", types={"T": NUMBERS}, **_COMPARISON)
def less_or_equal(a: Array, b: Array, *, out: Array) -> None:
    """Whether A ≤ B, with broadcasting."""
    np.less_equal(a, b, out=out)


@pointwise("IsNaN(X) -> Y: bool", onnx=True, no_gradient=["X"], example=[1.0, np.nan, np.inf])
def is_nan(x: Array, *, out: Array) -> None:
    """Whether each element is NaN."""
    np.isnan(x, out=out)


@pointwise("IsInf(X) -> Y: bool", onnx=True, no_gradient=["X"], example=[1.0, -np.inf, np.inf])
def is_inf(x: Array, *, out: Array, detect_negative: bool = True, detect_positive: bool = True) -> None:
    """Whether each element is infinite.

    detect_negative: Whether −∞ counts.
    detect_positive: Whether +∞ counts.
    """
    if detect_negative and detect_positive:
        np.isinf(x, out=out)
    elif detect_negative or detect_positive:
        np.equal(x, np.inf if detect_positive else -np.inf, out=out)
    else:
        out.fill(False)

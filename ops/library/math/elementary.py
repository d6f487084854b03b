"""Elementary functions on blocks."""

import numpy as np

from opserve.dtypes import Array

sinh, cosh, tan, cbrt, expm1, log1p = np.sinh, np.cosh, np.tan, np.cbrt, np.expm1, np.log1p
arcsin, arccos, arctan = np.arcsin, np.arccos, np.arctan
arcsinh, arccosh, arctanh = np.arcsinh, np.arccosh, np.arctanh


def one_minus_square(x: Array, out: Array) -> None:
    """1 − x², without cancellation near ±1."""
    np.subtract(1, x, out=out)
    out *= 1 + x


def logistic_slope(t: Array) -> None:
    """Replace t ≤ 0 with eᵗ / (1 + eᵗ)²."""
    np.exp(t, out=t)
    denominator = t + 1
    t /= np.square(denominator, out=denominator)

"""The error function."""

import math

import numpy as np

from ops import GO, Array, I, Node, pointwise
from ops.library.math import coefficients
from ops.runtime.vector import patch, polynomial
from opserve.dtypes import FLOAT64


@pointwise(
    "Erf(input) -> output", onnx=True, flops=18, gradient=Node("ErfGradient", I(0), GO(0)), example=[-1.0, 0.0, 0.5]
)
def erf(x: Array, *, out: Array) -> None:
    """The error function of each element."""
    if x.dtype == FLOAT64:
        from scipy import special

        special.erf(x, out=out)
        return
    # x / √(x² + r), where r falls from π/4 to 0. It is odd, never passes 1, and needs no exponential.
    square = np.square(x)
    polynomial(coefficients.ERF, square, out)
    np.square(out, out=out)
    np.square(out, out=out)
    np.divide(1, out, out=out)
    out += square
    np.sqrt(out, out=out)
    np.divide(x, out, out=out)
    patch(square == np.inf, np.sign, x, out=out)


@pointwise("ErfGradient(X, dY) -> dX", flops=5)
def erf_gradient(x: Array, dy: Array, *, out: Array) -> None:
    """dY · 2 exp(−X²) / √π."""
    np.square(x, out=out)
    np.negative(out, out=out)
    np.exp(out, out=out)
    out *= 2 / math.sqrt(math.pi)
    out *= dy

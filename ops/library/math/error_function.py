"""The error function."""

import math

import numpy as np

from ops import GO, Array, I, Node, pointwise


@pointwise("Erf(input) -> output", onnx=True, gradient=Node("ErfGradient", I(0), GO(0)), example=[-1.0, 0.0, 0.5])
def erf(x: Array, *, out: Array) -> None:
    """The error function of each element."""
    from scipy import special

    special.erf(x, out=out)


@pointwise("ErfGradient(X, dY) -> dX", flops=5)
def erf_gradient(x: Array, dy: Array, *, out: Array) -> None:
    """dY · 2 exp(−X²) / √π."""
    np.square(x, out=out)
    np.negative(out, out=out)
    np.exp(out, out=out)
    out *= 2 / math.sqrt(math.pi)
    out *= dy

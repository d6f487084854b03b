"""The hyperbolic functions."""

import numpy as np

from ops import GO, Array, I, Node, pointwise
from opserve.dtypes import ALL, FLOATS


@pointwise("Sinh(input) -> output", onnx=True, gradient=Node("SinhGradient", GO(0), I(0)), example=[0.5, -2.0])
def sinh(x: Array, *, out: Array) -> None:
    """Hyperbolic sine of each element."""
    np.sinh(x, out=out)


@pointwise("SinhGradient(dY, X) -> dX")
def sinh_gradient(dy: Array, x: Array, *, out: Array) -> None:
    """dY · cosh X."""
    np.cosh(x, out=out)
    out *= dy


@pointwise(
    "Tanh(input) -> output: F",
    types={"T": ALL, "F": FLOATS},
    as_float=True,
    onnx=True,
    aliases=["tanh"],
    inplace=[(0, 0)],
    one_pass=True,
    gradient=Node("tanh_bp", I(0), GO(0)),
    example=[0.5, -2.0],
)
def tanh(x: Array, *, out: Array) -> None:
    """Hyperbolic tangent of each element.

    Booleans and integers of 8 or 16 bits give float32, and wider integers float64.
    """
    np.tanh(x, out=out)


@pointwise(
    "tanh_bp(X: S, epsilon) -> dX", types={"S": ALL}, as_float=True, aliases=["TanhGrad"], inplace=[(0, 0)], flops=4
)
def tanh_bp(x: Array, dy: Array, *, out: Array) -> None:
    """epsilon · sech² X, which stays accurate in the tails."""
    np.cosh(x, out=out)
    np.reciprocal(out, out=out)
    out *= out * dy


@pointwise("TanhGradient(Y, dY) -> dX", inplace=[(1, 0)], flops=4, domain={"Y": (-1, 1)})
def tanh_gradient(y: Array, dy: Array, *, out: Array) -> None:
    """dY · (1 − Y²)."""
    np.subtract(1, y, out=out)
    out *= 1 + y
    out *= dy

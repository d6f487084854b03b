"""The hyperbolic functions and their inverses."""

import numpy as np

from ops import GO, Array, I, Node, pointwise
from ops.library.math import elementary
from ops.library.math.libnd4j import backprop, float_valued
from ops.runtime.vector import patch


@pointwise("Sinh(input) -> output", onnx=True, gradient=Node("SinhGradient", GO(0), I(0)), example=[0.5, -2.0])
def sinh(x: Array, *, out: Array) -> None:
    """Hyperbolic sine of each element."""
    elementary.sinh(x, out)


@pointwise("SinhGradient(dY, X) -> dX")
def sinh_gradient(dy: Array, x: Array, *, out: Array) -> None:
    """dY · cosh X."""
    elementary.cosh(x, out)
    out *= dy


@pointwise("Cosh(input) -> output", onnx=True, gradient=Node("CoshGradient", GO(0), I(0)), example=[0.5, -2.0])
def cosh(x: Array, *, out: Array) -> None:
    """Hyperbolic cosine of each element."""
    elementary.cosh(x, out)


@pointwise("CoshGradient(dY, X) -> dX")
def cosh_gradient(dy: Array, x: Array, *, out: Array) -> None:
    """dY · sinh X."""
    elementary.sinh(x, out)
    out *= dy


@float_valued(
    "Tanh(input) -> output",
    onnx=True,
    aliases=["tanh"],
    one_pass=True,
    gradient=Node("tanh_bp", I(0), GO(0)),
    example=[0.5, -2.0],
)
def tanh(x: Array, *, out: Array) -> None:
    """Hyperbolic tangent of each element.

    Booleans and integers of 8 or 16 bits give float32, and wider integers float64.
    """
    np.tanh(x, out=out)


@backprop("tanh_bp", aliases=["TanhGrad"], flops=4)
def tanh_bp(x: Array, dy: Array, *, out: Array) -> None:
    """epsilon · sech² X, which stays accurate in the tails."""
    elementary.cosh(x, out)
    # The square of cosh would overflow while the result is still above 0.
    np.divide(dy / out, out, out=out)


@pointwise("TanhGradient(Y, dY) -> dX", inplace=[(1, 0)], flops=4, domain={"Y": (-1, 1)})
def tanh_gradient(y: Array, dy: Array, *, out: Array) -> None:
    """dY · (1 − Y²)."""
    elementary.one_minus_square(y, out)
    out *= dy


@pointwise(
    "Asinh(input) -> output",
    onnx=True,
    inplace=[(0, 0)],
    gradient=Node("AsinhGradient", I(0), GO(0)),
    example=[0.5, -2.0],
)
def asinh(x: Array, *, out: Array) -> None:
    """Inverse hyperbolic sine of each element."""
    elementary.arcsinh(x, out)


@pointwise("AsinhGradient(X, dY) -> dX", flops=4)
def asinh_gradient(x: Array, dy: Array, *, out: Array) -> None:
    """dY / √(1 + X²)."""
    np.square(x, out=out)
    out += 1
    np.sqrt(out, out=out)
    patch(out == np.inf, np.abs, x, out=out)
    np.divide(dy, out, out=out)


@pointwise(
    "Acosh(input) -> output",
    onnx=True,
    inplace=[(0, 0)],
    domain=(1.1, 5),
    gradient=Node("AcoshGradient", I(0), GO(0)),
    example=[1.5, 10.0],
)
def acosh(x: Array, *, out: Array) -> None:
    """Inverse hyperbolic cosine of each element, which is NaN below 1."""
    elementary.arccosh(x, out)


@pointwise("AcoshGradient(X, dY) -> dX", flops=6, domain={"X": (1.1, 5)})
def acosh_gradient(x: Array, dy: Array, *, out: Array) -> None:
    """dY / √(X² − 1)."""
    root = x - 1
    np.divide(dy, np.sqrt(root, out=root), out=out)
    np.add(x, 1, out=root)
    out /= np.sqrt(root, out=root)


@pointwise(
    "Atanh(input) -> output",
    onnx=True,
    inplace=[(0, 0)],
    domain=(-0.9, 0.9),
    gradient=Node("AtanhGradient", I(0), GO(0)),
    example=[-0.5, 0.9],
)
def atanh(x: Array, *, out: Array) -> None:
    """Inverse hyperbolic tangent of each element, which is NaN outside [−1, 1]."""
    elementary.arctanh(x, out)


@pointwise("AtanhGradient(X, dY) -> dX", flops=4, domain={"X": (-0.9, 0.9)})
def atanh_gradient(x: Array, dy: Array, *, out: Array) -> None:
    """dY / (1 − X²)."""
    elementary.one_minus_square(x, out)
    np.divide(dy, out, out=out)

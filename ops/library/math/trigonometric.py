"""The circular functions and their inverses."""

import numpy as np

from ops import GO, Array, I, Node, pointwise
from ops.library.math import elementary
from ops.runtime.vector import patch

_INSIDE_UNIT = (-0.9, 0.9)


@pointwise("Sin(input) -> output", onnx=True, gradient=Node("SinGradient", I(0), GO(0)), example=[0.0, 1.0, 3.0])
def sin(x: Array, *, out: Array) -> None:
    """Sine of each element, in radians."""
    np.sin(x, out=out)


@pointwise("SinGradient(X, dY) -> dX", flops=2)
def sin_gradient(x: Array, dy: Array, *, out: Array) -> None:
    """dY · cos X."""
    np.cos(x, out=out)
    out *= dy


@pointwise("Cos(input) -> output", onnx=True, gradient=Node("CosGradient", I(0), GO(0)), example=[0.0, 1.0, 3.0])
def cos(x: Array, *, out: Array) -> None:
    """Cosine of each element, in radians."""
    np.cos(x, out=out)


@pointwise("CosGradient(X, dY) -> dX", flops=3)
def cos_gradient(x: Array, dy: Array, *, out: Array) -> None:
    """−dY · sin X."""
    np.sin(x, out=out)
    out *= dy
    np.negative(out, out=out)


@pointwise(
    "Tan(input) -> output",
    onnx=True,
    domain=(-1.4, 1.4),
    gradient=Node("TanGradient", I(0), GO(0)),
    example=[0.0, 1.0, 3.0],
)
def tan(x: Array, *, out: Array) -> None:
    """Tangent of each element, in radians."""
    elementary.tan(x, out)


@pointwise("TanGradient(X, dY) -> dX", flops=3, domain={"X": (-1.4, 1.4)})
def tan_gradient(x: Array, dy: Array, *, out: Array) -> None:
    """dY / cos² X."""
    np.cos(x, out=out)
    np.square(out, out=out)
    np.divide(dy, out, out=out)


@pointwise(
    "Asin(input) -> output",
    onnx=True,
    domain=_INSIDE_UNIT,
    gradient=Node("AsinGradient", I(0), GO(0)),
    example=[-0.5, 0.0, 0.9],
)
def asin(x: Array, *, out: Array) -> None:
    """Inverse sine of each element, from −π/2 to π/2. It is NaN outside [−1, 1]."""
    elementary.arcsin(x, out)


@pointwise("AsinGradient(X, dY) -> dX", flops=5, domain={"X": _INSIDE_UNIT})
def asin_gradient(x: Array, dy: Array, *, out: Array) -> None:
    """dY / √(1 − X²)."""
    elementary.one_minus_square(x, out)
    np.sqrt(out, out=out)
    np.divide(dy, out, out=out)


@pointwise(
    "Acos(input) -> output",
    onnx=True,
    domain=_INSIDE_UNIT,
    gradient=Node("AcosGradient", I(0), GO(0)),
    example=[-0.5, 0.0, 0.9],
)
def acos(x: Array, *, out: Array) -> None:
    """Inverse cosine of each element, from 0 to π. It is NaN outside [−1, 1]."""
    elementary.arccos(x, out)


@pointwise("AcosGradient(X, dY) -> dX", flops=6, domain={"X": _INSIDE_UNIT})
def acos_gradient(x: Array, dy: Array, *, out: Array) -> None:
    """−dY / √(1 − X²)."""
    asin_gradient(x, dy, out=out)
    np.negative(out, out=out)


@pointwise("Atan(input) -> output", onnx=True, gradient=Node("AtanGradient", I(0), GO(0)), example=[-1.0, 0.0, 10.0])
def atan(x: Array, *, out: Array) -> None:
    """Inverse tangent of each element, from −π/2 to π/2."""
    elementary.arctan(x, out)


@pointwise("AtanGradient(X, dY) -> dX", flops=3)
def atan_gradient(x: Array, dy: Array, *, out: Array) -> None:
    """dY / (1 + X²)."""
    np.square(x, out=out)
    overflowed = out == np.inf
    out += 1
    np.divide(dy, out, out=out)
    patch(overflowed, lambda x, dy: dy / x / x, x, dy, out=out)

"""Sigmoid and its integral, Softplus."""

import numpy as np

from ops import GO, Array, I, Node, pointwise
from ops.library.math import elementary
from ops.library.math.hyperbolic import tanh_bp
from ops.library.math.libnd4j import backprop, float_valued
from ops.runtime.vector import filled

# Past this, 1 + eˣ rounds to eˣ even in float64, and the square of eˣ still fits float32.
SATURATION = 42


def capped_exp(x: Array, out: Array | None = None) -> Array:
    """eˣ, held where the functions of it have saturated, so that a quotient is never infinity over infinity."""
    capped: Array = np.minimum(x, filled(SATURATION, x), out=out)
    return np.exp(capped, out=capped)


@float_valued(
    "Sigmoid(X) -> Y",
    onnx=True,
    aliases=["sigmoid"],
    one_pass=True,
    flops=3,
    gradient=Node("sigmoid_bp", I(0), GO(0)),
    example=[-2.0, 0.0, 2.0],
)
def sigmoid(x: Array, *, out: Array) -> None:
    """1 / (1 + e⁻ˣ) of each element."""
    capped_exp(x, out)
    out /= out + 1


@backprop("sigmoid_bp", flops=5)
def sigmoid_bp(x: Array, dy: Array, *, out: Array) -> None:
    """epsilon · sigmoid(X) · sigmoid(−X), which stays accurate in the tails."""
    tanh_bp(x * 0.5, dy, out=out)
    out *= 0.25


@pointwise("SigmoidGradient(Y, dY) -> dX", inplace=[(1, 0)], flops=3, domain={"Y": (0, 1)})
def sigmoid_gradient(y: Array, dy: Array, *, out: Array) -> None:
    """dY · Y · (1 − Y)."""
    np.subtract(1, y, out=out)
    out *= y
    out *= dy


@float_valued(
    "Softplus(X) -> Y",
    onnx=True,
    aliases=["softplus"],
    flops=3,
    gradient=Node("softplus_bp", I(0), GO(0)),
    example=[-2.0, 0.0, 100.0],
)
def softplus(x: Array, *, out: Array) -> None:
    """log(1 + eˣ) of each element."""
    elementary.log1p(capped_exp(x), out)
    np.maximum(out, x, out=out)


@backprop("softplus_bp", aliases=["SoftplusGrad"], flops=4)
def softplus_bp(x: Array, dy: Array, *, out: Array) -> None:
    """epsilon · sigmoid(X)."""
    sigmoid(x, out=out)
    out *= dy


@pointwise("SoftplusGradient(Y, dY) -> dX", inplace=[(1, 0)], flops=3, domain={"Y": (0, 3)})
def softplus_gradient(y: Array, dy: Array, *, out: Array) -> None:
    """dY · (1 − exp(−Y))."""
    elementary.expm1(-y, out)
    out *= dy
    np.negative(out, out=out)

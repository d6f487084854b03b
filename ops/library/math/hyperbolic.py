"""The hyperbolic functions and their inverses."""

import numpy as np

from ops import Values, pointwise
from ops.core.declare import Backward
from ops.formula.composed import one_minus_square
from ops.library.math.libnd4j import IN_PLACE, backprop, float_valued


@pointwise(
    "Sinh(input) -> output",
    onnx=True,
    backward=[Backward("SinhGradient(dY, X) -> dX", "dY · cosh X.")],
    example=[0.5, -2.0],
)
def sinh(x: Values) -> Values:
    """Hyperbolic sine of each element."""
    return np.sinh(x)


@pointwise(
    "Cosh(input) -> output",
    onnx=True,
    backward=[Backward("CoshGradient(dY, X) -> dX", "dY · sinh X.")],
    example=[0.5, -2.0],
)
def cosh(x: Values) -> Values:
    """Hyperbolic cosine of each element."""
    return np.cosh(x)


@float_valued(
    "Tanh(input) -> output",
    onnx=True,
    aliases=["tanh"],
    backward=[
        backprop("tanh_bp", "epsilon · sech² X, which stays accurate in the tails.", aliases=["TanhGrad"], flops=4)
    ],
    example=[0.5, -2.0],
)
def tanh(x: Values) -> Values:
    """Hyperbolic tangent of each element.

    Booleans and integers of 8 or 16 bits give float32, and wider integers float64.
    """
    return np.tanh(x)


@pointwise("TanhGradient(Y, dY) -> dX", gradient_of="Tanh", inplace=[(1, 0)], flops=4, domain={"Y": (-1, 1)})
def tanh_gradient(y: Values, dy: Values) -> Values:
    """dY · (1 − Y²)."""
    return dy * one_minus_square(y)


@pointwise(
    "Asinh(input) -> output",
    onnx=True,
    inplace=IN_PLACE,
    backward=[Backward("AsinhGradient(X, dY) -> dX", "dY / √(1 + X²).", flops=4)],
    example=[0.5, -2.0],
)
def asinh(x: Values) -> Values:
    """Inverse hyperbolic sine of each element."""
    return np.arcsinh(x)


@pointwise(
    "Acosh(input) -> output",
    onnx=True,
    inplace=IN_PLACE,
    domain=(1.1, 5),
    backward=[Backward("AcoshGradient(X, dY) -> dX", "dY / √(X² − 1).", flops=6)],
    example=[1.5, 10.0],
)
def acosh(x: Values) -> Values:
    """Inverse hyperbolic cosine of each element, which is NaN below 1."""
    return np.arccosh(x)


@pointwise(
    "Atanh(input) -> output",
    onnx=True,
    inplace=IN_PLACE,
    domain=(-0.9, 0.9),
    backward=[Backward("AtanhGradient(X, dY) -> dX", "dY / (1 − X²).", flops=4)],
    example=[-0.5, 0.9],
)
def atanh(x: Values) -> Values:
    """Inverse hyperbolic tangent of each element, which is NaN outside [−1, 1]."""
    return np.arctanh(x)

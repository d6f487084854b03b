"""Sigmoid and its integral, Softplus."""

import numpy as np

from ops import Values, pointwise
from ops.formula.elementary import logistic_density
from ops.library.math.libnd4j import backprop, float_valued


@float_valued(
    "Sigmoid(X) -> Y",
    onnx=True,
    aliases=["sigmoid"],
    flops=3,
    slope=logistic_density,
    backward=[
        backprop("sigmoid_bp", "epsilon · sigmoid(X) · sigmoid(−X), which stays accurate in the tails.", flops=5)
    ],
    example=[-2.0, 0.0, 2.0],
)
def sigmoid(x: Values) -> Values:
    """1 / (1 + e⁻ˣ) of each element."""
    small = np.exp(-abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


@pointwise("SigmoidGradient(Y, dY) -> dX", gradient_of="Sigmoid", inplace=[(1, 0)], flops=3, domain={"Y": (0, 1)})
def sigmoid_gradient(y: Values, dy: Values) -> Values:
    """dY · Y · (1 − Y)."""
    return dy * (y * (1 - y))


@float_valued(
    "Softplus(X) -> Y",
    onnx=True,
    aliases=["softplus"],
    flops=3,
    slope=sigmoid,
    backward=[backprop("softplus_bp", "epsilon · sigmoid(X).", aliases=["SoftplusGrad"], flops=4)],
    example=[-2.0, 0.0, 100.0],
)
def softplus(x: Values) -> Values:
    """log(1 + eˣ) of each element."""
    return np.clip(x, 0, None) + np.log1p(np.exp(-abs(x)))


@pointwise("SoftplusGradient(Y, dY) -> dX", gradient_of="Softplus", inplace=[(1, 0)], flops=3, domain={"Y": (0, 3)})
def softplus_gradient(y: Values, dy: Values) -> Values:
    """dY · (1 − exp(−Y))."""
    return -dy * np.expm1(-y)

"""The circular functions and their inverses."""

import numpy as np

from ops import Values, pointwise
from ops.core.declare import Backward


@pointwise(
    "Sin(input) -> output",
    onnx=True,
    backward=[Backward("SinGradient(X, dY) -> dX", "dY · cos X.", flops=2)],
    example=[0.0, 1.0, 3.0],
)
def sin(x: Values) -> Values:
    """Sine of each element, in radians."""
    return np.sin(x)


@pointwise(
    "Cos(input) -> output",
    onnx=True,
    backward=[Backward("CosGradient(X, dY) -> dX", "−dY · sin X.", flops=3)],
    example=[0.0, 1.0, 3.0],
)
def cos(x: Values) -> Values:
    """Cosine of each element, in radians."""
    return np.cos(x)


@pointwise(
    "Tan(input) -> output",
    onnx=True,
    domain=(-1.4, 1.4),
    backward=[Backward("TanGradient(X, dY) -> dX", "dY / cos² X.", flops=3)],
    example=[0.0, 1.0, 3.0],
)
def tan(x: Values) -> Values:
    """Tangent of each element, in radians."""
    return np.tan(x)


@pointwise(
    "Asin(input) -> output",
    onnx=True,
    domain=(-0.9, 0.9),
    backward=[Backward("AsinGradient(X, dY) -> dX", "dY / √(1 − X²).", flops=5)],
    example=[-0.5, 0.0, 0.9],
)
def asin(x: Values) -> Values:
    """Inverse sine of each element, from −π/2 to π/2. It is NaN outside [−1, 1]."""
    return np.arcsin(x)


@pointwise(
    "Acos(input) -> output",
    onnx=True,
    domain=(-0.9, 0.9),
    backward=[Backward("AcosGradient(X, dY) -> dX", "−dY / √(1 − X²).", flops=6)],
    example=[-0.5, 0.0, 0.9],
)
def acos(x: Values) -> Values:
    """Inverse cosine of each element, from 0 to π. It is NaN outside [−1, 1]."""
    return np.arccos(x)


@pointwise(
    "Atan(input) -> output",
    onnx=True,
    backward=[Backward("AtanGradient(X, dY) -> dX", "dY / (1 + X²).", flops=3)],
    example=[-1.0, 0.0, 10.0],
)
def atan(x: Values) -> Values:
    """Inverse tangent of each element, from −π/2 to π/2."""
    return np.arctan(x)

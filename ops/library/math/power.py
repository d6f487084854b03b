"""Fixed powers and roots. Each gradient multiplies dY in first, since a slope alone may not fit."""

import numpy as np

from ops import GO, I, Node, O, Values, pointwise
from ops.core.declare import Backward
from ops.formula import formula
from ops.library.math.libnd4j import IN_PLACE, backprop
from opserve.dtypes import NUMBERS

_POSITIVE = (0.1, 4.0)


@pointwise(
    "Sqr(X) -> Y",
    types={"T": NUMBERS},
    inplace=IN_PLACE,
    backward=[Backward("SqrGradient(X, dY) -> dX", "dY · 2X.", inplace=[(1, 0)], flops=2)],
    example=[-3.0, 0.5],
)
def sqr(x: Values) -> Values:
    """x² of each element."""
    return x * x


@pointwise("CubeGradient(dY, X) -> dX", gradient_of="Cube", types={"T": NUMBERS}, flops=3)
def cube_gradient(dy: Values, x: Values) -> Values:
    """dY · 3X²."""
    return dy * x * 3 * x


@pointwise(
    "Cube(X) -> Y",
    types={"T": NUMBERS},
    aliases=["cube"],
    inplace=IN_PLACE,
    flops=2,
    gradient=Node("CubeGradient", GO(0), I(0)),
    backward=[backprop("cube_bp", "epsilon · 3X².", flops=3)],
    example=[-3.0, 0.5],
)
@formula(pull=cube_gradient)
def cube(x: Values) -> Values:
    """x³ of each element."""
    return x * x * x


@pointwise(
    "Reciprocal(X) -> Y",
    onnx=True,
    inplace=IN_PLACE,
    domain=(0.3, 4.0),
    gradient=Node("ReciprocalGradient", O(0), GO(0)),
    example=[-4.0, 2.0],
)
def reciprocal(x: Values) -> Values:
    """1 / x of each element."""
    return 1 / x


@pointwise("ReciprocalGradient(Y, dY) -> dX", gradient_of="Reciprocal", inplace=[(1, 0)], flops=3)
def reciprocal_gradient(y: Values, dy: Values) -> Values:
    """−dY · Y²."""
    return -(dy * y * y)


@pointwise(
    "Sqrt(X) -> Y",
    onnx=True,
    inplace=IN_PLACE,
    domain=_POSITIVE,
    gradient=Node("SqrtGradient", O(0), GO(0)),
    example=[2.0, 9.0],
)
def sqrt(x: Values) -> Values:
    """Square root of each element."""
    return np.sqrt(x)


@pointwise("SqrtGradient(Y, dY) -> dX", gradient_of="Sqrt", inplace=[(1, 0)], flops=2, domain={"Y": _POSITIVE})
def sqrt_gradient(y: Values, dy: Values) -> Values:
    """dY / 2Y."""
    return dy / (2 * y)


@pointwise(
    "Rsqrt(X) -> Y",
    inplace=IN_PLACE,
    flops=2,
    domain=_POSITIVE,
    gradient=Node("RsqrtGradient", GO(0), O(0)),
    example=[0.25, 4.0],
)
def rsqrt(x: Values) -> Values:
    """1 / √x of each element."""
    return 1 / np.sqrt(x)


@pointwise("RsqrtGradient(dY, Y) -> dX", gradient_of="Rsqrt", inplace=IN_PLACE, flops=4, domain={"Y": _POSITIVE})
def rsqrt_gradient(dy: Values, y: Values) -> Values:
    """−dY · Y³ / 2."""
    return dy * (y * -0.5) * y * y


@pointwise(
    "Cbrt(X) -> Y", inplace=IN_PLACE, domain=_POSITIVE, gradient=Node("CbrtGradient", GO(0), O(0)), example=[-8.0, 2.0]
)
def cbrt(x: Values) -> Values:
    """Real cube root of each element."""
    return np.cbrt(x)


@pointwise("CbrtGradient(dY, Y) -> dX", gradient_of="Cbrt", inplace=IN_PLACE, flops=3, domain={"Y": _POSITIVE})
def cbrt_gradient(dy: Values, y: Values) -> Values:
    """dY / 3Y²."""
    return dy / (3 * y) / y

"""Fixed powers and roots."""

import numpy as np

from ops import GO, Array, I, Node, O, pointwise
from ops.library.math import elementary
from ops.library.math.libnd4j import backprop
from opserve.dtypes import NUMBERS

_POSITIVE = (0.1, 4.0)


@pointwise(
    "Sqr(X) -> Y",
    types={"T": NUMBERS},
    inplace=[(0, 0)],
    one_pass=True,
    gradient=Node("SqrGradient", I(0), GO(0)),
    example=[-3.0, 0.5],
)
def sqr(x: Array, *, out: Array) -> None:
    """x² of each element."""
    np.square(x, out=out)


@pointwise("SqrGradient(X, dY) -> dX", inplace=[(1, 0)], one_pass=True, flops=2)
def sqr_gradient(x: Array, dy: Array, *, out: Array) -> None:
    """dY · 2X."""
    np.multiply(x, dy, out=out)
    out *= 2


@pointwise(
    "Cube(X) -> Y",
    types={"T": NUMBERS},
    aliases=["cube"],
    inplace=[(0, 0)],
    flops=2,
    gradient=Node("CubeGradient", GO(0), I(0)),
    example=[-3.0, 0.5],
)
def cube(x: Array, *, out: Array) -> None:
    """x³ of each element."""
    np.square(x, out=out)
    out *= x


@backprop("cube_bp", flops=3)
def cube_bp(x: Array, dy: Array, *, out: Array) -> None:
    """epsilon · 3X²."""
    np.multiply(x, dy, out=out)
    out *= 3
    out *= x


@pointwise("CubeGradient(dY, X) -> dX", types={"T": NUMBERS}, flops=3)
def cube_gradient(dy: Array, x: Array, *, out: Array) -> None:
    """dY · 3X²."""
    cube_bp(x, dy, out=out)


@pointwise(
    "Reciprocal(X) -> Y",
    onnx=True,
    inplace=[(0, 0)],
    one_pass=True,
    domain=(0.3, 4.0),
    gradient=Node("ReciprocalGradient", O(0), GO(0)),
    example=[-4.0, 2.0],
)
def reciprocal(x: Array, *, out: Array) -> None:
    """1 / x of each element."""
    np.divide(1, x, out=out)


@pointwise("ReciprocalGradient(Y, dY) -> dX", inplace=[(1, 0)], flops=3)
def reciprocal_gradient(y: Array, dy: Array, *, out: Array) -> None:
    """−dY · Y²."""
    np.multiply(y, dy, out=out)
    out *= y
    np.negative(out, out=out)


@pointwise(
    "Sqrt(X) -> Y",
    onnx=True,
    inplace=[(0, 0)],
    one_pass=True,
    domain=_POSITIVE,
    gradient=Node("SqrtGradient", O(0), GO(0)),
    example=[2.0, 9.0],
)
def sqrt(x: Array, *, out: Array) -> None:
    """Square root of each element."""
    np.sqrt(x, out=out)


@pointwise("SqrtGradient(Y, dY) -> dX", inplace=[(1, 0)], flops=2, domain={"Y": _POSITIVE})
def sqrt_gradient(y: Array, dy: Array, *, out: Array) -> None:
    """dY / 2Y."""
    np.multiply(y, 2, out=out)
    np.divide(dy, out, out=out)


@pointwise(
    "Rsqrt(X) -> Y",
    inplace=[(0, 0)],
    one_pass=True,
    flops=2,
    domain=_POSITIVE,
    gradient=Node("RsqrtGradient", GO(0), O(0)),
    example=[0.25, 4.0],
)
def rsqrt(x: Array, *, out: Array) -> None:
    """1 / √x of each element."""
    np.sqrt(x, out=out)
    np.divide(1, out, out=out)


@pointwise("RsqrtGradient(dY, Y) -> dX", inplace=[(0, 0)], flops=4, domain={"Y": _POSITIVE})
def rsqrt_gradient(dy: Array, y: Array, *, out: Array) -> None:
    """−dY · Y³ / 2."""
    np.multiply(y, -0.5, out=out)
    out *= dy
    out *= y
    out *= y


@pointwise(
    "Cbrt(X) -> Y", inplace=[(0, 0)], domain=_POSITIVE, gradient=Node("CbrtGradient", GO(0), O(0)), example=[-8.0, 2.0]
)
def cbrt(x: Array, *, out: Array) -> None:
    """Real cube root of each element."""
    elementary.cbrt(x, out)


@pointwise("CbrtGradient(dY, Y) -> dX", inplace=[(0, 0)], flops=3, domain={"Y": _POSITIVE})
def cbrt_gradient(dy: Array, y: Array, *, out: Array) -> None:
    """dY / 3Y²."""
    np.square(y, out=out)
    out *= 3
    np.divide(dy, out, out=out)

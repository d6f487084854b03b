"""Exponentials and logarithms."""

import math

import numpy as np

from ops import GO, Array, I, Node, O, Spec, pointwise, require
from ops.library.math import elementary
from ops.runtime.vector import keep


@pointwise(
    "Exp(input) -> output",
    onnx=True,
    inplace=[(0, 0)],
    one_pass=True,
    gradient=Node("Mul", O(0), GO(0)),
    example=[-1.0, 0.0, 1.0],
)
def exp(x: Array, *, out: Array) -> None:
    """eˣ of each element."""
    np.exp(x, out=out)


@pointwise(
    "Expm1(input) -> output",
    onnx=True,
    inplace=[(0, 0)],
    gradient=Node("Mul", Node("Exp", I(0)), GO(0)),
    example=[1e-10, 1.0],
)
def expm1(x: Array, *, out: Array) -> None:
    """eˣ − 1 of each element, accurate near 0."""
    elementary.expm1(x, out)


@pointwise(
    "Log(input) -> output",
    onnx=True,
    inplace=[(0, 0)],
    one_pass=True,
    domain=(0.1, 4),
    gradient=Node("LogGradient", I(0), GO(0)),
    example=[1.0, 10.0],
)
def log(x: Array, *, out: Array) -> None:
    """Natural logarithm of each element."""
    np.log(x, out=out)


@pointwise("LogGradient(X, dY) -> dX", inplace=[(1, 0)], one_pass=True, domain={"X": (0.1, 4)})
def log_gradient(x: Array, dy: Array, *, out: Array) -> None:
    """dY / X."""
    np.divide(dy, x, out=out)


@pointwise(
    "Log1p(input) -> output",
    onnx=True,
    aliases=["log1p"],
    inplace=[(0, 0)],
    domain=(-0.9, 3),
    gradient=Node("Log1pGradient", I(0), GO(0)),
    example=[1e-10, 1.0],
)
def log1p(x: Array, *, out: Array) -> None:
    """log(1 + x) of each element, accurate near 0."""
    elementary.log1p(x, out)


@pointwise("Log1pGradient(X, dY) -> dX", flops=2, domain={"X": (-0.9, 3)})
def log1p_gradient(x: Array, dy: Array, *, out: Array) -> None:
    """dY / (1 + X)."""
    np.add(x, 1, out=out)
    np.divide(dy, out, out=out)


def _check_margin(*_: Spec, eps: float) -> None:
    require(0 <= eps < 0.5, "eps", "needs eps to be at least 0 and below 0.5.")


@pointwise(
    "Logit(X) -> Y",
    validate=_check_margin,
    inplace=[(0, 0)],
    flops=5,
    domain=(0.02, 0.98),
    gradient=Node("LogitGradient", I(0), GO(0)),
    example=[0.0, 0.5, 0.9],
)
def logit(x: Array, *, out: Array, eps: float = 1e-6) -> None:
    """log(p / (1 − p)), where p is each element clipped to [eps, 1 − eps].

    eps: How far p is kept from 0 and 1.
    """
    x.clip(0, 1, out=out)
    out /= 1 - out
    np.log(out, out=out)
    # Clipping the result is the same as clipping p, where 1 − eps would lose most digits of eps.
    if eps:
        limit = math.log1p(-eps) - math.log(eps)
        out.clip(-limit, limit, out=out)


@pointwise("LogitGradient(X, dY) -> dX", validate=_check_margin, flops=3, domain={"X": (0.02, 0.98)})
def logit_gradient(x: Array, dy: Array, *, out: Array, eps: float = 1e-6) -> None:
    """dY / (X · (1 − X)), and 0 where X was clipped.

    eps: How far Logit kept X from 0 and 1.
    """
    np.subtract(1, x, out=out)
    clipped = (x < eps) | (out < eps)
    out *= x
    np.divide(dy, out, out=out)
    keep(~clipped, out, out)

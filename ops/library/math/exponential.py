"""Exponentials, logarithms and the error function."""

import math

import numpy as np

from ops import GO, I, Node, O, Spec, Values, pointwise, require
from ops.core.declare import Backward
from ops.formula import elementary, formula
from ops.library.math.libnd4j import IN_PLACE


@pointwise(
    "Exp(input) -> output", onnx=True, inplace=IN_PLACE, gradient=Node("Mul", O(0), GO(0)), example=[-1.0, 0.0, 1.0]
)
def exp(x: Values) -> Values:
    """eˣ of each element."""
    return np.exp(x)


@pointwise(
    "Expm1(input) -> output", onnx=True, inplace=IN_PLACE, gradient=Node("Exp", I(0)) * GO(0), example=[1e-10, 1.0]
)
def expm1(x: Values) -> Values:
    """eˣ − 1 of each element, accurate near 0."""
    return np.expm1(x)


@pointwise(
    "Log(input) -> output",
    onnx=True,
    inplace=IN_PLACE,
    domain=(0.1, 4),
    backward=[Backward("LogGradient(X, dY) -> dX", "dY / X.", inplace=[(1, 0)])],
    example=[1.0, 10.0],
)
def log(x: Values) -> Values:
    """Natural logarithm of each element."""
    return np.log(x)


@pointwise(
    "Log1p(input) -> output",
    onnx=True,
    aliases=["log1p"],
    inplace=IN_PLACE,
    domain=(-0.9, 3),
    backward=[Backward("Log1pGradient(X, dY) -> dX", "dY / (1 + X).", flops=2)],
    example=[1e-10, 1.0],
)
def log1p(x: Values) -> Values:
    """log(1 + x) of each element, accurate near 0."""
    return np.log1p(x)


def _check_margin(*_: Spec, eps: float) -> None:
    require(0 <= eps < 0.5, "eps", "needs eps to be at least 0 and below 0.5.")


@formula(slope=lambda p: 1 - 2 * p)
def _variance(p: Values) -> Values:
    return p * (1 - p)


@formula(pull=lambda dy, x, eps: np.where((x < eps) | (1 - x < eps), 0, dy / _variance(x)))
def _clipped_logit(x: Values, *, eps: float) -> Values:
    # Clipping the result is the same as clipping p, where 1 − eps would lose most digits of eps.
    p, limit = np.clip(x, 0, 1), math.log1p(-eps) - math.log(eps) if eps else math.inf
    return np.clip(np.log(p / (1 - p)), -limit, limit)


@pointwise(
    "Logit(X) -> Y",
    validate=_check_margin,
    inplace=IN_PLACE,
    flops=5,
    domain=(0.02, 0.98),
    backward=[
        Backward(
            "LogitGradient(X, dY) -> dX",
            "dY / (X · (1 − X)), and 0 where X was clipped.",
            validate=_check_margin,
            flops=3,
        )
    ],
    example=[0.0, 0.5, 0.9],
)
def logit(x: Values, *, eps: float = 1e-6) -> Values:
    """log(p / (1 − p)), where p is each element clipped to [eps, 1 − eps].

    eps: How far p is kept from 0 and 1.
    """
    return _clipped_logit(x, eps=eps)


@pointwise(
    "Erf(input) -> output",
    onnx=True,
    flops=18,
    backward=[Backward("ErfGradient(X, dY) -> dX", "dY · 2 exp(−X²) / √π.", flops=5)],
    example=[-1.0, 0.0, 0.5],
)
def erf(x: Values) -> Values:
    """The error function of each element."""
    return elementary.erf(x)

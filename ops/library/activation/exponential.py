"""The exponential linear units."""

import numpy as np

from ops import GO, Array, I, Node, Spec, pointwise, require
from ops.library.activation.leaky import require_signs_kept
from ops.library.math import elementary
from ops.library.math.libnd4j import backprop, float_valued
from ops.runtime.vector import filled, patch, scaled, select

# The values for which Selu keeps a mean of 0 and a variance of 1.
SELU_ALPHA = 1.6732632423543772
SELU_GAMMA = 1.0507009873554805


@float_valued(
    "Elu(X) -> Y", onnx=True, aliases=["elu"], flops=4, gradient=Node("elu_bp", I(0), GO(0)), example=[-1.0, 0.0, 2.0]
)
def elu(x: Array, *, out: Array, alpha: float = 1.0) -> None:
    """alpha · (eˣ − 1) where x < 0, and x elsewhere.

    alpha: The factor on the negative side.
    """
    zeros = filled(0, x)
    side = np.minimum(x, zeros)
    elementary.expm1_of_negative(side, out)
    if alpha != 1:
        scaled(out, alpha, out)
    out += np.maximum(x, zeros, out=side)


def _exponential_where(mask: Array, exponent: Array, factor: float, dy: Array, out: Array) -> None:
    """factor · exp(exponent) · dy where `mask` holds, and dy elsewhere."""
    np.exp(exponent, out=out)
    scaled(out, factor, out)
    out *= dy
    select(mask, out, dy, out)


@backprop("elu_bp", flops=4)
def elu_bp(x: Array, dy: Array, *, out: Array, alpha: float = 1.0) -> None:
    """epsilon · alpha · exp(X) where X < 0, and epsilon elsewhere.

    alpha: The factor on the negative side.
    """
    if alpha == 1:
        celu_gradient(x, dy, out=out)
    else:
        _exponential_where(x < 0, x, alpha, dy, out)


@pointwise("EluGradient(Y, dY) -> dX", validate=require_signs_kept, inplace=[(1, 0)], flops=3, domain={"Y": (-1, 2)})
def elu_gradient(y: Array, dy: Array, *, out: Array, alpha: float = 1.0) -> None:
    """dY · (Y + alpha) where Y < 0, and dY elsewhere.

    alpha: The factor on the negative side, which must be positive.
    """
    np.add(y, alpha, out=out)
    out *= dy
    select(y < 0, out, dy, out)


@pointwise(
    "Selu(X) -> Y",
    onnx=True,
    inplace=[(0, 0)],
    flops=5,
    gradient=Node("SeluGradientFromX", I(0), GO(0)),
    example=[-1.0, 0.0, 2.0],
)
def selu(x: Array, *, out: Array, alpha: float = SELU_ALPHA, gamma: float = SELU_GAMMA) -> None:
    """gamma · x where x > 0, and gamma · alpha · (eˣ − 1) elsewhere.

    alpha: The factor on the negative side.
    gamma: The factor on both sides.
    """
    elu(x, out=out, alpha=alpha)
    scaled(out, gamma, out)


@pointwise("SeluGradientFromX(X, dY) -> dX", inplace=[(1, 0)], flops=5)
def selu_gradient_from_x(
    x: Array, dy: Array, *, out: Array, alpha: float = SELU_ALPHA, gamma: float = SELU_GAMMA
) -> None:
    """dY · gamma where X > 0, and dY · gamma · alpha · exp(X) elsewhere.

    alpha: The factor on the negative side.
    gamma: The factor on both sides.
    """
    _exponential_where(x <= 0, x, alpha, dy, out)
    scaled(out, gamma, out)


@pointwise("SeluGradient(Y, dY) -> dX", validate=require_signs_kept, inplace=[(1, 0)], flops=4, domain={"Y": (-1.7, 2)})
def selu_gradient(y: Array, dy: Array, *, out: Array, alpha: float = SELU_ALPHA, gamma: float = SELU_GAMMA) -> None:
    """dY · gamma where Y > 0, and dY · (Y + gamma · alpha) elsewhere.

    alpha: The factor on the negative side, which must be positive.
    gamma: The factor on both sides, which must be positive.
    """
    np.add(y, gamma * alpha, out=out)
    out *= dy
    select(y > 0, scaled(dy, gamma), out, out)


@float_valued("selu(X) -> Y", flops=5, gradient=Node("selu_bp", I(0), GO(0)), example=[-1.0, 0.0, 2.0])
def standard_selu(x: Array, *, out: Array) -> None:
    """Selu with its usual constants, alpha ≈ 1.6733 and gamma ≈ 1.0507."""
    selu(x, out=out)


@backprop("selu_bp", flops=5)
def selu_bp(x: Array, dy: Array, *, out: Array) -> None:
    """epsilon times the derivative of selu at X."""
    selu_gradient_from_x(x, dy, out=out)


def _check_divisor(*_: Spec, alpha: float) -> None:
    require(0 < abs(alpha) < np.inf, "alpha", "needs alpha to be finite and not 0, since it divides the input.")


@pointwise(
    "Celu(X) -> Y",
    onnx=True,
    validate=_check_divisor,
    inplace=[(0, 0)],
    flops=5,
    gradient=Node("CeluGradient", I(0), GO(0)),
    example=[-1.0, 0.0, 2.0],
)
def celu(x: Array, *, out: Array, alpha: float = 1.0) -> None:
    """alpha · (exp(x / alpha) − 1) where x < 0, and x elsewhere.

    alpha: The scale of the negative side.
    """
    if alpha == 1:
        elu(x, out=out)
        return
    zeros = filled(0, x)
    side = np.minimum(x, zeros)
    scaled(side, 1 / alpha, side)
    (elementary.expm1_of_negative if alpha > 0 else elementary.expm1)(side, out)
    scaled(out, alpha, out)
    if alpha < 0:
        patch(out == -np.inf, lambda t: alpha * np.exp(t / 2) * np.exp(t / 2), side, out=out)
    out += np.maximum(x, zeros, out=side)


@pointwise("CeluGradient(X, dY) -> dX", validate=_check_divisor, inplace=[(1, 0)], flops=4)
def celu_gradient(x: Array, dy: Array, *, out: Array, alpha: float = 1.0) -> None:
    """dY · exp(X / alpha) where X < 0, and dY elsewhere.

    alpha: The scale of the negative side.
    """
    np.minimum(x, filled(0, x), out=out)
    np.exp(out if alpha == 1 else scaled(out, 1 / alpha, out), out=out)
    out *= dy

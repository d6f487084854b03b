"""The exponential linear units."""

import numpy as np

from ops import Spec, Values, pointwise, require
from ops.core.declare import Backward
from ops.formula import formula, rarely
from ops.formula.composed import scaled
from ops.library.activation.leaky import require_signs_kept
from ops.library.math.libnd4j import IN_PLACE, backprop, float_valued

# The values for which Selu keeps a mean of 0 and a variance of 1.
SELU_ALPHA = 1.6732632423543772
SELU_GAMMA = 1.0507009873554805


def _left(x: Values) -> Values:
    """The negative side alone, so that the other sends no exponential past the range."""
    return np.clip(x, None, 0)


@float_valued(
    "Elu(X) -> Y",
    onnx=True,
    aliases=["elu"],
    flops=4,
    backward=[backprop("elu_bp", "epsilon · alpha · exp(X) where X < 0, and epsilon elsewhere.", flops=4)],
    example=[-1.0, 0.0, 2.0],
)
def elu(x: Values, *, alpha: float = 1.0) -> Values:
    """alpha · (eˣ − 1) where x < 0, and x elsewhere.

    alpha: The factor on the negative side.
    """
    return np.where(x >= 0, x, scaled(np.expm1(_left(x)), alpha))


@pointwise(
    "EluGradient(Y, dY) -> dX",
    gradient_of="Elu",
    validate=require_signs_kept,
    inplace=[(1, 0)],
    flops=3,
    domain={"Y": (-1, 2)},
)
def elu_gradient(y: Values, dy: Values, *, alpha: float = 1.0) -> Values:
    """dY · (Y + alpha) where Y < 0, and dY elsewhere.

    alpha: The factor on the negative side, which must be positive.
    """
    return np.where(y < 0, dy * (y + alpha), dy)


_SELU_GRADIENT = "dY · gamma where X > 0, and dY · gamma · alpha · exp(X) elsewhere."


@pointwise(
    "Selu(X) -> Y",
    onnx=True,
    inplace=IN_PLACE,
    flops=5,
    backward=[Backward("SeluGradientFromX(X, dY) -> dX", _SELU_GRADIENT, inplace=[(1, 0)], flops=5)],
    example=[-1.0, 0.0, 2.0],
)
def selu(x: Values, *, alpha: float = SELU_ALPHA, gamma: float = SELU_GAMMA) -> Values:
    """gamma · x where x > 0, and gamma · alpha · (eˣ − 1) elsewhere.

    alpha: The factor on the negative side.
    gamma: The factor on both sides.
    """
    return np.where(x > 0, scaled(x, gamma), scaled(np.expm1(_left(x)), gamma * alpha))


@pointwise(
    "SeluGradient(Y, dY) -> dX",
    gradient_of="Selu",
    validate=require_signs_kept,
    inplace=[(1, 0)],
    flops=4,
    domain={"Y": (-1.7, 2)},
)
def selu_gradient(y: Values, dy: Values, *, alpha: float = SELU_ALPHA, gamma: float = SELU_GAMMA) -> Values:
    """dY · gamma where Y > 0, and dY · (Y + gamma · alpha) elsewhere.

    alpha: The factor on the negative side, which must be positive.
    gamma: The factor on both sides, which must be positive.
    """
    return np.where(y > 0, scaled(dy, gamma), dy * (y + gamma * alpha))


@float_valued(
    "selu(X) -> Y",
    flops=5,
    backward=[backprop("selu_bp", "epsilon times the derivative of selu at X.", flops=5)],
    example=[-1.0, 0.0, 2.0],
)
def standard_selu(x: Values) -> Values:
    """Selu with its usual constants, alpha ≈ 1.6733 and gamma ≈ 1.0507."""
    return selu(x)


def _check_divisor(*_: Spec, alpha: float) -> None:
    require(0 < abs(alpha) < np.inf, "alpha", "needs alpha to be finite and not 0, since it divides the input.")


@formula(slope=lambda x, alpha: np.exp(scaled(x, 1 / alpha)))
def _stretched_expm1(x: Values, *, alpha: float) -> Values:
    """alpha · (exp(x / alpha) − 1), which may fit where the exponential does not."""
    t = scaled(x, 1 / alpha)
    return rarely(np.expm1(t) == np.inf, alpha * np.exp(t / 2) * np.exp(t / 2), scaled(np.expm1(t), alpha))


_CELU_GRADIENT = "dY · exp(X / alpha) where X < 0, and dY elsewhere."


@pointwise(
    "Celu(X) -> Y",
    onnx=True,
    validate=_check_divisor,
    inplace=IN_PLACE,
    flops=5,
    backward=[
        Backward("CeluGradient(X, dY) -> dX", _CELU_GRADIENT, validate=_check_divisor, inplace=[(1, 0)], flops=4)
    ],
    example=[-1.0, 0.0, 2.0],
)
def celu(x: Values, *, alpha: float = 1.0) -> Values:
    """alpha · (exp(x / alpha) − 1) where x < 0, and x elsewhere.

    alpha: The scale of the negative side.
    """
    return np.where(x >= 0, x, _stretched_expm1(_left(x), alpha=alpha))

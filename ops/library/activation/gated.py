"""Activations of the form x times a gate that rises from 0 to 1.

Their tails are a power times an exponential, and each has a slope and a curvature in that form.
"""

import math
from typing import Literal

import numpy as np

from ops import GO, I, Node, O, Values, pointwise
from ops.core.declare import Backward
from ops.formula import coefficients, formula
from ops.formula.composed import polynomial, rational, scaled
from ops.formula.elementary import times_exp
from opserve.dtypes import FLOAT64

# Gelu's tanh form is x · sigmoid(t), with t = _LINEAR · x + _CUBIC · x³.
_LINEAR = math.sqrt(8 / math.pi)
_CUBIC = 0.044715 * _LINEAR
# Past this, e⁻ˣ times any power of x that we take is 0 even in float64.
_FAR = 800
# By the width of a float in bytes: an |x| past which exp(−x²/2) is 0, and the fits up to there.
_NORMAL_END = {4: 15, 8: 40}
_NORMAL_TAIL = {4: coefficients.NORMAL_TAIL_32, 8: coefficients.NORMAL_TAIL_64}
_GELU_SLOPE = {4: coefficients.GELU_SLOPE_32, 8: coefficients.GELU_SLOPE_64}
_RISE = {4: coefficients.GELU_RISE_32, 8: coefficients.GELU_RISE_64}
_TROUGH = {
    "none": {4: coefficients.GELU_TROUGH_32, 8: coefficients.GELU_TROUGH_64},
    "tanh": {4: coefficients.TANH_GELU_TROUGH_32, 8: coefficients.TANH_GELU_TROUGH_64},
}


def _gate(x: Values, t: Values) -> Values:
    """x · sigmoid(t)."""
    share = x / (1 + np.exp(-abs(t)))
    return np.where(t < 0, times_exp(share, -abs(t)), share)


def _gate_slope(t: Values, growth: Values) -> Values:
    """The derivative of x · sigmoid(t), where `growth` is x · t′."""
    small = np.exp(-abs(t))
    share = np.where(t < 0, 1 + growth + small, 1 + small + growth * small) / (1 + small * (2 + small))
    return np.where(t < 0, times_exp(share, -abs(t)), share)


def _gate_curvature(t: Values, bend: Values, square: Values) -> Values:
    """The second derivative of x · sigmoid(t), where `bend` is 2t′ + x · t″ and `square` is |x| · t′², for t ≥ 0."""
    small = np.exp(-t)
    return times_exp((bend - square + square * (2 * small / (1 + small))) / (1 + small * (2 + small)), -t)


def _size_of(x: Values) -> Values:
    """|x| for the argument of a smooth even function, whose higher derivatives need a slope at 0 too."""
    return np.where(x < 0, -x, x)


def _swish_exponent(x: Values, alpha: float) -> Values:
    return np.clip(scaled(x, alpha), -_FAR, _FAR)


@formula(slope=lambda x, alpha: scaled(_gate_curvature(t := _size_of(_swish_exponent(x, alpha)), 2, t), alpha))
def _swish_slope(x: Values, *, alpha: float) -> Values:
    return _gate_slope(scaled(x, alpha), _swish_exponent(x, alpha))


_SWISH_GRADIENT = "dY · sigmoid(t) · (1 + t · sigmoid(−t)), with t = alpha · X."


@pointwise(
    "Swish(X) -> Y",
    onnx=True,
    flops=5,
    slope=_swish_slope,
    backward=[Backward("SwishGradientFromX(X, dY) -> dX", _SWISH_GRADIENT, inplace=[(1, 0)], flops=9)],
    example=[-1.0, 2.0],
)
def swish(x: Values, *, alpha: float = 1.0) -> Values:
    """x · sigmoid(alpha · x) of each element, also called SiLU.

    alpha: The steepness of the gate.
    """
    return _gate(x, scaled(x, alpha))


@pointwise("SwishGradient(X, Y, dY) -> dX", gradient_of="Swish", inplace=[(2, 0)], flops=9)
def swish_gradient(x: Values, y: Values, dy: Values) -> Values:
    """dY times the derivative of Swish at X, for alpha = 1.

    Y: The value of Swish. It is not used, since X gives the more accurate result.
    """
    return dy * _swish_slope(x, alpha=1.0)


def _mish_parts(x: Values, size: Values) -> tuple[Values, Values, Values]:
    """p and q, neither above 1, with eˣ = p / q; and d, with tanh(softplus x) = p (p + 2q) / d."""
    small = np.exp(-size)
    p, q = np.where(x < 0, small, 1), np.where(x < 0, 1, small)
    return p, q, p * (p + 2 * q) + 2 * q * q


def _mish_curvature(x: Values) -> Values:
    (p, q, d), x = _mish_parts(x, _size_of(x)), np.clip(x, -_FAR, _FAR)
    left = 2 + x + p * (2 - x * p * (4 + 2 * p) / d)
    right = 2 * (1 - x) + q * (2 + x * (1 + q * (6 + 2 * q)) / d)
    return times_exp(4 * np.where(x < 0, left, right) / (d * d), np.where(x < 0, x, -2 * x))


@formula(slope=_mish_curvature)
def _mish_slope(x: Values) -> Values:
    (p, q, d), held = _mish_parts(x, abs(x)), np.clip(x, -_FAR, _FAR)
    share = (p + 2 * q * np.where(x < 0, held + 1 - held * p * p / d, 1 + 2 * held * q * (1 + q) / d)) / d
    return np.where(x < 0, times_exp(share, -abs(x)), share)


@pointwise(
    "Mish(X) -> Y",
    onnx=True,
    flops=7,
    slope=_mish_slope,
    gradient=Node("MishGradient", I(0), O(0), GO(0)),
    example=[-1.0, 2.0],
)
def mish(x: Values) -> Values:
    """x · tanh(softplus(x)) of each element."""
    p, q, d = _mish_parts(x, abs(x))
    share = x * ((p + 2 * q) / d)
    return np.where(x < 0, times_exp(share, -abs(x)), share)


@pointwise("MishGradient(X, Y, dY) -> dX", gradient_of="Mish", flops=13)
def mish_gradient(x: Values, y: Values, dy: Values) -> Values:
    """dY times the derivative of Mish at X.

    Y: The value of Mish. It is not used, since X gives the more accurate result.
    """
    return dy * _mish_slope(x)


def _size(x: Values) -> Values:
    return np.clip(abs(x), None, _NORMAL_END[x.itemsize])


def _times_bell(factor: Values, x: Values) -> Values:
    return times_exp(factor, np.square(_size(x)) * -0.5)


def _tanh_exponent(x: Values) -> Values:
    return x * polynomial([_CUBIC, _LINEAR], x * x)


def _gelu_curvature(x: Values, *, approximate: str) -> Values:
    if approximate == "none":
        square = np.square(np.clip(x, -_NORMAL_END[x.itemsize], _NORMAL_END[x.itemsize]))
        return times_exp((2 - square) * (2 * math.pi) ** -0.5, square * -0.5)
    size = np.clip(_size_of(x), None, 30).astype(FLOAT64)
    square = size * polynomial([9 * _CUBIC**2, 6 * _CUBIC * _LINEAR, _LINEAR**2], size * size)
    bend = polynomial([12 * _CUBIC, 2 * _LINEAR], size * size)
    return _gate_curvature(_tanh_exponent(size), bend, square).astype(x.dtype)


@formula(slope=_gelu_curvature)
def _gelu_slope(x: Values, *, approximate: str) -> Values:
    if approximate == "none":
        # The slopes at x and −x add up to 1.
        excess = _times_bell((_size(x) - coefficients.GELU_MINIMUM) * rational(_GELU_SLOPE[x.itemsize], _size(x)), x)
        rise = 0.5 + x * polynomial(_RISE[x.itemsize], x * x)
        slope = np.where(abs(x) < 0.375, rise, np.where(x < 0, -excess, 1 + excess))
    else:
        held = np.clip(x, -30, 30)
        slope = _gate_slope(_tanh_exponent(x), held * polynomial([3 * _CUBIC, _LINEAR], held * held))
    # Where the slope is flat, those forms round too often.
    return np.where(abs(x + 1.5) < 0.375, polynomial(_TROUGH[approximate][x.itemsize], x + 1.5), slope)


@pointwise(
    "Gelu(X) -> Y",
    onnx=True,
    flops=24,
    slope=_gelu_slope,
    backward=[Backward("GeluGradient(dY, X) -> dX", "dY times the derivative of Gelu at X.", flops=26)],
    example=[-1.0, 0.0, 2.0],
)
def gelu(x: Values, *, approximate: Literal["none", "tanh"] = "none") -> Values:
    """x · Φ(x) of each element, where Φ is the standard normal distribution function.

    approximate: With "tanh", Φ(x) is replaced by (1 + tanh(√(2/π) · (x + 0.044715 · x³))) / 2.
    """
    if approximate == "tanh":
        return _gate(x, _tanh_exponent(x))
    # max(x, 0) − |x| Φ(−|x|) cancels in neither tail.
    return np.clip(x, 0, None) - _times_bell(_size(x) * rational(_NORMAL_TAIL[x.itemsize], _size(x)), x)


@pointwise("SwiGLU(A, B) -> Y", onnx=True, broadcast=True, flops=7)
def swiglu(a: Values, b: Values, *, alpha: float = 1.0) -> Values:
    """Swish(A) · B.

    A: The input of the gate.
    B: What the gate multiplies.
    alpha: The steepness of the gate.
    """
    return swish(a, alpha=alpha) * b


@pointwise("GeGLU(A, B) -> Y", onnx=True, broadcast=True, flops=16)
def geglu(a: Values, b: Values, *, approximate: Literal["none", "tanh"] = "none") -> Values:
    """Gelu(A) · B.

    A: The input of the gate.
    B: What the gate multiplies.
    approximate: As for Gelu.
    """
    return gelu(a, approximate=approximate) * b

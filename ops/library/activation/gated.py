"""Activations of the form x times a gate that rises from 0 to 1."""

import math
from typing import Literal

import numpy as np

from ops import GO, Array, I, Node, O, pointwise
from ops.library.activation.logistic import SATURATION, capped_exp
from ops.library.math import coefficients
from ops.runtime.vector import filled, flip_sign, patch, polynomial, rational, scaled

# Gelu's tanh form is x · sigmoid(t), with t = _LINEAR · x + _CUBIC · x³.
_LINEAR = math.sqrt(8 / math.pi)
_CUBIC = 0.044715 * _LINEAR
# By the width of a float in bytes: eᵗ is subnormal below this t.
_UNDERFLOW = {4: -87, 8: -708}
# Likewise: an |x| past which exp(−x²/2) is 0, and the fits up to there.
_NORMAL_END = {4: 15, 8: 40}
_NORMAL_TAIL = {4: coefficients.NORMAL_TAIL_32, 8: coefficients.NORMAL_TAIL_64}
_GELU_SLOPE = {4: coefficients.GELU_SLOPE_32, 8: coefficients.GELU_SLOPE_64}


def _times_exp(factor: Array, t: Array) -> Array:
    """factor · eᵗ where eᵗ alone has lost digits to underflow. An infinite factor gives the limit, 0."""
    half = np.exp(t / 2)
    product: Array = np.nan_to_num(factor) * half * half
    return product


def _gate(x: Array, t: Array, out: Array) -> None:
    """x · sigmoid(t)."""
    np.negative(t, out=out)
    np.exp(out, out=out)
    out += 1
    np.divide(x, out, out=out)
    patch(t < _UNDERFLOW[x.itemsize], _times_exp, x, t, out=out)


def _gate_slope(t: Array, growth: Array, out: Array) -> None:
    """The derivative of x · sigmoid(t), where `growth` is x · dt/dx, and t is at most about SATURATION."""
    np.exp(t, out=out)
    divisor = out + 1
    slope = growth + 1
    slope += out
    slope /= divisor
    out /= divisor
    out *= slope
    patch(t < _UNDERFLOW[t.itemsize], _times_exp, slope, t, out=out)


def _swish_exponent(x: Array, alpha: float) -> Array:
    if alpha == 0:
        return filled(0, x)
    return x if alpha == 1 else scaled(x, alpha)


@pointwise("Swish(X) -> Y", onnx=True, flops=5, gradient=Node("SwishGradientFromX", I(0), GO(0)), example=[-1.0, 2.0])
def swish(x: Array, *, out: Array, alpha: float = 1.0) -> None:
    """x · sigmoid(alpha · x) of each element, also called SiLU.

    alpha: The steepness of the gate.
    """
    _gate(x, _swish_exponent(x, alpha), out)


@pointwise("SwishGradientFromX(X, dY) -> dX", inplace=[(1, 0)], flops=9)
def swish_gradient_from_x(x: Array, dy: Array, *, out: Array, alpha: float = 1.0) -> None:
    """dY · sigmoid(t) · (1 + t · sigmoid(−t)), with t = alpha · X.

    alpha: The steepness of the gate.
    """
    t = np.minimum(_swish_exponent(x, alpha), filled(SATURATION, x))
    _gate_slope(t, t, out)
    out *= dy


@pointwise("SwishGradient(X, Y, dY) -> dX", inplace=[(2, 0)], flops=9)
def swish_gradient(x: Array, y: Array, dy: Array, *, out: Array) -> None:
    """dY times the derivative of Swish at X, for alpha = 1.

    Y: The value of Swish. It is not used, since X gives the more accurate result.
    """
    swish_gradient_from_x(x, dy, out=out)


@pointwise("Mish(X) -> Y", onnx=True, flops=7, gradient=Node("MishGradient", I(0), O(0), GO(0)), example=[-1.0, 2.0])
def mish(x: Array, *, out: Array) -> None:
    """x · tanh(softplus(x)) of each element."""
    # tanh(softplus(x)) = n / (n + 2), with n = eˣ (eˣ + 2).
    e = capped_exp(x)
    np.add(e, 2, out=out)
    out *= e
    out /= np.add(out, 2, out=e)
    out *= x
    patch(x < _UNDERFLOW[x.itemsize], _times_exp, x, x, out=out)


@pointwise("MishGradient(X, Y, dY) -> dX", flops=13)
def mish_gradient(x: Array, y: Array, dy: Array, *, out: Array) -> None:
    """dY times the derivative of Mish at X.

    Y: The value of Mish. It is not used, since X gives the more accurate result.
    """
    # With e = eˣ and d = e (e + 2) + 2, the derivative is (e + 2 (x + 1 − x e² / d)) e / d.
    np.minimum(x, filled(SATURATION, x), out=out)
    e = np.exp(out)
    divisor = polynomial([1, 2, 2], e)
    term = np.square(e)
    term /= divisor
    term *= out
    out += 1
    out -= term
    out *= 2
    out += e
    out *= e
    out /= divisor
    patch(x < _UNDERFLOW[x.itemsize], lambda x: _times_exp(x + 1, x), x, out=out)
    out *= dy


def _size_and_bell(x: Array) -> tuple[Array, Array]:
    """|x| and exp(−x²/2)."""
    size = np.abs(x)
    np.minimum(size, filled(_NORMAL_END[x.itemsize], x), out=size)
    bell = np.square(size)
    bell *= -0.5
    return size, np.exp(bell, out=bell)


@pointwise("Gelu(X) -> Y", onnx=True, flops=24, gradient=Node("GeluGradient", GO(0), I(0)), example=[-1.0, 0.0, 2.0])
def gelu(x: Array, *, out: Array, approximate: Literal["none", "tanh"] = "none") -> None:
    """x · Φ(x) of each element, where Φ is the standard normal distribution function.

    approximate: With "tanh", Φ(x) is replaced by (1 + tanh(√(2/π) · (x + 0.044715 · x³))) / 2.
    """
    if approximate == "tanh":
        t = polynomial([_CUBIC, _LINEAR], np.square(x, out=out))
        t *= x
        _gate(x, t, out)
        return
    # max(x, 0) − |x| Φ(−|x|) cancels in neither tail.
    size, bell = _size_and_bell(x)
    rational(_NORMAL_TAIL[x.itemsize], size, out)
    size *= out
    size *= bell
    np.maximum(x, filled(0, x), out=out)
    out -= size


@pointwise("GeluGradient(dY, X) -> dX", flops=26)
def gelu_gradient(dy: Array, x: Array, *, out: Array, approximate: Literal["none", "tanh"] = "none") -> None:
    """dY times the derivative of Gelu at X.

    approximate: The form of Gelu: "none" for the exact one, or "tanh".
    """
    if approximate == "tanh":
        held = x.clip(-30, 7.5)  # Outside, the slope is 0 or 1 even in float64.
        np.square(held, out=out)
        t, growth = polynomial([_CUBIC, _LINEAR], out), polynomial([3 * _CUBIC, _LINEAR], out)
        t *= held
        growth *= held
        _gate_slope(t, growth, out)
    else:
        # The slopes at x and −x add up to 1.
        size, bell = _size_and_bell(x)
        rational(_GELU_SLOPE[x.itemsize], size, out)
        size -= coefficients.GELU_MINIMUM
        size *= out
        np.multiply(size, bell, out=out)
        patch(bell < np.finfo(x.dtype).tiny, lambda factor, x: _times_exp(factor, x * x / -2), size, x, out=out)
        flip_sign(x, out)
        out += ~np.signbit(x)
    out *= dy

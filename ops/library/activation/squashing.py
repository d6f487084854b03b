"""Relatives of tanh."""

import numpy as np

from ops import GO, Array, I, Node, pointwise
from ops.library.activation.rectifier import relu, relu_gradient
from ops.library.math.hyperbolic import tanh, tanh_bp
from ops.library.math.libnd4j import backprop, float_valued
from ops.runtime.vector import filled, flip_sign, patch, polynomial

_RATIONAL_LIMIT = 1.7159
# The coefficients of |u| + u² + 1.41645 u⁴, where u = 2x/3, as a polynomial in |x|.
_QUARTIC, _QUADRATIC, _LINEAR = 1.41645 * 16 / 81, 4 / 9, 2 / 3


@float_valued(
    "Softsign(input) -> output",
    onnx=True,
    aliases=["softsign"],
    flops=3,
    gradient=Node("SoftsignGradient", I(0), GO(0)),
    example=[-1.0, 0.0, 3.0],
)
def softsign(x: Array, *, out: Array) -> None:
    """x / (1 + |x|) of each element."""
    np.abs(x, out=out)
    infinite = out == np.inf
    out += 1
    np.divide(x, out, out=out)
    patch(infinite, np.sign, x, out=out)


@backprop("softsign_bp", aliases=["SoftsignGrad"], flops=4, one_pass=True, doc="epsilon / (1 + |X|)².")
@pointwise("SoftsignGradient(X, dY) -> dX", inplace=[(1, 0)], one_pass=True, flops=4)
def softsign_gradient(x: Array, dy: Array, *, out: Array) -> None:
    """dY / (1 + |X|)²."""
    divisor = np.abs(x)
    divisor += 1
    np.divide(dy, divisor, out=out)
    out /= divisor


@float_valued(
    "rectifiedtanh(X) -> Y",
    one_pass=True,
    flops=2,
    gradient=Node("rectifiedtanh_bp", I(0), GO(0)),
    example=[-1.0, 0.5, 3.0],
)
def rectified_tanh(x: Array, *, out: Array) -> None:
    """max(tanh x, 0) of each element."""
    tanh(x, out=out)
    relu(out, out=out)


@backprop("rectifiedtanh_bp", flops=5)
def rectified_tanh_bp(x: Array, dy: Array, *, out: Array) -> None:
    """epsilon · sech² X where X > 0, and 0 elsewhere."""
    tanh_bp(x, dy, out=out)
    relu_gradient(x, out, out=out)


def _growth(x: Array, cap: float, out: Array) -> Array:
    """Fill `out` with |u| + u² + 1.41645 u⁴, and return |x|, which is held at `cap`."""
    size: Array = np.abs(x)
    np.minimum(size, filled(cap, x), out=size)
    np.square(size, out=out)
    out *= _QUARTIC
    out += _QUADRATIC
    out *= size
    out += _LINEAR
    out *= size
    return size


@float_valued("rationaltanh(X) -> Y", flops=10, gradient=Node("rationaltanh_bp", I(0), GO(0)), example=[-1.0, 0.5, 3.0])
def rational_tanh(x: Array, *, out: Array) -> None:
    """A rational stand-in for 1.7159 · tanh(2x / 3).

    It is 1.7159 · sign(u) · (1 − 1 / (1 + |u| + u² + 1.41645 · u⁴)) with u = 2x / 3.
    """
    size = _growth(x, 1e6, out)
    out /= np.add(out, 1, out=size)
    out *= _RATIONAL_LIMIT
    flip_sign(x, out)


@backprop("rationaltanh_bp", flops=16)
def rational_tanh_bp(x: Array, dy: Array, *, out: Array) -> None:
    """epsilon times the derivative of rationaltanh at X."""
    # At the cap the slope has underflowed, and the cube still fits.
    size = _growth(x, 1e11 if x.itemsize == 4 else 1e70, out)
    out += 1
    slope = polynomial([4 * _QUARTIC * _RATIONAL_LIMIT, 2 * _QUADRATIC * _RATIONAL_LIMIT], np.square(size))
    slope *= size
    slope += _LINEAR * _RATIONAL_LIMIT
    slope /= out
    np.divide(slope, out, out=out)
    out *= dy

"""Elementary functions on blocks. `out` is never the input.

Without AVX-512, NumPy computes most of these one element at a time. For float32 they are then built from the
functions that it does vectorise. Each element's formula depends on that element alone.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.lib.introspect import opt_func_info

from ops.library.math import coefficients
from ops.runtime.vector import filled, flip_sign, patch, polynomial, rational
from opserve.dtypes import FLOAT32, Array

Function = Callable[[Array, Array], None]


@functools.cache
def vectorised(ufunc: np.ufunc) -> bool:
    """Whether NumPy has a float32 vector loop for this processor."""
    loops = opt_func_info(f"^{ufunc.__name__}$").get(ufunc.__name__, {})
    return "ff" in loops and not loops["ff"]["current"].startswith("baseline")


def _in_place_of(ufunc: np.ufunc) -> Callable[[Function], Function]:
    def decorate(composed: Function) -> Function:
        def function(x: Array, out: Array) -> None:
            (composed if x.dtype == FLOAT32 and not vectorised(ufunc) else ufunc)(x, out)

        return function

    return decorate


def one_minus_square(x: Array, out: Array) -> None:
    """1 − x², without cancellation near ±1."""
    np.subtract(1, x, out=out)
    out *= 1 + x


def _half_sum(x: Array, sign: float, out: Array) -> None:
    """(exp |x| + sign · exp −|x|) / 2."""
    np.abs(x, out=out)
    overflowing = out > 88
    np.exp(out, out=out)
    out += sign / out
    out *= 0.5
    patch(overflowing, np.cosh, x, out=out)


@_in_place_of(np.cosh)
def cosh(x: Array, out: Array) -> None:
    _half_sum(x, 1, out)


def _sinh_far_from_zero(x: Array) -> Array:
    _half_sum(x, -1, out := np.empty_like(x))
    flip_sign(x, out)
    return out


@_in_place_of(np.sinh)
def sinh(x: Array, out: Array) -> None:
    square = np.square(x)
    polynomial((*coefficients.SINH, 1), square, out)
    out *= x
    patch(square > 16, _sinh_far_from_zero, x, out=out)


def _tanh_of_half(x: Array, out: Array) -> None:
    np.multiply(x, 0.5, out=out)
    np.tanh(out, out=out)


@_in_place_of(np.expm1)
def expm1(x: Array, out: Array) -> None:
    _tanh_of_half(x, out)
    factor = np.exp(x)
    factor += 1
    out *= factor


@_in_place_of(np.expm1)
def expm1_of_negative(x: Array, out: Array) -> None:
    _tanh_of_half(x, out)
    out /= 1 - out
    out *= 2


def _corrected_log(x: Array, out: Array) -> None:
    """log(1 + x), plus the first-order effect of rounding that sum. −0 gives +0."""
    np.add(x, 1, out=out)
    lost = out - 1
    lost -= x
    lost /= out
    # The correction is NaN where the logarithm is infinite.
    np.fmin(lost, filled(1, x), out=lost)
    np.log(out, out=out)
    out -= lost


@_in_place_of(np.log1p)
def log1p(x: Array, out: Array) -> None:
    _corrected_log(x, out)
    patch(x.view(np.int32) == -(2**31), np.positive, x, out=out)  # −0 keeps its sign.


@_in_place_of(np.arcsinh)
def arcsinh(x: Array, out: Array) -> None:
    # log1p(|x| + x² / (1 + √(1 + x²)))
    excess = np.square(x)
    overflowed = excess == np.inf
    np.add(excess, 1, out=out)
    np.sqrt(out, out=out)
    out += 1
    excess /= out
    excess += np.abs(x, out=out)
    _corrected_log(excess, out)
    flip_sign(x, out)
    patch(overflowed, np.arcsinh, x, out=out)


@_in_place_of(np.arccosh)
def arccosh(x: Array, out: Array) -> None:
    # log1p(x − 1 + √((x − 1)(x + 1)))
    excess = x - 1
    np.add(x, 1, out=out)
    out *= excess
    excess += np.sqrt(out, out=out)
    _corrected_log(excess, out)
    patch((x < 0) | (x > 1e19), np.arccosh, x, out=out)


@_in_place_of(np.arctanh)
def arctanh(x: Array, out: Array) -> None:
    # log1p(2|x| / (1 − |x|)) / 2
    excess = np.abs(x)
    excess /= np.subtract(1, excess, out=out)
    excess *= 2
    _corrected_log(excess, out)
    out *= 0.5
    flip_sign(x, out)


@_in_place_of(np.tan)
def tan(x: Array, out: Array) -> None:
    np.sin(x, out=out)
    out /= np.cos(x)


def _doubled_arctan(t: Array, out: Array) -> None:
    """2 atan t, for |t| ≤ 1."""
    square = np.square(t)
    rational(coefficients.ATAN, square, out)
    out *= square
    out += 1
    out *= t
    out *= 2


def _angle(x: Array, radicand: Array, out: Array) -> None:
    """The angle whose half has the tangent x / (1 + √radicand). The radicand is overwritten."""
    np.sqrt(radicand, out=radicand)
    radicand += 1
    _doubled_arctan(np.divide(x, radicand, out=radicand), out)


@_in_place_of(np.arcsin)
def arcsin(x: Array, out: Array) -> None:
    one_minus_square(x, radicand := np.empty_like(out))
    _angle(x, radicand, out)


@_in_place_of(np.arctan)
def arctan(x: Array, out: Array) -> None:
    radicand = np.square(x)
    overflowed = radicand == np.inf
    radicand += 1
    _angle(x, radicand, out)
    patch(overflowed, np.arctan, x, out=out)


@_in_place_of(np.arccos)
def arccos(x: Array, out: Array) -> None:
    # 2 atan √((1 − |x|) / (1 + |x|)), taken from π where x is negative.
    np.abs(x, out=out)
    t = 1 - out
    out += 1
    t /= out
    _doubled_arctan(np.sqrt(t, out=t), out)
    flip_sign(x, out)
    out += np.multiply(np.signbit(x), np.float32(math.pi), out=t)


@_in_place_of(np.cbrt)
def _rough_cbrt(size: Array, out: Array) -> None:
    np.log(size, out=out)
    out *= 1 / 3
    np.exp(out, out=out)


def cbrt(x: Array, out: Array) -> None:
    _rough_cbrt(size := np.abs(x), out)
    # A step of Newton's method makes whole roots exact. It is NaN at 0 and infinity, where fmin keeps the root.
    size /= np.square(out)
    size -= out
    size *= 1 / 3
    out += np.fmin(size, out, out=size)
    flip_sign(x, out)

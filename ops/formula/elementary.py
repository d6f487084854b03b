"""The elementary functions, with their slopes.

For float32 each is a formula over exact steps, so it fuses and has the same bits everywhere. float64, and the float32
arguments that a formula leaves out, go to NumPy's float64 loop.
"""

import math
from collections.abc import Callable

import numpy as np

from ops.formula import coefficients
from ops.formula.composed import bits, is_normal, one_minus_square, polynomial, rational, with_sign_of
from ops.formula.tracing import TRACED, Formula, Rules, Values, formula, library, rarely, times, traces
from opserve.dtypes import FLOAT32, FLOAT64

# Adding this rounds a float32 to a whole number, and leaves that number in the lowest bits.
_ROUNDER = 1.5 * 2**23
# Each constant is a sum of two parts. The first has few bits, so its product with a whole number is exact.
_LN2 = (0.693359375, math.log(2) - 0.693359375)
_HALF_PI = (1.5707963267341256, 6.077100506506192e-11)
# For each width of float in bytes, the largest whole n for which e⁻ⁿ is not subnormal.
_NORMAL_EXPONENT = {4: 87, 8: 708}


def _elementary(
    ufunc: np.ufunc, slope: Rules = (), pull: Rules = (), serves: Formula | None = None
) -> Callable[[Formula], Formula]:
    """Declare a ufunc's float32 formula. If `serves` is given, arguments for which it is false go to NumPy instead."""

    def declare(single: Formula) -> Formula:
        def function(x: Values) -> Values:
            double = library(ufunc, x.astype(FLOAT64))
            if x.dtype == FLOAT64:
                return double
            return rarely(~serves(x), double.astype(FLOAT32), single(x)) if serves else single(x)

        TRACED[ufunc] = formula(slope=slope, pull=pull)(function)
        return single

    return declare


def _exponential_parts(x: Values) -> tuple[Values, Values]:
    """Split eˣ into 2ⁿ (1 + m) with a small m. Returns an integer that has n in its lowest bits, and m."""
    shifted = x * math.log2(math.e) + _ROUNDER
    whole = shifted - _ROUNDER
    rest = x - whole * _LN2[0] - whole * _LN2[1]
    return bits(shifted), rest + rest * rest * polynomial(coefficients.EXP, rest)


def _doubled(x: Values, count: Values) -> Values:
    return (bits(x) + (count << 23)).view(FLOAT32)


@_elementary(np.exp, slope=np.exp)
def _exp(x: Values) -> Values:
    count, excess = _exponential_parts(x)
    below = x < 0
    # Adding to the exponent's bits cannot underflow or overflow correctly, so near the ends of the range the last
    # factor of 2⁶⁴ or 2⁻⁶⁴ is a real multiplication.
    extreme = _doubled(1 + excess, np.where(below, count + 64, count - 64))
    extreme = extreme * np.where(below, np.float32(2.0**-64), np.float32(2.0**64))
    extreme = np.where(abs(x) < 105, extreme, np.where(below, 0, x * np.inf))
    return rarely(~(abs(x) < 86), extreme, _doubled(1 + excess, count))


@_elementary(np.expm1, slope=np.exp, serves=lambda x: x < 88)
def _expm1(x: Values) -> Values:
    count, excess = _exponential_parts(x)
    power = _doubled(np.ones_like(x), count)
    return np.where(x == 0, x, np.where(x < -20, -1, power * excess + (power - 1)))


@formula(slope=[lambda factor, t: np.exp(t), lambda factor, t: times_exp(factor, t)])
def times_exp(factor: Values, t: Values) -> Values:
    """factor · eᵗ, accurate even where eᵗ alone is subnormal. At t = −∞ it is 0, even for an infinite factor."""
    half = np.exp(t / 2)
    return rarely(t < -_NORMAL_EXPONENT[t.itemsize], times(factor, half) * half, factor * np.exp(t))


@_elementary(np.log, pull=lambda dy, x: dy / x, serves=lambda x: is_normal(x) & (x > 0))
def _log(x: Values) -> Values:
    # x = 2ⁿ (1 + f), with 1 + f between √½ and √2, and log(1 + f) = 2 atanh s.
    whole = (bits(x) - 0x3F3504F3) >> 23
    f = _doubled(x, -whole) - 1
    s = f / (2 + f)
    n = whole.astype(FLOAT32)
    return n * _LN2[0] + (f - (s * (f - s * s * polynomial(coefficients.LOG, s * s)) - n * _LN2[1]))


@_elementary(np.log1p, pull=lambda dy, x: dy / (1 + x), serves=lambda x: (x > -1) & (x < np.inf))
def _log1p(x: Values) -> Values:
    rounded = 1 + x
    return np.where(x == 0, x, _log(rounded) + (x - (rounded - 1)) / rounded)


@formula(slope=lambda x: -logistic_density(x) * np.tanh(x / 2))
def logistic_density(x: Values) -> Values:
    """sigmoid(x) · sigmoid(−x)."""
    small = np.exp(-abs(x))
    return small / (1 + small * (2 + small))


@_elementary(np.tanh, slope=lambda x: 4 * logistic_density(2 * x))
def _tanh(x: Values) -> Values:
    count, excess = _exponential_parts(-abs(2 * x))
    power = _doubled(np.ones_like(x), count)
    shrunk = power * excess
    return with_sign_of(x, np.where(abs(2 * x) > 20, 1, (1 - power - shrunk) / (1 + power + shrunk)))


@_elementary(np.sinh, slope=np.cosh, serves=lambda x: abs(x) < 86)
def _sinh(x: Values) -> Values:
    grown = _expm1(abs(x))
    return with_sign_of(x, (grown + grown / (grown + 1)) / 2)


@_elementary(np.cosh, slope=np.sinh, serves=lambda x: abs(x) < 86)
def _cosh(x: Values) -> Values:
    grown = _exp(abs(x))
    return grown / 2 + 0.5 / grown


@formula(slope=lambda x, plus: -times(x, s := _inverse_root(x, plus=plus)) * s * s)
def _inverse_root(x: Values, *, plus: int) -> Values:
    """1 / √(x² ± 1)."""
    # Negating would give −0 at x = 1, and the slope there the wrong sign.
    root = np.sqrt(x * x + 1 if plus > 0 else 0 - one_minus_square(x))
    return 1 / np.where(abs(x) > 1e18, abs(x), root)


@_elementary(np.arcsinh, slope=lambda x: _inverse_root(x, plus=1), serves=lambda x: abs(x) < 1e18)
def _arcsinh(x: Values) -> Values:
    return with_sign_of(x, _log1p(abs(x) + x * x / (1 + np.sqrt(1 + x * x))))


@_elementary(
    np.arccosh,
    slope=lambda x: np.where(x < 1, np.nan, _inverse_root(x, plus=-1)),
    serves=lambda x: (x >= 1) & (x < 1e18),
)
def _arccosh(x: Values) -> Values:
    return _log1p(x - 1 + np.sqrt((x - 1) * (x + 1)))


@_elementary(np.arctanh, pull=lambda dy, x: dy / one_minus_square(x), serves=lambda x: abs(x) < 1)
def _arctanh(x: Values) -> Values:
    return with_sign_of(x, _log1p(2 * abs(x) / (1 - abs(x))) / 2)


def _quadrant(x: Values) -> tuple[Values, Values, Values]:
    """The number of right angles in x, in the lowest bits, and the sine and cosine of the rest."""
    shifted = x * (2 / math.pi) + _ROUNDER
    whole = (shifted - _ROUNDER).astype(FLOAT64)
    rest = (x - whole * _HALF_PI[0] - whole * _HALF_PI[1]).astype(FLOAT32)
    square = rest * rest
    sine = np.where(x == 0, x, rest + rest * square * polynomial(coefficients.SIN, square))
    return bits(shifted), sine, 1 + square * polynomial(coefficients.COS, square)


def _turned(count: Values, sine: Values, cosine: Values) -> Values:
    return with_sign_of((count << 30).view(FLOAT32), np.where(count & 1, cosine, sine))


def _few_turns(x: Values) -> Values:
    return abs(x) < 30_000


@_elementary(np.sin, slope=np.cos, serves=_few_turns)
def _sin(x: Values) -> Values:
    return _turned(*_quadrant(x))


@_elementary(np.cos, slope=lambda x: -np.sin(x), serves=_few_turns)
def _cos(x: Values) -> Values:
    count, sine, cosine = _quadrant(x)
    return _turned(count + 1, sine, cosine)


@_elementary(np.tan, slope=lambda x: 1 + np.square(np.tan(x)), serves=_few_turns)
def _tan(x: Values) -> Values:
    count, sine, cosine = _quadrant(x)
    return np.where(count & 1, -cosine, sine) / np.where(count & 1, sine, cosine)


def _small_arcsine(x: Values) -> tuple[Values, Values]:
    """Whether |x| > ½, and asin |x| if not, or else half of acos |x|."""
    is_large = abs(x) > 0.5
    square = np.where(is_large, (1 - abs(x)) / 2, x * x)
    sine = np.where(is_large, np.sqrt(square), abs(x))
    return is_large, sine + sine * square * polynomial(coefficients.ASIN, square)


@_elementary(np.arcsin, pull=lambda dy, x: dy / np.sqrt(one_minus_square(x)))
def _arcsin(x: Values) -> Values:
    is_large, angle = _small_arcsine(x)
    return with_sign_of(x, np.where(is_large, math.pi / 2 - 2 * angle, angle))


@_elementary(np.arccos, pull=lambda dy, x: -dy / np.sqrt(one_minus_square(x)))
def _arccos(x: Values) -> Values:
    is_large, angle = _small_arcsine(x)
    return np.where(is_large, np.where(x < 0, math.pi - 2 * angle, 2 * angle), math.pi / 2 - with_sign_of(x, angle))


@formula(slope=lambda x: -2 * times(x, _lorentzian(x)) * _lorentzian(x))
def _lorentzian(x: Values) -> Values:
    return rarely(abs(x) > 1e18, 1 / x / x, 1 / (1 + x * x))


@_elementary(np.arctan, pull=lambda dy, x: rarely(abs(x) > 1e18, dy / x / x, dy * _lorentzian(x)))
def _arctan(x: Values) -> Values:
    tangent = np.where(abs(x) > 1, 1 / abs(x), abs(x))
    angle = tangent + tangent * (tangent * tangent) * rational(coefficients.ATAN, tangent * tangent)
    return with_sign_of(x, np.where(abs(x) > 1, math.pi / 2 - angle, angle))


@traces(np.cbrt)
@formula(pull=lambda dy, x: dy / (3 * np.square(np.cbrt(x))))
def _cbrt(x: Values) -> Values:
    size = abs(x)
    root = library(np.cbrt, size) if x.dtype == FLOAT64 else np.exp(np.log(size) * (1 / 3))
    # A step of Newton's method restores the last digits, and makes whole roots exact.
    refined = root + (size / (root * root) - root) * (1 / 3)
    return with_sign_of(x, np.where(refined == refined, refined, root))


@formula(slope=lambda x, height: times_exp(-2 * height * x, -x * x))
def _bell(x: Values, *, height: float) -> Values:
    return height * np.exp(-x * x)


@formula(slope=lambda x: _bell(x, height=2 / math.sqrt(math.pi)))
def erf(x: Values) -> Values:
    if x.dtype == FLOAT64:
        from scipy import special

        return library(special.erf, x)
    # x / √(x² + r), where r falls from π/4 to 0. It is odd, never passes 1, and needs no exponential.
    x = np.clip(x, -4, 4)
    return x / np.sqrt(x * x + 1 / np.square(np.square(polynomial(coefficients.ERF, x * x))))


def _by_library(ufunc: np.ufunc, *slopes: Formula) -> None:
    def function(*values: Values) -> Values:
        return library(ufunc, *[x.astype(FLOAT64) for x in values]).astype(values[0].dtype)

    TRACED[ufunc] = formula(slope=slopes)(function)


_by_library(np.exp2, lambda x: math.log(2) * np.exp2(x))
_by_library(np.log2, lambda x: math.log2(math.e) / x)
_by_library(np.log10, lambda x: math.log10(math.e) / x)
_by_library(np.hypot, lambda a, b: a / np.hypot(a, b), lambda a, b: b / np.hypot(a, b))
_by_library(np.arctan2, lambda y, x: x / (r := np.hypot(y, x)) / r, lambda y, x: -y / (r := np.hypot(y, x)) / r)
_by_library(np.logaddexp, lambda a, b: np.exp(a - np.logaddexp(a, b)), lambda a, b: np.exp(b - np.logaddexp(a, b)))

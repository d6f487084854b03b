"""Powers and remainders of floats, with their slopes."""

import numpy as np

from ops.formula.composed import is_normal
from ops.formula.tracing import TRACED, Formula, UntraceableError, Values, formula, library, rarely, times
from opserve.dtypes import FLOAT32, FLOAT64

# Below this, a whole quotient of float32 values and its product with the divisor are exact in float64.
_EXACT_QUOTIENT = 2.0**28


def _square_root(x: Values) -> Values:
    # Unlike a square root, a power of −0 is 0 and that of −∞ is ∞.
    return np.where(x == -np.inf, np.inf, np.sqrt(x) + 0.0)


# Exponents whose power takes only a few steps, each within 2 ULP and without early overflow.
SHORTCUTS: dict[float, Formula] = {
    -2: lambda x: np.square(1 / x),
    -1: lambda x: 1 / x,
    -0.5: lambda x: 1 / _square_root(x),
    0: np.ones_like,
    0.5: _square_root,
    1: lambda x: x,
    2: np.square,
    3: lambda x: x * x * x,
    4: lambda x: np.square(np.square(x)),
}


def _by_exponent(y: Values, special: dict[float, Values], general: Values) -> Values:
    """Each form is computed only where some exponent needs it."""
    result, is_special = np.zeros_like(general), np.False_
    for exponent, value in special.items():
        result, is_special = rarely(y == exponent, value, result), is_special | (y == exponent)
    return rarely(~is_special, general, result)


def _is_odd(y: Values) -> Values:
    return abs(y - 2 * np.rint(y / 2)) == 1 if y.dtype.kind == "f" else (y & 1) == 1


def _times_log(dz: Values, x: Values, z: Values) -> Values:
    """dz · z · log x, in the order that stays in range. At x = 0 or ∞ it is 0 unless z is infinite."""
    logarithm = np.where((x == 0) & np.isfinite(z), 0, np.log(x))
    return np.where(abs(logarithm) < 1, dz * logarithm, dz) * z * np.where(abs(logarithm) < 1, 1, logarithm)


def exponent_gradient(dz: Values, x: Values, z: Values) -> Values:
    """The gradient in y of z = xʸ."""
    return np.where((x == np.inf) & (z == 0), 0, _times_log(dz, x, z))


def _lowered(y: Values) -> Values:
    return (y if y.dtype.kind == "f" else y.astype(FLOAT64)) - 1


@formula(
    pull=[
        lambda g, dz, x, y: base_gradient(g, x, y),
        lambda g, dz, x, y: base_gradient(times(g * dz, y.astype(x.dtype)), x, _lowered(y)),
        lambda g, dz, x, y: (h := g * dz) * (z := power(x, y - 1)) + exponent_gradient(h * y.astype(x.dtype), x, z),
    ]
)
def base_gradient(dz: Values, x: Values, y: Values) -> Values:
    """dz · y · xʸ⁻¹, which is 0 where y is 0. It leaves the range only if the result does."""
    # y − 1 would be rounded, and a power magnifies an error in its exponent.
    z = power(x, y)
    slope = z / x * y.astype(x.dtype)
    wide = y.astype(FLOAT64)
    half = library(np.power, abs(x).astype(FLOAT64), (wide - 1) / 2)
    careful = (dz * half * wide * half).astype(x.dtype)
    is_whole = wide == np.rint(wide)
    careful = np.where(np.signbit(x) & is_whole & ~_is_odd(y), -careful, careful)
    careful = np.where((x < 0) & (x > -np.inf) & ~is_whole, dz * np.nan, careful)
    general = rarely(~(is_normal(z) & is_normal(slope)), careful, dz * slope)
    special = {0: 0, 0.5: dz / (2 * _square_root(x)), 1: dz, 2: dz * x * 2, 3: dz * x * x * 3, 4: dz * x * x * x * 4}
    return _by_exponent(y, special, general)


@formula(pull=[base_gradient, lambda dz, x, y: exponent_gradient(dz, x, power(x, y))])
def power(x: Values, y: Values) -> Values:
    """xʸ in the dtype of the float x, for y of any dtype."""
    if y.dtype.kind == "f":
        general = library(np.power, x, y)
    else:
        # Converting a large odd exponent to a float would make it even, so the sign is worked out separately.
        size = library(np.power, abs(x), y.astype(FLOAT64))
        general = np.where(np.signbit(x) & _is_odd(y), -size, size)
    exponent = y if y.dtype.kind == "f" else y.astype(FLOAT32)
    return _by_exponent(exponent, {key: form(x) for key, form in SHORTCUTS.items()}, general.astype(x.dtype))


@formula(pull=[None, None])
def whole_quotient(a: Values, b: Values, *, towards_zero: bool) -> Values:
    """The whole number that goes with `remainder`."""
    quotient = a / b
    whole = np.trunc(quotient) if towards_zero else np.floor(quotient)
    exact = np.copysign(library(np.floor_divide, abs(a), abs(b)), quotient) if towards_zero else None
    # A quotient that looks whole may have been rounded up to that.
    return rarely(whole == quotient, exact if towards_zero else library(np.floor_divide, a, b), whole)


@formula(slope=[lambda a, b, towards_zero: 1, lambda a, b, **rounding: -whole_quotient(a, b, **rounding)])
def remainder(a: Values, b: Values, *, towards_zero: bool) -> Values:
    """With the sign of a if the quotient is rounded `towards_zero`, and else of b."""
    exact = library(np.fmod if towards_zero else np.remainder, a, b)
    if a.dtype == FLOAT64:
        return exact
    quotient = a.astype(FLOAT64) / b
    rest = (a - (np.trunc(quotient) if towards_zero else np.floor(quotient)) * b).astype(FLOAT32)
    sound = (abs(quotient) < _EXACT_QUOTIENT) & np.isfinite(b)
    return rarely(~sound, exact, np.copysign(rest, a if towards_zero else b))


def _of_floats(function: Formula, **keywords: bool) -> Formula:
    def traced(a: Values, b: Values) -> Values:
        if a.dtype.kind != "f":
            raise UntraceableError("it takes a power, a quotient or a remainder of integers")
        return function(a, b, **keywords)

    return traced


TRACED[np.power] = TRACED[np.float_power] = _of_floats(power)
TRACED[np.floor_divide] = _of_floats(whole_quotient, towards_zero=False)
TRACED[np.fmod] = _of_floats(remainder, towards_zero=True)
TRACED[np.remainder] = _of_floats(remainder, towards_zero=False)

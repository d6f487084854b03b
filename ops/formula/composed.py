"""NumPy's simple functions, as a few exact steps each, and small pieces that formulas share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ops.formula.term import constant
from ops.formula.tracing import TRACED, Tracer, UntraceableError, Values, formula, rarely, traces
from opserve.dtypes import FLOAT64

TRACED.update(
    {
        np.positive: lambda x: x,
        np.fabs: abs,
        np.square: lambda x: x * x,
        np.isnan: lambda x: x != x,
        np.isinf: lambda x: abs(x) == np.inf,
        np.isfinite: lambda x: abs(x) < np.inf,
        np.logical_and: lambda a, b: a.astype(bool) & b.astype(bool),
        np.logical_or: lambda a, b: a.astype(bool) | b.astype(bool),
        np.logical_xor: lambda a, b: a.astype(bool) ^ b.astype(bool),
        np.logical_not: lambda x: ~x.astype(bool),
        np.reciprocal: lambda x: 1 / x if x.dtype.kind == "f" else NotImplemented,
        np.copy: Tracer.copy,
        np.fix: np.trunc,
        np.deg2rad: lambda x: x * (np.pi / 180),
        np.rad2deg: lambda x: x * (180 / np.pi),
        np.radians: np.deg2rad,
        np.degrees: np.rad2deg,
        np.heaviside: lambda x, at_zero: np.where(x == 0, at_zero, (np.sign(x) + 1) / 2),
        np.fmax: lambda a, b: np.where(a != a, b, np.where(b != b, a, np.maximum(a, b))),
        np.fmin: lambda a, b: np.where(a != a, b, np.where(b != b, a, np.minimum(a, b))),
        np.polyval: lambda p, x: polynomial([np.zeros_like(x), *np.asarray(p)], x),
        np.zeros_like: lambda x, dtype=None: np.full_like(x, 0, dtype),
        np.ones_like: lambda x, dtype=None: np.full_like(x, 1, dtype),
    }
)


@traces(np.full_like)
def _full_like(x: Tracer, fill_value: float, dtype: Any = None) -> Tracer:
    return Tracer(constant(fill_value, np.dtype(dtype or x.dtype)))


def bits(x: Values) -> Values:
    """The same memory as signed integers."""
    return x.view(f"i{x.itemsize}")


@traces(np.signbit)
def _signbit(x: Values) -> Values:
    # The sign of a NaN depends on the order in which a processor took its operands.
    return (bits(x) < 0) & (x == x)


@formula(pull=[lambda dy, x, by: with_sign_of(by, dy), None])
def _flipped(x: Values, by: Values) -> Values:
    return (bits(x) ^ (bits(by) & -(1 << (8 * x.itemsize - 1)))).view(x.dtype)


def with_sign_of(by: Values, x: Values) -> Values:
    """`x`, negated where `by` has its sign bit set. `x` must be NaN wherever `by` is."""
    return _flipped(x, by)


@traces(np.copysign)
def _copysign(x: Values, by: Values) -> Values:
    return np.where(np.signbit(by), -abs(x), abs(x))


@traces(np.sign)
@formula(pull=[None])
def _sign(x: Values) -> Values:
    if x.dtype.kind == "u":
        return np.where(x > 0, 1, x)
    return np.where(x > 0, 1, np.where(x < 0, -1, abs(x)))


def _share(dy: Values, wins: Values, ties: Values) -> Values:
    return np.where(wins, dy, np.where(ties, dy / 2, 0))


@traces(np.maximum)
@formula(pull=[lambda dy, a, b: _share(dy, a > b, a == b), lambda dy, a, b: _share(dy, b > a, a == b)])
def _maximum(a: Values, b: Values) -> Values:
    return np.where(a != a, a, np.where(a > b, a, b))


@traces(np.minimum)
@formula(pull=[lambda dy, a, b: _share(dy, a < b, a == b), lambda dy, a, b: _share(dy, b < a, a == b)])
def _minimum(a: Values, b: Values) -> Values:
    return np.where(a != a, a, np.where(a < b, a, b))


@traces(np.clip)
def _clip(x: Values, a_min: Values = None, a_max: Values = None, *, min: Values = None, max: Values = None) -> Values:
    """NaN passes through, from a bound too. On a bound the slope is that of the inside."""
    min, max = min if a_min is None else a_min, max if a_max is None else a_max
    if min is not None:
        x = np.where(min != min, min, np.where(x < min, min, x))
    return x if max is None else np.where(max != max, max, np.where(x > max, max, x))


@traces(np.select)
def _select(condlist: Sequence[Values], choicelist: Sequence[Values], default: Values = 0) -> Values:
    for mask, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = np.where(mask, choice, default)
    return default


@traces(np.round, np.around)
def _round(x: Values, decimals: int = 0) -> Values:
    if x.dtype.kind != "f":
        raise UntraceableError("it rounds integers")
    scale = 10.0 ** abs(decimals)
    return np.rint(x * scale) / scale if decimals >= 0 else np.rint(x / scale) * scale


@traces(np.nan_to_num)
def _nan_to_num(x: Values, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Values:
    largest = float(np.finfo(x.dtype).max)
    ends = [largest if posinf is None else posinf, -largest if neginf is None else neginf]
    return np.select([x != x, x == np.inf, x == -np.inf], [nan, *ends], x)


def polynomial(coefficients: Sequence[float], x: Values) -> Values:
    """Horner's rule, from the highest power."""
    total: Values = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


def rational(coefficients: Sequence[Sequence[float]], x: Values) -> Values:
    numerator, denominator = coefficients
    return polynomial(numerator, x) / polynomial(denominator, x)


def widely(x: Values, factor: float) -> Values:
    """`x` times an attribute, which may lie outside the range of float32."""
    return x * factor if 1e-37 < abs(factor) < 1e38 else (x.astype(FLOAT64) * factor).astype(x.dtype)


def scaled(x: Values, slope: float) -> Values:
    """`x` times an attribute, like `widely`, except that a slope of 0 gives 0 even where `x` is infinite."""
    return widely(x if slope else np.sign(x), slope)


@formula(slope=lambda x: -2 * x)
def one_minus_square(x: Values) -> Values:
    """1 − x², without cancellation near ±1."""
    return (1 - x) * (1 + x)


def is_normal(x: Values) -> Values:
    """Whether a float has all its digits: it is not 0, subnormal, infinite or NaN."""
    return (abs(x) >= np.finfo(x.dtype).tiny) & (abs(x) < np.inf)


def _power_of_two(exponent: Values, like: Values) -> Values:
    info = np.finfo(like.dtype)
    return ((exponent + (info.maxexp - 1)) << info.nmant).view(like.dtype)


def _split(x: Values) -> tuple[Values, Values]:
    """A fraction near 1 and a power of two, as `np.frexp` gives. 0, infinity and NaN stay in the fraction."""
    info = np.finfo(x.dtype)
    exponent = np.clip((bits(abs(x)) >> info.nmant) - (info.maxexp - 1), info.minexp, -info.minexp)
    return x * _power_of_two(-exponent, x), exponent


def safe_ratio(a: Values, b: Values, *divisors: Values) -> Values:
    """a · b over the divisors, which must all lie on one side of 1. It leaves the range only if the result does."""
    (fraction, exponent), (factor, shift) = _split(a), _split(b)
    usual, fraction, exponent = a * b, fraction * factor, exponent + shift
    lost = ~is_normal(usual) & (a != 0) & (b != 0)
    for divisor in divisors:
        factor, shift = _split(divisor)
        usual, fraction, exponent = usual / divisor, fraction / factor, exponent - shift
    reach = -np.finfo(a.dtype).minexp
    for _ in range(2):
        step = np.clip(exponent, -reach, reach)
        fraction, exponent = fraction * _power_of_two(step, a), exponent - step
    return rarely(lost, fraction, usual)

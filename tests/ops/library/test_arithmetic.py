"""Arithmetic at the edges of its dtypes, against exact rationals and mpmath."""

import itertools
import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ops import OpError
from ops.inprocess import gradient, run

INTEGER_TYPES = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.5, -2.5, np.inf, -np.inf, np.nan]


def gradients(name, *inputs, **options):
    return list(gradient(name, *inputs, **options).gradients.values())


def wrapped(number, dtype):
    info = np.iinfo(dtype)
    return (number - info.min) % 2**info.bits + info.min


def assert_identical(actual, expected):
    assert_array_equal(actual, expected)
    assert_array_equal(np.signbit(actual) | np.isnan(actual), np.signbit(expected) | np.isnan(expected))


def toward_zero(a, b):
    return math.trunc(Fraction(a, b))


@pytest.mark.parametrize("dtype", INTEGER_TYPES)
@pytest.mark.parametrize(
    ("name", "attrs", "exact"),
    [
        ("Add", {}, lambda a, b: a + b),
        ("Sub", {}, lambda a, b: a - b),
        ("Mul", {}, lambda a, b: a * b),
        ("Div", {}, toward_zero),
        ("Mod", {}, lambda a, b: a % b),
        ("Mod", {"fmod": 1}, lambda a, b: a - b * toward_zero(a, b)),
        ("Max", {}, max),
        ("Min", {}, min),
    ],
)
def test_integers_are_exact_and_wrap(name, attrs, exact, dtype):
    info = np.iinfo(dtype)
    numbers = [n for n in (info.min, info.min + 1, -11, -3, -1, 0, 1, 3, 11, info.max - 1, info.max) if n >= info.min]
    pairs = [(a, b) for a, b in itertools.product(numbers, numbers) if b]
    (result,) = run(name, *np.array(pairs, dtype).T, **attrs)
    assert result.tolist() == [wrapped(exact(a, b), dtype) for a, b in pairs]


@pytest.mark.parametrize(("name", "second"), [("Div", [1, 0]), ("Mod", [1, 0]), ("Pow", [1, -1])])
def test_integer_division_by_zero_is_refused(name, second):
    with pytest.raises(OpError) as refusal:
        run(name, [4, 0], second)
    assert (refusal.value.code, refusal.value.loc) == ("division_by_zero", ("inputs", 1))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_divisor_gradient_is_in_range_whenever_the_truth_is(dtype):
    info = np.finfo(dtype)
    rng = np.random.default_rng(0)
    dc, a, b = np.ldexp(rng.uniform(0.5, 1, (3, 500)), rng.integers(info.minexp, info.maxexp, (3, 500))).astype(dtype)
    (db,) = gradients("Div", a, b, output_grads={0: dc}, wrt=["B"])
    exact = [-mpmath.mpf(float(g)) * float(x) / float(y) / float(y) for g, x, y in zip(dc, a, b, strict=True)]
    with np.errstate(over="ignore"):
        expected = np.array([float(value) for value in exact]).astype(dtype)
    assert_allclose(db, expected, rtol=4 * info.eps, atol=2 * info.smallest_subnormal)


@pytest.mark.parametrize("fmod", [False, True])
@pytest.mark.parametrize("spread", [10, 60])
def test_float32_remainders_and_their_quotients_are_exact(fmod, spread):
    rng = np.random.default_rng(0)
    a, b = np.ldexp(rng.uniform(0.5, 1, (2, 400)), rng.integers(-spread, spread, (2, 400))).astype(np.float32)
    a, b = a * rng.choice(np.float32([-1, 1]), 400), b * rng.choice(np.float32([-1, 1]), 400)
    a[:200] = b[:200] * rng.integers(-50, 50, 200).astype(np.float32)
    pairs = [(Fraction(float(x)), Fraction(float(y))) for x, y in zip(a, b, strict=True)]
    quotients = [(math.trunc if fmod else math.floor)(x / y) for x, y in pairs]
    result = gradient("Mod", a, b, fmod=fmod)
    remainders = [float(x - q * y) for (x, y), q in zip(pairs, quotients, strict=True)]
    assert_array_equal(result.outputs["C"], np.float32(remainders))
    assert_allclose(result.gradients["B"], [-float(q) for q in quotients], rtol=3e-7)


@pytest.mark.parametrize(("fmod", "reference"), [(False, np.remainder), (True, np.fmod)])
def test_special_remainders_follow_ieee(fmod, reference):
    for a, b in np.float32(list(itertools.product(SPECIAL, SPECIAL))):
        with np.errstate(all="ignore"):
            assert_identical(run("Mod", a, b, fmod=fmod)[0], reference(a, b))


@pytest.mark.parametrize("exponent", [-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4])
def test_one_exponent_for_all_gives_what_the_general_power_does(exponent):
    x = np.float32([*SPECIAL, 1e-40, 1e-20, 3e19, 3e38])
    alone = gradient("Pow", x, np.float32(exponent), wrt=["X"])
    each = gradient("Pow", x, np.full(x.shape, exponent, np.float32), wrt=["X"])
    assert_allclose(alone.outputs["Z"], each.outputs["Z"], rtol=3e-7, atol=3e-45)
    assert_array_equal(np.signbit(alone.outputs["Z"][:2]), np.signbit(each.outputs["Z"][:2]))
    assert_allclose(alone.gradients["X"], each.gradients["X"], rtol=5e-7, atol=1e-44)


def test_power_gradients_are_accurate_over_the_whole_range():
    x, y = np.float32(list(itertools.product([1e-42, 1e-30, 1e-8, 0.3, 7, 1e20, 3e38], [-1.3, 1e-3, 0.1, 1.1, 2]))).T
    dx, dy = gradients("Pow", x, y)
    pairs = [(mpmath.mpf(float(base)), float(exponent)) for base, exponent in zip(x, y, strict=True)]
    with np.errstate(over="ignore"):
        assert_allclose(dx, np.float32([float(e * b ** (e - 1)) for b, e in pairs]), rtol=5e-7, atol=1e-44)
        assert_allclose(dy, np.float32([float(b**e * mpmath.log(b)) for b, e in pairs]), rtol=5e-7, atol=1e-42)


def test_power_gradients_at_zero_and_below():
    dx, dy = gradients("Pow", [0.0, 0, 0, 0, 0, -2, -2, np.inf], [0.0, 0.5, 1, 2, -1, 3, 0.5, -1])
    assert_array_equal(dx, [0, np.inf, 1, 0, -np.inf, 12, np.nan, 0])
    assert_array_equal(dy, [0, 0, 0, 0, -np.inf, np.nan, np.nan, 0])


@pytest.mark.parametrize("exponent_type", [np.int8, np.int64, np.float32])
def test_integer_powers_are_exact(exponent_type):
    (result,) = run("Pow", [3, 3, -1, -1, 1, 5, 0], np.array([39, 50, -3, -4, -7, -1, 0], exponent_type))
    assert result.tolist() == [3**39, wrapped(3**50, np.int64), -1, 1, 1, 0, 1]


def test_mixed_powers():
    assert run("Pow", [-1.0, -1.0], [2**62 + 1, 2**62])[0].tolist() == [-1, 1]
    assert run("Pow", [10, 16], [0.5, 0.25])[0].tolist() == [3, 2]
    assert run("Pow", np.float32(1e30), 1.1)[0] == np.float32(float(np.float32(1e30)) ** 1.1)


@pytest.mark.parametrize(("name", "sign"), [("Max", 1), ("Min", -1)])
def test_ties_share_the_gradient_and_nan_takes_it(name, sign):
    inputs = sign * np.array([[1, 5, 5, np.nan], [2, 5, 5, 9], [0, 4, 5, 9]])
    dy = np.array([np.inf, 6, 6, 6])
    expected = [[0, 3, 2, 6], [np.inf, 3, 2, 0], [0, 0, 2, 0]]
    assert_array_equal(gradients(name, *inputs, output_grads={0: dy}), expected)
    assert_array_equal(run(f"{name}Gradient", *run(name, *inputs), dy, *inputs), expected)


def test_more_ties_than_a_byte_counts():
    assert_allclose(gradients("Max", *np.ones((300, 1))), np.full((300, 1), 1 / 300))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_mean_is_finite_where_the_sum_is_not(dtype):
    x = np.array([np.finfo(dtype).max, np.finfo(dtype).smallest_subnormal, np.inf], dtype)
    assert_array_equal(run("Mean", x, x, x, x)[0], x)


def test_a_long_sum_keeps_its_small_terms():
    assert run("Sum", np.float32([2**24]), *np.ones((100, 1), np.float32))[0] == 2**24 + 100


def test_mean_gradient_has_two_outputs_unless_told():
    assert_array_equal(run("MeanGradient", [6.0]), [[3], [3]])


@pytest.mark.parametrize("name", ["AddGradient", "SubGradient", "MulGradient"])
def test_an_upstream_gradient_that_only_broadcasts_is_refused(name):
    with pytest.raises(OpError, match="needs dC to have the shape"):
        run(name, np.ones(3), np.ones((2, 3)), np.ones(3))

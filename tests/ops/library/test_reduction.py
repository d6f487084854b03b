"""What the generic checks miss in reductions: ties, zeros, infinities, extreme magnitudes and long axes."""

import math
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ops import OpError
from ops.formula.compiling import compiling
from ops.inprocess import gradient, run

INF, NAN = np.inf, np.nan


def value(name, *inputs, **attrs):
    return run(name, *inputs, **attrs)[0]


def slope(name, *inputs, dy=None, **attrs):
    result = gradient(name, *inputs, output_grads=None if dy is None else {0: dy}, **attrs)
    return next(iter(result.gradients.values()))


@pytest.mark.parametrize(("dtype", "unit"), [("f4", 1e30), ("f4", 1e-30), ("f8", 1e200), ("f8", 1e-200), ("f2", 1e3)])
def test_norm_of_extreme_magnitudes(dtype, unit):
    x = np.array([[3 * unit, -4 * unit], [3, 4], [0, 0]], dtype)
    tolerance = 4 * np.finfo(dtype).eps
    assert_allclose(value("ReduceL2", x, [1], keepdims=False), [5 * unit, 5, 0], tolerance)
    assert_allclose(slope("ReduceL2", x, [1]), [[0.6, -0.8], [0.6, 0.8], [0, 0]], tolerance)


@pytest.mark.parametrize("dtype", ["i4", "u4", "i8", "u8"])
def test_integer_norms_beside_a_row_of_zeros(dtype):
    x = np.array([[30, 40], [0, 0], [2, 3]], dtype)
    assert value("ReduceL2", x, [1], keepdims=False).tolist() == [50, 0, 3]


def test_norm_of_infinity():
    assert_array_equal(value("ReduceL2", [[INF, 1e300], [NAN, 1]], [1], keepdims=False), [INF, NAN])


def test_log_sum_exp_at_the_extremes():
    x = np.float32([[1000, 1000], [-1000, -1000], [INF, 0], [-INF, -INF], [INF, INF], [NAN, INF], [0, -40], [-INF, 3]])
    expected = [1000 + math.log(2), -1000 + math.log(2), INF, -INF, INF, NAN, math.exp(-40), 3]
    assert_allclose(value("ReduceLogSumExp", x, [1], keepdims=False), expected, 1e-6)
    for row, wanted in zip(x, expected, strict=True):
        assert_allclose(value("ReduceLogSumExp", row), [wanted], 1e-6)
    assert_allclose(slope("ReduceLogSumExp", x[:3], [1]), [[0.5, 0.5], [0.5, 0.5], [1, 0]])


def test_log_of_a_sum_that_overflows():
    assert_allclose(value("ReduceLogSum", [1e308, 1e308]), [math.log(1e308) + math.log(2)], 1e-15)


@pytest.mark.parametrize(
    ("terms", "dtype", "mean"),
    [
        ([-7, 0], "i4", -3),
        ([7, 0], "i4", 3),
        ([2**63 - 1, 2**63 - 3], "i8", 2**63 - 2),
        ([2**64 - 1] * 3, "u8", 2**64 - 1),
    ],
)
def test_integer_means_are_exact_and_round_towards_zero(terms, dtype, mean):
    assert value("ReduceMean", np.array(terms, dtype)).tolist() == [mean]


@pytest.mark.parametrize(("name", "sign"), [("ReduceMax", 1), ("ReduceMin", -1)])
def test_ties_share_the_gradient(name, sign):
    x = sign * np.array([[2, 2, 1], [0, 5, 1], [NAN, 9, 1], [INF, INF, INF]])
    dx = slope(name, x, [1], dy=np.array([[1.0], [INF], [3.0], [6.0]]))
    assert_array_equal(dx, [[0.5, 0.5, 0], [0, INF, 0], [3, 0, 0], [2, 2, 2]])


def test_product_gradient_with_zeros():
    x = [[2.0, 0.0, 3.0], [0.0, 0.0, 5.0], [2.0, 3.0, 4.0]]
    assert_array_equal(slope("ReduceProd", x, [1]), [[0, 6, 0], [0, 0, 0], [12, 8, 6]])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_product_whose_parts_leave_the_range(dtype):
    x = np.tile(np.array([2.0**100, 2.0**-100], dtype), 501)
    for factors in (x, np.sort(x)):
        assert value("ReduceProd", factors).tolist() == [1]
        assert_array_equal(slope("ReduceProd", factors), 1 / factors)


@pytest.mark.parametrize(("name", "scan"), [("CumSum", np.cumsum), ("CumProd", np.cumprod)])
@pytest.mark.parametrize(("shape", "axis"), [((300_003,), 0), ((70, 2001), 1), ((2001, 70), 0), ((3, 9, 5000), 1)])
def test_long_scans_round_once(name, scan, shape, axis):
    x = np.random.default_rng(0).uniform(0.999, 1.001, shape).astype("f4")
    assert_allclose(value(name, x, axis), scan(x, axis, "f8"), 1e-7)
    assert_allclose(value(name, x, axis, reverse=True), np.flip(scan(np.flip(x, axis), axis, "f8"), axis), 1e-7)
    whole = (x * 1e6).astype("i4")
    assert_array_equal(value(name, whole, axis), scan(whole, axis, "i4"))


@pytest.mark.parametrize("name", ["CumSum", "CumProd"])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("reverse", [False, True])
def test_compiled_scans_have_the_same_bits(name, axis, reverse):
    x = np.random.default_rng(0).uniform(0.5, 1.6, (101, 203)).astype("f4")
    x[0], x[50, 70], x[60, 40] = -0.0, NAN, INF
    results = []
    for mode in ("never", "at once"):
        with compiling(mode):
            results.append(value(name, x, axis, reverse=reverse))
    assert results[0].tobytes() == results[1].tobytes()


@pytest.mark.parametrize("mode", ["never", "at once"])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("odd", [[1.0], [0.0], [2.0**-120] * 10 + [2.0**120] * 10], ids=["plain", "zero", "far"])
def test_products_of_many_rows(odd, axis, mode):
    x = np.random.default_rng(0).uniform(0.5, 1.6, (8, 700)).astype("f4")
    x[3, : 32 * len(odd) : 32] = odd
    exact = [math.prod(Fraction(float(factor)) for factor in row if factor) for row in x]
    products = [float(product) * row.all() for product, row in zip(exact, x, strict=True)]
    others = np.where(x == 0, 1, x.all(1, keepdims=True) / np.where(x == 0, 1, x.astype(float)))
    with compiling(mode), np.errstate(over="ignore"):
        laid_out = x if axis else x.T.copy()
        assert_allclose(value("ReduceProd", laid_out, [axis], keepdims=False), products, 1e-5)
        dx = slope("ReduceProd", laid_out, [axis])
        assert_allclose(dx if axis else dx.T, (others * np.array(exact, float)[:, None]).astype("f4"), 1e-5, 1e-44)


def test_running_sum_of_probabilities_never_falls():
    rng = np.random.default_rng(0)
    x = rng.random(50_000) * (rng.random(50_000) < 0.3)
    assert np.diff(value("CumSum", x, 0)).min() >= 0


def test_running_product_gradient_with_zeros_and_extremes():
    assert_array_equal(slope("CumProd", [2.0, 0.0, 3.0, 0.0], 0), [1, 8, 0, 0])
    x = np.float32([1e-30, 1e30, 1e30])
    assert_allclose(slope("CumProd", x, 0, dy=np.float32([0, 0, 1e-30])), [1e30, 1e-30, 1e-30], 1e-6)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", ["f4", "u1", "i8"])
def test_top_k_breaks_ties_by_index(largest, dtype):
    x = np.random.default_rng(0).integers(0, 6, (20, 40)).astype(dtype)
    if dtype == "f4":
        x[x == 5] = NAN
    keys = np.nan_to_num(x.astype(float), nan=9) * (-1 if largest else 1)
    for count in (1, 7, 20, 40):
        values, indices = run("TopK", x, [count], largest=largest)
        assert_array_equal(indices, np.argsort(keys, kind="stable")[:, :count])
        assert_array_equal(values, np.take_along_axis(x, indices, 1))


@pytest.mark.parametrize(
    ("name", "inputs", "code"),
    [
        ("ReduceSum", ([[1.0]], [0, -2]), "invalid_axis"),
        ("CumSum", ([1.0], 1), "invalid_axis"),
        ("TopK", ([1.0], [2]), "shape_mismatch"),
        ("ArgMax", (np.zeros(0),), "shape_mismatch"),
    ],
)
def test_refusals(name, inputs, code):
    with pytest.raises(OpError) as caught:
        run(name, *inputs)
    assert caught.value.code == code

"""Special values, integers and refusals of the math family."""

import numpy as np
import pytest

from ops import OpError
from ops.core.registry import find
from ops.inprocess import gradient, run

INF, NAN = np.inf, np.nan
each_float = pytest.mark.parametrize("dtype", [np.float32, np.float64])
IN_NUMPY = {
    name: getattr(np, name.lower())
    for name in "Acos Acosh Asin Asinh Atan Atanh Cbrt Cosh Expm1 Log1p Sinh Tan Tanh".split()  # noqa: SIM905
}


@pytest.mark.parametrize("name", IN_NUMPY)
def test_special_values_are_those_of_ieee(name):
    x = np.array([0.0, -0.0, 1, -1, 2, -2, 3e38, -3e38, INF, -INF, NAN], np.float32)
    with np.errstate(all="ignore"):
        expected = IN_NUMPY[name](x.astype(np.float64)).astype(np.float32)
    (result,) = run(name, x)
    np.testing.assert_allclose(result, expected, rtol=5e-7)
    zeros = expected == 0
    np.testing.assert_array_equal(np.signbit(result[zeros]), np.signbit(expected[zeros]))


@pytest.mark.parametrize(("name", "x"), [("Asin", 1), ("Atan", 1e10), ("Atan", INF), ("Acos", -1), ("Acos", 0)])
def test_angles_do_not_leave_their_range(name, x):
    limit = np.float32(IN_NUMPY[name](np.float64(x)))
    assert np.nextafter(limit, 0) <= run(name, np.float32(x))[0] <= limit


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_cube_roots_of_whole_cubes_are_exact(dtype):
    roots = np.arange(-200, 201, dtype=dtype)
    np.testing.assert_array_equal(run("Cbrt", roots**3)[0], roots)


@each_float
def test_erf_stays_within_one_and_reaches_it(dtype):
    assert run("Erf", np.linspace(0, 30, 50_000, dtype=dtype))[0].max() == 1
    np.testing.assert_array_equal(run("Erf", np.array([-INF, -1e30, 7, INF, NAN], dtype))[0], [-1, -1, 1, 1, NAN])


def test_integers_wrap():
    x = np.array([-128, 100], np.int8)
    assert [run(name, x)[0].tolist() for name in ("Abs", "Neg", "Sqr", "Cube", "Sign")] == [
        [-128, 100],
        [-128, -100],
        [0, 16],
        [0, 64],
        [-1, 1],
    ]


@pytest.mark.parametrize(
    ("given", "expected"), [("bool", "float32"), ("int16", "float32"), ("uint32", "float64"), ("float16", "float16")]
)
def test_tanh_takes_any_dtype(given, expected):
    x = np.array([0, 1], given)
    np.testing.assert_allclose(run("tanh", x)[0], np.tanh([0, 1]).astype(expected), rtol=1e-6, strict=True)
    assert run("TanhGrad", x, np.ones(2, np.float16))[0].dtype == np.float16


def test_clip_passes_the_gradient_on_its_bounds():
    x, dy = np.array([-2.0, -1, 0, 1, 2]), np.array([1.0, 2, 4, 8, 16])
    gradients = gradient("Clip", x, -1.0, 1.0, output_grads={0: dy}).gradients
    assert {name: g.tolist() for name, g in gradients.items()} == {"input": [0, 2, 4, 8, 0], "min": 1, "max": 16}


def test_clip_gives_max_when_the_bounds_cross():
    outputs, gradients = gradient("Clip", np.array([-2.0, 0, 2]), 1.0, -1.0)[:2]
    assert outputs["output"].tolist() == [-1, -1, -1]
    assert {name: g.tolist() for name, g in gradients.items()} == {"input": [0, 0, 0], "min": 0, "max": 3}


def test_clip_is_exact_for_wide_integers_and_open_where_a_bound_is_left_out():
    x = np.array([0, 2**64 - 1], np.uint64)
    assert run("Clip", x, None, np.uint64(2**64 - 3))[0].tolist() == [0, 2**64 - 3]
    np.testing.assert_array_equal(run("Clip", np.array([-INF, INF, NAN]), 0.0)[0], [0, INF, NAN])


@pytest.mark.parametrize("bound", [np.zeros(3), np.zeros((1, 1)), np.zeros(0)], ids=repr)
def test_clip_refuses_a_bound_that_is_no_scalar(bound):
    with pytest.raises(OpError, match="min"):
        run("Clip", np.zeros(3), bound)


@pytest.mark.parametrize("eps", [-0.1, 0.5, NAN])
def test_logit_refuses_a_margin_that_leaves_no_interval(eps):
    with pytest.raises(OpError, match="eps"):
        run("Logit", np.zeros(3), eps=eps)


def test_gradient_ops_refuse_shapes_that_only_broadcast():
    with pytest.raises(OpError, match="shape"):
        run("SinGradient", np.zeros((2, 3)), np.zeros(3))


def test_relu_costs_no_flops():
    assert find("Relu").flops == 0


def test_the_gradient_of_abs_is_plus_zero_at_both_zeros():
    (dx,) = run("AbsGradient", np.array([0.0, -0.0]), np.ones(2))
    assert dx.tobytes() == bytes(16)

"""What the generic checks miss in Softmax and the normalizations: tails, large means, extremes and large tensors."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ops.inprocess import gradient, run

INF, NAN = np.inf, np.nan


def standardized(x, axes, epsilon=1e-5):
    x = x.astype(np.longdouble)
    deviations = x - x.mean(axes, keepdims=True)
    return deviations / np.sqrt((deviations**2).mean(axes, keepdims=True) + epsilon)


def test_softmax_at_the_extremes():
    x = np.float32([[1000, 1000], [-1000, -1000], [3e38, -3e38], [0, -INF], [INF, 0], [-INF, -INF], [NAN, INF]])
    expected = np.array([[0.5, 0.5], [0.5, 0.5], [1, 0], [1, 0], [1, 0], [NAN, NAN], [NAN, NAN]])
    assert_array_equal(run("Softmax", x)[0], expected)
    with np.errstate(divide="ignore"):
        assert_allclose(run("LogSoftmax", x)[0], np.log(expected), 1e-6)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("shift", [0, 40, 500])
@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax", "softmax", "log_softmax"])
def test_confident_softmax_keeps_its_digits(name, shift, dtype):
    x, dy = np.array([1, -39, -44], dtype) + shift, np.array([0.75, -0.5, 2], dtype)
    with mpmath.workdps(60):
        powers = np.array([mpmath.exp(float(element)) for element in x])
        p, arriving = powers / powers.sum(), dy.astype(object)
        logarithmic = "log" in name.lower()
        y = [*map(mpmath.log, p)] if logarithmic else p
        dx = arriving - p * arriving.sum() if logarithmic else p * (arriving - (p * arriving).sum())
    result = gradient(name, x, output_grads={0: dy})
    tolerance = 8 * np.finfo(dtype).eps
    assert_allclose(*result.outputs.values(), np.array(y, float), tolerance)
    assert_allclose(*result.gradients.values(), np.array(dx, float), tolerance)
    if name.islower():
        assert_allclose(run(f"{name}_bp", x, dy)[0], np.array(dx, float), tolerance)


def test_log_softmax_gradient_keeps_a_tiny_slope():
    (dx,) = gradient("LogSoftmax", np.float32([0, -30]), output_grads={0: np.float32([1, 0])}).gradients.values()
    assert_allclose(dx, [np.exp(-30), -np.exp(-30)], 1e-6)


CASES = {
    "LayerNormalization": ((3,), (160,), {}),
    "InstanceNormalization": ((2, 3), (6,), {}),
    "GroupNormalization": ((1, 2, 3), (6,), {"num_groups": 1}),
    "BatchNormalization": ((0, 2, 3), (6,), {"training_mode": True}),
}


@pytest.mark.parametrize(("mean", "spread"), [(0, 1), (1e5, 1), (0, 1e30), (1e37, 1e34)])
@pytest.mark.parametrize("name", CASES)
def test_large_tensors_with_any_mean_and_spread(name, mean, spread):
    axes, vector, attrs = CASES[name]
    rng = np.random.default_rng(0)
    x = (mean + spread * rng.normal(size=(3, 6, 50, 160))).astype("f4")
    dy = rng.normal(size=x.shape).astype("f4")
    scale, bias = rng.uniform(1, 2, (2, *vector)).astype("f4")
    inputs = [x, scale, bias, *[scale, scale] * (name == "BatchNormalization")]
    result = gradient(name, *inputs, output_grads={0: dy}, **attrs)
    (y,), (dx, d_scale, d_bias, *_) = result.outputs.values(), result.gradients.values()

    lined_up, others = ((-1,), (0, 1, 2)) if name == "LayerNormalization" else ((-1, 1, 1), (0, 2, 3))
    z, g = standardized(x, axes).astype(float), dy * scale.reshape(lined_up).astype(float)
    centred = g - g.mean(axes, keepdims=True) - z * (g * z).mean(axes, keepdims=True)
    deviation = np.sqrt(x.astype(float).var(axes, keepdims=True) + 1e-5)
    assert np.abs(y - (z * scale.reshape(lined_up) + bias.reshape(lined_up))).max() < 4e-6
    assert np.abs(dx * deviation - centred).max() < 4e-6
    assert_allclose(d_scale, (z * dy).sum(others), atol=2e-4)
    assert_allclose(d_bias, dy.sum(others, float), atol=2e-4)


@pytest.mark.parametrize(("dtype", "unit"), [("f4", 3e38), ("f4", 1e-30), ("f8", 1e308), ("f8", 1e-200)])
def test_magnitudes_whose_squares_leave_the_range(dtype, unit):
    pattern = np.array([[1, -1, 1, 0.5]])
    x, ones = (unit * pattern).astype(dtype), np.ones(4, dtype)
    tolerance = 8 * np.finfo(dtype).eps
    assert_allclose(run("LayerNormalization", x, ones, epsilon=0.0)[0], standardized(pattern, 1, 0), tolerance)
    assert_allclose(run("RMSNormalization", x, ones, epsilon=0.0)[0], 2 * pattern / np.sqrt(3.25), tolerance)
    assert_allclose(run("LpNormalization", x)[0], pattern / np.sqrt(3.25), tolerance)
    assert_allclose(run("LpNormalization", x, p=1)[0], pattern / 3.5, tolerance)


@pytest.mark.parametrize("constant", [0, 0.1, 1e6 + 0.1, 1e30])
def test_a_constant_row_gives_the_bias(constant):
    x, vector = np.full((2, 7), constant, "f4"), np.arange(7, dtype="f4")
    assert_array_equal(run("LayerNormalization", x, vector, vector)[0], [vector, vector])


def test_stash_type_does_not_narrow_float64():
    x = np.array([[1, 1 + 1e-12, 1 + 3e-12]])
    y, mean, _ = run("LayerNormalization", x, np.ones(3), epsilon=0.0, stash_type=1, output_count=3)
    assert_allclose(y, standardized(x - 1, 1, 0), 1e-14)
    assert mean.dtype == np.float32


def test_gradient_through_mean_and_inverse_deviation():
    x, seed = np.array([[1.0, 2.0, 6.0]]), np.float32([[1]])
    deviations, variance = x - 3, 14 / 3
    for output, expected in ((1, np.full((1, 3), 1 / 3)), (2, -deviations / 3 * variance**-1.5)):
        result = gradient("LayerNormalization", x, np.ones(3), output_grads={output: seed}, output_count=3, epsilon=0.0)
        assert_allclose(result.gradients["X"], expected, 1e-14)


def test_batch_normalization_keeps_channels_last():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1, 29, 31, 48)).astype("f4").transpose(0, 3, 1, 2)
    vectors = rng.uniform(1, 2, (4, 48)).astype("f4")
    scale, bias, mean, variance = vectors.astype(float)[..., None, None]
    result = gradient("BatchNormalization", x, *vectors, output_grads={0: x})
    assert result.outputs["Y"].strides[1:] == result.gradients["X"].strides[1:] == x.strides[1:]
    assert_allclose(result.outputs["Y"], (x - mean) / np.sqrt(variance + 1e-5) * scale + bias, atol=2e-6)


def test_batch_normalization_with_a_large_given_mean():
    x, one = np.float32([1e6 + 1, 1e6 - 2]), np.float32([1])
    assert_allclose(
        run("BatchNormalization", x, one, 0 * one, 1e6 * one, 9 * one, epsilon=0.0)[0], [1 / 3, -2 / 3], 1e-6
    )


@pytest.mark.parametrize("size", [1, 2, 3, 6, 7, 2**40])
def test_lrn_windows(size):
    x = np.array([[1e15, 1, 2, 3, 4, 5, 6, 7]])
    sums = [np.sum(x[0, max(0, c - (size - 1) // 2) : c + size // 2 + 1] ** 2) for c in range(8)]
    assert_allclose(run("LRN", x, size=size, alpha=float(size))[0], x / (1 + np.array(sums)) ** 0.75, 1e-14)


def test_lrn_of_huge_values():
    assert_allclose(run("LRN", np.float32([[1e30]]), size=1, alpha=1.0, beta=0.5)[0], [[1]], 1e-6)


def test_zero_vectors_normalize_to_zero():
    result = gradient("LpNormalization", np.zeros((1, 3)))
    assert not result.outputs["output"].any()
    assert not result.gradients["input"].any()

"""Sums along any axes, in any layout, against extended precision."""

import itertools
import math

import numpy as np
import pytest

from ops.runtime.summation import accurate_sum, sum_to_shape, wide_mean, wide_sum

SHAPES = [(5000,), (3, 2500), (2500, 3), (70, 130), (5, 1, 67, 9), (4100, 2, 1), (2, 3, 1100)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_choice_of_axes_in_every_layout(shape, dtype):
    x, times = np.random.default_rng(0).uniform(0.5, 1, (2, *shape)).astype(dtype)
    layouts = [x, np.asfortranarray(x), x[::-1], np.broadcast_to(x[:1], shape)]
    choices = [axes for count in range(x.ndim + 1) for axes in itertools.combinations(range(x.ndim), count)]
    for terms, axes in itertools.product(layouts, choices):
        exact = terms.astype(np.longdouble)
        tolerance = 32 * np.finfo(dtype).eps
        np.testing.assert_allclose(wide_sum(terms, axes), exact.sum(axes, keepdims=True), tolerance)
        np.testing.assert_allclose(wide_sum(terms, axes, times), (exact * times).sum(axes, keepdims=True), tolerance)
        assert accurate_sum(terms, axes).shape == exact.sum(axes).shape


@pytest.mark.parametrize(("shape", "axis"), [((2**21 + 5, 2), 0), ((2, 2**21 + 5), 1), ((2, 2**19, 3), 1)])
def test_long_float32_sums_do_not_drift(shape, axis):
    total = accurate_sum(np.full(shape, 0.1, np.float32), (axis,))
    assert total.dtype == np.float32
    np.testing.assert_allclose(total, float(np.float32(0.1)) * shape[axis], 1e-6)


def test_partial_sums_may_pass_the_largest_float32():
    x = np.repeat(np.float32([3e38, -3e38, 0]), 3000)
    with np.errstate(all="ignore"):
        assert accurate_sum(x, (0,)) == 0


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("count", [3, 5000])
def test_mean_of_huge_numbers_is_finite(dtype, count):
    huge = np.finfo(dtype).max / 2
    with np.errstate(all="ignore"):
        assert math.isclose(wide_mean(np.full(count, huge), (0,)).item(), huge, rel_tol=1e-12)


def test_integers_wrap():
    assert sum_to_shape(np.full((3, 1), 2**30, np.int32), (1,)).tolist() == [-(2**30)]

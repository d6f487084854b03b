"""Comparisons, shifts and selection where they are easy to get wrong."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ops import OpError
from ops.inprocess import gradient, run


@pytest.mark.parametrize("name", ["Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"])
def test_nan_compares_false(name):
    assert not run(name, [np.nan, np.nan, 1.0], [np.nan, 1.0, np.nan])[0].any()


def test_int64_is_compared_exactly():
    assert run("Less", [2**62], [2**62 + 1])[0].all()


def test_a_comparison_has_no_gradient():
    with pytest.raises(OpError) as refusal:
        gradient("Less", [1.0], [2.0])
    assert refusal.value.code == "no_gradient"


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32, np.int64])
def test_shifts_past_the_width_leave_only_the_sign(dtype):
    info = np.iinfo(dtype)
    x = np.repeat(np.array([[-5], [5]], dtype), 64, axis=1)
    places = np.tile(np.array([-1, info.min, info.bits, info.max], dtype), 16)
    assert_array_equal(run("BitShift", x, places, direction="RIGHT")[0], [[-1] * 64, [0] * 64])
    assert not run("BitShift", x, places, direction="LEFT")[0].any()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_where_selects_values_and_gradients(dtype):
    x, y, dy = np.array([[-0.0, np.nan], [np.inf, 2], [np.nan, np.inf]], dtype)
    result = gradient("Where", [True, False], x, y, output_grads={0: dy})
    assert result.outputs["output"].tobytes() == np.array([-0.0, 2], dtype).tobytes()
    assert_array_equal(result.gradients["X"], [np.nan, 0])
    assert_array_equal(result.gradients["Y"], [0, np.inf])

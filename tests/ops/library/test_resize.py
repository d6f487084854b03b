"""Resize beside onnxruntime, and its integers, infinities and refusals."""

import numpy as np
import pytest

from ops import Draw, OpError, Sample
from ops.inprocess import gradient, run
from opserve.dtypes import FLOAT32
from tests.ops.library.oracle import channels_last, onnxruntime_outputs

TRANSFORMATIONS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


@pytest.mark.parametrize("transformation", [*TRANSFORMATIONS, "tf_crop_and_resize"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_random_attributes_agree_with_onnxruntime(mode, transformation):
    draw = Draw(1)
    for _ in range(12):
        x = draw.floats((2, 2, draw.integer(5, 9), draw.integer(5, 9))).astype(FLOAT32)
        antialias = mode != "nearest" and transformation.startswith("half_pixel") and draw.flag()
        attrs = {
            "mode": mode,
            "coordinate_transformation_mode": transformation,
            "nearest_mode": draw.choice("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
            "antialias": antialias,
            "exclude_outside": (mode == "cubic" or antialias) and draw.flag(),
            "cubic_coeff_a": draw.choice(-0.5, -0.75),
            "extrapolation_value": 7.0,
        }
        roi = np.array([0, 0, *draw.floats((2,), -0.2, 0.3), 1, 1, *draw.floats((2,), 0.6, 1.2)], FLOAT32)
        if draw.flag():
            inputs = [x, roi, np.array([1, 1, draw.number(0.4, 0.8), draw.number(1.3, 2.5)], FLOAT32)]
        else:
            inputs = [x, roi, None, np.array([2, 2, draw.choice(2, 3, 13), draw.choice(3, 4, 17)])]
        (expected,) = onnxruntime_outputs("Resize", Sample(*inputs, **attrs))
        (actual,) = run("Resize", draw.choice(np.asarray, channels_last)(x), *inputs[1:], **attrs)
        np.testing.assert_allclose(actual, expected, 0, 2e-5, err_msg=repr(Sample(*inputs, **attrs)), strict=True)


def resized(values, size, dtype=None, **attrs):
    return run("Resize", np.array(values, dtype), None, None, np.array([size]), **attrs)[0].tolist()


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_an_infinity_does_not_reach_cells_that_give_it_no_weight(mode):
    y = resized([1, np.inf, 3], 5, mode=mode, coordinate_transformation_mode="align_corners")
    assert y == [1, np.inf, np.inf, np.inf, 3]


def test_integers_round_and_saturate():
    assert resized([0, 3], 4, np.uint8, mode="linear") == [0, 1, 2, 3]
    y = resized([0, 0, 255, 255], 8, np.uint8, mode="cubic")
    assert (y[:3], y[-3:]) == ([0] * 3, [255] * 3)
    assert resized([2**63 - 1, 1], 4, np.int64) == [2**63 - 1] * 2 + [1] * 2


def test_a_scale_means_the_decimal_that_was_written():
    assert run("Resize", np.ones(10), None, np.array([0.7], FLOAT32))[0].shape == (7,)


def test_an_empty_tensor_stands_for_an_input_left_out():
    empty = np.empty(0, FLOAT32)
    assert run("Resize", np.array([1.0, 2.0]), empty, empty, np.array([4]))[0].tolist() == [1, 1, 2, 2]


def test_a_long_gradient_sum_stays_accurate():
    dy = np.full(200_000, 0.1, FLOAT32)
    result = gradient("Resize", np.ones(1, FLOAT32), None, None, np.array([dy.size]), output_grads={0: dy})
    assert result.gradients["X"].item() == pytest.approx(20_000, rel=1e-6)


@pytest.mark.parametrize(
    ("scales", "sizes", "words"),
    [
        (None, None, "needs scales or sizes"),
        (np.ones(1, FLOAT32), np.array([2]), "not both"),
        (np.array([np.nan], FLOAT32), None, "positive, finite"),
        (None, np.array([-1]), "not negative"),
        (None, np.array([2, 2]), r"shape \[1\]"),
    ],
)
def test_refusals(scales, sizes, words):
    with pytest.raises(OpError, match=words):
        run("Resize", np.ones(2), None, scales, sizes)

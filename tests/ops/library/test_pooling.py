"""Pooling beside onnxruntime, and its ties, NaNs and edges."""

import numpy as np
import pytest

from ops import Draw, OpError, Sample
from ops.core.registry import find
from ops.formula.compiling import compiling
from ops.inprocess import gradient, run
from ops.testing.sampling import sample_of
from opserve.dtypes import FLOAT32
from tests.ops.library.oracle import channels_last, onnxruntime_outputs


@pytest.mark.parametrize("name", ["MaxPool", "AveragePool"])
def test_random_attributes_agree_with_onnxruntime(name):
    draw, compared = Draw(1), 0
    while compared < 100:
        sample = sample_of(find(name), draw, FLOAT32)
        attrs, (x,) = sample.attrs, sample.inputs
        if attrs.get("count_include_pad") and attrs["ceil_mode"]:
            attrs.pop("dilations", None)  # There onnxruntime departs from ONNX's test suite.
        if attrs.get("auto_pad", "NOTSET") != "NOTSET":
            # With auto_pad, onnxruntime departs from ONNX's formulas for these.
            attrs["ceil_mode"] = False
            attrs.pop("dilations", None)
            attrs["strides"] = np.minimum(attrs.get("strides", 1), attrs["kernel_shape"]).tolist()
        if x.size:
            ours = run(name, x, output_count=sample.output_count, **attrs)
            for actual, expected in zip(ours, onnxruntime_outputs(name, sample), strict=True):
                np.testing.assert_allclose(actual, expected, 1e-5, 1e-6, err_msg=repr(sample), strict=True)
            compared += 1


@pytest.mark.parametrize("when", ["never", "at once"])
@pytest.mark.parametrize("layout", [np.asarray, channels_last])
@pytest.mark.parametrize("kernel", [[3, 3], [17, 16]])
@pytest.mark.parametrize("size", [18, 40])
def test_the_first_of_equal_maxima_gets_the_gradient(size, kernel, layout, when):
    attrs = {"kernel_shape": kernel, "strides": [2, 1], "pads": [1, 1, 1, 1]}
    draw = Draw(0)
    x = draw.integers((2, 3, size, size), 0, 3).astype(FLOAT32)
    y, indices = onnxruntime_outputs("MaxPool", Sample(x, output_count=2, **attrs))
    dy = draw.integers(y.shape, -9, 9).astype(FLOAT32)
    with compiling(when):
        result = gradient("MaxPool", layout(x), output_grads={0: dy}, output_count=2, **attrs)
    np.testing.assert_array_equal(result.outputs["Y"], y)
    np.testing.assert_array_equal(result.outputs["Indices"], indices)
    np.testing.assert_array_equal(result.gradients["X"].ravel(), np.bincount(indices.ravel(), dy.ravel(), x.size))


def test_nan_is_the_maximum_and_padding_never_is():
    x = np.array([[[-np.inf, 1, np.nan, np.nan, 5]]])
    dy = np.array([[[1, np.inf, 3]]])
    result = gradient("MaxPool", x, output_grads={0: dy}, kernel_shape=[2], strides=[2], pads=[1, 0])
    np.testing.assert_array_equal(result.outputs["Y"], [[[-np.inf, np.nan, np.nan]]])
    assert result.gradients["X"].tolist() == [[[1, 0, np.inf, 3, 0]]]


def test_a_window_of_nothing_but_padding():
    x, attrs = np.array([[[2.0]]]), {"kernel_shape": [1], "pads": [1, 1]}
    result = gradient("MaxPool", x, output_count=2, **attrs)
    assert result.outputs["Y"].tolist() == [[[-np.inf, 2, -np.inf]]]
    assert result.outputs["Indices"].tolist() == [[[-1, 0, -1]]]
    assert result.gradients["X"].tolist() == [[[1]]]
    assert run("AveragePool", x, **attrs)[0].tolist() == [[[0, 2, 0]]]


def test_negative_integers_beat_the_padding():
    (y,) = run("MaxPool", np.array([[[-128, -5]]], np.int8), kernel_shape=[2], pads=[1, 1])
    assert y.tolist() == [[[-128, -5, -5]]]


@pytest.mark.parametrize("pads", [{}, {"pads": [0, 0]}])
def test_the_overhang_of_ceil_mode_counts_as_padding_only_along_a_dilated_axis(pads):
    attrs = {"kernel_shape": [2], "strides": [2], "ceil_mode": 1, "count_include_pad": 1, **pads}
    assert run("AveragePool", np.ones((1, 1, 3)), **attrs)[0].tolist() == [[[1, 1]]]
    assert run("AveragePool", np.ones((1, 1, 4)), dilations=[2], **attrs)[0].tolist() == [[[1, 0.5]]]


def test_a_vast_window_costs_only_its_cells_in_the_image():
    (y,) = run("AveragePool", np.array([[[1.0, 3.0]]]), kernel_shape=[2**40], auto_pad="SAME_UPPER")
    assert y.tolist() == [[[2, 2]]]


def test_a_vast_dilation_still_finds_the_maximum():
    x = np.ones((1, 1, 2, 4000))
    result = gradient("MaxPool", x, kernel_shape=[2, 1], dilations=[2**54, 1], pads=[2**54, 0, 0, 0])
    np.testing.assert_array_equal(result.gradients["X"], x)


@pytest.mark.parametrize("layout", [np.asarray, channels_last])
def test_long_means_stay_accurate(layout):
    x = layout(np.full((1, 2, 200_000), 0.1, FLOAT32))
    np.testing.assert_allclose(run("GlobalAveragePool", x)[0], 0.1, 1e-6)
    np.testing.assert_allclose(run("AveragePool", x, kernel_shape=[199_999])[0], 0.1, 1e-6)
    np.testing.assert_allclose(run("AveragePool", x[..., :3000], kernel_shape=[1500])[0], 0.1, 1e-6)


def test_global_max_pool_gives_the_gradient_to_the_first_maximum():
    assert gradient("GlobalMaxPool", np.array([[[[1.0, 2], [2, 0]]]])).gradients["X"].tolist() == [[[[0, 1], [0, 0]]]]


@pytest.mark.parametrize("name", ["GlobalAveragePool", "GlobalMaxPool"])
def test_an_empty_plane_is_refused(name):
    with pytest.raises(OpError, match="cells to pool"):
        run(name, np.ones((1, 2, 0)))

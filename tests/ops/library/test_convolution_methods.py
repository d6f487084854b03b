"""Whichever method the planner chooses, a convolution minds its own window."""

import gc
import tracemalloc

import numpy as np
import pytest

from ops import Sample
from ops.formula.compiling import compiling
from ops.graph import packings
from ops.inprocess import gradient, run
from ops.library.convolution import winograd
from opserve.dtypes import FLOAT16, FLOAT32, FLOAT64
from tests.ops.library.oracle import channels_last, onnxruntime_outputs
from tests.ops.library.stored import model

SAME = {"pads": [1] * 4}
# The method of the value, then the op, the shapes of X and W, and the attributes.
LAYERS = {
    "winograd": ("winograd", "Conv", (2, 32, 23, 26), (40, 32, 3, 3), SAME),
    "winograd, uneven pads": ("winograd", "Conv", (1, 16, 21, 30), (128, 16, 3, 3), {"pads": [2, 0, 1, 2]}),
    "winograd, transposed": ("winograd", "ConvTranspose", (1, 64, 24, 24), (64, 48, 3, 3), SAME),
    "tiny": ("tiny", "Conv", (2, 4, 24, 25), (6, 2, 3, 3), {"group": 2, **SAME}),
    "strided, large": ("columns", "Conv", (1, 64, 24, 24), (72, 64, 3, 3), {"strides": [2, 2], **SAME}),
    "pointwise, large": ("pointwise", "Conv", (1, 200, 12, 12), (168, 200, 1, 1), {}),
    "stem": ("columns", "Conv", (2, 3, 48, 50), (64, 3, 7, 7), {"strides": [2, 2], "pads": [3] * 4}),
    "5 by 5": ("columns", "Conv", (1, 16, 24, 24), (20, 16, 5, 5), {"pads": [2] * 4}),
    "groups": ("columns", "Conv", (2, 32, 24, 24), (48, 16, 3, 3), {"group": 2, **SAME}),
    "patches": ("columns", "Conv", (1, 16, 24, 25), (24, 16, 2, 2), {"strides": [2, 2]}),
    "upsampling": ("columns", "ConvTranspose", (1, 24, 24, 24), (24, 16, 4, 4), {"strides": [2, 2], **SAME}),
    "pointwise": ("pointwise", "Conv", (2, 40, 24, 24), (56, 40, 1, 1), {}),
    "depthwise": ("depthwise", "Conv", (2, 20, 24, 25), (20, 1, 3, 3), {"group": 20, **SAME}),
    "depthwise, strided": ("depthwise", "Conv", (1, 9, 24, 25), (9, 1, 5, 2), {"group": 9, "strides": [2, 3], **SAME}),
}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, FLOAT32)


def layer_of(case):
    _, name, x_shape, w_shape, attrs = LAYERS[case]
    return normal(*x_shape), (name, attrs, normal(*w_shape), normal(w_shape[name == "ConvTranspose"]))


def value_and_gradient(function, x, dy):
    result = function.gradient([x], {0: dy})
    return result.outputs["y"], result.gradients["x"]


@pytest.mark.parametrize("layout", [np.asarray, channels_last])
@pytest.mark.parametrize("case", LAYERS)
def test_each_method_is_within_rounding_and_the_same_compiled(case, layout):
    x, (name, attrs, w, b) = x_and_layer = layer_of(case)
    function = model(x_and_layer[1])
    ((_, method),) = function.plan([x]).program.methods
    assert method.startswith(LAYERS[case][0])
    (y,) = onnxruntime_outputs(name, Sample(x, w, b, **attrs))
    dy = normal(*y.shape)
    exact = gradient(name, *(a.astype(FLOAT64) for a in (x, w, b)), output_grads={0: dy.astype(FLOAT64)}, **attrs)
    results = []
    for when in ("never", "at once"):
        with compiling(when):
            results.append(value_and_gradient(function, layout(x), layout(dy)))
    for cold, compiled, expected in zip(*results, (y, exact.gradients["X"]), strict=True):
        np.testing.assert_array_equal(cold, compiled)
        np.testing.assert_allclose(cold, expected, 0, 2e-6 * np.abs(expected).max())


@pytest.mark.parametrize("extreme", [1e7, np.inf, np.nan])
@pytest.mark.parametrize("case", LAYERS)
def test_an_extreme_cell_changes_no_bit_outside_its_windows(case, extreme):
    x, layer = layer_of(case)
    function = model(layer)
    dy = normal(*function.plan([x]).results[0].shape)
    before = value_and_gradient(function, x, dy)
    spikes = np.zeros_like(x), np.zeros_like(dy)
    for array, spike in zip((x, dy), spikes, strict=True):
        array[0, 1, 5, 6], spike[0, 1, 5, 6] = extreme, 1
    name, attrs, w, b = layer
    reach = gradient(name, spikes[0], np.ones_like(w), output_grads={0: spikes[1]}, **attrs)
    direct = gradient(name, x, w, b, output_grads={0: dy}, **attrs)
    for old, new, touched, expected in zip(
        before,
        value_and_gradient(function, x, dy),
        (reach.outputs["Y"] > 0, reach.gradients["X"] > 0),
        (direct.outputs["Y"], direct.gradients["X"]),
        strict=True,
    ):
        np.testing.assert_array_equal(new[~touched], old[~touched])
        if not np.isfinite(extreme):
            np.testing.assert_array_equal(new[touched], expected[touched])


def repeating(shape, period):
    """An image whose cells repeat along both axes."""
    return np.tile(normal(*shape[:2], period, period), shape[2:])[..., : shape[2], : shape[3]].copy()


@pytest.mark.parametrize("layout", [np.asarray, channels_last])
@pytest.mark.parametrize("case", LAYERS)
def test_equal_windows_give_equal_bits(case, layout):
    x, layer = layer_of(case)
    name, attrs, w, b = layer
    x = layout(repeating(x.shape, 3))
    shift = 6 if name == "ConvTranspose" and "strides" in attrs else 3
    for y in (model(layer, ("Relu", {})).run([x])["y"], *run(name, x, w, b, **attrs)):
        inner = y[..., 2:-2, 2:-2]
        np.testing.assert_array_equal(inner[:, :, shift:], inner[:, :, :-shift])
        np.testing.assert_array_equal(inner[..., shift:], inner[..., :-shift])


@pytest.mark.parametrize("period", [1, 3])
def test_saliency_breaks_ties_as_the_exact_sums_do(period):
    x = repeating((1, 3, 60, 64), period)
    x[..., 20:40, 20:40] = normal(1, 3, 20, 20)
    weights = normal(32, 3, 7, 7), normal(32, 32, 3, 3)
    pool = {"kernel_shape": [4, 4], "strides": [2, 2]}
    function = model(
        ("Conv", {"strides": [2, 2], "pads": [3] * 4}, weights[0]),
        ("Conv", SAME, weights[1]),
        ("MaxPool", pool),
        ("GlobalAveragePool", {}),
    )
    assert function.plan([x]).program.methods[1] == ("Conv", "winograd with exact ties")

    def exact(x, w, stride):
        """Each window's sum in float64, by the same steps."""
        padded = np.pad(x.astype(FLOAT64), [(0, 0)] * 2 + [(w.shape[-1] // 2,) * 2] * 2)
        windows = np.lib.stride_tricks.sliding_window_view(padded, w.shape[2:], (2, 3))[:, :, ::stride, ::stride]
        return sum(windows[:, [c], :, :, i, j] * w[:, c, i, j, None, None] for c, i, j in np.ndindex(w.shape[1:]))

    first = exact(x, weights[0], 2).astype(FLOAT32)
    second = exact(first, weights[1], 1).astype(FLOAT32)
    _, places = onnxruntime_outputs("MaxPool", Sample(second, output_count=2, **pool))
    dy = np.bincount(places.ravel(), minlength=second.size).reshape(second.shape) / places[0, 0].size
    dy = gradient("Conv", first, weights[1], output_grads={0: dy.astype(FLOAT32)}, **SAME).gradients["X"]
    expected = gradient("Conv", x, weights[0], output_grads={0: dy}, strides=[2, 2], pads=[3] * 4).gradients["X"]
    np.testing.assert_allclose(function.gradient([x]).gradients["x"], expected, 0, 1e-5 * np.abs(expected).max())


def test_winograd_in_bands_of_rows_and_where_its_sums_overflow(monkeypatch):
    monkeypatch.setattr(winograd, "_PIECE", 0)
    x, (name, attrs, w, b) = layer_of("winograd")
    x[1, 0, 12, 8:11], w = 3e38, w / 20
    (expected,) = run(name, *(a.astype(FLOAT64) for a in (x, w, b)), **attrs)
    y = model((name, attrs, w, b)).run([x])["y"]
    np.testing.assert_allclose(y, expected, 0, 1e33)
    np.testing.assert_allclose(y[:, :, :11], expected[:, :, :11], 0, 1e-5)


def test_resizing_before_a_pool_keeps_a_flat_region_flat():
    x, enlarge = (
        np.tile(normal(1, 8, 1, 1), (40, 40)),
        ("Resize", {"mode": "cubic"}, normal(0), normal(0), np.array([1, 8, 80, 80])),
    )
    function = model(enlarge, ("ArgMax", {"axis": 2}))
    assert function.plan([x]).program.methods == [("Resize", "sparse")]
    y = model(enlarge).run([x])["y"][..., 4:-4, 4:-4]
    np.testing.assert_array_equal(y[..., 2:, 2:], y[..., :-2, :-2])


@pytest.mark.parametrize("value", [1, np.inf, np.nan])
@pytest.mark.parametrize("layout", [np.asarray, channels_last])
def test_resizing_by_bands_agrees_with_the_sparse_product(layout, value):
    x, sizes = layout(normal(2, 3, 50, 45)), np.array([2, 3, 120, 70])
    x[0, 0, 20, 20] = value
    function = model(("Resize", {"mode": "linear"}, normal(0), normal(0), sizes), ("ReduceSum", {}, np.array([0])))
    assert function.plan([x]).program.methods == [("Resize", "bands")]
    (expected,) = run("Resize", x, None, None, sizes, mode="linear")
    np.testing.assert_allclose(function.run([x])["y"], expected.sum(0, keepdims=True), 0, 2e-6)


def test_ties_cost_nothing_where_no_step_can_see_them():
    x, layer = layer_of("winograd")
    plan = model(layer, ("Relu", {}), ("GlobalAveragePool", {})).plan([x], differentiate=True)
    assert plan.program.methods == [("Conv", "winograd"), ("ConvInputGradient", "winograd")]


def test_filters_in_a_request_get_the_direct_sum_even_if_read_only():
    x, w = normal(1, 64, 24, 24), np.zeros((64, 64, 3, 3), FLOAT32)
    w[range(64), range(64), 1, 1] = 1
    w.flags.writeable = False
    np.testing.assert_array_equal(*run("Conv", x, w, **SAME), x)


def test_half_precision_is_rounded_once_after_the_bias():
    x, (name, attrs, w, b) = layer_of("winograd")
    x, w, b = (a.astype(FLOAT16) for a in (x, w, b))
    (exact,) = run(name, *(a.astype(FLOAT64) for a in (x, w, b)), **attrs)
    np.testing.assert_allclose(model((name, attrs, w, b)).run([x])["y"], exact, 2**-11, 1e-4)


def test_weights_are_packed_once_or_past_the_limit_on_each_call(monkeypatch):
    x, layer = normal(1, 256, 8, 8), ("Conv", SAME, normal(256, 256, 3, 3))

    def second_call():
        function = model(layer)
        function.run([x])
        tracemalloc.start()
        y = function.run([x])["y"]
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak <= function.plan([x]).memory
        return y, peak

    with compiling("never"):
        kept, small = second_call()
        gc.collect()  # Models that are gone give their room back.
        monkeypatch.setattr(packings._Room, "free", 0)
        anew, large = second_call()
    assert small < layer[2].nbytes < large
    np.testing.assert_array_equal(kept, anew)

"""Convolution beside onnxruntime, and at the sizes and layouts where its method changes."""

import tracemalloc

import numpy as np
import pytest

from ops import Draw, OpError, Sample
from ops.core.registry import find
from ops.inprocess import bind, gradient, run
from ops.library.convolution import columns
from ops.testing.sampling import sample_of
from opserve.dtypes import FLOAT32
from tests.ops.library.oracle import channels_last, onnxruntime_outputs

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, FLOAT32)


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, 0, tolerance * np.abs(expected[np.isfinite(expected)]).max(initial=0))


@pytest.mark.parametrize("name", ["Conv", "ConvTranspose"])
def test_random_attributes_agree_with_onnxruntime(name):
    draw, compared = Draw(1), 0
    while compared < 80:
        sample = sample_of(find(name), draw, FLOAT32)
        attrs, (x, w, _) = sample.attrs, sample.inputs
        (y,) = run(name, *sample.inputs, **attrs)
        strides = attrs.get("strides", [1] * (x.ndim - 2))
        # onnxruntime has no empty filters, no SAME with dilations, and no output far past the last window.
        same = attrs.get("auto_pad", "").startswith("SAME")
        gaps = name == "ConvTranspose" and (same or "output_shape" in attrs) and np.less(w.shape[2:], strides).any()
        beyond = "output_shape" in attrs and min(strides) == 1
        if x.size and w.size and not (same and "dilations" in attrs) and not gaps and not beyond:
            assert_close(y, *onnxruntime_outputs(name, sample))
            compared += 1


LAYERS = {
    "stem": ((2, 3, 37, 41), (8, 3, 7, 7), {"strides": [2, 2], "pads": [3, 3, 3, 3]}),
    "wide": ((2, 8, 19, 33), (12, 8, 3, 3), {"pads": [1, 2, 1, 0]}),
    "deep": ((2, 16, 5, 5), (32, 16, 3, 3), {"pads": [1, 1, 1, 1]}),
    "strided": ((3, 8, 21, 20), (8, 8, 3, 2), {"strides": [2, 3], "dilations": [1, 2]}),
    "pointwise": ((3, 8, 18, 18), (5, 8, 1, 1), {}),
    "shortcut": ((3, 8, 18, 18), (5, 8, 1, 1), {"strides": [2, 2]}),
    "depthwise": ((2, 12, 20, 20), (12, 1, 3, 3), {"group": 12, "pads": [1, 1, 1, 1]}),
    "strided depthwise": ((2, 9, 13, 14), (9, 1, 3, 5), {"group": 9, "pads": [1, 2, 0, 1], "strides": [2, 2]}),
    "multiplier": ((2, 8, 30), (16, 1, 3), {"group": 8, "dilations": [2]}),
    "grouped": ((2, 12, 20, 20), (6, 4, 3, 3), {"group": 3, "pads": [2, 2, 2, 2], "dilations": [2, 2]}),
    "long kernel": ((2, 2, 300), (3, 2, 290), {}),
    "volume": ((1, 8, 6, 7, 17), (4, 8, 3, 3, 3), {"pads": [1] * 6}),
}


@pytest.mark.parametrize("piece", [500, 1 << 19])
@pytest.mark.parametrize("layout", [np.asarray, channels_last])
@pytest.mark.parametrize("layer", LAYERS)
def test_layers_and_their_adjoints_in_any_layout_and_piece_size(layer, layout, piece, monkeypatch):
    monkeypatch.setattr(columns, "piece_size", lambda w_shape: max(piece, np.prod(w_shape[1:])))
    x_shape, w_shape, attrs = LAYERS[layer]
    x, w, b = normal(*x_shape), normal(*w_shape), normal(w_shape[0])

    def expected(*inputs):
        return onnxruntime_outputs("Conv", Sample(*inputs, **attrs))[0]

    y = expected(x, w, b)
    dy = normal(*y.shape)
    result = gradient("Conv", layout(x), w, b, output_grads={0: layout(dy)}, **attrs)
    assert_close(result.outputs["Y"], y)
    # Conv is linear in each input, so a gradient times any direction is dY times the convolution of that direction.
    for name, inputs in (("X", (normal(*x_shape), w)), ("W", (x, normal(*w_shape)))):
        terms = result.gradients[name].astype(float) * inputs[name == "W"]
        assert terms.sum() == pytest.approx(
            np.sum(expected(*inputs) * dy, dtype=float), abs=1e-5 * np.linalg.norm(terms)
        )


def test_weights_in_a_request_give_exact_sums_of_whole_numbers():
    (y,) = run("Conv", np.ones((1, 64, 26, 26), FLOAT32), np.ones((64, 64, 3, 3), FLOAT32))
    assert (y == 576).all()


def test_an_infinite_weight_reaches_only_the_cells_that_it_touches():
    (y,) = run("ConvTranspose", np.ones((1, 1, 20)), np.array([[[np.inf, 1, 1]]]), pads=[1, 1])
    assert y.ravel().tolist() == [np.inf] * 19 + [2]


def test_an_infinite_cell_reaches_only_the_depthwise_weights_that_meet_it():
    x, dy = np.ones((1, 8, 20, 20)), np.ones((1, 8, 20, 20))
    x[0, 0, 5, 0] = np.inf
    (dw,) = run("ConvWeightGradient", x, dy, kernel_shape=[3, 3], group=8, pads=[1] * 4)
    assert dw[0, 0].tolist() == [[np.inf, np.inf, 361], [np.inf, np.inf, 380], [np.inf, np.inf, 361]]


def test_a_long_weight_gradient_stays_accurate():
    x = np.full((4, 1, 1000, 1000), 0.1, FLOAT32)
    (dw,) = gradient("Conv", x, np.ones((1, 1, 1, 1), FLOAT32), wrt=[1]).gradients.values()
    assert dw.item() == pytest.approx(400_000, rel=1e-5)


def test_a_long_depthwise_row_stays_within_its_planned_memory():
    inputs = [normal(1, 8, 10_000), normal(8, 1, 63)]
    plan = bind("Conv", inputs, {"group": 8}).plan(inputs)
    tracemalloc.start()
    plan.run(inputs)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak <= plan.memory


def test_without_input_channels_the_result_is_the_bias():
    (y,) = run("Conv", np.ones((1, 0, 3)), np.ones((2, 0, 2)), np.array([1.0, 2.0]))
    assert y.tolist() == [[[1, 1], [2, 2]]]


def test_same_padding_scales_a_transposed_axis_by_its_stride():
    (y,) = run("ConvTranspose", np.array([[[1.0, 2.0]]]), np.ones((1, 1, 1)), strides=[3], auto_pad="SAME_UPPER")
    assert y.tolist() == [[[1, 0, 0, 2, 0, 0]]]


@pytest.mark.parametrize(
    ("name", "attrs", "words"),
    [
        ("Conv", {"strides": [0]}, "strides to be at least 1"),
        ("Conv", {"pads": [1]}, "2 numbers in pads"),
        ("Conv", {"pads": [1, 1], "auto_pad": "VALID"}, "not both"),
        ("Conv", {"dilations": [3]}, "spans 7"),
        ("Conv", {"group": 2}, "X has 2"),
        ("Conv", {"kernel_shape": [2]}, "match W"),
        ("ConvTranspose", {"output_padding": [1]}, "less than"),
        ("ConvTranspose", {"pads": [4, 4]}, "leave nothing"),
    ],
)
def test_refusals(name, attrs, words):
    with pytest.raises(OpError, match=words):
        run(name, np.ones((1, 2, 5)), np.ones((2, 2, 3)), **attrs)


@pytest.mark.parametrize("group", [1, 2, 8])
def test_windows_over_an_empty_axis_see_only_padding(group):
    x, w, b = normal(2, group, 0), normal(group, 1, 3), normal(group)
    result = gradient("Conv", x, w, b, group=group, pads=[2, 2])
    np.testing.assert_array_equal(result.outputs["Y"], np.broadcast_to(b[:, None], (2, group, 2)), strict=True)
    for name, expected in {"X": x, "W": np.zeros_like(w), "B": np.full_like(b, 4)}.items():
        np.testing.assert_array_equal(result.gradients[name], expected, strict=True)

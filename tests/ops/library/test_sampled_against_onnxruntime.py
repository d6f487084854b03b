"""The signal, vision and other rarer ops on their own random samples, beside onnxruntime, in each of their opsets."""

import numpy as np
import pytest
from onnx import helper

from ops import OpError
from ops.core.registry import find
from ops.core.sample import Draw
from ops.inprocess import gradient, run
from ops.testing.sampling import sample_of
from opserve.dtypes import FLOAT32
from tests.ops.graph.building import by_onnxruntime, loaded, model, normal, value


def assert_agrees(name, inputs, attrs, opset, count=1):
    names = ["" if x is None else f"x{k}" for k, x in enumerate(inputs)]
    arrays = {key: x for key, x in zip(names, inputs, strict=True) if key}
    while not names[-1]:
        names.pop()
    outputs = [f"y{k}" for k in range(count)]
    nodes = [helper.make_node(name, names, outputs, **attrs)]
    proto = model(nodes, [value(key, x.dtype) for key, x in arrays.items()], outputs, opset=opset)
    ours = [*loaded(proto).run(arrays).values()]
    for declared, y in zip(proto.graph.output, ours, strict=True):
        declared.CopyFrom(value(declared.name, y.dtype))
    for actual, expected in zip(ours, by_onnxruntime(proto, arrays), strict=True):
        np.testing.assert_allclose(actual, expected, 1e-4, 2e-5, strict=True, err_msg=f"{inputs} {attrs}")


def has(rank):
    return lambda sample: sample.inputs[0].ndim == rank


@pytest.mark.parametrize(
    ("name", "is_supported"),
    [
        ("AffineGrid", lambda sample: sample.inputs[1].min() > 0 and sample.inputs[1][2:].min() > 1),
        ("Col2Im", lambda sample: len(sample.inputs[1]) == 2),
        ("DeformConv", has(4)),
        ("GlobalLpPool", None),
        ("GridSample", lambda sample: has(4)(sample) or (has(5)(sample) and sample.attrs["mode"] != "cubic")),
        ("LpPool", lambda sample: "dilations" not in sample.attrs or "pads" in sample.attrs),
        ("MaxRoiPool", lambda sample: sample.inputs[1].size),
        ("MaxUnpool", None),
        ("MelWeightMatrix", None),
        ("NonMaxSuppression", None),
        ("ReverseSequence", lambda sample: sample.inputs[0].size and sample.inputs[1].min() > 0),
        ("RoiAlign", None),
        ("STFT", lambda sample: sample.attrs["onesided"] or sample.inputs[0].shape[2] == 1),
        ("TensorScatter", None),
        ("Unique", lambda sample: sample.inputs[0].size),
    ],
)
def test_samples(name, is_supported):
    draw = Draw(0)
    samples = [*filter(is_supported, (sample_of(find(name), draw, FLOAT32) for _ in range(50)))]
    assert len(samples) > 5
    for sample in samples:
        assert_agrees(
            name, sample.inputs, sample.attrs, 24 if name == "TensorScatter" else 20, sample.output_count or 1
        )


@pytest.mark.parametrize(
    ("name", "opset", "inputs", "attrs"),
    [
        ("DFT", 17, [normal(2, 5, 3, 2)], {}),
        ("DFT", 17, [normal(2, 5, 3, 1), np.array(4)], {"axis": 2, "onesided": 1}),
        ("GridSample", 16, [normal(1, 2, 4, 3), normal(1, 3, 3, 2)], {}),
        ("GridSample", 16, [normal(1, 2, 4, 3), normal(1, 3, 3, 2)], {"mode": "bicubic"}),
        ("HammingWindow", 17, [np.array(9)], {}),
        ("RoiAlign", 10, [normal(1, 2, 6, 6), np.float32([[0.5, 1, 4, 5.5]]), np.array([0])], {"output_width": 2}),
        ("STFT", 17, [normal(2, 20), np.array(3), normal(8)], {}),
    ],
)
def test_older_forms(name, opset, inputs, attrs):
    assert_agrees(name, inputs, attrs, opset)


def test_dft_is_its_defining_sum():
    """onnxruntime crashes on some of these."""
    draw = Draw(0)
    for sample in (sample_of(find("DFT"), draw) for _ in range(80)):
        (x, length, axis), inverse, onesided = sample.inputs, sample.attrs["inverse"], sample.attrs["onesided"]
        axis = -2 if axis is None else int(axis)
        signal = np.moveaxis(x, axis, -2) @ [1, 1j][: x.shape[-1]]
        size, to_real = signal.shape[-1], inverse and onesided
        n = (2 * size - 2 if to_real else size) if length is None else int(length)
        read = np.arange(min(size, n // 2 + 1 if to_real else n))
        written = np.arange(n // 2 + 1 if onesided and not inverse else n)
        basis = np.exp((2j if inverse else -2j) * np.pi * np.outer(read, written) / n) / (n if inverse else 1)
        sums = (signal[..., read] * (1 + (to_real & (2 * read % n > 0)))) @ basis
        expected = np.moveaxis(np.stack([sums.real, sums.imag][: 2 - to_real], -1), -2, axis)
        np.testing.assert_allclose(run("DFT", *sample.inputs, **sample.attrs)[0], expected, atol=1e-12, strict=True)


def test_col2im_is_the_gradient_of_a_convolution_that_copies_each_tap():
    """In three dimensions with uneven pads, where onnxruntime differs."""
    draw = Draw(0)
    for sample in (sample_of(find("Col2Im"), draw) for _ in range(30)):
        columns, sizes, block = sample.inputs
        taps = block.prod()
        image = np.zeros((columns[..., 0].size // taps, 1, *sizes))
        copying = np.eye(taps).reshape(taps, 1, *block)
        dy = columns.reshape(run("Conv", image, copying, **sample.attrs)[0].shape)
        expected = gradient("Conv", image, copying, output_grads={0: dy}, **sample.attrs).gradients["X"]
        np.testing.assert_allclose(
            run("Col2Im", *sample.inputs, **sample.attrs)[0].ravel(), expected.ravel(), atol=1e-12
        )


@pytest.mark.parametrize("length", [1, 6, 7, 97])
def test_one_sided_transforms_undo_each_other(length):
    x = normal(2, length, 1, dtype=np.float64)
    (spectrum,) = run("DFT", x, onesided=True)
    basis = np.exp(-2j * np.pi * np.outer(np.arange(length), np.arange(length // 2 + 1)) / length)
    np.testing.assert_allclose(spectrum @ [1, 1j], x[..., 0] @ basis, atol=1e-11)
    np.testing.assert_allclose(run("DFT", spectrum, length, onesided=True, inverse=True)[0], x, atol=1e-13)


def test_the_phase_of_an_empty_or_real_bin_is_that_of_atan2():
    nodes = [
        helper.make_node("DFT", ["x"], ["spectrum"], onesided=1),
        helper.make_node("Split", ["spectrum"], ["real", "imaginary"], axis=-1, num_outputs=2),
        helper.make_node("Div", ["imaginary", "real"], ["ratio"]),
        helper.make_node("Atan", ["ratio"], ["angle"]),
        helper.make_node("Greater", ["imaginary", "zero"], ["upper"]),
        helper.make_node("Where", ["upper", "pi", "minus_pi"], ["turn"]),
        helper.make_node("Add", ["angle", "turn"], ["turned"]),
        helper.make_node("Less", ["real", "zero"], ["left"]),
        helper.make_node("Where", ["left", "turned", "angle"], ["y"]),
    ]
    x = np.float32([[1, 1, 1, 1], [2, 1, 0, 0], [-2, -1, 0, 0]])[..., None]
    constants = dict(zip(["zero", "pi", "minus_pi"], np.float32([0, np.pi, -np.pi]), strict=True))
    phases = loaded(model(nodes, ["x"], ["y"], constants)).run([x])["y"][..., 0]
    np.testing.assert_allclose(phases, np.angle(np.fft.rfft(x[..., 0])), 1e-6)


def test_a_sample_outside_an_image_is_zero_whatever_the_image_holds():
    image, grid = np.full((1, 1, 2, 2), np.inf), np.array([[[[5.0, 0], [np.inf, 0], [0, -1e30]]]])
    result = gradient("GridSample", image, grid)
    assert not result.outputs["Y"].any()
    assert not result.gradients["grid"].any()


def test_a_whole_offset_has_the_slope_on_its_right():
    x = np.array([[[1.0, 2, 4, 8]]])
    result = gradient("DeformConv", x, np.ones((1, 1, 1)), np.zeros((1, 1, 4)))
    np.testing.assert_array_equal(result.outputs["Y"], x)
    np.testing.assert_array_equal(result.gradients["offset"], [[[1, 2, 4, -8]]])


def test_a_window_of_zeros_has_a_gradient_of_zero():
    for p in (1, 2, 3):
        result = gradient("LpPool", np.float32([[[0, 0, 0, 1e30]]]), kernel_shape=[2], strides=[2], p=p)
        np.testing.assert_allclose(result.gradients["X"], [[[0, 0, 0, 1]]], 1e-6)


def test_unique_slices_count_nan_and_zero_once():
    x = np.array([[np.nan, 0.0], [1, 2], [np.nan, -0.0], [-1, 5]])
    y, _, inverse, _ = run("Unique", x, axis=0, output_count=4)
    np.testing.assert_array_equal(y, [[-1, 5], [1, 2], [np.nan, 0]])
    assert inverse.tolist() == [2, 1, 2, 0]


@pytest.mark.parametrize(
    ("name", "inputs", "attrs", "words"),
    [
        ("ReverseSequence", [normal(3, 2), [1, 4]], {}, "sequence_lens to be from 0 to 3"),
        ("TensorScatter", [normal(1, 3, 2), normal(1, 2, 2), [2]], {}, "write_indices to be from 0 to 1"),
        ("RoiAlign", [normal(1, 1, 2, 2), normal(1, 4), [1]], {}, "out of range"),
        ("MaxRoiPool", [normal(1, 1, 2, 2), np.float32([[1, 0, 0, 1, 1]])], {"pooled_shape": [1, 1]}, "1 images"),
        ("DFT", [normal(4, 2)], {"onesided": True}, "real"),
    ],
)
def test_refusals(name, inputs, attrs, words):
    with pytest.raises(OpError, match=words):
        run(name, *inputs, **attrs)

"""The ops that ONNX defines as functions, against their definitions in mpmath: values and gradients."""

import functools

import mpmath
import numpy as np
import onnx
import pytest
from ml_dtypes import bfloat16, finfo
from onnx import helper

from tests.ops.graph.building import loaded, model, normal, value

DTYPES = [np.float16, bfloat16, np.float32, np.float64]
EPSILON = float(np.float32(1e-9))
exp, sqrt, tanh, ncdf, exact = (
    np.frompyfunc(function, 1, 1) for function in (mpmath.exp, mpmath.sqrt, mpmath.tanh, mpmath.ncdf, mpmath.mpf)
)


@pytest.fixture(autouse=True)
def many_digits():
    # A difference quotient must see a step of 1e-35 in a term that is itself 1e-185 of its sum.
    with mpmath.workdps(260):
        yield


def function_of(op, inputs, dtype, opset, attrs):
    names = [f"x{k}" for k in range(len(inputs))]
    domain = "ai.onnx.preview" if op == "FlexAttention" else ""
    outputs = ["y", "state"] if op in ("CausalConvWithState", "LinearAttention") else ["y"]
    declared = [value(name, x.dtype, x.shape) for name, x in zip(names, inputs, strict=True)]
    call = helper.make_node(op, names, outputs, domain=domain, **attrs)
    proto = model([call], declared, [value("y", dtype)], opset=opset)
    proto.opset_import.append(helper.make_opsetid("ai.onnx.preview", 1))
    return loaded(proto)


def assert_near(actual, expected, dtype, what):
    """Half precision is rounded once. The others may be a few roundings of the largest element away."""
    assert actual.dtype == dtype
    info, expected = finfo(dtype), expected.astype(float)
    tolerance = 16 * float(finfo(np.promote_types(dtype, np.float32)).eps) * np.abs(expected).max()
    tolerance += float(info.smallest_subnormal)
    np.testing.assert_allclose(actual.astype(float), expected, float(info.eps) / 2, tolerance, err_msg=what)


def check(op, definition, arrays, dtype, opset=29, **attrs):
    inputs = [x.astype(dtype) if x.dtype == float else x for x in map(np.asarray, arrays)]
    floats = [k for k, x in enumerate(inputs) if x.dtype == dtype]
    precise = [exact(x.astype(float)) if k in floats else x for k, x in enumerate(inputs)]
    function, expected = function_of(op, inputs, dtype, opset, attrs), definition(*precise)
    assert_near(function.run(inputs)["y"], expected, dtype, "the value")
    seed = normal(*expected.shape, dtype=dtype, seed=9)
    gradients = function.gradient(inputs, {"y": seed}, [f"x{k}" for k in floats]).gradients
    for k in floats:
        slopes, step = np.empty(inputs[k].shape, object), (np.abs(precise[k]).max() or 1) * mpmath.mpf("1e-35")
        for at in np.ndindex(slopes.shape):
            moved = [x.copy() for x in precise]
            moved[k][at] += step
            slopes[at] = ((definition(*moved) - expected) * seed.astype(float)).sum() / step
        assert_near(gradients[f"x{k}"], slopes, dtype, f"the gradient of input {k}")


def noise(*shape, seed=0):
    return normal(*shape, dtype=float, seed=seed)


def largest(dtype):
    return float(finfo(dtype).max)


def standardized(x, axes, epsilon=EPSILON):
    centred = x - x.mean(axes, keepdims=True)
    return centred / (sqrt((centred**2).mean(axes, keepdims=True)) + epsilon)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("opset", [9, 13, 18, 29])
@pytest.mark.parametrize("kind", ["plain", "offset", "huge", "extreme", "tiny"])
def test_mean_variance_normalization(kind, opset, dtype):
    x = noise(2, 2, 1, 3)
    x = {
        "plain": x,
        "offset": x + 0.1 / float(finfo(dtype).eps),
        "huge": x * largest(dtype) ** 0.75,
        "extreme": np.where(x > -1, 0.8 + x / 20, -1) * largest(dtype),
        "tiny": x / largest(dtype) ** 0.75,
    }[kind]
    check("MeanVarianceNormalization", lambda x: standardized(x, (0, 2, 3)), [x], dtype, opset)


@pytest.mark.parametrize("dtype", DTYPES)
def test_mean_variance_normalization_with_attributes(dtype):
    op = "MeanVarianceNormalization"
    check(op, lambda x: standardized(x, 0), [[5000.0, 5100.0, 5300.0]], dtype, 13, axes=[0])
    check(op, lambda x: standardized(x, 1, 0.5), [[[1.0, 2, 4], [7, 7, 7]]], dtype, axes=[-1], epsilon=0.5)
    check(op, lambda x: standardized(x, 0, 0), [noise(4) / largest(dtype) ** 0.75], dtype, axes=[0], epsilon=0.0)


def test_mean_variance_normalization_of_a_large_mean_and_of_nothing():
    x = np.float32([5000, 5001, 5003])
    function = function_of("MeanVarianceNormalization", [x], np.float32, 13, {"axes": [0]})
    np.testing.assert_allclose(function.run([x])["y"], np.array([-4, -1, 5]) / 14**0.5, 1e-6)
    result = function_of("MeanVarianceNormalization", [x[:0]], np.float32, 13, {"axes": [0]}).gradient([x[:0]])
    assert result.outputs["y"].shape == result.gradients["x0"].shape == (0,)


def attention(q, k, v, mask=True, scale=None, softcap=0.0, is_causal=0, softmax_precision=None):
    scores = q @ k.swapaxes(2, 3) * (scale or 1 / mpmath.sqrt(q.shape[3]))
    scores = softcap * tanh(scores / softcap) if softcap else scores
    allowed = mask & (np.tri(*scores.shape[2:], dtype=bool) | (not is_causal))
    weights = exp(scores) * allowed
    total = weights.sum(3, keepdims=True)
    return weights / np.where(total == 0, 1, total) @ v


def attended(kind, dtype):
    q, k, v = noise(1, 2, 2, 3), noise(1, 1, 3, 3), noise(1, 1, 3, 2)
    unit = largest(dtype) ** 0.6
    return {"plain": [q, k, v], "lopsided": [q * unit, k / unit, v], "tiny": [q / unit, k, v * unit]}[kind]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["plain", "lopsided", "tiny"])
@pytest.mark.parametrize(
    ("op", "opset"), [("Attention", 23), ("Attention", 24), ("Attention", 25), ("FlexAttention", 26)]
)
def test_attention(op, opset, kind, dtype):
    check(op, attention, attended(kind, dtype), dtype, opset)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("op", "attrs"),
    [
        *((op, {"scale": scale}) for op in ("Attention", "FlexAttention") for scale in (0.75, -0.75)),
        ("Attention", {"softcap": 1.5, "is_causal": 1}),
        ("Attention", {"softmax_precision": onnx.TensorProto.FLOAT16}),
    ],
    ids=str,
)
def test_attention_with_attributes(op, attrs, dtype):
    check(op, functools.partial(attention, **attrs), attended("plain", dtype), dtype, **attrs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("opset", [23, 24, 25])
def test_attention_with_a_row_that_attends_to_nothing(opset, dtype):
    mask = np.array([[False, False, False], [True, False, True]])
    check("Attention", attention, [*attended("plain", dtype), mask], dtype, opset)


@pytest.mark.parametrize("op", ["Attention", "FlexAttention"])
def test_float16_attention_whose_scores_pass_its_range(op):
    q, k, v = (np.float16([[rows]]) for rows in ([[256, 1]], [[512, 0], [512, 1]], [[0, 0], [1, 1]]))
    y = function_of(op, [q, k, v], np.float16, 25, {"scale": 1.0}).run([q, k, v])["y"]
    np.testing.assert_allclose(y, 1 / (1 + np.exp(-1)), 1e-3)


def swish(x):
    return x / (1 + exp(-x))


def sizes(dtype):
    """Pairs of factors, for two inputs whose product stays in range."""
    unit = largest(dtype) ** 0.6
    return [(1, 1), (unit, 1 / unit), (1 / unit, unit)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("op", "gate"), [("SwiGLU", swish), ("GeGLU", lambda a: a * ncdf(np.clip(a, -99, 99)))])
def test_gated_units(op, gate, dtype):
    for first, second in sizes(dtype):
        check(op, lambda a, b: gate(a) * b, [noise(6) * first, noise(6, seed=1) * second], dtype)


def test_a_float16_gate_that_alone_would_underflow():
    check("SwiGLU", lambda a, b: swish(a) * b, [[-20.0, -18.0], [6e4, 3e4]], np.float16)


@pytest.mark.parametrize("dtype", DTYPES)
def test_rotary_embedding(dtype):
    def rotated(x, cos, sin):
        first, second = np.split(x, 2, 3)
        return np.concatenate([cos * first - sin * second, sin * first + cos * second], 3)

    angles = np.pi / 4 + noise(1, 3, 2) / 100
    for x in (noise(1, 2, 3, 4) + 100, *(noise(1, 2, 3, 4) * unit for unit, _ in sizes(dtype))):
        check("RotaryEmbedding", rotated, [x, np.cos(angles), np.sin(angles)], dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_grouped_matmul(dtype):
    def product(x, w, groups, bias):
        return (x[:, None, None] @ w[groups])[:, :, 0] + bias[groups]

    groups = np.array([[0, 1], [1, 1], [1, 0]])
    for first, second in sizes(dtype):
        check("GroupedMatMul", product, [noise(3, 4) * first, noise(2, 4, 2) * second, groups, noise(2, 2)], dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("opset", [27, 29])
def test_causal_convolution(opset, dtype):
    def convolved(x, w, bias, past):
        whole = np.concatenate([past, x], 2)
        return swish(sum(whole[..., tap : tap + 4] * w[:, :, tap] for tap in range(3)) + bias[:, None])

    for first, second in sizes(dtype):
        inputs = [noise(1, 2, 4) * first, noise(2, 1, 3) * second, noise(2), noise(1, 2, 2) * first]
        check("CausalConvWithState", convolved, inputs, dtype, opset, activation="silu")


@pytest.mark.parametrize("dtype", DTYPES)
def test_center_crop_pad(dtype):
    x = noise(4, 2) * [largest(dtype) / 4, 1 / largest(dtype)]
    check("CenterCropPad", lambda x, _: np.pad(x[1:3], [(0, 0), (1, 1)]), [x, [2, 4]], dtype)


WINDOWS = {
    ("HannWindow", 17): ("1/2", "1/2", 0),
    ("HammingWindow", 17): ("25/46", "21/46", 0),
    ("HammingWindow", 29): ("0.54", "0.46", 0),
    ("BlackmanWindow", 17): ("0.42", "0.5", "0.08"),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("periodic", [0, 1])
@pytest.mark.parametrize(("op", "opset"), WINDOWS)
def test_every_element_of_a_window_is_accurate(op, opset, periodic, dtype):
    attrs = {"periodic": periodic, "output_datatype": helper.np_dtype_to_tensor_dtype(np.dtype(dtype))}
    function, info = function_of(op, [np.array(0)], dtype, opset, attrs), finfo(dtype)
    a, b, c = map(mpmath.mpf, WINDOWS[op, opset])
    for size in (0, 1, 2, 7, 500):
        period = size - 1 + periodic
        turns = [mpmath.mpf(2 * n) / period if period else 1 for n in range(size)]
        expected = [float(a - b * mpmath.cospi(turn) + c * mpmath.cospi(2 * turn)) for turn in turns]
        window = function.run([np.array(size)])["y"]
        assert window.dtype == dtype
        tolerance = max(float(info.smallest_subnormal), 1e-50)
        np.testing.assert_allclose(window.astype(float), expected, max(float(info.eps), 1e-15), tolerance)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [1, 30])
def test_log_cum_sum_exp(scale, dtype):
    log = np.frompyfunc(mpmath.log, 1, 1)
    check("LogCumSumExp", lambda x: log(exp(x).cumsum(1)), [noise(2, 4) * scale], dtype, axis=1)


@pytest.mark.parametrize("dtype", DTYPES)
def test_affine_grid(dtype):
    def grid(theta, size):
        rows, columns = (exact(2 * np.arange(n) + 1.0) / int(n) - 1 for n in size[2:])
        points = np.stack(np.broadcast_arrays(columns, rows[:, None], 1), -1)
        return np.stack([points @ matrix.T for matrix in theta])

    check("AffineGrid", grid, [noise(2, 2, 3), [2, 1, 3, 5]], dtype)


@pytest.mark.parametrize("dtype", DTYPES[:3])
def test_linear_attention(dtype):
    def attended_linearly(q, k, v):
        return (q @ k.swapaxes(1, 2) * np.tri(3, dtype=bool)) @ v / 2

    arrays = [noise(1, 3, 4), noise(1, 3, 4, seed=1), noise(1, 3, 2)]
    check("LinearAttention", attended_linearly, arrays, dtype, q_num_heads=1, kv_num_heads=1, update_rule="linear")

"""Quantized graphs and models: values that follow the integers, and derivatives that pass straight through."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator
from scipy.signal import correlate

from ops import OpError
from ops.graph.model import ModelError
from ops.inprocess import Function, run
from ops.onnx.loading import load_model
from tests.ops.graph.building import by_onnxruntime, graph, loaded, model, node, normal, save, value

RNG = np.random.default_rng(0)
SCALE, ZERO = np.float32(0.05), np.uint8(120)


def codes(*shape, dtype=np.uint8):
    return RNG.integers(0, 256, shape).astype(dtype)


@pytest.mark.parametrize("depth", [258, 259, 3001, 40_000])
def test_a_long_integer_product_is_exact_and_wraps_as_int32_does(depth):
    a, b = np.maximum(codes(3, depth), 240), np.maximum(codes(depth, 4), 240)
    expected = (a.astype(np.int64) @ b).astype(np.int32)
    np.testing.assert_array_equal(run("MatMulInteger", a, b)[0], expected, strict=True)


@pytest.mark.parametrize(("channels", "group", "side"), [(64, 1, 16), (301, 1, 4), (400, 2, 4)])
def test_a_deep_integer_convolution_is_exact(channels, group, side):
    x, w = np.maximum(codes(1, channels, side, side), 200), np.maximum(codes(32, channels // group, 3, 3), 200)
    parts = np.split(x[0].astype(np.int64), group)
    expected = [correlate(parts[k * group // 32], w[k].astype(np.int64), "valid", "direct") for k in range(32)]
    np.testing.assert_array_equal(run("ConvInteger", x, w, group=group)[0], np.stack(expected, 1))


def between(middle, weights=None, zero=ZERO, opset=21):
    """A model that quantizes `x` to `q`, and dequantizes `r` to `y`."""
    nodes = [node("QuantizeLinear", "x s z", "q"), *middle, node("DequantizeLinear", "r s z", "y")]
    return model(nodes, ["x"], ["y"], {"s": SCALE, "z": zero} | (weights or {}), opset=opset)


def test_derivatives_pass_straight_through_within_the_range():
    function = loaded(between([node("Identity", "q", "r")]))
    x, inside = np.float32([-7, -5.99, -0.012, 0.26, 6.74, 7, np.nan]), [0, 1, 1, 1, 1, 0, 0]
    np.testing.assert_allclose(function.gradient([x]).gradients["x"], inside, 1e-6)
    np.testing.assert_allclose(function.jvp([x], {"x": np.ones_like(x)}).tangents["y"], inside, 1e-6)


def test_a_range_that_starts_at_zero_has_the_gradient_of_the_relu_in_it():
    function = loaded(between([node("Identity", "q", "r")], zero=np.uint8(0)))
    np.testing.assert_allclose(function.gradient([np.float32([-0.01, 0.01])]).gradients["x"], [0, 1], 1e-6)


ON_INTEGERS = {
    "Transpose": ("q", {"perm": [0, 1, 3, 2]}, {}),
    "Concat": ("q q", {"axis": 1}, {}),
    "Gather": ("q i", {"axis": 2}, {"i": np.array([3, 0, 0])}),
    "MaxPool": ("q", {"kernel_shape": [2, 2]}, {}),
    "Resize": ("q _ f", {}, {"f": np.float32([1, 1, 2, 2])}),
    "Max": ("q q", {}, {}),
}


@pytest.mark.parametrize("op", ON_INTEGERS)
def test_derivatives_follow_what_is_done_to_the_integers(op):
    reads, attrs, weights = ON_INTEGERS[op]
    x = (RNG.permutation(32).reshape(1, 2, 4, 4) * SCALE).astype(np.float32)
    proto = between([node(op, reads, "r", **attrs)], weights)
    floats = loaded(model([node(op, reads, "y", **attrs)], ["q"], ["y"], weights))
    seed = normal(*floats.run([x])["y"].shape)
    result = loaded(proto).gradient([x], {"y": seed})
    np.testing.assert_array_equal(result.outputs["y"], by_onnxruntime(proto, {"x": x})[0])
    np.testing.assert_allclose(result.gradients["x"], floats.gradient([x], {"y": seed}).gradients["q"], 1e-5, 1e-6)


def test_derivatives_follow_integers_that_a_loop_carries():
    formals = [value("round", np.int64, []), value("go", bool, []), value("state", np.uint8)]
    steps = [node("DequantizeLinear", "state s z", "a"), node("Add", "a a", "b"), node("QuantizeLinear", "b s z", "c")]
    body = helper.make_graph(steps, "body", formals, [value("go", bool, []), value("c", np.uint8)])
    function = loaded(between([node("Loop", "rounds _ q", "r", body=body)], {"rounds": np.array(3)}))
    result = function.gradient([np.float32([0.1, 2])])
    np.testing.assert_allclose(result.outputs["y"], [0.8, 6.75], 1e-6)
    np.testing.assert_allclose(result.gradients["x"], [8, 0], 1e-6)


def test_a_branchs_weights_are_dequantized_on_loading():
    steps = [node("DequantizeLinear", "w s z", "floats"), node("MatMul", "x floats", "product")]
    branch, weights = (
        helper.make_graph(steps, "branch", [], [value("product")]),
        {"w": codes(100, 90), "s": SCALE, "z": ZERO},
    )
    choice = node("If", "flag", "y", then_branch=branch, else_branch=branch)
    inside, plain = (
        loaded(model(nodes, ["x"], [y], weights | {"flag": True})) for nodes, y in (([choice], "y"), (steps, "product"))
    )
    x = normal(2, 100)
    assert inside.plan([x]).cost.flops == plain.plan([x]).cost.flops == 2 * 2 * 100 * 90
    np.testing.assert_array_equal(inside.run([x])["y"], plain.run([x])["product"])


def test_integers_wrap_though_their_twin_would_not():
    proto, x = between([node("Add", "q q", "r")]), np.float32([0.1, 3])
    np.testing.assert_array_equal(loaded(proto).run([x])["y"], by_onnxruntime(proto, {"x": x})[0])


@pytest.mark.parametrize(
    ("middle", "culprit"),
    [
        ([node("BitwiseNot", "q", "r")], "BitwiseNot"),
        ([node("Cast", "q", "i", to=7), node("Gather", "table i", "r")], "Gather"),
    ],
)
def test_a_derivative_that_cannot_pass_is_refused(middle, culprit):
    proto, x = between(middle, {"table": codes(256)}), normal(5)
    np.testing.assert_array_equal(loaded(proto).run([x])["y"], by_onnxruntime(proto, {"x": x})[0])
    for ask in (lambda f: f.gradient([x]), lambda f: f.jvp([x], {"x": x})):
        with pytest.raises(OpError, match=f"{culprit} reads quantized integers") as raised:
            ask(loaded(proto))
        assert raised.value.code == "no_gradient"


def test_a_dynamically_quantized_graph_has_the_hessian_of_its_float_twin():
    x, w = normal(3, 8), codes(8, 2, dtype=np.int8)
    nodes = [
        ("DynamicQuantizeLinear", "x", "q s z"),
        ("MatMulInteger", "q w z", "total"),
        ("Cast", "total", "floats", {"to": "float32"}),
        ("Mul", "floats s", "product"),
        ("Sqr", "product", "y"),
    ]
    result = Function(graph("x w", nodes, "y")).gradient([x, w], hessian="diagonal")
    np.testing.assert_allclose(result.hessians["x"], np.tile(2 * (w.astype(float) ** 2).sum(1), (3, 1)), 1e-5)


NARROW = ["int4", "uint4", "int2", "uint2", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float4_e2m1fn"]


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("name", NARROW)
def test_narrow_weights_and_activations(name, external, tmp_path):
    dtype = getattr(ml_dtypes, name)
    weights = {"w": RNG.integers(-3, 4, (5, 3)).astype(dtype), "s": 2 ** normal(3, 3), "z": np.zeros((), dtype)}
    nodes = [
        node("DequantizeLinear", "w s", "floats", axis=0, block_size=2),
        node("QuantizeLinear", "x t z", "q"),
        node("DequantizeLinear", "q t z", "rounded"),
        node("MatMul", "rounded floats", "y"),
    ]
    proto, x = model(nodes, ["x"], ["y"], weights | {"t": np.float32(0.25)}, opset=25), normal(4, 5)
    expected, floats = ReferenceEvaluator(proto).run(["y", "floats"], {"x": x})
    function = Function(load_model(save(proto, tmp_path / "m.onnx", save_as_external_data=external, size_threshold=0)))
    np.testing.assert_allclose(function.run([x])["y"], expected, 1e-5, 1e-6)
    inside = np.full((1, 5), 0.1, np.float32)
    np.testing.assert_allclose(function.gradient([inside]).gradients["x"][0], floats.sum(1), 1e-5, 1e-6)


def microsoft(op, inputs, result=np.float32, **attrs):
    """A model of one of onnxruntime's ops, whose first input is fed. The others are weights, or None."""
    names = [f"x{k}" if x is not None else "_" for k, x in enumerate(inputs)]
    weights = {name: x for name, x in zip(names[1:], inputs[1:], strict=True) if x is not None}
    call = node(op, " ".join(names), "y", domain="com.microsoft", **attrs)
    proto = model([call], [value("x0", inputs[0].dtype)], [value("y", result)], weights, opset=21)
    proto.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return proto, {"x0": np.asarray(inputs[0])}


def quantized(*shape):
    return codes(*shape), SCALE, ZERO


RESULT = np.float32(0.07), np.uint8(99)
SIGNED = codes(6, 4, dtype=np.int8) // 2, np.float32([0.01, 0.02, 0.03, 0.04]), np.zeros(4, np.int8)
TO_INTEGERS = [
    ("QLinearAdd", [*quantized(4, 5), *quantized(5), *RESULT], {}),
    ("QLinearMul", [*quantized(4, 5), *quantized(5), SCALE], {}),
    ("QLinearLeakyRelu", [*quantized(40), *RESULT], {"alpha": 0.2}),
    ("QLinearSigmoid", [*quantized(40), np.float32(1 / 256), np.uint8(0)], {}),
    *[
        ("QLinearSoftmax", [*quantized(2, 3, 4), np.float32(1 / 256), np.uint8(0)], {"opset": v, "axis": 1})
        for v in (11, 13)
    ],
    ("QLinearAveragePool", [*quantized(1, 2, 5, 5), *RESULT], {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}),
    *[("QLinearGlobalAveragePool", [*quantized(2, 3, 4, 5), *RESULT], {"channels_last": last}) for last in (0, 1)],
    ("QLinearConcat", [*RESULT, *quantized(2, 3), *quantized(2, 1)], {"axis": 1}),
    ("QLinearWhere", [normal(9) > 0, *quantized(9), *quantized(9), *RESULT], {}),
    ("QLinearConv", [*quantized(1, 4, 4, 2), *quantized(3, 2, 2, 2), np.float32(0.5), ZERO], {"channels_last": 1}),
    ("QGemm", [*quantized(3, 6), *SIGNED, np.int32([5, -900, 7, 80]), *RESULT], {"alpha": 0.5}),
    ("NhwcMaxPool", [codes(1, 4, 4, 3)], {"kernel_shape": [2, 2]}),
    ("QuantizeLinear", [normal(9), SCALE, ZERO], {}),
]


@pytest.mark.parametrize(("op", "inputs", "attrs"), TO_INTEGERS, ids=[case[0] for case in TO_INTEGERS])
def test_onnxruntimes_ops_that_give_integers(op, inputs, attrs):
    """onnxruntime orders its float arithmetic otherwise, so a value near a tie may round the other way."""
    proto, feeds = microsoft(op, inputs, np.uint8, **attrs)
    ours, (theirs,) = loaded(proto).run(feeds)["y"], by_onnxruntime(proto, feeds)
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert np.abs(ours.astype(int) - theirs).max() <= 1
    assert (ours == theirs).mean() >= 0.9


def n_bits(bits, zeros):
    inputs = [normal(2, 40), codes(5, 3, 2 * bits), normal(5, 3), zeros, None, normal(5)]
    return "MatMulNBits", inputs, {"K": 40, "N": 5, "bits": bits, "block_size": 16}


TO_FLOATS = [
    ("QGemm", [*quantized(6, 3), SIGNED[0].T, *SIGNED[1:]], {"transA": 1, "transB": 1}),
    ("DynamicQuantizeMatMul", [normal(2, 3, 6), *SIGNED, normal(4)], {}),
    ("MatMulIntegerToFloat", [codes(3, 6), SIGNED[0], SCALE, SIGNED[1], ZERO, SIGNED[2], normal(4)], {}),
    ("DequantizeLinear", quantized(7), {}),
    *[n_bits(bits, zeros) for bits in (2, 4, 8) for zeros in (None, codes(5, -(-3 * bits // 8)))],
    n_bits(4, normal(5, 3)),
]


@pytest.mark.parametrize(("op", "inputs", "attrs"), TO_FLOATS, ids=[case[0] for case in TO_FLOATS])
def test_onnxruntimes_ops_that_give_floats(op, inputs, attrs):
    proto, feeds = microsoft(op, inputs, **attrs)
    (expected,) = by_onnxruntime(proto, feeds)
    np.testing.assert_allclose(loaded(proto).run(feeds)["y"], expected, 1e-5, 1e-5 * abs(expected).max(), strict=True)


@pytest.mark.parametrize(
    ("table", "scales", "zeros", "attrs"),
    [
        (codes(5, 48, dtype=ml_dtypes.int4), normal(5, 3), codes(5, 3, dtype=ml_dtypes.int4), {}),
        (codes(32, 3, dtype=ml_dtypes.uint4), normal(2, 3), None, {"quantize_axis": 0}),
        (codes(5, 24), normal(5, 3), codes(5, 2), {}),
        (codes(5, 48), normal(5, 3), None, {"bits": 8}),
    ],
)
def test_a_quantized_table(table, scales, zeros, attrs):
    proto, feeds = microsoft(
        "GatherBlockQuantized", [np.array([[4, 0], [-1, 2]]), table, scales, zeros], block_size=16, **attrs
    )
    proto.graph.node[0].input[:2] = ["x1", "x0"]
    np.testing.assert_allclose(loaded(proto).run(feeds)["y"], by_onnxruntime(proto, feeds)[0], 1e-6, strict=True)


@pytest.mark.parametrize(("direction", "ways"), [("forward", 1), ("reverse", 1), ("bidirectional", 2)])
@pytest.mark.parametrize(("lengths", "own"), [(None, (12,)), (np.int32([4, 2]), ())])
def test_a_dynamically_quantized_lstm(direction, ways, lengths, own):
    """With lengths, onnxruntime takes its ranges over other rows, so the two round differently."""
    weights, states = [codes(ways, size, 12, dtype=np.int8) // 2 for size in (5, 3)], normal(2, ways, 2, 3) / 2
    parameters = [np.full((ways, *own), 0.01, np.float32), np.zeros((ways, *own), np.int8)] * 2
    inputs = [normal(4, 2, 5), *weights, normal(ways, 24), lengths, *states, None, *parameters]
    proto, feeds = microsoft("DynamicQuantizeLSTM", inputs, hidden_size=3, direction=direction)
    proto.graph.node[0].output.extend(["h", "c"])
    proto.graph.output.extend([value("h"), value("c")])
    for ours, theirs in zip(loaded(proto).run(feeds).values(), by_onnxruntime(proto, feeds), strict=True):
        np.testing.assert_allclose(ours, theirs, 0, 1e-5 if lengths is None else 1e-2, strict=True)


def test_quantized_embeddings():
    ids, mask = np.int32([[1, 4, 0], [2, 2, 3]]), np.int32([[1, 1, 1], [1, 1, 0]])
    tensors = [codes(5, 4), codes(3, 4), codes(2, 4), codes(4), codes(4)]
    proto, feeds = microsoft("QEmbedLayerNormalization", [ids, mask, *tensors, mask, *abs(normal(5)), *codes(5)])
    proto.graph.node[0].output.append("lengths")
    proto.graph.output.append(value("lengths", np.int32))
    for ours, theirs in zip(loaded(proto).run(feeds).values(), by_onnxruntime(proto, feeds), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-4, strict=True)


def test_a_quantized_mean():
    x = codes(4, 7)
    proto, feeds = microsoft("QLinearReduceMean", [x, SCALE, ZERO, SCALE, ZERO], np.uint8, axes=[1], keepdims=0)
    np.testing.assert_array_equal(loaded(proto).run(feeds)["y"], x.mean(1).round())


def test_a_form_that_is_not_supported_is_named():
    op, inputs, attrs = n_bits(4, None)
    for extra, words in (({"weight_prepacked": 1}, "packed for a GPU"), ({"novel": 1}, "novel")):
        with pytest.raises(ModelError, match=rf"Node 0 \(MatMulNBits\).*{words}"):
            loaded(microsoft(op, inputs, **attrs, **extra)[0])

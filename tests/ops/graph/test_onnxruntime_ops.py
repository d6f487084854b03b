"""The ops that only onnxruntime defines, and the oldest opsets: values against it, and derivatives by differences."""

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from ops import OpError
from tests.ops.graph.building import by_onnxruntime, loaded, model, node, normal, value

RNG = np.random.default_rng(0)


def noise(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def calling(op, inputs, attrs, outputs="y", domain="com.microsoft", opset=17):
    """A model of one node, with its feeds. An output whose name starts with `i` is int32."""
    feeds = {f"x{k}": np.asarray(x) for k, x in enumerate(inputs) if x is not None}
    call = node(
        op, " ".join(f"x{k}" if x is not None else "_" for k, x in enumerate(inputs)), "", domain=domain, **attrs
    )
    call.output.extend(name.strip("_") for name in outputs.split())
    results = [value(name, np.int32 if name[0] == "i" else np.float32) for name in call.output if name]
    proto = model([call], [value(name, x.dtype, x.shape) for name, x in feeds.items()], results, opset=opset)
    proto.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return proto, feeds


def check(proto, feeds):
    function, expected = loaded(proto), by_onnxruntime(proto, feeds)
    for ours, theirs in zip(function.run(feeds).values(), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4, 2e-5, strict=True)
    seed, step = normal(*expected[0].shape), 2e-3
    for name, gradient in function.gradient(feeds, {"y": seed}).gradients.items():
        direction = normal(*gradient.shape, seed=1)
        ahead, behind = (by_onnxruntime(proto, feeds | {name: feeds[name] + h * direction})[0] for h in (step, -step))
        terms = gradient * direction
        assert abs(terms.sum() - ((ahead - behind) * seed).sum() / (2 * step)) <= 0.01 * (abs(terms).sum() + 1), name


def convolution(activation, *parameters):
    attrs = {"activation": activation, "activation_params": parameters or None, "pads": [1, 0, 1, 0]}
    return "FusedConv", [noise(1, 2, 3, 3), noise(2, 2, 2, 2), noise(2), noise(1, 2, 4, 2)], attrs


IDS, PADDED = np.int32([[1, 4, 0], [2, 2, 3]]), np.int32([[1, 1, 1], [1, 1, 0]])
TABLES = [noise(5, 4), noise(3, 4), noise(2, 4), noise(4), noise(4)]
PROJECTION = [noise(2, 3, 5), noise(5, 24) / 2, noise(24)]
TOKENS = [noise(2, 3, 8) for _ in range(3)]
ANGLES = [np.cos(angles := noise(9, 8)), np.sin(angles)]
TWO = {"num_heads": 2}


def grouped(length, past, lasts, *others, packed=False, **attrs):
    q, k, v = noise(len(lasts), length, 64), noise(len(lasts), length, 32), noise(len(lasts), length, 32)
    new = [np.concatenate([q, k, v], 2), None, None] if packed else [q, k, v]
    pasts = [None if past is None else noise(len(lasts), 2, past, 16) for _ in range(2)]
    inputs = [*new, *pasts, np.int32(lasts), np.int32(max(lasts) + 1), *others]
    return "GroupQueryAttention", inputs, {"num_heads": 4, "kv_num_heads": 2, **attrs}, "y k v"


CASES = [
    convolution("Relu"),
    convolution("LeakyRelu", 0.2),
    convolution("HardSigmoid", 0.1, 0.4),
    convolution("Clip", -1.0, 2.0),
    ("FusedGemm", [noise(2, 3), noise(4, 3), noise(4)], {"transB": 1, "activation": "Elu", "activation_alpha": 0.5}),
    ("FusedMatMul", [noise(2, 4, 3), noise(5, 4)], {"transA": 1, "transB": 1, "alpha": 0.3}),
    ("FusedMatMul", [noise(4, 2, 3, 5), noise(6, 2, 3, 5)], {"transBatchA": 1, "transBatchB": 1, "transB": 1}),
    ("Gelu", [noise(7)], {}),
    ("BiasGelu", [noise(2, 3), noise(3)], {}),
    ("FastGelu", [noise(2, 3), noise(3)], {}),
    ("QuickGelu", [noise(7)], {}),
    ("SkipLayerNormalization", [*TOKENS[:2], noise(8), noise(8), noise(8)], {}, "y _ _ sum"),
    ("SkipLayerNormalization", [TOKENS[0], noise(3, 8), noise(8)], {"epsilon": 0.1}),
    ("SkipSimplifiedLayerNormalization", [*TOKENS[:2], noise(8), noise(8)], {}, "y _ _ sum"),
    ("SimplifiedLayerNormalization", [TOKENS[0], noise(8)], {}, "y", ""),
    ("EmbedLayerNormalization", [IDS, PADDED, *TABLES, PADDED], {}, "y index sum"),
    ("EmbedLayerNormalization", [IDS, None, *TABLES[:2], None, *TABLES[3:], None, IDS[1:] - 1], {}, "y index"),
    *[("Attention", [*PROJECTION, mask], TWO) for mask in (None, PADDED, np.int32([3, 2]), np.int32([3, 2, 1, 0]))],
    ("Attention", [*PROJECTION, np.int32([np.tri(3)] * 2), None, noise(1, 2, 3, 3)], TWO | {"scale": 0.3}),
    ("Attention", PROJECTION, TWO | {"qkv_hidden_sizes": [6, 6, 12]}),
    ("Attention", [*PROJECTION, None, noise(2, 2, 2, 4, 4)], TWO | {"unidirectional": 1}, "y present"),
    ("MultiHeadAttention", [*TOKENS, noise(24), PADDED, noise(2, 1, 3, 3)], TWO),
    ("MultiHeadAttention", [TOKENS[0], noise(2, 2, 5, 4), noise(2, 2, 5, 4)], TWO),
    ("MultiHeadAttention", [*TOKENS, *[None] * 3, *noise(2, 2, 2, 4, 4)], TWO | {"unidirectional": 1}, "y k v"),
    grouped(3, None, [2, 2]),
    grouped(3, 0, [2], *ANGLES, packed=True, do_rotary=1, softcap=2.0),
    grouped(1, 4, [4, 2], *ANGLES, do_rotary=1, rotary_interleaved=1),
    grouped(2, 4, [5], local_window_size=3, scale=0.1),
    grouped(1, 6, [3], smooth_softmax=1),
    grouped(2, 3, [4], *ANGLES, np.array([[7, 1]]), noise(1, 4, 2, 5), noise(4), do_rotary=1),
    ("RotaryEmbedding", [noise(2, 3, 32), np.array([2]), *ANGLES], {}),
    ("RotaryEmbedding", [noise(2, 2, 3, 16), IDS.astype(np.int64), *ANGLES], {"interleaved": 1}),
    ("RotaryEmbedding", [noise(2, 3, 40), IDS.astype(np.int64), *ANGLES], TWO | {"rotary_embedding_dim": 16}),
    ("ImageScaler", [noise(1, 2, 3, 3)], {"bias": [1.0, -2.0], "scale": 0.5}, "y", "", 7),
    *[
        (op, [noise(5)], {"alpha": 2.0, "beta": 0.5}, "y", "", 7)
        for op in ("Affine", "ScaledTanh", "ParametricSoftplus")
    ],
    ("Upsample", [noise(1, 2, 3, 3)], {"scales": [1.0, 1.0, 2.0, 1.5], "mode": "linear"}, "y", "", 7),
    ("BatchNormalization", [noise(2, 3, 4), *noise(3, 3), 1 + abs(noise(3))], {"spatial": 1}, "y", "", 8),
    ("BatchNormalization", [noise(2, 3, 4), *noise(3, 3, 4), 1 + abs(noise(3, 4))], {"spatial": 0}, "y", "", 7),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_values_and_gradients(case):
    check(*calling(*case))


def by_standard_ops(nodes, inputs):
    feeds = {f"x{k}": x for k, x in enumerate(inputs)}
    return by_onnxruntime(model(nodes, [*feeds], ["y"], opset=21), feeds)[0]


LAST_TO_FIRST, FIRST_TO_LAST = {"perm": [0, 3, 1, 2]}, {"perm": [0, 2, 3, 1]}
ONLY_ON_A_GPU = [
    ("BiasAdd", [TOKENS[0], noise(8), TOKENS[1]], {}, [node("Sum", "x0 x1 x2", "y")]),
    (
        "BiasSplitGelu",
        [TOKENS[0], noise(8)],
        {},
        [
            node("Add", "x0 x1", "a"),
            node("Split", "a", "b c", axis=2, num_outputs=2),
            node("Gelu", "c", "d"),
            node("Mul", "b d", "y"),
        ],
    ),
    (
        "GemmFastGelu",
        PROJECTION,
        {},
        [node("MatMul", "x0 x1", "a"), node("Add", "a x2", "b"), node("Gelu", "b", "y", approximate="tanh")],
    ),
    (
        "NhwcConv",
        [noise(1, 4, 5, 3), noise(2, 2, 3, 3)],
        {},
        [
            *[node("Transpose", f"x{k}", f"t{k}", **LAST_TO_FIRST) for k in range(2)],
            node("Conv", "t0 t1", "a"),
            node("Transpose", "a", "y", **FIRST_TO_LAST),
        ],
    ),
    (
        "GroupNorm",
        [noise(2, 3, 3, 4), noise(4), noise(4)],
        {"groups": 2, "activation": 1},
        [
            node("Transpose", "x0", "a", **LAST_TO_FIRST),
            node("GroupNormalization", "a x1 x2", "b", num_groups=2),
            node("Sigmoid", "b", "c"),
            node("Mul", "b c", "d"),
            node("Transpose", "d", "y", **FIRST_TO_LAST),
        ],
    ),
]


@pytest.mark.parametrize(("op", "inputs", "attrs", "nodes"), ONLY_ON_A_GPU, ids=[case[0] for case in ONLY_ON_A_GPU])
def test_ops_for_a_gpu_equal_what_they_fuse(op, inputs, attrs, nodes):
    proto, feeds = calling(op, inputs, attrs)
    np.testing.assert_allclose(loaded(proto).run(feeds)["y"], by_standard_ops(nodes, inputs), 1e-4, 1e-5, strict=True)


def test_packed_queries_keys_and_values_are_as_separate_ones():
    """onnxruntime has these forms only on a GPU."""
    (expected,) = by_onnxruntime(*calling("MultiHeadAttention", TOKENS, TWO))
    packed = np.stack([x.reshape(2, 3, 2, 4) for x in TOKENS], 3)
    for inputs in ([packed], [TOKENS[0], packed[..., 1:, :]]):
        proto, feeds = calling("MultiHeadAttention", inputs, TWO)
        np.testing.assert_allclose(loaded(proto).run(feeds)["y"], expected, 1e-4, 1e-5)


@pytest.mark.parametrize(
    "case", [case for case in CASES if case[0].endswith(("Attention", "Embedding"))], ids=lambda case: case[0]
)
def test_an_input_of_the_wrong_shape_is_the_callers_fault(case):
    proto, feeds = calling(*case)
    for declared in proto.graph.input:
        declared.type.tensor_type.ClearField("shape")
    function = loaded(proto)
    for name, x in feeds.items():
        for wrong in (x[None], np.asarray(x.sum(), x.dtype), np.atleast_1d(x)[..., 1:], np.atleast_1d(x)[:0]):
            try:
                function.run(feeds | {name: wrong})
            except OpError as error:
                assert type(error) is OpError, f"{name} of shape {wrong.shape}: {error}"


def test_the_first_attention_broadcasts_its_mask_along_the_keys():
    inputs = [*noise(3, 1, 2, 3, 4), noise(3, 1)]
    proto, feeds = calling("Attention", inputs, {}, domain="", opset=23)
    (unmasked,) = ReferenceEvaluator(calling("Attention", inputs[:3], {}, domain="", opset=23)[0]).run(None, feeds)
    np.testing.assert_allclose(loaded(proto).run(feeds)["y"], unmasked, 1e-4, 1e-5)

"""A model means what its own opset says. onnxruntime, which has kernels for each opset, gives the expected values."""

import numpy as np
import onnx
import pytest

from ops.core.registry import all_ops
from ops.onnx.opsets import NEWEST_OPSET, OLDEST_OPSET, UPGRADES
from tests.ops.graph.building import by_onnxruntime, loaded, model, node, normal, value

X = normal(2, 4, 5, 6)
CHANNELS = {name: np.abs(normal(4, seed=seed)) for seed, name in enumerate("sbmv")}
NOTHING = np.float32([])


def case(op, opsets, weights=None, outputs=(np.float32,), x=X, **attrs):
    names = [f"y{index}" for index in range(len(outputs))]
    nodes = [node(op, " ".join(["x", *(weights or {})]), " ".join(names), **attrs)]
    inputs, results = [value("x", x.dtype)], [*map(value, names, outputs)]
    return [pytest.param(model(nodes, inputs, results, weights, opset), x, id=f"{op}-{opset}") for opset in opsets]


CASES = [
    *(case(op, [9, 12, 13], **attrs) for op in ("Softmax", "LogSoftmax", "Hardmax") for attrs in ({}, {"axis": 2})),
    *(case("Softmax", [11], axis=axis) for axis in (0, 3, -1, -3)),
    case("Softmax", [11], x=normal(2, 0, 3)),
    *(case(op, [9, 12], **attrs) for op in UPGRADES if "Reduce" in op for attrs in ({"axes": [1, 3]}, {"keepdims": 0})),
    case("ReduceMean", [17], axes=[-1], keepdims=0),
    *(case("Clip", [9, 10], **bounds) for bounds in ({}, {"min": -0.5}, {"max": 0.1}, {"min": 0.0, "max": 1.0})),
    *(case("Clip", [10], x=np.float32([-np.inf, 1, np.inf]), **bounds) for bounds in ({}, {"min": 0.0})),
    case("Pad", [9, 10], pads=[0, 0, 1, 2, 0, 1, 0, -1], value=1.5),
    case("Pad", [10], outputs=[np.float64], x=X.astype(np.float64), pads=[0, 0, 1, 2, 0, 0, 2, 1], value=0.5),
    case("Pad", [10], pads=[0, 0, 1, 2, 0, 0, 2, 1], mode="reflect"),
    case("Slice", [9], starts=[1, -3], ends=[2**62, -1], axes=[3, 1]),
    case("Slice", [9], starts=[1], ends=[2]),
    case("Split", [9, 12], outputs=[np.float32] * 2, axis=2, split=[1, 4]),
    case("Split", [9, 13, 17], outputs=[np.float32] * 3, axis=3),
    case("Split", [13], {"split": [1, 3]}, [np.float32] * 2, axis=1),
    *(case("Squeeze", [9, 12], x=normal(1, 3, 1), **attrs) for attrs in ({}, {"axes": [2]})),
    case("Unsqueeze", [9, 12], axes=[0, 3]),
    case("Unsqueeze", [13], {"axes": 1}),
    case("Expand", [13], {"shape": 3}, x=normal(2, 1)),
    case("TopK", [9], outputs=[np.float32, np.int64], k=2, axis=1),
    case("Dropout", [9, 11], ratio=0.7),
    case("BatchNormalization", [9, 14], CHANNELS, epsilon=0.1),
    case("Scatter", [9, 10], {"i": [[1, 0, 1]], "u": normal(1, 3)}, x=normal(2, 3)),
    *(
        case(op, [opset], {"scales": np.float32([1, 1, *scales])}, mode=mode)
        for op, opset, scales in [("Upsample", 9, (2, 1.5)), ("Resize", 10, (2.6, 3)), ("Resize", 10, (0.6, 1.5))]
        for mode in ("nearest", "linear")
    ),
    case("Resize", [11], {"roi": NOTHING, "scales": NOTHING, "sizes": [2, 4, 7, 3]}, mode="linear"),
    *(
        case(
            "Resize",
            [11],
            {"roi": NOTHING, "scales": np.float32([1, 1, *scales])},
            coordinate_transformation_mode="tf_half_pixel_for_nn",
            **rounding,
        )
        for rounding in ({"nearest_mode": "floor"}, {})
        for scales in [(2, 0.5), (2.5, 3), (1, 2)]
    ),
    case("MeanVarianceNormalization", [9, 13, 18]),
]


@pytest.mark.parametrize(("proto", "x"), [param for params in CASES for param in params])
def test_an_old_node_agrees_with_onnxruntime(proto, x):
    expected = by_onnxruntime(proto, {"x": x})
    for result, wanted in zip(loaded(proto).run([x]).values(), expected, strict=True):
        np.testing.assert_allclose(result, wanted, 1e-5, 1e-5, strict=True)


def test_squeeze_with_an_empty_list_of_axes_dropped_every_single_axis():
    squeeze = node("Squeeze", "x", "y")
    squeeze.attribute.append(onnx.helper.make_attribute("axes", [], attr_type=onnx.AttributeProto.INTS))
    assert loaded(model([squeeze], ["x"], ["y"], opset=11)).run([normal(1, 3, 1)])["y"].shape == (3,)


@pytest.mark.parametrize(("opset", "attrs"), [(11, {}), (11, {"split": [2, 2]}), (13, {}), (18, {"num_outputs": 2})])
def test_an_unnamed_last_output_of_split_still_takes_its_part(opset, attrs):
    split = onnx.helper.make_node("Split", ["x"], ["y", ""], **attrs)
    assert loaded(model([split], ["x"], ["y"], opset=opset)).run([np.float32([1, 2, 3, 4])])["y"].tolist() == [1, 2]


def test_one_hot_counts_negative_indices_from_the_back_only_since_opset_11():
    weights = {"depth": [3], "values": np.float32([0, 1])}
    for opset, last in ((9, 0), (11, 1)):
        proto = model([node("OneHot", "x depth values", "y")], [value("x", np.int64)], ["y"], weights, opset)
        assert loaded(proto).run([np.array([1, -1])])["y"].tolist() == [[0, 1, 0], [0, 0, last]]


def test_group_normalization_scaled_each_group_until_opset_21():
    scale, bias = np.float32([2, 3]), np.float32([-1, 1])
    nodes = [node("GroupNormalization", "x s b", "y", num_groups=2, epsilon=0.0)]
    groups = X.reshape(2, 2, -1)
    expected = (groups - groups.mean(2, keepdims=True)) / groups.std(2, keepdims=True) * scale[:, None] + bias[:, None]
    result = loaded(model(nodes, ["x"], ["y"], {"s": scale, "b": bias}, opset=18)).run([X])["y"]
    np.testing.assert_allclose(result, expected.reshape(X.shape), 1e-5, 1e-5)


def test_the_mask_of_dropout_had_the_inputs_type_in_opset_9():
    mask = loaded(model([node("Dropout", "x", "y mask")], ["x"], ["mask"], opset=9)).run([X])["mask"]
    np.testing.assert_array_equal(mask, np.ones_like(X), strict=True)


def test_batch_normalization_with_more_outputs_was_training():
    proto = model([node("BatchNormalization", "x s b m v", "y mean var")], ["x"], ["mean"], CHANNELS, opset=9)
    np.testing.assert_allclose(loaded(proto).run([X])["mean"], 0.9 * CHANNELS["m"] + 0.1 * X.mean((0, 2, 3)), 1e-5)


def test_every_op_that_lost_an_attribute_or_changed_a_default_is_upgraded():
    for op in filter(lambda op: op.onnx, all_ops()):
        newest = onnx.defs.get_schema(op.name, NEWEST_OPSET).attributes
        for opset in range(OLDEST_OPSET, NEWEST_OPSET):
            old = onnx.defs.get_schema(op.name, opset).attributes if onnx.defs.has(op.name, opset) else {}
            if any(name not in newest or newest[name].default_value != old[name].default_value for name in old):
                assert opset < max(UPGRADES[op.name])

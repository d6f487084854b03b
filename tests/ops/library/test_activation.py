"""Limits, kinks, integers and refusals of the activations, and their schemas beside Caffe2's and libnd4j's."""

import json
from pathlib import Path

import numpy as np
import pytest

from ops import OpError
from ops.core.registry import find_exact
from ops.inprocess import gradient, run

INF, NAN = np.inf, np.nan
DATA = Path(__file__).parents[2] / "data"


def facts(file):
    known = json.loads((DATA / file).read_text())["ops"]
    ours = {name: op for name in known if (op := find_exact(name)) and op.family in ("math", "activation")}
    return pytest.mark.parametrize(("op", "fact"), [(op, known[name]) for name, op in ours.items()], ids=list(ours))


@facts("caffe2_ops.json")
def test_caffe2_in_place_pairs_are_kept(op, fact):
    assert set(map(tuple, fact["inplace"])) <= set(op.inplace)


@facts("libnd4j_ops.json")
def test_libnd4j_schemas_are_kept(op, fact):
    assert (len(op.inputs), len(op.outputs)) == (len(fact["inputs"]), len(fact["outputs"]))
    assert all(find_exact(synonym) is op for synonym in fact["synonyms"])
    assert ((0, 0) in op.inplace) == fact["inplace"]
    for argument in fact["args"]:
        assert (op.attrs[argument["name"]].default or None) == (argument["default"] or None)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("name", "attrs", "values", "slopes"),
    [
        ("Celu", {"alpha": 2}, [-2, INF], [0, 1]),
        ("Elu", {}, [-1, INF], [0, 1]),
        ("Gelu", {}, [0, INF], [0, 1]),
        ("Gelu", {"approximate": "tanh"}, [0, INF], [0, 1]),
        ("HardSigmoid", {}, [0, 1], [0, 0]),
        ("HardSigmoid", {"alpha": 0}, [0.5, 0.5], [0, 0]),
        ("HardSwish", {}, [0, INF], [0, 1]),
        ("LeakyRelu", {"alpha": 0}, [0, INF], [0, 1]),
        ("Mish", {}, [0, INF], [0, 1]),
        ("Sigmoid", {}, [0, 1], [0, 0]),
        ("Softplus", {}, [0, INF], [0, 1]),
        ("Softsign", {}, [-1, 1], [0, 0]),
        ("Swish", {}, [0, INF], [0, 1]),
        ("Swish", {"alpha": -2}, [-INF, 0], [1, 0]),
        ("Swish", {"alpha": 0}, [-INF, INF], [0.5, 0.5]),
        ("rationaltanh", {}, [-1.7159, 1.7159], [0, 0]),
    ],
)
def test_infinity_gives_the_limit_and_nan_passes(name, attrs, values, slopes, dtype):
    outputs, gradients = gradient(name, np.array([-INF, INF, NAN], dtype), **attrs)[:2]
    np.testing.assert_array_equal(*outputs.values(), np.array([*values, NAN], dtype))
    assert next(iter(gradients.values()))[:2].tolist() == slopes


@pytest.mark.parametrize(
    ("name", "attrs", "x", "slopes"),
    [
        ("Relu", {}, [0], [0]),
        ("Abs", {}, [0], [0]),
        ("ReluN", {}, [0, 6], [0, 0]),
        ("relu6", {"cutoff": -1}, [-1, -0.5, 6], [0, 1, 0]),
        ("LeakyRelu", {}, [0], [1]),
        ("Elu", {"alpha": 2}, [0], [1]),
        ("Selu", {"alpha": 2, "gamma": 3}, [0], [6]),
        ("HardSigmoid", {}, [-2.5, 2.5], [0.2, 0.2]),
        ("hardtanh", {}, [-1, 1, NAN], [1, 1, 0]),
        ("HardSwish", {}, [-3, 3], [0, 1]),
        ("ThresholdedRelu", {"alpha": -1}, [-1, 0], [0, 1]),
        ("Shrink", {}, [-0.5, 0.5], [0, 0]),
    ],
)
def test_kinks(name, attrs, x, slopes):
    assert [g.tolist() for g in gradient(name, np.array(x, float), **attrs).gradients.values()] == [slopes]


@pytest.mark.parametrize("name", ["Relu", "ReluN", "relu", "relu6", "hardtanh", "HardSigmoid", "HardSwish"])
def test_a_flat_side_stops_even_a_nan_gradient(name):
    assert gradient(name, np.array([-5.0]), output_grads={0: np.array([NAN])}).gradients["X"].tolist() == [0]


@pytest.mark.parametrize("name", ["LeakyReluGradient", "EluGradient", "SeluGradient"])
@pytest.mark.parametrize("alpha", [0, -0.5])
def test_gradients_in_y_refuse_an_alpha_that_hides_the_sign(name, alpha):
    with pytest.raises(OpError, match="alpha to be positive"):
        run(name, np.ones(2), np.ones(2), alpha=alpha)


@pytest.mark.parametrize("attrs", [{}, {"bias": 0.5}, {"bias": 2}])
def test_shrink_of_nan_is_zero(attrs):
    np.testing.assert_array_equal(run("Shrink", np.array([NAN, INF]), **attrs)[0], [0, INF])


def test_wide_integers_stay_exact():
    big = 2**62 + 1
    x = np.array([-big, -1, 0, 1, big])
    assert run("Shrink", x, bias=2)[0].tolist() == [2 - big, 1, 0, -1, big - 2]
    assert run("Shrink", x, bias=1.5)[0].tolist() == [2 - big, 0, 0, 0, big - 2]
    assert run("thresholdedrelu", x, theta=2**62)[0].tolist() == [0, 0, 0, 0, big]
    assert run("PRelu", x, np.array([-1]))[0].tolist() == [big, 1, 0, 1, big]
    assert run("relu", x, cutoff=-1)[0].tolist() == [-1, -1, 0, 1, big]
    assert run("Shrink", np.array([0, 1, 255], np.uint8), bias=2)[0].tolist() == [0, 255, 253]


def test_prelu_keeps_a_slope_that_is_not_finite_off_the_positive_side():
    (y,) = run("PRelu", np.array([1.0, 0, -1, -1, NAN]), np.array([NAN, INF, INF, NAN, 1]))
    np.testing.assert_array_equal(y, [1, 0, -INF, NAN, NAN])


@pytest.mark.parametrize(("shared_axes", "shape"), [([], (3, 4)), ([1], (1, 4)), ([0], (3, 1)), ([-1, 2], (1, 1))])
def test_prelu_shares_slopes_along_axes(shared_axes, shape):
    x = np.arange(24).reshape(2, 3, 4) - 20
    alpha = np.arange(1.0, 1 + np.prod(shape))
    (y,) = run("prelu", x, alpha, shared_axes=shared_axes)
    np.testing.assert_array_equal(y, np.where(x < 0, x * alpha.reshape(shape), x), strict=True)


def test_crelu_doubles_the_last_axis():
    assert run("crelu", np.array([[-1.0, 2], [3, 0]]))[0].tolist() == [[0, 2, 1, 0], [3, 0, 0, 0]]


@pytest.mark.parametrize(
    ("name", "inputs", "attrs", "cause"),
    [
        ("Celu", [np.ones(2)], {"alpha": 0}, "not 0"),
        ("ReluN", [np.ones(2)], {"n": 0}, "positive"),
        ("relu", [np.ones(2, np.uint8)], {"cutoff": -1}, "fits uint8"),
        ("relu6", [np.ones(2, np.int32)], {"cutoff": 0.5}, "whole number"),
        ("Shrink", [np.ones(2, np.int32)], {"bias": INF}, "finite"),
        ("PRelu", [np.ones(2), np.ones((3, 2))], {}, "broadcast"),
        ("prelu", [np.ones(2), np.ones(2)], {}, "two axes"),
        ("prelu", [np.ones((2, 3)), np.ones(2)], {}, "3 elements"),
        ("prelu", [np.ones((2, 3)), np.ones(1)], {"shared_axes": [2]}, "shared_axes from 0 to 1"),
        ("crelu", [np.ones(())], {}, "one axis"),
        ("crelu_bp", [np.ones(2), np.ones(2)], {}, r"shape \[4\]"),
    ],
)
def test_refusals(name, inputs, attrs, cause):
    with pytest.raises(OpError, match=cause):
        run(name, *inputs, **attrs)


@pytest.mark.parametrize("slope", [-0.5, 0.5, 2])
def test_prelu_passes_each_zero_through_with_its_sign(slope):
    zeros = np.array([0.0, -0.0] * 20, np.float32)
    assert run("PRelu", zeros, np.float32(slope))[0].tobytes() == zeros.tobytes()

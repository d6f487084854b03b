"""Formulas along rows: that they fuse, that their gradient ops are their gradients, and that zero wins in them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ops.formula.compiling import compiling
from ops.inprocess import Function, gradient, run
from tests.ops.graph.building import GRADIENT, UNOPTIMISED, graph, normal, plan_of


def constant(name, numbers, dtype=None):
    return ("Constant", "", name, {"value": np.array(numbers, dtype)})


SPELLED_OUT = {
    "LayerNormalization": [
        *(constant("last", [-1]), constant("two", 2, "f4"), constant("epsilon", 1e-5, "f4")),
        *(("ReduceMean", "x last", "mean"), ("Sub", "x mean", "d"), ("Pow", "d two", "squares")),
        *(("ReduceMean", "squares last", "v"), ("Add", "v epsilon", "v"), ("Sqrt", "v", "v")),
        *(("Div", "d v", "y"), ("Mul", "y scale", "y")),
    ],
    "RMSNormalization": [
        *(constant("last", [-1]), constant("epsilon", 1e-5, "f4"), ("Mul", "x x", "squares")),
        *(("ReduceMean", "squares last", "v"), ("Add", "v epsilon", "v"), ("Sqrt", "v", "v")),
        *(("Reciprocal", "v", "v"), ("Mul", "x v", "y"), ("Mul", "y scale", "y")),
    ],
    "Softmax": [
        *(constant("last", [-1]), ("ReduceMax", "x last", "peak"), ("Sub", "x peak", "y"), ("Exp", "y", "y")),
        *(("ReduceSum", "y last", "total"), ("Div", "y total", "y")),
    ],
    "LpNormalization": [constant("last", [-1]), ("ReduceL2", "x last", "norm"), ("Div", "x norm", "y")],
}


@pytest.mark.parametrize("mode", ["never", "at once"])
@pytest.mark.parametrize("name", SPELLED_OUT)
def test_an_op_and_its_spelling_are_one_loop_with_their_neighbours_and_their_gradients(name, mode):
    inputs, seed = {"x": normal(3, 5, 70), "scale": normal(70)}, normal(3, 5, 70, seed=1)
    whole = [(name, "x scale" if name in ("LayerNormalization", "RMSNormalization") else "x", "y")]
    scaled, results = len(whole[0][1]) > 1, []
    for nodes in (whole, SPELLED_OUT[name]):
        chain = graph("x scale", [("Sin", "x", "x"), *nodes, ("Tanh", "y", "y")], "y")
        assert len(plan_of(chain, inputs).program) == 1
        plan = plan_of(chain, inputs, GRADIENT, {"y": seed})
        # The scale's gradient is a sum down the columns.
        assert len(plan.program) == 1 + scaled
        with compiling(mode):
            results.append(plan.run([*inputs.values(), seed]))
            apart = plan_of(chain, inputs, GRADIENT, {"y": seed}, UNOPTIMISED).run([*inputs.values(), seed])
        for actual, expected in zip(results[-1], apart, strict=True):
            assert_array_equal(actual, expected)
    for actual, expected in zip(*results, strict=True):
        assert_allclose(actual, expected, 0, 1e-5 * np.abs(expected).max())


X, DY, SCALE, BIAS, MEAN = normal(3, 4, 4, dtype="f8"), *normal(1, 3, 4, 4, dtype="f8"), *normal(3, 4, dtype="f8")
VARIANCE = 1 + BIAS**2


def test_the_gradient_ops_of_layers_and_groups_give_their_gradients():
    seeds = dict(enumerate([DY, *normal(2, 3, 1, 1, dtype="f8")]))
    found = gradient(
        "LayerNormalization", X, SCALE, output_grads=seeds, output_count=3, stash_type=11, axis=1
    ).gradients
    assert_allclose(run("LayerNormalizationGradient", X, SCALE, *seeds.values(), axis=1)[0], found["X"])
    assert_allclose(run("LayerNormalizationGradientScale", X, SCALE, DY, axis=1)[0], found["Scale"])
    found = gradient("RMSNormalization", X, SCALE, output_grads={0: DY}).gradients
    assert_allclose(run("RMSNormalizationGradient", X, SCALE, DY)[0], found["X"])
    assert_allclose(run("RMSNormalizationGradientScale", X, SCALE, DY)[0], found["scale"])
    for name, attrs in (("GroupNormalization", {"num_groups": 2}), ("InstanceNormalization", {})):
        found = gradient(name, X, SCALE, BIAS, output_grads={0: DY}, **attrs).gradients
        named = run("GroupNormalizationGradient", X, SCALE, DY, **{"num_groups": 4, **attrs})
        for actual, expected in zip(named, found.values(), strict=True):
            assert_allclose(actual, expected)


@pytest.mark.parametrize("training", [False, True])
def test_the_gradient_ops_of_batch_normalization_give_its_gradients(training):
    inputs = (X, SCALE, BIAS, MEAN, VARIANCE)
    dx, *vectors = gradient(
        "BatchNormalization", *inputs, output_grads={0: DY}, training_mode=training
    ).gradients.values()
    named = run("BatchNormalizationGradientParameters", X, SCALE, MEAN, VARIANCE, DY, training_mode=training)
    assert_allclose(named, vectors)
    if training:
        seeds = {0: DY, 1: MEAN, 2: BIAS}
        found = gradient("BatchNormalization", *inputs, output_grads=seeds, output_count=3, training_mode=True)
        assert_allclose(run("BatchNormalizationGradient", X, SCALE, *seeds.values())[0], found.gradients["X"])
    else:
        assert_allclose(run("BatchNormalizationGradientInference", DY, SCALE, VARIANCE)[0], dx)


@pytest.mark.parametrize("mode", ["never", "at once"])
@pytest.mark.parametrize("spoiled", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", [*SPELLED_OUT, "LogSoftmax", "ReduceLogSumExp", "ReduceL2", "ReduceLogSum"])
def test_a_spoiled_row_that_nothing_reads_leaves_no_trace(name, spoiled, mode):
    x, other = np.abs(normal(2, 40)), [normal(40)] * (name in ("LayerNormalization", "RMSNormalization"))
    other = [np.array([1])] if name.startswith("Reduce") else other
    x[1] = spoiled
    seed = np.zeros_like(run(name, x, *other)[0])
    seed[0] = normal(seed.shape[1])
    with compiling(mode):
        dx, *rest = gradient(name, x, *other, output_grads={0: seed}).gradients.values()
        alone, *expected = gradient(name, x[:1], *other, output_grads={0: seed[:1]}).gradients.values()
    assert_array_equal(dx, [alone[0], np.zeros(40)])
    assert_array_equal(rest, expected)


@pytest.mark.parametrize("constant", [0.1, 1e300, 1e-300])
def test_a_constant_float64_row_keeps_its_epsilon(constant):
    y, _, inverse = run("LayerNormalization", np.full(7, constant), np.ones(7), stash_type=11, output_count=3)
    assert not y.any()
    assert_allclose(inverse, [1e-5**-0.5], 1e-15)


@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax"])
def test_a_confident_softmax_keeps_the_digits_of_its_jacobian_in_both_modes(name):
    x, small = np.array([0.0, -50.0]), np.exp(-50)
    function = Function(graph("x", [(name, "x", "y")], "y"))
    expected = [[small, -small], [-small, small] if name == "Softmax" else [-1, 1]]
    for k, direction in enumerate(np.eye(2)):
        assert_allclose(function.gradient([x], {"y": direction}).gradients["x"], expected[k], 1e-14)
        assert_allclose(function.jvp([x], {"x": direction}).tangents["y"], np.transpose(expected)[k], 1e-14)


@pytest.mark.parametrize("shape", [(2, 140_000), (5000, 9)])
def test_rows_longer_than_the_cache_have_the_same_bits_compiled(shape):
    x, axis = normal(*shape), int(np.argmax(shape))
    powers = np.exp(x.astype(float))
    with compiling("never"):
        (cold,) = run("Softmax", x, axis=axis)
    with compiling("at once"):
        assert_array_equal(run("Softmax", x, axis=axis)[0], cold)
    assert_allclose(cold, powers / powers.sum(axis, keepdims=True), 1e-6)

"""Random ops have their distributions, and only a seed repeats a draw."""

import numpy as np
import pytest
from scipy import stats

from ops import OpError
from ops.inprocess import Function, run
from tests.ops.graph.building import graph, loaded, model, node

X = np.linspace(1, 2, 64, dtype=np.float32)
NOISE = ("RandomNormalLike", "x", "noise")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("name", "attrs", "distribution"),
    [
        ("RandomNormal", {"mean": 3, "scale": 0.5}, stats.norm(3, 0.5)),
        ("RandomUniform", {"low": -1, "high": 4}, stats.uniform(-1, 5)),
    ],
)
def test_continuous_distributions(name, attrs, distribution, dtype):
    (sample,) = run(name, shape=[200, 200], dtype=dtype, seed=1, **attrs)
    assert stats.kstest(sample.ravel(), distribution.cdf).pvalue > 0.01
    np.testing.assert_array_equal(run(f"{name}Like", sample, seed=1, **attrs)[0], sample, strict=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rounding_does_not_reach_the_upper_bound(dtype):
    assert 0.99 < run("RandomUniform", shape=[50_000], dtype=dtype, seed=1)[0].max() < 1


def test_bernoulli_has_its_probabilities():
    p = np.array([0, 0.1, 0.5, 1])
    shares = run("Bernoulli", np.tile(p, (20_000, 1)), seed=1)[0].mean(0)
    np.testing.assert_allclose(shares, p, atol=0.01)
    assert (shares[0], shares[3]) == (0, 1)


def test_multinomial_has_its_probabilities():
    p = np.array([[0, 0.2, 0, 0.5, 0.3, 0], [0.9, 0, 0, 0, 0, 0.1]])
    with np.errstate(divide="ignore"):
        (classes,) = run("Multinomial", np.log(p) + 1000, sample_size=20_000, seed=1)
    shares = np.array([np.bincount(row, minlength=6) for row in classes]) / 20_000
    np.testing.assert_allclose(shares, p, atol=0.01)
    assert not shares[p == 0].any()


def test_dropout_scales_what_it_keeps():
    x = np.tile(X, 500)
    y, mask = run("Dropout", x, np.float32(0.25), True, output_count=2, seed=1)
    assert mask.mean() == pytest.approx(0.75, abs=0.01)
    np.testing.assert_allclose(y, x * mask / 0.75, 1e-6)
    with pytest.raises(OpError, match="below 1"):
        run("Dropout", x, np.float32(1), True)


def test_value_and_derivatives_share_one_draw():
    function = Function(graph("x", [NOISE, ("Mul", "x x", "square"), ("Mul", "square noise", "y")], "y"))
    result = function.gradient([X], tangents={"x": np.ones_like(X)}, hessian="diagonal")
    noise = result.outputs["y"] / X**2
    for derivative in (result.gradients["x"] / X, result.tangents["y"] / X, result.hessians["x"]):
        np.testing.assert_allclose(derivative, 2 * noise, 1e-5)
    jacobian = function.gradient([X], jacobian=True)
    np.testing.assert_allclose(jacobian.gradients["x"], np.diag(2 * jacobian.outputs["y"] / X), 1e-5)


def test_equal_nodes_draw_apart_and_a_cached_plan_draws_again():
    function = Function(graph("x", [NOISE, ("RandomNormalLike", "x", "other")], "noise other"))
    assert len({draw.tobytes() for _ in range(3) for draw in function.run([X]).values()}) == 6


@pytest.mark.parametrize("expose_internals", [False, True])
def test_loading_folds_no_draw(expose_internals):
    nodes = [node("RandomUniform", "", "u", shape=[8]), node("Dropout", "w _ on", "d"), node("Neg", "u", "y")]
    function = loaded(model(nodes, [], ["y", "d"], {"w": X, "on": True}), expose_internals)
    assert len({draw.tobytes() for _ in range(3) for draw in function.run([]).values()}) == 6


def test_a_shape_may_come_from_a_draw():
    nodes = [("Bernoulli", "p", "kept", {"dtype": "bool"}), ("Compress", "p kept", "y"), ("Not", "kept", "dropped")]
    function, p = Function(graph("p", nodes, "y dropped")), X / 3
    results = [function.gradient([p]) for _ in range(3)]
    for result in results:
        np.testing.assert_array_equal(result.outputs["y"], p[~result.outputs["dropped"]])
        np.testing.assert_array_equal(result.gradients["p"], ~result.outputs["dropped"])
    assert len({result.outputs["y"].tobytes() for result in results}) == 3

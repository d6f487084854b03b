"""A served function inside JAX, against JAX's own checks and the same function written in JAX."""

import itertools
import subprocess
import sys

import numpy as np
import pytest

from opserve import InvalidRequestError, OrderError
from tests.models.served import NODES, OUTPUTS, ROWS, W, X, twin
from tests.serving import ROOT, serving

pytestmark = pytest.mark.models
MODES = ("jacfwd", "jacrev")


@pytest.fixture
def jax():
    import jax

    jax.config.update("jax_enable_x64", True)
    yield jax
    jax.config.update("jax_enable_x64", False)


@pytest.fixture(scope="module")
def wrap():
    from opserve.jax import wrap

    return wrap


@pytest.fixture
def pair(jax, wrap, client):
    """The served function and its twin."""
    function = wrap(client.graph(NODES, OUTPUTS))
    return lambda x, w: function(x, w, jax.numpy.asarray(ROWS))[::2], lambda x, w: twin(jax.numpy, x, w)


@pytest.fixture(params=["eager", "jit"])
def compiled(request, jax):
    return jax.jit if request.param == "jit" else lambda function: function


def assert_same(jax, found, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-9, 1e-12, strict=True), found, expected)


def test_check_grads(jax, pair, compiled):
    from jax.test_util import check_grads

    check_grads(compiled(pair[0]), (X, W), order=2, eps=1e-6)


@pytest.mark.parametrize("modes", [*itertools.product(MODES), *itertools.product(MODES, MODES), ("hessian",)], ids=str)
def test_each_mode_over_each(jax, pair, compiled, modes):
    def derivative(function):
        def composed(x, w):
            y, z = function(jax.numpy.sin(x), w * w)
            return y[0] * z

        for mode in modes:
            composed = getattr(jax, mode)(composed, argnums=(0, 1))
        return compiled(composed)(X, W)

    assert_same(jax, *map(derivative, pair))


@pytest.mark.parametrize("axes", [(0, None), (None, 2), (0, 2)], ids=str)
def test_vmap_under_and_over_grad(jax, pair, compiled, axes):
    point = X if axes[0] is None else np.stack([X, -X, X / 2]), W if axes[1] is None else np.stack([W, W / 3, -W], 2)

    def results(function):
        def loss(x, w):
            return sum(y.sum() for y in function(x, w))

        of_all = jax.grad(lambda x, w: (jax.vmap(loss, axes)(x, w) ** 2).sum(), (0, 1))
        ways = jax.vmap(function, axes), jax.vmap(jax.grad(loss, (0, 1)), axes), of_all
        return [compiled(way)(*point) for way in ways]

    assert_same(jax, *map(results, pair))


@pytest.mark.parametrize(("mode", "requests"), [("jacfwd", 2), ("jacrev", 2), ("hessian", 5)])
def test_the_directions_travel_together(jax, wrap, client, transport, compiled, mode, requests):
    exp = wrap(client.op("Exp"))
    derivative = getattr(jax, mode)(lambda x: (exp(x) ** 2).sum() if mode == "hessian" else exp(x))
    assert_same(jax, compiled(derivative)(np.zeros(50)), np.eye(50) * (4 if mode == "hessian" else 1))
    assert 1 <= sum(not path.endswith("/plan") for path in transport.paths) <= requests


@pytest.mark.parametrize("modes", list(itertools.product(MODES, repeat=3)), ids=str)
def test_a_third_derivative_raises(jax, wrap, client, modes):
    function = wrap(client.op("Exp"))
    for mode in modes:
        function = getattr(jax, mode)(function)
    with pytest.raises(OrderError, match="up to order 2"):
        function(np.ones(2))


def test_in_32_bits_constants_keep_their_dtypes(jax, wrap, client, compiled):
    jax.config.update("jax_enable_x64", False)
    dense, top = wrap(client.model("dense")), wrap(client.op("TopK"), axis=1)

    def best(x):
        values, indices = top(dense(x=x), np.array([1]))
        return values.sum(), indices

    weights = np.arange(1, 7).reshape(3, 2) / 10
    gradient, indices = compiled(jax.grad(best, has_aux=True))(np.float32(X))
    assert (indices.dtype, indices.ravel().tolist()) == (np.int32, np.argmax(X @ weights, 1).tolist())
    slopes = 1 / np.cosh(np.max(X @ weights, 1, keepdims=True)) ** 2
    np.testing.assert_allclose(gradient, slopes * weights.T[indices.ravel()], 1e-5)


def test_loops_and_an_empty_map(jax, wrap, client):
    def through_a_loop(exp):
        return jax.hessian(lambda x: jax.lax.scan(lambda y, _: (exp(-y), None), x, length=3)[0])(0.5)

    served = wrap(client.op("Exp"))
    assert_same(jax, through_a_loop(served), through_a_loop(jax.numpy.exp))
    assert jax.vmap(served)(np.ones((0, 3))).shape == (0, 3)


def test_a_refusal_comes_while_tracing(jax, wrap, client):
    with pytest.raises(InvalidRequestError, match="must be float32"):
        jax.jit(wrap(client.model("dense")))(X)


def test_in_32_bits_a_gradient_passes_a_float64_output(jax, wrap, client, compiled):
    jax.config.update("jax_enable_x64", False)
    sine = wrap(client.trace(lambda x: np.sin(x.astype(np.float64))))
    x = np.float32(X[0])
    np.testing.assert_allclose(compiled(jax.grad(lambda x: sine(x).sum()))(x), np.cos(x), 1e-6)
    for outer, inner in itertools.product(MODES, repeat=2):
        hessian = getattr(jax, outer)(getattr(jax, inner)(lambda x: sine(x).sum()))
        np.testing.assert_allclose(compiled(hessian)(x), np.diag(-np.sin(x)), 1e-6)


def test_a_large_jitted_call_on_one_core_returns():
    program = """if True:
        import os, sys
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import jax, numpy as np, opserve.jax
        f, x = opserve.jax.wrap(opserve.Client(sys.argv[1]).op("Sin")), np.linspace(0, 1, 300_000, dtype=np.float32)
        slope = jax.jit(lambda x: jax.jvp(f, (x,), (x,))[1])
        for _ in range(3):
            np.testing.assert_allclose(slope(x), x * np.cos(x), 1e-5)
    """
    with serving() as server:
        subprocess.run([sys.executable, "-c", program, server.url], check=True, timeout=120, cwd=ROOT)

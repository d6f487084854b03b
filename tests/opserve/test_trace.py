"""NumPy code as a graph, against NumPy itself and finite differences."""

import asyncio
import math
import re

import httpx
import numpy as np
import pytest
from numpy.testing import assert_allclose

from opserve import ArgumentError, AsyncClient, Client, InvalidRequestError, Spec, TraceError, node

RNG = np.random.default_rng(0)
X, Y, LARGE = RNG.uniform(0.2, 0.9, (3, 4)), RNG.uniform(-2, 2, 4), RNG.normal(size=(4, 30))
WEIGHTS = np.arange(1, 7).reshape(3, 2) / 10
UNARY = """
negative positive absolute fabs sign reciprocal sqrt cbrt exp expm1 log log1p sin cos tan arcsin arccos arctan sinh
cosh tanh arcsinh arctanh floor ceil rint square exp2 log2 log10 deg2rad degrees trunc isnan isinf isfinite
logical_not sum prod mean var std max min argmax argmin any all cumsum cumprod ravel transpose flip diff triu tril
trace diagonal zeros_like ones_like copy round linalg.norm
"""
BINARY = """
add subtract multiply divide power float_power maximum minimum remainder fmod floor_divide fmax fmin copysign
logaddexp hypot arctan2 equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor
matmul dot inner outer
"""
OTHERS = """
np.arccosh(1 + x); 2 ** x - y ** 2 / 3; x ** 0.5 % 0.25; np.arctan2(y, x - 0.5); np.float32(2) * x; x + np.arange(4)
(x > 0.5) & ~(y < 0) | (x < 0.3); (x > 0.5) * y; (x > 0.5).sum(0); (x > 0.5) + (y > 0); np.argmax(x, 1) // -2
np.where(x > 0.5, y, 0); np.where(y, 1, 2.5); np.clip(x, 0.3, y); x.clip(max=0.5); x.astype(np.int32) + 1
x.round(1); x.sum(0); x.mean((0, -1), keepdims=True); x.max(-1); x.sum(()); x.std(1, ddof=1)
x.argmin(0, keepdims=True); np.add.reduce(x); np.multiply.accumulate(x, 1); x.cumsum(-1); np.linalg.norm(x, 1, 0)
np.linalg.norm(y, np.inf); np.linalg.det(x[:, 1:]); x @ LARGE; LARGE.T @ y; y @ y; x[None] @ x.T
np.dot(x, np.ones((2, 4, 5))); np.tensordot(x, x); np.einsum('ij,j,kj->ki', x, y, LARGE.T)
np.einsum('...j,j', x, y); np.trace(x, 1); x[1]; x[-1, -1]; x[::-1, 1::2]; x[:, 2::-2]; x[5:]; x[:, -9::-1]
x[..., None, 0]; x[[2, 0, 2]]; x[:, [1, -1]]; x[()]; x[[0, 1], [3, 2]]; x[X > 0.5]; x[:, Y > 0]; x[1, [0, 0]]
x[None, [[0], [2]], [1, 2]]; x[[0, 1], None, [1, 2]]; x[None][:, [0, 1], ..., [1, 2]]; y[x.argmax(1)]
x[np.arange(3), x.argmax(1)]; np.take(x, [5, 1]); x[[]]; np.take_along_axis(x, x.argmin(1, keepdims=True), 1)
x.reshape(2, -1, 3).transpose(2, 0, 1); x.flatten(); x.swapaxes(0, 1); np.moveaxis(x[None], 0, -1).squeeze()
np.stack([y, x[0], Y], -1); np.concatenate([x, x], None); np.vstack([x, y]); np.hstack([y, 1])
np.column_stack([y, y]); np.split(x, 2, 1)[1]; np.array_split(y, 3)[2]; np.tile(y, (2, 2)); np.repeat(x, 2, 0)
np.roll(x, 5); np.roll(x, (1, -1), (0, 1)); np.pad(x, (1, 2), constant_values=3); np.pad(x, 2, 'reflect')
np.broadcast_to(y, (2, 4)); np.full_like(x, y[0]); x * [y[0], 1, 2, y[3]]
sum(row * k for k, row in enumerate(x)) / len(x); np.diff(x, 2); np.ones(2)
"""
EXPRESSIONS = [
    *(f"np.{name}(x)" for name in UNARY.split()),
    *(f"np.{name}(x, y)" for name in BINARY.split()),
    *re.split("; |\n", OTHERS.strip()),
]


@pytest.fixture(scope="module")
def client(server):
    with Client(server.url) as client:
        yield client


def function_of(expression):
    return eval(f"lambda x, y: {expression}")


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_values_dtypes_and_gradients_are_numpys(client, expression):
    function = function_of(expression)
    traced = client.trace(lambda x, y: (value := function(x, y), np.array(value.shape), np.zeros((), value.dtype)))
    for x, y in ((np.float32(X), np.float32(Y)), (np.float32(X), Y), (X, Y)):
        (value, shape, zero), expected = traced(x, y), np.asarray(function(x, y))
        assert (value.dtype, value.shape) == (zero.dtype, tuple(shape)) == (expected.dtype, expected.shape)
        assert_allclose(value, expected, 1e-4, 1e-6)
    if expected.dtype == np.float64:
        weights, dx, dy = (np.random.default_rng(1).normal(size=z.shape) for z in (expected, X, Y))
        gradients = client.trace(function).gradient(X, Y, output_grads=weights).gradients
        assert list(gradients) == ["x", "y"]
        change = (function(X + 1e-6 * dx, Y + 1e-6 * dy) - function(X - 1e-6 * dx, Y - 1e-6 * dy)) / 2e-6
        assert_allclose(np.sum(gradients["x"] * dx) + gradients["y"] @ dy, np.sum(weights * change), 1e-6, 1e-7)


@pytest.mark.parametrize("name", ["logaddexp", "hypot", "arctan2", "copysign", "fmax", "maximum", "power", "not_equal"])
def test_special_values_are_numpys(client, name):
    x = np.array([0.0, -0.0, 1, -2, 800, 1e200, -1e-200, np.inf, -np.inf])
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x[:, None], x)
    assert_allclose(client.trace(lambda x: getattr(np, name)(x[:, None], x))(x), expected, 1e-14)


def test_a_loss_through_a_model_is_one_request(server):
    paths = []

    class Counting(httpx.HTTPTransport):
        def handle_request(self, request):
            paths.append(request.url.path)
            return super().handle_request(request)

    with Client(server.url, transport=Counting) as client:
        dense, target, x = client.model("dense"), RNG.normal(size=(40, 2)), np.float32(RNG.normal(size=(40, 3)))
        loss = client.trace(lambda x: np.sum((dense(x) - target) ** 2))
        loss(x)
        paths.clear()
        result, y = loss.gradient(x), np.tanh(x @ WEIGHTS)
        assert paths == ["/v1/graph/gradient"]
        assert list(result.gradients) == ["x"]
        assert_allclose(result.gradients["x"], 2 * (y - target) * (1 - y**2) @ WEIGHTS.T, 1e-4, 1e-6)
        assert result.outputs.models["dense"]["model_revision"] == dense.describe()["revision"]


def test_every_verb(client):
    cubes = client.trace(lambda x, scale=2: scale * x**3)
    assert_allclose(cubes.run(x=Y, scale=5)["output"], 5 * Y**3)
    assert_allclose(cubes.jvp(Y, tangents=X[0]).tangents["output"], 6 * Y**2 * X[0])
    assert_allclose(cubes.hvp(Y, tangents={"x": X[0]}).gradient_tangents["x"], 12 * Y * X[0])
    assert_allclose(cubes.jacobian(Y).gradients["x"], np.diag(6 * Y**2))
    assert_allclose(cubes.hessian(X, hessian="trace", per_sample=True).hessians["x"], 12 * X.sum(1))
    assert cubes.plan(Spec("float32", (7,)), wrt="x").gradients["x"] == (np.float32, (7,))
    with pytest.raises(ArgumentError, match="takes"):
        cubes(z=Y)


def test_targets_of_every_kind_become_nodes(client):
    inner = client.trace(lambda x: x + 1)
    graph = client.graph([node("Mul", ["x", "k"], "x"), node("Neg", "x", "y")])

    def function(*parts):
        values, places = client.op("TopK")(client.op("Concat")(*parts, axis=1), [2], axis=1)
        clipped = client.op("Clip")({"input": values, "max": 0.8})
        return {"parts_0": graph(x=inner(clipped), k=3), "places": places, "y": client.model("dense")(x=parts[1])}

    x = np.float32(X)
    traced, expected = client.trace(function).run(x, x[:, :3]), function(x, x[:, :3])
    assert list(traced) == list(expected)
    for name, value in expected.items():
        assert_allclose(traced[name], value, 1e-6, strict=True)


def test_bare_numbers_suit_a_model_and_other_dtypes_are_refused(client):
    total = client.trace(lambda x: client.model("dense")(x).sum())
    assert_allclose(total.gradient([[0, 0, 0]]).gradients["x"], [WEIGHTS.sum(1)], 1e-6)
    with pytest.raises(InvalidRequestError, match="must be float32"):
        total(np.zeros((1, 3)))


def test_changes_in_place_are_numpys_or_refused(client):
    def function(x):
        same, before, total = x, x.copy(), x.sum()
        first = total
        x *= 2
        total += 1
        return same + before + total * first

    assert_allclose(client.trace(function)(X), function(X.copy()))

    def through_a_view(x):
        row = x[0]
        row += 1
        return x

    with pytest.raises(TraceError, match="another view"):
        client.trace(through_a_view)(X)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: np.sort(x), "np.sort"),
        (lambda x: np.linalg.inv(x), "np.linalg.inv"),
        (lambda x: np.nextafter(x, 1), "np.nextafter"),
        (lambda x: np.subtract.outer(x, x), "np.subtract.outer"),
        (lambda x: np.sum(x, where=X > 0.5), "np.sum.*'where'"),
        (lambda x: np.exp(x, dtype=np.float32), "np.exp.*'dtype'"),
        (lambda x: x.reshape(-1, order="F"), "order"),
        (lambda x: x if x.sum() > 0 else -x, "branch"),
        (lambda x: math.sin(x[0, 0]), "Python number"),
        (lambda x: np.array([x, x]), "np.stack"),
        (lambda x: x[x > 0.5], "traced mask"),
        (lambda x: x.__setitem__(0, 1), "Assignment"),
        (lambda x: np.zeros(X.shape).__iadd__(x), "np.add into"),
        (lambda x: x.tolist(), "tolist"),
        (lambda x: x * 1j, "complex128"),
        (lambda x: None, "returns nothing"),
    ],
)
def test_what_cannot_be_traced_is_named(client, function, words):
    with pytest.raises(TraceError, match=words):
        client.trace(function)(X)


def test_calls_that_cannot_be_nodes_are_named(client):
    kept = []
    client.trace(lambda x: kept.append(x) or x)(X)
    for function, words in (
        (lambda x: x + kept[0], "another trace"),
        (lambda x: client.op("NonZero")(x), "NonZero"),
        (lambda x: client.op("Relu").gradient(x), "other verbs"),
        (lambda x: client.op("Elu")(x, alpha=x[0, 0]), "attribute"),
        (lambda x: client.op("Bernoulli").seeded(1)(x), "seed"),
    ):
        with pytest.raises(TraceError, match=words):
            client.trace(function)(X)


def test_it_can_be_awaited(server):
    async def main():
        async with AsyncClient(server.url) as client:
            loss = client.trace(lambda x: client.op("Neg")(client.model("dense")(x)).sum())
            return await asyncio.gather(*(loss.gradient(np.zeros((n, 3), np.float32)) for n in (1, 2, 1)))

    for result in asyncio.run(main()):
        assert_allclose(result.gradients["x"][-1], -WEIGHTS.sum(1), 1e-6)

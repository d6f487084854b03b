"""The client against a real server."""

import asyncio
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import uvloop
from numpy.testing import assert_allclose, assert_array_equal

import opserve
from opserve import AsyncClient, Client, Spec, node
from opserve.client.requests import request_body
from opserve.dtypes import BY_NAME
from tests.command import python
from tests.serving import serving

X = np.array([[-2, 0.5, 3], [1, -1, 0.25]], np.float32)
WEIGHTS = np.arange(1, 7).reshape(3, 2) / 10


@pytest.fixture(params=["plain", "httpx"])
def client(request, server):
    with Client(server.url, transport=httpx.HTTPTransport() if request.param == "httpx" else None) as opened:
        yield opened


def test_an_op_takes_attributes_and_skips_inputs(client):
    assert_array_equal(client.op("LeakyRelu")(X, alpha=np.float32(0.5)), np.where(X > 0, X, X / 2), strict=True)
    assert_array_equal(client.op("Clip")(X, None, 1), np.minimum(X, 1), strict=True)
    assert_array_equal(client.op("Sub").run({"B": X, "A": 1})["C"], 1 - X, strict=True)
    assert_array_equal(client.op("Transpose")(X, perm=(np.int64(1), 0)), X.T)
    assert client.op("Cast")(X, to=np.float16).dtype == client.op("Cast")(X, to=np.dtype("f2")).dtype == np.float16
    assert_array_equal(client.op("ConstantOfShape")([2], value=np.int8([7])), np.int8([7, 7]), strict=True)
    assert [part.tolist() for part in client.op("Split")(np.arange(4), num_outputs=2)] == [[0, 1], [2, 3]]


@pytest.mark.parametrize("name", BY_NAME)
def test_every_dtype_returns_as_it_went(client, name):
    for shape in [(), (0, 3), (5,), (130, 131)]:
        x = np.asarray(np.arange(np.prod(shape)).reshape(shape) % 3).astype(BY_NAME[name])
        y = client.op("Identity")(x)
        assert (y.dtype, y.shape, y.tobytes()) == (x.dtype, x.shape, x.tobytes())
        assert y.flags.writeable and y.flags.aligned


@pytest.mark.parametrize("side", [3, 100])
def test_any_layout_and_byte_order_goes_in(client, side):
    x = np.arange(side * side, dtype=np.float64).reshape(side, side)

    class Foreign:
        def __array__(self, dtype=None, copy=None):
            return x

    forms = [x.T, x[::-1, ::2], x.astype(">f8"), x.astype(">i4").T, np.broadcast_to(x[0], x.shape), Foreign()]
    for form in [*forms, np.float32(2), [x[0], x[1]], [np.float32(1), 2]]:
        assert_array_equal(client.op("Neg")(form), -np.asarray(form))


def test_many_large_results_are_aligned_writable_and_apart(client):
    sizes = [(17_001, "int8"), (3001, "float64"), (5, "int64"), (9001, "float16"), (5001, "float32"), (3000, "int64")]
    for padding in range(8):
        inputs = {
            f"x{k}" + "_" * padding: (np.arange(size) % 99).astype(dtype) for k, (size, dtype) in enumerate(sizes)
        }
        graph = client.graph([node("Identity", name, f"y{name}") for name in inputs], [f"y{name}" for name in inputs])
        for result, x in zip(graph(inputs), inputs.values(), strict=True):
            assert result.flags.aligned
            assert_array_equal(result, x, strict=True)
            result[...] = -1


def test_large_arrays_are_not_copied(server):
    x = np.random.default_rng(0).random(1 << 20)
    assert any(np.shares_memory(np.frombuffer(chunk, np.uint8), x) for chunk in request_body({"inputs": [x]}))
    with Client(server.url) as client:
        tracemalloc.start()
        result = client.op("Neg").gradient(x)
        _, peak = tracemalloc.get_traced_memory()
        assert_array_equal(result.outputs["Y"], -x)
        del result
        kept, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < 2.1 * x.nbytes
    assert kept < 0.2 * x.nbytes


def test_gradients_and_jacobians(client):
    dy = X[::-1]
    for output_grads in (dy, [dy], {"C": dy}):
        outputs, gradients = client.op("Mul").gradient(X, 3, output_grads=output_grads, wrt="A")
        assert_array_equal(outputs["C"], 3 * X)
        assert list(gradients) == ["A"]
        assert_array_equal(gradients["A"], 3 * dy)
    jacobian = client.op("Sin").gradient([0.0, 1.0], jacobian=True).gradients["input"]
    assert_allclose(jacobian, np.diag(np.cos([0, 1])))


def test_a_graph(client):
    chain = client.graph([node("Sinh", "x", "h"), node("LeakyRelu", ["h"], "y", alpha=np.float64(0.25))])
    slope = np.where(X > 0, 1, 0.25)
    assert_allclose(chain(x=X), slope * np.sinh(X), 1e-6)
    assert_allclose(chain(x=X, outputs="h"), np.sinh(X), 1e-6)
    assert_allclose(chain.gradient(x=X).gradients["x"], slope * np.cosh(X), 1e-6)


def test_a_model(client):
    dense, y = client.model("dense"), np.tanh(X @ WEIGHTS)
    for result in (dense(X), dense(x=X), dense({"x": X.tolist()})):
        assert_allclose(result, y, 1e-5)
    dy = np.float32([[1, 0], [2, 3]])
    assert_allclose(dense.gradient(x=X, output_grads={"y": dy}).gradients["x"], dy * (1 - y**2) @ WEIGHTS.T, 1e-5)


def test_a_plan_needs_no_data(client):
    plan = client.op("MatMul").plan(Spec(np.float32, (1000, 30)), Spec("float32", [30, 7]), wrt="B")
    assert plan.outputs == {"Y": (np.float32, (1000, 7))}
    assert plan.gradients == {"B": (np.float32, (30, 7))}
    assert plan.cost.flops >= 2 * 1000 * 30 * 7
    assert client.op("Reshape").plan(plan.outputs["Y"], [-1]).outputs["reshaped"].shape == (7000,)


def test_the_describing_routes(client):
    assert client.ops("leaky relu")[0]["name"] == "LeakyRelu"
    assert {op["family"] for op in client.ops(family="logic")} == {"logic"}
    assert client.op("LeakyRelu").describe()["attrs"][0]["default"] == 0.01
    assert [model["name"] for model in client.models()] == ["dense"]
    assert client.model("dense").describe()["inputs"][0]["shape"] == ["batch", 3]


def test_a_refusal_carries_the_servers_message(client):
    with pytest.raises(opserve.InvalidRequestError, match="Did you mean 'alpha'") as caught:
        client.op("LeakyRelu")(X, alhpa=1)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.status, error.code, error.loc) == (422, "unknown_attribute", ("attrs", "alhpa"))
    with pytest.raises(opserve.NotFoundError, match=r"'Relu \?#é'"):
        client.op("Relu ?#é")(X)
    with pytest.raises(opserve.LimitError, match="OPSERVE_MAX"):
        client.op("ConstantOfShape")([10**6, 10**6])


@pytest.mark.parametrize("value", [np.complex64([1]), np.array(["a"]), np.array([None]), object(), [1j], 2**70])
def test_what_cannot_be_sent_is_an_argument_error(value):
    with pytest.raises(opserve.ArgumentError):
        Client(transport=httpx.MockTransport(pytest.fail)).op("Relu")(value)


@pytest.mark.parametrize(
    "url", ["", "ftp://localhost", "http://localhost:x", "localhost:70000", "http://a:b@localhost"]
)
def test_a_malformed_url_is_an_argument_error(url):
    with pytest.raises(opserve.ArgumentError, match="URL"):
        Client(url)


def test_a_key_and_refusals_that_come_before_the_upload_ends():
    large = np.zeros(1 << 22)
    with serving(api_key="sesame", max_body="1MiB") as server:
        with Client(server.url, api_key="sesame\n") as client:
            with pytest.raises(opserve.LimitError, match="OPSERVE_MAX_BODY"):
                client.op("Relu")(large)
            assert client.op("Relu")(-1) == 0
            assert "sesame" not in repr(client)
        with Client(server.url.removeprefix("http://")) as client, pytest.raises(opserve.AccessError, match="missing"):
            client.op("Relu")(large)
    with pytest.raises(opserve.ArgumentError, match="line break"):
        Client(api_key="a\r\nb: c")


def test_threads_share_a_client(client):
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(client.op("Neg"), range(100))) == [-k for k in range(100)]


@pytest.mark.parametrize("transport", [lambda: None, httpx.AsyncHTTPTransport], ids=["plain", "httpx"])
def test_the_async_client(server, transport):
    large = np.random.default_rng(0).random(1 << 20)

    async def main():
        async with AsyncClient(f"localhost:{server.port}", transport=transport()) as client:
            assert await asyncio.gather(*map(client.op("Neg"), range(100))) == [-k for k in range(100)]
            result = await client.op("Mul").gradient(large, 2, wrt="A")
            assert_array_equal(result.outputs["C"], 2 * large)
            assert result.gradients["A"].flags.writeable
            assert (await client.model("dense").plan(Spec("float32", (9, 3)))).outputs["y"].shape == (9, 2)
            assert (await client.models())[0]["name"] == "dense"
            with pytest.raises(opserve.NotFoundError):
                await client.op("Nothing").describe()

    asyncio.run(main())
    uvloop.run(main())


def test_it_loads_lazily_and_alone_and_survives_a_fork(server):
    script = """
import os, sys
from opserve import wire
assert "httpx" not in sys.modules
from opserve import Client
assert not {"app", "ops"} & set(sys.modules)
negate = Client(sys.argv[1], retries=0, timeout=20).op("Neg")
negate(0)
child = os.fork()
assert all(negate(k + child) == -k - child for k in range(100))
assert not child or os.wait()[1] == 0
"""
    finished = python("-c", script, server.url)
    assert (finished.returncode, finished.stderr) == (0, "")


def test_an_object_that_refuses_to_be_an_array(client):
    class RequiresGrad:
        def __array__(self, *_, **__):
            raise RuntimeError("Use detach.")

    with pytest.raises(opserve.ArgumentError, match=r"Use detach\.$"):
        client.op("Neg")(RequiresGrad())


def test_a_path_needs_no_leading_slash(client):
    assert_array_equal(client.post("v1/ops/Neg", {"inputs": [X]}).outputs["Y"], -X)


def test_a_plan_of_gradients_alone(client):
    plan = client.op("Neg").plan(X, gradients_only=True)
    assert (plan.outputs, plan.gradients) == ({}, {"X": Spec(X.dtype, X.shape)})


def test_an_async_client_outlives_its_event_loop(server):
    client = AsyncClient(server.url)

    async def negated():
        return await asyncio.gather(*(client.op("Neg")(number) for number in range(40)))

    assert asyncio.run(negated()) == asyncio.run(negated()) == [-number for number in range(40)]
    asyncio.run(client.aclose())

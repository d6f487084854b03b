"""A served function inside PyTorch, against PyTorch's own checks and the same function written in PyTorch."""

import itertools
import pickle

import pytest

from opserve import ArgumentError, AsyncClient, Client, InvalidRequestError, OrderError
from tests.models.served import NODES, OUTPUTS, ROWS, W, X, twin

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")]
MODES = ("jacfwd", "jacrev")


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


@pytest.fixture(scope="module")
def wrap():
    from opserve.torch import wrap

    return wrap


@pytest.fixture
def pair(torch, wrap, client):
    """The served function and its twin."""
    layer = wrap(client.graph(NODES, OUTPUTS))
    return lambda x, w: layer(x, w, torch.tensor(ROWS))[::2], lambda x, w: twin(torch, x, w)


@pytest.fixture
def point(torch):
    return torch.tensor(X, requires_grad=True), torch.tensor(W, requires_grad=True)


def test_gradcheck_and_gradgradcheck(torch, pair, point):
    assert torch.autograd.gradcheck(pair[0], point, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(pair[0], point, check_fwd_over_rev=True)


@pytest.mark.parametrize("modes", [*itertools.product(MODES), *itertools.product(MODES, MODES), ("hessian",)], ids=str)
def test_each_mode_over_each(torch, pair, point, modes):
    def derivative(function):
        def composed(x, w):
            y, z = function(x.sin(), w * w)
            return y[0] * z

        for mode in modes:
            composed = getattr(torch.func, mode)(composed, argnums=(0, 1))
        return composed(*point)

    torch.testing.assert_close(*map(derivative, pair))


@pytest.mark.parametrize("axes", [(0, None), (None, 2), (0, 2)], ids=str)
def test_vmap_under_and_over_grad(torch, pair, axes):
    grad, vmap = torch.func.grad, torch.func.vmap
    x, w = torch.tensor(X), torch.tensor(W)
    point = (
        x if axes[0] is None else torch.stack([x, -x, x / 2]),
        w if axes[1] is None else torch.stack([w, w / 3, -w], 2),
    )

    def results(function):
        def loss(x, w):
            return sum(y.sum() for y in function(x, w))

        of_all = grad(lambda x, w: vmap(loss, axes)(x, w).square().sum(), (0, 1))
        return vmap(function, axes)(*point), vmap(grad(loss, (0, 1)), axes)(*point), of_all(*point)

    torch.testing.assert_close(*map(results, pair))


@pytest.mark.parametrize(("mode", "requests"), [("jacfwd", 2), ("jacrev", 2), ("hessian", 5)])
def test_the_directions_travel_together(torch, wrap, client, transport, mode, requests):
    exp = wrap(client.op("Exp"))
    found = getattr(torch.func, mode)(lambda x: exp(x).square().sum() if mode == "hessian" else exp(x))(torch.zeros(50))
    torch.testing.assert_close(found, torch.eye(50) * (4 if mode == "hessian" else 1))
    assert len(transport.paths) == requests


@pytest.mark.parametrize("modes", list(itertools.product(MODES, repeat=3)), ids=str)
def test_a_third_derivative_raises(torch, wrap, client, modes):
    function = wrap(client.op("Exp"))
    for mode in modes:
        function = getattr(torch.func, mode)(function)
    with pytest.raises(OrderError, match="up to order 2"):
        function(torch.ones(2))


def test_backward_three_times_is_refused_only_if_it_is_of_third_order(torch, wrap, client):
    exp, x = wrap(client.op("Exp")), torch.tensor(0.5, requires_grad=True)
    (first,) = torch.autograd.grad(exp(x), x, create_graph=True)
    (second,) = torch.autograd.grad(first, x, create_graph=True)
    with pytest.raises(OrderError):
        (second + x).backward()
    # This differentiates three times, the last by the direction.
    torch.testing.assert_close(torch.autograd.functional.hvp(exp, x, torch.tensor(2.0))[1], 2 * x.exp())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_an_op_with_attributes_and_constants_in_each_dtype(torch, wrap, client, dtype):
    x = torch.tensor([[-2, 1], [4, -8]], dtype=getattr(torch, dtype), requires_grad=True)
    y = wrap(client.op("Clip"))(wrap(client.op("LeakyRelu"), alpha=0.5)(x.T), None, 2)
    y.mul_(3).sum().backward()
    assert (y.dtype, y.tolist(), x.grad.tolist()) == (x.dtype, [[-3, 6], [3, -12]], [[1.5, 3], [0, 1.5]])


def test_integrated_gradients_of_a_served_model(torch, wrap, server):
    from captum.attr import IntegratedGradients

    weights, x = torch.arange(1, 7).reshape(3, 2) / 10, torch.tensor(X, dtype=torch.float32)
    with Client(server.url) as client:
        dense = pickle.loads(pickle.dumps(wrap(client.model("dense"))))
        found = IntegratedGradients(lambda x: dense(x=x)).attribute(x, target=1)
    torch.testing.assert_close(found, IntegratedGradients(lambda x: torch.tanh(x @ weights)).attribute(x, target=1))
    torch.testing.assert_close(found.sum(1).float(), torch.tanh(x @ weights)[:, 1])


def test_a_compiled_function_may_call_it(torch, wrap, client):
    exp, x = wrap(client.op("Exp")), torch.zeros(2, requires_grad=True)
    torch.compile(lambda x: exp(x), backend="eager")(x).sum().backward()
    assert x.grad.tolist() == [1, 1]


def test_mistakes_are_named(torch, wrap, client, server):
    with pytest.raises(InvalidRequestError, match="must be float32"):
        wrap(client.model("dense"))(torch.tensor(X))
    with pytest.raises(ArgumentError, match="not of AsyncClient"):
        wrap(AsyncClient(server.url).op("Exp"))(torch.ones(1))
    with pytest.raises(ValueError, match="results of one shape"):
        torch.func.vmap(wrap(client.op("NonZero")))(torch.tensor([[1, 1], [0, 1]]))


def test_backward_sees_the_draw_of_forward(server, torch, wrap):
    with Client(server.url) as client:
        dropout = wrap(client.op("Dropout"))
        x = torch.ones(64, dtype=torch.float64, requires_grad=True)
        y = dropout(x, 0.5, True)
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
        assert not torch.equal(dropout(x, 0.5, True), y)

"""Ops that are written in other ops."""

import dataclasses

import numpy as np
import pytest

from ops import Node, OpError, Sample
from ops.core.declare import unlisted
from ops.core.errors import KernelError
from ops.graph.graph import Graph, GraphNode, Origin, graph_of_op
from ops.inprocess import Function
from tests.ops.graph.building import normal


def composite(signature, function, **options):
    return dataclasses.replace(unlisted(signature, function, decomposition=function, **options), composite=True)


def called(op, count=1, **attrs):
    return Function(graph_of_op(op, [True] * count, attrs))


def gated(x, w, *, beta: float = 1.0):
    return (1 - x / 2) * Node("Tanh", beta * x @ w)


def test_a_composite_has_the_value_gradient_and_cost_of_its_parts():
    x, w = normal(3, 4, dtype=float), normal(4, 4, dtype=float)
    function = called(composite("Gated(X, W) -> Y", gated), 2, beta=2.0)
    result, gate = function.gradient([x, w]), np.tanh(2 * x @ w)
    np.testing.assert_allclose(result.outputs["Y"], (1 - x / 2) * gate)
    inner = 2 * (1 - x / 2) * (1 - gate**2)
    np.testing.assert_allclose(result.gradients["X"], inner @ w.T - gate / 2)
    np.testing.assert_allclose(result.gradients["W"], x.T @ inner, atol=1e-12)
    assert function.plan([x, w]).cost.flops > 2 * 3 * 4 * 4


def test_half_precision_is_rounded_once():
    x = np.array([300.0, 1e-4], np.float16)
    result = called(composite("Again(X) -> Y", lambda x: x * x / x)).gradient([x])
    assert result.outputs["Y"].tobytes() == x.tobytes()
    assert result.gradients["X"].tobytes() == np.ones(2, np.float16).tobytes()


def test_a_decomposition_gives_the_gradient_and_the_kernel_the_value():
    op = unlisted("Cubed(X) -> Y", lambda x: x**3 + 100, decomposition=lambda x: x * x * x, example=Sample([1.0]))
    result = called(op).gradient([np.array([2.0])])
    assert (result.outputs["Y"], result.gradients["X"]) == (108, 12)


def test_an_input_without_a_gradient_passes_none_on():
    op = composite("Weighted(X, W) -> Y", lambda x, w: x * w, no_gradient=["W"])
    graph = Graph({"x": 0}, [GraphNode(op, (0, 0), (1,), {}, Origin())], {"y": 1}, ("y",), 2)
    assert Function(graph).gradient([np.array([3.0])]).gradients["x"] == 3


def test_equal_steps_run_once():
    functions = [lambda x: (y := x @ x * 2) + y, lambda x: x @ x * 2 + x @ x * 2]
    once, twice = (called(composite("Doubled(X) -> Y", f)).plan([normal(8, 8)]).cost for f in functions)
    assert once == twice


def test_a_long_chain_needs_no_recursion():
    def counted(x):
        for _ in range(3000):
            x = x + 1
        return x

    assert called(composite("Counted(X) -> Y", counted)).run([np.zeros(1)])["Y"] == 3000


def test_errors_name_the_composite():
    picked = composite("Picked(X, at: int64) -> Y", lambda x, at: Node("Gather", x, at))
    with pytest.raises(OpError, match=r"^In Picked, Gather ") as refused:
        called(picked, 2).run([normal(2), np.array([0, 5])])
    assert refused.value.loc == ()
    with pytest.raises(KernelError, match=r"shape \[1\], but its rule says \[2\].*decomposition of Wrong"):
        called(composite("Wrong(X) -> Y", lambda x: Node("ReduceSum", x))).run([normal(2)])


def test_parameters_count_once_however_the_parts_pass_them_on():
    op = composite("Sloped(X, A) -> Y", lambda x, a: Node("PRelu", x, Node("Abs", a)), params=["A"])
    assert called(op, 2).plan([normal(4, 3), normal(3)]).cost.params_bytes == 12

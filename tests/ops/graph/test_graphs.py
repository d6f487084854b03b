"""What a graph means: names, order, gradients, Jacobians, shapes that depend on data, and its errors."""

import dataclasses
import re
import sys

import numpy as np
import pytest

from ops import GO, I, Node, O, OpError, Spec
from ops.core.declare import unlisted_pointwise
from ops.core.errors import KernelError, LimitError
from ops.core.registry import find
from ops.graph.graph import graph_of_op
from ops.graph.wanted import Wanted
from ops.inprocess import Function
from ops.runtime.budget import Budget
from tests.ops.graph.building import GRADIENT, graph, normal, plan_of

X = np.array([0.5, -1.0, 2.0])


def test_a_value_used_twice_sums_its_gradients_and_an_unused_input_gets_zeros():
    nodes = [("Sinh", "x", "h"), ("Mul", "h x", "p"), ("Add", "p h", "y")]
    gradients = Function(graph("x unused", nodes, "y")).gradient([X, X[:2]]).gradients
    np.testing.assert_allclose(gradients["x"], np.cosh(X) * X + np.sinh(X) + np.cosh(X))
    np.testing.assert_array_equal(gradients["unused"], np.zeros(2), strict=True)


def test_outputs_left_out_of_the_given_gradients_contribute_nothing():
    function = Function(graph("x", [("Sinh", "x", "a"), ("Cos", "x", "b")], "a b"))
    np.testing.assert_allclose(function.gradient([X]).gradients["x"], np.cosh(X) - np.sin(X))
    np.testing.assert_allclose(function.gradient([X], {"b": X}).gradients["x"], -X * np.sin(X))


def test_the_backward_pass_is_pruned_to_what_is_asked_for():
    nodes = [("CosGradient", "a a", "slope"), ("Mul", "slope b", "y")]
    function = Function(graph("a b", nodes, "y"))
    np.testing.assert_allclose(function.gradient([X, X], wrt=["b"]).gradients["b"], -X * np.sin(X))
    np.testing.assert_allclose(function.gradient([X, X], wrt=["a"]).gradients["a"], -X * (np.sin(X) + X * np.cos(X)))
    product, inputs = graph("a b", [("Mul", "a b", "y")], "y"), {"a": X, "b": X}
    assert plan_of(product, inputs, GRADIENT._replace(wrt=("a",))).cost.flops == 2 * X.size


@pytest.mark.parametrize("size", [3, 100_000])
def test_a_rewritten_name_acts_as_a_fresh_one(size):
    x = normal(size)
    fresh = [("Sinh", "x", "a"), ("Relu", "a", "b"), ("Mul", "b b", "c"), ("Cos", "c", "y")]
    reused = [("Sinh", "x", "x"), ("Relu", "x", "x"), ("Mul", "x x", "x"), ("Cos", "x", "x")]
    expected = Function(graph("x", fresh, "y")).gradient([x])
    result = Function(graph("x", reused, "x")).gradient([x], wrt=["x"])
    np.testing.assert_array_equal(result.outputs["x"], expected.outputs["y"])
    np.testing.assert_array_equal(result.gradients["x"], expected.gradients["x"])


def test_nodes_may_come_in_any_order():
    nodes = [("Add", "a b", "y"), ("Cos", "a", "b"), ("Sinh", "x", "a")]
    np.testing.assert_allclose(Function(graph("x", nodes, "y")).run([X])["y"], np.sinh(X) + np.cos(np.sinh(X)))


@pytest.mark.parametrize(
    ("nodes", "code", "loc"),
    [
        ([("Cos", "x", "a"), ("Sinhh", "a", "y")], "unknown_op", (1, "op")),
        ([("Cos", "x", "a"), ("Add", "a z", "y")], "unknown_name", (1, "inputs", 1)),
        ([("Cos", "b", "y"), ("Add", "x b", "a"), ("Cos", "a", "b")], "cycle", (2,)),
        ([("Add", "x y", "y")], "cycle", (0,)),
        ([("Cos", "a", "y"), ("Cos", "x", "a"), ("Sinh", "x", "a")], "ambiguous_name", (0, "inputs", 0)),
        ([("Concat", "x x", "a", {"axis": 0}), ("Add", "x a", "y")], "shape_mismatch", (1, "inputs", 1)),
        ([("Cos", "x", "a"), ("Cos", "a", "y z")], "arity", (1, "outputs")),
        ([("Split", "x", "y y", {"num_outputs": 2})], "duplicate_name", (0, "outputs")),
        ([("Cast", "x", "i", {"to": "int64"}), ("Div", "i i", "y")], None, (1, "inputs", 1)),
        ([("Size", "x", "i"), ("Gather", "x i", "y")], "index_out_of_range", (1, "inputs", 1)),
    ],
)
def test_an_error_names_its_node_once(nodes, code, loc):
    for _ in range(2):
        with pytest.raises(OpError) as raised:
            Function(graph("x", nodes, "y")).run([X])
        assert raised.value.code == code or code is None
        assert raised.value.loc == ("nodes", *loc)
        assert raised.value.detail.startswith(f"Node {loc[0]}: ")
        assert raised.value.detail.count("Node ") == 1


def test_gradients_of_half_precision_are_rounded_once():
    nodes = [("Identity", "x", "y")] + [("Add", "y x", "y")] * 2100
    gradient = Function(graph("x", nodes, "y")).gradient([np.float16([0])]).gradients["x"]
    np.testing.assert_array_equal(gradient, np.float16([2101]), strict=True)


@pytest.mark.parametrize(
    ("name", "x", "dy", "expected"),
    [
        ("Exp", [12.0], [2.0**-10], [np.exp(12) / 1024]),  # The output overflows.
        ("Exp", [-20.0], [2.0**15], [np.exp(-20) * 2**15]),  # It underflows.
        ("Softmax", [0.0, -10.0], [1024.0, 0.0], np.array([256, -256]) / np.cosh(5) ** 2),  # It rounds to 1.
    ],
)
def test_a_gradient_never_reads_an_output_that_was_rounded_to_half_precision(name, x, dy, expected):
    function = Function(graph("x", [(name, "x", "y")], "y"))
    gradient = function.gradient([np.float16(x)], {"y": np.float16(dy)}).gradients["x"]
    np.testing.assert_allclose(gradient, expected, 2e-3)


@pytest.mark.parametrize(
    ("maker", "words"),
    [
        (Node("Mul", GO(0)), "Mul needs the input B"),
        (Node("Neg", GO(0), 2.0), "Neg takes 1 input"),
        (Node("Mul", GO(0), None), "Mul needs the input B"),
        (Node("Neg", GO(0), alpha=1), "Neg has no attribute 'alpha'"),
        (Node("Mul", GO(0), I(1)), "The call has no I(1)"),
        (Node("Mul", GO(1), O(0)), "The call has no GO(1)"),
        ([Node("Neg", GO(0)).output(1)], "Neg has no output 1"),
    ],
)
def test_a_miswired_gradient_maker_is_blamed(maker, words):
    op = dataclasses.replace(find("Sinh"), gradient=maker)
    with pytest.raises(KernelError, match=f"{re.escape(words)}.* gradient maker of Sinh"):
        Function(graph_of_op(op, [True], {})).gradient([X])


def test_the_jacobian_has_the_outputs_shape_and_then_the_inputs():
    a, b = normal(2, 3, dtype=float), X
    function = Function(graph("a b unused", [("Mul", "a b", "p"), ("Sinh", "p", "y")], "y"))
    result = function.gradient([a, b, X[:2]], jacobian=True)
    np.testing.assert_allclose(result.outputs["y"], np.sinh(a * b))
    slope = np.cosh(a * b)
    np.testing.assert_allclose(result.gradients["a"], np.diag((slope * b).ravel()).reshape(2, 3, 2, 3))
    np.testing.assert_allclose(result.gradients["b"], (slope * a)[:, :, None] * np.eye(3))
    np.testing.assert_array_equal(result.gradients["unused"], np.zeros((2, 3, 2)), strict=True)


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 2)])
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_the_jacobian_of_the_identity(shape, dtype):
    x = np.ones(shape, dtype)
    for identity in (graph("x", [], "x"), graph_of_op(find("Identity"), [True], {})):
        (jacobian,) = Function(identity).gradient([x], jacobian=True).gradients.values()
        np.testing.assert_array_equal(jacobian, np.eye(x.size, dtype=dtype).reshape(shape + shape), strict=True)


def calls_made(job):
    """The code of each Python function that `job` calls: a measure of time that does not depend on the machine."""
    called = []
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code))
    try:
        job()
    finally:
        sys.setprofile(None)
    return called


def test_a_jacobian_finds_each_value_and_each_slope_once():
    sizes = []

    def counting(function):
        def kernel(*blocks, out):
            sizes.append(out.size)
            out[...] = function(*blocks)

        return kernel

    slope = unlisted_pointwise("Slope(X, dY) -> dX", counting(lambda x, dy: -dy * np.sin(x)))
    cosine = unlisted_pointwise("Cosine(X) -> Y", counting(np.cos), gradient=Node(slope, I(0), GO(0)))
    (jacobian,) = Function(graph_of_op(cosine, [True], {})).gradient([X], jacobian=True).gradients.values()
    np.testing.assert_allclose(jacobian.reshape(X.size, -1), np.diag(-np.sin(X).ravel()))
    assert sizes == [X.size, X.size]


def test_a_jacobian_counts_against_the_limits():
    cosine, x = graph("x", [("Cos", "x", "y")], "y"), normal(4000)
    for budget, code in ((Budget(max_memory=60_000_000), "memory_limit"), (Budget(max_work=10**9), "work_limit")):
        Function(cosine, budget).gradient([x])
        with pytest.raises(LimitError) as raised:
            Function(cosine, budget).gradient([x], jacobian=True)
        assert raised.value.code == code


def test_a_jacobian_needs_one_output_and_no_given_gradient():
    function = Function(graph("x", [("Sinh", "x", "a"), ("Cos", "x", "b")], "a b"))
    with pytest.raises(OpError, match="exactly one output"):
        function.gradient([X], jacobian=True)
    with pytest.raises(OpError, match="not both"):
        function.gradient([X], {"a": X}, jacobian=True)


POSITIVE = [("Relu", "x", "r"), ("Cast", "r", "keep", {"to": "bool"}), ("Compress", "x keep", "c"), ("Mul", "c c", "y")]


def test_shapes_that_depend_on_data_follow_each_calls_data():
    function = Function(graph("x", POSITIVE, "y"))
    for x in (X, -X, -np.abs(X)):
        result = function.gradient([x])
        np.testing.assert_array_equal(result.outputs["y"], x[x > 0] ** 2)
        np.testing.assert_array_equal(result.gradients["x"], 2 * np.maximum(x, 0))


def test_a_plan_needs_data_only_where_it_decides_a_shape():
    spec = Spec(X.dtype, (2, 3))
    nodes = [("Transpose", "x", "t"), ("Shape", "t", "s"), ("Reshape", "x s", "y")]
    assert Function(graph("x", nodes, "y")).plan([spec]).results == (Spec(X.dtype, (3, 2)),)
    with pytest.raises(OpError, match="'x' decides a shape"):
        Function(graph("x", POSITIVE, "y")).plan([spec])


def test_what_is_computed_to_find_a_shape_is_held_to_the_limits():
    nodes = [("Expand", "x s", "wide"), ("Cos", "wide", "c"), ("NonZero", "c", "y")]
    with pytest.raises(LimitError, match="OPSERVE_MAX_MEMORY"):
        Function(graph("x s", nodes, "y"), Budget(max_memory=1 << 20)).run([X, np.array([1 << 40, 3])])


def test_inner_values_can_be_asked_for_and_differentiated_by():
    chain = graph("x", [("Sinh", "x", "h"), ("Cos", "h", "y")], "y")
    plan = plan_of(chain, {"x": X}, Wanted(("y", "h"), True, ("h", "x")), {"y": X})
    by_h = -X * np.sin(np.sinh(X))
    np.testing.assert_allclose(plan.run([X, X]), [np.cos(np.sinh(X)), np.sinh(X), by_h, by_h * np.cosh(X)])


def test_ten_thousand_nodes_in_a_chain():
    factor = np.array(1.0001)
    result = Function(graph("x k", [("Mul", "x k", "x")] * 10_000, "x")).gradient([X, factor])
    np.testing.assert_allclose(result.outputs["x"], X * factor**10_000)
    np.testing.assert_allclose(result.gradients["k"], X.sum() * 10_000 * factor**9_999)


@pytest.mark.parametrize(
    "unit",
    [
        [("Tanh", "x", "x")],
        [("Transpose", "x", "x")],
        [("Shape", "x", "s"), ("Reshape", "x s", "x")],
        [("Cos", "x", "c"), ("NonZero", "c", "i"), ("Add", "x c", "x")],
    ],
    ids=lambda unit: unit[0][0],
)
def test_the_work_of_planning_and_running_is_linear(unit):
    short, long = (
        len(calls_made(lambda count=count: Function(graph("x", unit * count, "x")).gradient([X])))
        for count in (50, 400)
    )
    assert long < 8.5 * short

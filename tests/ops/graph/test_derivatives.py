"""Tangents, stacks, Jacobians and Hessians of graphs, against central differences and closed forms."""

import dataclasses
import tracemalloc

import numpy as np
import pytest

from ops import GO, I, Node, OpError, Spec
from ops.core.declare import unlisted
from ops.core.errors import LimitError
from ops.graph.graph import graph_of_op
from ops.graph.wanted import Wanted
from ops.inprocess import Function
from ops.runtime.budget import Budget
from tests.ops.graph.building import graph, normal, plan_of

NETWORK = graph(
    "x w b v",
    [
        ("Gemm", "x w b", "z"),
        ("Exp", "z", "e"),
        ("Mul", "e z", "h"),
        ("MatMul", "h v", "u"),
        ("Mul", "u u", "y"),
    ],
    "y",
)


def inputs(samples=3, features=2, width=4, outputs=5):
    shapes = {"x": (samples, features), "w": (features, width), "b": (width,), "v": (width, outputs)}
    return {name: normal(*shape, dtype=float) / np.sqrt(2 * shape[0] + 2) for name, shape in shapes.items()}


def differences(function, given, name):
    """The Jacobian of a function of the inputs."""
    columns = []
    for direction in np.eye(given[name].size).reshape(-1, *given[name].shape) * 1e-6:
        ahead, behind = (function(given | {name: given[name] + sign * direction}) for sign in (1, -1))
        columns.append((ahead - behind) / 2e-6)
    return np.stack(columns, -1).reshape(columns[0].shape + given[name].shape)


def value(given):
    z = given["x"] @ given["w"] + given["b"]
    return (np.exp(z) * z @ given["v"]) ** 2


def hessian(given, a, b, seeds=None):
    return differences(lambda at: Function(NETWORK).gradient(at, seeds).gradients[a], given, b)


def close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-7)


def test_tangents_of_outputs_and_of_gradients():
    given, seeds = inputs(), {"y": normal(3, 5, dtype=float)}
    tangents = {name: normal(*given[name].shape, dtype=float, seed=1) for name in "xb"}
    result = Function(NETWORK).gradient(given, seeds, tangents=tangents)
    close(result.tangents["y"], sum(np.tensordot(differences(value, given, k), t, t.ndim) for k, t in tangents.items()))
    for name in given:
        expected = sum(np.tensordot(hessian(given, name, k, seeds), t, t.ndim) for k, t in tangents.items())
        close(result.gradient_tangents[name], expected)
    assert Function(NETWORK).jvp(given, tangents).tangents["y"].tolist() == result.tangents["y"].tolist()


@pytest.mark.parametrize("count", [0, 1, 4])
def test_a_stack_equals_one_at_a_time(count):
    given, function = inputs(), Function(NETWORK)
    directions, seeds = normal(count, 2, 4, dtype=float), normal(count, 3, 5, dtype=float)
    forward = function.gradient(given, tangents={"w": directions}, stacked=True)
    backward = function.gradient(given, {"y": seeds}, ["x"], stacked=True, hessian="diagonal")
    assert (forward.gradients["v"].shape, forward.gradient_tangents["v"].shape) == ((4, 5), (count, 4, 5))
    for k in range(count):
        one = function.gradient(given, tangents={"w": directions[k]})
        close(forward.tangents["y"][k], one.tangents["y"])
        close(forward.gradient_tangents["v"][k], one.gradient_tangents["v"])
        one = function.gradient(given, {"y": seeds[k]}, hessian="diagonal")
        close(backward.gradients["x"][k], one.gradients["x"])
        close(backward.hessians["x"][k], one.hessians["x"])


@pytest.mark.parametrize("wrt", ["x", "w", "b", "v", "xb", "xwbv"])
def test_jacobians_in_either_mode(wrt):
    given = inputs()
    for name, jacobian in Function(NETWORK).gradient(given, wrt=list(wrt), jacobian=True).gradients.items():
        close(jacobian, differences(value, given, name))


def test_hessians_whole_and_in_part():
    given, function, seeds = inputs(), Function(NETWORK), {"y": normal(3, 5, dtype=float)}
    full, diagonal, trace = (
        function.gradient(given, seeds, ["x", "b", "v"], hessian=kind).hessians
        for kind in ("full", "diagonal", "trace")
    )
    assert list(full) == [f"{a},{b}" for a in "xbv" for b in "xbv"]
    for name, block in full.items():
        close(block, hessian(given, *name.split(","), seeds))
    for name in "xbv":
        expected = np.diag(full[f"{name},{name}"].reshape(given[name].size, -1))
        close(diagonal[name], expected.reshape(given[name].shape))
        close(trace[name], expected.sum())


@pytest.mark.parametrize(("samples", "features", "outputs"), [(3, 2, 5), (3, 5, 2), (1, 2, 2)])
def test_per_sample_gives_the_blocks_on_the_diagonal(samples, features, outputs):
    given, function = inputs(samples, features, outputs=outputs), Function(NETWORK)
    asked = {"wrt": ["x"], "per_sample": True}
    jacobian = function.gradient(given, jacobian=True, **asked).gradients["x"]
    close(jacobian, np.einsum("nonx->nox", differences(value, given, "x")))
    blocks = np.einsum("nanb->nab", hessian(given, "x", "x"))
    for kind, subscripts in {"full": "nab->nab", "diagonal": "naa->na", "trace": "naa->n"}.items():
        close(function.gradient(given, hessian=kind, **asked).hessians["x"], np.einsum(subscripts, blocks))


def test_samples_are_followed_through_reshapes_and_transposes():
    nodes = [
        ("Transpose", "x", "t", {"perm": [1, 0, 2]}),
        ("Reshape", "t flat", "rows"),
        ("MatMul", "rows w", "z"),
        ("Exp", "z", "e"),
        ("Reshape", "e deep", "d"),
        ("ReduceSum", "d first", "s", {"keepdims": False}),
        ("Mul", "s s", "y"),
    ]
    function = Function(graph("x w flat deep first", nodes, "y"))
    given = {"x": normal(3, 2, 4, dtype=float) / 3, "w": normal(4, 5, dtype=float) / 3}
    given |= {"flat": np.array([6, 4]), "deep": np.array([2, 3, 5]), "first": np.array([0])}
    whole = differences(lambda at: function.gradient(at).gradients["x"], given, "x")
    laplacians = function.gradient(given, wrt=["x"], hessian="trace", per_sample=True).hessians["x"]
    close(laplacians, np.einsum("nabnab->n", whole))
    with pytest.raises(OpError, match="Node 5: ReduceSum mixes the samples"):
        function.gradient(
            given | {"deep": np.array([3, 2, 5]), "first": np.array([1])}, wrt=["x"], jacobian=True, per_sample=True
        )


@pytest.mark.parametrize(
    ("nodes", "told"),
    [
        ([("Transpose", "x", "t"), ("Exp", "t", "y")], "Node 0: Transpose moves the samples"),
        ([("Transpose", "x", "t"), ("Add", "t x", "y")], "Node 1: Add mixes"),
        ([("MatMul", "x x", "y")], "Node 0: MatMul mixes"),
        ([("ReduceMean", "x", "m"), ("Sub", "x m", "y")], "Node 0: ReduceMean mixes"),
        ([("ReduceSum", "x", "y")], r"samples of the output 'y' along axis 0 of 'x'"),
    ],
)
def test_per_sample_is_refused_where_samples_meet(nodes, told):
    with pytest.raises(OpError, match=told):
        Function(graph("x", nodes, "y")).gradient([normal(3, 3)], jacobian=True, per_sample=True)


def test_nothing_passes_a_stopped_value_in_any_mode():
    function = Function(graph("x", [("Exp", "x", "e"), ("Mul", "x x", "s"), ("Mul", "e s", "y")], "y"))
    x = normal(4, dtype=float)
    result = function.gradient([x], tangents={"x": np.ones(4)}, hessian="diagonal", stop_gradients=["e"])
    for found in (result.gradients["x"], result.tangents["y"]):
        close(found, 2 * x * np.exp(x))
    for found in (result.hessians["x"], result.gradient_tangents["x"]):
        close(found, 2 * np.exp(x))
    assert not function.gradient([x], stop_gradients=["x"]).gradients["x"].any()


def test_an_inner_value_moves_apart_from_what_made_it():
    function, x = Function(graph("x", [("Exp", "x", "h"), ("Mul", "h h", "y")], "y")), np.array(0.5)
    blocks = function.gradient([x], wrt=["x", "h"], hessian="full").hessians
    expected = {"x,x": 4 * np.exp(2 * x), "x,h": 2 * np.exp(x), "h,x": 2 * np.exp(x), "h,h": 2}
    assert blocks == pytest.approx(expected)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_every_result_has_its_inputs_dtype(dtype):
    given, function = {name: x.astype(dtype) for name, x in inputs().items()}, Function(NETWORK)
    wide = {name: x.astype(float) for name, x in given.items()}
    for asked in ({"jacobian": True}, {"hessian": "full"}, {"hessian": "trace"}, {}):
        narrow, exact = (
            function.gradient(at, wrt=["x"], tangents=None if asked else {"x": at["x"]}, **asked)
            for at in (given, wide)
        )
        for found, expected in zip(narrow, exact, strict=True):
            for name, array in found.items():
                assert array.dtype == dtype
                np.testing.assert_allclose(array, expected[name], atol=0.01 * np.abs(expected[name]).max())


X = normal(3, 2, dtype=float)


@pytest.mark.parametrize(
    ("asked", "code", "loc"),
    [
        ({"tangents": {"x": X.T}}, "shape_mismatch", ("tangents", "x")),
        ({"tangents": {"x": X.astype(np.float32)}}, "dtype_mismatch", ("tangents", "x")),
        ({"tangents": {"q": X}}, "unknown_name", ("tangents", "q")),
        ({"tangents": {"x": X, 0: X}}, "duplicate_name", ("tangents", 0)),
        ({"tangents": {"x": X}, "stacked": True}, "shape_mismatch", ("tangents", "x")),
        ({"tangents": {"x": X[None], "b": np.ones((2, 4))}, "stacked": True}, "shape_mismatch", ("tangents", "b")),
        ({"tangents": {"x": X}, "jacobian": True}, "invalid_request", ("jacobian",)),
        ({"hessian": "full", "jacobian": True}, "invalid_request", ("jacobian",)),
        ({"hessian": "upper"}, "invalid_request", ("hessian",)),
        ({"stacked": True}, "invalid_request", ("stacked",)),
        ({"per_sample": True}, "invalid_request", ("per_sample",)),
        ({"per_sample": True, "jacobian": True}, "shape_mismatch", ("per_sample",)),
        ({"stop_gradients": ["q"]}, "unknown_name", ("stop_gradients", 0)),
    ],
)
def test_a_wrong_request_is_told_where(asked, code, loc):
    with pytest.raises(OpError) as refused:
        Function(NETWORK).gradient(inputs(), **asked)
    assert (refused.value.code, refused.value.loc) == (code, loc)


def test_an_integer_takes_no_tangent():
    with pytest.raises(OpError, match="'x': it is int64, not a float"):
        Function(graph("x", [("Cast", "x", "y", {"to": "float32"})], "y")).jvp([np.arange(2)], {"x": np.arange(2)})


def test_an_op_with_only_an_opaque_gradient_has_jacobians_but_no_tangents():
    back = unlisted("Back(X, dY) -> dX", lambda x, dy: 2 * x * dy.sum(0))
    op = unlisted(
        "Twice(X) -> Y",
        lambda x: np.stack([x * x] * 2),
        shape=lambda x: (2, *x.shape),
        gradient=Node(back, I(0), GO(0)),
    )
    function, x = Function(graph_of_op(op, [True], {})), np.array([1.0, 3.0])
    close(function.gradient([x], jacobian=True).gradients["X"], np.stack([np.diag(2 * x)] * 2))
    with pytest.raises(OpError, match=r"Back has no gradient\. So Twice takes no tangents"):
        function.jvp([x], {0: x})
    for kind in ("full", "trace"):
        with pytest.raises(OpError, match="Back has no gradient"):
            function.gradient([x], hessian=kind)
    with pytest.raises(OpError, match="Twice does not declare"):
        function.gradient([x], jacobian=True, per_sample=True)


def specs(**sizes):
    return {name: Spec(x.dtype, x.shape) for name, x in inputs(**sizes).items()}


def priced(sizes, **asked):
    return plan_of(NETWORK, specs(**sizes), Wanted(None, True, ("x",), **asked))


def test_a_jacobian_takes_the_cheaper_mode():
    for features, outputs in ((2, 2000), (2000, 2)):
        sizes = {"samples": 1, "features": features, "width": 64, "outputs": outputs}
        assert priced(sizes, jacobian=True).cost.flops < 4 * priced(sizes).cost.flops


@pytest.mark.parametrize("asked", [{"jacobian": True}, {"hessian": "full"}, {"hessian": "trace"}])
def test_per_sample_is_linear_in_the_samples(asked):
    few, many = (priced({"samples": count}, per_sample=True, **asked) for count in (1000, 10_000))
    assert many.cost.flops < 11 * few.cost.flops
    assert many.memory < 11 * few.memory


def test_a_diagonal_never_holds_the_hessian():
    assert priced({"samples": 1, "features": 20_000}, hessian="diagonal").memory < 20_000**2 * 8 // 100


@pytest.mark.parametrize("asked", [{"jacobian": True}, {"hessian": "full"}, {"hessian": "diagonal"}])
def test_chunks_shrink_to_fit_the_memory_limit(asked):
    given, limit = inputs(samples=7, features=13, width=900, outputs=17), 2_500_000
    expected = Function(NETWORK).gradient(given, wrt=["x"], **asked)
    assert plan_of(NETWORK, given, Wanted(None, True, ("x",), **asked)).memory > limit
    function = Function(NETWORK, Budget(max_memory=limit))
    function.gradient(given, wrt=["x"], **asked)
    tracemalloc.start()
    found = function.gradient(given, wrt=["x"], **asked)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < limit
    close((found.hessians or found.gradients)["x"], (expected.hessians or expected.gradients)["x"])
    with pytest.raises(LimitError, match="OPSERVE_MAX_MEMORY"):
        Function(NETWORK, Budget(max_memory=50_000)).gradient(given, wrt=["x"], **asked)


def test_planning_is_held_to_the_memory_limit():
    names = [f"x{k}" for k in range(60)]
    nodes = [("Sum", " ".join(names), "y"), *[("Mul", "y y", "y")] * 20]
    function, given = Function(graph(" ".join(names), nodes, "y"), Budget(max_memory=1 << 20)), [np.zeros(())] * 60
    function.gradient(given)
    with pytest.raises(LimitError, match="OPSERVE_MAX_MEMORY"):
        function.gradient(given, hessian="full")
    with pytest.raises(OpError, match="a block for each pair of wrt"):
        function.gradient(given, wrt=names * 2, hessian="full")


def test_a_hessian_of_few_inputs_carries_no_tangent_backward():
    sizes = {"samples": 1, "features": 6, "width": 200, "outputs": 200}
    assert priced(sizes, hessian="full").cost.flops < (2 + 1.5 * 6) * 2 * 200 * 200
    given = inputs(**sizes)
    close(Function(NETWORK).gradient(given, wrt=["x"], hessian="full").hessians["x"], hessian(given, "x", "x"))


def test_an_opaque_elementwise_op_has_tangents_but_no_second_derivative():
    def opaque(signature, kernel, **options):
        return dataclasses.replace(unlisted(signature, kernel, **options), elementwise=True, is_formula=True)

    back = opaque("Back(X, dY) -> dX", lambda x, dy, *, out: np.copyto(out, dy * np.cos(x)))
    op = opaque("Wave(X) -> Y", lambda x, *, out: np.sin(x, out=out), gradient=Node(back, I(0), GO(0)))
    function, x, stack = Function(graph_of_op(op, [True], {})), normal(3, dtype=float), normal(2, 3, dtype=float)
    close(function.jvp([x], {0: stack}, stacked=True).tangents["Y"], stack * np.cos(x))
    close(function.jvp([x], {0: x}).tangents["Y"], x * np.cos(x))
    for asked in ({"hessian": "full"}, {"hessian": "diagonal"}, {"tangents": {0: x}}):
        with pytest.raises(OpError, match="Back has no gradient"):
            function.gradient([x], **asked)


@pytest.mark.parametrize("outputs", [2, 4], ids=["reverse", "forward"])
def test_an_infinite_slope_stays_in_its_own_column(outputs):
    function = Function(graph("x w", [("Sqrt", "x", "s"), ("MatMul", "s w", "y")], "y"))
    given = [np.array([0.0, 1.0, 4.0]), np.eye(3, outputs)]
    expected = np.diag([np.inf, 0.5, 0.25, 0])[:outputs, :3]
    assert function.gradient(given, wrt=["x"], jacobian=True).gradients["x"].tolist() == expected.tolist()

"""How a graph runs: fusion, buffer reuse, memory, the cache of plans, threads and stopping."""

import functools
import gc
import subprocess
import sys
import time
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest

from ops.core.declare import unlisted_pointwise
from ops.core.errors import LimitError
from ops.formula.compiling import compiling
from ops.formula.loop import BLOCK
from ops.graph import plan as planning
from ops.graph.graph import graph_of_op
from ops.inprocess import Function
from ops.runtime import threads
from ops.runtime.budget import AbandonedError, Budget, current_budget
from ops.runtime.cache import BoundedCache
from tests.ops.graph.building import GRADIENT, UNOPTIMISED, VALUE, graph, normal, plan_of

CHAIN = [(op, "x", "x") for op in ("Sinh", "Cos", "Relu", "Log1p", "Tanh")]
LARGE = 1 << 20


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setattr(threads, "_count", 1)


def constant(name, numbers):
    return ("Constant", "", name, {"value": np.array(numbers)})


@compiling("never")
def traced(job):
    """The bytes that are still held after the job, and the most that were."""
    gc.collect()
    tracemalloc.start()
    try:
        _result = job()
        gc.collect()
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


def test_a_chain_and_its_gradient_run_as_one_pass_that_holds_only_its_results():
    x, seed = normal(4 * LARGE), normal(4 * LARGE, seed=1)
    plan = plan_of(graph("x", CHAIN, "x"), {"x": x}, GRADIENT, {"x": seed})
    assert len(plan.program) == 1
    assert traced(lambda: plan.run([x, seed]))[1] < 2.2 * x.nbytes


def test_a_chain_fuses_across_views_and_small_steps():
    nodes = [("Cos", "x", "x"), ("Sinh", "k", "k"), ("Mul", "x k", "x"), ("Transpose", "z", "z"), ("Add", "x z", "x")]
    inputs = {"x": normal(300, 300), "k": normal(300), "z": normal(300, 300, seed=1)}
    plan = plan_of(graph("x k z", nodes, "x"), inputs)
    assert len(plan.program) == 3
    expected = np.cos(inputs["x"]) * np.sinh(inputs["k"]) + inputs["z"].T
    np.testing.assert_allclose(plan.run([*inputs.values()])[0], expected, 1e-5, 1e-6)


def test_constants_and_arithmetic_on_shapes_are_folded():
    nodes = [("Shape", "x", "s"), constant("two", 2), ("Mul", "s two", "s"), ("Cast", "s", "k", {"to": "float32"})]
    plan = plan_of(graph("x", [*nodes, ("Add", "x k", "y")], "y"), {"x": normal(3)})
    assert len(plan.program) == 1
    np.testing.assert_array_equal(plan.run([normal(3)])[0], normal(3) + 6)


def test_a_folded_result_cannot_be_changed_for_the_next_caller():
    (shape,) = Function(graph("x", [("Shape", "x", "s")], "s")).run([normal(3)]).values()
    with pytest.raises(ValueError, match="read-only"):
        shape[0] = 4


def test_values_are_freed_after_their_last_use():
    x = normal(LARGE)
    plan = plan_of(graph("x", [("Concat", "x", "x", {"axis": 0}), ("Cos", "x", "x")] * 10, "x"), {"x": x})
    assert traced(lambda: plan.run([x]))[1] < 2.5 * x.nbytes
    assert plan.memory < 8 * x.nbytes


def test_an_input_is_overwritten_only_with_leave():
    function = Function(graph("x", [("Transpose", "x", "t"), ("Relu", "t", "y")], "y"))
    x = normal(400, 400)
    assert not np.shares_memory(function.run([x])["y"], x)
    np.testing.assert_array_equal(x, normal(400, 400))
    y = function.run([x], overwrite=True)["y"]
    assert np.shares_memory(y, x)
    np.testing.assert_array_equal(y, np.maximum(normal(400, 400), 0).T)


NEEDED_BUFFERS = {
    "an output": ([("Relu", "h", "y")], "h y"),
    "a later reader": ([("Relu", "h", "r"), ("Concat", "r h", "y", {"axis": 0})], "y"),
    "a later link": ([("Relu", "h", "r"), ("Sub", "r h", "y")], "r y"),
    "a view that is an output": ([("Transpose", "h", "t"), ("Relu", "h", "y")], "t y"),
    "the source of a view": ([("Transpose", "h", "t"), ("Relu", "t", "y")], "h y"),
    "a view of a view": ([("Flatten", "h", "f"), ("Transpose", "f", "t"), ("Relu", "h", "y")], "t y"),
    "a sibling view": ([("Identity", "h", "a"), ("Identity", "h", "b"), ("Relu", "a", "y")], "b y"),
    "a view in the same chain": ([("Transpose", "h", "t"), ("Add", "h t", "y")], "y"),
    "the backward pass": ([("Mul", "h h", "s"), ("Concat", "s s", "y", {"axis": 0})], "y"),
    "an attribute": ([constant("c", normal(400, 400)), ("Identity", "c", "i"), ("Add", "i h", "y")], "y"),
}


@pytest.mark.parametrize("wanted", [VALUE, GRADIENT], ids=["value", "gradient"])
@pytest.mark.parametrize("source", [("Concat", "x", "h", {"axis": 0}), ("Identity", "x", "h")], ids=["own", "given"])
@pytest.mark.parametrize("name", NEEDED_BUFFERS)
def test_a_buffer_that_is_still_needed_is_not_overwritten(name, source, wanted):
    nodes, outputs = NEEDED_BUFFERS[name]
    built, x = graph("x", [source, *nodes], outputs), normal(400, 400)
    expected = [y.copy() for y in plan_of(built, {"x": x}, wanted, optimisations=UNOPTIMISED).run([x])]
    plan = plan_of(built, {"x": x}, wanted)
    for results in (plan.run([x]), plan.run([x.copy()], overwrite=True)):
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_array_equal(result, wanted)
    np.testing.assert_array_equal(x, normal(400, 400))


def small_view_of_a_large_value(index):
    """A sliver that keeps all of `x` alive through a Split whose other part is read last."""
    return [
        ("Concat", "x", "big", {"axis": 0}),
        ("Split", "big sizes", "sliver rest"),
        ("Identity", "sliver", f"kept{index}"),
        ("Concat", "rest sliver", "x", {"axis": 0}),
    ]


@pytest.mark.parametrize(
    ("nodes", "outputs"),
    [
        (CHAIN * 8, "x"),
        ([("Cos", "x", "x"), ("Concat", "x", "x", {"axis": 0})] * 8, "x"),
        (
            [constant("sizes", [1, LARGE - 1]), *(node for k in range(8) for node in small_view_of_a_large_value(k))],
            " ".join(f"kept{index}" for index in range(8)),
        ),
    ],
    ids=["chain", "layers", "views"],
)
@pytest.mark.parametrize("wanted", [VALUE, GRADIENT], ids=["value", "gradient"])
def test_planned_memory_is_a_bound(nodes, outputs, wanted):
    x = normal(LARGE)
    plan = plan_of(graph("x", nodes, outputs), {"x": x}, wanted)
    assert traced(lambda: plan.run([x]))[1] <= plan.memory


def test_planned_memory_covers_the_copies_of_many_unaligned_inputs():
    x = np.frombuffer(bytes(16 * BLOCK + 1), np.float32, offset=1)
    inputs = {f"x{index}": x for index in range(100)}
    plan = plan_of(graph(" ".join(inputs), [("Sum", " ".join(inputs), "y")], "y"), inputs)
    assert traced(lambda: plan.run([*inputs.values()]))[1] <= plan.memory


def test_a_plan_is_reused_for_the_same_types_and_deciding_values():
    function = Function(graph("x s", [("Reshape", "x s", "y")], "y"))
    plan = function.plan([normal(6), np.array([2, 3])])
    assert function.plan([normal(6, seed=1), np.array([2, 3])]) is plan
    assert function.run([normal(6), np.array([3, 2])])["y"].shape == (3, 2)
    assert function.run([normal(6, dtype=float), np.array([2, 3])])["y"].dtype == float


@pytest.mark.parametrize(
    "nodes",
    [
        [("Reshape", "x s", "y")],
        [("Identity", "s", "t"), ("Reshape", "x t", "y")],
        [("NonZero", "x", "i"), ("Gather", "x i", "y")],
    ],
    ids=["keyed", "derived", "data"],
)
def test_no_request_data_lives_on(nodes):
    function, body = Function(graph("x s", nodes, "y")), np.ones(100, np.int64)
    function.gradient([body[1:2].view(float), body[:1]])
    watched = weakref.ref(body)
    del body
    assert watched() is None


@pytest.mark.parametrize(
    "nodes",
    [
        [*CHAIN * 4, ("Softmax", "x", "x")],
        [("Transpose", "x", "x"), ("Cos", "x", "x")] * 10,
        [("Shape", "x", "s"), ("Tile", "s s", "t"), ("CastLike", "t x", "t"), ("Add", "x t", "x")],
    ],
    ids=["chain", "layers", "constants"],
)
def test_cached_plans_stay_within_their_bound(nodes, monkeypatch):
    monkeypatch.setattr(planning, "plans", BoundedCache(400_000))
    function = Function(graph("x", nodes, "x"))
    inputs = [normal(size) for size in range(4000, 4030)]
    function.plan([normal(1)], differentiate=True)
    held, _ = traced(lambda: [len(function.plan([x], differentiate=True).results) for x in inputs])
    assert 10_000 < held < 400_000


@pytest.mark.parametrize("shape", [(LARGE + 3,), (1031, 1033)])
def test_threads_give_the_same_result(shape, monkeypatch):
    function = Function(graph("x k", [("Mul", "x k", "x"), *CHAIN], "x"))
    inputs = [normal(*shape).T, normal(shape[0])]
    alone = function.gradient(inputs)
    monkeypatch.setattr(threads, "_count", 3)
    for shared, expected in zip(function.gradient(inputs), alone, strict=True):
        np.testing.assert_equal(shared, expected)


FORKING = """
import os, threading
from ops.runtime.threads import share

def meet():
    barrier = threading.Barrier(2, timeout=20)
    share(lambda _: barrier.wait(), [], 2)

meet()
if child := os.fork():
    raise SystemExit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
meet()
"""


def test_a_forked_worker_has_threads_of_its_own():
    subprocess.run([sys.executable, "-c", FORKING], check=True, cwd=Path(threads.__file__).parents[1])


@pytest.fixture
def budget():
    token = current_budget.set(budget := Budget(started=time.monotonic()))
    yield budget
    current_budget.reset(token)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    ("field", "setting", "error"), [("abandoned", True, AbandonedError), ("max_seconds", 0, LimitError)]
)
def test_a_chain_stops_within_a_block_on_every_thread(budget, field, setting, error, count, monkeypatch):
    monkeypatch.setattr(threads, "_count", count)
    blocks, x = [], np.zeros(4 * LARGE, np.float32)

    def kernel(block, *, out):
        blocks.append(block)
        setattr(budget, field, setting)

    with pytest.raises(error):
        Function(graph_of_op(unlisted_pointwise("Slow(X) -> Y", kernel), [True], {})).run([x])
    assert 1 <= len(blocks) <= count


def test_planning_running_and_jacobians_all_stop(budget):
    cosine, inputs = graph("x", [("Cos", "x", "y")], "y"), {"x": normal(3)}
    plans = [plan_of(cosine, inputs, wanted) for wanted in (VALUE, GRADIENT._replace(jacobian=True))]
    budget.abandoned = True
    with pytest.raises(AbandonedError):
        plan_of(cosine, inputs)
    for plan in plans:
        with pytest.raises(AbandonedError):
            plan.run([normal(3)])


@pytest.mark.parametrize("when", ["never", "at once"])
@pytest.mark.parametrize("wanted", [VALUE, GRADIENT, GRADIENT._replace(wrt=("x",))], ids=["value", "all", "x"])
@pytest.mark.parametrize(
    "nodes",
    [
        [("Tanh", "x", "y")],
        [("Exp", "k", "e"), ("Mul", "x e", "h"), ("Gelu", "h", "y")],
        [("Floor", "x", "y")],
        [("Add", "x k", "y")],
        [("Neg", "x", "y")],
        [("Exp", "k", "y")],
    ],
    ids=["op", "scalar", "zeros", "ones", "folded", "unread"],
)
def test_an_elementwise_plan_for_a_new_shape_is_that_of_a_graph_seen_for_the_first_time(nodes, wanted, when):
    known = graph("x k", nodes, "y")
    for shape in [(3,), (2, 5), (7, 1, 9), (70, 3), (1,), (0, 2), (), (5000,), (2, 5)]:
        for x in (normal(*shape), normal(*shape[::-1]).T):
            inputs = {"x": x, "k": normal(seed=1)}
            plans = [planning.get_plan(g, wanted, inputs, {}, Budget()) for g in (known, graph("x k", nodes, "y"))]
            assert len({(plan.results, plan.cost) for plan in plans}) == 1
            assert plans[0].memory == pytest.approx(plans[1].memory, rel=0.1, abs=100)
            with compiling(when):
                actual, expected = ([(y.shape, y.tobytes()) for y in plan.run([*inputs.values()])] for plan in plans)
            assert actual == expected


@pytest.mark.parametrize(("name", "sign"), [("Add", 1), ("Sub", -1)])
def test_the_gradient_of_a_scalar_counts_the_elements_of_each_new_shape(name, sign):
    function = Function(graph("x k", [("Tanh", "x", "t"), (name, "t k", "y")], "y"))
    for size in (2, 3, 4, 50):
        assert function.gradient([normal(size), normal()]).gradients["k"] == sign * size


def test_a_long_chain_that_never_repeats_keeps_little_memory():
    steps = {"Sin": np.sin, "Cos": np.cos, "Tanh": np.tanh}
    chosen, x = np.random.default_rng(0).choice([*steps], 3000).tolist(), np.linspace(-1, 1, 5, dtype=np.float32)
    chain = graph("x", [(name, "x", "x") for name in chosen], "x")
    tracemalloc.start()
    try:
        plan = plan_of(chain, {"x": x})
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert kept < 20 << 20
    np.testing.assert_allclose(plan.run([x])[0], functools.reduce(lambda y, name: steps[name](y), chosen, x), 1e-5)

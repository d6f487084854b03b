"""A plan that runs often is recorded and replayed. Nobody can tell, except by the time and the memory that it takes."""

import functools
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from threadpoolctl import threadpool_limits

from ops.core.declare import unlisted
from ops.core.errors import OpError
from ops.formula.compiling import compiling, wait_for_compiler
from ops.graph import replaying
from ops.graph.graph import Graph, GraphNode, Origin
from ops.inprocess import Function
from ops.runtime import parallel, threads
from ops.runtime.acts import assign, copy_of, do, made
from ops.runtime.budget import AbandonedError, Budget, current_budget
from ops.runtime.layout import empty
from tests.ops.graph.building import GRADIENT, graph, normal, plan_of
from tests.ops.graph.test_random_graphs import KINKED, SMOOTH, graphs, inputs_and_seeds
from tests.ops.library.stored import model

PADDED, HALVING = {"pads": [1] * 4}, {"strides": [2, 2]}
POOL = ("MaxPool", {"kernel_shape": [3, 3], **HALVING, **PADDED})
PLANES = ("InstanceNormalization", {}, normal(32), normal(32))


def weights(*shape):
    return normal(*shape) / np.float32(np.prod(shape[1:]) ** 0.5)


NETWORKS = {
    "residual": (
        (2, 3, 70, 66),
        ("Conv", {"pads": [3] * 4, **HALVING}, weights(64, 3, 7, 7), normal(64)),
        POOL,
        ("Conv", PADDED, weights(64, 64, 3, 3)),
        ("Conv", PADDED | HALVING, weights(96, 64, 3, 3)),
        ("Conv", HALVING, weights(40, 96, 1, 1)),
    ),
    "depthwise": (
        (1, 16, 21, 19),
        ("Conv", {}, weights(200, 16, 1, 1)),
        ("Conv", {"group": 200, **PADDED, **HALVING}, weights(200, 1, 3, 3), normal(200)),
        ("Conv", {}, weights(200, 200, 1, 1)),
        ("Conv", {"group": 4}, weights(12, 50, 2, 3)),
        ("AveragePool", {"kernel_shape": [2, 2]}),
    ),
    "planar": (
        (1, 32, 41, 40),
        ("Conv", PADDED, weights(32, 32, 3, 3)),
        PLANES,
        ("Conv", {"group": 32, **PADDED}, weights(32, 1, 3, 3)),
        ("ConvTranspose", HALVING, weights(32, 5, 2, 2), normal(5)),
        ("Conv", {}, weights(2, 5, 3, 3)),
        POOL,
    ),
    "dense": ((5, 900), ("MatMul", {}, weights(900, 300)), ("Tanh", {}), ("Gemm", {}, weights(300, 70), normal(70))),
    "tall": ((3, 700, 48), ("MatMul", {}, weights(48, 64)), ("Softmax", {}), ("MatMul", {}, weights(64, 1))),
    "recurrent": ((40, 33, 7), ("LSTM", {}, weights(1, 256, 7), weights(1, 256, 64), normal(1, 512))),
}


@pytest.fixture(autouse=True)
def soon(monkeypatch):
    monkeypatch.setattr(replaying, "_SECONDS_PER_STEP", 0)


def bits(results):
    return [x.tobytes() for x in results]


def plainly(plan, feeds):
    with compiling("never"):
        return plan.run(feeds)


def warmed(plan, feeds):
    with compiling("at once"):
        for _ in range(5):
            plan.run(feeds)
    return plan


def allocated(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def replayed(plan, first, second):
    with compiling("at once"), np.errstate(all="ignore"):
        recorder, copies, results = plan.program.recorded(first)
        return recorder.tape(copies, results).play(second, on_rubbish=True)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_recorded_on_zeros_gives_the_same_bits_on_other_inputs(name, count, monkeypatch):
    monkeypatch.setattr(parallel, "WORK_PER_THREAD", 1000)
    monkeypatch.setattr(threads, "_count", count)
    shape, *layers = NETWORKS[name]
    function, x = model(*layers), normal(*shape)
    dy = normal(*function.plan([x]).results[0].shape)
    plan = plan_of(function.graph, {"x": x}, GRADIENT, {"y": dy})
    flat, spoilt, silent = x.copy(), x.copy(), dy.copy()
    flat[..., :9], spoilt.flat[5], silent[..., 0] = 1, np.inf, 0
    with threadpool_limits(1):
        for feeds in ([x, dy], [flat, dy], [spoilt, silent]):
            assert bits(replayed(plan, [0 * x, 0 * dy], feeds)) == bits(plan.run(feeds))


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(graphs(SMOOTH + KINKED), st.sampled_from([np.float16, np.float32, np.float64]))
def test_random_graphs_give_the_same_bits(built, dtype):
    inputs, seeds = inputs_and_seeds(built, dtype)
    plan, feeds = plan_of(built, inputs, GRADIENT, seeds), [*inputs.values(), *seeds.values()]
    assert bits(replayed(plan, [np.zeros_like(x) for x in feeds], feeds)) == bits(plainly(plan, feeds))


LAYERS = [("MatMul", "x w", "x"), ("Tanh", "x", "x")] * 4
SQUARES = {"x": normal(200, 200), "w": weights(200, 200)}


def deep_plan():
    return plan_of(graph("x w", LAYERS, "x"), SQUARES, GRADIENT)


def test_a_plan_that_runs_often_comes_to_allocate_only_its_results():
    plan, feeds = deep_plan(), [*SQUARES.values()]
    expected, size = bits(plainly(plan, feeds)), sum(spec.nbytes for spec in plan.results)
    assert allocated(lambda: plan.run(feeds)) > 2 * size
    for _ in range(100):
        assert bits(plan.run(feeds)) == expected
        wait_for_compiler()
    assert allocated(lambda: plan.run(feeds)) < 1.1 * size


def test_callers_at_the_same_time_get_their_own_results_and_keep_them():
    plan = warmed(deep_plan(), [*SQUARES.values()])
    requests = [[normal(200, 200, seed=k), SQUARES["w"]] for k in range(40)]
    with ThreadPoolExecutor(8) as callers:
        answers = list(callers.map(plan.run, requests))
    assert [*map(bits, answers)] == [bits(plainly(plan, feeds)) for feeds in requests]


def test_inputs_in_another_layout_give_what_they_always_gave():
    x, w = SQUARES.values()
    unaligned = np.frombuffer(b"-" + w.tobytes(), w.dtype, offset=1).reshape(w.shape)
    requests = [[x.T, w], [x, unaligned], [x[::-1], np.broadcast_to(w[0], w.shape)]]
    plan = deep_plan()
    before = [bits(plan.run(feeds)) for feeds in requests]
    warmed(plan, [x, w])
    assert [bits(plan.run(feeds)) for feeds in requests] == before


def test_a_replay_names_the_node_that_refuses_and_harms_no_later_request():
    inputs = SQUARES | {"i": np.array([3, 1])}
    plan, feeds = plan_of(graph("x w i", [*LAYERS, ("Gather", "x i", "x")], "x"), inputs), [*inputs.values()]
    expected = bits(plainly(warmed(plan, feeds), feeds))
    with pytest.raises(OpError, match=r"Node 8.*out of range"):
        plan.run([*feeds[:2], np.array([3, 200])])
    assert bits(plan.run(feeds)) == expected


def test_a_replay_stops_when_its_caller_has_gone():
    plan = warmed(deep_plan(), feeds := [*SQUARES.values()])
    token = current_budget.set(Budget(abandoned=True))
    try:
        with pytest.raises(AbandonedError):
            plan.run(feeds)
    finally:
        current_budget.reset(token)


def doubled_unheard(x):
    y = copy_of(x)
    y += x
    return y


@pytest.mark.parametrize(
    ("kernel", "options", "expected"),
    [
        (doubled_unheard, {"replays": True}, [16, 32]),
        (lambda x: x + x, {"replays": True}, [16, 32]),
        (lambda x: x[::-1] if x[0] < x[1] else x, {"view": True}, [2, 1]),
    ],
    ids=["a write that goes unheard", "an array that does", "a view that depends on the data"],
)
def test_a_kernel_that_cannot_be_recorded_still_gives_its_result(kernel, options, expected):
    plan = chain_of(kernel, np.zeros(2), **options)
    assert warmed(plan, [np.array([7.0, 3.0])]).run([np.array([1.0, 2.0])])[0].tolist() == expected


@pytest.mark.parametrize(("name", "shape"), [("Gather", (2,)), ("GatherND", (2, 1))])
def test_a_replay_checks_indices_that_pick_nothing(name, shape):
    inputs = SQUARES | {"e": normal(5, 0), "i": np.zeros(shape, np.int64)}
    plan, feeds = plan_of(graph("x w e i", [*LAYERS, (name, "e i", "y")], "x y"), inputs), [*inputs.values()]
    with pytest.raises(OpError, match=r"Node 8.*out of range"):
        warmed(plan, feeds).run([*feeds[:3], np.full(shape, 5)])


def chain_of(kernel, x, **options):
    """Four calls of the kernel, and a copy that makes a recording worth keeping."""
    ops = [
        *[unlisted("Odd(X) -> Y", kernel, **options)] * 4,
        unlisted("Copy(X) -> Y", lambda x: copy_of(x), replays=True),
    ]
    nodes = [GraphNode(op, (k,), (k + 1,), {}, Origin()) for k, op in enumerate(ops)]
    return Function(Graph({"x": 0}, nodes, {"y": 5}, ("y",), 6)).plan([x])


def test_a_result_whose_layout_depends_on_the_data():
    def doubled(x):
        return 2 * x if x.any() else np.broadcast_to(np.zeros(()), x.shape)

    plan = warmed(chain_of(doubled, np.zeros(2)), [np.zeros(2)])
    assert plan.run([np.array([1.0, 2.0])])[0].tolist() == [16, 32]


def test_threads_that_share_what_the_first_of_them_made(monkeypatch):
    monkeypatch.setattr(threads, "_count", 2)

    def doubled(x):
        @functools.cache
        def shared():
            do(time.sleep, 0.01)
            return made(np.add, x, x)

        y = empty(x.shape, x.dtype)
        parallel.for_each(lambda at: assign(y[at], shared()[at]), [slice(1), slice(1, 2)], 2)
        return y

    plan = chain_of(doubled, np.zeros(2), replays=True)
    assert replayed(plan, [np.zeros(2)], [np.array([1.0, 2.0])])[0].tolist() == [16, 32]

"""With --batch, each caller gets what it would get alone."""

import contextlib
import os
import signal

import msgspec
import numpy as np
import onnx
import psutil
import pytest
from numpy.testing import assert_allclose

from opserve.wire import read_tensor
from tests.calling import MSGPACK, client_of, connected, first_output, head, metric, packed, reply_on, tensor
from tests.serving import serving, wait_until

MODELS = {
    "dense": "(double[n, 4] x) => (double[n, 4] y) {h = MatMul(x, w) t = Tanh(h) y = MatMul(t, w)}",
    "wide": "(double[n, 4] x) => (double[n, 4] y) {h = MatMul(x, up) g = MatMul(h, big) y = MatMul(g, down)}",
    "fixed": "(double[2, 4] x) => (double[2, 4] y) {h = MatMul(x, w) y = Softmax<axis = 0>(h)}",
    "counts": "(double[n, 4] x) => (double[n, 4] y) {s = Size(x) n = Cast<to = 11>(s) h = Sin(x) y = Div(h, n)}",
    "pointwise": "(double[n, 4] x) => (double[n, 4] y) {y = Tanh(x)}",
    "convolves": """(float[n, 32, 16, 16] x) => (float[n, 32, 8, 8] y) {
        c = Conv<pads = [1, 1, 1, 1]>(x, filters) t = Tanh(c)
        y = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(t)
    }""",
    "picks": "(double[n, 4] x, int64[k] at) => (double[n, k] y) {y = Gather<axis = 1>(x, at)}",
    "shaped": "(double[n, 4] x, int64[2] to) => (double[a, b] y) {h = Sin(x) y = Reshape(h, to)}",
    "noisy": "(double[n, 4] x) => (double[n, 4] y) {r = RandomNormalLike(x) y = Mul(x, r)}",
    "branches": """(double[n, 4] x) => (double[n, 4] y) <double zero = {0}> {
        s = ReduceSum<keepdims = 0>(x) up_ = Greater(s, zero)
        y = If(up_) <then_branch = a () => (double[n, 4] u) {u = Sin(x)},
                     else_branch = b () => (double[n, 4] v) {v = Exp(x)}>
    }""",
    "loops": """(double[n, 4] x) => (double[n, 4] y) <int64 rounds = {40}, bool go = {1}> {
        y = Loop(rounds, go, x) <body = b (int64 i, bool on, double[n, 4] h) => (bool still, double[n, 4] next) {
            still = Identity(on) m = MatMul(h, w) t = Tanh(m) next = Add(t, x)
        }>
    }""",
}
SHAPES = {"w": (4, 4), "up": (4, 1500), "big": (1500, 1500), "down": (1500, 4)}
RNG = np.random.default_rng(0)
FILTERS = RNG.normal(size=(32, 32, 3, 3)) / 17


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, text in MODELS.items():
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> g {text}')
        for weight, shape in SHAPES.items():
            if f" {weight})" in text:
                model.graph.initializer.append(onnx.numpy_helper.from_array(RNG.normal(size=shape) / shape[0], weight))
        if "filters" in text:
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(FILTERS), "filters"))
        onnx.save(model, folder / f"{name}.onnx")
    return folder


@pytest.fixture(scope="module")
def batching(folder):
    with serving("--batch", models=folder) as server:
        yield server
        with client_of(server) as client:
            assert metric(client, "in_flight_bytes") == 0
        assert "Traceback" not in server.log


def points(count, rows=2):
    return list(RNG.normal(size=(count, rows, 4)))


def together(server, path, bodies, leaving=(), headers=MSGPACK):
    """Each body's reply alone; its reply when all wait at once; and how many of those came from a batch."""
    with client_of(server) as client, contextlib.ExitStack() as stack:
        before = metric(client, "batched_requests_total")
        alone = [client.post(path, content=body, headers=headers) for body in bodies]
        assert metric(client, "batched_requests_total") == before
        callers = [
            stack.enter_context(connected(server, b"GET /v1/models HTTP/1.1\r\nhost: localhost\r\n\r\n"))
            for _ in bodies
        ]
        for caller in callers:
            reply_on(caller)
        (worker,) = server.workers
        os.kill(worker, signal.SIGSTOP)
        try:
            wait_until(lambda: psutil.Process(worker).status() == psutil.STATUS_STOPPED)
            for k, (caller, body) in enumerate(zip(callers, bodies, strict=True)):
                caller.sendall(head(path, len(body), headers) + body)
                if k in leaving:
                    caller.close()
        finally:
            os.kill(worker, signal.SIGCONT)
        staying = [k for k in range(len(bodies)) if k not in leaving]
        replies = [reply_on(callers[k]) for k in staying]
        return [alone[k] for k in staying], replies, metric(client, "batched_requests_total") - before


def assert_alike(alone, replies, atol=1e-13):
    for expected, actual in zip(alone, replies, strict=True):
        assert actual.status_code == expected.status_code
        is_json = "json" in expected.headers["content-type"]
        expected, actual = (x.json() if is_json else msgspec.msgpack.decode(x.content) for x in (expected, actual))
        assert actual.keys() == expected.keys()
        for field, value in expected.items():
            if field not in ("outputs", "gradients", "tangents", "gradient_tangents", "hessians"):
                assert actual[field] == value
                continue
            for a, b in zip(actual[field], value, strict=True):
                assert (a["name"], a["shape"]) == (b["name"], b["shape"])
                a, b = (np.array(x["data"], float) if is_json else read_tensor(x) for x in (a, b))
                assert_allclose(a, b, 1e-10, atol, strict=True)


QUESTIONS = {
    "gradient": lambda x: {"output_grads": [tensor(x + 1)]},
    "jacobian": lambda x: {"jacobian": True},
    "hessian": lambda x: {"hessian": "full"},
    "products": lambda x: {"tangents": [tensor(np.stack([x, x * x, -x]))], "stacked": True, "seed": 1},
}


@pytest.mark.parametrize("question", QUESTIONS)
@pytest.mark.parametrize("model", ["dense", "fixed", "counts", "pointwise", "loops"])
def test_waiting_requests_run_together(batching, model, question):
    bodies = [packed(x, **QUESTIONS[question](x)) for x in points(7)]
    alone, replies, batched = together(batching, f"/v1/models/{model}/gradient", bodies)
    assert {reply.status_code for reply in replies} == {200}
    assert_alike(alone, replies)
    assert batched == 7


@pytest.mark.parametrize(("model", "count"), [("dense", 70), ("wide", 9)])
def test_many_requests_and_heavy_ones(batching, model, count):
    alone, replies, batched = together(batching, f"/v1/models/{model}/gradient", list(map(packed, points(count, 1))))
    assert_alike(alone, replies)
    assert batched == count


def test_lists_the_inference_protocol_and_graphs(batching):
    nodes = [
        {"model": "dense", "inputs": ["x"], "outputs": ["y"]},
        {"op": "ReduceL2", "inputs": ["y"], "outputs": ["l"]},
    ]
    for path, message in {
        "/v1/models/dense": lambda x: {"inputs": [x]},
        "/v1/graph/gradient": lambda x: {"inputs": {"x": x}, "nodes": nodes, "outputs": ["l"]},
        "/v2/models/dense/infer": lambda x: {
            "id": str(x[0][0]),
            "inputs": [{"name": "x", "datatype": "FP64", "shape": [2, 4], "data": x}],
        },
    }.items():
        bodies = [msgspec.json.encode(message(x.tolist())) for x in points(5)]
        alone, replies, batched = together(batching, path, bodies, headers={"content-type": "application/json"})
        assert_alike(alone, replies)
        assert batched == 5


def test_only_the_same_shapes_join(batching):
    bodies = [packed(x, np.array(shape)) for shape in ([1, 8], [4, 2], [8, 1]) for x in points(3)]
    alone, replies, batched = together(
        batching, "/v1/models/shaped", [*bodies, packed(*points(1, 4), np.array([4, 4]))]
    )
    assert_alike(alone, replies)
    assert batched == 9


@pytest.mark.parametrize("model", ["dense", "fixed", "wide"])
def test_a_nan_a_refusal_and_a_hang_up_touch_no_other_reply(batching, model):
    xs = points(8)
    xs[1][0, 0], xs[2][1], xs[3] = np.nan, np.inf, np.float32(xs[3])
    alone, replies, batched = together(batching, f"/v1/models/{model}/gradient", list(map(packed, xs)), leaving=(0, 5))
    assert [reply.status_code for reply in replies] == [200, 200, 422, 200, 200, 200]
    assert_alike(alone, replies)
    assert batched >= 5


def test_a_convolutions_nan_stays_in_its_reply_and_a_graph_gives_the_same(batching):
    images = np.float32(RNG.normal(size=(6, 1, 32, 16, 16)))
    images[2, 0, 0, 15, 15] = np.nan
    alone, replies, batched = together(batching, "/v1/models/convolves/gradient", list(map(packed, images)))
    assert_alike(alone, replies, 1e-4)
    assert batched == 6
    nodes = [{"model": "convolves", "inputs": ["x"], "outputs": ["y"]}]
    body = msgspec.msgpack.encode({"inputs": {"x": tensor(images[0])}, "nodes": nodes, "outputs": ["y"]})
    with client_of(batching) as client:
        reply = client.post("/v1/graph", content=body, headers=MSGPACK)
    assert_allclose(first_output(reply.content), first_output(alone[0].content), atol=1e-4)


def test_a_bad_index_fails_only_its_own_request(batching):
    bodies = [packed(x, np.array([0, at])) for x, at in zip(points(5), (1, 2, 9, 3, -1), strict=True)]
    alone, replies, _ = together(batching, "/v1/models/picks", bodies)
    assert [reply.status_code for reply in replies] == [200, 200, 422, 200, 200]
    assert_alike(alone, replies)
    del bodies[2]
    alone, replies, batched = together(batching, "/v1/models/picks", bodies)
    assert_alike(alone, replies)
    assert batched == 4


def test_a_lone_callers_large_input_is_not_confused_with_an_earlier_one(batching):
    with client_of(batching) as client:
        for x in points(4, 9000):
            reply = client.post("/v1/models/pointwise", content=packed(x), headers=MSGPACK)
            assert_allclose(first_output(reply.content), np.tanh(x))


def test_each_request_has_its_own_draw_and_its_own_branch(batching):
    alone, replies, _ = together(batching, "/v1/models/noisy", [packed(x, seed=k) for k, x in enumerate(points(4))])
    assert_alike(alone, replies)
    _, replies, _ = together(batching, "/v1/models/noisy", [packed(*points(1))] * 4)
    assert len({msgspec.msgpack.decode(reply.content)["outputs"][0]["data"] for reply in replies}) == 4
    bodies = [packed(sign * abs(x)) for x, sign in zip(points(4), (1, -1, -1, 1), strict=True)]
    assert_alike(*together(batching, "/v1/models/branches/gradient", bodies)[:2])


def test_the_limits_hold_for_each_request_and_not_for_their_sum(batching, folder):
    bodies = list(map(packed, points(12, 1)))
    with client_of(batching) as client:
        plan = client.post("/v1/models/wide/plan", content=bodies[0], headers=MSGPACK)
    with serving("--batch", models=folder, max_work=msgspec.msgpack.decode(plan.content)["work"] * 3) as server:
        alone, replies, batched = together(server, "/v1/models/wide", [*bodies, packed(*points(1, 500))])
    assert [reply.status_code for reply in replies] == [200] * 12 + [413]
    assert_alike(alone, replies)
    assert batched == 12


def test_it_is_off_by_default(server):
    assert together(server, "/v1/models/dense", [packed(np.ones((1, 3), np.float32))] * 5)[2] == 0

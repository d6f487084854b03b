"""What is costly to plan or to write stays off the event loop, and a burst that fits is served."""

import asyncio
import base64
import contextlib
import json
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import msgspec
import numpy as np
import pytest

from app.engine.admission import Admission
from app.engine.jobs import Job
from app.main import Service
from app.settings import GIB, Settings
from ops.runtime.budget import checkpoint
from tests.calling import MSGPACK, client_of, connected, first_output, head, metric, packed, reply_on
from tests.serving import serving, wait_until


@pytest.fixture
def post(monkeypatch):
    """Posts to a service in this process. Returns the reply, and where each plan or run that ended took place."""
    places, services = [], {}

    def watched(step):
        def watching(*arguments):
            result = step(*arguments)
            long_lanes = sum(service.gateway.admission.long_lanes.used for service in services.values())
            on_loop = threading.current_thread() is threading.main_thread()
            places.append((step.__name__, "loop" if on_loop else "long" if long_lanes else "quick"))
            return result

        return watching

    monkeypatch.setattr(Job, "plan", watched(Job.plan))
    monkeypatch.setattr(Job, "run", watched(Job.run))

    def post(path, request, **settings):
        async def call():
            service = services.setdefault(str(settings), Service(Settings(**settings)))
            async with httpx.AsyncClient(transport=httpx.ASGITransport(service), base_url="http://localhost") as http:
                return await http.post(path, json=request)

        places.clear()
        return asyncio.run(call()), dict(places)

    return post


def test_a_small_request_that_repeats_stays_on_the_event_loop(post):
    for _ in range(2):
        reply, places = post("/v1/ops/Mul/gradient", {"inputs": [[2], [3]]})
    assert (reply.json()["gradients"][0]["data"], places) == ([3], {"run": "loop"})


def test_an_einsum_of_many_operands_never_runs_on_the_event_loop(post):
    request = {"inputs": [[1, 2]] * 64, "attrs": {"equation": ",".join("i" * 64) + " " * 1000 + "->"}}
    for _ in range(3):
        reply, places = post("/v1/ops/Einsum/gradient", request)
        assert [gradient["data"] for gradient in reply.json()["gradients"]] == [[1, 2.0**63]] * 64
        assert set(places.values()) == {"long"}


def test_an_equation_has_a_longest_length(post):
    reply, _ = post("/v1/ops/Einsum", {"inputs": [[1]], "attrs": {"equation": "i" + " " * 100_000}})
    assert (reply.status_code, reply.json()["loc"]) == (422, ["attrs", "equation"])


def test_planning_is_charged_by_the_time_that_it_takes(post, monkeypatch):
    plan = Job.plan

    def slow(job, budget):
        end = time.thread_time() + 0.1
        while time.thread_time() < end:
            checkpoint()
        return plan(job, budget)

    monkeypatch.setattr(Job, "plan", slow)
    request = {"inputs": [[[[1, 2, 3, 4, 5, 6, 7]]]]}
    problem = post("/v1/ops/Sinh/plan", request, max_work=10**9)[0].json()
    assert (problem["code"], problem["detail"].split()[0]) == ("work_limit", "Planning")
    reply, places = post("/v1/ops/Sinh/plan", request)
    assert (reply.json()["outputs"][0]["shape"], places["plan"]) == ([1, 1, 7], "long")


def test_a_name_repeated_in_wrt_counts_each_time(post):
    request = {"inputs": [[0.0] * 100], "jacobian": True, "wrt": ["X"]}
    once, often = (post("/v1/ops/Relu/plan", request | {"wrt": ["X"] * n})[0].json()["work"] for n in (1, 2000))
    assert often > 50 * once
    for _ in range(2):
        reply, places = post("/v1/ops/Relu/gradient", {"inputs": [[1.0]], "wrt": ["X"] * 2000})
        assert [gradient["data"] for gradient in reply.json()["gradients"]] == [[1]] * 2000
        assert "loop" not in places.values()


@pytest.mark.parametrize("verb", ["", "/plan", "/gradient"])
@pytest.mark.parametrize("size", [100, 5000, 400_000])
def test_a_shape_may_depend_on_long_base64(http, verb, size):
    nodes = [
        {"op": "Relu", "inputs": ["x"], "outputs": ["kept"]},
        {"op": "NonZero", "inputs": ["kept"], "outputs": ["where"]},
        {"op": "Gather", "inputs": ["w", "where"], "outputs": ["y"]},
    ]
    for seed in range(3):
        x, w = np.random.default_rng(seed).standard_normal((2, size), np.float32)
        inputs = {
            name: {"dtype": "float32", "shape": [size], "data": base64.b64encode(array).decode()}
            for name, array in {"w": w, "x": x}.items()
        }
        reply = http.post(f"/v1/graph{verb}", json={"inputs": inputs, "nodes": nodes, "outputs": ["y"]})
        (y,) = reply.json()["outputs"]
        assert y["shape"] == [1, (x > 0).sum()]
        assert verb == "/plan" or base64.b64decode(y["data"]) == w[x > 0].tobytes()


def test_a_burst_of_a_thousand_callers_is_served():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    # One is too much work for the event loop, and the other for a quick lane.
    nodes = [{"op": "Expand", "inputs": ["x", "shape"], "outputs": ["all"]}]
    nodes += [{"op": "ReduceMax", "inputs": ["all"], "outputs": ["y"]}]
    with serving(queue_seconds=60) as running, contextlib.ExitStack() as stack:
        callers = [stack.enter_context(connected(running)) for _ in range(1000)]
        for number, caller in enumerate(callers):
            inputs = {"x": [number], "shape": [10**7 if number % 10 == 0 else 10**6]}
            body = json.dumps({"inputs": inputs, "nodes": nodes, "outputs": ["y"]}).encode()
            caller.sendall(head("/v1/graph", len(body)) + body)
        replies = [reply_on(caller) for caller in callers]
    assert [reply.status_code for reply in replies] == [200] * 1000
    assert [reply.json()["outputs"][0]["data"] for reply in replies] == [[number] for number in range(1000)]


def test_requests_that_each_need_most_of_the_memory_take_turns():
    """Several can be parsed at once, but then none has room to run."""
    request = msgspec.json.encode({"inputs": [[1.25] * 220_000, [15]]})
    with serving(memory="400MiB", max_memory="100MiB", queue_seconds=20) as running, client_of(running) as client:

        def call(_):
            return client.post("/v1/ops/Tile", content=request, headers={"accept": "application/msgpack"})

        with ThreadPoolExecutor(6) as callers:
            replies = list(callers.map(call, range(6)))
        wait_until(lambda: metric(client, "in_flight_bytes") == 0)
    assert [first_output(reply.content).sum() for reply in replies] == [1.25 * 220_000 * 15] * 6


def test_an_image_as_nested_numbers_and_its_gradient_fit_a_default_worker():
    image = np.random.default_rng(0).standard_normal((1024, 1024, 3))
    body = msgspec.json.encode({"inputs": [image.tolist()]})
    with (
        serving(memory="2GiB") as running,
        client_of(running) as client,
        connected(running, head("/v1/ops/Relu/gradient", len(body)) + body) as caller,
        ThreadPoolExecutor() as aside,
    ):
        reply, checks = aside.submit(reply_on, caller), []
        while not reply.done():
            checks.append(client.get("/healthz").status_code)
            time.sleep(0.05)
    assert set(checks) == {200}
    answer = msgspec.json.decode(reply.result().content)
    assert np.array_equal(answer["outputs"][0]["data"], np.maximum(image, 0))
    assert np.array_equal(answer["gradients"][0]["data"], image > 0)


@pytest.mark.parametrize("format", ["json", "msgpack"])
@pytest.mark.parametrize("shape", [(50_007,), (2, 60_000), (1, 300, 200, 1), (60_000, 0), (3, 20_000)])
def test_long_lists_are_written_whole(http, format, shape):
    x = np.random.default_rng(0).standard_normal(shape)
    headers = MSGPACK | {"accept": f"application/{format}"}
    reply = http.post("/v1/ops/Identity", content=packed(x, encoding="list"), headers=headers)
    assert getattr(msgspec, format).decode(reply.content)["outputs"][0]["data"] == x.tolist()


def test_odd_numbers_and_text_like_them_throughout_a_long_body(http):
    name = 'NaN,-0,\\",Infinity'
    tokens = ["NaN", "-0", "1e-0", '"Infinity"', "-Infinity", "-0.5", "7"] * 5000
    node = f'{{"op": "Identity", "inputs": ["{name}"], "outputs": ["y"]}}'
    body = f'{{"nodes": [{node}], "outputs": ["y"], "inputs": {{"{name}": [{",".join(tokens)}]}}}}'
    reply = http.post("/v1/graph", content=body, headers={"accept": "application/msgpack"})
    assert first_output(reply.content).tobytes() == np.array([float(x.strip('"')) for x in tokens]).tobytes()


def test_shared_weights_are_set_aside_once_and_packed_ones_for_each_worker():
    def lent(weight_bytes):
        admission = Admission(Settings(memory="16GiB", workers=4), weight_bytes, print)
        return 4 * (admission.bodies.capacity + admission.work.capacity + admission.packed_bytes)

    assert lent(0) - lent(GIB) == pytest.approx(GIB, abs=100)

"""A full service queues briefly, then refuses, and goes on answering small requests."""

import contextlib
import gzip
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from app.engine.admission import LONG_LANES
from tests.calling import (
    HOLDING_PLUGIN,
    MSGPACK,
    client_of,
    connected,
    first_output,
    head,
    holding,
    metric,
    packed,
    reply_on,
)
from tests.serving import serving, wait_until

MIB = 1 << 20


@pytest.fixture(scope="module")
def small():
    """400 MiB leaves the worker 39 MiB for bodies and 78 MiB for work. LLVM would blur the figures of memory."""
    with serving(plugin=HOLDING_PLUGIN, memory="400MiB", max_queue=2, queue_seconds=1, compile=False) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture
def client(small):
    with client_of(small) as client:
        yield client
        wait_until(lambda: metric(client, "in_flight_bytes") == 0)


@pytest.fixture
def hold(small, client, tmp_path):
    """Sends a request to Hold, and returns its socket and the file that exists while it runs."""
    with contextlib.ExitStack() as stack:

        def start(name, after=b"", **attrs):
            return stack.enter_context(connected(small, holding(tmp_path / name, **attrs) + after)), tmp_path / name

        yield start


def assert_overloaded(reply):
    assert (reply.status_code, reply.json()["code"]) == (503, "overloaded")
    assert int(reply.headers["retry-after"]) > 0


def test_a_request_waits_for_memory_and_then_runs(client, hold):
    first, first_runs = hold("first", megabytes=60)
    wait_until(first_runs.exists)
    second, second_runs = hold("second", megabytes=60)
    assert 60 * MIB <= metric(client, "in_flight_bytes", pool="work") < 61 * MIB
    assert not second_runs.exists()
    first_runs.unlink()
    wait_until(second_runs.exists)
    second_runs.unlink()
    assert [reply_on(caller).json()["outputs"][0]["data"] for caller in (first, second)] == [[2], [2]]


def test_a_full_queue_and_a_long_wait_give_503(hold):
    wait_until(hold("first", megabytes=60)[1].exists)
    for caller, runs in [hold(f"later{index}", megabytes=60) for index in range(4)]:
        assert_overloaded(reply_on(caller))
        assert not runs.exists()


def test_small_requests_and_refusals_pass_large_ones(client, hold):
    running = []
    for index in range(LONG_LANES):
        running.append(hold(f"running{index}")[1])
        wait_until(running[-1].exists)
    waiting = [hold(f"waiting{index}")[0] for index in range(2)]

    assert client.get("/healthz").status_code == 200
    graph = {"inputs": {"x": [3]}, "nodes": [{"op": "Neg", "inputs": ["x"], "outputs": ["y"]}], "outputs": ["y"]}
    replies = [
        client.post("/v1/ops/Neg", json={"inputs": [[3]]}),
        client.post("/v1/graph", json=graph),
        client.post("/v1/ops/Neg", content=gzip.compress(b'{"inputs": [[3]]}'), headers={"content-encoding": "gzip"}),
    ]
    assert [reply.json()["outputs"][0]["data"] for reply in replies] == [[-3]] * 3
    wide = packed(np.ones((100_000, 1)), np.ones((1, 100_000)))
    assert client.post("/v1/ops/Add", content=wide, headers=MSGPACK).status_code == 413
    assert all(map(Path.exists, running))
    for caller in waiting:
        assert_overloaded(reply_on(caller))


@pytest.mark.parametrize("after", [b"", b"GET /healthz HTTP/1.1\r\n\r\n"], ids=["alone", "pipelined"])
def test_work_stops_when_its_caller_has_gone(hold, after):
    caller, runs = hold("job", after)
    wait_until(runs.exists)
    caller.close()
    wait_until(lambda: not runs.exists(), 10)


def test_a_body_holds_only_the_memory_that_it_has_sent(small, client):
    x = np.arange(5 * MIB, dtype=np.float32)
    body, worker = packed(x), psutil.Process(small.workers[0])
    resident = []
    with contextlib.ExitStack() as stack:
        for count in range(1, 21):
            # Each whole request leaves freed pages behind, which a stalled body must not be able to keep.
            assert client.post("/v1/ops/Neg", content=packed(x[: 2 * MIB]), headers=MSGPACK).status_code == 200
            stack.enter_context(connected(small, head("/v1/ops/Neg", 8 * MIB, MSGPACK) + body[: MIB // 4]))
            wait_until(lambda: metric(client, "in_flight_bytes") == count * MIB // 4)  # noqa: B023
            resident.append(worker.memory_info().rss)
        assert np.array_equal(first_output(client.post("/v1/ops/Neg", content=body, headers=MSGPACK).content), -x)
    assert resident[-1] - resident[0] < 64 * MIB


def test_bodies_are_admitted_by_the_bytes_in_flight(small, client):
    x = np.arange(5 * MIB, dtype=np.float32)
    body = packed(x)
    with connected(small, head("/v1/ops/Neg", len(body), MSGPACK) + body[:-1]) as first:
        wait_until(lambda: metric(client, "in_flight_bytes", pool="bodies") == len(body) - 1)
        assert_overloaded(client.post("/v1/ops/Neg", content=body, headers=MSGPACK))
        assert client.post("/v1/ops/Neg", json={"inputs": [[3]]}).status_code == 200
        first.sendall(body[-1:])
        assert np.array_equal(first_output(reply_on(first).content), -x)


def test_a_body_that_could_never_fit_is_refused_for_good(small):
    with connected(small, head("/v1/ops/Neg", 100 * MIB, MSGPACK)) as caller:
        reply = reply_on(caller)
    assert reply.status_code == 413
    assert "OPSERVE_MEMORY" in reply.json()["detail"]


def test_no_reply_holds_bytes_of_another_request(server):
    """Among these are ops that overwrite their input, return a view of it, or leave most of their output as zeros."""

    def call_repeatedly(caller):
        rng = np.random.default_rng(caller)
        with client_of(server) as client:
            for round in range(30):
                size = int(rng.choice([5, 3000, 20_000, 200_000, 700_000]))
                x = np.full(size, 1000 * caller + round + 1, np.float32)
                op, inputs, expected = [
                    ("Relu", [x], x),
                    ("Identity", [x], x),
                    ("Pad", [x[:3], np.array([size, size])], np.pad(x[:3], size)),
                    ("Transpose", [x.reshape(-1, 5)], x.reshape(-1, 5).T),
                    ("MatMul", [x[:0].reshape(size // 5, 0), x[:0].reshape(0, 5)], np.zeros((size // 5, 5))),
                ][rng.integers(5)]
                body = packed(*inputs)
                if round % 5 == 0:
                    connected(server, head(f"/v1/ops/{op}", len(body), MSGPACK) + body[: len(body) // 2]).close()
                reply = client.post(f"/v1/ops/{op}", content=body, headers=MSGPACK)
                assert np.array_equal(first_output(reply.content), expected)

    with ThreadPoolExecutor(8) as callers:
        list(callers.map(call_repeatedly, range(8)))

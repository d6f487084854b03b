"""No request can take the service down: each limit refuses, names its setting and leaves nothing held."""

import contextlib
import gzip
import select
import socket
import tracemalloc

import msgspec
import numpy as np
import pytest

from app.errors import HttpError
from app.parsing import parse_json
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
def strict():
    limits = {"max_body": "2MiB", "max_reply": "64MiB", "max_items": 200_000, "max_nodes": 100, "max_connections": 20}
    with serving(plugin=HOLDING_PLUGIN, memory="1GiB", max_seconds=0.5, stall_seconds=0.5, **limits) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture
def client(strict):
    with client_of(strict) as client:
        yield client
        wait_until(lambda: metric(client, "in_flight_bytes") == 0)


def assert_limit(reply, code, named):
    assert (reply.status_code, reply.json()["code"]) == (413, code)
    assert named in reply.json()["detail"]


def ones(*shape):
    return np.ones(shape, np.float32)


def whole(*numbers):
    return np.array(numbers, np.int64)


@pytest.mark.parametrize("verb", ["", "/gradient"])
@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        ("Add", [ones(100_000, 1), ones(1, 100_000)], {}),
        ("Expand", [ones(1), whole(100_000, 100_000)], {}),
        ("Tile", [ones(2, 2), whole(100_000, 100_000)], {}),
        ("Pad", [ones(1), whole(0, 10**10)], {}),
        ("Conv", [ones(1, 1, 4, 4), ones(1, 1, 3, 3)], {"pads": [50_000] * 4}),
        ("MatMul", [ones(100_000, 1), ones(1, 100_000)], {}),
    ],
)
def test_a_small_request_for_tens_of_gigabytes_is_refused(client, op, inputs, attrs, verb):
    reply = client.post(f"/v1/ops/{op}{verb}", content=packed(*inputs, attrs=attrs), headers=MSGPACK)
    assert_limit(reply, "memory_limit", "OPSERVE_MAX_MEMORY")


def test_a_shape_that_is_computed_from_data_meets_the_memory_limit(client):
    nodes = [
        {"op": "Range", "inputs": ["zero", "many", "one"], "outputs": ["all"]},
        {"op": "ReduceMax", "inputs": ["all"], "outputs": ["size"]},
        {"op": "ConstantOfShape", "inputs": ["size"], "outputs": ["y"]},
    ]
    inputs = {name: {"dtype": "int64", "data": value} for name, value in {"zero": 0, "many": 10**10, "one": 1}.items()}
    reply = client.post("/v1/graph", json={"inputs": inputs, "nodes": nodes, "outputs": ["y"]})
    assert_limit(reply, "memory_limit", "OPSERVE_MAX_MEMORY")


def test_the_plan_of_a_wide_graph_counts_as_memory(client):
    nodes = [{"op": "Sum", "inputs": ["x"] * 9000, "outputs": [f"y{k}"]} for k in range(20)]
    request = {"inputs": {"x": 1}, "nodes": nodes, "outputs": [f"y{k}" for k in range(20)]}
    assert_limit(client.post("/v1/graph/gradient", json=request), "memory_limit", "OPSERVE_MAX_MEMORY")


def test_work_that_would_take_minutes_is_refused(client):
    nodes = [{"op": "Expand", "inputs": ["x", "shape"], "outputs": ["m0"]}]
    nodes += [{"op": "MatMul", "inputs": [f"m{k}"] * 2, "outputs": [f"m{k + 1}"]} for k in range(99)]
    inputs = {"x": {"dtype": "float32", "data": 1}, "shape": [4000, 4000]}
    request = {"inputs": inputs, "nodes": nodes, "outputs": ["m99"]}
    assert_limit(client.post("/v1/graph", json=request), "work_limit", "OPSERVE_MAX_WORK")
    assert client.post("/v1/graph/plan", json=request).json()["cost"]["flops"] > 10**13


def test_a_long_body_is_refused_before_it_is_sent(strict):
    with connected(strict, head("/v1/ops/Relu", 2 * MIB + 1)) as caller:
        assert_limit(reply_on(caller), "body_limit", "OPSERVE_MAX_BODY")


def test_a_long_body_of_many_chunks_arrives_whole(http):
    x = np.arange(5 * MIB, dtype=np.float32)
    body = packed(x)
    chunks = (body[start : start + 100_003] for start in range(0, len(body), 100_003))
    assert np.array_equal(first_output(http.post("/v1/ops/Neg", content=chunks, headers=MSGPACK).content), -x)


def test_a_long_chunked_body_is_refused(client):
    assert_limit(client.post("/v1/ops/Relu", content=iter([b" " * MIB] * 3)), "body_limit", "OPSERVE_MAX_BODY")


def test_a_body_that_inflates_too_far_is_refused(client):
    reply = client.post("/v1/ops/Relu", content=gzip.compress(bytes(8 * MIB)), headers={"content-encoding": "gzip"})
    assert_limit(reply, "body_limit", "OPSERVE_MAX_BODY")
    assert "inflated" in reply.json()["detail"]


@pytest.mark.parametrize("item", [0, [], {}])
@pytest.mark.parametrize("format", ["json", "msgpack"])
def test_too_many_items_are_refused(client, format, item):
    body = getattr(msgspec, format).encode({"inputs": [[item] * 250_000]})
    reply = client.post("/v1/ops/Relu", content=body, headers={"content-type": f"application/{format}"})
    assert_limit(reply, "item_limit", "OPSERVE_MAX_ITEMS")


@pytest.mark.parametrize("format", ["json", "msgpack"])
def test_objects_inside_objects_count_as_items(client, format):
    body = getattr(msgspec, format).encode({"inputs": [{"a": {"a": {"a": {"a": {}}}}}] * 30_000})
    reply = client.post("/v1/ops/Relu", content=body, headers={"content-type": f"application/{format}"})
    assert_limit(reply, "item_limit", "OPSERVE_MAX_ITEMS")


@pytest.mark.parametrize("token", [b'""', b"NaN", b"-0"])
def test_tokens_without_commas_take_no_more_memory_than_was_claimed(token):
    body, claims = b"NaN" + token * MIB, []
    tracemalloc.start()
    try:
        with pytest.raises(HttpError, match="not valid JSON"):
            parse_json(body, 2_000_000, claims.append)
        assert tracemalloc.get_traced_memory()[1] < sum(claims)
    finally:
        tracemalloc.stop()


def test_an_empty_tensor_of_billions_of_lists_is_refused_as_lists_only(client):
    request = {"inputs": [{"dtype": "float32", "shape": [2**31, 0], "data": ""}]}
    assert client.post("/v1/ops/Relu", json=request).json()["outputs"][0]["shape"] == [2**31, 0]
    assert_limit(client.post("/v1/ops/Relu", json=request | {"encoding": "list"}), "reply_limit", "OPSERVE_MAX_REPLY")


def test_rank_nesting_and_nodes_are_limited(client):
    high = {"dtype": "float32", "shape": [1] * 33, "data": [1]}
    assert_limit(client.post("/v1/ops/Relu", json={"inputs": [high]}), "rank_limit", "32")
    for body, headers in ((b"[" * 100_000, {}), (b"\x91" * 100_000, MSGPACK)):
        assert client.post("/v1/ops/Relu", content=body, headers=headers).json()["code"] == "nested_too_deep"
    nodes = [{"op": "Neg", "inputs": [f"v{k}"], "outputs": [f"v{k + 1}"]} for k in range(101)]
    reply = client.post("/v1/graph", json={"inputs": {"v0": 1}, "nodes": nodes, "outputs": ["v101"]})
    assert_limit(reply, "node_limit", "OPSERVE_MAX_NODES")


def test_work_stops_at_its_deadline(strict, client, tmp_path):
    with connected(strict, holding(tmp_path / "job")) as caller:
        assert_limit(reply_on(caller), "time_limit", "OPSERVE_MAX_SECONDS")
    assert not (tmp_path / "job").exists()


def until_answered(caller, piece):
    """Send the piece again and again, slowly, and return the reply."""
    with contextlib.suppress(ConnectionError):
        while not select.select([caller], [], [], 0.07)[0]:
            caller.sendall(piece)
    return reply_on(caller)


@pytest.mark.parametrize(
    "start", [head("/v1/ops/Relu", 2 * MIB, MSGPACK), b"POST /v1/ops/Relu HTTP/1.1\r\nx: "], ids=["body", "headers"]
)
def test_a_trickle_is_timed_out(strict, client, start):
    with connected(strict, start) as caller:
        reply = until_answered(caller, b"a")
    assert reply.status_code == 408
    assert "OPSERVE_STALL_SECONDS" in reply.json()["detail"]


def test_a_caller_that_does_not_read_is_dropped(strict, client):
    body = packed(ones(1), whole(12 * MIB))
    with connected(strict, head("/v1/ops/Tile", len(body), MSGPACK) + body) as caller:
        caller.recv(1)
        wait_until(lambda: metric(client, "in_flight_bytes") == 0)
        assert len(read_to_end(caller)) < 48 * MIB


def read_to_end(caller):
    received = bytearray()
    with contextlib.suppress(ConnectionError):
        while piece := caller.recv(MIB):
            received += piece
    return received


@pytest.mark.parametrize(
    "sent",
    [
        b"GET /healthz HTTP/1.1\r\nx: " + b"a" * 70_000,
        b"GET /healthz HTTP/1.1\r\n" + b"x: a\r\n" * 200 + b"\r\n",
        head("/v1/ops/Relu", None, {"transfer-encoding": "chunked"}) + b"0\r\n" + b"x: a\r\n" * 200,
        head("/v1/ops/Relu", None, {"transfer-encoding": "chunked"}) + b"0\r\nx: " + b"a" * 400_000,
    ],
    ids=["long header", "many headers", "many trailers", "long trailer"],
)
def test_headers_and_trailers_are_limited(strict, sent):
    with connected(strict, sent) as caller:
        assert reply_on(caller).status_code == 431


def test_requests_may_be_pipelined_but_not_piled_up(strict):
    request = b"GET /healthz HTTP/1.1\r\nhost: localhost\r\n\r\n"
    with connected(strict, request * 9 + request[:-2] + b"connection: close\r\n\r\n") as caller:
        assert read_to_end(caller).count(b"200 OK") == 10
    with connected(strict, request * 1000) as caller:
        assert read_to_end(caller).count(b"200 OK") < 1000


def test_idle_connections_past_the_limit_are_shed(strict):
    with contextlib.ExitStack() as stack:
        callers: list[socket.socket] = [stack.enter_context(connected(strict)) for _ in range(30)]
        statuses = [reply_on(caller).status_code for caller in callers]
    assert sorted(statuses) == [408] * 20 + [503] * 10


def test_unique_is_refused_before_it_sorts_past_the_memory_limit(client):
    nodes = [
        {"op": "Expand", "inputs": ["flag", "shape"], "outputs": ["flags"]},
        {"op": "Unique", "inputs": ["flags"], "outputs": ["y"]},
    ]
    inputs = {"flag": True, "shape": [10**7]}
    reply = client.post("/v1/graph", json={"inputs": inputs, "nodes": nodes, "outputs": ["y"]})
    assert_limit(reply, "memory_limit", "OPSERVE_MAX_MEMORY")

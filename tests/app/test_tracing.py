"""The spans that OpenTelemetry's own SDK exports from a real server."""

import json
import secrets
import shutil
import signal

import numpy as np
import pytest

from app.main import Service
from app.settings import Settings
from tests.calling import HOLDING_PLUGIN, MSGPACK, client_of, connected, holding, packed
from tests.serving import serving, wait_until

TRACING_PLUGIN = HOLDING_PLUGIN.with_name("tracing_plugin.py")
KEY, PARENT = "a-key-for-these-tests", "00f067aa0ba902b7"
ONE = {"inputs": [[987654321]]}
DENSE = {"inputs": [[[1, 2, 3]]]}
GRAPH = {"inputs": {"x": 1}, "nodes": [{"op": "Neg", "inputs": ["x"], "outputs": ["y"]}], "outputs": ["y"]}
INFER = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 2, 3]}]}


@pytest.fixture(scope="module")
def traced(models_folder):
    settings = {"models": models_folder, "plugin": f"{TRACING_PLUGIN},{HOLDING_PLUGIN}", "api_key": KEY}
    with serving(prefix=["env", "SPANS_AT_ONCE=1"], workers=2, access_log=True, **settings) as running:
        yield running


@pytest.fixture
def trace_id():
    return secrets.token_hex(16)


@pytest.fixture
def client(traced, trace_id):
    headers = {"authorization": f"Bearer {KEY}", "traceparent": f"00-{trace_id}-{PARENT}-01"}
    with client_of(traced, headers=headers) as client:
        yield client


def records(server, text):
    return [json.loads(line) for line in server.log.split("\n")[:-1] if line.startswith("{") and text in line]


def spans(server, trace_id, kind="SERVER"):
    return [record for record in records(server, trace_id) if record.get("kind") == f"SpanKind.{kind}"]


def logged(server, reply):
    (line,) = wait_until(lambda: records(server, reply.headers["x-request-id"]))
    return line


@pytest.mark.parametrize(
    ("path", "body", "name", "status"),
    [
        ("/v1/ops/Neg", ONE, "POST /v1/ops/{name}", 200),
        ("/v1/graph/gradient", GRAPH, "POST /v1/graph/gradient", 200),
        ("/v1/models/dense/plan", DENSE, "POST /v1/models/{name}/plan", 200),
        ("/v2/models/dense/infer", INFER, "POST /v2/models/{name}/infer", 200),
        ("/v1/ops/Invented", ONE, "POST /v1/ops/{name}", 404),
        (f"/v1/ops/Neg?key={KEY}", ONE, "POST /v1/ops/{name}", 422),
        ("/v1/ops/Break", ONE, "POST /v1/ops/{name}", 500),
        ("/v1/ops/Neg", None, "GET /v1/ops/{name}", 200),
        ("/v2/repository/index", {}, "POST /v2/repository/index", 200),
    ],
)
def test_a_request_is_one_span_of_the_callers_trace(traced, client, trace_id, path, body, name, status):
    reply = client.request(name.split()[0], path, json=body)
    line = logged(traced, reply)
    (span,) = wait_until(lambda: spans(traced, trace_id))
    assert (span["name"], span["parent_id"]) == (name, f"0x{PARENT}")
    assert span["attributes"]["http.response.status_code"] == reply.status_code == status
    assert span["attributes"]["url.path"] == path.partition("?")[0]
    assert span["status"]["status_code"] == ("ERROR" if status == 500 else "UNSET")
    assert (line["trace_id"], f"0x{line['span_id']}") == (trace_id, span["context"]["span_id"])
    assert KEY not in str(span) and "987654321" not in str(span)


def test_a_refused_key_and_a_remembered_layout_have_their_spans(traced, client, trace_id):
    client.post("/v1/ops/Neg", json=ONE, headers={"authorization": "Bearer wrong"})
    for value in range(5):
        client.post("/v1/ops/Neg", content=packed(np.full(3, value + 0.5)), headers=MSGPACK)
    wait_until(lambda: len(spans(traced, trace_id)) == 6)
    statuses = [span["attributes"]["http.response.status_code"] for span in spans(traced, trace_id)]
    assert sorted(statuses) == [200] * 5 + [401]


def test_a_kernel_on_a_thread_is_within_the_span_and_sees_the_baggage(traced, client, trace_id):
    client.post("/v1/ops/Traced", json=ONE, headers=[("baggage", "a=1"), ("baggage", "b=2"), ("tracestate", "v=3")])
    (request,), (kernel,) = wait_until(lambda: spans(traced, trace_id)), spans(traced, trace_id, "INTERNAL")
    assert (kernel["parent_id"], kernel["attributes"]) == (request["context"]["span_id"], {"a": "1", "b": "2"})
    assert "v" in request["context"]["trace_state"]


@pytest.mark.parametrize("header", [b"", b'00-"\xff', b"00-%b-%b-01" % (b"0" * 32, b"0" * 16)])
def test_without_a_valid_parent_a_new_trace_begins(traced, client, trace_id, header):
    client.post("/v1/ops/Neg", json=ONE)  # Nothing of this one may linger on the connection.
    reply = client.post("/v1/ops/Neg", json=ONE, headers={"traceparent": header})
    new = logged(traced, reply)["trace_id"]
    (span,) = wait_until(lambda: spans(traced, new))
    assert (reply.status_code, span["parent_id"]) == (200, None) and new != trace_id


def test_a_trace_that_is_not_sampled_is_only_logged(traced, client, trace_id):
    reply = client.post("/v1/ops/Neg", json=ONE, headers={"traceparent": f"00-{trace_id}-{PARENT}-00"})
    assert logged(traced, reply)["trace_id"] == trace_id
    assert not spans(traced, trace_id)


def test_the_span_of_a_caller_that_left_ends(traced, trace_id, tmp_path):
    headers = f"authorization: Bearer {KEY}\r\ntraceparent: 00-{trace_id}-{PARENT}-01\r\nhost:"
    with connected(traced, holding(tmp_path / "job").replace(b"host:", headers.encode())):
        wait_until((tmp_path / "job").exists)
    (span,) = wait_until(lambda: spans(traced, trace_id))
    assert span["attributes"]["http.response.status_code"] == 499


def test_workers_send_their_last_spans_at_a_reload_and_at_the_end(models_folder, tmp_path, trace_id):
    headers = {"traceparent": f"00-{trace_id}-{PARENT}-01"}
    with serving(models=tmp_path, plugin=TRACING_PLUGIN, drain_seconds=0) as server, client_of(server) as client:
        client.post("/v1/ops/Neg", json=ONE, headers=headers)
        assert not spans(server, trace_id)
        shutil.copy(models_folder / "dense.onnx", tmp_path)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: spans(server, trace_id))
        client.post("/v1/models/dense", json=DENSE, headers=headers)
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert [span["attributes"]["url.path"] for span in spans(server, trace_id)] == [
            "/v1/ops/Neg",
            "/v1/models/dense",
        ]


def test_without_a_provider_nothing_stands_before_the_gateway(trace_id):
    service = Service(Settings())
    assert service.entry is service.gateway
    with serving(access_log=True) as server, client_of(server) as client:
        reply = client.post("/v1/ops/Neg", json=ONE, headers={"traceparent": f"00-{trace_id}-{PARENT}-01"})
        assert "trace_id" not in logged(server, reply)

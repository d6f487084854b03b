"""Starting, draining, replacing workers, and what the service reports of itself."""

import contextlib
import json
import os
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import onnx
import psutil
import pytest

from app import settings
from app.engine.admission import Admission
from app.settings import GIB, Settings
from tests.calling import HOLDING_PLUGIN, client_of, connected, head, holding, metric, reply_on, samples
from tests.serving import ROOT, Server, free_port, serving, wait_until

KEY = "a-key-for-these-tests"


@pytest.fixture(scope="module")
def pair():
    with serving(workers=2, access_log=True, api_key=KEY, plugin=HOLDING_PLUGIN) as running:
        wait_until(lambda: len(running.workers) == 2)
        yield running


@pytest.fixture
def client(pair):
    with client_of(pair, headers={"authorization": f"Bearer {KEY}", "connection": "close"}) as client:
        yield client


@contextlib.contextmanager
def paused(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def status_of(client, path):
    with contextlib.suppress(httpx.TransportError):
        return client.get(path).status_code


def test_metrics_add_up_over_the_workers(pair, client):
    body, sent = b'{"inputs": [[1, 2]]}', 0
    for worker in pair.workers:
        with paused(worker):
            sent += sum(len(client.post("/v1/ops/Sinh", content=body).content) for _ in range(3))
            sent += len(client.post("/v1/ops/sinh", content=b"{").content)
            wait_until(lambda: metric(client, "sent_bytes_total", target="op:Sinh") == sent)  # noqa: B023
    for worker in pair.workers:
        with paused(worker):
            labels = {"target": "op:Sinh", "verb": "run"}
            assert metric(client, "requests_total", status="200", **labels) == 6
            assert metric(client, "requests_total", status="400", **labels) == 2
            assert metric(client, "errors_total", **labels) == 2
            assert metric(client, "request_duration_seconds_count", **labels) == 8
            assert metric(client, "request_duration_seconds_sum", **labels) > 0
            assert metric(client, "received_bytes_total", **labels) == 6 * len(body) + 2


def test_callers_cannot_make_up_labels(client):
    for path in ("/v1/ops/Invented", "/v1/models/Invented", "/v2/models/Invented/infer", "/Invented"):
        assert client.post(path, json={}).status_code == 404
    assert not [sample for sample in samples(client) if "Invented" in str(sample)]
    wait_until(lambda: metric(client, "requests_total", target="other", status="404") == 4)


def logged(server, identifier):
    lines = wait_until(lambda: [line for line in server.log.splitlines() if identifier in line])
    return json.loads(*lines)


def test_the_access_log_carries_the_request_id(pair, client):
    reply = client.post("/v1/ops/Neg", content=b'{"inputs": [1]}', headers={"x-request-id": "trace-17"})
    assert reply.headers["x-request-id"] == "trace-17"
    expected = {"method": "POST", "path": "/v1/ops/Neg", "status": 200, "received_bytes": 15}
    assert logged(pair, "trace-17").items() >= (expected | {"sent_bytes": len(reply.content)}).items()


def test_callers_cannot_forge_log_lines(pair, client):
    reply = client.get('/a%0A{"status":200}', headers={"x-request-id": 'x", "status": 200'})
    record = logged(pair, reply.headers["x-request-id"])
    assert (record["status"], record["path"]) == (404, '/a\n{"status":200}')


def test_logs_hold_no_tensors_and_no_keys(pair, client):
    marked = {"inputs": [[987654321]]}
    replies = [
        client.post(f"/v1/ops/Neg?key={KEY}", json=marked),
        client.post("/v1/ops/Add", json=marked),
        client.post("/v1/ops/Break", json=marked),
        client.post("/v1/ops/Neg", json=marked, headers={"authorization": f"Bearer {KEY}x"}),
    ]
    assert [logged(pair, reply.headers["x-request-id"])["status"] for reply in replies] == [422, 422, 500, 401]
    wait_until(lambda: "a fault in the kernel" in pair.log)
    assert not re.search(f"{KEY}|9.?8765432", pair.log)


def test_there_is_no_access_log_unless_asked(server, http):
    assert "x-request-id" not in http.get("/healthz").headers
    assert "/healthz" not in server.log


def test_a_pool_that_one_worker_accepted_is_told_to_spread_out(pair):
    def told_to_close(callers):
        for caller in callers:
            caller.sendall(b"GET /healthz HTTP/1.1\r\nhost: localhost\r\n\r\n")
        return sum(reply_on(caller).headers.get("connection") == "close" for caller in callers)

    with contextlib.ExitStack() as stack, paused(pair.workers[0]):
        pool = [stack.enter_context(connected(pair)) for _ in range(8)]
        assert 0 < wait_until(lambda: told_to_close(pool)) < len(pool)


def test_a_killed_worker_is_replaced_and_its_counts_stay(pair, client, tmp_path):
    assert client.post("/v1/ops/Cosh", json={"inputs": [0]}).status_code == 200
    request = holding(tmp_path / "job", megabytes=5).replace(b"host:", f"authorization: Bearer {KEY}\r\nhost:".encode())
    with connected(pair, request):
        wait_until((tmp_path / "job").exists)
        killed = set(pair.workers)
        for worker in killed:
            os.kill(worker, signal.SIGKILL)
        wait_until(lambda: len(set(pair.workers) - killed) == 2)
    assert metric(client, "requests_total", target="op:Cosh") == 1
    wait_until(lambda: metric(client, "in_flight_bytes") == 0)
    assert client.post("/v1/ops/Cosh", json={"inputs": [0]}).json()["outputs"][0]["data"] == 1


def test_it_is_alive_but_not_ready_while_models_load(tmp_path):
    # Hold reads only a weight, so it runs while the model loads, until the test removes its mark.
    mark, folder, port = tmp_path / "loading", tmp_path / "models", free_port()
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17, "tests": 1]>
        slow (float[1] x) => (float[1] y) <float[1] w = {{1}}> {{
            held = tests.Hold <mark = "{mark}"> (w)
            y = Add (x, held)
        }}""")
    folder.mkdir()
    onnx.save(model, folder / "slow.onnx")

    def watch_loading():
        try:
            wait_until(mark.exists)
            with client_of(Server(f"http://127.0.0.1:{port}", None, None)) as client:
                wait_until(lambda: status_of(client, "/healthz") == 200)
                return client.get("/readyz"), client.post("/v1/models/slow", json={})
        finally:
            mark.unlink()

    with ThreadPoolExecutor() as aside:
        early = aside.submit(watch_loading)
        with serving(models=folder, port=port, plugin=HOLDING_PLUGIN) as running, client_of(running) as client:
            assert [(reply.status_code, reply.json()["code"]) for reply in early.result()] == [(503, "not_ready")] * 2
            assert client.get("/readyz").status_code == 200
            assert client.post("/v1/models/slow", json={"inputs": [[0]]}).json()["outputs"][0]["data"] == [2]


def test_sigterm_finishes_what_was_accepted(tmp_path):
    body = b'{"inputs": [[3]]}'
    with (
        serving(plugin=HOLDING_PLUGIN, drain_seconds=1.5, stall_seconds=3) as running,
        client_of(running) as client,
        connected(running, holding(tmp_path / "job")) as computing,
        connected(running, head("/v1/ops/Neg", len(body)) + body[:5]) as sending,
        connected(running, head("/v1/ops/Neg", len(body))) as stalled,
    ):
        wait_until((tmp_path / "job").exists)
        running.process.terminate()
        wait_until(lambda: status_of(client, "/readyz") == 503, 5)
        assert client.get("/healthz").status_code == client.post("/v1/ops/Neg", content=body).status_code == 200
        wait_until(lambda: status_of(client, "/healthz") is None)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", running.port))
        sending.sendall(body[5:])
        (tmp_path / "job").unlink()
        assert [reply_on(caller).json()["outputs"][0]["data"] for caller in (computing, sending)] == [[2], [-3]]
        assert reply_on(stalled).status_code == 408
        assert running.process.wait(30) == 0
        assert "Traceback" not in running.log


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    with serving(plugin=HOLDING_PLUGIN) as running, connected(running, holding(tmp_path / "job")):
        wait_until((tmp_path / "job").exists)
        os.killpg(running.process.pid, signal.SIGINT)
        with client_of(running) as client:
            wait_until(lambda: status_of(client, "/healthz") is None)
        assert running.process.poll() is None
        os.killpg(running.process.pid, signal.SIGINT)
        assert running.process.wait(30) == 0
        assert (tmp_path / "job").exists()


def test_workers_end_with_their_supervisor():
    with serving() as running, client_of(running) as client:
        assert status_of(client, "/healthz") == 200
        running.process.kill()
        wait_until(lambda: status_of(client, "/healthz") is None, 10)


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "1073741824", "cpu.max": "150000 100000"},
        {"memory/memory.limit_in_bytes": "1073741824", "cpu/cpu.cfs_quota_us": "20", "cpu/cpu.cfs_period_us": "10"},
    ],
    ids=["cgroup v2", "cgroup v1"],
)
def test_defaults_follow_the_container(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(settings, "CGROUPS", tmp_path)
    monkeypatch.setattr(settings, "usable_cpus", lambda: 64)
    assert (Settings().memory, Settings().workers, Settings(memory="64GiB").workers) == (GIB, 1, 2)


@pytest.mark.parametrize("workers", [1, 2, 4])
def test_the_workers_share_out_the_memory(workers):
    admission = Admission(Settings(memory="8GiB", workers=workers), 0, print)
    assert 4 * GIB < workers * (admission.bodies.capacity + admission.work.capacity) < 7 * GIB


def test_the_docs_list_every_setting_with_its_default():
    section = (ROOT / "docs/settings.md").read_text().split("\n## ")[1]
    rows = re.findall(r"^\| `OPSERVE_(\w+)` \| (.*?) ?\| (.*) \|$", section, re.MULTILINE)
    assert {name.lower(): meaning for name, _, meaning in rows} == {
        name: field.description for name, field in Settings.model_fields.items()
    }
    written = Settings(**{name.lower(): default.strip("`") for name, default, _ in rows if default})
    assert written == Settings()

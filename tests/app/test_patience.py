"""Callers that are slow or odd but honest get their replies, and a starved process goes on answering."""

import contextlib
import json
import resource
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

from tests.calling import (
    HOLDING_PLUGIN,
    MSGPACK,
    client_of,
    connected,
    first_output,
    head,
    holding,
    packed,
    reply_on,
)
from tests.serving import ROOT, Server, environment, free_port, serving, wait_until

HEALTH = b"GET /healthz HTTP/1.1\r\nhost: localhost\r\n\r\n"


def tiling(count):
    body = packed(np.ones(1, np.float32), np.array([count]))
    return head("/v1/ops/Tile", len(body), MSGPACK) + body


def rest_of(caller):
    return b"".join(iter(lambda: caller.recv(1 << 20), b""))


@pytest.fixture(scope="module")
def impatient():
    with serving(plugin=HOLDING_PLUGIN, stall_seconds=1) as running:
        yield running
        assert "Traceback" not in running.log


def test_a_slow_reader_gets_its_whole_reply(impatient):
    with socket.socket() as caller:
        # On loopback TCP would otherwise tell of progress only in steps of more than a second's reading.
        caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
        caller.connect(("127.0.0.1", impatient.port))
        caller.sendall(tiling(5_000_000).replace(b"host:", b"connection: close\r\nhost:"))
        received = b""
        for _ in range(24):
            received += caller.recv(8192, socket.MSG_WAITALL)
            time.sleep(1 / 8)
        received += rest_of(caller)
    assert first_output(received.partition(b"\r\n\r\n")[2]).sum() == 5_000_000


@pytest.mark.parametrize("count", [1, 5_000_000])
def test_a_caller_that_half_closes_gets_its_replies(impatient, count):
    with connected(impatient, tiling(count) * 2 + b"POST /v1/op") as caller:
        caller.shutdown(socket.SHUT_WR)
        before, *replies = rest_of(caller).split(b"HTTP/1.1 200 OK\r\n")
    assert before == b""
    assert [first_output(reply.partition(b"\r\n\r\n")[2]).sum() for reply in replies] == [count] * 2


def test_the_job_of_a_caller_that_half_closes_runs_on(impatient, tmp_path):
    with connected(impatient, holding(tmp_path / "job")) as caller:
        caller.shutdown(socket.SHUT_WR)
        wait_until((tmp_path / "job").exists, 10)
        time.sleep(0.4)
        (tmp_path / "job").unlink()
        assert reply_on(caller).json()["outputs"][0]["data"] == [2]


def test_a_caller_that_half_closes_and_leaves_later_stops_its_job(impatient, tmp_path):
    with connected(impatient, holding(tmp_path / "job")) as caller:
        caller.shutdown(socket.SHUT_WR)
        wait_until((tmp_path / "job").exists, 10)
    wait_until(lambda: not (tmp_path / "job").exists(), 10)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_sigterm_waits_for_headers_that_are_half_sent():
    request = tiling(3)
    with serving(drain_seconds=0) as running, contextlib.ExitStack() as stack:
        idle = stack.enter_context(connected(running, HEALTH))
        callers = {cut: stack.enter_context(connected(running, request[:cut])) for cut in (2, 12, 40)}
        assert reply_on(idle).status_code == 200
        running.process.terminate()
        assert idle.recv(1) == b""
        wait_until(lambda: not is_listening(running.port))
        for cut, caller in callers.items():
            caller.sendall(request[cut:])
            reply = reply_on(caller)
            assert (first_output(reply.content).tolist(), reply.headers["connection"]) == ([1, 1, 1], "close")
        assert running.process.wait(30) == 0


def test_logs_that_nobody_reads_hold_up_no_request():
    port = free_port()
    settings = environment(port=port, workers=1, access_log=True, plugin=HOLDING_PLUGIN, drain_seconds=0)
    command = [sys.executable, "-m", "app", "serve"]
    with subprocess.Popen(command, cwd=ROOT, env=settings, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            wait_until(lambda: is_listening(port))
            running = Server(f"http://127.0.0.1:{port}", process, None)
            with client_of(running) as client, connected(running) as caller:
                for _ in range(150):
                    assert client.post("/v1/ops/Break", json={"inputs": [1]}).status_code == 500
                for _ in range(1000):  # The log writes each of these characters as twelve.
                    caller.sendall(HEALTH.replace(b"healthz", b"%F0%9F%98%80" * 200))
                    assert reply_on(caller).status_code == 404
            accounted, dropped = 0, 0
            while accounted < 1150:
                count = json.loads(process.stdout.readline()).get("dropped_lines")
                accounted, dropped = accounted + (count or 1), dropped + (count or 0)
            assert accounted == 1150
            assert dropped > 0
            process.terminate()
            assert process.wait(30) == 0
        finally:
            process.kill()


def test_connections_leave_file_descriptors_for_first_uses():
    limited = ("sh", "-c", 'ulimit -n 128 && exec "$@"', "sh")
    with serving(prefix=limited) as running, client_of(running) as client, contextlib.ExitStack() as stack:
        assert client.get("/healthz").status_code == 200
        for _ in range(200):
            stack.enter_context(connected(running))
        with connected(running, HEALTH) as newcomer:
            assert reply_on(newcomer).status_code == 200
        replies = [client.get(path) for path in ("/metrics", "/openapi.json", "/")]
        replies.append(client.post("/v1/ops/Erf", json={"inputs": [[0.5]]}))
        replies.append(client.post("/v1/ops/Det/gradient", json={"inputs": [[[1, 2], [2, 4]]]}))
        assert [reply.status_code for reply in replies] == [200] * 5


@pytest.mark.skipif(sys.platform != "linux", reason="It changes another process's limits.")
def test_a_first_use_with_no_file_descriptor_at_all_may_be_tried_again():
    with serving() as running, client_of(running) as client:

        def first_uses():
            replies = [client.get(path) for path in ("/metrics", "/openapi.json", "/")]
            replies.append(client.post("/v1/ops/Det/gradient", json={"inputs": [[[1, 2], [2, 4]]]}))
            return {reply.status_code for reply in replies}

        assert client.get("/healthz").status_code == 200
        (worker,) = running.workers
        usual = resource.prlimit(worker, resource.RLIMIT_NOFILE)
        resource.prlimit(worker, resource.RLIMIT_NOFILE, (3, usual[1]))
        assert first_uses() - {200} == {503}
        resource.prlimit(worker, resource.RLIMIT_NOFILE, usual)
        assert first_uses() == {200}

"""The client against a scripted server, which answers as proxies and failing servers do."""

import asyncio
import contextlib
import gzip
import http.server
import socket
import threading
import zlib

import httpx
import msgspec
import numpy as np
import pytest

import opserve
from opserve import AsyncClient, Client
from opserve.client import clients

VALUES = np.arange(20_000, dtype=np.float32)
BODY = msgspec.msgpack.encode({"outputs": [{"name": "Y", "dtype": "float32", "shape": [20_000], "data": VALUES.data}]})
BUSY = b'{"status": 503, "code": "overloaded", "detail": "The server is full."}'
GZIPPED = b"Content-Encoding: gzip\r\n"
SILENCE = None


def reply(status, body, headers=b""):
    return b"HTTP/1.1 %d X\r\nConnection: close\r\n%bContent-Length: %d\r\n\r\n%b" % (status, headers, len(body), body)


GOOD = reply(200, BODY)


@contextlib.contextmanager
def scripted(*replies):
    """Answers each connection with the next reply, and closes it. Gives its URL and the requests that came."""
    remaining, seen, over = list(replies), [], threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            seen.append((self.path, self.rfile.read(int(self.headers["Content-Length"]))))
            if (answer := remaining.pop(0)) is SILENCE:
                over.wait()
            else:
                self.wfile.write(answer)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", seen
        finally:
            over.set()
            server.shutdown()


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The pauses that the client chooses, which it then does not wait for."""
    chosen, choose = [], clients._BaseClient._pause
    monkeypatch.setattr(clients._BaseClient, "_pause", lambda *arguments: chosen.append(choose(*arguments)) or 0)
    return chosen


@pytest.fixture(params=["blocking", "async"])
def call(request):
    def blocking(url, **options):
        with Client(url, **options) as client:
            return client.op("Relu")(VALUES)

    async def waiting(url, **options):
        async with AsyncClient(url, **options) as client:
            return await client.op("Relu")(VALUES)

    return blocking if request.param == "blocking" else lambda url, **options: asyncio.run(waiting(url, **options))


@pytest.mark.parametrize(
    "answer",
    [
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%b0\r\n\r\n"
        % b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in (BODY[:7], BODY[7:])),
        b"HTTP/1.0 200 OK\r\n\r\n" + BODY,
        b"HTTP/1.1 103 Early Hints\r\nLink: </>\r\n\r\n" + GOOD,
        reply(200, BODY, b"Set-Cookie: %b\r\n" % (b"a" * 9000)),
        reply(200, gzip.compress(BODY), GZIPPED),
        reply(200, zlib.compress(BODY), b"Content-Encoding: deflate\r\n"),
    ],
    ids=["chunked", "until closed", "interim", "long head", "gzip", "deflate"],
)
def test_every_framing_is_read_behind_a_prefix(call, answer):
    with scripted(answer) as (url, seen):
        result = call(f"{url}/prefix/")
    np.testing.assert_array_equal(result, VALUES)
    assert result.flags.writeable and result.flags.aligned
    assert [path for path, _ in seen] == ["/prefix/v1/ops/Relu"]


def test_a_lost_connection_and_a_503_are_tried_again_with_back_off(call, pauses):
    with scripted(b"", GOOD[:-100], reply(503, BUSY, b"Retry-After: 7\r\n"), GOOD) as (url, seen):
        np.testing.assert_array_equal(call(url), VALUES)
    assert seen == [seen[0]] * 4
    assert all(least <= pause <= 1.5 * least for pause, least in zip(pauses, [0.25, 0.5, 7], strict=True))


@pytest.mark.parametrize(
    ("replies", "error", "message"),
    [
        ([reply(503, BUSY)] * 2, opserve.UnavailableError, "^The server is full.$"),
        ([GOOD[:-1]] * 2, opserve.ConnectionFailedError, "before its reply was complete"),
        ([b"SSH-2.0\r\n"] * 2, opserve.ConnectionFailedError, "not valid HTTP"),
        ([reply(502, b"<h1>Bad\nGateway</h1>")] * 2, opserve.ServerError, "502: <h1>Bad Gateway</h1>"),
        ([reply(504, b"")], opserve.ServerError, "504"),
        ([reply(503, gzip.compress(BUSY), GZIPPED)] * 2, opserve.UnavailableError, "^The server is full.$"),
        ([reply(200, BODY, GZIPPED)], opserve.BadReplyError, "is damaged"),
        ([reply(301, b"")], opserve.StatusError, "301"),
        ([reply(200, b"<html>")], opserve.BadReplyError, "does not answer as opserve does"),
        ([reply(200, BODY.replace(b"float32", b"float64"))], opserve.BadReplyError, "takes 160000 bytes"),
    ],
)
def test_failures(call, replies, error, message):
    with scripted(*replies) as (url, seen), pytest.raises(error, match=message):
        call(url, retries=1)
    assert len(seen) == len(replies)


def test_the_502_of_a_proxy_that_lost_its_replica_is_tried_again(call, pauses):
    with scripted(reply(502, b"{}", b"Retry-After: 1\r\n"), GOOD) as (url, _):
        np.testing.assert_array_equal(call(url), VALUES)
    assert 1 <= pauses[0] <= 1.5


def test_headers_go_with_every_request():
    seen = []
    transport = httpx.MockTransport(lambda request: seen.append(request.headers) or httpx.Response(404))
    client = Client(api_key="k", headers={"X-Tenant": "blue\n", "User-Agent": "mine"}, transport=transport)
    for ask in (client.models, client.op("Relu")):
        with pytest.raises(opserve.NotFoundError):
            ask()
    sent = [(headers["x-tenant"], headers["user-agent"], headers["authorization"]) for headers in seen]
    assert sent == [("blue", "mine", "Bearer k")] * 2


def test_a_header_reaches_the_server(call, server):
    with pytest.raises(opserve.AccessError):
        call(server.url, headers={"Origin": "https://elsewhere.example"})


@pytest.mark.parametrize(
    ("headers", "message"),
    [
        ({"X-A": "1\r\nX-B: 2"}, "line break"),
        ({"X-A: 1\r\nX-B": "2"}, "name of a header"),
        ({"X-A": 1}, "must be text"),
        ({"Content-Length": "1"}, "cannot be given"),
        ({"Authorization": "Basic a"}, "only one"),
    ],
)
def test_a_header_that_would_corrupt_the_request_is_refused(headers, message):
    with pytest.raises(opserve.ArgumentError, match=message):
        Client(api_key="k", headers=headers)


def test_a_time_out_is_not_tried_again(call, pauses):
    with scripted(SILENCE) as (url, _), pytest.raises(opserve.TimedOutError):
        call(url, timeout=0.2)
    assert pauses == []


def test_nobody_listens(call, pauses):
    with socket.socket() as held, pytest.raises(opserve.ConnectionFailedError, match=r"127\.0\.0\.1"):
        held.bind(("127.0.0.1", 0))
        call(f"http://127.0.0.1:{held.getsockname()[1]}")
    assert len(pauses) == 3


def test_a_connection_that_died_while_idle_is_replaced():
    kept_alive = GOOD.replace(b"Connection: close\r\n", b"")
    with scripted(kept_alive, kept_alive) as (url, _), Client(url, retries=1) as client:
        for _ in range(2):
            np.testing.assert_array_equal(client.op("Relu")(1), VALUES)


def test_a_cancelled_call_leaves_no_connection_to_reuse(pauses):
    async def main(url, seen):
        async with AsyncClient(url, retries=0, timeout=20) as client:
            task = asyncio.create_task(client.op("Relu")(1))
            while not seen:
                await asyncio.sleep(0.005)
            task.cancel()
            await asyncio.wait([task])
            return await client.op("Relu")(1)

    with scripted(SILENCE, GOOD) as (url, seen):
        np.testing.assert_array_equal(asyncio.run(main(url, seen)), VALUES)

"""No process or event loop uses a connection that another opened, over plain HTTP and over real TLS."""

import asyncio
import contextlib
import copy
import functools
import http.server
import multiprocessing
import pickle
import ssl
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import httpx
import msgspec
import numpy as np
import pytest
import trustme

from opserve import ArgumentError, AsyncClient, Client, node

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


class Echo(http.server.BaseHTTPRequestHandler):
    """Answers with the number that was sent, and the number of the connection that it came on."""

    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def handle(self):
        self.number = next(self.server.numbers)
        with contextlib.suppress(OSError):
            super().handle()

    def do_POST(self):
        (sent,) = msgspec.msgpack.decode(self.rfile.read(int(self.headers["Content-Length"])))["inputs"]
        output = {"name": "Y", "dtype": "int64", "shape": [2], "data": np.array([sent, self.number]).tobytes()}
        body = msgspec.msgpack.encode({"outputs": [output]})
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    made, path = trustme.CA(), tmp_path_factory.mktemp("tls") / "authority.pem"
    made.cert_pem.write_to_path(path)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    made.issue_cert("127.0.0.1").configure_cert(context)
    return context, str(path)


@contextlib.contextmanager
def echoing(context=None):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        server.numbers = iter(range(1000))
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        try:
            yield f"http{'s' * bool(context)}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Wrapper(httpx.BaseTransport, httpx.AsyncBaseTransport):
    def __init__(self, inner):
        self.inner = inner

    def handle_request(self, request):
        return self.inner.handle_request(request)

    async def handle_async_request(self, request):
        return await self.inner.handle_async_request(request)

    def close(self):
        self.inner.close()

    async def aclose(self):
        await self.inner.aclose()


def trusting(kind, path):
    return kind(verify=ssl.create_default_context(cafile=path))


@pytest.fixture(params=["http", "https", "instance", "wrapper", "function"])
def make(request, authority, monkeypatch):
    """Makes a client of the given class. Only `https` trusts the certificate without being given a transport."""
    context, path = authority
    if request.param == "https":
        monkeypatch.setenv("SSL_CERT_FILE", path)

    def client(kind):
        function = functools.partial(
            trusting, httpx.HTTPTransport if kind is Client else httpx.AsyncHTTPTransport, path
        )
        transports = {"instance": function(), "wrapper": Wrapper(function()), "function": function}
        return kind(url, retries=0, timeout=20, transport=transports.get(request.param))

    with echoing(None if request.param == "http" else context) as url:
        yield client


def in_children(function, values):
    """What the function gives for each value, each in a fork of its own."""
    forking = multiprocessing.get_context("fork")
    results = forking.Queue()
    children = [forking.Process(target=lambda x: results.put((x, function(x))), args=(x,)) for x in values]
    for child in children:
        child.start()
    for child in children:
        child.join(30)
        child.kill()
    assert [child.exitcode for child in children] == [0] * len(children)
    return [result for _, result in sorted(results.get() for _ in children)]


def assert_apart(replies):
    """The caller at index k sent k twice. It got k back twice, on one connection that no other caller had."""
    assert [[sent for sent, _ in pair] for pair in replies] == [[k, k] for k in range(len(replies))]
    assert all(first == second for first, second in replies)
    assert len({first[1] for first, _ in replies}) == len(replies)


def twice(client, value):
    return [client.op("Echo")(value).tolist() for _ in range(2)]


async def twice_async(client, value):
    return [(await client.op("Echo")(value)).tolist() for _ in range(2)]


def test_each_fork_has_its_own_connection(make):
    with make(Client) as client:

        def child(value):
            with client:
                return twice(client, value)

        before = twice(client, 0)
        assert_apart([before, *in_children(child, [1, 2, 3])])
        assert twice(client, 0) == before


def test_a_fork_inside_an_event_loop_has_its_own_connection(make):
    async def main():
        async with make(AsyncClient) as client:
            before = await twice_async(client, 0)
            assert_apart([before, *in_children(lambda value: asyncio.run(twice_async(client, value)), [1, 2])])
            assert await twice_async(client, 0) == before

    asyncio.run(main())


def test_each_event_loop_has_its_own_connection(make):
    client = make(AsyncClient)
    in_turn = [asyncio.run(twice_async(client, value)) for value in (0, 1)]
    with ThreadPoolExecutor(2) as threads:
        at_once = list(threads.map(lambda value: asyncio.run(twice_async(client, value)), (2, 3)))
    assert_apart(in_turn + at_once)
    asyncio.run(client.aclose())


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_works_after_the_original_is_closed(make, duplicate):
    with make(Client) as client:
        before = twice(client, 0)
        other = duplicate(client)
    with other:
        assert_apart([before, twice(other, 1)])


@pytest.mark.parametrize("make", ["http", "https", "function"], indirect=True)
def test_a_used_client_can_be_pickled(make):
    with make(Client) as client:
        assert_apart([twice(client, 0), twice(pickle.loads(pickle.dumps(client)), 1)])
    client = make(AsyncClient)
    first = asyncio.run(twice_async(client, 0))
    assert_apart([first, asyncio.run(twice_async(pickle.loads(pickle.dumps(client)), 1))])


def test_targets_go_to_a_process_pool(server):
    with Client(server.url) as client, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert list(pool.map(client.op("Neg"), range(4))) == [0, -1, -2, -3]
        assert pool.submit(client.graph([node("Abs", "x", "y")]), x=-2).result() == 2
        assert pool.submit(client.model("dense").gradient, x=[[0, 0, 0]]).result().gradients["x"].shape == (1, 3)
        assert copy.deepcopy(client.op("Neg"))(5) == -5


def test_a_new_client_in_a_fork_leaves_the_connections_of_a_used_transport_alone():
    transport = httpx.HTTPTransport()
    with echoing() as url, Client(url, transport=transport) as client:
        before = twice(client, 0)
        assert_apart([before, *in_children(lambda value: twice(Client(url, transport=transport), value), [1, 2])])
        assert twice(Client(url, transport=transport), 0) == before == twice(client, 0)


def test_a_transport_that_cannot_be_copied_is_refused_in_a_fork():
    class Opaque(httpx.BaseTransport):
        def handle_request(self, request):
            return httpx.Response(200, json={"models": []})

    def child(_):
        with pytest.raises(ArgumentError, match="a function that makes one"):
            client.models()

    client = Client(transport=Opaque())
    assert in_children(lambda _: client.models(), [0]) == [[]]
    assert client.models() == []
    in_children(child, [0])


def test_pickling_a_transport_of_httpx_names_the_way_out():
    with pytest.raises(ArgumentError, match="a function that makes one"):
        pickle.dumps(Client(transport=httpx.HTTPTransport()))

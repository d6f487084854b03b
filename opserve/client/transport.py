"""httpx transports for plain HTTP. httpx's own take longer over a small call than the server does, and copy bodies."""

import asyncio
import collections
import contextlib
import socket
import time

import httpx

from opserve.client.http11 import ReplyReader, request_pieces

# Servers and proxies close idle connections, most of them later than this.
_IDLE_SECONDS = 4.0


class _Pool:
    """The idle connections to one server. Threads share it through the deque's atomic methods."""

    def __init__(self) -> None:
        self._idle: collections.deque[tuple[socket.socket, float]] = collections.deque()

    def take(self) -> socket.socket | None:
        try:
            connection, since = self._idle.pop()
        except IndexError:
            return None
        if time.monotonic() - since < _IDLE_SECONDS:
            return connection
        connection.close()
        self.clear()
        return None

    def give(self, connection: socket.socket, reusable: bool) -> None:
        if reusable:
            self._idle.append((connection, time.monotonic()))
        else:
            connection.close()

    def clear(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop()[0].close()

    def failed(self, error: BaseException, connection: socket.socket | None) -> BaseException:
        """What to raise for `error`."""
        if connection is not None:
            connection.close()
        if isinstance(error, TimeoutError):
            return httpx.ConnectTimeout("It timed out") if connection is None else httpx.ReadTimeout("It timed out")
        if isinstance(error, OSError | httpx.TransportError):
            self.clear()  # If the server has restarted, the other connections are dead too.
        if isinstance(error, OSError):
            return httpx.NetworkError(error.strerror or str(error))
        return error

    def __del__(self) -> None:
        self.clear()


def _address(request: httpx.Request) -> tuple[str, int]:
    return request.url.raw_host.decode(), request.url.port or 80


class PlainTransport(httpx.BaseTransport):
    def __init__(self) -> None:
        self._pool = _Pool()

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        timeouts = request.extensions["timeout"]
        connection, reader, whole = self._pool.take(), ReplyReader(), True
        try:
            if connection is None:
                connection = socket.create_connection(_address(request), timeouts["connect"])
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            _limit(connection, timeouts["write"])
            try:
                for piece in request_pieces(request):
                    connection.sendall(piece)
            except ConnectionError:
                whole = False  # The server may have refused the request early, and said why.
            _limit(connection, timeouts["read"])
            while (response := reader.received(connection.recv_into(reader.space))) is None:
                pass
        except BaseException as error:
            raise self._pool.failed(error, connection) from None
        finally:
            reader.close()
        self._pool.give(connection, whole and reader.reusable)
        return response

    def close(self) -> None:
        self._pool.clear()


class AsyncPlainTransport(httpx.AsyncBaseTransport):
    def __init__(self) -> None:
        self._pool = _Pool()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        timeouts, loop = request.extensions["timeout"], asyncio.get_running_loop()
        connection, reader, whole = self._pool.take(), ReplyReader(), True
        try:
            if connection is None:
                async with asyncio.timeout(timeouts["connect"]):
                    connection = await _connect(loop, *_address(request))
            try:
                for piece in request_pieces(request):
                    async with asyncio.timeout(timeouts["write"]):
                        await loop.sock_sendall(connection, piece)
            except ConnectionError:
                whole = False
            response = None
            while response is None:
                async with asyncio.timeout(timeouts["read"]):
                    response = reader.received(await loop.sock_recv_into(connection, reader.space))
        except BaseException as error:
            raise self._pool.failed(error, connection) from None
        finally:
            reader.close()
        self._pool.give(connection, whole and reader.reusable)
        return response

    async def aclose(self) -> None:
        self._pool.clear()


def _limit(connection: socket.socket, seconds: float | None) -> None:
    if connection.gettimeout() != seconds:  # Setting it is a system call.
        connection.settimeout(seconds)


async def _connect(loop: asyncio.AbstractEventLoop, host: str, port: int) -> socket.socket:
    """What `socket.create_connection` does: the first of the host's addresses that answers."""
    failure = OSError("The host has no address")
    for family, kind, protocol, _, address in await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM):
        with contextlib.ExitStack() as unless_connected:
            try:
                connection = unless_connected.enter_context(socket.socket(family, kind, protocol))
                connection.setblocking(False)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await loop.sock_connect(connection, address)
            except OSError as error:
                failure = error
                continue
            unless_connected.pop_all()
            return connection
    raise failure

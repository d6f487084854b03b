"""HTTP/1.1 on httptools, in place of uvicorn's own protocol class.

That class spends a task, a timer and two writes on each request, which is more than a small op takes, and it has no
limits on stalls, headers or pipelining.
"""

import asyncio
from collections import deque
from collections.abc import Iterable
from http import HTTPStatus
from typing import Any, cast
from urllib.parse import unquote

import httptools
from uvicorn import Config
from uvicorn.server import ServerState

from app.errors import HttpError, error_reply, logger
from app.http.crowding import descriptors_for_connections, shed
from app.http.cycle import Cycle
from app.http.handover import Handover
from app.http.sockets import undelivered_bytes, was_reset
from app.reply import SLICE
from ops.core.errors import OpError

SLOWEST_BYTES_PER_SECOND = 16_384
MAX_HEADER_BYTES = 65_536
MAX_HEADERS = 128
MAX_PIPELINED = 16
MAX_UNTAKEN_BYTES = 1 << 18
# A request may be on its way when the worker stops.
LAST_IDLE_SECONDS = 0.3

_REPLY_START = b"HTTP/1.1 "
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}
_ASGI = {"version": "3.0", "spec_version": "2.3"}


class WorkerState(ServerState):
    successor: Handover | None = None
    """Set once the worker is being replaced."""
    latest: Cycle | None = None
    """The last request to have arrived whole."""


class Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, config: Config, server_state: WorkerState, used: bool = False, **_: Any) -> None:
        self.loop = asyncio.get_running_loop()
        self.drained: asyncio.Future[None] | None = None
        """Set while the transport's buffer is full."""
        self.opened = self.loop.time()
        self.used = used
        """Whether it has carried a request, and so may stay idle for long."""
        self._app = config.loaded_app
        self._server: Any = server_state
        self._parser = httptools.HttpRequestParser(self)
        self._idle_seconds: float = config.timeout_keep_alive
        self._retired = server_state.lame_duck or not self._idle_seconds
        self._cycles: deque[Cycle] = deque()
        """The request being answered, and any that were sent without waiting for it."""
        self._arriving: Cycle | None = None
        """The request whose body is being read."""
        self._next: asyncio.Future[None] | None = None
        self._url = b""
        self._headers: list[tuple[bytes, bytes]] = []
        self._expects_continue = self._paused = self._deaf = self._half_closed = False
        self._head_bytes = 0
        """Received since the last byte of a body or the end of a head: headers, or the trailers of a chunked body."""
        self._untaken = self._moved = self._undelivered = 0
        self._stalled = self._probed_seconds = 0.0
        self._sent_ahead = 0
        """How many bytes of the next reply have gone out as probes."""

    # What the transport calls

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._client = (transport.get_extra_info("peername") or ())[:2] or None
        self._server.connections.add(self)
        task = self.loop.create_task(self._answer_each())
        self._server.tasks.add(task)
        task.add_done_callback(self._server.tasks.discard)
        if len(self._server.connections) > (most := descriptors_for_connections()):
            shed(self._server.connections, most, "the limit on open files", newcomer=self)
        self.pass_on()

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(self)
        del self._parser  # It refers back to us.
        self._abandon()

    def data_received(self, data: bytes) -> None:
        if self._deaf:
            return
        self._moved += len(data)
        self._head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self._refuse(HttpError(400, "malformed_request", "The request is not valid HTTP/1.1."))
        if self._head_bytes > MAX_HEADER_BYTES or len(self._headers) > MAX_HEADERS:
            detail = f"The headers pass the limit of {MAX_HEADER_BYTES} bytes or {MAX_HEADERS} lines."
            self._refuse(HttpError(431, "header_limit", detail))
        elif len(self._cycles) > MAX_PIPELINED:
            self._hear_no_more()
        elif self._untaken > MAX_UNTAKEN_BYTES and not self._paused and not self.transport.is_closing():
            self._paused = True
            self.transport.pause_reading()

    def eof_received(self) -> bool:
        """Returns whether to stay open: a caller that has finished sending may still be reading."""
        if self.is_served:
            self._half_closed = True
            self._hear_no_more()
            self._probe(0)
        return self._half_closed

    def pause_writing(self) -> None:
        self.drained = self.loop.create_future()

    def resume_writing(self) -> None:
        self._moved += SLICE
        drained, self.drained = self.drained, None
        _resolve(drained)

    # What the parser calls

    def on_url(self, url: bytes) -> None:
        if not self._url:
            self._stalled = 0.0  # The time spent idle does not count against this request.
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name == b"expect":
            self._expects_continue = value.lower().startswith(b"100-continue")
        self._headers.append((name, value.rstrip()))

    def on_headers_complete(self) -> None:
        parser = self._parser
        if parser.should_upgrade() or len(self._headers) > MAX_HEADERS:
            return
        url, version = self._url, parser.get_http_version()
        raw_path, _, query = url.partition(b"?")
        if not url.startswith(b"/"):
            raw_path = httptools.parse_url(url).path or b"/"
        scope = {
            "type": "http",
            "asgi": _ASGI,
            "http_version": version,
            "method": parser.get_method().decode(),
            "scheme": "http",
            "path": unquote(raw_path) if b"%" in raw_path else raw_path.decode(),
            "raw_path": raw_path,
            "query_string": query,
            "headers": self._headers,
            "client": self._client,
        }
        keep_alive = version == "1.1" and parser.should_keep_alive() and not (self._retired or self._server.successor)
        self._arriving = Cycle(self, scope, keep_alive, self._expects_continue)
        self._cycles.append(self._arriving)
        self._url, self._headers, self._head_bytes, self._expects_continue = b"", [], 0, False
        _resolve(self._next)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        if (cycle := self._arriving) is not None and not cycle.answered:
            self._untaken += len(body)
            cycle.chunks.append(body)
            cycle.wake()

    def on_message_complete(self) -> None:
        if (cycle := self._arriving) is None:
            return
        self._arriving, self._headers, self._head_bytes, self._stalled, self.used = None, [], 0, 0.0, True
        cycle.received = True
        latest, self._server.latest = self._server.latest, cycle
        if latest is None or latest.answered:
            cycle.scope["is_alone"] = True
        else:
            latest.scope["is_alone"] = False
        if not cycle.chunks:
            cycle.chunks.append(b"")
            cycle.wake()
        if cycle.answered and not cycle.keep_alive:
            self.transport.close()

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 with each request. The parser then stops short of the body, so start again."""
        lines = [b"%b: %b\r\n" % header for header in self._headers if header[0] != b"upgrade"]
        if len(lines) == len(self._headers):
            self._refuse(HttpError(405, "method_not_allowed", "This is not a proxy."))
            return
        head = b"%b %b HTTP/1.1\r\n%b\r\n" % (self._parser.get_method(), self._url, b"".join(lines))
        self._parser, self._url, self._headers, self._head_bytes = httptools.HttpRequestParser(self), b"", [], 0
        if len(self._cycles) <= MAX_PIPELINED:
            self.data_received(head + rest)

    def _refuse(self, error: HttpError) -> None:
        """While an earlier request is being answered, the error would pass for its reply."""
        if self.is_served:
            self._hear_no_more()
        else:
            self.drop(error)

    def _hear_no_more(self) -> None:
        """Answer the first whole requests and then close, which tells the caller to send the others again."""
        while len(self._cycles) > MAX_PIPELINED or not self._cycles[-1].received:
            self._cycles.pop()
        self._cycles[-1].keep_alive, self._deaf = False, True

    # Answering

    async def _answer_each(self) -> None:
        cycles = self._cycles
        while not self.transport.is_closing():
            if not cycles:
                self._next = self.loop.create_future()
                await self._next
                continue
            cycle = cycles[0]
            try:
                await self._app(cycle.scope, cycle.receive, cycle.send)
            except Exception:
                logger.exception("A request failed.")
            cycles.popleft()
            if cycle.chunks:
                self.taken(sum(map(len, cycle.chunks)))
                cycle.chunks.clear()
            if not cycle.answered:
                self.transport.abort()
            elif cycle.received and not cycle.keep_alive:
                # While a body is still arriving, closing would reset the connection before the caller read the reply.
                self.transport.close()
            elif self._server.successor:
                self.pass_on()

    def taken(self, count: int) -> None:
        self._untaken -= count
        if self._paused and self._untaken <= MAX_UNTAKEN_BYTES and not self.transport.is_closing():
            self._paused = False
            self.transport.resume_reading()

    def head(self, status: int, headers: Iterable[tuple[bytes, bytes]], keep_alive: bool) -> bytes:
        lines = [_STATUS_LINES[status]]
        for name, value in (*self._server.default_headers, *headers):
            lines += (name, b": ", value, b"\r\n")
        lines.append(b"\r\n" if keep_alive else b"connection: close\r\n\r\n")
        if self._sent_ahead:
            lines[0], self._sent_ahead, self._probed_seconds = lines[0][self._sent_ahead :], 0, 0.0
        return b"".join(lines)

    def _probe(self, elapsed: float) -> None:
        """A caller that has left looks like one that has half-closed, until it is sent something and resets.

        All replies begin alike, so those bytes can go ahead: one now, and the others at growing intervals.
        """
        if not self._cycles or self._cycles[0].replying or self.transport.is_closing():
            return
        self._probed_seconds += elapsed
        if self._probed_seconds >= 2**self._sent_ahead - 1 and self._sent_ahead < len(_REPLY_START):
            self.transport.write(_REPLY_START[self._sent_ahead :][:1])
            self._sent_ahead += 1
        elif was_reset(self.transport):
            self.transport.abort()

    def _abandon(self) -> None:
        for cycle in self._cycles:
            cycle.gone = True
            cycle.wake()
        _resolve(self._next)
        _resolve(self.drained)

    # What the server calls

    def retire(self, within: float = 0) -> None:
        """Close after the next reply."""
        self._retired = True
        for cycle in self._cycles:
            cycle.keep_alive = cycle.keep_alive and cycle.replying

    def shutdown(self) -> None:
        """Close after the reply to a request of which anything has arrived, or else in a moment."""
        self._retired, self.used, self._idle_seconds = True, True, min(self._idle_seconds, LAST_IDLE_SECONDS)
        if self._cycles and not self._url:
            self._cycles[-1].keep_alive = False

    def pass_on(self) -> None:
        """If the worker has a successor and nothing is under way, give it the socket, unknown to the caller."""
        successor, transport = self._server.successor, self.transport
        if not successor or self._cycles or self.is_sending or transport.is_closing():
            return
        descriptor = transport.get_extra_info("socket").fileno()
        if not transport.get_write_buffer_size() and successor.give(descriptor, self.used):
            transport.close()

    @property
    def is_open(self) -> bool:
        return not self.transport.is_closing()

    @property
    def is_served(self) -> bool:
        """Whether a whole request has arrived and is being answered."""
        return bool(self._cycles) and self._cycles[0].received

    @property
    def is_sending(self) -> bool:
        """Whether part of a request has arrived."""
        return bool(self._arriving or self._head_bytes or self._url)

    @property
    def is_active(self) -> bool:
        """Whether it has been in use since the last inspection, and is to stay open."""
        return not self._retired and bool(self._moved or self._cycles)

    def inspect(self, elapsed: float, patience: float) -> None:
        """Called now and then. Drops a caller that has kept us waiting, to send or to read, beyond `patience`."""
        self.pass_on()
        if self._half_closed:
            self._probe(elapsed)
        unread = undelivered_bytes(self.transport)
        moved, self._moved, self._undelivered = self._moved + max(self._undelivered - unread, 0), 0, unread
        if not unread and (self.is_served or self._paused):
            self._stalled = 0.0
            return
        self._stalled = max(0.0, self._stalled + elapsed - moved / SLOWEST_BYTES_PER_SECOND)
        if self.used and not (unread or self.is_sending):
            if self._stalled > self._idle_seconds:
                self.transport.close()
        elif self._stalled > patience:
            detail = f"The request arrived too slowly for {patience:g} seconds (OPSERVE_STALL_SECONDS)."
            self.drop(HttpError(408, "request_timeout", detail))

    def drop(self, error: OpError) -> None:
        """End the connection, with the error as its reply unless a reply is under way or has been given."""
        cycle = self._cycles[0] if self._cycles else self._arriving
        self._abandon()
        if (cycle and cycle.replying) or self.transport.get_write_buffer_size():
            self.transport.abort()
        if self.transport.is_closing():
            return
        headers, (body,), status = error_reply(error, cycle.scope["path"] if cycle else self._url.decode("latin-1"))
        self.transport.write(self.head(status, [*headers, (b"content-length", b"%d" % len(body))], False) + body)
        self.transport.close()


def _resolve(future: asyncio.Future[None] | None) -> None:
    if future is not None and not future.done():
        future.set_result(None)

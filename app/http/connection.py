"""uvicorn's HTTP connection, with the limits that only the connection can keep: on stalls, headers and pipelining."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from app.errors import HttpError, error_reply
from app.reply import SLICE

SLOWEST_BYTES_PER_SECOND = 16_384
MAX_HEADER_BYTES = 65_536
MAX_HEADERS = 128
MAX_PIPELINED = 16


class Connection(HttpToolsProtocol):
    _moved = 0
    _stalled = 0.0
    _head_bytes = 0
    """Received since the last byte of a body or the end of a head: headers, or the trailers of a chunked body."""
    _in_head = True
    _running: RequestResponseCycle | None = None

    def data_received(self, data: bytes) -> None:
        self._moved += len(data)
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEADER_BYTES or (self.headers and len(self.headers) > MAX_HEADERS):
            detail = f"The headers pass the limit of {MAX_HEADER_BYTES} bytes or {MAX_HEADERS} lines."
            self.drop(HttpError(431, "header_limit", detail))
        elif self.pipeline and (len(self.pipeline) > MAX_PIPELINED or len(self.cycle.body) > SLICE):
            # uvicorn reads on after each reply, so requests sent without waiting would pile up without end.
            self.pipeline.clear()
            self._abandon()
            self.transport.abort()

    def on_headers_complete(self) -> None:
        self._in_head, self._head_bytes = False, 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle
        super()._start_asgi_task(cycle, app)

    def connection_lost(self, exc: Exception | None) -> None:
        self._abandon()
        super().connection_lost(exc)

    def _abandon(self) -> None:
        """Tell the request being answered that its caller has gone. uvicorn tells only the last one received."""
        if self._running is not None and not self._running.response_complete:
            self._running.disconnected = True
            self._running.message_event.set()

    @property
    def is_served(self) -> bool:
        """Whether a whole request has arrived and is being answered."""
        return self._in_head and self._running is not None and not self._running.response_complete

    def on_message_complete(self) -> None:
        self._in_head, self._stalled = True, 0.0
        super().on_message_complete()

    def resume_writing(self) -> None:
        self._moved += SLICE
        super().resume_writing()

    def inspect(self, elapsed: float, patience: float) -> None:
        """Called now and then. Drops a caller that has kept us waiting, to send or to read, beyond `patience`."""
        moved, self._moved = self._moved, 0
        unread = self.transport.get_write_buffer_size() > 0
        answering = self.cycle is not None and not self.cycle.response_complete
        unsent = not self.flow.read_paused and not (self._in_head and (answering or self.timeout_keep_alive_task))
        if not (unread or unsent):
            self._stalled = 0.0
            return
        self._stalled = max(0.0, self._stalled + elapsed - moved / SLOWEST_BYTES_PER_SECOND)
        if self._stalled > patience:
            detail = f"The request arrived too slowly for {patience:g} seconds (OPSERVE_STALL_SECONDS)."
            self.drop(HttpError(408, "request_timeout", detail))

    def drop(self, error: HttpError) -> None:
        """End the connection, with the error as its reply unless a reply is under way or has been given."""
        transport: asyncio.Transport = self.transport
        self._abandon()
        cycle = self._running
        replied = cycle is not None and cycle.response_started and not (self._in_head and cycle.response_complete)
        if replied or transport.get_write_buffer_size():
            transport.abort()
        if transport.is_closing():
            return
        headers, (body,), status = error_reply(error, self.scope.get("path", "") if self.scope else "")
        headers += [(b"content-length", b"%d" % len(body)), (b"connection", b"close")]
        transport.write(STATUS_LINE[status] + b"".join(b"%b: %b\r\n" % line for line in headers) + b"\r\n" + body)
        transport.close()

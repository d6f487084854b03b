"""uvicorn's HTTP connection, with the limits that only the connection can keep: on stalls and on headers."""

import asyncio

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from app.errors import HttpError, error_reply
from app.reply import SLICE

SLOWEST_BYTES_PER_SECOND = 16_384
MAX_HEADER_BYTES = 65_536


class Connection(HttpToolsProtocol):
    _moved = 0
    _stalled = 0.0
    _head_bytes = 0
    _in_head = True

    def data_received(self, data: bytes) -> None:
        self._moved += len(data)
        if self._in_head:
            self._head_bytes += len(data)
        super().data_received(data)
        if self._in_head and self._head_bytes > MAX_HEADER_BYTES:
            self._refuse(HttpError(431, "header_limit", f"The headers pass the limit of {MAX_HEADER_BYTES} bytes."))

    def on_headers_complete(self) -> None:
        self._in_head, self._head_bytes = False, 0
        super().on_headers_complete()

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
        if self._stalled <= patience:
            return
        if unread or (self.cycle is not None and self.cycle.response_started and not self._in_head):
            self.transport.abort()
        else:
            detail = f"The request arrived too slowly for {patience:g} seconds (OPSERVE_STALL_SECONDS)."
            self._refuse(HttpError(408, "request_timeout", detail))

    def _refuse(self, error: HttpError) -> None:
        transport: asyncio.Transport = self.transport
        if transport.is_closing():
            return
        ((_, media_type),), (body,), status = error_reply(error, self.scope.get("path", "") if self.scope else "")
        head = b"content-type: %b\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % (media_type, len(body))
        transport.write(STATUS_LINE[status] + head + body)
        transport.close()

"""One request and its reply on a connection, as the ASGI application sees them."""

import asyncio
from collections.abc import Iterable
from typing import Protocol

from starlette.types import Message, Scope

from opserve.packing import JOINED_BYTES, Chunks


class Channel(Protocol):
    """What a cycle needs of its connection."""

    loop: asyncio.AbstractEventLoop
    transport: asyncio.Transport
    drained: asyncio.Future[None] | None

    def taken(self, count: int) -> None: ...

    def head(self, status: int, headers: Iterable[tuple[bytes, bytes]], keep_alive: bool) -> bytes: ...


class Cycle:
    """Replies must have a Content-Length, or no body. Short pieces are held back to share a write with the next."""

    __slots__ = (
        "_connection", "_held", "_waiter", "answered", "chunks", "expects_continue", "gone", "keep_alive", "received",
        "replying", "scope",
    )  # fmt: skip

    def __init__(self, connection: Channel, scope: Scope, keep_alive: bool, expects_continue: bool) -> None:
        self._connection = connection
        self._held: Chunks = []
        self._waiter: asyncio.Future[None] | None = None
        self.scope = scope
        self.keep_alive = keep_alive
        self.expects_continue = expects_continue
        self.chunks: list[bytes] = []
        self.received = self.replying = self.answered = self.gone = False

    def wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    async def receive(self) -> Message:
        connection = self._connection
        if self.expects_continue and not (self.gone or self.received):
            self.expects_continue = False
            connection.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while not (self.chunks or self.gone or self.answered):
            self._waiter = connection.loop.create_future()
            await self._waiter
        if self.gone or self.answered:
            return {"type": "http.disconnect"}
        if len(self.chunks) > 8:
            self.chunks = [b"".join(self.chunks)]
        body = self.chunks.pop(0)
        connection.taken(len(body))
        return {"type": "http.request", "body": body, "more_body": bool(self.chunks) or not self.received}

    async def send(self, message: Message) -> None:
        connection = self._connection
        if connection.drained is not None:
            await connection.drained
        if self.gone or connection.transport.is_closing():
            return
        if not self.replying:
            self.replying = True
            # A caller that was never told to continue may or may not send its body, so nothing can follow.
            self.keep_alive = self.keep_alive and (self.received or not self.expects_continue)
            self._held.append(connection.head(message["status"], message.get("headers", ()), self.keep_alive))
            return
        body, more = message.get("body", b""), message.get("more_body", False)
        if body and self.scope["method"] != "HEAD":
            self._held.append(body)
        if self._held and not (more and len(body) < JOINED_BYTES and len(self._held) < 64):
            connection.transport.writelines(self._held)
            self._held = []
        if not more:
            self.answered = True
            self.wake()

"""A transport for each process and each event loop.

Two processes on one connection get each other's replies, and a connection works only in the event loop that opened it.
"""

import asyncio
import copy
import os
import weakref
from collections.abc import AsyncGenerator, Callable
from typing import Any, Generic, NamedTuple, Self, TypeVar

import httpx

from opserve.client.errors import ArgumentError

Transport = TypeVar("Transport", httpx.BaseTransport, httpx.AsyncBaseTransport)
Loop = asyncio.AbstractEventLoop

# Gathering thousands of calls should overflow neither the server's queue nor this process's open files.
CONCURRENT_CALLS = 32

_TRANSPORTS = (httpx.BaseTransport, httpx.AsyncBaseTransport)
_POOLED = (httpx.HTTPTransport, httpx.AsyncHTTPTransport)
_CONNECTIONLESS = (httpx.MockTransport, httpx.ASGITransport, httpx.WSGITransport)
_ADVICE = "Give `transport` a function that makes one."

_first_users: dict[int, tuple[int, weakref.ref[Loop] | None]] = {}
"""By the id of each transport that a caller made, since several clients may be given the same one."""


def _is_first_user(transport: object, loop: Loop | None) -> bool:
    user = (os.getpid(), None if loop is None else weakref.ref(loop))
    if (first := _first_users.setdefault(id(transport), user)) is user:
        weakref.finalize(transport, _first_users.pop, id(transport), None)
    return first == user


def _unconnected(transport: Any) -> Any:
    """A transport with the same settings, and none of the connections."""
    if isinstance(transport, _CONNECTIONLESS):
        return transport
    wrapped = {name: _unconnected(value) for name, value in vars(transport).items() if isinstance(value, _TRANSPORTS)}
    if not wrapped and not isinstance(transport, _POOLED):
        name = type(transport).__name__
        raise ArgumentError(f"Another process or event loop has used this {name}, and owns its connections. {_ADVICE}")
    twin: Any = copy.copy(transport)
    vars(twin).update(wrapped)
    if isinstance(transport, _POOLED):
        # httpx has no public way. Closing the inherited pool could wait for ever on a lock that was held at the fork.
        twin._pool = pool = copy.copy(twin._pool)
        pool._connections, pool._requests, pool._optional_thread_lock = [], [], type(pool._optional_thread_lock)()
    return twin


class _Transports(Generic[Transport]):
    """Copying or pickling it keeps only the source: a transport, or a function that makes one."""

    def __init__(self, source: Transport | Callable[[], Transport]) -> None:
        self._source: Transport | Callable[[], Transport] = source

    def _open(self, loop: Loop | None) -> Transport:
        source: Any = self._source() if callable(self._source) else self._source
        transport: Transport = source if _is_first_user(source, loop) else _unconnected(source)
        return transport

    def __deepcopy__(self, _: object) -> Self:
        return type(self)(self._source)

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self._source, _POOLED):
            raise ArgumentError(f"The certificates in an {type(self._source).__name__} cannot be pickled. {_ADVICE}")
        return type(self), (self._source,)


class ProcessTransports(_Transports[httpx.BaseTransport]):
    def __init__(self, source: httpx.BaseTransport | Callable[[], httpx.BaseTransport]) -> None:
        super().__init__(source)
        self._by_process: dict[int, httpx.BaseTransport] = {}

    def current(self) -> httpx.BaseTransport:
        return self._by_process.get(process := os.getpid()) or self._by_process.setdefault(process, self._open(None))

    def close(self) -> None:
        if transport := self._by_process.pop(os.getpid(), None):
            transport.close()

    def __del__(self) -> None:
        # Nobody closes the client that arrives with each task of a process pool.
        if self._by_process.get(os.getpid()) is not self._source:
            self.close()


class LoopTransport(NamedTuple):
    transport: httpx.AsyncBaseTransport
    in_flight: asyncio.Semaphore
    lifetime: AsyncGenerator[None, None]


class LoopTransports(_Transports[httpx.AsyncBaseTransport]):
    def __init__(self, source: httpx.AsyncBaseTransport | Callable[[], httpx.AsyncBaseTransport]) -> None:
        super().__init__(source)
        self._by_loop: dict[tuple[int, Loop], LoopTransport] = {}

    async def current(self) -> LoopTransport:
        loop = asyncio.get_running_loop()
        if (found := self._by_loop.get((os.getpid(), loop))) is None:
            for ended in [user for user in list(self._by_loop) if user[1].is_closed()]:
                self._by_loop.pop(ended, None)
            transport = self._open(loop)
            lifetime = _lifetime(transport, weakref.ref(self) if transport is self._source else None)
            found = LoopTransport(transport, asyncio.Semaphore(CONCURRENT_CALLS), lifetime)
            self._by_loop[os.getpid(), loop] = found
            await anext(lifetime)
        return found

    async def aclose(self) -> None:
        if found := self._by_loop.pop((os.getpid(), asyncio.get_running_loop()), None):
            await found.lifetime.aclose()


async def _lifetime(
    transport: httpx.AsyncBaseTransport, borrower: weakref.ref[LoopTransports] | None
) -> AsyncGenerator[None, None]:
    """A loop closes its generators before it ends, which is the last moment at which its connections can be closed."""
    process = os.getpid()
    try:
        yield
    finally:
        # A client that is merely dropped leaves a caller's own transport open, since other clients may share it.
        if process == os.getpid() and (borrower is None or borrower() is not None):
            await transport.aclose()

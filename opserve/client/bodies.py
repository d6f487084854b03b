"""Bodies that pass through httpx without being copied."""

import contextlib
from collections.abc import AsyncIterator, Iterator
from typing import cast

import httpx

from opserve.packing import Chunks


class Body(httpx.SyncByteStream, httpx.AsyncByteStream):
    """Chunks that are in memory already. It can be sent again."""

    def __init__(self, chunks: Chunks) -> None:
        self.chunks = chunks

    def __iter__(self) -> Iterator[bytes]:
        return iter(cast("list[bytes]", self.chunks))

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self:
            yield chunk


def whole_body(response: httpx.Response) -> memoryview:
    """The body in one writable buffer, which a plain transport has filled already."""
    if isinstance(response.stream, Body):
        return memoryview(response.stream.chunks[0])
    buffer = bytearray()
    with contextlib.closing(response):
        for chunk in response.iter_bytes():
            buffer += chunk
    return memoryview(buffer)


async def whole_async_body(response: httpx.Response) -> memoryview:
    if isinstance(response.stream, Body):
        return whole_body(response)
    buffer = bytearray()
    async with contextlib.aclosing(response):
        async for chunk in response.aiter_bytes():
            buffer += chunk
    return memoryview(buffer)

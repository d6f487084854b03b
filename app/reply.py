"""A reply that is ready to send."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pybase64
from starlette.types import Send

from opserve.dtypes import Array
from opserve.packing import JOINED_BYTES, raw_bytes

# One write of a whole tensor would be copied into the transport's buffer.
SLICE = 1 << 20


class Base64Text:
    """An array's base64, encoded a slice at a time as it is sent, so that it never leaves the cache."""

    def __init__(self, array: Array) -> None:
        self._raw = raw_bytes(array)

    def __len__(self) -> int:
        return (len(self._raw) + 2) // 3 * 4

    def __getitem__(self, part: slice) -> bytes:
        return pybase64.b64encode(self._raw[part.start // 4 * 3 : part.stop // 4 * 3])


class Reply(NamedTuple):
    headers: list[tuple[bytes, bytes]]
    chunks: Sequence[Any]
    """Bytes, memoryviews or, in a long reply, Base64Text."""
    status: int = 200

    async def send(self, send: Send) -> int:
        """Returns the length of the body."""
        headers, chunks, status = self
        length = sum(map(len, chunks))
        headers = [*headers, (b"content-length", b"%d" % length)]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        if length <= JOINED_BYTES:
            await send({"type": "http.response.body", "body": b"".join(chunks)})
            return length
        for chunk in chunks:
            whole = chunk if isinstance(chunk, Base64Text) else memoryview(chunk)
            for start in range(0, len(whole), SLICE):
                await send({"type": "http.response.body", "body": whole[start : start + SLICE], "more_body": True})
        # This waits for the transport to drain, so the result's memory stays charged while the caller reads it.
        await send({"type": "http.response.body"})
        return length

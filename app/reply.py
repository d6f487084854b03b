"""A reply that is ready to send."""

from typing import NamedTuple

from starlette.types import Send

from opserve.packing import JOINED_BYTES, Chunks

# One write of a whole tensor would be copied into the transport's buffer.
SLICE = 1 << 20


class Reply(NamedTuple):
    headers: list[tuple[bytes, bytes]]
    chunks: Chunks
    status: int = 200

    async def send(self, send: Send) -> int:
        """Returns the length of the body."""
        headers, chunks, status = self
        length = sum(map(len, chunks))
        await send(
            {
                "type": "http.response.start",
                "status": status,
                "headers": [*headers, (b"content-length", b"%d" % length)],
            }
        )
        if length <= JOINED_BYTES:
            await send({"type": "http.response.body", "body": b"".join(chunks)})
            return length
        for chunk in [memoryview(chunk) for chunk in chunks]:
            for start in range(0, len(chunk), SLICE):
                await send({"type": "http.response.body", "body": chunk[start : start + SLICE], "more_body": True})
        # This waits for the transport to drain, so the result's memory stays charged while the caller reads it.
        await send({"type": "http.response.body"})
        return length

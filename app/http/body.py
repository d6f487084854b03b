"""Reading a body into one buffer, charging its bytes as they arrive."""

import io
import mmap
import zlib

import numpy as np
from starlette.types import Message, Receive

from app.engine.admission import FREE_BYTES, Admission, Loan, overloaded
from app.errors import HttpError
from app.http.endpoints import Headers
from app.parsing import UNCOUNTED_BYTES, Body, Claim
from ops.core.errors import LimitError, quoted
from ops.runtime.budget import AbandonedError

_ALIGNMENT = 64
_JOINED_CHUNKS = 32
_GZIP_MAGIC = b"\x1f\x8b"
# Empty members take time, and never reach the limit on size. bgzip writes this many for 4 GiB.
_MAX_MEMBERS = 1 << 16


def _too_large(limit: int, what: str = "The body") -> LimitError:
    return LimitError("body_limit", f"{what} is larger than the limit of {limit:,} bytes (OPSERVE_MAX_BODY).")


def _chunk(message: Message) -> bytes:
    if message["type"] != "http.request":
        raise AbandonedError("abandoned", "The caller has gone.")
    chunk: bytes = message.get("body", b"")
    return chunk


def _buffer(length: int, reused: bool) -> memoryview:
    """Memory whose end is aligned. Tensor data most often runs to the end, and is then aligned too."""
    size = length + _ALIGNMENT
    spare = np.empty(size, np.uint8) if reused else np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)
    start = -(spare.ctypes.data + length) % _ALIGNMENT
    return spare[start : start + length].data


async def read_body(receive: Receive, headers: Headers, limit: int, admission: Admission, loan: Loan) -> Body:
    """The body as bytes or, if it is large, as a writable memoryview."""
    declared = int(headers.get(b"content-length", b"").lstrip(b"0") or 0)  # `int` counts zeros against its limit.
    if declared > limit:
        raise _too_large(limit)
    # Joining or growing holds the body twice for a moment.
    weight = 1 if declared else 2
    pool = admission.bodies
    if declared > FREE_BYTES:
        _check_fits(declared * weight, admission)
        await pool.take(declared * weight)  # Wait until there is room, but hold nothing that has not been sent.
        pool.give(declared * weight)

    chunks: list[bytes] = []
    buffer = spill = None
    received, more, reused = 0, True, False
    try:
        while more:
            message = await receive()
            chunk, more = _chunk(message), message.get("more_body", False)
            start, received = received, received + len(chunk)
            if received > limit:
                raise _too_large(limit)
            if start == 0 and not more and received <= FREE_BYTES:
                return chunk
            if not pool.try_take(len(chunk) * weight):
                _check_fits(received * weight, admission)
                await _wait_mid_body(len(chunk) * weight, admission)
            loan.body += len(chunk) * weight
            if buffer is None and weight == 1 and declared > UNCOUNTED_BYTES:
                # Reused memory is faster, but resident before it is filled, so only so much of it is handed out.
                reused = admission.buffers.try_take(declared)
                buffer = _buffer(declared, reused)
            if buffer is not None:
                buffer[start:received] = chunk
                continue
            chunks.append(chunk)
            # One join of a long body would stall the event loop, and tiny chunks take more than they are charged.
            if len(chunks) == _JOINED_CHUNKS or (spill and not more):
                spill = spill or io.BytesIO()
                spill.writelines(chunks)
                chunks.clear()
    finally:
        if reused:
            admission.buffers.give(declared)
    if buffer is not None:
        return buffer
    return spill.getvalue() if spill else b"".join(chunks)


def _check_fits(needed: int, admission: Admission) -> None:
    if needed > admission.bodies.capacity:
        limit = admission.bodies.capacity
        detail = f"Reading the body takes more than a worker's {limit:,} bytes of memory for bodies (OPSERVE_MEMORY)."
        raise LimitError("body_limit", detail)


async def _wait_mid_body(amount: int, admission: Admission) -> None:
    if admission.reader_waits:
        raise overloaded(admission.bodies.what)
    admission.reader_waits = True
    try:
        await admission.bodies.take(amount)
    finally:
        admission.reader_waits = False


def inflate(body: Body, encoding: bytes, limit: int, claim: Claim) -> Body:
    """Undo a Content-Encoding of gzip or deflate."""
    name = encoding.strip().lower()
    if name in (b"", b"identity"):
        return body
    if name not in (b"gzip", b"x-gzip", b"deflate"):
        detail = f"The Content-Encoding {quoted(name.decode('latin-1'))} is neither gzip nor deflate."
        raise HttpError(415, "unsupported_encoding", detail)
    view, pieces, size, position, members = memoryview(body), [], 0, 0, 0
    try:
        # A gzip body is a series of members, as `cat a.gz b.gz` and bgzip write it.
        while position == 0 or (name != b"deflate" and view[position : position + 2] == _GZIP_MAGIC):
            inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
            if (members := members + 1) > _MAX_MEMBERS:
                detail = f"The gzip body has more than the fixed limit of {_MAX_MEMBERS:,} members."
                raise LimitError("body_limit", detail)
            while not inflater.eof and position < len(view):
                # Deflate expands at most about a thousand times, which bounds each piece.
                part = view[position : position + 16_384]
                pieces.append(piece := inflater.decompress(part))
                position += len(part) - len(inflater.unused_data)
                size += len(piece)
                if size > limit:
                    raise _too_large(limit, "The inflated body")
                claim(2 * len(piece))
            if not inflater.eof:
                break
    except zlib.error as error:
        raise HttpError(400, "malformed_body", f"The body is not valid {name.decode()}: {error}.") from None
    if not inflater.eof or position < len(view):
        raise HttpError(400, "malformed_body", f"The {name.decode()} body is cut off, or has bytes after its end.")
    return b"".join(pieces)

"""One HTTP/1.1 exchange as bytes, with no input or output of its own."""

import httptools
import httpx
import numpy as np

from opserve.client.bodies import Body
from opserve.packing import Chunks

_FIRST_READ = 4096
_LATER_READS = 1 << 18
_JOINED_BYTES = 32_768
# The write time-out applies to each piece, so that it bounds a silence and not a whole upload.
_PIECE = 1 << 22
_MAX_HEAD_BYTES = 1 << 20
_ALIGNMENT = 64


def request_pieces(request: httpx.Request) -> Chunks:
    """The request, whose body must be in memory and have its Content-Length."""
    headers = b"\r\n".join(map(b": ".join, request.headers.raw))
    head = b"%b %b HTTP/1.1\r\n%b\r\n\r\n" % (request.method.encode(), request.url.raw_path, headers)
    chunks = request.stream.chunks if isinstance(request.stream, Body) else [request.content]
    pieces: Chunks = [head]
    for chunk in chunks:
        if len(pieces[-1]) + len(chunk) <= _JOINED_BYTES:
            pieces[-1] = b"".join((pieces[-1], chunk))
        else:
            pieces += [memoryview(chunk)[start : start + _PIECE] for start in range(0, len(chunk), _PIECE)]
    return pieces


class ReplyReader:
    """Receive into `space` and tell `received` how much came, until it gives the response.

    httptools parses the head. A large body of known length then goes from the socket straight to where it will stay.
    """

    def __init__(self) -> None:
        self.space = memoryview(bytearray(_FIRST_READ))
        self.reusable = False
        """Whether the connection can carry another request."""
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._headers: list[tuple[bytes, bytes]] = []
        self._status = 0
        self._head_bytes = 0
        self._length: int | None = None
        self._chunked = False
        self._encoded = False
        self._parsed = bytearray()
        self._direct: memoryview | None = None
        self._complete = False

    def received(self, count: int) -> httpx.Response | None:
        if count == 0:
            if not self._status or self._chunked or self._length is not None:
                raise httpx.RemoteProtocolError("The server closed the connection before its reply was complete")
            self._complete = True
        elif self._direct is not None:
            self.space = self.space[count:]
            self._complete = not self.space
        else:
            self._parse(count)
        if not self._complete:
            return None
        body = memoryview(self._parsed) if self._direct is None else self._direct
        if self._encoded:  # httpx inflates it.
            return httpx.Response(self._status, headers=self._headers, stream=httpx.ByteStream(bytes(body)))
        # Only a refusal's headers are ever read, and httpx is slow to take them in.
        return httpx.Response(self._status, headers=None if self._status == 200 else self._headers, stream=Body([body]))

    def close(self) -> None:
        """The parser refers back to this reader, and that cycle would keep a large body until the collector runs."""
        self._parser = None

    def _parse(self, count: int) -> None:
        assert self._parser
        try:
            self._parser.feed_data(self.space[:count])
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            raise httpx.RemoteProtocolError(f"The reply is not valid HTTP ({error})") from None
        if self._complete:
            return
        if not self._status:
            self._head_bytes += count
            if self._head_bytes > _MAX_HEAD_BYTES:
                raise httpx.RemoteProtocolError("The reply's headers do not end")
        elif self._length is not None and self._length > _FIRST_READ:
            self._direct = _buffer(self._length)
            self._direct[: len(self._parsed)] = self._parsed
            self.space = self._direct[len(self._parsed) :]
        elif len(self.space) < min(len(self._parsed), _LATER_READS):
            self.space = memoryview(bytearray(_LATER_READS))

    # What follows is called by the parser.

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name, value))
        if (name := name.lower()) == b"content-length":
            self._length = int(value)
        elif name == b"transfer-encoding":
            self._chunked = True
        elif name == b"content-encoding":
            self._encoded = True

    def on_headers_complete(self) -> None:
        assert self._parser
        if (status := self._parser.get_status_code()) < 200:
            self._headers.clear()
        else:
            self._status, self.reusable = status, self._parser.should_keep_alive()

    def on_body(self, chunk: bytes) -> None:
        self._parsed += chunk

    def on_message_complete(self) -> None:
        self._complete = self._status != 0


def _buffer(length: int) -> memoryview:
    """Untouched memory whose end is aligned, since a reply ends with the data of its last tensor."""
    try:
        spare = np.empty(length + _ALIGNMENT, np.uint8)
    except (MemoryError, ValueError):
        raise httpx.RemoteProtocolError(f"The reply's {length:,} bytes do not fit in memory") from None
    start = -(spare.ctypes.data + length) % _ALIGNMENT
    return spare.data[start : start + length]

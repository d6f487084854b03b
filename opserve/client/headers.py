"""The headers that go with every request of a client."""

import re
from collections.abc import Mapping

from opserve import __version__
from opserve.client.errors import ArgumentError

_NAME = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+")
_OF_THE_BODIES = ("accept", "content-encoding", "content-length", "content-type", "transfer-encoding")


def common_headers(host: bytes, api_key: str | None, given: Mapping[str, str]) -> list[tuple[bytes, bytes]]:
    headers = {b"host": host, b"user-agent": f"opserve/{__version__}".encode()}
    for name, value in given.items():
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise ArgumentError(f"{name!r} cannot be the name of a header.")
        if name.lower() in _OF_THE_BODIES:
            raise ArgumentError(f"The header {name} cannot be given: the client chooses how bodies are written.")
        headers[name.lower().encode()] = _value(value, f"The header {name}")
    if key := _value(api_key or "", "The API key"):
        if b"authorization" in headers:
            raise ArgumentError("api_key is sent as the header Authorization, so give only one of the two.")
        headers[b"authorization"] = b"Bearer " + key
    return list(headers.items())


def _value(text: object, what: str) -> bytes:
    if not isinstance(text, str):
        raise ArgumentError(f"{what} must be text, not {type(text).__name__}.")
    if not text.strip().isprintable():
        raise ArgumentError(f"{what} holds a line break or another character that no header can carry.")
    return text.strip().encode()

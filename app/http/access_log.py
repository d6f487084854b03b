"""One line of JSON for each request. It holds no body, query or key."""

import os
import re
from datetime import UTC, datetime
from json import dumps

from starlette.types import Message, Scope, Send

from app.http.endpoints import Headers
from app.http.log_stream import STANDARD_OUTPUT, log_stream

TRACE = "opserve.trace"
"""The key in a scope of the fields that name its span, if it has one."""

_PLAIN_ID = re.compile(rb"[\w.:/+=-]{1,128}")


def request_id(headers: Headers) -> bytes:
    """The caller's X-Request-ID if it is plain text, or else a new one."""
    given = headers.get(b"x-request-id", b"")
    return given if _PLAIN_ID.fullmatch(given) else os.urandom(12).hex().encode()


def echoing(send: Send, identifier: bytes) -> Send:
    async def send_with_id(message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message.get("headers", ()), (b"x-request-id", identifier)]
        await send(message)

    return send_with_id


def log_request(scope: Scope, identifier: bytes, status: int, seconds: float, received: int, sent: int) -> None:
    record = {
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "request_id": identifier.decode(),
        "client": (scope.get("client") or [None])[0],
        "method": scope["method"],
        "path": scope["path"][:200],
        "status": status,
        "seconds": round(seconds, 6),
        "received_bytes": received,
        "sent_bytes": sent,
        **scope.get(TRACE, {}),
    }
    log_stream(STANDARD_OUTPUT).write(dumps(record) + "\n")

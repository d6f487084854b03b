"""Everything that the client raises."""

from typing import Any

import msgspec


class OpserveError(Exception):
    """The root of the tree."""


class ArgumentError(OpserveError, ValueError):
    """An argument cannot be sent at all, such as a complex array or a malformed URL."""


class TraceError(ArgumentError):
    """A traced function does something that a graph cannot hold."""


class OrderError(OpserveError, NotImplementedError):
    """PyTorch or JAX asked for a derivative of a higher order than a served function has."""


class TransportError(OpserveError):
    """No usable reply came."""


class ConnectionFailedError(TransportError, ConnectionError):
    """The connection could not be made, or was lost, on every try."""


class TimedOutError(TransportError, TimeoutError):
    """The server was silent for longer than the time-out."""


class BadReplyError(TransportError):
    """The reply is not one of opserve's."""


class StatusError(OpserveError):
    """The server refused. `code` is stable, `detail` is its message, and `loc` is the place in the request."""

    def __init__(self, status: int, code: str, detail: str, loc: tuple[str | int, ...] = ()) -> None:
        super().__init__(status, code, detail, loc)
        self.status = status
        self.code = code
        self.detail = detail
        self.loc = loc

    def __str__(self) -> str:
        return self.detail


class InvalidRequestError(StatusError):
    """400, 415 or 422: the call is invalid."""


class AccessError(StatusError):
    """401 or 403: the key is missing or wrong, or the host is not allowed."""


class NotFoundError(StatusError):
    """404: there is no such op or model."""


class LimitError(StatusError):
    """413: the call needs more than a limit of the server allows."""


class ServerError(StatusError):
    """5xx: the server, a plug-in or a proxy failed."""


class UnavailableError(ServerError):
    """503 on every try: the server is full, or still loading."""


_BY_STATUS: dict[int, type[StatusError]] = {
    **dict.fromkeys((400, 415, 422), InvalidRequestError),
    **dict.fromkeys((401, 403), AccessError),
    404: NotFoundError,
    413: LimitError,
    503: UnavailableError,
}


class _Problem(msgspec.Struct):
    code: str
    detail: str
    loc: tuple[Any, ...] = ()


def status_error(status: int, body: bytes | memoryview) -> StatusError:
    try:
        problem = msgspec.json.decode(body, type=_Problem)
    except (msgspec.DecodeError, UnicodeDecodeError):
        # A proxy writes its own errors.
        text = " ".join(str(body[:300], "utf-8", "replace").split())
        problem = _Problem("http_error", f"The server answered {status}" + (f": {text}" if text else "."))
    kind = _BY_STATUS.get(status, ServerError if status >= 500 else StatusError)
    return kind(status, problem.code, problem.detail, problem.loc)

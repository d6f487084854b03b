"""Errors as replies: RFC 9457 problems, or the Open Inference Protocol's form under /v2."""

import errno
import logging
from typing import Any

import orjson

from app.engine.admission import OverloadedError, overloaded
from app.envelope import PARAMETER_FIELDS, SUFFIXES
from app.reply import Reply
from ops.core.errors import KernelError, NotFoundError, OpError, Place
from ops.runtime.budget import AbandonedError
from opserve.numbers import WireError

logger = logging.getLogger("opserve")

CALLER_GONE = 499
_HEADERS = {401: [(b"www-authenticate", b"Bearer")], 503: [(b"retry-after", b"1")]}


class HttpError(OpError):
    """A refusal that belongs to the transport rather than to the call."""

    def __init__(self, status: int, code: str, detail: str, loc: Place = ()) -> None:
        super().__init__(code, detail, loc)
        self.status = status


def problem_of(error: Exception) -> dict[str, Any]:
    """The problem document for any exception. One that is our own fault, or a plug-in's, is logged."""
    if isinstance(error, MemoryError):
        error = HttpError(503, "overloaded", "The server ran out of memory.")
    cause = error.__cause__ if isinstance(error, KernelError) else error
    if isinstance(cause, OSError) and cause.errno in (errno.EMFILE, errno.ENFILE):
        error = overloaded("file descriptor")
    if isinstance(error, KernelError) or not isinstance(error, OpError | WireError):
        logger.error("A request failed.", exc_info=error)
    if not isinstance(error, OpError | WireError):
        error = HttpError(500, "internal_error", "The server failed. Its log has the cause.")
    problem = {
        "status": _status(error),
        "title": error.code.replace("_", " ").capitalize(),
        "code": error.code,
        "detail": error.detail[:2000],
    }
    if error.loc:
        problem["loc"] = [part if isinstance(part, int) else str(part)[:200] for part in error.loc]
    return problem


def _status(error: OpError | WireError) -> int:
    if isinstance(error, HttpError):
        return error.status
    if error.code.endswith("_limit"):
        return 413
    statuses: dict[type, int] = {
        NotFoundError: 404,
        KernelError: 500,
        OverloadedError: 503,
        AbandonedError: CALLER_GONE,
    }
    return statuses.get(type(error), 422)


def _in_protocol(field: str, *inner: str | int) -> Place:
    """A place in a /v1 envelope, in the words of the /v2 request that it was made from."""
    if inner[1:] == ("dtype",):
        inner = (inner[0], "datatype")
    if field in ("output_grads", "tangents") and inner:
        return ("inputs", f"{inner[0]}{SUFFIXES['tangents' if field == 'tangents' else 'gradients']}", *inner[1:])
    if field in ("num_outputs", *PARAMETER_FIELDS):
        return ("parameters", field)
    renamed = {"attrs": ("parameters", *inner), "wrt": ("outputs",)}
    return renamed.get(field, (field, *inner))


def error_reply(error: Exception, path: str) -> Reply:
    problem = problem_of(error)
    status, media_type = problem["status"], b"application/problem+json"
    if path == "/v2" or path.startswith("/v2/"):
        loc = problem.get("loc", ())
        if loc and problem["code"] != "unknown_field":
            loc = _in_protocol(*loc)
        place = f" (at {'.'.join(map(str, loc))})" if loc else ""
        problem, media_type = {"error": problem["detail"] + place}, b"application/json"
    return Reply([(b"content-type", media_type), *_HEADERS.get(status, ())], [orjson.dumps(problem)], status)

"""Refusing a query that a route does not take. Ignoring `?jacobian=true` would answer another question."""

from collections.abc import Sequence
from urllib.parse import parse_qsl

from starlette.requests import Request

from ops.core.errors import OpError, quoted, suggestion


def check_query(query: bytes, taken: Sequence[str] = ()) -> None:
    seen: set[str] = set()
    for name, _ in parse_qsl(query.decode("latin-1"), keep_blank_values=True):
        if name in seen:
            raise OpError("invalid_request", f"The query gives {quoted(name)} twice.", ("query", name))
        if name not in taken:
            hint = f"It takes {' and '.join(taken)}." if taken else "It takes none: a call's fields go in its body."
            detail = f"This route has no query parameter {quoted(name)}.{suggestion(name, taken)} {hint}"
            raise OpError("unknown_query", detail, ("query", name))
        seen.add(name)


async def check_declared_query(request: Request) -> None:
    """A dependency of each route that FastAPI serves, which takes the parameters that its function declares."""
    if query := request.scope["query_string"]:
        check_query(query, [field.alias for field in request.scope["route"].dependant.query_params])

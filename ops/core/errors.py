"""What the library raises. Each error has a stable code, a sentence for the user and a place in the call."""

import difflib
from collections.abc import Iterable

Place = tuple[str | int, ...]

FAILURES = (Exception, SystemExit)
"""What is caught around an op's own code. A plug-in that calls `sys.exit` must fail only its own request."""


class OpError(Exception):
    """The call is invalid."""

    def __init__(self, code: str, detail: str, loc: Place = ()) -> None:
        super().__init__(detail)
        self.code = code
        self.detail = detail
        self.loc = loc

    def __str__(self) -> str:
        return self.detail


class NotFoundError(OpError):
    """No op or model has this name."""


class LimitError(OpError):
    """The call is valid but needs more than a limit allows."""


class KernelError(OpError):
    """An op's own code failed. The exception that it raised is the cause."""


class ArgumentError(Exception):
    """Raised inside a declaration, which knows neither its op's name nor its place in a graph."""

    def __init__(self, at: str, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.at = at
        self.code = code


def require(condition: object, at: str, message: str, code: str | None = None) -> None:
    """Refuse the call unless `condition` holds.

    `at` names the input or attribute at fault. `message` continues a sentence that starts with the op's name.
    The code defaults to `invalid_attribute` for an attribute and `shape_mismatch` for an input.
    """
    if not condition:
        raise ArgumentError(at, message, code)


def quoted(name: object) -> str:
    """A user's name as it stands in a message: escaped, and cut if long."""
    text = str(name)
    return repr(text if len(text) <= 80 else text[:80] + "…")


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence with the names nearest to `name`, led by a space, or nothing if none is near."""
    by_lowered: dict[str, list[str]] = {}
    for candidate in known:
        by_lowered.setdefault(candidate[:80].lower(), []).append(candidate)
    closest = difflib.get_close_matches(name[:80].lower(), list(by_lowered)[:2000])
    nearest = [quoted(candidate) for lowered in closest for candidate in by_lowered[lowered]]
    return f" Did you mean {' or '.join(nearest[:4])}?" if nearest else ""

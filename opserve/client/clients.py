"""The client, blocking and async. The two differ only in how they wait."""

import asyncio
import functools
import random
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, Generic, Self, TypeVar, cast
from urllib.parse import quote, urlencode

import httpx
import msgspec

from opserve.client.bodies import Body, whole_async_body, whole_body
from opserve.client.errors import ArgumentError, BadReplyError, ConnectionFailedError, TimedOutError, status_error
from opserve.client.headers import common_headers
from opserve.client.ownership import LoopTransports, ProcessTransports
from opserve.client.replies import OutputArrays, Plan, Result, read_document, read_result
from opserve.client.requests import listed, request_body
from opserve.client.targets import (
    Document,
    Gradients,
    Graph,
    Message,
    Named,
    Op,
    Outputs,
    Planned,
    Reader,
    Target,
    Values,
)
from opserve.client.traced import Traced
from opserve.client.transport import AsyncPlainTransport, PlainTransport

Listing = TypeVar("Listing")
Value = TypeVar("Value")
Later = Coroutine[Any, Any, Value]

DEFAULT_URL = "http://127.0.0.1:8000"
# A little longer than the server's default limits on waiting and computing, so that its own message arrives first.
DEFAULT_TIMEOUT = httpx.Timeout(130, connect=5)
FIRST_PAUSE = 0.25
LONGEST_PAUSE = 30.0
# A proxy lost its replica, or the server is full. The service stores nothing, so any request is safe to repeat.
RETRIED_STATUSES = (502, 503)


class _BaseClient(Generic[Values, Outputs, Gradients, Planned, Document, Listing]):
    def __init__(
        self,
        url: str,
        api_key: str | None,
        headers: Mapping[str, str] | None,
        timeout: float | httpx.Timeout | None,
        retries: int,
    ) -> None:
        self._base = _base_url(url)
        self._headers = common_headers(self._base.netloc, api_key, headers or {})
        self._get_headers = httpx.Headers(self._headers)
        self._extensions = {"timeout": httpx.Timeout(timeout).as_dict()}
        self._retries = retries
        self._make_caches()

    def _make_caches(self) -> None:
        prefix, headers = str(self._base).rstrip("/"), self._headers
        self._url_of = functools.lru_cache(1024)(lambda path: httpx.URL(f"{prefix}/{path.lstrip('/')}"))
        self._post_headers = functools.lru_cache(256)(
            lambda length: httpx.Headers(
                [*headers, (b"content-type", b"application/msgpack"), (b"content-length", b"%d" % length)]
            )
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_url_of", "_post_headers")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._make_caches()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self._base)!r})"

    def op(self, name: str) -> Op[Values, Outputs, Gradients, Planned, Document]:
        """An op. Call it with its inputs, and its attributes as keywords."""
        return Op(self._ask, _path("ops", name), {})

    def model(self, name: str) -> Named[Values, Outputs, Gradients, Planned, Document]:
        """A model that the server has loaded. Call it with its inputs by position or by name."""
        return Named(self._ask, _path("models", name), {})

    def graph(
        self, nodes: Sequence[Message], outputs: str | Sequence[str] | None = None
    ) -> Target[Values, Outputs, Gradients, Planned]:
        """A graph of `opserve.node`s. `outputs` defaults to the last node's."""
        if outputs is None:
            outputs = [name for last in nodes[-1:] for name in last.get("outputs", ()) if name]
        return Graph(self._ask, "/v1/graph", {"nodes": nodes, "outputs": listed(outputs)})

    def trace(self, function: Callable[..., Any]) -> Target[Values, Outputs, Gradients, Planned]:
        """NumPy code as one graph. It may call this client's ops, models and graphs. Its parameters are the inputs."""
        return Traced(self._ask, function, awaited=isinstance(self, AsyncClient))

    def ops(self, q: str | None = None, family: str | None = None) -> Listing:
        """The name, family and summary of each op that matches."""
        query = urlencode({name: value for name, value in (("q", q), ("family", family)) if value})
        return cast(Listing, self._ask(f"/v1/ops?{query}", None, lambda body: read_document(body)["ops"]))

    def models(self) -> Listing:
        """The models that the server has loaded."""
        return cast(Listing, self._ask("/v1/models", None, lambda body: read_document(body)["models"]))

    def post(self, path: str, message: Message) -> Gradients:
        """Send a request as the HTTP interface spells it, with arrays for tensors, to a run or gradient route."""
        return cast(
            Gradients,
            self._ask(path, {field: value for field, value in message.items() if field != "encoding"}, read_result),
        )

    def _ask(self, path: str, message: Message | None, read: Reader) -> Any:
        url = self._url_of(path)
        if message is None:
            request = httpx.Request("GET", url, headers=self._get_headers, extensions=self._extensions)
        else:
            chunks = request_body(message)
            headers = self._post_headers(sum(map(len, chunks)))
            request = httpx.Request("POST", url, headers=headers, stream=Body(chunks), extensions=self._extensions)
        return self._exchange(request, read)

    def _exchange(self, request: httpx.Request, read: Reader) -> Any:
        raise NotImplementedError

    def _pause(
        self, attempt: int, outcome: httpx.Response | httpx.RequestError, body: bytes | memoryview = b""
    ) -> float:
        """Seconds to wait after a failed try. Raises the failure if it is final."""
        spent = attempt >= self._retries
        pause = FIRST_PAUSE * 2.0 ** min(attempt, 16)
        if isinstance(outcome, httpx.Response):
            if spent or outcome.status_code not in RETRIED_STATUSES:
                raise status_error(outcome.status_code, body)
            if (asked := outcome.headers.get("retry-after", "")).isdecimal():
                pause = max(pause, float(asked))
        elif isinstance(outcome, httpx.TimeoutException) and not isinstance(outcome, httpx.ConnectTimeout):
            raise TimedOutError(f"{self._base} did not answer within the time-out.") from outcome
        elif isinstance(outcome, httpx.DecodingError):
            raise BadReplyError(f"The compressed reply of {self._base} is damaged: {outcome}") from outcome
        elif spent:
            cause = str(outcome).rstrip(".") or type(outcome).__name__
            raise ConnectionFailedError(f"The connection to {self._base} failed: {cause}.") from outcome
        # Callers that were turned away together should not come back together.
        return min(pause, LONGEST_PAUSE) * random.uniform(1, 1.5)

    def _read(self, read: Reader, body: memoryview) -> Any:
        try:
            return read(body)
        except (msgspec.DecodeError, ValueError, KeyError) as error:
            raise BadReplyError(f"{self._base} does not answer as opserve does: {error}") from error


class Client(_BaseClient[Any, OutputArrays, Result, Plan, dict[str, Any], list[dict[str, Any]]]):
    """A connection to an opserve service, which threads may share. It can be forked, copied and pickled.

    `timeout` is the longest silence in seconds. A 502, a 503 or a lost connection is tried again `retries` times.
    `transport` is an httpx transport or a function that makes one, for a proxy or certificates of your own.
    """

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | httpx.Timeout | None = DEFAULT_TIMEOUT,
        retries: int = 3,
        transport: httpx.BaseTransport | Callable[[], httpx.BaseTransport] | None = None,
    ) -> None:
        super().__init__(url, api_key, headers, timeout, retries)
        plain = self._base.scheme == "http"
        self._transports = ProcessTransports(transport or (PlainTransport if plain else httpx.HTTPTransport))

    def _exchange(self, request: httpx.Request, read: Reader) -> Any:
        attempt = 0
        while True:
            try:
                response = self._transports.current().handle_request(request)
                body = whole_body(response)
            except httpx.RequestError as error:
                pause = self._pause(attempt, error)
            else:
                if response.status_code == 200:
                    return self._read(read, body)
                pause = self._pause(attempt, response, body)
            time.sleep(pause)
            attempt += 1

    def close(self) -> None:
        self._transports.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(
    _BaseClient[
        Later[Any],
        Later[OutputArrays],
        Later[Result],
        Later[Plan],
        Later[dict[str, Any]],
        Later[list[dict[str, Any]]],
    ]
):
    """`Client` for asyncio: whatever asks the server is awaited. Leave the inputs unchanged until it returns."""

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | httpx.Timeout | None = DEFAULT_TIMEOUT,
        retries: int = 3,
        transport: httpx.AsyncBaseTransport | Callable[[], httpx.AsyncBaseTransport] | None = None,
    ) -> None:
        super().__init__(url, api_key, headers, timeout, retries)
        plain = self._base.scheme == "http"
        self._transports = LoopTransports(transport or (AsyncPlainTransport if plain else httpx.AsyncHTTPTransport))

    async def _exchange(self, request: httpx.Request, read: Reader) -> Any:
        attempt = 0
        while True:
            transport, in_flight, _ = await self._transports.current()
            try:
                async with in_flight:
                    response = await transport.handle_async_request(request)
                    body = await whole_async_body(response)
            except httpx.RequestError as error:
                pause = self._pause(attempt, error)
            else:
                if response.status_code == 200:
                    return self._read(read, body)
                pause = self._pause(attempt, response, body)
            await asyncio.sleep(pause)
            attempt += 1

    async def aclose(self) -> None:
        await self._transports.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


@functools.lru_cache(1024)
def _path(kind: str, name: str) -> str:
    return f"/v1/{kind}/{quote(name, safe='', errors='replace')}"


def _base_url(url: str) -> httpx.URL:
    try:
        base = httpx.URL(url.strip() if "://" in url else f"http://{url.strip()}")
    except httpx.InvalidURL as error:
        raise ArgumentError(f"The URL is malformed: {error}") from None
    plain = not (base.userinfo or base.query or base.fragment) and 0 <= (base.port or 0) < 65536
    if base.scheme not in ("http", "https") or not base.host or not plain:
        raise ArgumentError("The URL must read http(s)://HOST[:PORT][/PREFIX]. A key goes in api_key.")
    return base

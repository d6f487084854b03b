"""OpenTelemetry spans for the computing routes, which FastAPI never sees. It makes those of the other routes."""

import threading
from collections.abc import Sequence

from opentelemetry import context, propagate, trace
from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import opserve
from app.errors import CALLER_GONE
from app.http.access_log import TRACE
from app.http.endpoints import Route

_SECONDS_TO_FLUSH = 3
_LONGEST_PATH = 200


def traced(gateway: ASGIApp, routes: Sequence[Route]) -> ASGIApp:
    """Without a provider this is the gateway itself, so that a request pays nothing."""
    provider = trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
        return gateway
    return _Tracing(gateway, routes, provider.get_tracer("opserve", opserve.__version__))


def flush_spans() -> None:
    """A forked worker runs no exit handlers. It must not wait long for a collector that is down, either."""
    if flush := getattr(trace.get_tracer_provider(), "force_flush", None):
        flushing = threading.Thread(target=flush, name="opserve-spans", daemon=True)
        flushing.start()
        flushing.join(_SECONDS_TO_FLUSH)


class _Tracing:
    def __init__(self, gateway: ASGIApp, routes: Sequence[Route], tracer: trace.Tracer) -> None:
        self._gateway = gateway
        self._routes = [(compile_path(route.path)[0], route.path) for route in routes]
        self._tracer = tracer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        routes = self._routes if scope.get("method") == "POST" else ()
        if route := next((route for pattern, route in routes if pattern.fullmatch(scope["path"])), None):
            await self._compute(route, scope, receive, send)
            return

        async def noting_the_span(message: Message) -> None:
            # FastAPI's span is current only while it sends.
            if message["type"] == "http.response.start":
                _note_for_the_log(scope, trace.get_current_span())
            await send(message)

        await self._gateway(scope, receive, noting_the_span)

    async def _compute(self, route: str, scope: Scope, receive: Receive, send: Send) -> None:
        status = CALLER_GONE

        async def noting_the_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        attributes = {
            "http.request.method": "POST",
            "http.route": route,
            "network.protocol.version": scope["http_version"],
            "url.path": scope["path"][:_LONGEST_PATH],
            "url.scheme": scope["scheme"],
        }
        token = context.attach(propagate.extract(_carrier(scope)))
        try:
            with self._tracer.start_as_current_span(
                f"POST {route}", kind=trace.SpanKind.SERVER, attributes=attributes
            ) as span:
                _note_for_the_log(scope, span)
                await self._gateway(scope, receive, noting_the_status)
                span.set_attribute("http.response.status_code", status)
                if status >= 500:
                    span.set_attribute("error.type", str(status))
                    span.set_status(trace.StatusCode.ERROR)
        finally:
            context.detach(token)


def _carrier(scope: Scope) -> dict[str, str]:
    """The headers, with one that is repeated joined by commas, as `tracestate` and `baggage` may be."""
    headers: dict[bytes, bytes] = {}
    for name, value in scope["headers"]:
        headers[name] = b"%b,%b" % (headers[name], value) if name in headers else value
    return {name.decode("latin-1"): value.decode("latin-1") for name, value in headers.items()}


def _note_for_the_log(scope: Scope, span: trace.Span) -> None:
    if (ids := span.get_span_context()).is_valid:
        scope[TRACE] = {"trace_id": trace.format_trace_id(ids.trace_id), "span_id": trace.format_span_id(ids.span_id)}

"""The application: FastAPI, with the gateway in front of its middleware."""

import threading
from collections.abc import Mapping
from typing import Any

import orjson
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import compile_path
from starlette.types import Receive, Scope, Send

import opserve
from app.errors import HttpError, error_reply
from app.http.endpoints import Catalogue
from app.http.gateway import Gateway
from app.http.metrics import Metrics
from app.http.query import check_declared_query
from app.http.tracing import traced
from app.routes import catalogue, compute, health, pages
from app.routes.inference_protocol import infer, metadata
from app.settings import Settings
from ops.core.errors import OpError, quoted
from ops.graph.model import Model

COMPUTING_ROUTES = [*compute.ROUTES, *infer.ROUTES]
DESCRIBING_ROUTERS = [catalogue.router, health.router, metadata.router, pages.router]


class Service(FastAPI):
    """Its plug-ins must be loaded before it is made. After a reload it is given the `metrics` of the one before."""

    def __init__(
        self, settings: Settings, models: Mapping[str, Model] | None = None, metrics: Metrics | None = None
    ) -> None:
        super().__init__(
            title="opserve",
            version=opserve.__version__,
            summary="Tensor operators and their gradients over HTTP.",
            openapi_url=None,
            generate_unique_id_function=lambda route: route.name,
            redirect_slashes=False,
            dependencies=[Depends(check_declared_query)],
            exception_handlers=dict.fromkeys((OpError, OSError, HTTPException, RequestValidationError), _problem),
        )
        self.catalogue = Catalogue(settings, models or {})
        self._document = b""
        self._building = threading.Lock()
        for router in DESCRIBING_ROUTERS:
            self.include_router(router)
        self.gateway = Gateway(self.catalogue, COMPUTING_ROUTES, super().__call__, metrics)
        self.entry = traced(self.gateway, COMPUTING_ROUTES)
        if settings.cors_origins:
            self.entry = CORSMiddleware(
                self.entry, settings.cors_origins, ["GET", "POST"], ["*"], expose_headers=["Retry-After"]
            )

    def openapi(self) -> dict[str, Any]:
        from app.openapi.document import build_document

        return build_document(self, self.catalogue)

    def openapi_json(self) -> bytes:
        """The document, built by its first caller so that the start does not wait for it."""
        with self._building:
            self._document = self._document or orjson.dumps(self.openapi())
        return self._document

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.entry(scope, receive, send)


async def _problem(request: Request, error: Exception) -> Response:
    path, extra = request.scope["path"], {}
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        error = OpError("invalid_request", f"{first['msg']}.", tuple(first["loc"]))
    elif isinstance(error, HTTPException):
        allowed = (error.headers or {}).get("Allow", "").replace(",", " ").split()
        allowed += ["POST"] * any(compile_path(route.path)[0].fullmatch(path) for route in COMPUTING_ROUTES)
        if allowed:
            extra["allow"] = ", ".join(allowed)
            error = HttpError(405, "method_not_allowed", f"This path takes {' or '.join(allowed)}.")
        else:
            error = HttpError(404, "unknown_path", f"There is nothing at {quoted(path)}. /docs lists the routes.")
    headers, (body,), status = error_reply(error, path)
    return Response(body, status, {name.decode(): value.decode() for name, value in headers} | extra)

"""The explorer, /docs, their files and the OpenAPI document. Every URL in them is relative, for a path prefix."""

from pathlib import Path

from fastapi import APIRouter, Request, Response
from starlette.staticfiles import StaticFiles

router = APIRouter(include_in_schema=False)

_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data:; object-src 'none'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    # The files keep their names across versions, so a browser must ask whether its copy is current.
    "cache-control": "no-cache",
}
_files = StaticFiles(directory=Path(__file__).parents[1] / "static", packages=[("fastapi_offline", "static")])


@router.get("/static/{name}")
async def static_file(request: Request, name: str) -> Response:
    response = await _files.get_response(name, request.scope)
    response.headers.update(_HEADERS)
    return response


@router.get("/")
async def explorer(request: Request) -> Response:
    return await static_file(request, "explorer.html")


@router.get("/docs")
async def docs(request: Request, op: str = "") -> Response:
    """The page itself reads `op`, the op to show."""
    return await static_file(request, "docs.html")


@router.get("/openapi.json")
def openapi_document(request: Request) -> Response:
    return Response(request.app.openapi_json(), media_type="application/json")

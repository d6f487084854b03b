"""Health checks and metrics."""

from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from app.errors import HttpError

router = APIRouter(tags=["operations"])


class Health(BaseModel):
    status: Literal["ok"] = "ok"


@router.get("/healthz")
async def health() -> Health:
    """The process is alive."""
    return Health()


@router.get("/readyz")
async def readiness(request: Request) -> Health:
    """The service wants traffic. It answers 503 while models load and while it drains."""
    gateway = request.app.gateway
    if gateway.loading or gateway.draining:
        raise HttpError(503, "not_ready", f"The service is {'loading its models' if gateway.loading else 'draining'}.")
    return Health()


@router.get(
    "/metrics", response_class=Response, responses={200: {"content": {"text/plain": {"schema": {"type": "string"}}}}}
)
def metrics(request: Request) -> Response:
    """Prometheus metrics, summed over the workers."""
    from prometheus_client import generate_latest

    return Response(generate_latest(request.app.gateway.metrics), media_type="text/plain; version=0.0.4")

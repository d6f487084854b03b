"""The whole document: FastAPI's own routes, and the computing routes that the gateway serves ahead of it."""

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from app.http.endpoints import Catalogue
from app.http.guard import HEALTH_PATHS
from app.openapi import inference_protocol
from app.openapi.computing import REPLIES, Computing, family_tag
from app.openapi.shared import ERROR_RESPONSES, SCHEMAS, Schema, errors
from ops.core.registry import all_ops

_DESCRIPTION = """\
An op, a graph sent in the request, and a loaded ONNX model each take three verbs: run it, run and differentiate it
(`/gradient`), or ask for its shapes and cost (`/plan`). Bodies are JSON or msgpack, with the same fields.
"""
_TAGS = {
    "ops": "List the ops, and call any of them by name.",
    "graphs": "Several ops, forward and backward, in one request.",
    "models": "The ONNX models that the service has loaded.",
    "inference protocol": "The Open Inference Protocol, which Triton's and KServe's clients speak.",
    "operations": "Health checks and metrics.",
}


def build_document(service: FastAPI, catalogue: Catalogue) -> Schema:
    families = sorted({family_tag(op) for op in all_ops()})
    document = get_openapi(
        title=service.title,
        version=service.version,
        summary=service.summary,
        description=_DESCRIPTION,
        routes=service.routes,
        servers=[{"url": "."}],
        tags=[{"name": name, "description": doc} for name, doc in _TAGS.items()] + [{"name": tag} for tag in families],
    )
    paths, components = document["paths"], document["components"]
    for path, item in paths.items():
        for operation in item.values():
            _restate_errors(path, operation)
            _fill_in_path(path, operation, catalogue)
    for unused in ("HTTPValidationError", "ValidationError"):
        del components["schemas"][unused]

    computing = Computing(catalogue.models)
    for path, item in (computing.paths | inference_protocol.paths()).items():
        paths.setdefault(path, {}).update(item)
    components["schemas"] |= SCHEMAS | computing.schemas | inference_protocol.schemas()
    components["responses"] = REPLIES | ERROR_RESPONSES
    if catalogue.settings.api_key:
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
    return document


def _restate_errors(path: str, operation: Schema) -> None:
    """The gateway adds errors that FastAPI does not know, and all of them have this service's form."""
    statuses = [403, 503]
    if path in HEALTH_PATHS:
        operation["security"] = []
    else:
        statuses += [401, *[404, 422] * ("parameters" in operation)]
    operation["responses"] |= errors(path, sorted(statuses))


def _fill_in_path(path: str, operation: Schema, catalogue: Catalogue) -> None:
    """Under /v2 an op is a model too, so only /v1/models needs one that is loaded."""
    name = next(iter(catalogue.models), None) if path.startswith("/v1/models") else "Sinh"
    for parameter in operation.get("parameters", ()):
        if parameter["in"] == "path" and (example := {"name": name, "version": "1"}.get(parameter["name"])):
            parameter["example"] = example

"""The inference operations under /v2. FastAPI describes the protocol's other routes."""

from app.envelope import PARAMETER_FIELDS
from app.openapi.shared import (
    COUNT,
    SHAPE,
    TEXT,
    Schema,
    array,
    described,
    errors,
    narrowed_schema,
    path_parameters,
    record,
    ref,
    reply,
)
from app.routes.inference_protocol import infer
from opserve.dtypes import PROTOCOL_NAMES

_DESCRIPTION = """\
Every op and loaded model is a model of the same name. `NAME.gradient` also takes `<output>_grad` for each output,
and gives `<input>_grad` for each differentiable input. With an `<input>_tangent`, the reply gains `<output>_tangent`
and `<input>_grad_tangent`. With the parameter `hessian`, it gains `<input>_hessian`.
"""
_EXAMPLE = {"inputs": [{"name": "input", "datatype": "FP32", "shape": [3], "data": [0.5, -1, 2]}]}
_HEADER_LENGTH = infer.HEADER_LENGTH.decode().title()
_BINARY = {
    "schema": described(
        {"type": "string", "format": "binary"},
        f"The JSON, of the length in {_HEADER_LENGTH}, then the bytes of each tensor with a `binary_data_size`.",
    )
}


def schemas() -> dict[str, Schema]:
    tensor = {"shape": SHAPE, "datatype": ref("Datatype"), "data": described(array({}), "The numbers, in C order.")}
    return {
        "Datatype": {"type": "string", "enum": list(PROTOCOL_NAMES.values())},
        "InferenceInput": narrowed_schema(
            infer.InferenceInput, **tensor, parameters=narrowed_schema(infer.InputParameters)
        ),
        "RequestedOutput": narrowed_schema(infer.RequestedOutput, parameters=narrowed_schema(infer.OutputParameters)),
        "InferenceRequest": narrowed_schema(
            infer.InferenceRequest,
            inputs=array(ref("InferenceInput")),
            outputs=array(ref("RequestedOutput")),
            parameters=described(
                record({}, others=True),
                f"An op's attributes, and the fields {', '.join(PARAMETER_FIELDS)}. Lists are JSON text.",
            ),
        ),
        "InferenceOutput": reply(
            {"name": TEXT, **tensor, "parameters": reply({"binary_data_size": COUNT})}, optional=["data", "parameters"]
        ),
        "InferenceReply": reply(
            {
                "model_name": TEXT,
                "model_version": TEXT,
                "id": TEXT,
                "parameters": reply({"model_revision": TEXT, "seed": COUNT}, optional=["model_revision", "seed"]),
                "outputs": array(ref("InferenceOutput")),
            },
            optional=["id", "parameters"],
        ),
    }


def paths() -> dict[str, Schema]:
    return {route.path: {"post": _operation(route.path)} for route in infer.ROUTES}


def _operation(path: str) -> Schema:
    request = {"schema": ref("InferenceRequest"), "example": _EXAMPLE}
    answer = {
        "description": "Binary if the request asks for any output with `binary_data`.",
        "headers": {_HEADER_LENGTH: {"schema": COUNT}},
        "content": {"application/json": {"schema": ref("InferenceReply")}, "application/octet-stream": _BINARY},
    }
    return {
        "operationId": "versioned_infer" if "{version}" in path else "infer",
        "tags": ["inference protocol"],
        "summary": "Run an op or a model",
        "description": _DESCRIPTION,
        "parameters": [
            *path_parameters(path, name="Sinh", version="1"),
            {"name": _HEADER_LENGTH, "in": "header", "schema": COUNT, "description": "Only with a binary body."},
        ],
        "requestBody": {
            "required": True,
            "content": {"application/json": request, "application/octet-stream": _BINARY},
        },
        "responses": {"200": answer} | errors(path),
    }

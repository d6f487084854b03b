"""The schemas and error replies that operations share. None is recursive, as client generators cannot follow that."""

import functools
import html
import re
from collections.abc import Collection, Mapping
from typing import Any

from pydantic import TypeAdapter

from ops.core.schema import Cost
from opserve.dtypes import BY_NAME, MAX_RANK

Schema = dict[str, Any]

TEXT: Schema = {"type": "string"}
COUNT: Schema = {"type": "integer", "minimum": 0}
NAME_OR_POSITION: Schema = {"type": ["string", "integer"]}


def ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def array(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def record(properties: Mapping[str, Schema], required: Collection[str] = (), others: Schema | bool = False) -> Schema:
    listed = {"required": list(required)} if required else {}
    return {"type": "object", "properties": dict(properties), **listed, "additionalProperties": others}


def described(schema: Schema, description: str) -> Schema:
    return schema | {"description": description}


@functools.cache
def _declared(fields: type) -> Schema:
    return TypeAdapter(fields).json_schema()


def narrowed_schema(fields: type, /, *required: str, **narrowed: Schema | None) -> Schema:
    """The schema of a request's TypedDict, with some fields replaced. None drops a field."""
    declared, properties = _declared(fields), {}
    for name, field in declared["properties"].items():
        # Generators take titles for class names, and a null field only means one that is left out.
        own = {key: value for key, value in field.get("anyOf", [field])[0].items() if key != "title"}
        if (schema := narrowed.get(name, own)) is not None:
            properties[name] = schema
    return record(properties, [*required, *declared.get("required", ())])


def markdown(text: str) -> str:
    """The text as Markdown that shows it as it is, but for `code`. Plug-ins and model files supply it."""
    parts = re.split(r"(`[^`\n]+`)", text)
    parts[::2] = [re.sub(r"[\\`*\[\]]", r"\\\g<0>", html.escape(part, quote=False)) for part in parts[::2]]
    return "".join(parts)


def reply(properties: Mapping[str, Schema], optional: Collection[str] = ()) -> Schema:
    """Replies stay open to new fields."""
    return record(properties, [name for name in properties if name not in optional], others=True)


SHAPE = array(COUNT) | {"maxItems": MAX_RANK}
_NUMBERS: list[Schema] = [{"type": "number"}, {"type": "boolean"}, array({})]
_DATA = described(
    {"anyOf": [TEXT, *_NUMBERS]},
    "Little-endian bytes in C order (base64 in JSON, bin in msgpack), or numbers: nested, or flat beside `shape`. "
    'Among numbers, "NaN", "Infinity" and "-Infinity" are text, and an int64 may be decimal text.',
)
_NAMED = {"name": TEXT, "dtype": ref("DType"), "shape": SHAPE}
_RESULT_DOCS = {
    "outputs": "The values.",
    "gradients": "A gradient or a Jacobian for each `wrt`. In a plan, if a field of the request needs them.",
    "tangents": "With `tangents`: the Jacobian-vector product of each float output.",
    "gradient_tangents": "With `tangents`: the Hessian-vector product for each gradient.",
    "hessians": "With `hessian`: one for each `wrt`, or for each pair of them, named `a,b`, if they are full.",
}
_OF_MODEL = {
    "model_version": described(TEXT, "Of a model: the version that answered."),
    "model_revision": described(TEXT, "Of a model: a digest of the files that answered."),
}
_IDENTITY = {
    **_OF_MODEL,
    "models": described(record({}, others=ref("ModelIdentity")), "Of a graph: each model among its nodes, by name."),
    "seed": described(COUNT, "If anything was drawn: the `seed` that repeats the draw."),
}
_OPTIONAL = ("tangents", "gradient_tangents", "hessians", *_IDENTITY)


def _results(tensor: str, *fields: str) -> dict[str, Schema]:
    return {field: described(array(ref(tensor)), _RESULT_DOCS[field]) for field in fields}


SCHEMAS: dict[str, Schema] = {
    "DType": {"type": "string", "enum": list(BY_NAME)},
    "Tensor": described(
        record({"dtype": ref("DType"), "shape": SHAPE, "data": _DATA, "name": described(TEXT, "Ignored.")}),
        "Bytes need `dtype` and `shape`. Only a plan may leave out `data`, where it does not decide a shape.",
    ),
    "Argument": described(
        {"anyOf": [ref("Tensor"), *_NUMBERS, {"type": "null"}]},
        "A tensor; bare numbers, which take the dtype that the call demands or else float64; or null to skip it.",
    ),
    "ArgumentList": described(array(ref("Argument")), "Tensors in order: one vector is [[1, 2, 3]]."),
    "ArgumentMap": described(record({}, others=ref("Argument")), "Tensors by name."),
    "Attributes": described(record({}, others=True), "The op's attributes by name."),
    "NamedTensor": reply(_NAMED | {"data": _DATA}),
    "PlannedTensor": reply(_NAMED),
    "ModelIdentity": reply(_OF_MODEL),
    "Cost": reply(dict.fromkeys(Cost._fields, COUNT)),
    "RunReply": reply(_results("NamedTensor", "outputs", "tangents") | _IDENTITY, optional=_OPTIONAL),
    "GradientReply": reply(_results("NamedTensor", *_RESULT_DOCS) | _IDENTITY, optional=_OPTIONAL),
    "PlanReply": reply(
        {
            **_results("PlannedTensor", *_RESULT_DOCS),
            "cost": ref("Cost"),
            "memory": described(COUNT, "Bytes at the peak, which OPSERVE_MAX_MEMORY limits."),
            "work": described(COUNT, "Time in flops of a matrix product, which OPSERVE_MAX_WORK limits."),
            **_IDENTITY,
        },
        optional=["gradients", *_OPTIONAL],
    ),
    "Problem": reply(
        {
            "status": {"type": "integer"},
            "title": TEXT,
            "code": described(TEXT, "A stable name for the cause, such as `shape_mismatch`."),
            "detail": TEXT,
            "loc": described(array(NAME_OR_POSITION), "The place in the request."),
        },
        optional=["loc"],
    ),
    "ProtocolError": reply({"error": TEXT}),
}

_ERRORS = {
    400: ("BadRequest", "The body does not parse."),
    401: ("Unauthorized", "The service has an API key, and the request has none or a wrong one."),
    403: ("Forbidden", "The service has no API key, and the request has a foreign Host or Origin."),
    404: ("NotFound", "There is no such op, model or family."),
    413: ("TooLarge", "The request is past a limit on size, memory or work. The error names its setting."),
    415: ("UnsupportedMediaType", "The body's media type or encoding is not supported."),
    422: ("Invalid", "The request is invalid."),
    503: ("Unavailable", "The service is full, starting or stopping."),
}
_ERROR_HEADERS = {401: {"WWW-Authenticate": {"schema": TEXT}}, 503: {"Retry-After": {"schema": COUNT}}}
_ERROR_FORMS = {
    "": {"application/problem+json": {"schema": ref("Problem")}},
    "Protocol": {"application/json": {"schema": ref("ProtocolError")}},
}

ERROR_RESPONSES = {
    form + name: {"description": description, "headers": _ERROR_HEADERS.get(status, {}), "content": content}
    for form, content in _ERROR_FORMS.items()
    for status, (name, description) in _ERRORS.items()
}


def path_parameters(path: str, **examples: str | None) -> list[Schema]:
    return [
        {"name": name, "in": "path", "required": True, "schema": TEXT}
        | ({"example": examples[name]} if examples.get(name) else {})
        for name in re.findall(r"{(\w+)}", path)
    ]


def errors(path: str, statuses: Collection[int] = _ERRORS) -> dict[str, Schema]:
    form = "Protocol" * path.startswith("/v2")
    return {str(status): {"$ref": f"#/components/responses/{form}{_ERRORS[status][0]}"} for status in statuses}

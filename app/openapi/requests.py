"""The request schemas under /v1: the envelopes' fields, narrowed to one op or model by its description."""

import json
from typing import Any

from app import envelope
from app.describe import Description
from app.openapi.shared import NAME_OR_POSITION, TEXT, Schema, array, described, markdown, narrowed_schema, record, ref

_ARGUMENTS: Schema = {"anyOf": [ref("ArgumentMap"), ref("ArgumentList")]}
# The envelopes pass these on unread, so they know no type for them.
_OPEN_FIELDS = {
    "inputs": _ARGUMENTS,
    "output_grads": _ARGUMENTS,
    "tangents": _ARGUMENTS,
    "wrt": array(NAME_OR_POSITION),
    "attrs": ref("Attributes"),
    "nodes": array(ref("Node")),
    "encoding": ref("Encoding"),
}
_FIELD_DOCS = {
    "outputs": "The names of the values to return.",
    "num_outputs": "How many outputs to give, for an op with optional or variadic ones.",
    "output_grads": "The gradient that arrives at each output. By default ones, which gives the gradient of their sum.",
    "wrt": "The inputs to differentiate by, as names or positions. By default all that are differentiable.",
    "gradients_only": "Leave the outputs out of the reply, and compute them only as far as the gradients need.",
    "jacobian": "Give whole Jacobians of one output, each of its shape followed by the input's.",
    "tangents": "A direction for some inputs, each of its dtype and shape. The reply says how the results move.",
    "stacked": "Each of `tangents` or, if there are none, of `output_grads` has an extra first axis of one length.",
    "hessian": "Give the second derivatives of the scalar whose gradient is taken: all, their diagonal, or its sum.",
    "per_sample": "With `jacobian` or `hessian`: axis 0 holds independent samples, and each gets its own.",
    "stop_gradients": "The names of values through which no derivative passes.",
    "seed": "Fixes the draw of every random op. Without it each request draws afresh.",
}
_ATTRIBUTE_TYPES: dict[str, Schema] = {
    "float": {"type": "number"},
    "int": {"type": "integer"},
    "bool": {"type": "boolean"},
    "string": TEXT,
    "strings": array({"type": "string"}),
    "ints": array({"type": "integer"}),
    "floats": array({"type": "number"}),
    "dtype": ref("DType"),
    "tensor": ref("Argument"),
}


def request_schema(fields: type, *required: str, **narrowed: Schema | None) -> Schema:
    schema = narrowed_schema(fields, *required, **_OPEN_FIELDS | narrowed)
    for name in _FIELD_DOCS.keys() & schema["properties"]:
        schema["properties"][name] = described(schema["properties"][name], _FIELD_DOCS[name])
    return schema


def envelope_schemas() -> dict[str, Schema]:
    return {
        "Encoding": described(
            narrowed_schema(envelope.Common)["properties"]["encoding"],
            "How a JSON reply holds data. By default base64 if any input was bytes, and lists otherwise.",
        ),
        "Node": described(
            narrowed_schema(envelope.Node, attrs=ref("Attributes")),
            "An `op` or a loaded `model` in a graph. `inputs` and `outputs` name values; null skips an optional one.",
        ),
    }


def op_inputs(op: Description) -> Schema:
    properties = {port["name"] + "_0" * port["variadic"]: _input(port, _port_doc(port)) for port in op["inputs"]}
    required = [name for name, port in zip(properties, op["inputs"], strict=True) if not port["optional"]]
    return record(properties, required, ref("Argument") if any(port["variadic"] for port in op["inputs"]) else False)


def model_inputs(model: Description) -> Schema:
    properties = {
        port["name"]: _input(port, f"{port['dtype']} of shape {json.dumps(port['shape'])}.") for port in model["inputs"]
    }
    return record(properties, properties)


def _port_doc(port: Description) -> str:
    more = f" More follow as {port['name']}_1 and so on." * port["variadic"]
    return f"{port['doc']}{more} {port['type']}: {', '.join(port['dtypes'])}.".lstrip()


def _input(port: Description, doc: str) -> Schema:
    return described(ref("Argument"), markdown(doc) + " Differentiable." * port["differentiable"])


def op_attrs(op: Description) -> Schema:
    required = [attribute["name"] for attribute in op["attrs"] if attribute["required"]]
    return record({attribute["name"]: _attribute(attribute) for attribute in op["attrs"]}, required)


def _attribute(attribute: Description) -> Schema:
    choices: dict[str, Any] = {"enum": attribute["choices"]} if attribute["choices"] else {}
    # A `default` would make openapi-typescript require the attribute, so only the text gives it.
    default = "" if attribute["default"] is None else f" Default: {json.dumps(attribute['default'])}."
    return described(_ATTRIBUTE_TYPES[attribute["type"]] | choices, markdown(attribute["doc"] + default))

"""The computing operations under /v1: the three verbs on any target, and again on each op and model by name."""

import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

from app import envelope
from app.describe import Description, describe_model, describe_op, signature
from app.engine.jobs import VERBS, Verb
from app.openapi.requests import envelope_schemas, model_inputs, op_attrs, op_inputs, request_schema
from app.openapi.shared import Schema, errors, markdown, path_parameters, ref
from ops.core.registry import all_ops, find
from ops.core.schema import Op, named_ports
from ops.graph.model import Model

_MEDIA_TYPES = ("application/json", "application/msgpack")
_SUMMARIES = {"run": "Run {}", "gradient": "Run and differentiate {}", "plan": "Shapes and cost of {}, without data"}
_GRAPH_EXAMPLE = {
    "inputs": {"x": {"dtype": "float32", "data": [0.5, -1, 2]}},
    "nodes": [{"op": "Sinh", "inputs": ["x"], "outputs": ["h"]}, {"op": "Relu", "inputs": ["h"], "outputs": ["y"]}],
    "outputs": ["y"],
}

REPLIES = {
    f"{verb.capitalize()}Result": {
        "description": "In the request's media type, unless Accept names the other.",
        "content": {media_type: {"schema": ref(f"{verb.capitalize()}Reply")} for media_type in _MEDIA_TYPES},
    }
    for verb in VERBS
}


class _Target(NamedTuple):
    path: str
    identifier: str
    """In PascalCase. Its schemas and operations are named after it."""
    tag: str
    subject: str
    examples: Mapping[Verb, Description | None]
    doc: str = ""
    names: Mapping[Verb, str] = {}
    """For a path with `{name}`: the op or model that each example is for."""


def _examples(described: Description) -> dict[Verb, Description | None]:
    example = described["example"]
    return {"run": example, "gradient": described["gradient_example"], "plan": described.get("plan_example", example)}


def _any_model(models: Mapping[str, Model]) -> _Target:
    """Each verb shows the first model that has an example of it."""
    examples: dict[Verb, Description] = {}
    names: dict[Verb, str] = {}
    for name, model in models.items():
        for verb, example in _examples(describe_model(model)).items():
            if example and verb not in examples:
                examples[verb], names[verb] = example, name
    return _Target("/v1/models/{name}", "Model", "models", "any model", examples, names=names)


class Computing:
    """`paths` and `schemas` for the whole catalogue."""

    def __init__(self, models: Mapping[str, Model]) -> None:
        self.paths: dict[str, Schema] = {}
        self.schemas = envelope_schemas()
        self._taken = {"op", "graph", "model"}
        sinh = _examples(describe_op(find("Sinh")))
        any_op = _Target("/v1/ops/{name}", "Op", "ops", "any op", sinh, names=dict.fromkeys(VERBS, "Sinh"))
        self._add(any_op, envelope.OpCall, envelope.OpGradient)
        graph = _Target("/v1/graph", "Graph", "graphs", "a graph", dict.fromkeys(VERBS, _GRAPH_EXAMPLE))
        self._add(graph, envelope.GraphCall, envelope.GraphGradient, inputs=ref("ArgumentMap"))
        self._add(_any_model(models), envelope.ModelCall, envelope.ModelGradient)
        # ONNX's ops come first, so that they keep their plain identifiers whatever else is declared.
        for op in sorted(all_ops(), key=lambda op: not op.onnx):
            self._add_op(op)
        for model in models.values():
            self._add_model(model)

    def _identifier(self, name: str) -> str:
        """Generators change case and drop punctuation, so `relu` after `Relu` becomes `Relu2`."""
        plain = "".join(word[0].upper() + word[1:] for word in re.findall("[A-Za-z0-9]+", name))
        candidates = itertools.chain([plain], (f"{plain}{number}" for number in itertools.count(2)))
        identifier = next(candidate for candidate in candidates if candidate.lower() not in self._taken)
        self._taken.add(identifier.lower())
        return identifier

    def _named(self, name: str, schema: Schema) -> Schema:
        self.schemas[name] = schema
        return ref(name)

    def _inputs(self, identifier: str, by_name: Schema) -> Schema:
        return {"anyOf": [self._named(f"{identifier}Inputs", by_name), ref("ArgumentList")]}

    def _add_op(self, op: Op) -> None:
        described, identifier = describe_op(op), self._identifier(op.name)
        given = described["example"]["inputs"]
        by_name = {name: x for (name, _), x in zip(named_ports(op.inputs, len(given)), given, strict=True) if x}
        examples = {verb: example and example | {"inputs": by_name} for verb, example in _examples(described).items()}
        narrowed: dict[str, Any] = {
            "inputs": self._inputs(identifier, op_inputs(described)),
            "attrs": self._named(f"{identifier}Attrs", op_attrs(described)) if op.attrs else None,
        }
        if not any(port.optional or port.variadic for port in op.outputs):
            narrowed["num_outputs"] = None
        required = ["inputs"] * bool(op.inputs) + ["attrs"] * any(attr.required for attr in op.attrs.values())
        doc = f"`{signature(op)}`\n\n{markdown(op.doc)}"
        target = _Target(f"/v1/ops/{op.name}", identifier, family_tag(op), op.name, examples, doc)
        differentiable = any(map(op.differentiable, op.inputs))
        self._add(target, envelope.OpCall, envelope.OpGradient if differentiable else None, required, **narrowed)

    def _add_model(self, model: Model) -> None:
        described, identifier = describe_model(model), self._identifier(f"Model {model.name}")
        path = f"/v1/models/{quote(model.name, safe='')}"
        target = _Target(path, identifier, "models", model.name, _examples(described), markdown(model.doc))
        differentiable = "weights" in described or any(port["differentiable"] for port in described["inputs"])
        inputs = self._inputs(identifier, model_inputs(described))
        self._add(target, envelope.ModelCall, envelope.ModelGradient if differentiable else None, inputs=inputs)

    def _add(
        self, target: _Target, call: type, gradient: type | None, required: Iterable[str] = (), **narrowed: Any
    ) -> None:
        body = self._named(f"{target.identifier}RunRequest", request_schema(call, *required, **narrowed))
        self._add_operation(target, "run", body)
        if gradient:
            body = self._named(f"{target.identifier}GradientRequest", request_schema(gradient, *required, **narrowed))
            self._add_operation(target, "gradient", body)
        self._add_operation(target, "plan", body)

    def _add_operation(self, target: _Target, verb: Verb, body: Schema) -> None:
        content: Schema = {media_type: {"schema": body} for media_type in _MEDIA_TYPES}
        if example := target.examples.get(verb):
            content["application/json"]["example"] = example
        words = re.sub("(?<=[a-z0-9])(?=[A-Z])", "_", target.identifier).lower()
        operation: Schema = {
            "operationId": f"{verb}_{words}",
            "tags": [target.tag],
            "summary": _SUMMARIES[verb].format(target.subject),
            "requestBody": {"required": True, "content": content},
            "responses": {"200": {"$ref": f"#/components/responses/{verb.capitalize()}Result"}} | errors(target.path),
        }
        if target.doc:
            operation["description"] = target.doc
        if parameters := path_parameters(target.path, name=target.names.get(verb)):
            operation["parameters"] = parameters
        self.paths[target.path if verb == "run" else f"{target.path}/{verb}"] = {"post": operation}


def family_tag(op: Op) -> str:
    return f"{op.family} ops"

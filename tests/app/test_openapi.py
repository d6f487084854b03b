"""The validator and Schemathesis get the general routes and a few ops, or with WHOLE_DOCUMENT=1 every op.

DOCUMENT_PART=2/8 gives Schemathesis the second eighth of its paths, so that several processes can share them.
DOCUMENT_EXAMPLES is the number of requests for each operation.
"""

import os
import re
from collections import Counter

import httpx
import hypothesis
import jsonschema_rs
import msgspec
import pytest
import schemathesis
from openapi_spec_validator import OpenAPIV31SpecValidator
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from app.main import COMPUTING_ROUTES, Service
from app.settings import Settings
from ops.core.registry import all_ops
from tests.serving import serving

WHOLE = bool(os.environ.get("WHOLE_DOCUMENT"))
EXAMPLES = int(os.environ.get("DOCUMENT_EXAMPLES", 10))
SAMPLED_OPS = ["Conv", "Split"]
CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]


@pytest.fixture(scope="module")
def document(http):
    return http.get("/openapi.json").raise_for_status().json()


def operations(document):
    return [(path, method, operation) for path, item in document["paths"].items() for method, operation in item.items()]


def sampled(path):
    name = re.match(r"/v1/ops/(\w+)", path)
    return WHOLE or name is None or name[1] in SAMPLED_OPS


def references(schema):
    if isinstance(schema, dict):
        return {schema["$ref"]} if "$ref" in schema else set().union(*map(references, schema.values()))
    return set().union(*map(references, schema)) if isinstance(schema, list) else set()


def reachable(document, start):
    found, pending = set(), references(start)
    while pending:
        found.add(reference := pending.pop())
        _, _, section, name = reference.split("/")
        pending |= references(document["components"][section][name]) - found
    return found


def restricted(document, paths):
    """The document with just these paths and the components that they use."""
    paths = {path: document["paths"][path] for path in paths}
    components = {"schemas": {}, "responses": {}}
    for reference in sorted(reachable(document, paths)):
        _, _, section, name = reference.split("/")
        components[section][name] = document["components"][section][name]
    return document | {"paths": paths, "components": components}


def validator(document, schema):
    components = restricted(document | {"paths": {"": schema}}, [""])["components"]
    return jsonschema_rs.Draft202012Validator(schema | {"components": components})


def test_is_valid_openapi_3_1(document):
    assert document["openapi"].startswith("3.1")
    OpenAPIV31SpecValidator(restricted(document, filter(sampled, document["paths"]))).validate()
    for schema in document["components"]["schemas"].values():
        jsonschema_rs.meta.validate(schema)


def test_covers_every_route_op_and_model(document):
    paths = document["paths"]
    assert all("post" in paths[route.path] for route in COMPUTING_ROUTES)
    assert {"/v1/ops", "/v2", "/healthz", "/v1/models/dense/gradient"} <= paths.keys()
    for op in all_ops():
        assert {f"/v1/ops/{op.name}", f"/v1/ops/{op.name}/plan"} <= paths.keys()
        assert (f"/v1/ops/{op.name}/gradient" in paths) == any(map(op.differentiable, op.inputs))


def test_an_op_has_its_own_inputs_and_attributes(document):
    operation = document["paths"]["/v1/ops/Conv"]["post"]
    assert list(operation["requestBody"]["content"]) == ["application/json", "application/msgpack"]
    assert list(operation["responses"]) == ["200", "400", "401", "403", "404", "413", "415", "422", "503"]
    request = validator(document, operation["requestBody"]["content"]["application/json"]["schema"])
    assert request.is_valid({"inputs": {"X": [1], "W": [1]}, "attrs": {"auto_pad": "VALID", "strides": [2]}})
    assert not request.is_valid({"inputs": {"X": [1]}})
    assert not request.is_valid({"inputs": {"X": [1], "W": [1]}, "attrs": {"stride": [2]}})
    assert not request.is_valid({"inputs": {"X": [1], "W": [1]}, "attrs": {"auto_pad": "FULL"}})


def test_every_example_fits_its_schema_and_so_does_its_reply(document, http):
    tried = set()
    for path, _, operation in operations(document):
        body = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
        if "example" not in body:
            continue
        validator(document, body["schema"]).validate(body["example"])
        url = path.format(
            **{parameter["name"]: parameter.get("example") for parameter in operation.get("parameters", ())}
        )
        reply = http.post(url, json=body["example"])
        assert reply.status_code == 200, (url, reply.text)
        response = operation["responses"]["200"]
        response = document["components"]["responses"].get(response.get("$ref", "").rpartition("/")[2], response)
        validator(document, response["content"]["application/json"]["schema"]).validate(reply.json())
        tried.add(path)
    assert tried >= {path for path in document["paths"] if path.startswith(("/v1/ops/", "/v1/graph", "/v1/models/"))}


def test_every_path_is_filled_in_with_something_that_exists(document, http):
    for path, method, operation in operations(document):
        if method == "get":
            url = path.format(**{item["name"]: item.get("example") for item in operation.get("parameters", ())})
            assert http.get(url).status_code == 200, url


def test_no_schema_is_recursive_and_none_is_unused(document):
    schemas = {f"#/components/schemas/{name}": schema for name, schema in document["components"]["schemas"].items()}
    assert not [name for name, schema in schemas.items() if name in reachable(document, schema)]
    assert schemas.keys() <= reachable(document, document["paths"])


def test_names_differ_in_more_than_case_and_punctuation(document):
    for names in (
        document["components"]["schemas"],
        [operation["operationId"] for *_, operation in operations(document)],
    ):
        counts = Counter(re.sub("[^a-z0-9]", "", name.lower()) for name in names)
        assert [name for name, count in counts.items() if count > 1] == []


def test_is_built_once_and_only_when_asked_for(monkeypatch):
    built = []
    monkeypatch.setattr(Service, "openapi", lambda self: built.append(self) or {})
    service = Service(Settings())
    assert built == []
    assert service.openapi_json() == service.openapi_json() == b"{}"
    assert built == [service]


def test_declares_the_key_only_when_there_is_one(document):
    assert "security" not in document
    with serving(api_key="secret") as server:
        assert httpx.get(f"{server.url}/openapi.json").status_code == 401
        keyed = httpx.get(f"{server.url}/openapi.json", headers={"Authorization": "Bearer secret"}, timeout=60).json()
        public = [path for path, _, operation in operations(keyed) if operation.get("security") == []]
        assert [httpx.get(server.url + path).status_code for path in public] == [200] * 4
    assert keyed["security"] == [{"key": []}]
    assert keyed["components"]["securitySchemes"] == {"key": {"type": "http", "scheme": "bearer"}}


@schemathesis.serializer("application/msgpack")
def _packed(context, value):
    try:
        return msgspec.msgpack.encode(value)
    except (TypeError, OverflowError, UnicodeEncodeError):
        hypothesis.reject()


@schemathesis.deserializer("application/msgpack")
def _unpacked(context, response):
    return msgspec.json.decode(msgspec.json.encode(msgspec.msgpack.decode(response.content)))


def known_names(path):
    """Drawn names are all unknown, and so never get past the 404. None keeps the drawn one."""
    names = {"/v1/ops/{": ["Pad"], "/v1/models/{": ["dense"], "/v2/models/{": ["Add.gradient", "dense"]}
    return [*(name for start, known in names.items() if path.startswith(start) for name in known), None]


def test_schemathesis_finds_no_500_and_no_reply_that_breaks_the_document(document, server):
    part, parts = map(int, os.environ.get("DOCUMENT_PART", "1/1").split("/"))
    for path in list(filter(sampled, document["paths"]))[part - 1 :: parts]:
        for method in document["paths"][path]:
            operation = schemathesis.openapi.from_dict(restricted(document, [path]))[path][method]

            @hypothesis.settings(
                max_examples=EXAMPLES,
                derandomize=True,
                database=None,
                deadline=None,
                suppress_health_check=list(hypothesis.HealthCheck),
            )
            @hypothesis.given(
                operation.as_strategy(GenerationMode.POSITIVE) | operation.as_strategy(GenerationMode.NEGATIVE),
                hypothesis.strategies.sampled_from(known_names(path)),
            )
            def conforms(case, name):
                if name:
                    case.path_parameters |= {"name": name, "version": "1"}
                case.call_and_validate(base_url=server.url, checks=CHECKS)

            conforms()

"""atheris's target: bytes through the decoders to a reply. Its first byte picks the route and the headers."""

import contextlib
import gzip
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import atheris
import msgspec
import numpy as np
from starlette.routing import compile_path

with atheris.instrument_imports(include=["app", "ops", "opserve"]):
    from app import parsing
    from app.errors import error_reply
    from app.http.body import inflate
    from app.http.endpoints import Catalogue, Endpoint
    from app.main import COMPUTING_ROUTES
    from app.routes.inference_protocol.infer import HEADER_LENGTH
    from app.settings import MIB, Settings
    from ops.core.errors import OpError
    from ops.core.registry import find
    from ops.core.schema import named_ports
    from ops.onnx.loading import load_models
    from ops.runtime.budget import Budget
    from ops.testing.sampling import example_of
    from opserve.dtypes import PROTOCOL_NAMES
    from opserve.wire import Base64

from bench import small_models
from tests.calling import tensor

# Short bodies then take the paths that are meant for long ones.
parsing.LIFTED_BYTES, parsing.UNCOUNTED_BYTES = 24, 96

_OPS = ["Add", "Cast", "Concat", "ConstantOfShape", "Gather", "LeakyRelu", "Reshape", "Split", "Transpose", "Where"]
_PATHS = [f"/v1/ops/{name}{verb}" for name in _OPS for verb in ("", "/gradient", "/plan")]
_PATHS += ["/v1/graph", "/v1/graph/gradient", "/v1/graph/plan"] * 3
_PATHS += [f"/v2/models/{name}/infer" for name in (*_OPS, "Add.gradient")]
_MODELS = ["field", "noisy", "looping", "branching"]
_PATHS += [f"/v1/models/{name}{verb}" for name in _MODELS for verb in ("", "/gradient")]
_PATHS += [f"/v2/models/{name}.gradient/infer" for name in _MODELS]
_DERIVATIVES = [{"stacked": True}, {"hessian": "full"}, {"hessian": "trace", "per_sample": True}, {"seed": 1}]
_FORMS = ("json", "msgpack", "gzip", "binary")
_TARGETS = [(path, form) for path in _PATHS for form in _FORMS if form != ("msgpack" if "/v2" in path else "binary")]
assert len(_TARGETS) <= 256

with tempfile.TemporaryDirectory() as folder:
    small_models.save(Path(folder))
    _CATALOGUE = Catalogue(Settings(), load_models(Path(folder), expose_internals=True))


def _endpoint(path: str) -> Endpoint:
    matches = ((route, compile_path(route.path)[0].fullmatch(path)) for route in COMPUTING_ROUTES)
    return next(route.resolve(_CATALOGUE, **match.groupdict()) for route, match in matches if match)


_ENDPOINTS = {path: _endpoint(path) for path in _PATHS}
_BUDGET = Budget(4 * MIB, 10**7)


def _unclaimed(_: int) -> None: ...


def _plain(value: Any) -> Any:
    """A parsed message in a form that any two parsers can be compared in."""
    if isinstance(value, Base64):
        return str(value.text, "latin-1")
    if isinstance(value, dict):
        return {repr(_plain(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, int | float) and not isinstance(value, bool):
        return repr(value) if abs(value) < 2**63 else f"{value:.15g}"
    return bytes(value) if isinstance(value, memoryview) else value


def _check_parser(body: bytes, form: str) -> None:
    """Our parsers skip over tensor data and rewrite odd numbers, but must give what a plain parser gives."""
    with contextlib.suppress(OpError, RecursionError):
        if form == "msgpack":
            assert _plain(parsing.parse_msgpack(body, 10**6, _unclaimed)) == _plain(msgspec.msgpack.decode(body))
        elif form == "json" and body.isascii():
            ours = _plain(parsing.parse_json(body, 10**6, _unclaimed))
            # Lifted text is checked only when it is read as base64, and a bare NaN is read as its name.
            with contextlib.suppress(json.JSONDecodeError, OverflowError):
                plain = json.loads(body, parse_constant=str, parse_int=lambda text: -0.0 if text == "-0" else int(text))
                assert ours == _plain(plain) or type(plain) is not dict  # Anything but an object is refused anyway.


def _answer(path: str, form: str, body: bytes) -> None:
    headers = {b"content-type": b"application/msgpack"} if form == "msgpack" else {}
    if form == "binary":
        headers[HEADER_LENGTH], _, body = body.partition(b"\n")
    given = inflate(body, b"gzip", MIB, _unclaimed) if form == "gzip" else body
    job, writer = _ENDPOINTS[path].read(headers, given, _unclaimed)
    try:
        plan = job.plan(_BUDGET)
        size = None if job.verb == "plan" else writer.size(plan)
        if size:
            _BUDGET.check(plan.memory + size.memory, plan.work)
        results = job.run(plan)
    except OpError as error:
        job.locate(error)
        raise
    writer.prepare(job, plan)(results)


def try_body(data: bytes) -> None:
    path, form = _TARGETS[data[0] % len(_TARGETS) if data else 0]
    _check_parser(data[1:], form)
    try:
        _answer(path, form, data[1:])
    except Exception as error:
        if error_reply(error, path).status >= 500:
            raise


def _seeds(path: str, form: str) -> Iterator[bytes]:
    """Valid bodies to start from."""
    name = "Transpose" if "graph" in path else path.split("/")[3].partition(".")[0]
    is_model, name = name in _MODELS, "Neg" if name in _MODELS else name
    example = example_of(find(name))
    attrs = json.loads(json.dumps(example.attrs, default=lambda x: x.tolist() if isinstance(x, np.ndarray) else str(x)))
    given = {
        key: x for (key, _), x in zip(named_ports(find(name).inputs, len(example.inputs)), example.inputs, strict=True)
    }
    given = {key: x for key, x in given.items() if x is not None}
    if is_model:
        given = {"x": np.ones((2, 3), np.float32)}
    messages: list[dict[str, Any]] = []
    if path.startswith("/v2"):
        inputs = [
            {"name": key, "datatype": PROTOCOL_NAMES[x.dtype], "shape": x.shape}
            | ({"parameters": {"binary_data_size": x.nbytes}} if form == "binary" else {"data": x.ravel().tolist()})
            for key, x in given.items()
        ]
        outputs = [{"name": find(name).outputs[0].name, "parameters": {"binary_data": True}}]
        messages += [{"inputs": inputs, "parameters": attrs} | more for more in ({}, {"id": "a", "outputs": outputs})]
        moved = [*inputs, inputs[0] | {"name": inputs[0]["name"] + "_tangent"}]
        messages += [{"inputs": moved, "parameters": attrs | fields} for fields in _DERIVATIVES * (form != "binary")]
    else:
        for write in (tensor, np.ndarray.tolist, lambda x: tensor(x) | {"data": x.tolist()}):
            message: dict[str, Any] = {"inputs": {key: write(x) for key, x in given.items()}}
            node = {"op": name, "inputs": [*given], "outputs": ["y"], "attrs": attrs}
            whole = {"nodes": [node, {"op": "Neg", "inputs": ["y"], "outputs": ["z"]}], "outputs": ["z"]}
            if not is_model:
                message |= whole if "graph" in path else {"attrs": attrs, "num_outputs": example.output_count}
            messages += [message, message | {"encoding": "list", "wrt": [*given][:1], "jacobian": True}]
        first, x = next(iter(given.items()))
        for fields in _DERIVATIVES:
            messages.append(messages[0] | fields | {"tangents": {first: tensor(x[None] if "stacked" in fields else x)}})
        messages.append(messages[0] | {"stop_gradients": ["y"]})
        messages.append(messages[0] | {"inputs": [[1.5, "NaN", "-Infinity", -0.0], "12"], "output_grads": [[1, 2]]})
    for message in messages:
        body = (msgspec.msgpack if form == "msgpack" else msgspec.json).encode(message)
        if form == "binary":
            body = b"%d\n%b%b" % (len(body), body, b"".join(x.tobytes() for x in given.values()))
        yield gzip.compress(body, mtime=0) if form == "gzip" else body


if __name__ == "__main__":
    if (corpus := Path(sys.argv[1])).is_dir():
        for index, target in enumerate(_TARGETS):
            for number, seed in enumerate(_seeds(*target)):
                (corpus / f"seed-{index}-{number}").write_bytes(bytes([index]) + seed)
    atheris.Setup(sys.argv, try_body)
    atheris.Fuzz()

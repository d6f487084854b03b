"""An inference request rewritten as a /v1 envelope, and the results written back in the protocol's form."""

import functools
import marshal
import math
import operator
import zlib
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple, NotRequired

from pydantic import ConfigDict, Field, with_config
from typing_extensions import TypedDict

from app.engine.jobs import Job, Verb, model_job, op_job
from app.engine.task import ReplySize
from app.envelope import MAX_NAMES, PARAMETER_FIELDS, SUFFIXES, Differentiation, Name, validated
from app.errors import HttpError
from app.http.endpoints import Catalogue, Endpoint, Headers, Route, Write, Writer, bytes_size, lists_size
from app.parsing import Body, Claim, parse_json
from app.reply import SLICE, Reply
from app.routes.inference_protocol.derivatives import directions_among, outputs_behind, result_names, wrt_behind
from app.routes.inference_protocol.served import Served, find_served
from ops.core.errors import OpError, quoted
from ops.core.schema import Op
from ops.core.spec import Spec
from ops.graph.model import Model
from ops.graph.plan import Plan
from ops.runtime.budget import checkpoint
from ops.runtime.cache import BoundedCache
from opserve.dtypes import FLOATS, PROTOCOL_NAMES, Array
from opserve.packing import FORMATS, Chunks, raw_bytes, spliced

HEADER_LENGTH = b"inference-header-content-length"
# Parameters that are no attributes, unless an op declares them: Triton's own, and MLServer's.
_RESERVED = frozenset(
    {"binary_data_output", "priority", "timeout", "sequence_id", "sequence_start", "sequence_end"}
    | {"content_type", "headers"}
)
_FLOAT_NAMES = frozenset(PROTOCOL_NAMES[dtype] for dtype in FLOATS)
_WINDOW_BITS = {b"gzip": 31, b"deflate": 15}
_LISTS = FORMATS[False, True]
_STRICT = ConfigDict(extra="forbid", strict=True)


@with_config(_STRICT)
class _Hints(TypedDict, total=False):
    """What MLServer's clients send with each tensor."""

    content_type: str | None
    headers: dict[str, Any] | None


@with_config(_STRICT)
class InputParameters(_Hints, total=False):
    binary_data_size: Annotated[int, Field(ge=0)]


@with_config(_STRICT)
class OutputParameters(_Hints, total=False):
    binary_data: bool


@with_config(_STRICT)
class InferenceInput(TypedDict):
    name: Name
    shape: Any
    datatype: str
    parameters: NotRequired[InputParameters | None]
    data: NotRequired[Any]


@with_config(_STRICT)
class RequestedOutput(TypedDict):
    name: Name
    parameters: NotRequired[OutputParameters | None]


@with_config(_STRICT)
class InferenceRequest(TypedDict):
    inputs: Annotated[list[InferenceInput], Field(max_length=MAX_NAMES, fail_fast=True)]
    outputs: NotRequired[Annotated[list[RequestedOutput], Field(max_length=MAX_NAMES, fail_fast=True)] | None]
    parameters: NotRequired[dict[str, Any] | None]
    id: NotRequired[Name | None]
    model_name: NotRequired[Name | None]  # KServe's client repeats the path in the body.


@dataclass(slots=True)
class _Writer:
    head: dict[str, Any]
    wanted: dict[str, bool]
    """The outputs asked for, and whether each is binary. Empty for all of them."""
    binary: bool
    coding: bytes | None
    _chosen: list[tuple[str, int, bool]] = field(default_factory=list)
    """The name of each output to send, its place among the results, and whether it is binary."""

    def _choose(self, plan: Plan) -> list[tuple[str, int, bool]]:
        names = result_names(plan)
        if not self.wanted:
            return [(name, index, self.binary) for index, name in enumerate(names)]
        index_of = {name: index for index, name in enumerate(names)}
        if len(hessians := plan.names.get("hessians", ())) == 1:  # Asking for one pair alone leaves one `wrt`.
            index_of[f"{hessians[0]},{hessians[0]}{SUFFIXES['hessians']}"] = len(names) - 1
        for name in self.wanted:
            if name not in index_of:
                listed = ", ".join(map(quoted, names[:20]))
                raise OpError("unknown_name", f"There is no output {quoted(name)}. The outputs are {listed}.")
        return [(name, index_of[name], binary) for name, binary in self.wanted.items()]

    def size(self, plan: Plan) -> ReplySize:
        binaries, lists = [], []
        self._chosen = self._choose(plan)
        for _, index, binary in self._chosen:
            spec = plan.results[index]
            if binary:
                binaries.append(spec)
            else:
                lists.append(Spec(spec.dtype, (math.prod(spec.shape),)))
        if not self.coding and not (binaries and lists):
            return lists_size(lists) if lists else bytes_size(binaries, False)
        encoded, memory = map(operator.add, bytes_size(binaries, False), lists_size(lists))
        return ReplySize(encoded, memory + encoded + 4 * SLICE if self.coding else memory)

    def prepare(self, job: Job, plan: Plan) -> Write:
        head, coding = self.head, self.coding
        outputs: list[dict[str, Any]] = []
        listed, appended = [], []
        for name, index, binary in self._chosen or self._choose(plan):
            dtype, shape = plan.results[index]
            output: dict[str, Any] = {"name": name, "datatype": PROTOCOL_NAMES[dtype], "shape": shape}
            outputs.append(output)
            if binary:
                output["parameters"] = {"binary_data_size": math.prod(shape) * dtype.itemsize}
                appended.append(index)
            else:
                output["data"] = _LISTS.gap(0)
                listed.append(index)
        if drawn := job.drawn(plan):
            head = head | {"parameters": head.get("parameters", {}) | drawn}
        frame = _LISTS.frame({**head, "outputs": outputs})
        headers = [(b"content-type", b"application/octet-stream" if appended else b"application/json")]
        if coding:
            headers.append((b"content-encoding", coding))

        def write(results: list[Array]) -> Reply:
            lists: Chunks = [_LISTS.encode(results[index].ravel()) for index in listed] if listed else []
            chunks: Chunks = spliced(frame, lists) if lists else [*frame]
            all_headers = [*headers, (HEADER_LENGTH, b"%d" % sum(map(len, chunks)))] if appended else headers
            for index in appended:
                chunks.append(raw_bytes(results[index]))
            return Reply(all_headers, _compressed(chunks, coding) if coding else chunks)

        return write


def _compressed(chunks: Chunks, coding: bytes) -> Chunks:
    compressor = zlib.compressobj(1, wbits=_WINDOW_BITS[coding])
    pieces: Chunks = []
    for chunk in chunks:
        for start in range(0, len(chunk), SLICE):
            checkpoint()
            pieces.append(compressor.compress(memoryview(chunk)[start : start + SLICE]))
    return [*pieces, compressor.flush()]


def _tensors(inputs: list[InferenceInput], tail: memoryview) -> dict[str, Any]:
    """Each input as a /v1 tensor, those that are binary viewing their part of the bytes after the JSON."""
    tensors: dict[str, Any] = {}
    position = 0
    for given in inputs:
        name, data = given["name"], given.get("data")
        if name in tensors:
            raise OpError("duplicate_name", f"The input {quoted(name)} is given twice.")
        if (size := (given.get("parameters") or {}).get("binary_data_size")) is not None:
            if data is not None:
                raise OpError("invalid_request", f"The input {quoted(name)} has both data and binary_data_size.")
            data, position = tail[position : position + size], position + size
        elif type(data) is list and given["datatype"] in _FLOAT_NAMES and not all(data) and None in data:
            data = [math.nan if item is None else item for item in data]  # As MLServer's clients write NaN.
        tensors[name] = {"dtype": given["datatype"], "shape": given["shape"], "data": data}
    if position != len(tail):
        detail = f"The inputs' binary_data_size add up to {position} bytes, but {len(tail)} follow the JSON."
        raise HttpError(400, "malformed_body", detail)
    return tensors


def _from_json_text(name: str, text: str, max_items: int, detail: str) -> Any:
    """Triton's parameters are scalars, so a list travels as text."""
    try:
        return parse_json(text.encode(), max_items, lambda _: None)
    except HttpError:
        raise OpError("invalid_attribute", detail, ("parameters", name)) from None


def _take_fields(served: Served, parameters: dict[str, Any], max_items: int) -> dict[str, Any]:
    """The parameters that are fields under /v1, removed from the others. An op's attribute wins a clash."""
    attrs = served.target.attrs if isinstance(served.target, Op) else ()
    fields = {name: parameters.pop(name) for name in PARAMETER_FIELDS if name in parameters and name not in attrs}
    for name in fields:
        if not served.gradient and name in Differentiation.__annotations__:
            detail = f"{name} is a parameter of the model {quoted(served._replace(gradient=True).name)}."
            raise OpError("invalid_request", detail, (name,))
    if type(text := fields.get("stop_gradients")) is str:
        detail = "stop_gradients must be JSON text, such as '[\"hidden\"]'."
        fields["stop_gradients"] = _from_json_text("stop_gradients", text, max_items, detail)
    return fields


def _op_fields(op: Op, parameters: dict[str, Any], named_outputs: list[str], max_items: int) -> dict[str, Any]:
    attrs = {name: value for name, value in parameters.items() if name not in _RESERVED or name in op.attrs}
    for name, value in attrs.items():
        if type(value) is str and name in op.attrs and op.attrs[name].kind in ("ints", "floats", "strings", "tensor"):
            detail = f'{op.name} needs {name} as JSON text, such as "[1, 2]".'
            attrs[name] = _from_json_text(name, value, max_items, detail)
    count = None if "num_outputs" in op.attrs else attrs.pop("num_outputs", None)
    for index, port in enumerate(op.outputs):
        # Naming an optional output asks for it.
        if port.optional and port.name in named_outputs and "num_outputs" not in parameters:
            count = index + 1
    return ({"attrs": attrs} if attrs else {}) | ({} if count is None else {"num_outputs": count})


class _Call(NamedTuple):
    """What a request asks, whatever its tensors hold."""

    fields: dict[str, Any]
    """Of the /v1 envelope."""
    directions: dict[str, dict[str, str]]
    head: dict[str, Any]
    wanted: dict[str, bool]
    binary: bool


def _call_of(served: Served, request: InferenceRequest, names: list[str], max_items: int) -> _Call:
    parameters = dict(request.get("parameters") or {})
    binary = parameters.get("binary_data_output") is True
    wanted = {
        output["name"]: (output.get("parameters") or {}).get("binary_data", binary)
        for output in request.get("outputs") or ()
    }
    target, directions = served.target, directions_among(served.target, served.gradient, names)
    fields = _take_fields(served, parameters, max_items)
    head: dict[str, Any] = {"model_name": served.name, "model_version": served.version}
    if wanted and served.gradient:
        fields["wrt"] = wrt_behind(target, wanted)
    if isinstance(target, Model):
        if unknown := parameters.keys() - _RESERVED:
            raise OpError("unknown_attribute", f"A loaded model takes no parameter {quoted(min(unknown))}.")
        if wanted and not served.gradient:
            fields["outputs"] = outputs_behind(target, wanted)
        head["parameters"] = {"model_revision": target.revision}
    else:
        named = [*outputs_behind(target, wanted), *directions.get("output_grads", ())]
        fields |= _op_fields(target, parameters, named, max_items)
    return _Call(fields, directions, head, wanted, binary)


_calls: BoundedCache[_Call] = BoundedCache(4 << 20)


def _read(
    served: Served, place: object, max_items: int, headers: Headers, body: Body, claim: Claim
) -> tuple[Job, Writer]:
    """`place` stands for the endpoint in the keys of calls."""
    written = headers.get(HEADER_LENGTH)
    if written is not None and not (written.isdigit() and len(written) < 20 and int(written) <= len(body)):
        detail = f"Inference-Header-Content-Length must be a length within the body's {len(body)} bytes."
        raise HttpError(400, "malformed_body", detail)
    length = len(body) if written is None else int(written)
    request: InferenceRequest = validated(InferenceRequest, parse_json(body[:length], max_items, claim))
    tensors = _tensors(request["inputs"], memoryview(body)[length:])
    try:
        asked = marshal.dumps((request.get("parameters"), request.get("outputs"), *tensors), 2)
    except ValueError:
        raise OpError("invalid_attribute", "A parameter is of a type that no op takes.", ("parameters",)) from None
    if (call := _calls.get((place, asked))) is None:
        call = _call_of(served, request, [*tensors], max_items)
        _calls.put((place, asked), call, 2048 + 64 * len(asked))
    fields, directions, head, wanted, binary = call
    message = {"inputs": tensors, **fields}
    for group, names in directions.items():
        message[group] = {stem: tensors.pop(name) for stem, name in names.items()}
    target, verb = served.target, _verb(served)
    job = model_job(target.graph, verb, message) if isinstance(target, Model) else op_job(target, verb, message)
    # Number lists vary in length, so a length that is stated for them has to be checked each time.
    job.repeatable = written is None or length < len(body)
    if identifier := request.get("id"):
        head, job.repeatable = {**head, "id": identifier}, False
    # General clients offer several codings by habit, and compressing floats would only slow them down.
    coding = headers.get(b"accept-encoding")
    return job, _Writer(head, wanted, binary, coding if coding in _WINDOW_BITS else None)


def _verb(served: Served) -> Verb:
    return "gradient" if served.gradient else "run"


def _endpoint(catalogue: Catalogue, name: str, version: str | None = None) -> Endpoint:
    served = find_served(catalogue, name, version)
    label = f"{'model' if isinstance(served.target, Model) else 'op'}:{served.target.name}"
    read = functools.partial(_read, served, object(), catalogue.settings.max_items)
    return Endpoint(label, _verb(served), read, (HEADER_LENGTH, b"accept-encoding"))


ROUTES = [Route("/v2/models/{name}/infer", _endpoint), Route("/v2/models/{name}/versions/{version}/infer", _endpoint)]

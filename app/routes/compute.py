"""The computing routes under /v1: each verb on an op, a graph or a model, in JSON or msgpack."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from app.engine.jobs import VERBS, Job, Verb, graph_job, model_job, op_job
from app.engine.task import ReplySize
from app.errors import HttpError
from app.http.endpoints import Catalogue, Endpoint, Headers, Route, Write, Writer, bytes_size, lists_size
from app.parsing import UNCOUNTED_BYTES, Body, Claim, parse_json, parse_msgpack
from app.reply import SLICE, Base64Text, Reply
from ops.core.errors import quoted
from ops.core.registry import find
from ops.graph.model import find_model
from ops.graph.plan import Plan
from opserve.dtypes import NAMES
from opserve.packing import FORMATS, spliced
from opserve.wire import is_bytes

MSGPACK_TYPES = (b"application/msgpack", b"application/x-msgpack", b"application/vnd.msgpack")
# Node's fetch sends text/plain, and `curl -d` the form type, unless told otherwise.
JSON_TYPES = (b"application/json", b"", b"text/plain", b"text/json", b"application/x-www-form-urlencoded")
_MSGPACK_HEADERS, _JSON_HEADERS = ([(b"content-type", types[0])] for types in (MSGPACK_TYPES, JSON_TYPES))


@functools.lru_cache(maxsize=64)
def _is_msgpack(content_type: bytes) -> bool:
    media_type = content_type.partition(b";")[0].strip().lower()
    if media_type not in MSGPACK_TYPES and media_type not in JSON_TYPES and not media_type.endswith(b"+json"):
        name = quoted(media_type.decode("latin-1"))
        detail = f"The media type {name} is neither application/json nor application/msgpack."
        raise HttpError(415, "unsupported_media_type", detail)
    return media_type in MSGPACK_TYPES


@functools.lru_cache(maxsize=64)
def _replies_in_msgpack(accept: bytes, sent_msgpack: bool) -> bool:
    """The request's format, unless Accept prefers the other."""
    weights = {False: 0.0, True: 0.0}
    for offer in accept.lower().split(b","):
        media_type, *parameters = (part.strip() for part in offer.split(b";"))
        if media_type == b"application/json" or media_type in MSGPACK_TYPES:
            written = next((part[2:] for part in parameters if part.startswith(b"q=")), b"1")
            weights[media_type in MSGPACK_TYPES] = float(written) if written.replace(b".", b"", 1).isdigit() else 1.0
    return sent_msgpack if weights[True] == weights[False] else weights[True] > weights[False]


def answer_of(job: Job, plan: Plan, gap: Callable[[int], Any]) -> dict[str, Any]:
    """The reply's message, with a gap for each tensor's data."""
    answer: dict[str, Any] = {}
    specs, has_data = iter(plan.results), job.verb != "plan"
    for field, names in plan.names.items():
        tensors = answer[field] = []
        for name in names:
            dtype, shape = next(specs)
            tensors.append(tensor := {"name": name, "dtype": NAMES[dtype], "shape": shape})
            if has_data:
                tensor["data"] = gap(math.prod(shape) * dtype.itemsize)
    if job.verb == "plan":
        # Counts past int64 can only come from absurd shapes, and neither format holds them.
        answer["cost"] = {name: min(count, 2**63 - 1) for name, count in plan.cost._asdict().items()}
        answer |= {"memory": min(plan.memory, 2**63 - 1), "work": min(plan.work, 2**63 - 1)}
    if job.models:
        answer["models"] = {name: model.identity for name, model in job.models.items()}
    return answer | job.drawn(plan) if plan.draws or plan.drew else answer


class _Writer(NamedTuple):
    msgpack: bool
    as_lists: bool
    identity: dict[str, str]

    def size(self, plan: Plan) -> ReplySize:
        return lists_size(plan.results) if self.as_lists else bytes_size(plan.results, not self.msgpack)

    def prepare(self, job: Job, plan: Plan) -> Write:
        msgpack, as_lists, identity = self
        form, headers = FORMATS[msgpack, as_lists], _MSGPACK_HEADERS if msgpack else _JSON_HEADERS
        answer = answer_of(job, plan, form.gap)
        frame, encode = form.frame(answer | identity if identity else answer), form.encode
        if not (msgpack or as_lists) and sum([spec.nbytes for spec in plan.results]) > SLICE:
            return lambda results: Reply(headers, spliced(frame, [*map(Base64Text, results)]))
        return lambda results: Reply(headers, spliced(frame, [*map(encode, results)]))


def _endpoint(
    catalogue: Catalogue,
    target: str,
    verb: Verb,
    job_of: Callable[[Any], Job],
    inline_bytes: int = UNCOUNTED_BYTES,
    identity: dict[str, str] | None = None,
) -> Endpoint:
    max_items = catalogue.settings.max_items
    writers = {form: _Writer(*form, identity or {}) for form in itertools.product((False, True), (False, True))}

    def read(headers: Headers, body: Body, claim: Claim) -> tuple[Job, Writer]:
        msgpack = _is_msgpack(headers.get(b"content-type", b""))
        job = job_of((parse_msgpack if msgpack else parse_json)(body, max_items, claim))
        if b"accept" in headers:
            msgpack = _replies_in_msgpack(headers[b"accept"], msgpack)
        has_bytes = any(map(is_bytes, job.sent))
        as_lists = job.encoding == "list" if job.encoding else not (msgpack or has_bytes)
        return job, writers[msgpack, as_lists]

    return Endpoint(target, verb, read, (b"content-type", b"accept"), inline_bytes)


def _op(verb: Verb, catalogue: Catalogue, name: str) -> Endpoint:
    op = find(name)
    return _endpoint(catalogue, f"op:{op.name}", verb, functools.partial(op_job, op, verb))


def _graph(verb: Verb, catalogue: Catalogue) -> Endpoint:
    # Building a graph takes far longer for each byte than reading a tensor.
    job_of = functools.partial(graph_job, verb, max_nodes=catalogue.settings.max_nodes, models=catalogue.models)
    return _endpoint(catalogue, "graph", verb, job_of, inline_bytes=32_768)


def _model(verb: Verb, catalogue: Catalogue, name: str) -> Endpoint:
    model = find_model(catalogue.models, name)
    job_of = functools.partial(model_job, model.graph, verb)
    return _endpoint(catalogue, f"model:{name}", verb, job_of, identity=model.identity)


ROUTES = [
    Route(path if verb == "run" else f"{path}/{verb}", functools.partial(resolve, verb))
    for path, resolve in (("/v1/ops/{name}", _op), ("/v1/graph", _graph), ("/v1/models/{name}", _model))
    for verb in VERBS
]

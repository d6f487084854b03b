"""Requests with their right answers, worked out in plain NumPy, and a caller that checks each reply."""

import base64
import gzip
import http.client
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np

from app.envelope import SUFFIXES
from bench import small_models
from opserve.dtypes import Array
from tests.calling import MSGPACK, packed, tensor

Random = np.random.Generator


class Case(NamedTuple):
    path: str
    body: bytes | None
    headers: Mapping[str, str]
    expected: Sequence[Array] | str
    """The reply's tensors, field by field, or the code of the error."""


def arrays_in(content: bytes) -> list[Array]:
    """The tensors of a reply in any format, field by field."""
    message = json.loads(content) if content.startswith(b"{") else msgspec.msgpack.decode(content)
    arrays = []
    for item in (item for name in SUFFIXES for item in message.get(name, ())):
        data, dtype = item["data"], item.get("dtype") or item["datatype"].replace("FP", "float")
        data = base64.b64decode(data) if isinstance(data, str) else data
        arrays.append((np.frombuffer if isinstance(data, bytes) else np.array)(data, dtype).reshape(item["shape"]))
    return arrays


def _close(actual: Array, expected: Array) -> bool:
    return actual.shape == expected.shape and bool((abs(actual - expected) <= 1e-5 + 1e-4 * abs(expected)).all())


@dataclass
class Tally:
    statuses: Counter[int] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.statuses + other.statuses, self.faults + other.faults)

    def __str__(self) -> str:
        counts = ", ".join(f"{count:,} × {status}" for status, count in sorted(self.statuses.items()))
        return f"{counts}; {len(self.faults):,} wrong or lost"


class Caller:
    """One kept connection. It never sends a request twice."""

    def __init__(self, port: int, headers: Mapping[str, str] | None = None, may_be_refused: bool = False) -> None:
        self.tally = Tally()
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
        self._headers, self._may_be_refused = headers or {}, may_be_refused

    def call(self, case: Case) -> None:
        try:
            method = "GET" if case.body is None else "POST"
            self._connection.request(method, case.path, case.body, {**self._headers, **case.headers})
            reply = self._connection.getresponse()
            content = reply.read()
        except (OSError, http.client.HTTPException) as error:
            self._connection.close()
            self.tally.faults.append(f"{case.path} got no reply: {error!r}")
            return
        self.tally.statuses[reply.status] += 1
        if reply.status == 503 and self._may_be_refused:
            right = reply.getheader("retry-after") is not None
        elif isinstance(case.expected, str):
            right = 400 <= reply.status < 500 and json.loads(content)["code"] == case.expected
        else:
            arrays = arrays_in(content) if reply.status == 200 else None
            right = arrays is not None and len(arrays) == len(case.expected) and all(map(_close, arrays, case.expected))
        if not right:
            self.tally.faults.append(f"{case.path} got {reply.status}: {content[:200]!r}")

    def finish(self) -> Tally:
        self._connection.close()
        return self.tally


def floats(rng: Random, *shape: int) -> Array:
    return rng.standard_normal(shape or int(rng.integers(1, 200)), np.float32)


def _json(message: Any) -> bytes:
    return msgspec.json.encode(message)  # It writes bytes as base64.


def tanh(rng: Random, *shape: int) -> Case:
    x = floats(rng, *shape)
    return Case("/v1/ops/Tanh", packed(x), MSGPACK, [np.tanh(x)])


def product(rng: Random, side: int = 7) -> Case:
    a, b = floats(rng, side, side) / side**0.5, floats(rng, side, side)
    return Case("/v1/ops/MatMul", packed(a, b), MSGPACK, [a @ b])


def new_attribute(rng: Random) -> Case:
    """Never the same twice, so that the caches of graphs and plans fill up and turn over."""
    x, alpha = floats(rng), rng.random()
    body = _json({"inputs": [x.tolist()], "attrs": {"alpha": alpha}})
    return Case("/v1/ops/LeakyRelu", body, {}, [np.where(x > 0, x, alpha * x)])


def _gradient(rng: Random) -> Case:
    a, b = floats(rng, int(rng.integers(1, 30)), 5), floats(rng, 5)
    body = _json({"inputs": [tensor(a), tensor(b)]})
    return Case("/v1/ops/Mul/gradient", body, {}, [a * b, np.broadcast_to(b, a.shape), a.sum(0)])


def _graph(rng: Random) -> Case:
    x = floats(rng)
    nodes = [{"op": "Sinh", "inputs": ["x"], "outputs": ["h"]}, {"op": "Cos", "inputs": ["h"], "outputs": ["y"]}]
    body = _json({"inputs": {"x": x.tolist()}, "nodes": nodes, "outputs": ["y"], "wrt": ["x"]})
    x = x.astype(np.float64)
    return Case("/v1/graph/gradient", body, {}, [np.cos(np.sinh(x)), -np.sin(np.sinh(x)) * np.cosh(x)])


def new_graph(rng: Random, length: int = 6, size: int = 50_000) -> Case:
    """A chain that is seldom the same twice, and runs for long enough that its loop is compiled."""
    steps: dict[str, Callable[[Array], Array]] = {
        "Sin": np.sin,
        "Cos": np.cos,
        "Tanh": np.tanh,
        "Neg": np.negative,
        "Abs": np.abs,
    }
    chosen = rng.choice([*steps], length).tolist()
    y = x = floats(rng, size)
    for name in chosen:
        y = steps[name](y)
    nodes = [{"op": name, "inputs": ["x"], "outputs": ["x"]} for name in chosen]
    body = msgspec.msgpack.encode({"inputs": {"x": tensor(x)}, "nodes": nodes, "outputs": ["x"]})
    return Case("/v1/graph", body, MSGPACK, [y])


def _derivative(rng: Random) -> Case:
    """Few shapes, so that requests meet in batches."""
    x = floats(rng, int(rng.integers(1, 4)), 3)
    v, (y, gradient, hessians) = floats(rng, 2, *x.shape), small_models.field(x)
    slopes, products = (v * gradient).sum(-1, keepdims=True), np.einsum("nij,knj->kni", hessians, v)
    one, stack = {"tangents": [tensor(v[0])]}, {"tangents": [tensor(v)], "stacked": True}
    questions: list[tuple[str, dict[str, Any], list[Array]]] = [
        ("", {}, []),
        ("", one, [slopes[0]]),
        ("", stack, [slopes]),
        ("/gradient", {}, [gradient]),
        ("/gradient", one, [gradient, slopes[0], products[0]]),
        ("/gradient", stack, [gradient, slopes, products]),
        ("/gradient", {"jacobian": True, "per_sample": True}, [gradient[:, None]]),
        ("/gradient", {"hessian": "full", "per_sample": True}, [gradient, hessians]),
        ("/gradient", {"hessian": "trace", "per_sample": True}, [gradient, np.einsum("nii->n", hessians)]),
    ]
    verb, fields, expected = questions[rng.integers(len(questions))]
    return Case(f"/v1/models/field{verb}", packed(x, **fields), MSGPACK, [y, *expected])


def _control_flow(rng: Random) -> Case:
    x, model = floats(rng, int(rng.integers(1, 4)), 3), (small_models.looping, small_models.branching)[rng.integers(2)]
    return Case(f"/v1/models/{model.__name__}/gradient", packed(x), MSGPACK, model(x))


def _seeded(rng: Random) -> Case:
    """The draw is not known, but its sign is."""
    nodes: list[dict[str, Any]] = [
        {"op": "RandomUniformLike", "inputs": ["x"], "outputs": ["u"], "attrs": {"low": 2.0, "high": 3.0}},
        {"op": "Sign", "inputs": ["u"], "outputs": ["y"]},
    ]
    x, seed = floats(rng), int(rng.integers(1 << 50))
    return Case(
        "/v1/graph",
        _json({"inputs": {"x": tensor(x)}, "nodes": nodes, "outputs": ["y"], "seed": seed}),
        {},
        [np.ones_like(x)],
    )


def _compressed(rng: Random) -> Case:
    path, body, headers, expected = tanh(rng)
    return Case(path, gzip.compress(body or b"", 1), {**headers, "content-encoding": "gzip"}, expected)


def _inference_protocol(rng: Random) -> Case:
    x = floats(rng)
    body = _json({"inputs": [{"name": "X", "datatype": "FP32", "shape": x.shape, "data": x.tolist()}]})
    return Case("/v2/models/Relu/infer", body, {}, [np.maximum(x, 0)])


def _bad(rng: Random) -> Case:
    x, name = floats(rng), f"q{rng.integers(1 << 30)}"
    body = packed(x)
    makers: list[Callable[[], Case]] = [
        lambda: Case("/v1/ops/Tanh", body[: rng.integers(len(body))], MSGPACK, "malformed_body"),
        lambda: Case("/v1/ops/Tanh", body, {}, "malformed_body"),
        lambda: Case("/v1/ops/Tanh", body, {**MSGPACK, "content-encoding": "gzip"}, "malformed_body"),
        lambda: Case("/v1/ops/Tanh", body, {"content-type": f"image/{name}"}, "unsupported_media_type"),
        lambda: Case("/v1/ops/Tanh", body, {**MSGPACK, "host": name}, "foreign_host"),
        lambda: Case(f"/v1/models/{name}", body, MSGPACK, "unknown_model"),
        lambda: Case("/v1/ops/Tanh", packed(x, attrs={name: 1}), MSGPACK, "unknown_attribute"),
        lambda: Case("/v1/ops/Tanh", b'{"inputs": [[[1], [2, 3]]]}', {}, "ragged_list"),
        lambda: Case("/v1/ops/CosGradient", packed(x, x[1:]), MSGPACK, "shape_mismatch"),
        lambda: Case("/v1/ops/Gather", packed(x, np.array([len(x)])), MSGPACK, "index_out_of_range"),
        lambda: Case("/v1/ops/Tanh", packed(x, stacked=True), MSGPACK, "invalid_request"),
        lambda: Case("/v1/ops/Tanh", packed(x, tangents=[tensor(x[1:])]), MSGPACK, "shape_mismatch"),
        lambda: Case("/v1/models/field", packed(x), MSGPACK, "shape_mismatch"),
        lambda: Case("/v1/ops/Tile", packed(x, rng.integers(10**10, 10**11, 1)), MSGPACK, "memory_limit"),
    ]
    return makers[rng.integers(len(makers))]()


def _large(rng: Random) -> Case:
    return tanh(rng, int(rng.integers(10_000, 1_000_000)))


_SHARES: dict[Callable[[Random], Case], int] = {
    tanh: 72,
    product: 15,
    new_attribute: 75,
    _gradient: 25,
    _graph: 15,
    _compressed: 7,
    _inference_protocol: 15,
    _derivative: 45,
    _control_flow: 10,
    _seeded: 5,
    _large: 1,
    _bad: 95,
}
_MIX = [maker for maker, share in _SHARES.items() for _ in range(share)]


def mixed(rng: Random) -> Case:
    """Every format and route, a quarter of them bad. The server needs `bench.small_models`."""
    return _MIX[rng.integers(len(_MIX))](rng)

"""A job's requests in each format, written without opserve's own encoder, and how to read each reply."""

import base64
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import httpx
import msgspec
import numpy as np

from bench.works import Work
from opserve.dtypes import PROTOCOL_NAMES, Array

HEADER_LENGTH = "Inference-Header-Content-Length"


class Request(NamedTuple):
    path: str
    headers: Mapping[str, str]
    body: bytes


class Interface(NamedTuple):
    write: Callable[[Work, Mapping[str, Array]], Request]
    read: Callable[[httpx.Response], list[Any]]
    """Each result's data, as bytes or numbers."""


def _v1(codec: Any, media_type: str, data: Callable[[Array], Any], undo: Callable[[Any], Any]) -> Interface:
    def write(work: Work, call: Mapping[str, Array]) -> Request:
        message: dict[str, Any] = {**work.fields}
        for name, x in call.items():
            tensors = message.setdefault("output_grads" if name.endswith("_grad") else "inputs", {})
            tensors[name.removesuffix("_grad")] = {"dtype": x.dtype.name, "shape": x.shape, "data": data(x)}
        return Request(f"/v1/{work.path}", {"Content-Type": media_type}, codec.encode(message))

    def read(reply: httpx.Response) -> list[Any]:
        return [
            undo(tensor["data"])
            for field in ("outputs", "gradients")
            for tensor in codec.decode(reply.content).get(field, ())
        ]

    return Interface(write, read)


def _v2(binary: bool) -> Interface:
    def write(work: Work, call: Mapping[str, Array]) -> Request:
        inputs = [
            {"name": name, "shape": x.shape, "datatype": PROTOCOL_NAMES[x.dtype]}
            | ({"parameters": {"binary_data_size": x.nbytes}} if binary else {"data": x.ravel().tolist()})
            for name, x in call.items()
        ]
        head = msgspec.json.encode({"inputs": inputs, "parameters": {"binary_data_output": binary}})
        path = f"/v2/models/{work.model}/infer"
        if not binary:
            return Request(path, {}, head)
        return Request(path, {HEADER_LENGTH: str(len(head))}, b"".join([head, *(x.tobytes() for x in call.values())]))

    def read(reply: httpx.Response) -> list[Any]:
        position = int(reply.headers.get(HEADER_LENGTH, len(reply.content)))
        results = {}
        for output in msgspec.json.decode(reply.content[:position])["outputs"]:
            size = output.get("parameters", {}).get("binary_data_size", 0)
            results[output["name"]] = reply.content[position : position + size] if binary else output["data"]
            position += size
        return [results[name] for name in sorted(results, key=lambda name: name.endswith("_grad"))]

    return Interface(write, read)


def _write_tesseract(work: Work, call: Mapping[str, Array]) -> Request:
    x, dy = (
        {
            "object_type": "array",
            "shape": x.shape,
            "dtype": "float32",
            "data": {"buffer": x.tobytes(), "encoding": "base64"},
        }
        for x in call.values()
    )
    message = {"inputs": {"x": x}, "vjp_inputs": ["x"], "vjp_outputs": ["y"], "cotangent_vector": {"y": dy}}
    headers = {"Content-Type": "application/json", "Accept": "application/json+base64"}
    # Without a fixed run_id it makes a folder for each request.
    return Request("/vector_jacobian_product?run_id=bench", headers, msgspec.json.encode(message))


INTERFACES = {
    "msgpack": _v1(msgspec.msgpack, "application/msgpack", np.ndarray.tobytes, bytes),
    "/v2 binary": _v2(binary=True),
    "base64": _v1(msgspec.json, "application/json", np.ndarray.tobytes, base64.b64decode),
    "JSON numbers": _v1(msgspec.json, "application/json", lambda x: x.ravel().tolist(), list),
    "/v2 JSON": _v2(binary=False),
}
TESSERACT = Interface(_write_tesseract, lambda reply: [base64.b64decode(reply.json()["x"]["data"]["buffer"])])


def check(work: Work, call: Mapping[str, Array], results: list[Any]) -> None:
    """Against the job's function in float64. Tesseract gives the gradient alone, so the last results count."""
    dtype = next(iter(call.values())).dtype
    expected = work.function(*(x.astype(np.float64) for x in call.values()))
    for data, wanted in zip(results, expected[-len(results) :], strict=True):
        actual = np.frombuffer(data, dtype) if isinstance(data, bytes) else np.ravel(data)
        np.testing.assert_allclose(actual, wanted.ravel(), 1e-3, 1e-3, err_msg=work.name)

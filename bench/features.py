"""Each kind of request through each way of calling, beside the same call made in process."""

import functools
import http.client
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch

import opserve.jax
import opserve.torch
from app.envelope import SUFFIXES
from bench import servers, small_models
from bench.callers import COMMAND
from bench.inprocess import best_times, jax_on_one_thread, threads
from bench.interfaces import HEADER_LENGTH, Request
from bench.results import Result
from bench.works import normal
from ops.inprocess import Function
from ops.onnx.loading import load_model
from opserve import Client
from opserve.dtypes import Array
from tests.calling import MSGPACK, tensor
from tests.serving import Server

Call = Callable[[], Any]
SAMPLES = (4, 20_000)


class Feature(NamedTuple):
    name: str
    model: str
    verb: str
    fields: Mapping[str, Any]
    field: str
    """Of the reply, whose one tensor is compared."""
    transformed: Callable[[Any, Any, Any, Any], Any]
    """The same from `torch.func` or `jax`, the wrapped model, x and the tangents."""
    directions: tuple[int, ...] | None = None
    """The axes that the tangents have before those of x."""


def _total(f: Any) -> Any:
    return lambda x: f(x).sum()


def _slope(func: Any, f: Any, x: Any, v: Any) -> Any:
    return func.jvp(f, (x,), (v,))[1]


def _slopes(func: Any, f: Any, x: Any, v: Any) -> Any:
    return func.vmap(functools.partial(_slope, func, f, x))(v)


def _gradient(func: Any, f: Any, x: Any, v: Any) -> Any:
    return func.grad(_total(f))(x)


def _product(func: Any, f: Any, x: Any, v: Any) -> Any:
    return _slope(func, func.grad(_total(f)), x, v)


def _hessians(func: Any, f: Any, x: Any, v: Any) -> Any:
    """One direction moves every sample. A `vmap` over the samples would take a request for each."""
    units = x[None] * 0 + (torch.eye(3) if torch.is_tensor(x) else np.eye(3, dtype=np.float32))[:, None]
    return func.vmap(functools.partial(_product, func, f, x))(units).swapaxes(0, 1)


FEATURES = [
    Feature("tangents", "field", "run", {}, "tangents", _slope, ()),
    Feature("stacked", "field", "run", {"stacked": True}, "tangents", _slopes, (8,)),
    Feature("Hessian-vector product", "field", "gradient", {}, "gradient_tangents", _product, ()),
    Feature("Jacobians", "field", "gradient", {"jacobian": True, "per_sample": True}, "gradients", _gradient),
    Feature("Hessians", "field", "gradient", {"hessian": "full", "per_sample": True}, "hessians", _hessians),
    Feature("seed", "noisy", "run", {"seed": 1}, "outputs", lambda func, f, x, v: f(x)),
    Feature("Loop", "looping", "gradient", {}, "gradients", _gradient),
    Feature("If", "branching", "gradient", {}, "gradients", _gradient),
]


def _posting(connection: http.client.HTTPConnection, request: Request) -> Callable[[], bytes]:
    def post() -> bytes:
        connection.request("POST", request.path, request.body, request.headers)
        reply = connection.getresponse()
        return reply.read()[int(reply.getheader(HEADER_LENGTH, 0)) :]

    return post


def _over_http(feature: Feature, connection: http.client.HTTPConnection, tensors: dict[str, Array]) -> dict[str, Call]:
    gradient = feature.verb == "gradient"
    message = {"inputs" if name == "x" else "tangents": {"x": tensor(x)} for name, x in tensors.items()}
    body = msgspec.msgpack.encode({**message, **feature.fields})
    first = _posting(connection, Request(f"/v1/models/{feature.model}{'/gradient' * gradient}", MSGPACK, body))
    inputs = [
        {"name": name, "shape": x.shape, "datatype": "FP32", "parameters": {"binary_data_size": x.nbytes}}
        for name, x in tensors.items()
    ]
    outputs = [{"name": "xy"[not gradient] + SUFFIXES[feature.field], "parameters": {"binary_data": True}}]
    head = msgspec.json.encode({"inputs": inputs, "outputs": outputs, "parameters": feature.fields})
    body = b"".join([head, *(x.tobytes() for x in tensors.values())])
    path = f"/v2/models/{feature.model}{'.gradient' * gradient}/infer"
    second = _posting(connection, Request(path, {HEADER_LENGTH: str(len(head))}, body))
    return {
        "/v1": lambda: np.frombuffer(msgspec.msgpack.decode(first())[feature.field][0]["data"], np.float32),
        "/v2": lambda: np.frombuffer(second(), np.float32),
    }


def _command(feature: Feature, folder: Path, tensors: dict[str, Array]) -> Call:
    for name, x in tensors.items():
        np.save(folder / name, x)
    words = [feature.verb, folder / f"{feature.model}.onnx", folder / "x.npy", "--save", folder / "result.npz"]
    words += ["--tangent", folder / "x_tangent.npy"] * ("x_tangent" in tensors)
    for name, value in feature.fields.items():
        words += [f"--{name.replace('_', '-')}", *[str(value)] * (value is not True)]

    def run() -> Array:
        subprocess.run([*COMMAND, *words], check=True, stdout=subprocess.DEVNULL)
        with np.load(folder / "result.npz") as results:
            return results["xy"[feature.verb == "run"] + SUFFIXES[feature.field]]

    return run


def _compare(feature: Feature, samples: int, folder: Path, server: Server, client: Client) -> Iterator[Result]:
    x, v = normal(samples, 3), normal(*feature.directions or (), samples, 3, seed=1)
    tensors = {"x": x} if feature.directions is None else {"x": x, "x_tangent": v}
    fields = {**feature.fields} | ({} if feature.directions is None else {"tangents": {"x": v}})
    verb = "jvp" if feature.field == "tangents" else feature.verb

    def through(target: Any, given: Any, fields: Mapping[str, Any]) -> Call:
        def call() -> Array:
            result = getattr(target, verb)(given, **fields)
            return next(iter((result if isinstance(result, Mapping) else getattr(result, feature.field)).values()))

        return call

    jax, model = jax_on_one_thread(), client.model(feature.model)
    fixed = {name: value for name, value in fields.items() if name == "seed"}
    for_torch = functools.partial(feature.transformed, torch.func, opserve.torch.wrap(model, **fixed))
    for_jax = jax.jit(functools.partial(feature.transformed, jax, opserve.jax.wrap(model, **fixed)))
    local = Function(load_model(folder / f"{feature.model}.onnx"), **fixed)
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    calls = {
        "in process": through(local, [x], {name: value for name, value in fields.items() if name not in fixed}),
        **_over_http(feature, connection, tensors),
        "the client": through(model, x, fields),
        "PyTorch": functools.partial(for_torch, torch.tensor(x), torch.tensor(v)),
        "jitted JAX": lambda: for_jax(x, v).block_until_ready(),
    }
    if feature.model == "branching":  # JAX needs the outputs' shapes before there is data to choose a branch.
        del calls["jitted JAX"]
    command, expected = _command(feature, folder, tensors), calls["in process"]().ravel()
    for name, call in {**calls, "the command": command}.items():
        np.testing.assert_allclose(np.asarray(call()).ravel(), expected, 1e-4, 1e-4, err_msg=f"{feature.name}, {name}")
    baseline, *others = best_times([*calls.values()], 1.0)
    connection.close()
    for name, seconds in zip([*calls, "the command"][1:], [*others, *best_times([command], 1e-3, 1)], strict=True):
        work = f"{feature.name}, {samples:,} samples"
        yield Result(f"Features through {name}", work, 1, "ms", 1e3 * seconds, "in process", 1e3 * baseline)


def measure() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as name:
        small_models.save(folder := Path(name))
        with servers.opserve(1, folder) as server, Client(server.url) as client, threads(1):
            os.sched_setaffinity(0, servers.CPUS[:1])
            try:
                for feature in FEATURES:
                    for samples in SAMPLES:
                        yield from _compare(feature, samples, folder, server, client)
            finally:
                os.sched_setaffinity(0, servers.CPUS)

"""Jacobians, Hessians and Laplacians of tanh networks on one thread, beside jitted JAX and `torch.func`.

Each peer is timed in every mode and counted in its best. It computes only the derivative, where opserve's reply also
holds the value and, beside a second derivative, the gradient.
"""

import functools
import itertools
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from bench import servers
from bench.inprocess import best_times, jax_on_one_thread, threads
from bench.results import Result
from ops.inprocess import Function
from ops.onnx.loading import load_model
from opserve import Client
from opserve.dtypes import Array

Call = Callable[[], Any]
Layers = list[tuple[Any, Any]]

JACOBIAN, PER_SAMPLE, HESSIAN, PRODUCT, LAPLACIAN = (
    "Jacobian", "Jacobians per sample", "Hessian", "Hessian-vector product", "Laplacian"
)  # fmt: skip


class Case(NamedTuple):
    kind: str
    samples: int
    widths: tuple[int, ...]
    large: bool

    def __str__(self) -> str:
        return f"{self.kind}, {self.samples:,} × {' → '.join(f'{width:,}' for width in self.widths)}"


CASES = [
    Case(JACOBIAN, 1, (5, 64, 64, 400), False),
    Case(JACOBIAN, 1, (400, 64, 64, 5), False),
    Case(PER_SAMPLE, 32, (3, 64, 64, 4), False),
    Case(HESSIAN, 1, (40, 64, 64, 1), False),
    Case(PRODUCT, 1, (40, 64, 64, 1), False),
    Case(LAPLACIAN, 32, (3, 64, 64, 1), False),
    Case(JACOBIAN, 1, (32, 512, 512, 4000), True),
    Case(JACOBIAN, 1, (3000, 512, 512, 100), True),
    Case(PER_SAMPLE, 2000, (8, 128, 128, 16), True),
    Case(HESSIAN, 1, (300, 512, 512, 1), True),
    Case(PRODUCT, 256, (256, 512, 512, 1), True),
    Case(LAPLACIAN, 10_000, (3, 64, 64, 64, 1), True),
]


def _normal(*shape: int, seed: int = 0) -> Array:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def _layers(case: Case) -> Layers:
    return [
        (_normal(outputs, inputs, seed=k) / np.float32(inputs**0.5), _normal(outputs, seed=k) / 10)
        for k, (inputs, outputs) in enumerate(itertools.pairwise(case.widths))
    ]


def _save(case: Case, path: Path) -> Path:
    """As PyTorch exports a stack of linear layers."""
    nodes, weights, last = [], [], "x"
    for k, (weight, bias) in enumerate(_layers(case)):
        weights += [numpy_helper.from_array(weight, f"w{k}"), numpy_helper.from_array(bias, f"b{k}")]
        if k:
            nodes.append(helper.make_node("Tanh", [last], [last := f"h{k}"]))
        nodes.append(helper.make_node("Gemm", [last, f"w{k}", f"b{k}"], [last := f"z{k}"], transB=1))
    ends = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["N", None])] for name in ("x", last))
    graph = helper.make_graph(nodes, path.stem, *ends, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)]), path)
    return path


def _modes(case: Case, func: Any, arrays: Any, layers: Layers) -> list[Callable[[Any, Any], Any]]:
    """Each way to get the derivative from x and a direction. JAX and `torch.func` name their transforms alike."""

    def network(x: Any) -> Any:
        for k, (weight, bias) in enumerate(layers):
            x = (arrays.tanh(x) if k else x) @ weight.T + bias
        return x

    def total(x: Any) -> Any:
        return network(x).sum()

    def slope(f: Callable[[Any], Any], v: Any) -> Callable[[Any], Any]:
        return lambda x: func.jvp(f, (x,), (v,))[1]

    def by_columns(curvature: Callable[[Any, Any, int], Any]) -> Callable[[Any, Any], Any]:
        def laplacian(x: Any, v: Any) -> Any:
            return sum(curvature(x, arrays.ones_like(x) * unit, k) for k, unit in enumerate(arrays.eye(x.shape[1])))

        return laplacian

    def each(f: Callable[[Any], Any]) -> Callable[[Any, Any], Any]:
        return lambda x, v: func.vmap(f)(x) if case.samples > 1 else f(x[0])

    jacobians, gradient = (func.jacfwd, func.jacrev), func.grad(total)
    return {
        JACOBIAN: [each(mode(network)) for mode in jacobians],
        PER_SAMPLE: [each(mode(network)) for mode in jacobians],
        HESSIAN: [each(mode(gradient)) for mode in jacobians],
        PRODUCT: [
            lambda x, v: slope(gradient, v)(x),
            lambda x, v: func.grad(slope(total, v))(x),
            lambda x, v: func.grad(lambda at: (gradient(at) * v).sum())(x),
        ],
        LAPLACIAN: [
            *[each(lambda x, mode=mode: arrays.trace(mode(gradient)(x))) for mode in jacobians],
            by_columns(lambda x, v, k: slope(gradient, v)(x)[:, k]),
            by_columns(lambda x, v, k: slope(slope(network, v), v)(x)[:, 0]),
        ],
    }[case.kind]


def _peers(case: Case, x: Array, v: Array) -> dict[str, list[Call]]:
    jax, layers = jax_on_one_thread(), _layers(case)

    def jitted(mode: Callable[[Any, Any], Any]) -> Call:
        compiled, inputs = jax.jit(mode), (jax.numpy.asarray(x), jax.numpy.asarray(v))
        return lambda: compiled(*inputs).block_until_ready()

    on_jax, on_torch = ([(convert(w), convert(b)) for w, b in layers] for convert in (jax.numpy.asarray, torch.tensor))
    tensors = torch.tensor(x), torch.tensor(v)
    return {
        "jitted JAX": [jitted(mode) for mode in _modes(case, jax, jax.numpy, on_jax)],
        "torch.func": [functools.partial(mode, *tensors) for mode in _modes(case, torch.func, torch, on_torch)],
    }


def _ours(case: Case, gradient: Callable[..., Any], v: Array) -> Call:
    """`gradient` takes the fields of a request, in process or through the client."""
    field, fields = {
        JACOBIAN: ("gradients", {"jacobian": True}),
        PER_SAMPLE: ("gradients", {"jacobian": True, "per_sample": True}),
        HESSIAN: ("hessians", {"hessian": "full"}),
        PRODUCT: ("gradient_tangents", {"tangents": {"x": v}}),
        LAPLACIAN: ("hessians", {"hessian": "trace", "per_sample": True}),
    }[case.kind]
    return lambda: getattr(gradient(**fields), field)["x"]


def _compare(case: Case, path: Path, client: Client) -> Iterator[Result]:
    x, v = (_normal(case.samples, case.widths[0], seed=seed) for seed in (1, 2))
    local = functools.partial(Function(load_model(path)).gradient, [x])
    ours = {"in process": _ours(case, local, v)}
    ours["over HTTP"] = _ours(case, functools.partial(client.model(path.stem).gradient, x), v)
    peers, expected = _peers(case, x, v), ours["in process"]().ravel()
    calls = [*ours.values(), *(call for modes in peers.values() for call in modes)]
    for call in calls:
        np.testing.assert_allclose(np.asarray(call()).ravel(), expected, 0, 1e-4 * np.abs(expected).max(), True, case)
    seconds = best_times([*calls, local], len(calls) * (0.6 if case.large else 0.2), rounds=5)
    ms = {call: 1e3 * best for call, best in zip([*calls, local], seconds, strict=True)}
    for (place, call), (peer, modes) in itertools.product(ours.items(), peers.items()):
        section = f"{'Large' if case.large else 'Small'} derivatives {place}"
        yield Result(section, str(case), 1, "ms", ms[call], peer, min(map(ms.__getitem__, modes)))
    if case.kind == PRODUCT:
        yield Result("Hessian-vector products", str(case), 1, "ms", ms[calls[0]], "3 gradients", 3 * ms[local])


def measure() -> Iterator[Result]:
    results = []
    with tempfile.TemporaryDirectory() as folder:
        paths = [_save(case, Path(folder, f"network{index}.onnx")) for index, case in enumerate(CASES)]
        with servers.opserve(1, Path(folder)) as server, Client(server.url) as client, threads(1):
            os.sched_setaffinity(0, servers.CPUS[:1])
            try:
                for case, path in zip(CASES, paths, strict=True):
                    results += (compared := list(_compare(case, path, client)))
                    yield from compared
            finally:
                os.sched_setaffinity(0, servers.CPUS)
    for section, peer in dict.fromkeys((x.section, x.peer) for x in results if "derivatives" in x.section):
        rows = [(x.ours, x.theirs) for x in results if (x.section, x.peer) == (section, peer)]
        ours, theirs = map(statistics.geometric_mean, zip(*rows, strict=True))
        yield Result(section, "Geometric mean", 1, "ms", ours, peer, theirs)

"""A dense network's gradient at batch 1, with `--batch` and without, for 32 callers and for one."""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import httpx
import msgspec
import numpy as np
import onnx
import psutil

from bench.interfaces import Request
from bench.results import Result
from bench.servers import CPUS, pinned
from bench.wrk import requests_per_second
from opserve.packing import pack_msgpack
from opserve.wire import describe_tensor, read_tensor
from tests.serving import Server, serving

NETWORKS = {"small": (64, 256, 256, 10), "medium": (256, 512, 512, 512, 10), "large": (784, 1024, 1024, 1024, 10)}
SECONDS = 2
ROUNDS = 3


def _save(path: Path, widths: tuple[int, ...]) -> None:
    rng, weights, lines = np.random.default_rng(0), {}, []
    for k, shape in enumerate(itertools.pairwise(widths)):
        weights |= {f"w{k}": rng.normal(0, shape[0] ** -0.5, shape), f"b{k}": rng.normal(0, 0.1, shape[1])}
        lines += [f"s{k} = Gemm(h{k}, w{k}, b{k})", f"h{k + 1} = Tanh(s{k})"]
    ends = f"(float[n, {widths[0]}] h0) => (float[n, {widths[-1]}] h{len(widths) - 1})"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> dense {ends} {{{" ".join(lines)}}}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(w), name) for name, w in weights.items())
    onnx.save(model, path)


def _gradient(server: Server, request: Request) -> np.ndarray:
    reply = httpx.post(server.url + request.path, content=request.body, headers=request.headers).raise_for_status()
    return read_tensor(msgspec.msgpack.decode(reply.content)["gradients"][0])


def _loaded(server: Server, request: Request, callers: int) -> tuple[float, float]:
    """Requests a second, and the worker's microseconds of processor time for each."""
    worker = psutil.Process(server.workers[0] if server.workers else server.process.pid)
    before = sum(worker.cpu_times()[:2])
    rate = requests_per_second(server.url, [request], callers, SECONDS, 1)
    return rate, 1e6 * (sum(worker.cpu_times()[:2]) - before) / (rate * SECONDS)


def measure() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        for name, widths in NETWORKS.items():
            _save(Path(folder, f"{name}.onnx"), widths)
        options = {"prefix": pinned(CPUS[:1]), "models": folder}
        with serving("--batch", **options) as batched, serving(**options) as plain:
            for (name, widths), callers in itertools.product(NETWORKS.items(), (32, 1)):
                x = np.random.default_rng(1).standard_normal((1, widths[0]), np.float32)
                body = b"".join(pack_msgpack({"inputs": [describe_tensor(x)]}))
                request = Request(f"/v1/models/{name}/gradient", {"Content-Type": "application/msgpack"}, body)
                np.testing.assert_allclose(_gradient(batched, request), _gradient(plain, request), 1e-4, 1e-6)
                # In turns, so that a drift of the machine falls on both alike.
                runs = np.array([[_loaded(side, request, callers) for side in (batched, plain)] for _ in range(ROUNDS)])
                work = f"{'-'.join(map(str, widths))} gradient, {callers} caller{'s' * (callers > 1)}"
                for unit, (ours, theirs) in (("req/s", runs[..., 0].max(0)), ("µs of CPU", runs[..., 1].min(0))):
                    yield Result("Dynamic batching", work, 1, unit, ours, "without --batch", theirs)

"""What ten times the elements or nodes costs over HTTP, in time and in a fresh worker's peak memory."""

import time
from collections.abc import Callable, Iterator

import numpy as np

from bench import memory, servers
from bench.results import Result
from opserve import Client


def _elements(client: Client, count: int) -> None:
    result = client.op("Tanh").gradient(np.full(count, 0.5, np.float32))
    np.testing.assert_allclose(result.gradients["input"][-1], np.cosh(0.5) ** -2, 1e-6)


def _nodes(client: Client, count: int) -> None:
    graph = client.graph([{"op": "Add", "inputs": ["x", "step"], "outputs": ["x"]}] * count, ["x"])
    assert graph.gradient(x=np.zeros(8), step=np.ones(8)).gradients["step"][0] == count


def _cost(job: Callable[[Client, int], None], count: int) -> tuple[float, float]:
    """Of a first call, planning included."""
    with servers.opserve(1) as server, Client(server.url) as client:
        job(client, 1)
        (worker,) = server.workers
        memory.reset_peak(worker)
        before, started = memory.resident(worker), time.perf_counter()
        job(client, count)
        return time.perf_counter() - started, memory.peak(worker) - before


def measure() -> Iterator[Result]:
    for what, job, count in (("elements", _elements, 3_000_000), ("nodes", _nodes, 1_000)):
        small, large = (np.min([_cost(job, size) for _ in range(3)], axis=0) for size in (count, 10 * count))
        for measured, growth in zip(("time", "memory"), large / small, strict=True):
            yield Result("Scaling", f"{count:,} to {10 * count:,} {what}, {measured}", 1, "×", growth)

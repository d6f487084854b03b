"""ResNet-18 and MiniLM over HTTP, beside PyTorch eager and onnxruntime in process."""

import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import torch

from bench import memory, networks, servers
from bench.inprocess import best_times, threads
from bench.results import Result
from opserve import Client

CASES = {
    "ResNet-18, batch 1": ("resnet18", {"batch": 1}),
    "ResNet-18, batch 8": ("resnet18", {"batch": 8}),
    "MiniLM, 16 tokens": ("minilm", {"batch": 1, "tokens": 16}),
    "MiniLM, 256 tokens": ("minilm", {"batch": 1, "tokens": 256}),
}


def _torch_memory(case: str) -> tuple[int, int]:
    """In a new process: its peak, and how much of that came after PyTorch was imported."""
    name, sizes = CASES[case]
    before = memory.resident()
    with threads(1):
        network = getattr(networks, name)()
        inputs = network.inputs(**sizes)
        seed = torch.ones_like(network.module(*inputs.values()))
        for _ in range(3):
            networks.value_and_gradient(network, inputs, seed)
    return memory.peak(), memory.peak() - before


def _compare(case: str, folder: Path, cores: int, idle_bytes: int) -> Iterator[Result]:
    name, sizes = CASES[case]
    network = getattr(networks, name)()
    inputs = network.inputs(**sizes)
    arrays = {key: x.numpy() for key, x in inputs.items()}
    seed = torch.randn(network.module(*inputs.values()).shape, generator=torch.Generator().manual_seed(0))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Its idle threads would take our cores.
    session = onnxruntime.InferenceSession(folder / name / f"{name}.onnx", options)
    with servers.opserve(cores, folder / name) as server, Client(server.url) as client, threads(cores):
        model = client.model(name)
        gradients = [
            lambda: [x for part in model.gradient(**arrays, output_grads=[seed.numpy()]) for x in part.values()],
            lambda: networks.value_and_gradient(network, inputs, seed),
        ]
        for actual, expected in zip(*(call() for call in gradients), strict=True):
            # Rounding flips a few of Relu's kinks, so single elements of a gradient may differ.
            assert np.linalg.norm(actual - expected.numpy()) <= 1e-2 * np.linalg.norm(expected.numpy()), case
        np.testing.assert_allclose(model(**arrays), session.run(None, arrays)[0], 1e-3, 1e-3)
        ours, theirs = best_times(gradients, 3, rounds=5)
        yield Result("Models: value and gradient", case, cores, "ms", 1e3 * ours, "PyTorch", 1e3 * theirs)
        ours, theirs = best_times([lambda: model(**arrays), lambda: session.run(None, arrays)], 1.5, rounds=5)
        yield Result("Models: value", case, cores, "ms", 1e3 * ours, "onnxruntime", 1e3 * theirs)
        our_peak = max(map(memory.peak, server.workers))
    if cores == 1:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            whole, beyond = pool.submit(_torch_memory, case).result()
        for what, ours, theirs in (("process", our_peak, whole), ("beyond the imports", our_peak - idle_bytes, beyond)):
            yield Result("Models: peak memory", f"{case}, {what}", 1, "MiB", ours / 2**20, "PyTorch", theirs / 2**20)


def measure(cores: int, only: str = "") -> Iterator[Result]:
    with servers.opserve(1) as server, Client(server.url) as client:
        client.op("Tanh")(1.0)
        idle_bytes = memory.resident(server.workers[0])
    with tempfile.TemporaryDirectory() as temporary:
        folder, cases = Path(temporary), [case for case in CASES if only in case]
        for name in {CASES[case][0] for case in cases}:
            (folder / name).mkdir()
            networks.export(getattr(networks, name)(), folder / name / f"{name}.onnx")
        # The caller shares the server's cores, as PyTorch's caller does.
        os.sched_setaffinity(0, servers.CPUS[:cores])
        try:
            for case in cases:
                yield from _compare(case, folder, cores, idle_bytes)
        finally:
            os.sched_setaffinity(0, servers.CPUS)

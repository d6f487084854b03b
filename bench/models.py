"""Networks of ten kinds over HTTP, beside PyTorch eager and onnxruntime in process."""

import itertools
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
import torch

from bench import memory, networks, sequences, servers
from bench.inprocess import best_times, threads
from bench.results import Result
from opserve import Client
from opserve.dtypes import Array


class Case(NamedTuple):
    make: Callable[[], networks.Network]
    sizes: dict[str, int]
    dynamo: bool
    """Which of PyTorch's exporters writes it."""

    @property
    def name(self) -> str:
        return self.make.__name__ + "_dynamo" * self.dynamo


CASES = {
    "ResNet-18": Case(networks.resnet18, {"batch": 1}, False),
    "MobileNet": Case(networks.mobilenet, {"batch": 1}, True),
    "ConvNeXt": Case(networks.convnext, {"batch": 1}, False),
    "U-Net": Case(networks.unet, {"batch": 1}, True),
    "MiniLM, 16 tokens": Case(networks.minilm, {"batch": 1, "tokens": 16}, False),
    "MiniLM, 256 tokens": Case(networks.minilm, {"batch": 1, "tokens": 256}, True),
    "Vision transformer, 197 tokens": Case(sequences.vision_transformer, {"batch": 1, "tokens": 197}, False),
    "Decoder with a cache, 4 tokens": Case(sequences.decoder, {"batch": 1}, False),
    "Narrow network, 5,000 points": Case(sequences.narrow, {"batch": 5000}, True),
    "LSTM, 200 steps, batch 1": Case(sequences.recurrent, {"batch": 1}, False),
    "Graph network, 9,000 edges": Case(sequences.graph_network, {}, True),
}
# Sizes and exporters that no kernel was tuned to.
UNTUNED = {
    "ResNet-18, batch 8": Case(networks.resnet18, {"batch": 8}, True),
    "MobileNet, batch 3": Case(networks.mobilenet, {"batch": 3}, False),
    "MiniLM, 5 × 37 tokens": Case(networks.minilm, {"batch": 5, "tokens": 37}, False),
    "Vision transformer, 2 × 577 tokens": Case(sequences.vision_transformer, {"batch": 2, "tokens": 577}, True),
    "Narrow network, 41,000 points": Case(sequences.narrow, {"batch": 41_000}, False),
    "LSTM, 200 steps, batch 32": Case(sequences.recurrent, {"batch": 32}, False),
}
CASES |= UNTUNED
WARM_SECONDS = 4
GRADIENTS, VALUES = "Models: value and gradient", "Models: value"


def _torch_memory(case: str) -> int:
    """The peak of a new process."""
    make, sizes, _ = CASES[case]
    with threads(1):
        network = make()
        inputs = network.inputs(**sizes)
        seed = torch.ones_like(network.module(*inputs.values()))
        for _ in range(3):
            networks.value_and_gradient(network, inputs, seed)
    return memory.peak()


def _warm(call: Callable[[], object]) -> float:
    """The time of the first call. The calls after it let the server compile its loops and record its plan."""
    started = time.perf_counter()
    call()
    first = time.perf_counter() - started
    for count in itertools.count():
        call()
        if count > 20 and time.perf_counter() - started > WARM_SECONDS:
            break
    return first


def _compare(case: str, folder: Path, cores: int) -> Iterator[Result]:
    name, network = CASES[case].name, CASES[case].make()
    inputs = network.inputs(**CASES[case].sizes)
    arrays = {key: x.numpy() for key, x in inputs.items()}
    seed = torch.randn(network.module(*inputs.values()).shape, generator=torch.Generator().manual_seed(0))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = cores, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Its idle threads would take our cores.
    session = onnxruntime.InferenceSession(folder / name / f"{name}.onnx", options)
    with servers.opserve(cores, folder / name) as server, Client(server.url) as client, threads(cores):
        model = client.model(name)

        def our_gradient() -> list[Array]:
            result = model.gradient(arrays, output_grads=[seed.numpy()], wrt=[next(iter(arrays))])
            return [*result.outputs.values(), *result.gradients.values()]

        gradients = [our_gradient, lambda: networks.value_and_gradient(network, inputs, seed)]
        first = _warm(our_gradient)
        for actual, expected in zip(*(call() for call in gradients), strict=True):
            # Rounding flips a few of Relu's kinks, so single elements of a gradient may differ.
            assert np.linalg.norm(actual - expected.numpy()) <= 1e-2 * np.linalg.norm(expected.numpy()), case
        ours, theirs = best_times(gradients, 2, rounds=5)
        yield Result(GRADIENTS, case, cores, "ms", 1e3 * ours, "PyTorch", 1e3 * theirs)
        yield Result("Models: the first gradient", case, cores, "ms", 1e3 * first, "a later one", 1e3 * ours)
        _warm(lambda: model(arrays))
        np.testing.assert_allclose(model(arrays), session.run(None, arrays)[0], 1e-3, 1e-3)
        ours, theirs = best_times([lambda: model(arrays), lambda: session.run(None, arrays)], 1, rounds=5)
        yield Result(VALUES, case, cores, "ms", 1e3 * ours, "onnxruntime", 1e3 * theirs)
        our_peak = max(map(memory.peak, server.workers))
    if cores == 1:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            their_peak = pool.submit(_torch_memory, case).result()
        yield Result("Models: peak memory", case, 1, "MiB", our_peak / 2**20, "PyTorch", their_peak / 2**20)


def measure(cores: int, only: str = "") -> Iterator[Result]:
    results = []
    with tempfile.TemporaryDirectory() as temporary:
        folder, cases = Path(temporary), [case for case in CASES if re.search(only, case)]
        for name, case in {CASES[case].name: CASES[case] for case in cases}.items():
            (folder / name).mkdir()
            networks.export(case.make(), folder / name / f"{name}.onnx", case.dynamo)
        # The caller shares the server's cores, as PyTorch's caller does.
        os.sched_setaffinity(0, servers.CPUS[:cores])
        try:
            for title in cases:
                results += (compared := list(_compare(title, folder, cores)))
                yield from compared
        finally:
            os.sched_setaffinity(0, servers.CPUS)
    for section in (GRADIENTS, VALUES):
        rows = [result for result in results if result.section == section]
        ours, theirs = (statistics.geometric_mean(getattr(row, side) for row in rows) for side in ("ours", "theirs"))
        yield rows[0]._replace(work="Geometric mean", ours=ours, theirs=theirs)

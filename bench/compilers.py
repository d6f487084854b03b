"""Value and gradient of some networks in process, beside `torch.compile` and jitted JAX, and with changing lengths."""

import functools
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from bench import networks, sequences
from bench.inprocess import best_times, jax_on_one_thread, threads
from bench.models import CASES, Case
from bench.results import Result
from ops.inprocess import Function
from ops.onnx.loading import load_model
from opserve.dtypes import Array

COMPARED = ["MobileNet", "MiniLM, 16 tokens", "Vision transformer, 197 tokens", "Narrow network, 5,000 points"]
SECTION = "Models in process: value and gradient"


def _in_jax(module: nn.Module, x: Any) -> Any:
    """The module's forward pass, for the layers of the narrow network and of the vision transformer."""
    jax = jax_on_one_thread()
    if isinstance(module, nn.Sequential):
        return functools.reduce(lambda y, layer: _in_jax(layer, y), module, x)
    if isinstance(module, nn.Linear):
        return x @ module.weight.numpy().T + module.bias.numpy()
    if isinstance(module, nn.GELU):
        return jax.nn.gelu(x, approximate=False)
    if isinstance(module, nn.LayerNorm):
        return jax.nn.standardize(x, epsilon=module.eps) * module.weight.numpy() + module.bias.numpy()
    if not isinstance(module, sequences.PreNormLayer):
        raise NotImplementedError
    parts = _in_jax(module.project, _in_jax(module.attention_norm, x)).reshape(*x.shape[:2], 3, module.heads, -1)
    query, key, value = parts.transpose(2, 0, 3, 1, 4)
    attended = jax.nn.softmax(query @ key.mT * module.head_width**-0.5) @ value
    x = x + _in_jax(module.mix, attended.transpose(0, 2, 1, 3).reshape(x.shape))
    return x + _in_jax(module.feed, _in_jax(module.feed_norm, x))


def _jitted(module: nn.Module, x: Array, seed: Array) -> Callable[[], Any]:
    jax = jax_on_one_thread()

    @jax.jit
    def job(x: Any, seed: Any) -> Any:
        y, pull = jax.vjp(functools.partial(_in_jax, module), x)
        return y, *pull(seed)

    arrays = jax.numpy.asarray(x), jax.numpy.asarray(seed)
    return lambda: jax.block_until_ready(job(*arrays))


def _loaded(case: Case) -> Function:
    with tempfile.TemporaryDirectory() as folder:
        return Function(load_model(networks.export(case.make(), Path(folder, "model.onnx"), case.dynamo)))


def _compare(title: str) -> Iterator[Result]:
    case = CASES[title]
    network, function = case.make(), _loaded(case)
    inputs = network.inputs(**case.sizes)
    arrays, seed = {name: x.numpy() for name, x in inputs.items()}, torch.randn(network.module(*inputs.values()).shape)
    first = next(iter(arrays))
    compiled = network._replace(module=torch.compile(network.module))
    peers = {"torch.compile": lambda: networks.value_and_gradient(compiled, inputs, seed)}
    if case.make in (sequences.narrow, sequences.vision_transformer):
        peers["jitted JAX"] = _jitted(network.module, arrays[first], seed.numpy())

    def ours() -> Array:
        return function.gradient(arrays, {0: seed.numpy()}, [first]).gradients[first]

    for peer, call in peers.items():
        expected = np.asarray(call()[1])
        assert np.linalg.norm(ours() - expected) <= 1e-2 * np.linalg.norm(expected), (title, peer)
        our_time, their_time = best_times([ours, call], 1.5)
        yield Result(SECTION, title, 1, "ms", 1e3 * our_time, peer, 1e3 * their_time)


def _changing_lengths(longest: int) -> Result:
    """Every length is new when it first comes, and is then sent again."""
    case = CASES["MiniLM, 256 tokens"]
    network, function, times = case.make(), _loaded(case), []
    for tokens in (3, 5, 7, *random.Random(0).sample(range(8, longest + 1), 24)):
        arrays = {name: x.numpy() for name, x in network.inputs(batch=1, tokens=tokens).items()}
        for _ in range(2):
            started = time.perf_counter()
            function.gradient(arrays, wrt=["inputs_embeds"])
            times.append(time.perf_counter() - started)
    new, known = (1e3 * float(np.mean(times[start::2])) for start in (6, 7))
    return Result(SECTION, f"MiniLM, new lengths up to {longest}", 1, "ms", new, "a known length", known)


def measure() -> Iterator[Result]:
    with threads(1):
        for title in COMPARED:
            yield from _compare(title)
        yield from map(_changing_lengths, (128, 512))

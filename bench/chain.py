"""A chain of 16 mixed activations beside PyTorch and jitted JAX, and one large op on two cores."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from bench import memory
from bench.inprocess import best_times, jax_on_one_thread, threads
from ops.graph.graph import NamedNode, Origin, build_graph
from ops.inprocess import Function, bind
from opserve.dtypes import Array

ELEMENTS = 1 << 22
# Each op, with its name in torch.nn.functional and in jax.nn.
ACTIVATIONS = {
    "Gelu": ("gelu", "gelu"),
    "Tanh": ("tanh", "tanh"),
    "Elu": ("elu", "elu"),
    "Swish": ("silu", "silu"),
    "Selu": ("selu", "selu"),
    "Mish": ("mish", "mish"),
    "LeakyRelu": ("leaky_relu", "leaky_relu"),
    "Softsign": ("softsign", "soft_sign"),
    "Softplus": ("softplus", "softplus"),
    "HardSwish": ("hardswish", "hard_swish"),
    "Sigmoid": ("sigmoid", "sigmoid"),
    "Relu": ("relu", "relu"),
}
OPS = [*ACTIVATIONS, *ACTIVATIONS][:16]
Job = Callable[[Array, Array], list[Array]]


class ChainFigures(NamedTuple):
    """Value and gradient on one thread. Times are in seconds."""

    ours: float
    theirs: float
    jitted: float
    our_memory: float
    """The peak, inputs included, as a multiple of inputs plus outputs."""
    their_memory: float


def _ours() -> Job:
    function = Function(build_graph(["x"], [NamedNode(op, ["x"], ["x"], {}, Origin()) for op in OPS], ["x"]))
    return lambda x, seed: [part["x"] for part in function.gradient([x], {"x": seed})[:2]]


def _theirs() -> Job:
    def job(x: Array, seed: Array) -> list[Array]:
        y = leaf = torch.from_numpy(x).requires_grad_()
        for op in OPS:
            y = getattr(torch.nn.functional, ACTIVATIONS[op][0])(y)
        return [y.detach().numpy(), torch.autograd.grad(y, leaf, torch.from_numpy(seed))[0].numpy()]

    return job


def _jitted(inputs: list[Array]) -> Callable[[], list[Array]]:
    jax = jax_on_one_thread()

    def forward(x: Array) -> Array:
        for op in OPS:
            x = jax.nn.gelu(x, approximate=False) if op == "Gelu" else getattr(jax.nn, ACTIVATIONS[op][1])(x)
        return x

    def job(x: Array, seed: Array) -> list[Array]:
        y, pull = jax.vjp(forward, x)
        return [y, *pull(seed)]

    compiled, arrays = jax.jit(job), [jax.numpy.asarray(x) for x in inputs]
    return lambda: jax.block_until_ready(compiled(*arrays))


def _inputs(size: int = ELEMENTS) -> list[Array]:
    return [np.random.default_rng(seed).standard_normal(size, np.float32) for seed in range(2)]


def _peak_here(make: Callable[[], Job]) -> float:
    job = make()
    with threads(1):
        job(*_inputs(1000))
        memory.reset_peak()
        before = memory.resident()
        inputs = _inputs()
        outputs = job(*inputs)
    return (memory.peak() - before) / sum(array.nbytes for array in (*inputs, *outputs))


def _peak(make: Callable[[], Job]) -> float:
    """Measured in a new process, whose allocator holds nothing from earlier work."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak_here, make).result()


def chain(seconds: float = 1.5) -> ChainFigures:
    ours, theirs, inputs = _ours(), _theirs(), _inputs()
    with threads(1):
        calls = [lambda: ours(*inputs), lambda: theirs(*inputs), _jitted(inputs)]
        for actual, *expected in zip(*(call() for call in calls), strict=True):
            if not all(np.allclose(actual, other, 1e-3, 1e-6) for other in expected):
                raise AssertionError("The chain differs from a peer's.")
        times = best_times(calls, seconds)
    return ChainFigures(*times, _peak(_ours), _peak(_theirs))


def cores(op: str = "Tanh", seconds: float = 0.5) -> tuple[float, float]:
    """The time of one op on one thread, and on two."""
    inputs = _inputs()[:1]
    function, times = bind(op, inputs, {}), []
    for count in (1, 2):
        with threads(count):
            times += best_times([lambda: function.run(inputs)], seconds)
    return times[0], times[1]

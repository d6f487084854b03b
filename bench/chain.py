"""A chain of five elementwise ops beside PyTorch, and one large op on two cores."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from bench import memory
from bench.inprocess import best_times, threads
from ops.graph.graph import NamedNode, Origin, build_graph
from ops.inprocess import Function, bind
from opserve.dtypes import Array

ELEMENTS = 1 << 22
OPS = ("Sinh", "Cos", "Relu", "Log1p", "Tanh")
Job = Callable[[Array, Array], list[Array]]


class ChainFigures(NamedTuple):
    """Value and gradient on one thread. Times are in seconds."""

    ours: float
    theirs: float
    our_memory: float
    """The peak, inputs included, as a multiple of inputs plus outputs."""
    their_memory: float


def _ours() -> Job:
    function = Function(build_graph(["x"], [NamedNode(op, ["x"], ["x"], {}, Origin()) for op in OPS], ["x"]))
    return lambda x, seed: [part["x"] for part in function.gradient([x], {"x": seed})]


def _theirs() -> Job:
    def job(x: Array, seed: Array) -> list[Array]:
        y = leaf = torch.from_numpy(x).requires_grad_()
        for op in OPS:
            y = getattr(torch, op.lower())(y)
        return [y.detach().numpy(), torch.autograd.grad(y, leaf, torch.from_numpy(seed))[0].numpy()]

    return job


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
        # Cos amplifies the rounding of Sinh, and beside Relu's kink that can switch a gradient on or off.
        for actual, expected in zip(ours(*inputs), theirs(*inputs), strict=True):
            if np.mean(~np.isclose(actual, expected, 1e-3, 1e-4)) > 1e-5:
                raise AssertionError("The chain differs from PyTorch's.")
        times = best_times([lambda: ours(*inputs), lambda: theirs(*inputs)], seconds)
    return ChainFigures(*times, _peak(_ours), _peak(_theirs))


def cores(op: str = "Tanh", seconds: float = 0.5) -> tuple[float, float]:
    """The time of one op on one thread, and on two."""
    inputs = _inputs()[:1]
    function, times = bind(op, inputs, {}), []
    for count in (1, 2):
        with threads(count):
            times += best_times([lambda: function.run(inputs)], seconds)
    return times[0], times[1]

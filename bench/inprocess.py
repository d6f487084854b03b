"""What the benchmarks that run beside PyTorch in one process share."""

import functools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from ops.formula.compiling import compiling
from ops.runtime.threads import set_thread_count, thread_count


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Hold opserve, BLAS and PyTorch to `count` threads, with loops compiled as they are in a warm service."""
    ours, theirs = thread_count(), torch.get_num_threads()
    set_thread_count(count)
    torch.set_num_threads(count)
    try:
        with threadpool_limits(count), compiling("at once"):
            yield
    finally:
        set_thread_count(ours)
        torch.set_num_threads(theirs)


@functools.cache
def jax_on_one_thread() -> Any:
    """Its threads keep the one core that they start on."""
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)
    return jax


def best_times(calls: Sequence[Callable[[], object]], seconds: float, rounds: int = 3) -> list[float]:
    """The shortest time of each call. They take turns, so that a slow spell of the machine hits them alike."""
    best = [float("inf")] * len(calls)
    for _ in range(rounds):
        for index, call in enumerate(calls):
            now = time.perf_counter()
            until = now + seconds / rounds / len(calls)
            while now < until:
                started = now
                call()
                now = time.perf_counter()
                best[index] = min(best[index], now - started)
    return best

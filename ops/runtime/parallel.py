"""How whole-array kernels divide their work among threads.

A service with several workers holds BLAS to one thread, as its threads spin while they wait. Ours sleep between
jobs, so a lone request can have every core without slowing the others when there are many.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

from ops.runtime import blas
from ops.runtime.threads import Item, share, thread_count

# In flops of a matrix product. With less than this to do, a thread takes as long to wake as it saves.
WORK_PER_THREAD = 25_000_000

_divided = ContextVar("divided", default=False)


def most_threads(work: int) -> int:
    """The bound that scratch space must allow for."""
    return max(min(thread_count(), work // WORK_PER_THREAD), 1)


def threads_for(work: int) -> int:
    """The threads that pay here and now, given those that BLAS starts itself. Divided work is not divided again."""
    if (most := most_threads(work)) == 1 or _divided.get():
        return 1
    return max(min(most, thread_count() // blas.thread_count()), 1)


def divide(run: Callable[[Iterator[Item]], None], items: Sequence[Item], threads: int) -> None:
    """Call `run` on up to `threads` threads, which draw the items from one iterator."""
    if min(threads, len(items)) <= 1:
        return run(iter(items))
    token = _divided.set(True)
    try:
        return share(run, items, min(threads, len(items)))
    finally:
        _divided.reset(token)


def for_each(run: Callable[[Item], object], items: Sequence[Item], threads: int) -> None:
    def run_all(drawn: Iterator[Item]) -> None:
        for item in drawn:
            run(item)

    divide(run_all, items, threads)


def even_slices(length: int, count: int, unit: int = 1) -> list[slice]:
    """At most `count` slices that cover `length` and start at multiples of `unit`."""
    units = -(-length // unit)
    count = max(min(count, units), 1)
    return [*itertools.starmap(slice, itertools.pairwise(unit * (units * k // count) for k in range(count + 1)))]

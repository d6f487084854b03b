"""The threads that share the blocks of one large job."""

import contextvars
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

Item = TypeVar("Item")


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


_count = usable_cpus()
_helpers = ThreadPoolExecutor(max(os.cpu_count() or 1, 2), "opserve-blocks")


def thread_count() -> int:
    return _count


def set_thread_count(count: int) -> None:
    global _count
    _count = count


def share(work: Callable[[Iterator[Item]], None], items: Sequence[Item], threads: int) -> None:
    """Run `work` on several threads, each drawing from one iterator, so that a busy core takes fewer items."""
    remaining = iter(items)
    helping = [_helpers.submit(contextvars.copy_context().run, work, remaining) for _ in range(threads - 1)]
    try:
        work(remaining)
    finally:
        for _ in remaining:
            pass
        started = [future for future in helping if not future.cancel()]
        if started:
            wait(started)
    for future in started:
        future.result()

"""The threads that share the blocks of one large job."""

import contextvars
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

Item = TypeVar("Item")


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _start_pool() -> None:
    global _helpers
    _helpers = ThreadPoolExecutor(max(os.cpu_count() or 1, 2), "opserve-blocks")


_count = usable_cpus()
_helpers: ThreadPoolExecutor
_start_pool()
# A forked worker has none of its parent's threads, but the parent's pool would still count on them.
os.register_at_fork(after_in_child=_start_pool)


def thread_count() -> int:
    return _count


def set_thread_count(count: int) -> None:
    global _count
    _count = count


def share(work: Callable[[Iterator[Item]], None], items: Sequence[Item], threads: int) -> None:
    """Run `work` on several threads, each drawing from one iterator, so that a busy core takes fewer items."""
    # A helper that came too late stays in its queue for a while, and must not keep the arrays of `work` alive.
    remaining, held = iter(items), [work]
    helping = [_helpers.submit(contextvars.copy_context().run, lambda: held[0](remaining)) for _ in range(threads - 1)]
    try:
        work(remaining)
    finally:
        for _ in remaining:
            pass
        started = [future for future in helping if not future.cancel()]
        if started:
            wait(started)
        held.clear()
    for future in started:
        future.result()

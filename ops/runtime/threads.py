"""The threads that share the blocks of one large job."""

import contextlib
import contextvars
import functools
import itertools
import os
import queue
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from ops.runtime.acts import listener

Item = TypeVar("Item")

_SECONDS_AWAKE = 200e-6
_BUSYWORK = bytes(32_768)


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Help:
    """One thread's part in a shared job. Whoever takes `claim` first decides whether it is done at all."""

    __slots__ = ("claim", "done", "error", "run")

    def __init__(self, run: Callable[[], None]) -> None:
        self.run: Callable[[], None] | None = run
        self.claim, self.done = threading.Lock(), threading.Lock()
        self.done.acquire()
        self.error: BaseException | None = None

    def wait(self) -> None:
        """For a part that is under way. It is likely to end sooner than a sleeping core would wake."""
        until = time.perf_counter() + _SECONDS_AWAKE
        while self.done.locked() and time.perf_counter() < until:
            zlib.crc32(_BUSYWORK)  # A few microseconds without the GIL, which the other thread needs in order to end.
        self.done.acquire()


class _Pool:
    """Bare locks and a queue: handing work to an executor and waiting for its future takes twice as long."""

    def __init__(self) -> None:
        self.waiting: queue.SimpleQueue[_Help] = queue.SimpleQueue()
        self._threads = 0

    def grow_to(self, count: int) -> None:
        with contextlib.suppress(RuntimeError):  # With no thread to be had, the caller does all the work.
            while self._threads < count:
                threading.Thread(target=self._serve, name="opserve-blocks", daemon=True).start()
                self._threads += 1

    def _serve(self) -> None:
        while True:
            part = self.waiting.get()
            if part.claim.acquire(blocking=False) and part.run:
                try:
                    part.run()
                except BaseException as error:
                    part.error = error
                part.done.release()


def _start_pool() -> None:
    global _pool
    _pool = _Pool()


_count = usable_cpus()
_pool: _Pool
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
    if heard := listener.get():
        edges = [len(items) * k // threads for k in range(threads + 1)]
        heard.abreast([functools.partial(work, iter(items[a:b])) for a, b in itertools.pairwise(edges) if a < b])
        return
    remaining = iter(items)
    parts = [_Help(functools.partial(contextvars.copy_context().run, work, remaining)) for _ in range(threads - 1)]
    _pool.grow_to(max(threads - 1, _count))
    for part in parts:
        _pool.waiting.put(part)
    errors = []
    try:
        work(remaining)
    finally:
        for _ in remaining:
            pass
        for part in parts:
            if not part.claim.acquire(blocking=False):
                part.wait()
            # A part that came too late stays in the queue for a while, and must not keep the arrays alive.
            errors += [part.error] if part.error else []
            part.run = part.error = None
    if errors:
        raise errors.pop()

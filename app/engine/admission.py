"""One worker's share of memory and threads, lent to requests with a short queue in front."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable

from app.allocator import kept_bytes
from app.errors import HttpError
from app.settings import MIB, Settings

QUICK_LANES = 4
LONG_LANES = 8
BYTES_PER_NUMBER = 40
# The interpreter, the libraries and the caches of plans and graphs, in each worker.
WORKER_BYTES = 192 * MIB


def overloaded(what: str) -> HttpError:
    return HttpError(503, "overloaded", f"The server has no {what} free just now. Try again.")


def _unreported(_: int) -> None: ...


class Pool:
    """A quantity that requests borrow. `try_take` is safe on any thread; the rest is for the event loop."""

    def __init__(self, what: str, capacity: int, settings: Settings, report: Callable[[int], None]) -> None:
        self.what = what
        self.capacity = capacity
        self.used = 0
        self._max_queue, self._seconds = settings.max_queue, settings.queue_seconds
        self._report = report
        self._lock = threading.Lock()
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()

    def try_take(self, amount: int) -> bool:
        with self._lock:
            if self.used + amount > self.capacity:
                return False
            self.used += amount
            self._report(self.used)
            return True

    def give(self, amount: int) -> None:
        with self._lock:
            self.used -= amount
            self._report(self.used)
        if self._waiting:
            self._admit()

    def _admit(self) -> None:
        # Whoever fits goes ahead, so a small request never waits behind a large one.
        for amount, turn in list(self._waiting):
            if not turn.done() and self.try_take(amount):
                turn.set_result(None)

    async def take(self, amount: int) -> None:
        """Wait for `amount`, or raise 503 if the queue is full or the wait is too long."""
        if self.try_take(amount):
            return
        if len(self._waiting) >= self._max_queue:
            raise overloaded(self.what)
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append(entry := (amount, turn))
        try:
            await asyncio.wait([turn], timeout=self._seconds)
        finally:
            self._waiting.remove(entry)
        if not turn.done():
            raise overloaded(self.what)


class Admission:
    """Bodies and work have a pool each, so requests that hold a body can always go on to finish."""

    def __init__(self, settings: Settings, weight_bytes: int, report: Callable[[str, int], None]) -> None:
        # Repacked weights can double a model's size in each worker.
        usable = (settings.memory * 9 // 10 - weight_bytes) // settings.workers - weight_bytes
        share = max(usable - WORKER_BYTES - kept_bytes(settings), 96 * MIB)
        work = max(share * 2 // 3, settings.max_memory or 0)
        self.bodies = Pool("memory for bodies", share // 3, settings, lambda used: report("bodies", used))
        self.work = Pool("memory for work", work, settings, lambda used: report("work", used))
        self.buffers = Pool("buffer", kept_bytes(settings) // 2, settings, _unreported)
        """Reused memory under bodies that have not wholly arrived. It is resident, but not charged until it is sent."""
        self.quick_lanes = Pool("thread", QUICK_LANES, settings, _unreported)
        self.long_lanes = Pool("thread for large work", LONG_LANES, settings, _unreported)
        # A job keeps its thread while it waits for a long lane.
        self.thread_count = QUICK_LANES + LONG_LANES + settings.max_queue
        self.max_memory = int(settings.max_memory or work)
        self.reader_waits = False
        """Whether a request is waiting in the middle of its body. Two could wait for each other."""


class Loan:
    """What one request has borrowed."""

    __slots__ = ("_admission", "body", "work")

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self.body = 0
        self.work = 0

    def hold_parsed(self, numbers: int) -> None:
        """Charge for numbers that are held as Python objects, or raise 503."""
        if not self._admission.bodies.try_take(numbers * BYTES_PER_NUMBER):
            raise overloaded(self._admission.bodies.what)
        self.body += numbers * BYTES_PER_NUMBER

    def repay(self) -> None:
        if self.body:
            self._admission.bodies.give(self.body)
        if self.work:
            self._admission.work.give(self.work)

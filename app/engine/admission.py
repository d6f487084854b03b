"""One worker's share of memory and threads, lent to requests with a queue in front."""

import asyncio
import threading
from collections.abc import Callable

from app.allocator import kept_bytes
from app.settings import MIB, Settings
from ops.core.errors import OpError
from ops.graph import packings

QUICK_LANES = 4
LONG_LANES = 8
# A body or reply up to this size is not charged: the transport holds as much for any connection.
FREE_BYTES = 1 << 16
# The interpreter, the libraries and the caches of plans and graphs, in each worker.
WORKER_BYTES = 192 * MIB


class OverloadedError(OpError):
    """The same request may succeed later."""


def overloaded(what: str) -> OverloadedError:
    return OverloadedError("overloaded", f"The server has no {what} free just now. Try again.")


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
        self._waiting: dict[asyncio.Future[None], int] = {}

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
        admitted = []
        for turn, amount in self._waiting.items():
            if self.used == self.capacity:
                break
            if self.used + amount <= self.capacity and self.try_take(amount):
                admitted.append(turn)
        for turn in admitted:
            del self._waiting[turn]
            turn.set_result(None)

    async def take(self, amount: int) -> None:
        """Wait for `amount`, or raise OverloadedError if the queue is full or the wait is too long."""
        if self.try_take(amount):
            return
        if len(self._waiting) >= self._max_queue:
            raise overloaded(self.what)
        turn = asyncio.get_running_loop().create_future()
        self._waiting[turn] = amount
        try:
            await asyncio.wait([turn], timeout=self._seconds)
        finally:
            self._waiting.pop(turn, None)
        if not turn.done():
            raise overloaded(self.what)


class Admission:
    """Bodies and work have a pool each, so requests that hold a body can always go on to finish."""

    def __init__(self, settings: Settings, weight_bytes: int, report: Callable[[str, int], None]) -> None:
        usable = (settings.memory * 9 // 10 - weight_bytes) // settings.workers  # The workers share the weights.
        spare = usable - WORKER_BYTES - kept_bytes(settings)
        self.packed_bytes = max(min(packings.BYTES_PER_WEIGHT_BYTE * weight_bytes, packings.MOST_BYTES, spare // 4), 0)
        """For the worker's own copies of weights, in the forms that kernels read fastest."""
        share = max(spare - self.packed_bytes, 96 * MIB)
        work = max(share * 2 // 3, settings.max_memory or 0)
        self.bodies = Pool("memory for bodies", share // 3, settings, lambda used: report("bodies", used))
        self.work = Pool("memory for work", work, settings, lambda used: report("work", used))
        self.buffers = Pool("buffer", kept_bytes(settings) // 2, settings, _unreported)
        """Reused memory under bodies that have not wholly arrived. It is resident, but not charged until it is sent."""
        self.quick_lanes = Pool("thread", QUICK_LANES, settings, _unreported)
        self.long_lanes = Pool("thread for large work", LONG_LANES, settings, _unreported)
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

    def try_raise_to(self, work: int) -> bool:
        """Hold at least this much memory for work, if it is free."""
        if work > self.work:
            if not self._admission.work.try_take(work - self.work):
                return False
            self.work = work
        return True

    def try_keep(self, amount: int) -> bool:
        """Hold memory for waiting in a batch. It is charged as a body is, or the batch might wait for it."""
        if amount > FREE_BYTES:
            if not self._admission.bodies.try_take(amount):
                return False
            self.body += amount
        return True

    def repay(self) -> None:
        if self.body:
            self._admission.bodies.give(self.body)
        if self.work:
            self._admission.work.give(self.work)

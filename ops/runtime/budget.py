"""What one job may spend, and how it is stopped."""

import math
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

from ops.core.errors import LimitError, OpError


class AbandonedError(OpError):
    """Nobody waits for the job any more."""


@dataclass(slots=True)
class Budget:
    max_memory: float = math.inf
    max_work: float = math.inf
    max_seconds: float = math.inf
    started: float = 0.0
    """On the clock of `time.monotonic`."""
    abandoned: bool = False
    reserve: Callable[[int, int], None] | None = None
    """Told the bytes that the job is about to hold and its work, both in all. It raises if there is no room."""
    meter: Callable[[], None] | None = None
    """Called at each checkpoint, to charge for work that is known only as it is done. It may raise."""

    def check(self, memory: int, work: int) -> None:
        if memory > self.max_memory:
            raise LimitError(
                "memory_limit",
                f"This needs {memory:,} bytes of memory, past the limit of {self.max_memory:,} (OPSERVE_MAX_MEMORY).",
            )
        if work > self.max_work:
            raise LimitError(
                "work_limit",
                f"This needs {work:,} operations of work, past the limit of {self.max_work:,} (OPSERVE_MAX_WORK).",
            )

    def claim(self, memory: int, work: int) -> None:
        """Check the job's totals so far against the limits, and reserve the memory."""
        self.check(memory, work)
        if self.reserve:
            self.reserve(memory, work)


current_budget: ContextVar[Budget | None] = ContextVar("current_budget", default=None)


def claim_unplanned(memory: int, work: int) -> None:
    """For a shape rule that must compute on data before any plan has priced it. Raises if that is past a limit."""
    if (budget := current_budget.get()) is not None:
        budget.claim(memory, work)


def checkpoint() -> None:
    """Stop the job if its time is up or its caller has gone. Kernels that loop call this in each round."""
    if (budget := current_budget.get()) is None:
        return
    if budget.abandoned:
        raise AbandonedError("abandoned", "The caller has gone.")
    if budget.meter:
        budget.meter()
    if time.monotonic() - budget.started > budget.max_seconds:
        detail = f"The work ran past the time limit of {budget.max_seconds:g} seconds (OPSERVE_MAX_SECONDS)."
        raise LimitError("time_limit", detail)

"""Where a task runs: on the event loop while it is small, and else on a thread, once there is room for it."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor

from app.engine.admission import LONG_LANES, QUICK_LANES, Admission, Loan
from app.engine.task import Answer, Request, Task
from app.settings import Settings


class Scheduler:
    def __init__(self, settings: Settings, admission: Admission) -> None:
        self._settings = settings
        self._admission = admission
        # All waiting is done on the event loop, so a thread for each lane is enough.
        self._threads = ThreadPoolExecutor(QUICK_LANES + LONG_LANES, "opserve-job")

    async def answer(self, request: Request[Answer], loan: Loan, gone: Callable[[], Awaitable[object]]) -> Answer:
        """`gone` returns when nobody waits for the answer any more."""
        task = Task(request, loan, self._admission, self._settings)
        if request.is_quick_to_read and (answer := task.attempt()) is not None:
            return answer
        loop, watching = asyncio.get_running_loop(), asyncio.ensure_future(gone())
        budget = task.budget
        watching.add_done_callback(lambda _: setattr(budget, "abandoned", True))
        try:
            while True:
                await task.wait_for_room()
                answer = await loop.run_in_executor(self._threads, contextvars.copy_context().run, task.attempt)
                if answer is not None:
                    return answer
        finally:
            watching.cancel()
            task.leave_lane()

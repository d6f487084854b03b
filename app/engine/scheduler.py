"""Where a task runs: on the event loop while it is small, and else on a thread, once there is room for it."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic

from app.engine.admission import LONG_LANES, QUICK_LANES, Admission, Loan
from app.engine.batches import Batches, Question, Results, Seat, joined
from app.engine.jobs import Job
from app.engine.task import QUICK_MEMORY, Answer, ReplySize, Request, Task
from app.settings import Settings
from ops.graph.plan import Plan
from opserve.dtypes import Array

Gone = Callable[[], Awaitable[object]]


class _Batch:
    """Several requests' feeds as one request, whose answer is the results of each."""

    def __init__(self, question: Question, feeds: list[list[Array]]) -> None:
        self.question, self.feeds = question, feeds
        self.is_quick_to_read = len(feeds) * sum(x.nbytes for x in feeds[0]) <= QUICK_MEMORY // 4

    def read(self, claim: Callable[[int], None]) -> tuple[Job, "_Batch"]:
        return joined(self.question, self.feeds, claim), self

    def repeats(self, job: Job, plan: Plan, write: object, reply_bytes: int, question: Question | None) -> None: ...

    def size(self, plan: Plan) -> ReplySize:
        return ReplySize(0, sum(spec.nbytes for spec in plan.results))

    def prepare(self, job: Job, plan: Plan) -> Callable[[Results], list[Results]]:
        # Copies, or a caller who reads slowly would keep the results of all.
        return lambda stacks: [[stack[k, ...].copy() for stack in stacks] for k in range(len(self.feeds))]


class _Recalled(Generic[Answer]):
    """A request that was checked without a task, and runs alone."""

    is_quick_to_read = True

    def __init__(self, seat: Seat[Answer], reply_bytes: int) -> None:
        self._seat, self._reply_bytes = seat, reply_bytes

    def read(self, claim: Callable[[int], None]) -> tuple[Job, "_Recalled[Answer]"]:
        return self._seat.question.job(self._seat.feeds), self

    def repeats(self, job: Job, plan: Plan, write: object, reply_bytes: int, question: Question | None) -> None: ...

    def size(self, plan: Plan) -> ReplySize:
        return ReplySize(self._reply_bytes, self._reply_bytes)

    def prepare(self, job: Job, plan: Plan) -> Callable[[Results], Answer]:
        return self._seat.write


class Scheduler:
    def __init__(self, settings: Settings, admission: Admission, count_batch: Callable[[int], None]) -> None:
        self._settings = settings
        self._admission = admission
        self._count_batch = count_batch
        self._batches = Batches(self._run_batch)
        # All waiting is done on the event loop, so a thread for each lane is enough.
        self._threads = ThreadPoolExecutor(QUICK_LANES + LONG_LANES, "opserve-job")

    def answer(
        self, request: Request[Answer], loan: Loan, gone: Gone, may_share: bool = False, is_alone: bool = False
    ) -> Awaitable[Answer]:
        """`gone` returns when nobody waits for the answer any more."""
        return self._finish(Task(request, loan, self._admission, self._settings, may_share), gone, is_alone)

    def share(self, seat: Seat[Answer], reply_bytes: int, loan: Loan, gone: Gone, is_alone: bool) -> Awaitable[Answer]:
        """Answer a request that is known to be like an earlier one."""
        return self._batches.answer(seat, lambda: self.answer(_Recalled(seat, reply_bytes), loan, gone), is_alone)

    async def _finish(self, task: Task[Answer], gone: Gone, is_alone: bool) -> Answer:
        if not task.starts_inline or (outcome := task.attempt()) is None:
            outcome = await self._in_lanes(task, gone)
        if isinstance(outcome, Seat):
            return await self._batches.answer(outcome, lambda: self._finish(task, gone, True), is_alone)
        return outcome

    async def _in_lanes(self, task: Task[Answer], gone: Gone) -> Answer | Seat[Answer]:
        loop, watching = asyncio.get_running_loop(), asyncio.ensure_future(gone())
        budget = task.budget
        watching.add_done_callback(lambda _: setattr(budget, "abandoned", not watching.cancelled()))
        try:
            while True:
                await task.wait_for_room()
                outcome = await loop.run_in_executor(self._threads, contextvars.copy_context().run, task.attempt)
                if outcome is not None:
                    return outcome
        finally:
            watching.cancel()
            task.leave_lane()

    async def _run_batch(self, question: Question, feeds: list[list[Array]]) -> list[Results]:
        """No caller's leaving stops it."""
        loan = Loan(self._admission)
        try:
            each = await self.answer(_Batch(question, feeds), loan, asyncio.get_running_loop().create_future)
        finally:
            loan.repay()
        self._count_batch(len(feeds))
        return each

"""One request on its way to an answer: read, plan, hold against the limits, run, write.

What a request needs comes to light as it goes. An attempt that outgrows its place, the event loop or a lane, stops
before it runs anything. The scheduler then waits for room and makes another, so no thread ever waits.
"""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, Protocol, TypeVar

from app.engine.admission import FREE_BYTES, Admission, Loan, Pool, overloaded
from app.engine.batches import Question, Seat
from app.engine.jobs import Job
from app.settings import MIB, Settings
from ops.core.errors import LimitError, OpError
from ops.graph.plan import Plan, plans
from ops.runtime.budget import Budget, checkpoint, current_budget
from opserve.dtypes import Array
from opserve.wire import is_bytes

Answer = TypeVar("Answer")
Written = TypeVar("Written", covariant=True)

# Up to a few milliseconds. The hop to a thread and back costs a tenth of one.
INLINE_WORK = 100_000_000
# Some 20 milliseconds. A job that needs more takes a long lane, so that small ones never wait behind it.
QUICK_WORK = 10**9
QUICK_MEMORY = 16 * MIB
# What the requests of one batch may need if each ran alone. Only quick ones are batched, since others wait for them.
BATCH_WORK = 16 * QUICK_WORK

# Planning is charged by the processor's time, but first by an estimate, which is made for each input and output of a
# node, without and with its gradient.
WORK_PER_SECOND = 5 * 10**10
WORK_PER_EDGE = {False: 1_000_000, True: 4_000_000}
BYTES_PER_EDGE = {False: 1_000, True: 4_000}
# Writing the answer.
WORK_PER_RESULT = 250_000
WORK_PER_REPLY_BYTE = 24
BYTES_PER_NUMBER = 40


class ReplySize(NamedTuple):
    """Upper estimates, made before anything is computed."""

    encoded: int
    memory: int
    """Held while the reply is written, beyond the results themselves."""


class ResultWriter(Protocol[Written]):
    def size(self, plan: Plan) -> ReplySize: ...

    def prepare(self, job: Job, plan: Plan) -> Callable[[list[Array]], Written]:
        """The function from results to a reply. It may be used again, so it must keep neither the job nor the plan."""


class Request(Protocol[Answer]):
    """What a transport hands over."""

    is_quick_to_read: bool

    def read(self, claim: Callable[[int], None]) -> tuple[Job, ResultWriter[Answer]]:
        """May be called again. `claim` is told of each further amount of memory before it is taken."""

    def repeats(
        self, job: Job, plan: Plan, write: Callable[[list[Array]], Answer], reply_bytes: int, question: Question | None
    ) -> None:
        """Told, before the job runs, that it has been planned before, and is small or may run in a batch."""


class _Outgrown(BaseException):
    """No Exception, so that it passes the handlers around an op's rules."""


def _held_by(job: Job) -> int:
    sizes = zip((math.prod(x.shape) for x in job.feeds()), job.sent, strict=False)
    return sum(size * (8 if is_bytes(sent) else BYTES_PER_NUMBER) for size, sent in sizes)


class Task(Generic[Answer]):
    _lane: Pool | None = None
    """None on the event loop."""
    _read: tuple[Job, ResultWriter[Answer]] | None = None
    _plan: Plan | None = None
    _objects = 0
    """The bytes claimed for reading and planning."""
    _memory = _work = 0
    """The most that any attempt has needed."""
    _running = False
    _seated: Seat[Answer] | None = None

    def __init__(
        self, request: Request[Answer], loan: Loan, admission: Admission, settings: Settings, may_share: bool
    ) -> None:
        self._may_share, self.starts_inline = may_share, request.is_quick_to_read
        self._request, self._loan, self._admission, self._settings = request, loan, admission, settings
        self.budget = Budget(admission.max_memory, settings.max_work, settings.max_seconds, time.monotonic())

    # On the event loop or a thread

    def attempt(self) -> Answer | Seat[Answer] | None:
        """The answer; None if the task must wait for room first; or, once, its seat in a batch."""
        try:
            if self._lane is None:
                return self._answer()
            with self._under_budget():
                checkpoint()
                return self._answer()
        except _Outgrown:
            if self._running:  # Its inputs may have been overwritten.
                raise overloaded(self._admission.work.what) from None
            return None

    def _answer(self) -> Answer | Seat[Answer]:
        if self._read is None:
            self._objects = 0
            self._read = self._request.read(self._claim)
        job, writer = self._read
        try:
            cached = plans.get(key := job.plan_key())
            plan = self._plan = cached or self._plan or job.known_plan(key) or self._make_plan(job)
            question = self._question(job, plan, writer) if cached and self._may_share and not self._seated else None
            if question and (seat := self._seat(job, plan, writer, question)):
                return seat
            reply_bytes, work = self._admit(job, plan, writer)
            write = self._seated.write if self._seated else writer.prepare(job, plan)
            if cached and job.repeatable and work <= INLINE_WORK and not self._seated:
                self._request.repeats(job, plan, write, reply_bytes, question)
            self._running = True
            results = job.run(plan)
        except OpError as error:
            job.locate(error)
            raise
        checkpoint()
        return write(results)

    def _question(self, job: Job, plan: Plan, writer: ResultWriter[Answer]) -> Question | None:
        """None if the job must run alone: each draw has a seed of its own, and a batch must fit the limits."""
        if not job.runs_model or job.verb == "plan" or plan.draws or plan.work > QUICK_WORK:
            return None
        encoded, writing = writer.size(plan)
        if encoded > self._settings.max_reply or writing * WORK_PER_REPLY_BYTE > INLINE_WORK:
            return None
        memory = plan.memory + writing + 8 * sum(math.prod(x.shape) for x in job.feeds())
        is_small = plan.work <= INLINE_WORK and memory <= QUICK_MEMORY
        by_work = min(BATCH_WORK, self._settings.max_work) // max(plan.work, 1)
        most = min(by_work, self._admission.max_memory // 2 // max(memory, 1))
        return question if most > 1 and not all((question := Question.of(job, most, is_small)).shared) else None

    def _seat(self, job: Job, plan: Plan, writer: ResultWriter[Answer], question: Question) -> Seat[Answer] | None:
        """None if there is no memory to wait in."""
        encoded, _ = writer.size(plan)
        if not self._loan.try_keep(encoded + _held_by(job)):
            return None
        self._seated = Seat(plan, question, plan.typed(job.decoded()), write := writer.prepare(job, plan))
        self._request.repeats(job, plan, write, encoded, question)
        return self._seated

    def _make_plan(self, job: Job) -> Plan:
        differentiate, nodes = job.wanted.differentiate or bool(job.tangents), job.graph.nodes
        edges = sum(len(node.inputs) + (len(node.outputs) or job.graph.output_count or 1) for node in nodes)
        edges += len(job.wanted.wrt or ()) + len(job.wanted.outputs or job.graph.outputs)
        objects, thread, started = self._objects, threading.get_ident(), time.thread_time()

        def meter() -> None:
            if threading.get_ident() == thread:
                self._charge_planning(int((time.thread_time() - started) * WORK_PER_SECOND))

        try:
            self._charge_planning(edges * WORK_PER_EDGE[differentiate])
            self._claim(edges * BYTES_PER_EDGE[differentiate])
            with self._under_budget(meter):
                return job.plan(self.budget)
        except _Outgrown:
            self._objects = objects
            raise

    def _charge_planning(self, work: int) -> None:
        # A quick plan passes any limit, or else a request would be refused or not as the machine is cold or warm.
        if work > max(QUICK_WORK, limit := self._settings.max_work):
            detail = f"Planning this takes more than the limit of {limit:,} operations of work (OPSERVE_MAX_WORK)."
            raise LimitError("work_limit", detail)
        self._need(0, work)

    def _admit(self, job: Job, plan: Plan, writer: ResultWriter[Answer]) -> tuple[int, int]:
        """Hold the plan and its reply against the limits. Returns the reply's size, and the work of it all."""
        work = len(plan.results) * WORK_PER_RESULT
        if job.verb == "plan":  # It runs nothing, so it may pass the limits.
            self._need(0, work)
            return 0, work
        self.budget.check(plan.memory, plan.work)
        encoded, memory = writer.size(plan)
        if encoded > self._settings.max_reply:
            raise LimitError(
                "reply_limit",
                f"The reply would take up to {encoded:,} bytes, past the limit of "
                f"{self._settings.max_reply:,} (OPSERVE_MAX_REPLY).",
            )
        work = max(plan.work, work + memory * WORK_PER_REPLY_BYTE)
        self._need(plan.memory + memory, work)
        # On the event loop only the reply outlasts its turn, for as long as the caller takes to read it.
        if encoded > FREE_BYTES and not self._loan.try_raise_to(encoded):
            raise _Outgrown
        return encoded, work

    def _claim(self, amount: int) -> None:
        self._objects += amount
        self._need(0, 0)

    def _need(self, computing: int, work: int) -> None:
        """Go on if this fits where the task is, or if the room for it is free."""
        memory = self._objects + computing
        if self._lane is None and work <= INLINE_WORK and memory <= min(QUICK_MEMORY, self.budget.max_memory):
            return
        self.budget.check(memory, 0)
        self._memory, self._work = max(self._memory, memory), max(self._work, work)
        if self._lane is None:
            raise _Outgrown
        if (lane := self._fitting_lane()) is not self._lane:
            if not lane.try_take(1):
                raise _Outgrown
            self._loop.call_soon_threadsafe(self._lane.give, 1)
            self._lane = lane
        if not self._loan.try_raise_to(memory):
            raise _Outgrown

    def _fitting_lane(self) -> Pool:
        is_quick = self._work <= QUICK_WORK and self._memory <= QUICK_MEMORY
        return self._admission.quick_lanes if is_quick else self._admission.long_lanes

    @contextlib.contextmanager
    def _under_budget(self, meter: Callable[[], None] | None = None) -> Iterator[None]:
        """The budget refers to the task only meanwhile, since a cycle would keep its tensors until a collection."""
        budget, token = self.budget, current_budget.set(self.budget)
        outer, budget.reserve, budget.meter = budget.reserve, self._need, meter
        try:
            yield
        finally:
            budget.reserve, budget.meter = outer, None
            current_budget.reset(token)

    # On the event loop, between attempts

    async def wait_for_room(self) -> None:
        """Take a lane and the memory that the last attempt lacked. Raises OverloadedError."""
        self._loop, memory = asyncio.get_running_loop(), self._admission.work
        was_inline = self._lane is None
        if (lane := self._fitting_lane()) is not self._lane:
            self.leave_lane()
            if not lane.try_take(1):
                if was_inline:
                    self._keep_or_forget()
                await lane.take(1)
            self._lane = lane
        if not self._loan.try_raise_to(self._memory):
            # Tasks that waited for more while each held some could wait for each other.
            self._read = self._plan = None
            memory.give(self._loan.work)
            self._loan.work = 0
            await memory.take(self._memory)
            self._loan.work = self._memory

    def _keep_or_forget(self) -> None:
        """What was read on the event loop is not charged. To stay alive in a queue it must be."""
        self._plan = None
        if self._read is not None:
            if self._admission.bodies.try_take(held := _held_by(self._read[0])):
                self._loan.body += held
            else:
                self._read = None

    def leave_lane(self) -> None:
        if self._lane is not None:
            self._lane.give(1)
            self._lane = None

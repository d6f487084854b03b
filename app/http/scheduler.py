"""From a body to a reply: small work at once on the event loop, anything else on a thread under a budget."""

import asyncio
import contextvars
import math
import time
from concurrent.futures import ThreadPoolExecutor

from starlette.types import Receive

from app.engine.admission import Admission, Loan
from app.engine.jobs import Job
from app.engine.threaded_job import ThreadedJob
from app.http.body import FREE_BYTES, inflate
from app.http.endpoints import Endpoint, Headers, ReplySize, Writer
from app.http.layouts import Layouts, shelf_key
from app.parsing import UNCOUNTED_BYTES, Body
from app.reply import Reply
from app.settings import Settings
from ops.core.errors import LimitError, OpError
from ops.graph.plan import Plan, plans
from ops.runtime.budget import Budget, checkpoint, current_budget
from opserve.numbers import Numbers, WireError

# Up to a few milliseconds. The hop to a thread and back costs a tenth of one.
INLINE_WORK = 100_000_000
INLINE_REPLY_MEMORY = 4 << 20
INLINE_ARGUMENTS = 16

_NO_REPLY = ReplySize(0, 0)


def _unclaimed(_: int) -> None:
    """Inline work is small and runs one request at a time, so its passing objects are not charged."""


def _is_small(job: Job, plan: Plan, reply_memory: int) -> bool:
    return (plan.work <= INLINE_WORK or job.verb == "plan") and reply_memory <= INLINE_REPLY_MEMORY


class Scheduler:
    def __init__(self, settings: Settings, admission: Admission) -> None:
        self._settings = settings
        self._admission = admission
        self._limits = Budget(admission.max_memory, settings.max_work)
        self._layouts = Layouts()
        self._threads = ThreadPoolExecutor(admission.thread_count, "opserve-job")

    def recall(self, endpoint: Endpoint, headers: Headers, body: Body, loan: Loan) -> Reply | None:
        """The reply, if the body has a known layout and nothing is amiss. Otherwise `answer` finds out what is."""
        try:
            if (recalled := self._layouts.recall(shelf_key(endpoint, headers, body), body)) is None:
                return None
            layout, plan, arrays = recalled
            if layout.reply_bytes > FREE_BYTES and not self._lend(layout.reply_bytes, loan):
                return None
            return layout.write(plan.run(arrays))
        except (OpError, WireError):
            return None

    async def answer(self, endpoint: Endpoint, headers: Headers, body: Body, loan: Loan, receive: Receive) -> Reply:
        read = None
        if len(body) <= endpoint.inline_bytes and b"content-encoding" not in headers:
            read = job, writer = endpoint.read(headers, body, _unclaimed)
            try:
                if (
                    reply := self._answer_inline(job, writer, loan, shelf_key(endpoint, headers, body), body)
                ) is not None:
                    return reply
            except OpError as error:
                job.locate(error)
                raise
            # What was parsed stays alive while the request waits.
            if len(body) > FREE_BYTES:
                loan.hold_parsed(sum(math.prod(x.shape) for x in job.feeds() if isinstance(x, Numbers)))
        await self._admission.quick_lanes.take(1)
        loop = asyncio.get_running_loop()
        budget = Budget(self._limits.max_memory, self._limits.max_work, self._settings.max_seconds, time.monotonic())
        # Once the body is read, the only message left to receive is that the caller has gone.
        gone = asyncio.ensure_future(receive())
        gone.add_done_callback(lambda _: setattr(budget, "abandoned", True))
        threaded = ThreadedJob(self._admission, loan, budget)
        try:
            arguments = (threaded, endpoint, headers, body, read)
            return await loop.run_in_executor(self._threads, contextvars.Context().run, self._answer_aside, *arguments)
        finally:
            gone.cancel()
            if threaded.lane:
                threaded.lane.give(1)

    def _reply_size(self, job: Job, writer: Writer, plan: Plan) -> ReplySize:
        """Holds the plan and its reply against the limits. A plan alone runs nothing, so it may pass them."""
        if job.verb == "plan":
            return _NO_REPLY
        self._limits.check(plan.memory, plan.work)
        size = writer.size(plan)
        if size.encoded > self._settings.max_reply:
            raise LimitError(
                "reply_limit",
                f"The reply would take up to {size.encoded:,} bytes, past the limit of "
                f"{self._settings.max_reply:,} (OPSERVE_MAX_REPLY).",
            )
        return size

    def _lend(self, reply_bytes: int, loan: Loan) -> bool:
        """Charge a reply for as long as its caller takes to read it."""
        if lent := self._admission.work.try_take(reply_bytes):
            loan.work += reply_bytes
        return lent

    def _answer_inline(self, job: Job, writer: Writer, loan: Loan, key: tuple[object, ...], body: Body) -> Reply | None:
        plan = cached = plans.get(job.plan_key())
        if plan is None:
            if job.graph.op is None or len(job.inputs) + (job.graph.output_count or 0) > INLINE_ARGUMENTS:
                return None
            plan = job.plan(self._limits)
        encoded, memory = self._reply_size(job, writer, plan)
        if not _is_small(job, plan, memory):
            return None
        if encoded > FREE_BYTES and not self._lend(encoded, loan):
            return None
        write = writer.prepare(job, plan)
        if cached:
            self._layouts.learn(key, body, job, plan, write, encoded)
        return write(job.run(plan))

    def _answer_aside(
        self, threaded: ThreadedJob, endpoint: Endpoint, headers: Headers, body: Body, read: tuple[Job, Writer] | None
    ) -> Reply:
        current_budget.set(threaded.budget)
        learnable = len(body) <= UNCOUNTED_BYTES and b"content-encoding" not in headers
        if b"content-encoding" in headers:
            body = inflate(body, headers[b"content-encoding"], self._settings.max_body, threaded.claim_more)
        job, writer = read or endpoint.read(headers, body, threaded.claim_more)
        try:
            threaded.claim_for_planning(job)
            cached = plans.get(job.plan_key())
            plan = cached or job.plan(threaded.budget)
            encoded, memory = self._reply_size(job, writer, plan)
            if job.verb != "plan":
                threaded.reserve(plan.memory + memory, plan.work)
            write = writer.prepare(job, plan)
            # A small graph with a long tensor is read here, since its length could have been nodes.
            if cached and learnable and _is_small(job, plan, memory):
                self._layouts.learn(shelf_key(endpoint, headers, body), body, job, plan, write, encoded)
            results = job.run(plan)
        except OpError as error:
            job.locate(error)
            raise
        checkpoint()
        return write(results)

"""A job on a thread. It starts in the quick lane, and borrows memory and a long lane as it finds that it needs them."""

import asyncio

from app.engine.admission import Admission, Loan, Pool
from app.engine.jobs import Job
from app.settings import MIB
from ops.graph.plan import plans
from ops.runtime.budget import Budget, checkpoint

# Some 15 milliseconds. A job that needs more leaves the quick lane, so that small ones never wait behind it.
QUICK_WORK = 10**9
QUICK_MEMORY = 16 * MIB
# The objects of a plan, for each input and output of a node, without and with the nodes of its gradient.
BYTES_PER_EDGE = {False: 1_000, True: 4_000}


class ThreadedJob:
    """Made on the event loop by the holder of a quick lane. Its methods are for the job's own thread."""

    def __init__(self, admission: Admission, loan: Loan, budget: Budget) -> None:
        self._admission, self._loan, self._loop = admission, loan, asyncio.get_running_loop()
        self._objects = 0
        self.lane: Pool | None = admission.quick_lanes
        """To be given back when the job has ended."""
        self.budget = budget
        budget.reserve = self.reserve

    def claim_more(self, amount: int) -> None:
        self._objects += amount
        self.reserve(0, 0)

    def claim_for_planning(self, job: Job) -> None:
        if plans.get(job.plan_key()) is None:
            edges = sum(len(node.inputs) + len(node.outputs) for node in job.graph.nodes)
            self.claim_more(edges * BYTES_PER_EDGE[job.wanted.differentiate])

    def reserve(self, computing: int, work: int) -> None:
        total, admission = self._objects + computing, self._admission
        self.budget.check(total, work)
        if self.lane is admission.quick_lanes and (work > QUICK_WORK or total > QUICK_MEMORY):
            self.lane = None
            self._loop.call_soon_threadsafe(admission.quick_lanes.give, 1)
            self._borrow(admission.long_lanes, 1)
            self.lane = admission.long_lanes
        if total > self._loan.work:
            self._borrow(admission.work, total - self._loan.work)
            self._loan.work = total
        checkpoint()

    def _borrow(self, pool: Pool, amount: int) -> None:
        if not pool.try_take(amount):
            asyncio.run_coroutine_threadsafe(pool.take(amount), self._loop).result()

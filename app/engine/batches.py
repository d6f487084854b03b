"""Dynamic batching: requests that wait for the same plan run as one job.

That job's plan is the batching transform of theirs, with one request at each place along a new first axis. No step of
it mixes them, whatever the model does along its own axes.
"""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from app.engine.admission import OverloadedError
from app.engine.jobs import Job
from ops.core.errors import OpError
from ops.core.seeds import Seed
from ops.graph.graph import Graph
from ops.graph.plan import Plan, is_keyed
from ops.graph.wanted import Wanted
from opserve.dtypes import Array

Answer = TypeVar("Answer")
Results = list[Array]

# Each size takes a plan of its own, so a batch is filled up to the next of these.
SIZES = (1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56, 64)
_TURNS_BETWEEN_BATCHES = 3


class Question(NamedTuple):
    """What requests with one plan have in common. It holds no tensor."""

    graph: Graph
    wanted: Wanted
    keys: tuple[tuple[Any, ...], ...]
    """Of the inputs, the output gradients and the tangents."""
    shared: tuple[bool, ...]
    """Whether each feed decides a shape, and so is the same in all."""
    most: int
    """The largest batch that stays within the limits."""
    is_small: bool
    """Whether one request may run on the event loop."""

    @classmethod
    def of(cls, job: Job, most: int, is_small: bool) -> "Question":
        shared = [is_keyed(job.graph, name, x) for name, x in job.inputs.items()]
        shared += [False] * (len(job.seeds) + len(job.tangents))
        keys = (tuple(job.inputs), tuple(job.seeds), tuple(job.tangents))
        return cls(job.graph, job.wanted, keys, tuple(shared), max(size for size in SIZES if size <= most), is_small)

    def job(self, feeds: Iterable[Array]) -> Job:
        remaining = iter(feeds)
        groups: list[dict[Any, Any]] = [dict(zip(keys, remaining, strict=False)) for keys in self.keys]
        inputs, seeds, tangents = groups
        return Job("run", self.graph, self.wanted, inputs, seeds, tangents, [], None, False, {}, Seed())


class Seat(NamedTuple, Generic[Answer]):
    """A request that is checked, and may run with others."""

    plan: Plan
    question: Question
    feeds: list[Array]
    write: Callable[[Results], Answer]


class _Waiting(NamedTuple):
    feeds: list[Array]
    results: asyncio.Future[Results | None]
    """None if the request has to run alone."""


def joined(question: Question, feeds: list[list[Array]], claim: Callable[[int], None]) -> Job:
    """One job for these requests' feeds, which it does not share memory with."""
    size = next(size for size in SIZES if size >= len(feeds))
    claim(size * sum(x.nbytes for x in feeds[0]))
    columns = zip(*feeds, *feeds[:1] * (size - len(feeds)), strict=True)
    stacks = (np.array(xs[0] if shared else xs) for xs, shared in zip(columns, question.shared, strict=True))
    return question._replace(wanted=question.wanted._replace(callers=size)).job(stacks)


class Batches:
    """While anything runs for a plan, its further requests gather. They run together as soon as that ends."""

    def __init__(self, run: Callable[[Question, list[list[Array]]], Awaitable[list[Results]]]) -> None:
        self._run = run
        self._lines: dict[Plan, list[_Waiting]] = {}
        self._serving: set[asyncio.Task[None]] = set()

    async def answer(self, seat: Seat[Answer], alone: Callable[[], Awaitable[Answer]], is_alone: bool) -> Answer:
        """`is_alone` says that no other request has arrived, which saves a turn of the event loop."""
        plan, question, feeds, write = seat
        if is_first := (line := self._lines.get(plan)) is None:
            line = self._lines[plan] = []
        assert line is not None
        try:
            if is_first:
                if not is_alone:
                    await asyncio.sleep(0)  # Requests that have arrived already get this far meanwhile.
                if not line:
                    return await alone()
            line.append(waiting := _Waiting(feeds, asyncio.get_running_loop().create_future()))
        finally:
            if is_first and line:
                self._serving.add(serving := asyncio.create_task(self._serve(plan, question, line)))
                serving.add_done_callback(self._serving.discard)
            elif is_first:
                del self._lines[plan]
        results = await waiting.results
        return await alone() if results is None else write(results)

    async def _serve(self, plan: Plan, question: Question, line: list[_Waiting]) -> None:
        try:
            while line:
                batches = [line[start : start + question.most] for start in range(0, len(line), question.most)]
                line.clear()
                if len(batches) == 1:
                    await self._answer_all(question, batches[0])
                else:
                    await asyncio.gather(*(self._answer_all(question, batch) for batch in batches))
                # The replies go out, and what has arrived meanwhile is read, before the next batch is closed.
                for _ in range(_TURNS_BETWEEN_BATCHES):
                    await asyncio.sleep(0)
        finally:
            del self._lines[plan]

    async def _answer_all(self, question: Question, batch: list[_Waiting]) -> None:
        each: list[Results] = []
        refusal = None
        try:
            each = await self._run(question, [waiting.feeds for waiting in batch])
        except OverloadedError as error:
            refusal = error
        except OpError:
            pass  # Whose fault it is shows when each runs alone.
        except Exception:
            logging.getLogger("opserve").exception("A batch failed, so its requests run alone.")
        for waiting, results in itertools.zip_longest(batch, each):
            if waiting.results.cancelled():
                continue
            if refusal:
                waiting.results.set_exception(OverloadedError(refusal.code, refusal.detail))
            else:
                waiting.results.set_result(results)

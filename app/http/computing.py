"""From a body to a reply: by its layout if that is known, and otherwise through the scheduler."""

from collections.abc import Awaitable, Callable

from starlette.types import Receive

from app.engine.admission import FREE_BYTES, Admission, Loan
from app.engine.batches import Question, Seat
from app.engine.jobs import Job
from app.engine.scheduler import Scheduler
from app.http.body import inflate
from app.http.endpoints import Endpoint, Headers, Write, Writer
from app.http.layouts import Layouts
from app.parsing import UNCOUNTED_BYTES, Body, Claim
from app.reply import Reply
from app.settings import Settings
from ops.core.errors import OpError
from ops.graph.plan import Plan
from opserve.numbers import WireError


class _Post:
    """A request as the scheduler sees it."""

    __slots__ = ("_body", "_endpoint", "_headers", "_layouts", "_max_body", "is_quick_to_read")

    def __init__(self, endpoint: Endpoint, headers: Headers, body: Body, max_body: int, layouts: Layouts) -> None:
        self._endpoint, self._headers, self._body = endpoint, headers, body
        self._max_body, self._layouts = max_body, layouts
        self.is_quick_to_read = len(body) <= endpoint.inline_bytes and b"content-encoding" not in headers

    def read(self, claim: Claim) -> tuple[Job, Writer]:
        body = self._body
        if (encoding := self._headers.get(b"content-encoding")) is not None:
            body = inflate(body, encoding, self._max_body, claim)
        return self._endpoint.read(self._headers, body, claim)

    def repeats(self, job: Job, plan: Plan, write: Write, reply_bytes: int, question: Question | None) -> None:
        headers, body = self._headers, self._body
        if len(body) <= UNCOUNTED_BYTES and b"content-encoding" not in headers:
            self._layouts.learn(self._endpoint, headers, body, job, plan, write, reply_bytes, question)


class Computer:
    def __init__(self, settings: Settings, admission: Admission, count_batch: Callable[[int], None]) -> None:
        self._max_body, self._may_share = settings.max_body, settings.batch
        self._layouts = Layouts()
        self._scheduler = Scheduler(settings, admission, count_batch)

    def answer(
        self, endpoint: Endpoint, headers: Headers, body: Body, loan: Loan, receive: Receive, is_alone: bool
    ) -> Reply | Awaitable[Reply]:
        """By its layout, if that is known and nothing is amiss. Otherwise the scheduler finds out what is."""
        try:
            if (recalled := self._layouts.recall(endpoint, headers, body)) is not None:
                layout, plan, arrays = recalled
                if (question := layout.question) is None or (is_alone and question.is_small):
                    if layout.reply_bytes <= FREE_BYTES or loan.try_raise_to(layout.reply_bytes):
                        return layout.write(plan.run(arrays))
                elif loan.try_keep(layout.reply_bytes + len(body)):
                    seat = Seat(plan, question, arrays, layout.write)
                    return self._scheduler.share(seat, layout.reply_bytes, loan, receive, is_alone)
        except (OpError, WireError):
            pass
        # Once the body is read, the only message left to receive is that the caller has gone.
        post = _Post(endpoint, headers, body, self._max_body, self._layouts)
        return self._scheduler.answer(post, loan, receive, self._may_share, is_alone)

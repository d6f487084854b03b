"""From a body to a reply: by its layout if that is known, and otherwise through the scheduler."""

from collections.abc import Awaitable

from starlette.types import Receive

from app.engine.admission import FREE_BYTES, Admission, Loan
from app.engine.jobs import Job
from app.engine.scheduler import Scheduler
from app.http.body import inflate
from app.http.endpoints import Endpoint, Headers, Write, Writer
from app.http.layouts import Layouts, shelf_key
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

    def repeats(self, job: Job, plan: Plan, write: Write, reply_bytes: int) -> None:
        headers, body = self._headers, self._body
        if len(body) <= UNCOUNTED_BYTES and b"content-encoding" not in headers:
            self._layouts.learn(shelf_key(self._endpoint, headers, body), body, job, plan, write, reply_bytes)


class Computer:
    def __init__(self, settings: Settings, admission: Admission) -> None:
        self._max_body = settings.max_body
        self._layouts = Layouts()
        self._scheduler = Scheduler(settings, admission)

    def recall(self, endpoint: Endpoint, headers: Headers, body: Body, loan: Loan) -> Reply | None:
        """The reply, if the body has a known layout and nothing is amiss. Otherwise `answer` finds out what is."""
        try:
            if (recalled := self._layouts.recall(shelf_key(endpoint, headers, body), body)) is None:
                return None
            layout, plan, arrays = recalled
            if layout.reply_bytes > FREE_BYTES and not loan.try_raise_to(layout.reply_bytes):
                return None
            return layout.write(plan.run(arrays))
        except (OpError, WireError):
            return None

    def answer(
        self, endpoint: Endpoint, headers: Headers, body: Body, loan: Loan, receive: Receive
    ) -> Awaitable[Reply]:
        # Once the body is read, the only message left to receive is that the caller has gone.
        return self._scheduler.answer(_Post(endpoint, headers, body, self._max_body, self._layouts), loan, receive)

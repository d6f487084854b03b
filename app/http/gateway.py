"""The one ASGI handler ahead of FastAPI. It guards and counts every request, and serves the computing routes itself."""

from collections.abc import Sequence
from time import perf_counter

from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.allocator import Trimmer, heap_bytes
from app.engine.admission import Admission, Loan
from app.errors import CALLER_GONE, HttpError, error_reply
from app.http.access_log import echoing, log_request, request_id
from app.http.body import read_body
from app.http.computing import Computer
from app.http.endpoints import Catalogue, Endpoint, Route
from app.http.guard import HEALTH_PATHS, Guard
from app.http.metrics import OTHER, Metrics
from app.http.query import check_query
from app.reply import Reply
from ops.core.registry import all_ops

REMEMBERED_PATHS = 4096


class Gateway:
    def __init__(
        self, catalogue: Catalogue, routes: Sequence[Route], describing: ASGIApp, metrics: Metrics | None
    ) -> None:
        settings, models = catalogue
        self.loading = False
        self.draining = False
        targets = ["graph", *(f"op:{op.name}" for op in all_ops()), *(f"model:{name}" for name in models)]
        self.metrics = metrics or Metrics(targets, settings.workers)
        self.metrics.set_models(models)
        weight_bytes = sum(array.nbytes for model in models.values() for array in model.graph.weights.values())
        self.admission = Admission(settings, weight_bytes, self.metrics.set_in_flight)
        self._catalogue = catalogue
        self._settings = settings
        self._routes = [(compile_path(route.path)[0], route.resolve) for route in routes]
        self._endpoints: dict[str, Endpoint] = {}
        self._describing = describing
        self._guard = Guard(settings)
        self._computer = Computer(settings, self.admission, self.metrics.count_batch)
        self._trimmer = Trimmer(heap_bytes(settings))

    def _resolve(self, path: str) -> Endpoint | None:
        for pattern, resolve in self._routes:
            if match := pattern.fullmatch(path):
                endpoint = resolve(self._catalogue, **match.groupdict())
                if len(self._endpoints) < REMEMBERED_PATHS:
                    self._endpoints[path] = endpoint
                return endpoint
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._describing(scope, receive, send)
            return
        started, path, headers = perf_counter(), scope["path"], dict(scope["headers"])
        if identifier := self._settings.access_log and request_id(headers):
            send = echoing(send, identifier)
        label, status, received, sent = OTHER, 500, 0, 0
        loan = Loan(self.admission)
        try:
            try:
                self._guard.check(path, headers)
                if self.loading and path not in HEALTH_PATHS:
                    raise HttpError(503, "not_ready", "The models are still loading. Try again.")
                endpoint = self._endpoints.get(path) or self._resolve(path) if scope["method"] == "POST" else None
                reply = None
                if endpoint is not None:
                    label = (endpoint.target, endpoint.verb)
                    if scope["query_string"]:
                        check_query(scope["query_string"])
                    body = await read_body(receive, headers, self._settings.max_body, self.admission, loan)
                    received = len(body)
                    answer = self._computer.answer(endpoint, headers, body, loan, receive, scope.get("is_alone", False))
                    reply = answer if isinstance(answer, Reply) else await answer
                    del answer
            except Exception as error:
                reply = error_reply(error, path)
            if reply is None:
                status, sent = await self._describe(scope, receive, send)
            elif (status := reply.status) != CALLER_GONE:
                sent = await reply.send(send)
        finally:
            if loan.body or loan.work:
                body, reply = b"", None  # Free the memory before it is lent again.
                loan.repay()
                self._trimmer.freed(loan.body + loan.work, self.admission.bodies.used + self.admission.work.used)
            seconds = perf_counter() - started
            self.metrics.count(label, status, seconds, received, sent)
            if identifier:
                log_request(scope, identifier, status, seconds, received, sent)

    async def _describe(self, scope: Scope, receive: Receive, send: Send) -> tuple[int, int]:
        """Let FastAPI answer. Returns the status and the bytes sent."""
        status, sent = 500, 0

        async def observing(message: Message) -> None:
            nonlocal status, sent
            status, sent = message.get("status", status), sent + len(message.get("body", b""))
            await send(message)

        await self._describing(scope, receive, observing)
        return status, sent

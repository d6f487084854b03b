"""Remembers where the tensors lie in the bodies that callers repeat.

Most callers send the same request again and again with other values. A body that equals an earlier one outside its
tensors' data would parse, check and plan to the same result, so those steps are skipped. No tensor data is kept,
except inputs that decide a shape, which count as part of the layout.
"""

from collections.abc import Hashable
from typing import NamedTuple

from app.engine.batches import Question
from app.engine.jobs import Job
from app.http.endpoints import Endpoint, Headers, Write
from app.http.list_slots import LONGEST_BODY, ListSlots, constant_feeds, locate_lists
from app.parsing import Body
from ops.graph.plan import Plan, plans
from ops.runtime.cache import BoundedCache
from opserve.dtypes import Array, DType
from opserve.wire import Base64, decode_base64, from_bytes, is_bytes

CACHE_BYTES = 16 << 20
MAX_ENVELOPE_BYTES = 1 << 16
# Finding each tensor takes a search of the whole body, on the event loop.
MAX_SEARCHED_BYTES = 8 << 20
LAYOUTS_PER_LENGTH = 4
# Learning costs about as much as a request, so callers whose bodies never repeat pay for it only now and then.
MISSES_BETWEEN_LESSONS = 32


class Slot(NamedTuple):
    start: int
    end: int
    dtype: DType
    shape: tuple[int, ...]
    base64: bool


class ByteSlots(NamedTuple):
    """A body whose tensors are bytes or base64, each at a fixed place."""

    literals: list[tuple[int, int, bytes]]
    """The parts of the body around the slots, each with its start and end."""
    feeds: list[Slot | Array]

    @property
    def kept_bytes(self) -> int:
        return sum(len(literal) for _, _, literal in self.literals)

    def arrays(self, body: Body) -> list[Array] | None:
        """The plan's feeds, or None if the body has another layout. Raises WireError for bad data."""
        for start, end, literal in self.literals:
            if body[start:end] != literal:
                return None
        view, arrays = memoryview(body), []
        for feed in self.feeds:
            if isinstance(feed, Slot):
                start, end, dtype, shape, base64 = feed
                feed = from_bytes(decode_base64(view[start:end]) if base64 else view[start:end], dtype, shape)
            arrays.append(feed)
        return arrays


class Layout(NamedTuple):
    slots: ByteSlots | ListSlots
    plan_key: Hashable
    write: Write
    reply_bytes: int
    question: Question | None
    """Set if such a request may run in a batch."""


class _Shelf:
    """The layouts of one endpoint, one set of headers and one size of body."""

    __slots__ = ("layouts", "misses")

    def __init__(self) -> None:
        self.layouts: list[Layout] = []
        self.misses = 0


def _shelf_key(endpoint: Endpoint, headers: Headers, size: int) -> tuple[Endpoint | int | bytes | None, ...]:
    """`size` is the body's length, or for number lists, which vary in length, the negated count of its commas."""
    return (endpoint, size, headers.get(b"content-encoding"), *map(headers.get, endpoint.headers))


class Layouts:
    def __init__(self) -> None:
        self._shelves: BoundedCache[_Shelf] = BoundedCache(CACHE_BYTES)

    def recall(self, endpoint: Endpoint, headers: Headers, body: Body) -> tuple[Layout, Plan, list[Array]] | None:
        found = self._recall(_shelf_key(endpoint, headers, len(body)), body)
        if found is None and len(body) <= LONGEST_BODY and body[:1] == b"{":
            return self._recall(_shelf_key(endpoint, headers, -bytes(body).count(b",")), body)
        return found

    def _recall(self, key: Hashable, body: Body) -> tuple[Layout, Plan, list[Array]] | None:
        if shelf := self._shelves.get(key):
            for layout in shelf.layouts:
                if (arrays := layout.slots.arrays(body)) is not None and (plan := plans.get(layout.plan_key)):
                    return layout, plan, arrays
        return None

    def learn(
        self,
        endpoint: Endpoint,
        headers: Headers,
        body: Body,
        job: Job,
        plan: Plan,
        write: Write,
        reply_bytes: int,
        question: Question | None,
    ) -> None:
        if plan.draws:  # Each reply has a seed of its own.
            return
        if not job.repeatable or job.verb == "plan" or len(job.sent) * len(body) > MAX_SEARCHED_BYTES:
            return
        has_bytes = any(map(is_bytes, job.sent))
        if not has_bytes and (len(body) > LONGEST_BODY or body[:1] != b"{"):
            return
        key = _shelf_key(endpoint, headers, len(body) if has_bytes else -bytes(body).count(b","))
        shelf = self._shelves.get(key) or _Shelf()
        shelf.misses += 1
        if shelf.misses > LAYOUTS_PER_LENGTH and shelf.misses % MISSES_BETWEEN_LESSONS:
            return
        if found := (_locate if has_bytes else locate_lists)(bytes(body), job, plan):
            layout = Layout(found, job.plan_key(), write, reply_bytes, question)
            shelf.layouts = [layout, *shelf.layouts[: LAYOUTS_PER_LENGTH - 1]]
        size = 512 + sum(len(part) for part in key if isinstance(part, bytes))
        for layout in shelf.layouts:
            size += 1024 * (2 + len(layout.slots.feeds) + len(plan.results)) + 8 * layout.slots.kept_bytes
        self._shelves.put(key, shelf, size)


def _locate(body: bytes, job: Job, plan: Plan) -> ByteSlots | None:
    """None if the place of some tensor's data is not certain."""
    feeds: list[Slot | Array] = []
    sought: list[tuple[int, bytes | memoryview]] = []
    for given, sent, dtype, constant in zip(job.feeds(), job.sent, plan.feeds, constant_feeds(job, plan), strict=True):
        if constant is not None:
            feeds.append(constant)
            continue
        base64 = is_bytes(sent) and isinstance(sent["data"], str | Base64)
        if not is_bytes(sent) or (base64 and b"\\" in body):
            return None
        data = sent["data"]
        data = data.encode() if isinstance(data, str) else data.text if isinstance(data, Base64) else data
        sought.append((len(feeds), data))
        feeds.append(Slot(0, 0, dtype, given.shape, base64))
    # Without escapes the data stands in the body as it is, so if it stands there once, that is its place.
    # Longer data is found first and struck out, since a scalar's bytes often recur inside a tensor.
    unclaimed = bytearray(body)
    for index, data in sorted(sought, key=lambda item: -len(item[1])):
        start = unclaimed.find(data)
        if start < 0 or unclaimed.find(data, start + 1) >= 0:
            return None
        unclaimed[start : start + len(data)] = b"\xc1" * len(data)
        feeds[index] = Slot(start, start + len(data), *feeds[index][2:])
    edges = [0, *sorted(edge for feed in feeds if isinstance(feed, Slot) for edge in feed[:2]), len(body)]
    literals = [
        (start, end, body[start:end]) for start, end in zip(edges[::2], edges[1::2], strict=True) if start < end
    ]
    return slots if (slots := ByteSlots(literals, feeds)).kept_bytes <= MAX_ENVELOPE_BYTES else None

"""The layout of a short JSON body whose tensors are flat lists of floats."""

import re
from typing import NamedTuple

import numpy as np

from app.engine.jobs import Job
from app.errors import HttpError
from app.parsing import Body, parse_json
from ops.core.spec import Spec
from ops.graph.plan import Plan
from opserve.dtypes import Array
from opserve.numbers import Numbers, short_floats

LONGEST_BODY = 8192
_FLAT_LIST = re.compile(rb"\[[-+.,0-9eE\s]+\]")


def _numbers(text: bytes) -> object:
    try:
        return parse_json(text, LONGEST_BODY, lambda _: None)
    except HttpError:
        return None


class ListSlots(NamedTuple):
    lists: list[tuple[bytes, int, Spec]]
    """In the body's order: the text before each list, its place among the feeds, and the tensor that it holds."""
    end: bytes
    feeds: list[Array | None]

    @property
    def kept_bytes(self) -> int:
        return len(self.end) + sum(len(literal) for literal, _, _ in self.lists)

    def arrays(self, body: Body) -> list[Array] | None:
        """The plan's feeds, or None if the body has another layout or anything but plain numbers in a list."""
        text, position, arrays = bytes(body), 0, self.feeds.copy()
        for literal, index, (dtype, shape) in self.lists:
            if not text.startswith(literal, position):
                return None
            start = position + len(literal)
            position = text.find(b"]", start) + 1
            if (array := short_floats(_numbers(text[start:position]), dtype, shape)) is None:
                return None
            arrays[index] = array
        return arrays if text[position:] == self.end else None  # type: ignore[return-value]


def constant_feeds(job: Job, plan: Plan) -> list[Array | None]:
    """The feeds that count as part of a layout: those that decide a shape, and empty ones."""
    deciding = [name in job.graph.deciding for name in job.inputs] + [False] * (len(job.sent) - len(job.inputs))
    return [
        (x.typed(dtype) if isinstance(x, Numbers) else np.array(x)) if decides or 0 in x.shape else None
        for x, dtype, decides in zip(job.feeds(), plan.feeds, deciding, strict=True)
    ]


def locate_lists(body: bytes, job: Job, plan: Plan) -> ListSlots | None:
    """None unless each tensor's numbers stand in the body just once, which must then be their place."""
    candidates = [(match.span(), _numbers(match[0])) for match in _FLAT_LIST.finditer(body)]
    feeds, found = constant_feeds(job, plan), {}
    for index, (given, sent, dtype) in enumerate(zip(job.feeds(), job.sent, plan.feeds, strict=True)):
        if feeds[index] is None:
            data = sent["data"] if type(sent) is dict else sent
            spans = [span for span, numbers in candidates if numbers == data]
            if short_floats(data, dtype, given.shape) is None or len(spans) != 1 or spans[0] in found:
                return None
            found[spans[0]] = index, Spec(dtype, given.shape)
    lists, position = [], 0
    for (start, end), (index, spec) in sorted(found.items()):
        lists.append((body[position:start], index, spec))
        position = end
    return ListSlots(lists, body[position:], feeds)

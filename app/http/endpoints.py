"""What a computing route is. It reads a request into a job and a writer, and the gateway does the rest."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from app.engine.jobs import Job, Verb
from app.engine.task import ReplySize, ResultWriter
from app.parsing import BYTES_PER_ITEM, UNCOUNTED_BYTES, Body, Claim
from app.reply import SLICE, Reply
from app.settings import Settings
from ops.core.spec import Spec
from ops.graph.model import Model
from opserve.dtypes import Array
from opserve.packing import ITEMS_AT_ONCE

Headers = dict[bytes, bytes]
Write = Callable[[list[Array]], Reply]
Writer = ResultWriter[Reply]


class Catalogue(NamedTuple):
    """What the service was started with."""

    settings: Settings
    models: Mapping[str, Model]


@dataclass(frozen=True, slots=True, eq=False)
class Endpoint:
    """One verb on one target."""

    target: str
    """Its label in the metrics: "op:NAME", "model:NAME" or "graph"."""
    verb: Verb
    read: Callable[[Headers, Body, Claim], tuple[Job, Writer]]
    headers: tuple[bytes, ...]
    """Every header that `read` looks at."""
    inline_bytes: int = UNCOUNTED_BYTES
    """Bodies up to this size are read on the event loop, unless they are compressed."""


class Route(NamedTuple):
    path: str
    """With `{name}` for each part that varies."""
    resolve: Callable[..., Endpoint]
    """Takes the catalogue and, by name, the parts that vary. Raises NotFoundError."""


def bytes_size(results: Sequence[Spec], as_base64: bool) -> ReplySize:
    total = 256 * len(results)
    for dtype, shape in results:
        total += math.prod(shape) * dtype.itemsize
    # A result that is a strided view is copied before it is sent. Base64 is made a slice or two at a time.
    return ReplySize(total * 4 // 3, total + min(total * 4 // 3, 2 * SLICE)) if as_base64 else ReplySize(total, total)


def lists_size(results: Sequence[Spec]) -> ReplySize:
    encoded = items = 0
    for dtype, shape in results:
        count, lists = 1, 0
        for size in shape:
            lists += count
            count *= size
        encoded += 256 + 3 * lists + count * (25 if dtype.kind not in "iub" else 3 + 3 * dtype.itemsize)
        items += lists + count
    # Long lists are written a piece at a time, into a buffer that grows by an eighth.
    return ReplySize(encoded, encoded * 9 // 8 + min(items, ITEMS_AT_ONCE) * BYTES_PER_ITEM)

"""Which connections make way when a worker has too many."""

import heapq
import resource
from collections.abc import Iterable
from typing import Protocol

from app.engine.admission import overloaded
from ops.core.errors import OpError

# For the worker's own use: its event loop, static files, and modules that are imported on first use.
SPARE_DESCRIPTORS = 64


class Sheddable(Protocol):
    opened: float
    used: bool

    @property
    def is_served(self) -> bool: ...

    @property
    def is_sending(self) -> bool: ...

    @property
    def is_open(self) -> bool: ...

    def drop(self, error: OpError) -> None: ...


def descriptors_for_connections() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(limit - SPARE_DESCRIPTORS, limit // 2) if limit != resource.RLIM_INFINITY else 1 << 30


def shed(connections: Iterable[Sheddable], most: int, setting: str, newcomer: Sheddable | None = None) -> None:
    """Keep at most `most`. Refusing newcomers instead would let idle connections lock out the health checks."""
    still_open = [each for each in connections if each.is_open]
    unserved = (each for each in still_open if not each.is_served)
    excess = len(still_open) - most
    for each in heapq.nsmallest(excess, unserved, lambda x: (x is newcomer, x.is_sending, x.used, x.opened)):
        each.drop(overloaded(f"connection ({setting})"))

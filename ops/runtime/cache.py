"""A cache bounded by the bytes that its entries hold, and a property that is computed once."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

Entry = TypeVar("Entry")


class cached(Generic[Entry]):
    """As `functools.cached_property`, whose one lock for all instances in Python 3.11 lets a job stall the others."""

    def __init__(self, compute: Callable[[Any], Entry]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: object = None) -> Entry:
        entry = instance.__dict__[self._compute.__name__] = self._compute(instance)
        return entry


class BoundedCache(Generic[Entry]):
    """Drops the oldest entries first. Reads take no lock and keep no order, since they are on every request's path."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._entries: dict[Hashable, Entry] = {}
        self._sizes: OrderedDict[Hashable, int] = OrderedDict()
        self._lock = threading.Lock()
        self.bytes = 0
        self.get = self._entries.get

    def put(self, key: Hashable, entry: Entry, size: int) -> None:
        if size > self._max_bytes:
            return
        with self._lock:
            self.bytes += size - self._sizes.get(key, 0)
            self._entries[key], self._sizes[key] = entry, size
            while self.bytes > self._max_bytes:
                oldest, freed = self._sizes.popitem(last=False)
                del self._entries[oldest]
                self.bytes -= freed

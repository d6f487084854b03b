"""A cache bounded by the bytes that its entries hold."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

Entry = TypeVar("Entry")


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

"""A stream for logs whose writers never wait, even if it is a pipe that nobody drains."""

import contextlib
import functools
import logging
import os
import select
import threading
import time
from collections import deque
from collections.abc import Iterator

MAX_WAITING_BYTES = 1 << 20
# Waking a thread for each line would cost more than a small request.
_SECONDS_BETWEEN_WRITES = 0.02
_SECONDS_TO_FINISH = 1


class LogStream:
    """A thread does the writing. What finds the backlog full is dropped, and a later line says how much."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._waiting: deque[bytes] = deque()
        self._waiting_bytes = self._dropped = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._write_forever, name="opserve-log", daemon=True).start()

    def write(self, text: str) -> None:
        data = text.encode(errors="backslashreplace")
        with self._changed:
            if self._waiting_bytes > MAX_WAITING_BYTES:
                self._dropped += data.count(b"\n")
            else:
                self._add(data)

    def finish(self) -> None:
        """Wait a short while for everything to be written."""
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting_bytes, _SECONDS_TO_FINISH)

    def _add(self, data: bytes) -> None:
        self._waiting.append(data)
        self._waiting_bytes += len(data)
        self._changed.notify_all()

    def _next_batch(self) -> bytes:
        """Whole lines, no more than a pipe takes in one piece, so that those of several workers do not mix."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting)
            batch = self._waiting.popleft()
            while self._waiting and len(batch) + len(self._waiting[0]) <= select.PIPE_BUF:
                batch += self._waiting.popleft()
        return batch

    def _write_forever(self) -> None:
        while True:
            rest = batch = self._next_batch()
            with contextlib.suppress(OSError):  # The reader has gone, or the disk is full.
                while rest:
                    rest = rest[os.write(self._descriptor, rest) :]
            with self._changed:
                self._waiting_bytes -= len(batch)
                if self._dropped and not self._waiting:
                    self._add(b'{"dropped_lines": %d}\n' % self._dropped)
                    self._dropped = 0
                self._changed.notify_all()
            if not self._waiting:
                time.sleep(_SECONDS_BETWEEN_WRITES)


STANDARD_OUTPUT, STANDARD_ERROR = 1, 2
log_stream = functools.cache(LogStream)
"""This process's stream for a descriptor. Only a worker may ask for one, since no thread survives a fork."""


@contextlib.contextmanager
def logging_without_waiting() -> Iterator[None]:
    """While a worker serves, its messages go through a LogStream too."""
    handlers = [handler for handler in logging.getLogger().handlers if type(handler) is logging.StreamHandler]
    streams = [handler.setStream(log_stream(STANDARD_ERROR)) for handler in handlers]
    try:
        yield
    finally:
        for handler, stream in zip(handlers, streams, strict=True):
            handler.setStream(stream)
        log_stream(STANDARD_OUTPUT).finish()
        log_stream(STANDARD_ERROR).finish()

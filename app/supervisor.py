"""Keeps a worker in each slot, and replaces them all when the models change.

A worker serves one set of models for its whole life. So no request can see two versions, no cache can be stale, the
new weights are shared by the fork as the first were, and the old ones go with the old workers.
"""

import contextlib
import gc
import os
import signal
import time
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING

from app.allocator import release_freed_memory
from app.errors import logger
from app.http.handover import Handover
from app.http.metrics import GENERATIONS
from app.main import Service
from app.settings import Settings

if TYPE_CHECKING:
    from app.reloading import ModelFolder

STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
REPLACED = signal.SIGUSR1
"""Tells a worker to finish its requests and pass its connections on."""

_SECONDS_BETWEEN_ROUNDS = 0.05
_SECONDS_BETWEEN_LOOKS = 0.5

Fork = Callable[[Service, int, list[Handover]], int]
"""Starts a worker, given its row of the metrics and the handover of each slot. Returns its process id."""


class Flag:
    """Set by a signal. Several that come before it is taken count as one."""

    _is_set = False

    def set(self, *_: object) -> None:
        self._is_set = True

    def take(self) -> bool:
        if was_set := self._is_set:
            self._is_set = False
        return was_set


class _Stopped(BaseException):
    """Ends the reading of models, which may take long."""


class Supervisor:
    def __init__(self, settings: Settings, folder: "ModelFolder | None", fork: Fork) -> None:
        self._settings, self._folder, self._fork = settings, folder, fork
        self.service = Service(settings, folder.models if folder else {})
        self._metrics = self.service.gateway.metrics
        self._handovers = [Handover() for _ in range(settings.workers)]
        self._rows: dict[int, int] = {}
        """Of each worker that is alive, by its process id."""
        self._generation = 0
        self._stops: list[int] = []
        self._reading = False
        self._next_look = 0.0
        _tidy_memory()

    def run(self, reload_asked: Flag, stop_listening: Callable[[], None]) -> None:
        """Until a stop signal has come and every worker has ended."""
        for number in STOP_SIGNALS:
            signal.signal(number, self._note_stop)
        with contextlib.suppress(_Stopped):
            while not self._stops:
                self._fill_slots()
                time.sleep(_SECONDS_BETWEEN_ROUNDS)
                self._reap()
                if self._free_generations() and not self._stops:
                    self._reload_if_due(reload_asked.take())
        stop_listening()
        passed_on = 0
        while self._rows:
            for stop in self._stops[passed_on:]:
                self._signal_workers(signal.SIGKILL if passed_on and stop == signal.SIGINT else stop)
                passed_on += 1
            time.sleep(_SECONDS_BETWEEN_ROUNDS)
            self._reap()

    def _note_stop(self, number: int, _: FrameType | None) -> None:
        self._stops.append(number)
        if self._reading:
            self._reading = False
            raise _Stopped

    def _signal_workers(self, number: int) -> None:
        for pid in self._rows:
            os.kill(pid, number)

    def _fill_slots(self) -> None:
        count = self._settings.workers
        for row in sorted({self._generation * count + slot for slot in range(count)} - {*self._rows.values()}):
            try:
                self._rows[self._fork(self.service, row, self._handovers)] = row
            except OSError as error:
                logger.error("Cannot start a worker: %s.", error.strerror)
                time.sleep(1)

    def _reap(self) -> None:
        # As a container's first process we also inherit orphans.
        while self._rows and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            pid, code = ended[0], os.waitstatus_to_exitcode(ended[1])
            if (row := self._rows.pop(pid, None)) is None or self._stops:
                continue
            self._metrics.clear_gauges(row)
            if row // self._settings.workers == self._generation:
                logger.warning("Worker %d ended with status %d and is being replaced.", pid, code)
            elif code:
                logger.warning("Worker %d, which a reload had replaced, ended with status %d.", pid, code)

    def _free_generations(self) -> set[int]:
        alive = {row // self._settings.workers for row in self._rows.values()}
        return set(range(GENERATIONS)) - alive - {self._generation}

    def _reload_if_due(self, asked: bool) -> None:
        if (folder := self._folder) is None:
            if asked:
                logger.warning("There is nothing to reload: the service was started without models.")
            return
        if not asked and not (self._settings.watch and time.monotonic() > self._next_look):
            return
        self._reading = True
        try:
            names = folder.changes() if asked else folder.settled_changes()
            changed = folder.reload(names)
        finally:
            self._reading = False
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        if changed:
            self._replace_workers(folder)
        elif names:
            _tidy_memory()
        if asked or names:
            self._metrics.count_reload(not names.isdisjoint(folder.faults), folder.faults)
            logger.info("Reloaded (models: %d, failed: %d)", len(folder.models), len(folder.faults))

    def _replace_workers(self, folder: "ModelFolder") -> None:
        self.service = Service(self._settings, folder.models, self._metrics)
        _tidy_memory()  # Or the new workers would inherit the old weights.
        # The old ones stop first, so that no caller is answered by the new models and then by the old. New connections
        # wait in the listener's backlog meanwhile.
        self._signal_workers(REPLACED)
        self._generation = min(self._free_generations())
        self._fill_slots()


def _tidy_memory() -> None:
    gc.unfreeze()
    gc.collect()
    gc.freeze()  # The collector then leaves the shared pages untouched.
    release_freed_memory()

"""When a program is recorded: once it has run for about as long as recording it and compiling its loops will take."""

import logging
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from ops.formula.compiling import compiler_is_idle, may_compile
from ops.runtime.recording import Recorder
from ops.runtime.tape import Tape, arenas
from ops.runtime.threads import thread_count
from opserve.dtypes import Array

TAPE_BYTES = 64 << 20
_FEWEST_STEPS, _MOST_STEPS = 4, 3000
_FEWEST_RUNS = 3
_SECONDS_PER_STEP = 1e-3
# Copying this much takes as long as the Python around one call.
_BYTES_PER_CALL = 64 << 10

Record = Callable[[Sequence[Array]], tuple[Recorder, list[Array], list[Array]]]
"""Runs a program under a recorder, which it gives with its copies of the inputs and with the results."""

_kept: deque[tuple["weakref.ref[Replayer]", int]] = deque()
_keeping = threading.Lock()


def _setting(arrays: Sequence[Array]) -> object:
    """All that a kernel's choices may depend on, beside the program."""
    return thread_count(), [x.strides for x in arrays]


def _bits(results: Sequence[Array]) -> list[bytes]:
    return [x.tobytes() for x in results]


class Replayer:
    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._start_over()

    @staticmethod
    def may_pay(steps: int, input_bytes: int, memory: int) -> bool:
        # The planned memory counts scratch space generously.
        may_fit = memory < 4 * arenas.size
        return may_fit and _FEWEST_STEPS <= steps <= _MOST_STEPS and input_bytes < 4 * _BYTES_PER_CALL * steps

    def _start_over(self) -> None:
        self._recorded: tuple[Tape, object] | None = None
        self._runs, self._spent, self._due = 0, 0.0, _SECONDS_PER_STEP * self._steps

    def run(
        self, plainly: Callable[[Sequence[Array]], list[Array]], record: Record, arrays: Sequence[Array]
    ) -> list[Array]:
        # An arena is aligned, and a kernel may round otherwise where it must copy an input that is not.
        arrays = [x if x.flags.aligned else x.copy("K") for x in arrays]
        if not may_compile():
            return plainly(arrays)
        if recorded := self._recorded:
            return (recorded[1] == _setting(arrays) and recorded[0].play(arrays)) or plainly(arrays)
        if self._spent > self._due and self._runs >= _FEWEST_RUNS and compiler_is_idle():
            self._due = 2 * self._spent
            if all(x.flags.c_contiguous for x in arrays):
                return self._record(record, arrays)
        started = time.perf_counter()
        results = plainly(arrays)
        self._runs, self._spent = self._runs + 1, self._spent + time.perf_counter() - started
        return results

    def _record(self, record: Record, arrays: Sequence[Array]) -> list[Array]:
        recorder, copies, results = record(arrays)
        tape = recorder.tape(copies, results)
        if recorder.is_too_early:
            return results
        if not tape or tape.size > arenas.size or recorder.copied_bytes > _BYTES_PER_CALL * recorder.spared_calls:
            self._due = np.inf
        elif again := tape.play(arrays, on_rubbish=True):
            if _bits(again) == _bits(results):
                self._keep(tape, arrays)
            else:
                logging.getLogger("opserve").warning("A recording of a plan gave other results, so it is not used.")
                self._due = np.inf
        return results

    def _keep(self, tape: Tape, arrays: Sequence[Array]) -> None:
        self._recorded = tape, _setting(arrays)
        with _keeping:
            _kept.append((weakref.ref(self), tape.own_bytes))
            excess = sum(size for _, size in _kept) - TAPE_BYTES
            while excess > 0:
                oldest, size = _kept.popleft()
                excess -= size
                if replayer := oldest():
                    replayer._start_over()

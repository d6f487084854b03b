"""When a loop is compiled: on one background thread, once NumPy has spent about as long on it as that will take."""

import atexit
import contextlib
import logging
import os
import queue
import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Literal

from ops.formula.term import Term
from ops.formula.walk import Pattern

if TYPE_CHECKING:
    from ops.formula.machine import Code

CODE_BYTES = 32 << 20
# What LLVM keeps for each loop beside its code, and what we keep for each step.
_ENGINE_BYTES = 48 << 10
_STEP_BYTES = 512
_SECONDS_PER_LOOP = 3e-3
_SECONDS_PER_STEP = 1e-4
_SECONDS_TO_RETRY = 60
_LONGEST_QUEUE = 256

When = Literal["never", "when it pays", "at once"]
_is_off = os.environ.get("OPSERVE_COMPILE", "").strip().lower() in ("false", "f", "no", "n", "off", "0")
_default: When = "never" if _is_off else "when it pays"
_chosen: ContextVar[When | None] = ContextVar("compiling", default=None)


def set_compiling(when: When) -> None:
    global _default
    _default = when


@contextlib.contextmanager
def compiling(when: When) -> Iterator[None]:
    """Choose for the calls in this context alone."""
    token = _chosen.set(when)
    try:
        yield
    finally:
        _chosen.reset(token)


def may_compile() -> bool:
    return (_chosen.get() or _default) != "never"


class Slot:
    """The place of one loop's code, shared by all the calls that differ only in sizes and float constants."""

    def __init__(self, results: tuple[Term, ...], pattern: Pattern, steps: int) -> None:
        self.results = results
        self.pattern = pattern
        self.steps = steps
        self.code: Code | None = None
        self.spent = 0.0
        self.asked = False

    def ready(self) -> "Code | None":
        when = _chosen.get() or _default
        if self.code is None and when == "at once":
            _compiler.compile(self)
        return None if when == "never" else self.code

    def hurry(self) -> None:
        if not self.asked and self.spent >= 0:
            _compiler.ask(self)

    def charge(self, seconds: float) -> None:
        """Add to the time that NumPy has spent on this loop, and ask for it to be compiled once that is worthwhile."""
        if not self.asked and (_chosen.get() or _default) == "when it pays":
            self.spent += seconds
            if self.spent > _SECONDS_PER_LOOP + _SECONDS_PER_STEP * self.steps:
                _compiler.ask(self)


_slots: weakref.WeakValueDictionary[Hashable, Slot] = weakref.WeakValueDictionary()


def slot_of(results: tuple[Term, ...], pattern: Pattern, steps: int) -> Slot:
    return _slots.get((results, pattern)) or _slots.setdefault((results, pattern), Slot(results, pattern, steps))


class _Compiler:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        """Held while LLVM runs, which neither a fork nor the end of the process may interrupt."""
        self._kept: OrderedDict[Slot, int] = OrderedDict()
        self._bytes = 0
        self._waiting: queue.Queue[Slot] = queue.Queue(_LONGEST_QUEUE)
        self._started = False

    def ask(self, slot: Slot) -> None:
        # If the queue is full or no thread can start, NumPy keeps running the loop and a later call asks again.
        with contextlib.suppress(queue.Full, RuntimeError):
            if not self._started:
                threading.Thread(target=self._serve, name="opserve-compiler", daemon=True).start()
                self._started = True
            self._waiting.put_nowait(slot)
            slot.asked = True

    def _serve(self) -> None:
        while True:
            slot = self._waiting.get()
            try:
                self.compile(slot)
            except Exception:
                logging.getLogger("opserve").exception("A loop could not be compiled, so NumPy keeps running it.")
                slot.spent, slot.asked = -_SECONDS_TO_RETRY, False
            self._waiting.task_done()

    def compile(self, slot: Slot) -> None:
        with self.lock:
            from ops.formula.machine import compiled

            if slot.code is None and (code := compiled(slot.results, slot.pattern)):
                slot.code, self._kept[slot] = code, code.size + _ENGINE_BYTES + _STEP_BYTES * slot.steps
                self._bytes += self._kept[slot]
            while self._bytes > CODE_BYTES:
                oldest, size = self._kept.popitem(last=False)
                oldest.code, oldest.spent, oldest.asked = None, 0.0, False
                self._bytes -= size

    def is_idle(self) -> bool:
        return not self._waiting.unfinished_tasks

    def wait(self) -> None:
        self._waiting.join()

    def restart(self) -> None:
        """A forked process has the code, but not the thread."""
        self._waiting, self._started = queue.Queue(_LONGEST_QUEUE), False
        for slot in list(_slots.values()):
            slot.asked = False
        self.lock.release()


_compiler = _Compiler()
wait_for_compiler, compiler_is_idle = _compiler.wait, _compiler.is_idle
os.register_at_fork(
    before=_compiler.lock.acquire, after_in_parent=_compiler.lock.release, after_in_child=_compiler.restart
)
atexit.register(_compiler.lock.acquire)

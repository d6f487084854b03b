"""A recorded run, repeated on other data. All its arrays lie in one arena, so it allocates and decides nothing."""

import contextlib
import mmap
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ops.core.errors import FAILURES
from ops.core.spec import Shape
from ops.runtime.budget import checkpoint
from ops.runtime.parallel import for_each
from opserve.dtypes import Array, DType

_LARGEST_ARENA = 128 << 20
_MOST_ARENAS = 4
_BYTES_PER_ACT = 1024


class OtherLayoutError(Exception):
    """A step laid its result out otherwise than when it was recorded, so the calls after it do not apply."""


class Buffer:
    __slots__ = ("size",)

    def __init__(self, size: int) -> None:
        self.size = size


class View(NamedTuple):
    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape
    dtype: DType


class Act(NamedTuple):
    function: Callable[..., object]
    args: tuple[Any, ...]
    blame: Callable[[BaseException], Exception] | None = None


class Abreast(NamedTuple):
    parts: list[list["Act | Abreast"]]


class Arena:
    """A block of memory, of which only what tapes have touched is resident."""

    def __init__(self, size: int) -> None:
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        with contextlib.suppress(AttributeError, OSError):  # Not every system has large pages.
            memory.madvise(mmap.MADV_HUGEPAGE)
        self.bytes = np.frombuffer(memory, np.uint8)
        self.touched = 0


class Arenas:
    """The few arenas that all the tapes of a process take turns in."""

    def __init__(self) -> None:
        self.set_room(2 * _LARGEST_ARENA)

    def set_room(self, room: int) -> None:
        self.size, self._room = min(room, _LARGEST_ARENA), room
        self._free: list[Arena | None] = [None] * _MOST_ARENAS
        self._growing = threading.Lock()
        self.give = self._free.append

    def take(self, size: int) -> Arena | None:
        """The one that was used last, which is still in the cache. None if there is no room."""
        try:
            arena = self._free.pop() or Arena(self.size)
        except IndexError:
            return None
        if size > arena.touched:
            with self._growing:
                if size > self.size or size - arena.touched > self._room:
                    self._free.insert(0, arena)
                    return None
                self._room, arena.touched = self._room - (size - arena.touched), size
        return arena


arenas = Arenas()


class _Bound(NamedTuple):
    """A tape in one arena."""

    inputs: list[tuple[int, Array]]
    acts: list[Act]
    results: list[tuple[Array, bool]]


def _play(acts: Sequence[Act]) -> None:
    blame = None
    try:
        for function, args, blame in acts:  # noqa: B007
            function(*args)
    except OtherLayoutError:
        raise
    except FAILURES as error:
        raise blame(error) if blame else error  # noqa: B904


class Tape:
    def __init__(
        self,
        acts: list[Act | Abreast],
        inputs: Sequence[View | None],
        results: Sequence[View | Array],
        offsets: Mapping[Buffer, int],
        size: int,
    ) -> None:
        self._acts, self._inputs, self._results, self._offsets = acts, inputs, results, offsets
        self._bound: dict[Arena, _Bound] = {}
        self.size = size
        """The bytes that it needs of an arena."""
        self.own_bytes = _MOST_ARENAS * _BYTES_PER_ACT * (len(acts) + len(offsets))

    def _bind(self, arena: Arena) -> _Bound:
        views: dict[View, Array] = {}

        def real(x: Any) -> Any:
            if type(x) is not View:
                return tuple(map(real, x)) if type(x) is tuple else x
            if x not in views:
                views[x] = np.ndarray(x.shape, x.dtype, arena.bytes, self._offsets[x.buffer] + x.offset, x.strides)
            return views[x]

        def bound(act: Act | Abreast) -> Act:
            if isinstance(act, Act):
                return act._replace(args=real(act.args))
            return Act(for_each, (_play, [[*map(bound, part)] for part in act.parts], len(act.parts)))

        inputs = [(position, real(view)) for position, view in enumerate(self._inputs) if view]
        results = [(real(x), type(x) is View) for x in self._results]
        return self._bound.setdefault(arena, _Bound(inputs, [*map(bound, self._acts)], results))

    def play(self, arrays: Sequence[Array], on_rubbish: bool = False) -> list[Array] | None:
        """None if no arena is to be had, or the tape does not suit these numbers.

        `on_rubbish` first fills the arena, to show up a write that went unheard.
        """
        checkpoint()
        if (arena := arenas.take(self.size)) is None:
            return None
        try:
            inputs, acts, results = self._bound.get(arena) or self._bind(arena)
            if on_rubbish:
                arena.bytes[: self.size] = 0x7F
            for position, view in inputs:
                view[...] = arrays[position]
            _play(acts)
            return [x.copy("K") if is_in_arena else x for x, is_in_arena in results]
        except OtherLayoutError:
            return None
        finally:
            arenas.give(arena)

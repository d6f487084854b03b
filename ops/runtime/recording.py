"""Writes down one run of a program as a tape: the calls that touched data, and the place of each array."""

import bisect
import functools
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ops.runtime.acts import heard_by
from ops.runtime.budget import checkpoint
from ops.runtime.layout import LINE
from ops.runtime.tape import Abreast, Act, Buffer, OtherLayoutError, Tape, View
from opserve.dtypes import Array

Run = Callable[[list[Any]], list[Array]]

_SECONDS_BETWEEN_CHECKPOINTS = 2e-3


@dataclass(slots=True)
class _Known:
    """Memory that the run has met. It is fixed if it has no buffer."""

    owner: "weakref.ref[Array]"
    buffer: Buffer | None = None
    start: int = 0


def _owner(array: Array) -> Array:
    holder: Any = array
    while (holder := getattr(holder, "base", None)) is not None:
        array = holder if isinstance(holder, np.ndarray) else array
    return array


def _address(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def _filled(run: Run, inputs: tuple[Any, ...], outputs: tuple[Array, ...]) -> None:
    for target, result in zip(outputs, run([*inputs]), strict=True):
        if result.strides != target.strides and result.size and result.squeeze().strides != target.squeeze().strides:
            raise OtherLayoutError
        target[...] = result


class Recorder:
    def __init__(self, constants: Sequence[Array | None]) -> None:
        self._known: dict[int, _Known] = {}
        self._acts: list[Act | Abreast] = []
        self._spans: dict[Buffer, list[int]] = {}
        """For each buffer, the first and the last moment at which it is used."""
        self._allocated: list[int] = []
        self._moment = 0
        self._is_abreast = self._met_stranger = self._is_broken = False
        self._checked = time.perf_counter()
        self._blame: Any = None
        self.is_too_early = False
        self.copied_bytes = self.spared_calls = 0
        """What a replay does that a plain run does not, and the reverse."""
        for constant in constants:
            if constant is not None:
                self.fixed(constant)

    def _find(self, array: Array) -> _Known | None:
        known = self._known.get(id(owner := _owner(array)))
        return known if known and known.owner() is owner else None

    def allocated(self, array: Array) -> None:
        low, high = byte_bounds(owner := _owner(array))
        start = low - (low - _address(array)) % LINE
        self._known[id(owner)] = _Known(weakref.ref(owner), Buffer(high - start), start)
        self._allocated.append(id(owner))

    def fixed(self, array: Array) -> None:
        owner = _owner(array)
        self._known[id(owner)] = _Known(weakref.ref(owner))

    def too_early(self) -> None:
        self.is_too_early = True

    def _placed(self, argument: Any) -> Any:
        if type(argument) is tuple:
            return tuple(map(self._placed, argument))
        if not isinstance(argument, np.ndarray):
            return argument
        if not argument.size:
            return np.empty(argument.shape, argument.dtype)
        if (known := self._find(argument)) is None:
            self._met_stranger = True
            return None
        if known.buffer is None:
            return argument
        self._spans.setdefault(known.buffer, [self._moment, 0])[1] = self._moment
        return View(known.buffer, _address(argument) - known.start, argument.shape, argument.strides, argument.dtype)

    def called(self, function: Callable[..., object], args: tuple[Any, ...]) -> None:
        self._moment += not self._is_abreast
        self.spared_calls += 1
        if (now := time.perf_counter()) > self._checked + _SECONDS_BETWEEN_CHECKPOINTS:
            self._acts.append(Act(checkpoint, (), self._blame))
            self._checked = now
        self._acts.append(Act(function, self._placed(args), self._blame))

    def abreast(self, parts: Sequence[Callable[[], None]]) -> None:
        """All of them happen at one moment, so that no two share a place, and none knows what another allocates."""
        self._moment += not self._is_abreast
        outer, was_abreast, each = self._acts, self._is_abreast, []
        hidden: dict[int, _Known] = {}
        for part in parts:
            self._acts, self._is_abreast, count = [], True, len(self._allocated)
            part()
            each.append(self._acts)
            hidden |= {key: self._known.pop(key) for key in self._allocated[count:] if key in self._known}
        for key, known in hidden.items():
            self._known.setdefault(key, known)
        self._acts, self._is_abreast = [*outer, Abreast(each)], was_abreast

    def step(
        self, run: Run, inputs: list[Any], replays: bool, blame: Callable[[BaseException], Exception]
    ) -> list[Array]:
        """Run one step. If its calls cannot be told apart, a replay runs it whole and copies its results into place."""
        count, spared, self._met_stranger, self._blame = len(self._acts), self.spared_calls, False, blame
        with heard_by(self if replays else None):
            outputs = run(inputs)
        if replays and not self._met_stranger and all(self._find(x) or not x.size for x in outputs):
            self.spared_calls += 1
            return outputs
        del self._acts[count:]
        read = {id(_owner(x)) for x in inputs if x is not None}
        for output in {id(_owner(x)): x for x in outputs if x.size}.values():
            # Which part of an input it shows may depend on the data.
            self._is_broken |= id(_owner(output)) in read
            self.allocated(output)
        self.called(functools.partial(_filled, run), (tuple(inputs), tuple(outputs)))
        self.copied_bytes += sum(x.nbytes for x in outputs)
        self.spared_calls = spared
        return outputs

    def tape(self, inputs: Sequence[Array], results: Sequence[Array]) -> Tape | None:
        """`inputs` were declared as allocated before the first step."""
        self._moment += 1
        last = self._placed(tuple(results))
        used = [(known := self._find(x)) is not None and known.buffer in self._spans for x in inputs]
        spans = {buffer: [*span] for buffer, span in self._spans.items()}
        first = [self._placed(x) if is_used else None for x, is_used in zip(inputs, used, strict=True)]
        for view in filter(None, first):
            spans[view.buffer][0] = 0
        self.copied_bytes += sum(x.nbytes for x in results) + sum(
            x.nbytes for x, k in zip(inputs, used, strict=True) if k
        )
        if self._is_broken or self.is_too_early or any(x is None for x in last):
            return None
        return Tape(self._acts, first, last, *_laid_out(spans))


def _laid_out(spans: dict[Buffer, list[int]]) -> tuple[dict[Buffer, int], int]:
    """Each buffer in the lowest gap that is free for as long as it is used, and the size of it all."""
    offsets: dict[Buffer, int] = {}
    taken: list[tuple[int, int, int]] = []
    size = 0
    for buffer, (first, last) in sorted(spans.items(), key=lambda item: item[1][0]):
        taken = [place for place in taken if place[2] >= first]
        # An odd number of lines, so that buffers of one size do not evict each other from the cache.
        offset, length = 0, (-(-buffer.size // LINE) | 1) * LINE
        for start, stop, _ in taken:
            if start - offset >= length:
                break
            offset = stop
        bisect.insort(taken, (offset, offset + length, last))
        offsets[buffer], size = offset, max(size, offset + length)
    return offsets, size

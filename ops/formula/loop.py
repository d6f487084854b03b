"""The one loop that runs formulas over arrays: by NumPy at first, and by compiled code with the same bits later."""

import functools
import math
import operator
import struct
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ops.core.spec import Shape, Spec
from ops.formula.compiling import Slot, slot_of
from ops.formula.evaluator import Block, Evaluator
from ops.formula.lowering import inlined, lowered
from ops.formula.nest import MOST_STASHED, WIDEST
from ops.formula.term import Term, axes_of, inputs_of, ordered, row_terms, stages_of
from ops.formula.tracing import Formula, Tracer, term_of
from ops.formula.walk import LONGEST_STASH, SUM_LANES, Pattern, Walk, tiled, vectors_in_a_row, walk_of
from ops.runtime.acts import copy_of, do, fresh, listener
from ops.runtime.budget import checkpoint
from ops.runtime.cache import BoundedCache
from ops.runtime.layout import allocator, cuts, kept_shape, shared_order
from ops.runtime.threads import share, thread_count
from opserve.dtypes import Array, DType

BLOCK = 32_768
"""The elements that NumPy takes at a time, so that its temporaries stay in the cache."""
# The time to compile grows with the steps, so a formula with more than this many is always run by NumPy.
MOST_STEPS = 4000
_MOST_ARRAYS = 128
_BYTES_PER_STEP = 512
# Each pass over a row recomputes earlier steps, so a formula with more passes than this counts as that much longer.
_FEW_PASSES = 6
# A call of NumPy's loop takes as long to compile as this many steps, and up to 4 KiB of a thread's stack.
_STEPS_PER_CALL = 16
# Effort is counted in steps on one element. Moving an element, and a call of NumPy's loop, cost this many.
_MOVE, _LIBRARY = 6, 150
# The least effort that is worth another thread.
_EFFORT_PER_THREAD = 12_000_000
# A loop with less effort than this keeps the GIL, since getting it back could take longer than the loop.
_BRIEF = 1_000_000
# The most effort between two checks for a timeout.
_EFFORT_PER_PIECE = 250_000_000


class Kernel:
    """Inlined formulas over `inputs` arrays, made ready to run at any size."""

    def __init__(self, results: Sequence[Term], inputs: int) -> None:
        self.results, parameters = lowered(results)
        self.parameters = b"".join(number.tobytes().ljust(8, b"\0") for number in parameters)
        self.evaluator = Evaluator(self.results, inputs, parameters)
        stages = stages_of(ordered(self.results))
        kinds = [term.kind for term in stages]
        self.steps = len(kinds)
        length = self.steps + _STEPS_PER_CALL * kinds.count("library")
        self._length = length * max([_FEW_PASSES, *stages.values()]) // _FEW_PASSES
        self.effort = self.steps + _LIBRARY * kinds.count("library") + _MOVE * (inputs + len(results))
        self._compiles = "opaque" not in kinds and self._length <= MOST_STEPS and inputs + len(results) <= _MOST_ARRAYS
        self._slots: dict[Pattern, Slot] = {}
        self._uncounted = _BYTES_PER_STEP * self.steps

    def uncounted_bytes(self) -> int:
        """The kernel's size on the first call and 0 afterwards, so that programs that share it count it once."""
        size, self._uncounted = self._uncounted, 0
        return size

    def slot(self, pattern: Pattern) -> Slot | None:
        if not self._compiles:
            return None
        if (slot := self._slots.get(pattern)) is None:
            if len(self._slots) > 32:
                self._slots = {}
            slot = self._slots[pattern] = slot_of(self.results, pattern, self._length)
        return slot


class _Route(NamedTuple):
    """How to run a loop on arrays with certain strides. It is cached by those strides."""

    allocators: list[Callable[[], Array]]
    output_strides: list[Shape]
    walk: Walk
    slot: Slot | None
    table: bytes
    whole: bytes


_is_contiguous = operator.attrgetter("flags.c_contiguous")
_SPAN = struct.Struct("2q").pack


def _box(kept: Shape, cut: tuple[slice, ...] = ()) -> bytes:
    """The start and stop along each kept axis."""
    parts = (*cut, *[slice(None)] * (len(kept) - len(cut)))
    bounds = [bound for part, size in zip(parts, kept, strict=True) for bound in part.indices(size)[:2]]
    return struct.pack(f"{len(bounds)}q", *bounds)


class Loop:
    """A kernel at one shape. Its sums and maxima run along `axes`, and an output may be 1 long on those."""

    def __init__(self, kernel: Kernel, shape: Shape, outputs: Sequence[Spec], axes: tuple[int, ...] = ()) -> None:
        self.kernel = kernel
        self._shape = shape
        self._outputs = outputs
        self._axes = axes
        self._size = math.prod(shape)
        self._row = math.prod([shape[axis] for axis in axes])
        # When each lane of a vector holds a different row, NumPy also takes this many rows at a time.
        self._rows_abreast = max(min(WIDEST, 4 * BLOCK // max(self._row, 1)), 1)
        self._effort = self._size * kernel.effort
        self._routes: dict[Hashable, _Route] = {}

    def _threads(self) -> int:
        return max(min(thread_count(), self._effort // _EFFORT_PER_THREAD), 1)

    def scratch_bytes(self) -> int:
        block = min(max(BLOCK, self._rows_abreast * self._row), max(self._size, 1))
        stash = MOST_STASHED * 8 * WIDEST * min(self._row, LONGEST_STASH) if self._axes else 0
        return self._threads() * max(8 * block * (self.kernel.evaluator.most_alive + 4 + len(self._outputs)), stash)

    def checked(self, out: Sequence[Array]) -> Sequence[Array]:
        """Validate a caller's output arrays, since compiled code writes to them without checking."""
        if [(x.dtype, x.shape) for x in out if x.flags.writeable] != list(self._outputs) or len(out) != len(
            self._outputs
        ):
            raise ValueError(f"out must be writeable arrays like {self._outputs}.")
        return out

    def _route(self, key: Hashable, arrays: Sequence[Array], out: Sequence[Array] | None) -> tuple[_Route, list[Array]]:
        order = shared_order([*(out or ()), *arrays], self._shape)
        allocators = [allocator(spec, order) for spec in self._outputs]
        outputs = list(out or [allocate() for allocate in allocators])
        walk = walk_of([*arrays, *outputs], self._shape, order, self._axes)
        strides = [x.strides for x in outputs]
        route = _Route(allocators, strides, walk, self.kernel.slot(walk.pattern), walk.table(), _box(walk.kept))
        if len(self._routes) > 8:
            self._routes = {}
        self._routes[key] = route
        return route, outputs

    def run(
        self, arrays: Sequence[Array], takeovers: Mapping[int, int] | None = None, out: Sequence[Array] | None = None
    ) -> list[Array]:
        """`takeovers` names, for some outputs, an input of the same dtype and shape that may be overwritten."""
        if not self._size:
            outputs = list(out or [fresh(np.empty(x.shape, x.dtype)) for x in self._outputs])
            do(self._of_empty_rows, tuple(arrays), tuple(outputs))
            return outputs
        key = tuple([x.strides for x in ((*arrays, *out) if out else arrays)])
        if (route := self._routes.get(key)) is None:
            route, outputs = self._route(key, arrays, out)
        elif out or takeovers:
            outputs = list(out or route.allocators)  # type: ignore[arg-type]
        else:
            outputs = [allocate() for allocate in route.allocators]
        if takeovers:
            for index, source in takeovers.items():
                if (x := arrays[source]).flags.behaved and x.strides == route.output_strides[index]:
                    outputs[index] = x
            outputs = [x() if callable(x) else x for x in outputs]
        code = route.slot and route.slot.ready()
        if heard := listener.get():
            for output in () if out else outputs:
                if not any(output is x for x in arrays):
                    heard.allocated(output)
            if route.slot and not code:
                route.slot.hurry()
                heard.too_early()
        if code and self._effort < _BRIEF and not heard:
            stash = (_stash(route.walk),) if self._axes else ()
            code.run_briefly((*arrays, *outputs, *stash), route.table, route.whole, self.kernel.parameters)
        elif not code and self._size <= BLOCK and not self._axes and not heard:
            started = time.perf_counter()
            self.kernel.evaluator.run(Block(self._shape), arrays, outputs)
            if route.slot:
                route.slot.charge(time.perf_counter() - started)
        elif (not code or self._effort >= _BRIEF) and (wide := tiled(route.walk)):
            self._run_tiled(route, wide, (*arrays, *outputs), bool(code))
        else:
            self._run_in_pieces(route, (*arrays, *outputs), bool(code))
        return outputs

    def for_any_shape(self, shape: Shape) -> Callable[[Sequence[Array]], list[Array]] | None:
        """A function that runs this loop with any small shape in place of `shape`, or None if that is not possible."""
        if self._shape != shape or self._axes:
            return self.run if not self._shape else None
        kernel, dtypes = self.kernel, [spec.dtype for spec in self._outputs]
        routes: list[tuple[int, _Route]] = []

        def run(arrays: Sequence[Array]) -> list[Array]:
            is_flat = all(map(_is_contiguous, arrays))
            if routes and is_flat:
                lead, route = routes[0]
                if code := route.slot and route.slot.ready():
                    outputs = [np.empty(arrays[lead].shape, dtype) for dtype in dtypes]
                    code.run_briefly((*arrays, *outputs), route.table, _SPAN(0, arrays[lead].size), kernel.parameters)
                    return outputs
            lead = max(range(len(arrays)), key=lambda k: arrays[k].ndim)
            loop = Loop(kernel, arrays[lead].shape, [Spec(dtype, arrays[lead].shape) for dtype in dtypes])
            if is_flat and not routes:
                routes.append((lead, loop._route((), arrays, None)[0]))
            return loop.run(arrays)

        return run

    @np.errstate(all="ignore")
    def _of_empty_rows(self, arrays: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Reduce empty rows, whose sums still have a value. No walk is made, as empty arrays have arbitrary strides."""
        if any(y.size for y in outputs):
            rank = len(self._shape)
            order = sorted(range(rank), key=self._axes.__contains__)
            views = [x[(None,) * (rank - x.ndim) + (...,)].transpose(order) for x in (*arrays, *outputs)]
            block = Block(tuple([self._shape[axis] for axis in order]), len(self._axes), along=True)
            self.kernel.evaluator.run(block, views[: len(arrays)], views[len(arrays) :])

    def _run_tiled(self, route: _Route, wide: Walk, arrays: tuple[Array, ...], is_compiled: bool) -> None:
        (count, length), rows = route.walk.kept, wide.kept[1] // route.walk.kept[1]
        tiles = [
            copy_of(as_strided(x, (rows, length), (0, across))) if across and not down else x
            for x, (down, across) in zip(arrays, wide.strides, strict=True)
        ]
        self._run_in_pieces(
            route._replace(walk=wide, table=wide.table(), whole=_box(wide.kept)), (*tiles,), is_compiled
        )
        if count % rows:
            self._work(route, arrays, [(slice(count - count % rows, count),)])

    def _run_in_pieces(self, route: _Route, arrays: tuple[Array, ...], is_compiled: bool) -> None:
        threads, walk = self._threads(), route.walk
        piece = BLOCK // min(1 + self.kernel.evaluator.most_alive // 16, 4)
        if is_compiled:
            piece = min(
                _EFFORT_PER_PIECE // self.kernel.effort, self._size // (4 * threads) if threads > 1 else self._size
            )
        rows = max(
            piece // max(self._row, 1), 1 if walk.pattern.along else WIDEST if is_compiled else self._rows_abreast
        )
        pieces = [()] if rows >= math.prod(walk.kept) else cuts(walk.kept, rows, keepdims=True)
        work = functools.partial(self._work, route, arrays)
        share(work, pieces, threads) if threads > 1 and len(pieces) > 1 else work(pieces)

    def _work(self, route: _Route, arrays: tuple[Array, ...], pieces: Iterable[tuple[slice, ...]]) -> None:
        walk, slot = route.walk, route.slot
        views, with_stash = None, None
        for cut in pieces:
            checkpoint()
            if code := slot and slot.ready():
                with_stash = with_stash or ((*arrays, _stash(walk)) if self._axes else arrays)
                run = code.run if self._effort >= _BRIEF else code.run_briefly
                do(run, with_stash, route.table, _box(walk.kept, cut) if cut else route.whole, self.kernel.parameters)
                continue
            started = time.perf_counter()
            views = views or tuple(_views(walk, arrays))
            do(self._evaluate, walk, views, cut)
            if slot:
                slot.charge(time.perf_counter() - started)

    @np.errstate(all="ignore")
    def _evaluate(self, walk: Walk, views: Sequence[Array], cut: tuple[slice, ...]) -> None:
        along, rank = walk.pattern.along, len(walk.reduced)
        kept = tuple([len(range(*part.indices(size))) for part, size in zip(cut, walk.kept, strict=False)])
        kept += walk.kept[len(cut) :]
        cut = cut if along else (slice(None),) * rank + cut
        blocks = [
            x[tuple([part if n > 1 else slice(None) for part, n in zip(cut, x.shape, strict=False)])] for x in views
        ]
        block = Block(kept + walk.reduced if along else walk.reduced + kept, rank, along)
        self.kernel.evaluator.run(block, blocks[: -len(self._outputs)], blocks[-len(self._outputs) :])


def scratch_of_rows(size: int, row: int) -> int:
    """An upper bound on the scratch bytes of a short `fused` formula, over `size` elements in rows of this length."""
    stash = MOST_STASHED * 8 * WIDEST * min(row, LONGEST_STASH)
    return thread_count() * max(64 * min(size, max(BLOCK, row, min(WIDEST * row, 4 * BLOCK))), stash)


def _stash(walk: Walk) -> Array:
    lanes = SUM_LANES if walk.pattern.along else WIDEST
    return fresh(np.empty(walk.pattern.stashes * vectors_in_a_row(walk) * MOST_STASHED * lanes))


def _views(walk: Walk, arrays: Sequence[Array]) -> list[Array]:
    """The arrays with the walk's axes, the one that vectors lie along last. A broadcast axis is 1 long."""
    turn = 0 if walk.pattern.along else len(walk.kept)
    sizes = (*walk.kept, *walk.reduced)
    views = []
    for x, strides in zip(arrays, walk.strides, strict=True):
        shape = [size if stride else min(size, 1) for size, stride in zip(sizes, strides, strict=True)]
        views.append(as_strided(x, shape[turn:] + shape[:turn], strides[turn:] + strides[:turn]))
    return views


def reduced_axes(results: Iterable[Term], rank: int) -> tuple[int, ...]:
    """The axes that the formulas' sums and maxima run along, which must be the same for all."""
    found = {tuple(sorted(axis % rank for axis in axes)) for x in ordered(results) for axes in axes_of(x)}
    if len(found) > 1:
        raise ValueError("The sums and maxima of a formula must all run along the same axes.")
    return found.pop() if found else ()


def result_shapes(results: Sequence[Term], shapes: Sequence[Shape], shape: Shape, axes: tuple[int, ...]) -> list[Shape]:
    """For inputs of `shapes` that broadcast to `shape`: a result is 1 long on `axes` if it is so in NumPy."""
    per_row = row_terms(ordered(results), row_inputs(shapes, shape, axes)) if axes else set()
    return [kept_shape(shape, axes) if term in per_row else shape for term in results]


def row_inputs(shapes: Sequence[Shape], shape: Shape, axes: Iterable[int]) -> list[int]:
    """The positions of the inputs that have one value for each row."""
    backwards = [axis - len(shape) for axis in axes]
    return [k for k, own in enumerate(shapes) if all(len(own) < -back or own[back] == 1 for back in backwards)]


_kernels: BoundedCache[tuple[Kernel, list[Term], bool]] = BoundedCache(8 << 20)
_loops: BoundedCache[tuple[Loop, bool]] = BoundedCache(1024)


def fused(expression: Formula) -> Callable[..., Array]:
    """The formula as one loop over whole arrays, for use inside a kernel that is not itself a formula.

    Its arguments are arrays of any strides that broadcast together, such as windows. Keywords are fixed numbers, but
    `out` is where the results go. It may give a tuple, and may sum or take maxima along one set of axes.
    """

    def kernel_of(dtypes: tuple[DType, ...], keywords: Mapping[str, Any]) -> tuple[Kernel, list[Term], bool]:
        key = (expression, dtypes, repr(keywords))
        if (found := _kernels.get(key)) is None:
            returned = expression(*map(Tracer, inputs_of(dtypes)), **keywords)
            several = isinstance(returned, tuple | list)
            results = [inlined(term_of(x)) for x in (returned if several else [returned])]
            found = Kernel(results, len(dtypes)), results, several
            _kernels.put(key, found, 1024 * found[0].steps)
        return found

    @functools.wraps(expression)
    def run(*arrays: Array, out: Array | Sequence[Array] | None = None, **keywords: Any) -> Any:
        key = (expression, *[(x.dtype, x.shape) for x in arrays], repr(keywords) if keywords else "")
        if (found := _loops.get(key)) is None:
            kernel, results, several = kernel_of(tuple([x.dtype for x in arrays]), keywords)
            shapes = [x.shape for x in arrays]
            shape = np.broadcast_shapes(*shapes)
            axes = reduced_axes(results, len(shape))
            specs = list(map(Spec, [x.dtype for x in results], result_shapes(results, shapes, shape, axes)))
            _loops.put(key, found := (Loop(kernel, shape, specs, axes), several), 1)
        loop, several = found
        with np.errstate(all="ignore"):
            outputs = loop.run(
                arrays, out=None if out is None else loop.checked([out] if isinstance(out, np.ndarray) else out)
            )
        return outputs if several else outputs[0]

    return run

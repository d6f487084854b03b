"""How a loop walks its arrays: in their order in memory, with as few axes as will do."""

import math
import struct
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ops.core.spec import Shape
from opserve.dtypes import Array

SUM_LANES = 32
"""A sum along the vector axis keeps this many partial sums on every processor, and then adds them in halves."""
# A shorter row would fill too few lanes of a vector, so each lane takes a different row instead.
_SHORT_ROW = 17
# Rows shorter than _TILED_ROW are joined into tiles of up to _TILE elements, if that gives at least _FEWEST_TILES.
_TILED_ROW, _TILE, _FEWEST_TILES = 64, 2048, 16
LONGEST_STASH = 4096
"""The longest row, in vectors, for which one pass stores values for the next. Longer ones would not stay in cache."""


class Pattern(NamedTuple):
    """All that compiled code knows of a walk. It holds no size."""

    kept: int
    reduced: int
    """The number of axes of each kind."""
    along: bool
    """Whether vectors lie along the last reduced axis, and not the last kept one."""
    steps: tuple[int | None, ...]
    """For each array, the elements from one lane to the next: −1, 0, 1, 2, or None for any other stride."""
    per_row: tuple[bool, ...]
    """For each array, whether it has one value for a whole row."""
    stashes: bool = False
    """Whether a row is short enough for one pass over it to store values for later passes."""
    prefetches: bool = False
    """Whether to ask for memory ahead of time, since the processor cannot guess what comes next."""


class Walk(NamedTuple):
    pattern: Pattern
    kept: Shape
    reduced: Shape
    strides: list[Shape]
    """For each array, in bytes: along the kept axes and then along the reduced ones."""

    def table(self) -> bytes:
        numbers = [*self.reduced, *(stride for strides in self.strides for stride in strides)]
        return struct.pack(f"{len(numbers)}q", *numbers)


def walk_of(arrays: Sequence[Array], shape: Shape, order: Sequence[int], axes: Collection[int]) -> Walk:
    """The walk over `shape` with its axes in `order`, of which `axes` are reduced."""
    rank = len(shape)
    kept: list[tuple[int, list[int]]] = []
    reduced: list[tuple[int, list[int]]] = []
    innermost = kept
    for axis in order:
        if (size := shape[axis]) == 1:
            continue
        back = axis - rank
        strides = [x.strides[back] if x.ndim >= -back and x.shape[back] != 1 else 0 for x in arrays]
        innermost = reduced if axis in axes else kept
        if innermost and innermost[-1][1] == [stride * size for stride in strides]:
            size *= innermost.pop()[0]
        innermost.append((size, strides))
    per_row = tuple([not any(strides[k] for _, strides in reduced) for k in range(len(arrays))]) if axes else ()
    along = innermost is reduced and (not kept or reduced[-1][0] >= min(_SHORT_ROW, kept[-1][0]))
    if not kept:
        kept.append((1, [x.itemsize for x in arrays]))
    if axes and not reduced:
        reduced.append((1, [0] * len(arrays)))
    lane = (reduced if along else kept)[-1][1]
    steps = [{k * x.itemsize: k for k in (-1, 0, 1, 2)}.get(stride) for x, stride in zip(arrays, lane, strict=True)]
    walk = Walk(
        Pattern(len(kept), len(reduced), along, tuple(steps), per_row),
        tuple([size for size, _ in kept]),
        tuple([size for size, _ in reduced]),
        list(zip(*[strides for _, strides in kept + reduced], strict=True)),
    )
    return (
        walk._replace(pattern=walk.pattern._replace(stashes=vectors_in_a_row(walk) <= LONGEST_STASH)) if axes else walk
    )


def tiled(walk: Walk) -> Walk | None:
    """The walk that takes many short rows as one, given a tile in place of each array that repeats a single row.

    It has the same pattern, and leaves out the last rows that fill no tile. None if it would not pay, or cannot be.
    """
    if walk.reduced or len(walk.kept) != 2:
        return None
    count, length = walk.kept
    if length >= _TILED_ROW or count * length < _FEWEST_TILES * _TILE:
        return None
    for (down, across), step in zip(walk.strides, walk.pattern.steps, strict=True):
        if down != across * length and (down or step != 1):
            return None
    rows = _TILE // length // 16 * 16
    strides: list[Shape] = [(down * rows, across) for down, across in walk.strides]
    return walk._replace(kept=(count // rows, rows * length), strides=strides)


def vectors_in_a_row(walk: Walk) -> int:
    if not walk.pattern.along:
        return math.prod(walk.reduced)
    return math.prod(walk.reduced[:-1]) * -(-walk.reduced[-1] // SUM_LANES)

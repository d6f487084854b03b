"""Small elementwise plans for shapes that are new: the same loops serve, and their prices grow in a straight line."""

import math
from collections.abc import Hashable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from ops.core.spec import Shape, Spec
from ops.formula.loop import BLOCK
from ops.graph.graph import Graph
from ops.graph.program import Program
from ops.graph.trace import Given
from ops.graph.wanted import Wanted
from ops.runtime.cache import BoundedCache

Like = TypeVar("Like")

_CACHE_BYTES = 8 << 20
_REMEMBERED_KEYS = 8192


Place = tuple[Hashable, Shape, int]
"""What the plans that differ only in their shape have in common, and one plan's shape and size."""


def place_of(graph: Graph, wanted: Wanted, *groups: Mapping[Any, Given]) -> Place | None:
    """None unless the graph is elementwise, and each tensor has one small shape or is a scalar."""
    if not graph.is_elementwise or wanted.jacobian or wanted.hessian or wanted.stacked or wanted.callers:
        return None
    shape: Shape = ()
    line: list[Hashable] = [graph.identity, wanted]
    for group in groups:
        line.append(len(group))
        for name, x in group.items():
            if not isinstance(x, (np.ndarray, Spec)) or (shape and x.shape and x.shape != shape):
                return None
            shape = shape or x.shape
            line += (name, x.dtype, not x.shape)
    # Past one block, scratch memory stops growing and planning no longer matters.
    return (tuple(line), shape, size) if 1 < (size := math.prod(shape)) <= BLOCK else None


class Line(NamedTuple, Generic[Like]):
    like: Like
    """One of its plans."""
    program: Program
    size: int
    figures: list[tuple[int, int]]
    """Each at that size, with its growth over `span` more elements."""
    span: int
    held: int
    """The bytes that a plan keeps alive."""

    def figures_at(self, size: int) -> list[int]:
        more, span = size - self.size, self.span
        return [figure + growth * more // span for figure, growth in self.figures]


class Lines(Generic[Like]):
    def __init__(self) -> None:
        self._lines: BoundedCache[Line[Like]] = BoundedCache(_CACHE_BYTES)
        self._first: BoundedCache[tuple[int, tuple[int, ...]]] = BoundedCache(_CACHE_BYTES)
        self._seen: set[int] = set()
        self.get = self._lines.get

    def learn(self, place: Place, like: Like, program: Program, figures: tuple[int, ...], held: int) -> None:
        """Plans of two sizes make a line."""
        line, shape, new_size = place
        size, earlier = self._first.get(line) or (new_size, figures)
        if size == new_size:
            self._first.put(line, (size, figures), held)
        elif general := program.for_any_shape(shape):
            growing = [(then, now - then) for now, then in zip(figures, earlier, strict=True)]
            self._lines.put(line, Line(like, general, size, growing, new_size - size, held), held)

    def has_seen(self, key: Hashable) -> bool:
        """Whether this plan was asked for lately. Keeping every one would cost more than making it."""
        if (code := hash(key)) in self._seen:
            return True
        if len(self._seen) >= _REMEMBERED_KEYS:
            self._seen = set()
        self._seen.add(code)
        return False

"""Stacks of matrix products, arranged so that a shared matrix meets the whole stack in one call of BLAS."""

import math
from typing import NamedTuple

from ops import I, Lazy, Node, Shape
from ops.core.batching import Lane, Stack, broadcast_lane
from ops.core.gradient import reshaped

# With fewer columns than this, one product for each of a stack would spend its time on reading the shared matrix.
_THIN = 64


class Matrices(NamedTuple):
    """An operand of rank 2 or more. `stack` is its extra first axis, or empty if it is shared."""

    term: Lazy
    stack: Shape
    shape: Shape

    @classmethod
    def of(cls, call: Stack, position: int, shape: Shape) -> "Matrices":
        """An input, read in this shape."""
        stack = (call.count,) * call.stacked[position]
        same = shape == call.inputs[position].shape
        return cls(I(position) if same else reshaped(I(position), stack + shape), stack, shape)

    def transposed(self, swap: bool = True) -> "Matrices":
        if not swap:
            return self
        *batch, rows, columns = range(len(self.stack + self.shape))
        term = Node("Transpose", self.term, perm=[*batch, columns, rows])
        return Matrices(term, self.stack, (*self.shape[:-2], self.shape[-1], self.shape[-2]))

    def whole(self, count: int) -> Lazy:
        return self.term if self.stack else Node("Expand", self.term, (count, *self.shape))

    def padded(self, rank: int) -> Lazy:
        """With the stack's axis ahead of `rank` others."""
        if not self.stack or len(self.shape) == rank:
            return self.term
        return reshaped(self.term, self.stack + (1,) * (rank - len(self.shape)) + self.shape)


def stacked_product(a: Matrices, b: Matrices) -> Lazy:
    rank = max(len(a.shape), len(b.shape))
    if not a.stack and math.prod(a.shape[:-2]) == 1 and b.shape[-1] < _THIN:
        swapped = b.transposed().padded(rank) @ a.transposed().term
        return Node("Transpose", swapped, perm=[*range(rank - 1), rank, rank - 1])
    return a.padded(rank) @ b.padded(rank)


def product_lanes(a: Shape, b: Shape, result: Shape) -> list[Lane]:
    """The axes before the matrices, the rows of A and the columns of B."""
    batch = result[: len(result) - (len(a) > 1) - (len(b) > 1)]
    lanes = [Lane(broadcast_lane(axis, [a[:-2], b[:-2]], batch), [axis]) for axis in range(len(batch))]
    if len(a) > 1:
        lanes.append(Lane([len(a) - 2, None], [len(batch)]))
    if len(b) > 1:
        lanes.append(Lane([None, len(b) - 1], [len(result) - 1]))
    return lanes

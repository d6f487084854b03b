"""Interpolation as a sparse matrix product. Each point is a weighted sum of a few rows of a table of cells.

The three ops are each other's gradients. They take a table [N, rows, C], indices and weights [N, taps, points], and
values [N, points, C]. An index past the end reads the last row, which `cells_of` makes zeros.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ops import GO, Array, DType, Expression, I, Lazy, Node, Shape, Spec, checkpoint, folding
from ops.core.declare import unlisted
from ops.core.gradient import reshaped
from ops.core.schema import Op
from opserve.dtypes import INT32, INT64

Mode = Literal["linear", "nearest", "cubic"]

_BLOCK = 1 << 16


def _rows(indices: Array, count: int) -> Array:
    """Positions in the tables laid end to end. SciPy checks none, so they are clipped."""
    rows: Array = np.clip(indices, 0, count - 1, dtype=INT64)
    rows += (np.arange(len(rows)) * count)[:, None, None]
    return rows


def _matrix(indices: Array, weights: Array, count: int) -> Any:
    from scipy.sparse import csr_array  # Here, since SciPy is slow to load.

    batch, taps, points = indices.shape
    entries = [x.swapaxes(1, 2).ravel() for x in (weights, _rows(indices, count))]
    return csr_array((*entries, np.arange(batch * points + 1) * taps), (batch * points, batch * count))


def _blend(table: Array, indices: Array, weights: Array) -> Array:
    batch, count, channels = table.shape
    values: Array = _matrix(indices, weights, count) @ table.reshape(-1, channels)
    return values.reshape(batch, -1, channels)


def _spread(values: Array, indices: Array, weights: Array, *, count: int) -> Array:
    batch, _, channels = values.shape
    table: Array = _matrix(indices, weights, count).T @ values.reshape(-1, channels)
    return table.reshape(batch, count, channels)


def _match(table: Array, indices: Array, values: Array) -> Array:
    batch, count, channels = table.shape
    rows = _rows(indices, count).swapaxes(0, 1).reshape(indices.shape[1], -1)
    cells, flat = table.reshape(batch * count, channels), values.reshape(rows.shape[1], channels)
    products, step = np.empty(rows.shape, table.dtype), max(_BLOCK // max(len(rows) * channels, 1), 1)
    for start in range(0, len(flat), step):
        checkpoint()
        part = slice(start, start + step)
        products[:, part] = np.einsum("kpc,pc->kp", cells.take(rows[:, part], 0), flat[part])
    return products.reshape(len(rows), batch, -1).swapaxes(0, 1)


_OPTIONS: dict[str, Any] = {
    "bilinear": (0, 2),
    "batch": folding("A", "indices", "B"),
    "flops": lambda a, indices, b: 2 * indices.size * a.shape[2],
    "work": lambda a, indices, b: indices.size * (600 + 50 * a.shape[2]),
    "scratch": lambda a, indices, b: (
        48 * indices.size + a.nbytes + b.nbytes + 16 * max(_BLOCK, indices.shape[1] * a.shape[2])
    ),
}
_SIGNATURE = "(A, indices: Tind, B) -> Y"


def _spread_shape(values: Spec, indices: Spec, weights: Spec, *, count: int) -> Shape:
    return (values.shape[0], count, values.shape[2])


BLEND = unlisted(
    f"Blend{_SIGNATURE}",
    _blend,
    shape=lambda table, indices, weights: (table.shape[0], indices.shape[2], table.shape[2]),
    gradient=lambda call: [
        Node(_SPREAD, GO(0), I(1), I(2), count=call.inputs[0].shape[1]),
        None,
        Node(_MATCH, I(0), I(1), GO(0)),
    ],
    **_OPTIONS,
)
_SPREAD: Op = unlisted(
    f"Spread{_SIGNATURE}",
    _spread,
    shape=_spread_shape,
    gradient=lambda call: [Node(BLEND, GO(0), I(1), I(2)), None, Node(_MATCH, GO(0), I(1), I(0))],
    **_OPTIONS,
)
_MATCH: Op = unlisted(
    f"Match{_SIGNATURE}",
    _match,
    shape=lambda table, indices, values: indices.shape,
    gradient=lambda call: [
        Node(_SPREAD, I(2), I(1), GO(0), count=call.inputs[0].shape[1]),
        None,
        Node(BLEND, I(0), I(1), GO(0)),
    ],
    **_OPTIONS,
)


def transposed(x: Expression, *perm: int) -> Lazy:
    return Node("Transpose", x, perm=perm)


def counting(count: int, dtype: DType) -> Lazy:
    """0 to count − 1. As a node, it is priced before it takes any memory."""
    return Node("Cast", Node("Range", np.array(0), count, 1), to=dtype)


def cells_of(images: Lazy, shape: Shape) -> Lazy:
    """Images [N, C, *sizes] as a table [N, cells + 1, C], whose last row is zeros."""
    planes = reshaped(images, (*shape[:2], math.prod(shape[2:])))
    # Padded first, since planes that lie a power of 2 apart evict each other from the cache while they are transposed.
    return transposed(Node("Pad", planes, [0, 0, 0, 0, 0, 1]), 0, 2, 1)


def with_zero_row(table: Lazy) -> Lazy:
    return Node("Pad", table, [0, 0, 0, 0, 1, 0])


class Taps(NamedTuple):
    """The cells along one axis that each point reads, and their weights: both [N, width, points]."""

    cells: Lazy
    """Whole numbers, as floats. Those outside the axis read 0."""
    weights: Lazy
    width: int


# Each tap's offset from the cell below a point, and its weight as a polynomial in the distance from that cell.
# The cubic is Keys's, with a = −¾.
_KERNELS = {
    "linear": ([0, 1], [[-1, 1], [1, 0]]),
    "cubic": ([-1, 0, 1, 2], [[-0.75, 1.25, -1.25, 0.75], [1.5, -2.25, 1.5, -0.75], [-0.75, 0, 0.75, 0], [0, 1, 0, 0]]),
}


def taps_around(coordinates: Lazy, mode: Mode, dtype: DType) -> Taps:
    """For coordinates [N, 1, points], counted in cells."""
    if mode == "nearest":
        return Taps(Node("Round", coordinates), Node("Cast", Node("Equal", coordinates, coordinates), to=dtype), 1)
    offsets, polynomial = (np.array(numbers, dtype)[..., None] for numbers in _KERNELS[mode])
    below = Node("Floor", coordinates)
    distance = coordinates - below
    weights = distance * polynomial[0] + polynomial[1]
    for coefficients in polynomial[2:]:
        weights = weights * distance + coefficients
    return Taps(below + offsets, weights, len(offsets))


def combined(axes: Sequence[Taps], sizes: Shape, batch: int, points: int, beyond: int = 0) -> tuple[Lazy, Lazy]:
    """Indices and weights for every choice of one tap on each axis. An index outside is the table's end or more."""
    end = max(math.prod(sizes), beyond)
    dtype = INT32 if (len(sizes) + 2) * end < 2**31 else INT64
    indices, weights = [], []
    for position, (taps, size) in enumerate(zip(axes, sizes, strict=True)):
        own = (batch, *[taps.width if other == position else 1 for other in range(len(axes))], points)
        offsets = Node("Cast", taps.cells, to=dtype) * math.prod(sizes[position + 1 :])
        indices.append(reshaped(Node("Where", (taps.cells >= 0) & (taps.cells < size), offsets, end), own))
        weights.append(reshaped(taps.weights, own))
    shape = (batch, math.prod(taps.width for taps in axes), points)
    return (
        reshaped(functools.reduce(operator.add, indices), shape),
        reshaped(functools.reduce(operator.mul, weights), shape),
    )

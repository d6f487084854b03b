"""The distinct elements or slices of a tensor."""

import numpy as np

from ops import Array, Draw, Expression, I, Node, Sample, Shape, composite
from ops.core.gradient import reshaped
from ops.core.spec import checked_axis
from ops.library.shape.arguments import with_size
from ops.runtime.budget import claim_unplanned
from opserve.dtypes import ALL, widened


def _groups(x: Array, axis: int | None, ascending: bool) -> list[Array]:
    """Where each distinct slice first occurs, which of them each slice is, and how often each occurs."""
    claim_unplanned(80 * x.size, 10_000 * x.size)
    x = x.astype(widened(x.dtype), copy=False)
    if axis is not None:
        count = x.shape[checked_axis(axis, x.ndim)]
        # Slices are compared by the ranks of their elements, as bytes. So NaN equals NaN, and −0 equals 0.
        ranks = np.unique(np.moveaxis(x, axis, 0).ravel(), return_inverse=True)[1].astype(">u8")
        x = ranks.view(f"V{ranks.nbytes // count}") if ranks.size else np.zeros(count)
    _, first, inverse, counts = np.unique(x.ravel(), return_index=True, return_inverse=True, return_counts=True)
    if ascending:
        return [first, inverse, counts]
    order = np.argsort(first)
    return [first[order], np.argsort(order)[inverse], counts[order]]


def _shapes(x: Array, *, axis: int | None, sorted: bool) -> list[Shape]:
    first, inverse, counts = _groups(x, axis, True)
    values = first.shape if axis is None else with_size(x.shape, axis % x.ndim, len(first))
    return [values, first.shape, inverse.shape, counts.shape]


def _samples(draw: Draw) -> Sample:
    shape = draw.shape(1, 2)
    x = draw.choice(draw.integers(shape, 0, 2), draw.floats(shape))
    return Sample(x, axis=draw.choice(None, draw.axis(x.ndim)), sorted=draw.flag(), output_count=draw.integer(1, 4))


@composite(
    "Unique(X: T1) -> Y: T1, indices?: int64, inverse_indices?: int64, counts?: int64",
    types={"T1": ALL},
    breaks_ties=True,
    onnx=True,
    moves_data=True,
    shape=_shapes,
    decides_shape=["X"],
    example=Sample([2.0, 1.0, 2.0, 3.0], output_count=4),
    samples=_samples,
)
def unique(x: Array, *, axis: int | None = None, sorted: bool = True) -> list[Expression]:
    """The distinct elements, or the distinct slices along an axis. The first of each gets its gradient.

    Y: Each of them once. All NaNs count as one, and sort last.
    indices: Where each first occurs in X.
    inverse_indices: For each element or slice of X, where it is in Y.
    counts: How often each occurs.
    axis: The axis whose slices are compared. By default X is flattened.
    sorted: Whether Y ascends. Otherwise it is in the order of first occurrence.
    """
    first, inverse, counts = _groups(x, axis, sorted)
    values = Node("Gather", reshaped(I(0), (x.size,)) if axis is None else I(0), first, axis=axis or 0)
    return [values, first, inverse, counts]

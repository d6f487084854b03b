"""Every kind of index brought to one form: positions along the middle axis of a tensor seen with three."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ops import Array, Shape, Spec, Values, checkpoint, require
from ops.core.spec import checked_axis
from ops.formula import fused
from ops.library.shape.arguments import with_size

# Groups of repeated positions are handled about this many elements at a time, to stay in the cache.
_BATCH = 65_536
# Indices of single elements are taken about this many at a time.
_SLAB = 262_144


class Places(NamedTuple):
    grid: tuple[int, int, int]
    """The shape under which the indexed tensor is seen."""
    positions: Array
    """A vector of checked positions, counted from the front."""

    def picked(self, data: Array, out: Array | None = None) -> Array:
        # The positions are in range, and only in its default mode does `take` write through a buffer.
        return data.reshape(self.grid).take(self.positions, 1, None if out is None else self.aligned(out), "wrap")

    def aligned(self, values: Array) -> Array:
        """A tensor that has a value for each picked element, with the same three axes."""
        return values.reshape(self.grid[0], len(self.positions), self.grid[2])

    def groups(self) -> Iterator[tuple[Array, Array]]:
        """Batches of distinct positions that occur equally often, and in columns where each of them occurs.

        n positions have at most √(2n) different counts, so the batches are few whatever the indices.
        """
        if not self.positions.size:
            return
        # NumPy sorts 16-bit keys by their digits, in linear time.
        is_short = self.grid[1] <= 1 << 16
        order = np.argsort(self.positions.astype(np.uint16), kind="stable") if is_short else np.argsort(self.positions)
        starts, counts = _runs(self.positions[order])
        by_count = np.argsort(counts)
        starts, counts = starts[by_count], counts[by_count]
        for first, length in zip(*_runs(counts), strict=True):
            count = int(counts[first])
            step = max(_BATCH // (count * self.grid[0] * self.grid[2]), 1)
            for offset in range(first, first + length, step):
                checkpoint()
                members = order[starts[offset : min(offset + step, first + length)] + np.arange(count)[:, None]]
                yield self.positions[members[0]], members


def _runs(ordered: Array) -> tuple[Array, Array]:
    """The start and length of each run of equal values."""
    edges = np.flatnonzero(np.concatenate(([True], ordered[1:] != ordered[:-1], [True])))
    return edges[:-1], edges[1:] - edges[:-1]


def _require_in_range(condition: object, size: int) -> None:
    accepted = f"indices from {-size} to {size - 1}" if size else "an axis that is not empty"
    require(condition, "indices", f"needs {accepted}, but an index is out of range.", "index_out_of_range")


def checked_indices(indices: Array, size: int) -> Array:
    """Indices along an axis of `size`, as int64 and counted from the front."""
    indices = indices.astype(np.int64, copy=False)
    # Seen as unsigned, a negative index is huge, so one pass clears the usual case.
    if not indices.size or indices.view(np.uint64).max() < size:
        return indices
    _require_in_range(indices.min() >= -size and indices.max() < size, size)
    return np.asarray(indices + size * (indices < 0))


def slices_shape(shape: Shape, indices: Spec, axis: int) -> Shape:
    """The shape of what Gather's indices pick."""
    axis = checked_axis(axis, len(shape))
    _require_in_range(shape[axis] or not indices.size, 0)
    return with_size(shape, axis, *indices.shape)


def slice_places(shape: Shape, indices: Array, axis: int) -> Places:
    axis %= len(shape)
    grid = (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))
    return Places(grid, checked_indices(indices, shape[axis]).ravel())


def elements_shape(shape: Shape, indices: Spec, axis: int) -> Shape:
    """The shape of what the indices of GatherElements or ScatterElements pick."""
    axis = checked_axis(axis, len(shape))
    require(
        indices.ndim == len(shape) and all(indices.shape[k] <= size for k, size in enumerate(shape) if k != axis),
        "indices",
        f"needs indices to have the rank of the data and, but for axis {axis}, to fit within its shape {list(shape)}. "
        f"It has the shape {list(indices.shape)}.",
    )
    _require_in_range(shape[axis] or not indices.size, 0)
    return indices.shape


def _is_one_for_each_row(indices: Array) -> bool:
    """Graph networks expand one index over all the features of a node. Whole rows move several times faster."""
    first = indices[(slice(None), *[slice(1)] * (indices.ndim - 1))]
    return not any(indices.strides[1:]) or bool((indices[0] == first[0]).all() and (indices == first).all())


@fused
def _flat_positions(indices: Values, offsets: Values, size: Values, stride: Values) -> tuple[Values, Values]:
    """For a slab, and along its last axis the largest index from the front, where a negative one counts as huge."""
    indices = indices.astype(np.int64)
    indices = np.where(indices < 0, indices + size, indices)
    return indices * stride + offsets, np.max(indices.view(np.uint64), -1, keepdims=True)


def element_places(shape: Shape, indices: Array, axis: int) -> Iterator[tuple[slice, Places]]:
    """The places within slabs of the first axis, which are cut alike from the data and the indices to fit the cache."""
    if not indices.size:
        return
    axis %= len(shape)
    stride = math.prod(shape[axis + 1 :])
    if axis == 0 and stride > 1 and indices.shape[1:] == shape[1:] and _is_one_for_each_row(indices):
        yield slice(None), slice_places(shape, indices.reshape(len(indices), -1)[:, 0], 0)
        return
    step = min(max(_SLAB // indices[0].size, 1), len(indices)) if axis else len(indices)
    offsets = np.zeros((), np.int64)
    for k, size in enumerate((step, *indices.shape[1:])):
        offsets = offsets[..., None] + np.arange(1 if k == axis else size) * math.prod(shape[k + 1 :])
    limits = np.array(shape[axis]), np.array(stride)
    for start in range(0, len(indices), step):
        checkpoint()
        rows = slice(start, min(start + step, len(indices))) if axis else slice(None)
        positions, largest = _flat_positions(slab := indices[rows], offsets[: len(slab)], *limits)
        _require_in_range(largest.max() < shape[axis], shape[axis])
        size = (len(positions) if axis else shape[0]) * math.prod(shape[1:])
        yield rows, Places((1, size, 1), positions.ravel())


def tuples_shape(shape: Shape, indices: Spec, batch_dims: int = 0, shortest: int = 1) -> Shape:
    """The shape of what the indices of GatherND or ScatterND pick."""
    require(shape, "data", "needs data to have at least one axis.")
    require(indices.shape, "indices", "needs indices to have at least one axis.")
    most = min(len(shape), indices.ndim) - 1
    require(0 <= batch_dims <= most, "batch_dims", f"needs batch_dims to be from 0 to {most}.")
    batches, length = shape[:batch_dims], indices.shape[-1]
    require(
        indices.shape[:batch_dims] == batches,
        "indices",
        f"needs indices to start with the batch axes {list(batches)}, but it has the shape {list(indices.shape)}.",
    )
    require(
        shortest <= length <= len(shape) - batch_dims,
        "indices",
        f"needs the last axis of indices to have a size from {shortest} to {len(shape) - batch_dims}, not {length}.",
    )
    _require_in_range(all(shape[batch_dims : batch_dims + length]) or not indices.size, 0)
    return indices.shape[:-1] + shape[batch_dims + length :]


def check_tuples(shape: Shape, indices: Array, batch_dims: int = 0) -> None:
    for component, size in enumerate(shape[batch_dims : batch_dims + indices.shape[-1]]):
        checked_indices(indices[..., component], size)


def tuple_places(shape: Shape, indices: Array, batch_dims: int = 0) -> Places:
    end = batch_dims + indices.shape[-1]
    positions = np.empty(indices.shape[:-1], np.int64)
    if positions.size:
        by_batch = positions.reshape(math.prod(shape[:batch_dims]), -1)
        by_batch[...] = np.arange(len(by_batch))[:, None]
    for component, size in enumerate(shape[batch_dims:end]):
        positions *= size
        positions += checked_indices(indices[..., component], size)
    return Places((1, math.prod(shape[:end]), math.prod(shape[end:])), positions.ravel())


def _entries(indices: Spec) -> int:
    """Tuples of no indices still address something, so they count as one each."""
    return max(indices.size, math.prod(indices.shape[:-1]))


def scatter_work(indices: Spec, values: Spec) -> int:
    """A sort of the indices, and a write to a random place for each value."""
    return 10_000 * _entries(indices) + 1000 * values.size


def scatter_scratch(size: int, indices: Spec, values: Spec) -> int:
    """The arrays of a sort, and wide copies of the values and of the `size` elements that they go to."""
    return 96 * _entries(indices) + 32 * values.size + 32 * size

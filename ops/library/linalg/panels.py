"""Products with a model's weights, which are cut once into the panels that BLAS would otherwise copy on every call."""

import math
from collections.abc import Callable

import numpy as np

from ops import Array, Tensor
from ops.core.methods import Packer
from ops.library.linalg.multiplying import TILE_ROWS, for_blas, multiply
from ops.runtime import blas
from ops.runtime.acts import do, fresh, reshape
from ops.runtime.layout import empty, zeros
from ops.runtime.parallel import even_slices, for_each, threads_for
from opserve.dtypes import FLOAT32

_WIDTH = 64
# The terms of a panel are added one after another, and a panel this deep stays in the cache.
_DEEPEST = 768
# With more rows than this, the time that BLAS takes to pack no longer shows.
_MOST_ROWS = 600
_ROWS_PER_THREAD = 48
_FEWEST_WEIGHTS = 1 << 15


def _panels(w: Array, transposed: bool) -> Array:
    """As (panel, row, column of the panel), starting on a cache line. The last panel is filled up with zeros."""
    w = w.T if transposed else w
    depth, count = len(w), -(-w.shape[1] // _WIDTH)
    panels = zeros((count, depth, _WIDTH), FLOAT32)
    for index, panel in enumerate(panels):
        columns = w[:, index * _WIDTH : (index + 1) * _WIDTH]
        panel[:, : columns.shape[1]] = columns
    return panels


def _fill(out: Array, a: Array, panels: Array) -> None:
    """`out` is (panel, row, column of the panel). BLAS reads each product in place, as it is small."""
    rows, depth = a.shape
    height = blas.UNPACKED // (depth * _WIDTH * TILE_ROWS) * TILE_ROWS
    if whole := rows - rows % height:
        blocks = out[:, :whole].reshape(len(out), -1, height, out.shape[2])
        do(np.matmul, a[:whole].reshape(-1, height, depth), panels[:, None], blocks)
    if whole < rows:
        do(np.matmul, a[whole:], panels, out[:, whole:])


def _product(a: Array, panels: Array, columns: int, depths: list[slice], threads: int) -> Array:
    whole, out = columns // _WIDTH, empty((len(a), columns), FLOAT32)

    def fill(rows: slice, some: slice) -> None:
        width, left = min(_WIDTH, columns - some.start * _WIDTH), a[rows]
        target = out[rows, some.start * _WIDTH : some.stop * _WIDTH].reshape(len(left), -1, width).swapaxes(0, 1)
        _fill(target, left[:, depths[0]], panels[some, depths[0], :width])
        for part in depths[1:]:
            _fill(more := fresh(np.empty_like(target)), left[:, part], panels[some, part, :width])
            do(np.add, target, more, target)

    def fill_share(share: tuple[slice, slice]) -> None:
        fill(*share)
        if share[1].stop == whole < len(panels):
            fill(share[0], slice(whole, whole + 1))

    # A thread that keeps its rows from layer to layer finds them in its own cache.
    if len(a) >= _ROWS_PER_THREAD * threads:
        shares = [(rows, slice(0, whole)) for rows in even_slices(len(a), threads, TILE_ROWS)]
    else:
        shares = [(slice(None), some) for some in even_slices(whole, threads)]
    fill_share(shares[0]) if len(shares) == 1 else for_each(fill_share, shares, threads)
    return out


def by_panels(a: Tensor, w: Tensor, packer: Packer | None, transposed: bool) -> Callable[[Array, Array], Array] | None:
    """`a @ w`, or `a @ w.T`, for a stored matrix `w`. None where panels would not pay."""
    if packer is None or w.ndim != 2 or w.dtype != FLOAT32 or w.size < _FEWEST_WEIGHTS or not blas.skips_packing():
        return None
    depth, columns = w.shape[::-1] if transposed else w.shape
    if not 1 < (rows := math.prod(a.shape[:-1])) <= _MOST_ROWS or columns < _WIDTH:
        return None
    depths, shape = even_slices(depth, -(-depth // _DEEPEST)), (*a.shape[:-1], columns)
    work = (2 * rows + 32) * w.size

    def product(a: Array, w: Array) -> Array:
        if (panels := packer.if_there_is_room(_panels, w, transposed)) is None:
            return multiply(a, w.T if transposed else w)
        return _product(for_blas(reshape(a, rows, depth)), panels, columns, depths, threads_for(work)).reshape(shape)

    return product

"""Matrix products arranged so that BLAS does them in as few calls as it can, and what they cost."""

import math

import numpy as np

from ops import Array, DType, Shape, Spec
from ops.formula import fused
from ops.runtime import blas
from ops.runtime.acts import assign, contiguous, copy_of, do, made, reshape
from ops.runtime.layout import empty
from ops.runtime.parallel import even_slices, for_each, threads_for
from opserve.dtypes import FLOAT64, FLOATS

_WORK_PER_MATRIX = 16_384
# A thin product waits for memory, and a broadcast matrix is read again for each partner.
_WORK_PER_READ = 32
# NumPy multiplies integer matrices in a plain loop.
_INTEGER_SLOWDOWN = 128
_FEW_ROWS = _NARROW = 64
# A block's terms are added one after another, so a longer sum would round more than BLAS's packed product does.
_LONGEST_SUM = 640
# An operand of this many elements stays in the cache while the rows of the other pass, this many at a time.
_SMALL_OPERAND = _NARROW * _LONGEST_SUM
TILE_ROWS = 6

_outer = fused(np.multiply)


def product_work(dtype: DType, batch: int, rows: int, depth: int, columns: int) -> int:
    slowdown = _INTEGER_SLOWDOWN if dtype not in FLOATS else 2 if dtype == FLOAT64 else 1
    arithmetic = 2 * rows * depth * columns * slowdown
    return batch * (arithmetic + _WORK_PER_READ * depth * (rows + columns) + _WORK_PER_MATRIX)


def product_scratch(a: Spec, b: Spec) -> int:
    """A copy of each operand for BLAS, and the partial results of a product in blocks."""
    return 3 * (a.nbytes + b.nbytes) // 2


def for_blas(matrices: Array) -> Array:
    """The matrices in a layout that BLAS reads. Transposed and padded ones are that already."""
    if matrices.flags.forc and matrices.flags.aligned:
        return matrices
    steps = [stride for stride, size in zip(matrices.strides[-2:], matrices.shape[-2:], strict=True) if size > 1]
    return matrices if matrices.flags.aligned and min(steps, default=0) == matrices.itemsize else copy_of(matrices)


def multiply(a: Array, b: Array) -> Array:
    """`a @ b` for operands of rank 2 or more."""
    if a.shape[-1] == 1:
        return _outer(a, b)
    if a.ndim > 2 and math.prod(b.shape[:-2]) == 1:
        stacked = multiply(reshape(a, math.prod(a.shape[:-1]), a.shape[-1]), b.reshape(b.shape[-2:]))
        return stacked.reshape((1,) * (b.ndim - a.ndim) + a.shape[:-1] + b.shape[-1:])
    if a.dtype.kind != "f":
        # NumPy's own loop runs along the rows of `a` and the columns of `b`.
        return np.asarray(np.ascontiguousarray(a) @ np.ascontiguousarray(b.mT).mT)
    a, b = for_blas(a), for_blas(b)
    if a.size * b.size <= blas.UNPACKED:
        return made(np.matmul, a, b)
    if a.ndim > 2 and a.shape[-2] <= _NARROW < b.shape[-1] // 2 and a.strides[-2] == a.itemsize < b.strides[-2]:
        return multiply(b.mT, a.mT).mT  # The small operand goes last. This is the gradient of attention's keys.
    batch = a.shape[:-2] if a.shape[:-2] == b.shape[:-2] else np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    multiply_into(out := empty((*batch, a.shape[-2], b.shape[-1]), a.dtype), a, b)
    return out


def multiply_into(out: Array, a: Array, b: Array) -> None:
    """`out[...] = a @ b` for floats, on as many threads as pay."""
    *batch, rows, columns = out.shape
    count = math.prod(batch)
    if count == 1 and batch:
        out, a, b = (x[(0,) * (x.ndim - 2)] for x in (out, a, b))
    threads = threads_for(product_work(out.dtype, count, rows, a.shape[-1], columns))
    if threads == 1:
        _on_one_thread(out, a, b)
    elif count > 1:
        axis = batch.index(max(batch))
        arrays = [x.swapaxes(0, axis) for x in (out, *(np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b)))]
        for_each(lambda at: _on_one_thread(*[x[at] for x in arrays]), even_slices(batch[axis], threads), threads)
    elif rows > max(columns, _FEW_ROWS * threads):
        for_each(lambda at: _on_one_thread(out[at], a[at], b), even_slices(rows, threads, 16), threads)
    else:
        unit, _ = _blocking(b)
        for_each(lambda at: _on_one_thread(out[:, at], a, b[:, at]), even_slices(columns, threads, unit), threads)


def _on_one_thread(out: Array, a: Array, b: Array) -> None:
    """Where BLAS would spend long on packing a large operand, this cuts it into blocks that BLAS reads in place."""
    rows, (depth, columns) = a.shape[-2], b.shape[-2:]
    if rows * depth * columns > blas.UNPACKED and out.strides[-1] == out.itemsize and blas.skips_packing():
        width, few_rows = _blocking(b)
        if out.ndim == 2 and 1 < rows <= min(few_rows, depth // 4, columns // 2) and columns >= width:
            whole = columns - columns % width
            _in_blocks(out[:, :whole], a, b[:, :whole], width)
            out, b = out[:, whole:], b[:, whole:]
        elif columns > 1 and depth <= _LONGEST_SUM and depth * columns <= _most_unpacked(b):
            height = blas.UNPACKED // (depth * columns * TILE_ROWS) * TILE_ROWS
            whole, b = rows - rows % height, contiguous(b)
            blocks, target = (x[..., :whole, :].reshape(*x.shape[:-2], -1, height, x.shape[-1]) for x in (a, out))
            do(np.matmul, blocks, b[..., None, :, :], target)
            out, a = out[..., whole:, :], a[..., whole:, :]
    if out.size:
        do(np.matmul, a, b, out)


def _most_unpacked(b: Array) -> int:
    """Packing one wide matrix pays early, since all the rows then share it."""
    return _SMALL_OPERAND if b.ndim > 2 or b.shape[-1] <= _NARROW else _SMALL_OPERAND // 4


def _blocking(b: Array) -> tuple[int, int]:
    """By how `b` lies: a width of whole OpenBLAS tiles, and the most rows of `a` for which blocks are faster."""
    return (64, _FEW_ROWS // 2) if b.strides[1] == b.itemsize else (24, _FEW_ROWS)


def _in_blocks(out: Array, a: Array, b: Array, width: int) -> None:
    """A few rows times blocks of `width` columns."""
    blocks, target = (x.reshape(len(x), -1, width).swapaxes(0, 1) for x in (b, out))
    first, *others = even_slices(len(b), -(-len(b) // min(blas.UNPACKED // (len(a) * width), _LONGEST_SUM)))
    if b.strides[1] == b.itemsize:
        do(np.matmul, a[:, first], blocks[:, first], target)
        for part in others:
            do(np.add, target, made(np.matmul, a[:, part], blocks[:, part]), target)
        return
    # The transposed product reads the blocks along their rows.
    blocks, columns = blocks.mT, copy_of(a.T)
    total = made(np.matmul, blocks[..., first], columns[first])
    for part in others:
        do(np.add, total, made(np.matmul, blocks[..., part], columns[part]), total)
    assign(target, total.mT)


def multiply_into_shape(a: Array, b: Array, shape: Shape) -> Array:
    """`a @ b` summed over the batch axes that `shape` lacks, along which both operands are whole.

    Those axes join the contraction, so the product is never held at its full size.
    """
    if a.shape[:-2] == shape[:-2] and b.shape[:-2] in ((), shape[:-2]):
        return multiply(a, b)
    rank = max(a.ndim, b.ndim)
    a, b = (x.reshape((1,) * (rank - x.ndim) + x.shape) for x in (a, b))
    padded = (1,) * (rank - len(shape)) + shape
    summed = [axis for axis in range(rank - 2) if padded[axis] == 1 and a.shape[axis] != 1]
    if summed:
        kept = [axis for axis in range(rank - 2) if axis not in summed]
        depth = math.prod(a.shape[axis] for axis in summed) * a.shape[-1]
        a = reshape(a.transpose(*kept, -2, *summed, -1), *[a.shape[axis] for axis in kept], a.shape[-2], depth)
        b = reshape(b.transpose(*kept, *summed, -2, -1), *[b.shape[axis] for axis in kept], depth, b.shape[-1])
    return multiply(a, b).reshape(shape)

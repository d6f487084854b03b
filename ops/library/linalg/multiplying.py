"""Matrix products arranged so that BLAS does them in as few calls as it can, and what they cost."""

import math

import numpy as np

from ops import Array, DType, Shape
from ops.sharing import even_slices, for_each, threads_for
from opserve.dtypes import FLOAT64, FLOATS

_WORK_PER_MATRIX = 16_384
# A thin product waits for memory, and a broadcast matrix is read again for each partner.
_WORK_PER_READ = 32
# NumPy multiplies integer matrices in a plain loop.
_INTEGER_SLOWDOWN = 128
# With AVX-512, OpenBLAS does a product of up to this many multiplications without first repacking its operands.
UNPACKED = 1_000_000
_FEW_ROWS = 64
# Whole numbers of its tiles, for a right operand that lies by rows and by columns.
_BLOCK_WIDTHS = (64, 24)


def product_work(dtype: DType, batch: int, rows: int, depth: int, columns: int) -> int:
    slowdown = _INTEGER_SLOWDOWN if dtype not in FLOATS else 2 if dtype == FLOAT64 else 1
    arithmetic = 2 * rows * depth * columns * slowdown
    return batch * (arithmetic + _WORK_PER_READ * depth * (rows + columns) + _WORK_PER_MATRIX)


def _for_blas(matrices: Array) -> Array:
    """The matrices in a layout that BLAS reads. Transposed and padded ones are that already."""
    if matrices.flags.forc and matrices.flags.aligned:
        return matrices
    steps = [stride for stride, size in zip(matrices.strides[-2:], matrices.shape[-2:], strict=True) if size > 1]
    return matrices if matrices.flags.aligned and min(steps, default=0) == matrices.itemsize else matrices.copy()


def multiply(a: Array, b: Array) -> Array:
    """`a @ b` for operands of rank 2 or more."""
    if a.shape[-1] == 1:
        return np.asarray(a * b)
    if a.ndim > 2 and math.prod(b.shape[:-2]) == 1:
        stacked = multiply(a.reshape(math.prod(a.shape[:-1]), a.shape[-1]), b.reshape(b.shape[-2:]))
        return stacked.reshape((1,) * (b.ndim - a.ndim) + a.shape[:-1] + b.shape[-1:])
    if a.dtype.kind != "f":
        # NumPy's own loop runs along the rows of `a` and the columns of `b`.
        return np.asarray(np.ascontiguousarray(a) @ np.ascontiguousarray(b.mT).mT)
    a, b = _for_blas(a), _for_blas(b)
    if a.size * b.size <= UNPACKED:
        return np.asarray(a @ b)
    batch = a.shape[:-2] if a.shape[:-2] == b.shape[:-2] else np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    multiply_into(out := np.empty((*batch, a.shape[-2], b.shape[-1]), a.dtype), a, b)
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
    elif rows > columns:
        for_each(lambda at: _on_one_thread(out[at], a[at], b), even_slices(rows, threads, 16), threads)
    else:
        unit = _BLOCK_WIDTHS[b.strides[1] != b.itemsize]
        for_each(lambda at: _on_one_thread(out[:, at], a, b[:, at]), even_slices(columns, threads, unit), threads)


def _on_one_thread(out: Array, a: Array, b: Array) -> None:
    if out.ndim == 2 and 1 < len(a) <= _FEW_ROWS and len(a) * b.size > UNPACKED:
        done = _in_blocks(out, a, b)
        out, b = out[:, done:], b[:, done:]
    if out.size:
        np.matmul(a, b, out=out)


def _in_blocks(out: Array, a: Array, b: Array) -> int:
    """Repacking `b` would take longer than multiplying so few rows by it. Gives the number of columns that are done."""
    rows, depth = a.shape
    by_columns = b.strides[1] != b.itemsize
    width = _BLOCK_WIDTHS[by_columns]
    fewest = -(-rows * depth * width // UNPACKED)
    parts = next((parts for parts in range(fewest, 2 * fewest + 1) if depth % parts == 0), 0)
    if not parts or not (done := b.shape[1] - b.shape[1] % width):
        return 0
    left = a.reshape(rows, parts, 1, -1).transpose(1, 2, 0, 3)
    blocks = b[:, :done].reshape(parts, depth // parts, -1, width).swapaxes(1, 2)
    target = out[:, :done].reshape(rows, -1, width).swapaxes(0, 1)
    if by_columns:
        products = blocks.mT @ left.mT.copy()
        target[...] = (products.sum(0) if parts > 1 else products[0]).mT
    elif parts > 1:
        target[...] = (left @ blocks).sum(0)
    else:
        np.matmul(left[0], blocks[0], out=target)
    return int(done)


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
        a = a.transpose(*kept, -2, *summed, -1).reshape(*[a.shape[axis] for axis in kept], a.shape[-2], depth)
        b = b.transpose(*kept, *summed, -2, -1).reshape(*[b.shape[axis] for axis in kept], depth, b.shape[-1])
    return multiply(a, b).reshape(shape)

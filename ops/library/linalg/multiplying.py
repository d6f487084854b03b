"""Matrix products arranged so that BLAS does them in as few calls as it can, and what they cost."""

import math

import numpy as np

from ops import Array, DType, Shape
from opserve.dtypes import FLOAT64, FLOATS

_WORK_PER_MATRIX = 16_384
# A thin product waits for memory, and a broadcast matrix is read again for each partner.
_WORK_PER_READ = 32
# NumPy multiplies integer matrices in a plain loop.
_INTEGER_SLOWDOWN = 128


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
    return np.asarray(_for_blas(a) @ _for_blas(b))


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

"""Stand-ins, for use on blocks, for the NumPy calls that miss its vector loops."""

import functools

import numpy as np

from ops.blocks import THREADED_BLOCK
from opserve.dtypes import Array, DType

_BITS = {size: np.dtype(f"int{8 * size}") for size in (1, 2, 4, 8)}


def bits(block: Array) -> Array:
    """The same memory as signed integers."""
    return block.view(_BITS[block.itemsize])


@functools.lru_cache(maxsize=32)
def _constant(value: float, dtype: DType) -> Array:
    constant = np.full(THREADED_BLOCK, value, dtype)
    constant.flags.writeable = False
    return constant


def filled(value: float, like: Array) -> Array:
    """A read-only block of a fixed constant: `maximum` and `minimum` are several times slower against a scalar."""
    return _constant(value, like.dtype)[: like.size].reshape(like.shape)


def keep(mask: Array, values: Array, out: Array) -> None:
    """`values` where `mask` holds and 0 elsewhere, even if the value is NaN. `out` may be `values`."""
    np.multiply(bits(values), mask, out=bits(out))


def select(mask: Array, chosen: Array, otherwise: Array, out: Array) -> None:
    """`np.where` without its branches. `out` may be either input."""
    difference = np.bitwise_xor(bits(chosen), bits(otherwise))
    difference *= mask
    np.bitwise_xor(bits(otherwise), difference, out=bits(out))


def uniform(block: Array) -> bool:
    """Whether the block is one broadcast value, `block.flat[0]`."""
    return block.size == 1 or not any(block.strides)

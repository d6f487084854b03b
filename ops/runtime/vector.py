"""Stand-ins, for use on blocks, for the NumPy calls that miss its vector loops."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ops.core.spec import Shape
from ops.runtime.blocks import THREADED_BLOCK, Chain, Link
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


@functools.lru_cache(maxsize=64)
def _shaped_constant(value: float, dtype: DType, shape: Shape) -> Array:
    return _constant(value, dtype)[: math.prod(shape)].reshape(shape)


def filled(value: float, like: Array) -> Array:
    """A read-only block of a fixed constant: `maximum` and `minimum` are several times slower against a scalar."""
    return _shaped_constant(value, like.dtype, like.shape)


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


def unstretched(block: Array) -> Array:
    """The block with each broadcast axis cut back to one element."""
    return block[tuple([slice(None if stride else 1) for stride in block.strides])]


def patch(mask: Array, formula: Callable[..., Array], *blocks: Array, out: Array) -> None:
    """Replace `out` with a slower formula where `mask` holds, which should be seldom."""
    if np.count_nonzero(mask):
        out[mask] = formula(*[block[mask] for block in blocks])


def flip_sign(by: Array, out: Array) -> None:
    """Negate `out` where `by` has its sign bit set."""
    signs = np.bitwise_and(bits(by), -(1 << (8 * by.itemsize - 1)))
    np.bitwise_xor(bits(out), signs, out=bits(out))


def scaled(block: Array, factor: float, out: Array | None = None) -> Array:
    """`block` times an attribute, which may lie outside the range of float32."""
    if 1e-37 < abs(factor) < 1e38:
        return np.multiply(block, factor, out=out)
    return np.multiply(block, np.float64(factor), out=np.empty(block.shape, block.dtype) if out is None else out)


def polynomial(coefficients: Sequence[float], x: Array, out: Array | None = None) -> Array:
    """Horner's rule, from the highest power. A leading 1 saves a pass. `out` must not be `x`."""
    first, second, *rest = coefficients
    if first == 1:
        out = np.add(x, second, out=out)
    else:
        out = np.multiply(x, first, out=out)
        out += second
    for coefficient in rest:
        out *= x
        out += coefficient
    return out


def rational(coefficients: Sequence[Sequence[float]], x: Array, out: Array) -> None:
    """One polynomial over another. `out` must not be `x`."""
    numerator, denominator = coefficients
    polynomial(numerator, x, out)
    out /= polynomial(denominator, x)


def blockwise(kernel: Callable[..., None], first: Array, *others: Array) -> Array:
    """An elementwise kernel's result on whole arrays, with the dtype and shape of the first."""
    link = Link(kernel, tuple(range(1 + len(others))), 1 + len(others), lambda error: error)
    return Chain(first.shape, [link], [first.dtype], []).run([first, *others])[0]

"""ReduceProd. Where one loop will not do, it multiplies in pairs, which gives a gradient that needs no division."""

from collections.abc import Callable

import numpy as np

from ops import Array, Lazy, Node, Symbol, Values
from ops.core.gradient import reshaped
from ops.formula import fused, row_length, times
from ops.formula.composed import bits
from ops.library.reduction.signature import reduction, reduction_gradient
from ops.library.zero_wins import chain_product
from ops.runtime.layout import kept_shape
from ops.runtime.summation import Axes, term_count
from opserve.dtypes import FLOAT32, FLOAT64

Multiply = Callable[..., Array]

_SHORT = 128
_LARGE = 4096
_LONGEST_IN_RANGE = 4096
# A float with an exponent that cannot run out.
_UNBOUNDED = np.dtype([("fraction", np.float64), ("exponent", np.int64)])


def _unbounded(x: Array) -> Array:
    result = np.empty(x.shape, _UNBOUNDED)
    result["fraction"], result["exponent"] = np.frexp(x)
    return result


def _multiply_unbounded(a: Array, b: Array, out: Array) -> Array:
    out["fraction"], carry = np.frexp(a["fraction"] * b["fraction"])
    out["exponent"] = a["exponent"] + b["exponent"] + carry
    return out


def _in_range(compute: Callable[..., Array], *arrays: Array) -> Array:
    """`compute(multiply, *arrays)`, done again without bounds if a partial product leaves the dtype's range."""
    try:
        with np.errstate(over="raise", under="raise"):
            np.setbufsize(2 * _SHORT)  # NumPy would first copy any shorter run to its buffer.
            return compute(np.multiply, *arrays)
    except FloatingPointError:
        result = compute(_multiply_unbounded, *map(_unbounded, arrays))
        return np.asarray(np.ldexp(result["fraction"], result["exponent"].clip(-9999, 9999).astype(np.int32)))


def _paired(multiply: Multiply, factors: Array) -> Array:
    """The first half of the factors times the second half, followed by any odd one."""
    half, odd = divmod(len(factors), 2)
    pairs = np.empty_like(factors[: half + odd])
    multiply(factors[:half], factors[half : 2 * half], out=pairs[:half])
    pairs[half:] = factors[2 * half :]
    return pairs


def _product(multiply: Multiply, factors: Array) -> Array:
    while len(factors) > 1:
        if len(factors) % 2 == 0 and factors.strides[0] == factors.itemsize and len(factors) <= _SHORT:
            # Neighbours pair up in one run through memory, where halves would take a run for each product.
            factors = multiply(factors[::2], factors[1::2], out=np.empty_like(factors[::2]))
        else:
            factors = _paired(multiply, factors)
    return factors


def _times_the_others(multiply: Multiply, factors: Array, seed: Array) -> Array:
    """For each factor, `seed` times all the other factors."""
    if len(factors) == 1:
        return seed
    half = len(factors) // 2
    outside = _times_the_others(multiply, _paired(multiply, factors), seed)
    result = np.empty_like(factors)
    multiply(outside[:half], factors[half : 2 * half], out=result[:half])
    multiply(outside[:half], factors[:half], out=result[half : 2 * half])
    result[2 * half :] = outside[half:]
    return result


def _factors_first(x: Array, axes: Axes) -> Array:
    moved = x.transpose(*axes, *[axis for axis in range(x.ndim) if axis not in axes])
    return moved.reshape(term_count(x.shape, axes), *moved.shape[len(axes) :])


def _wide_product(x: Values, axes: Axes) -> Values:
    """The product of float32 factors in float64, or NaN if some of them together might leave its range."""
    # The bits of a float, read as a number, are within a tenth of its logarithm.
    doublings = np.sum(abs(bits(abs(x)) - 0x3F800000).astype(FLOAT32), axes, keepdims=True) * 2**-23
    return np.where(doublings + row_length(axes) / 10 < 850, np.prod(x, axes, FLOAT64, keepdims=True), np.nan)


@fused
def _quick_product(x: Values, *, axes: Axes) -> Values:
    return _wide_product(x, axes).astype(FLOAT32)


@fused
def _quick_gradient(x: Values, dy: Values, *, axes: Axes) -> tuple[Values, Values]:
    """The gradient by division, and the product, which must be finite and not 0 for that to hold."""
    product = _wide_product(x, axes)
    return times(product / x, dy).astype(FLOAT32), product


def _may_be_quick(x: Array, axes: Axes) -> bool:
    return x.dtype == FLOAT32 and x.size >= _LARGE and 1 < term_count(x.shape, axes) <= _LONGEST_IN_RANGE


@reduction("ReduceProd", reads="X", work=2048, scratch=12, domain=(0.5, 1.6))
def reduce_prod(x: Array, axes: Axes) -> Array:
    """The product along axes, which overflows or underflows only where the result does."""
    if not x.size:
        return np.ones(kept_shape(x.shape, axes), x.dtype)
    if _may_be_quick(x, axes) and not np.isnan(product := _quick_product(x, axes=axes)).any():
        return product
    return _in_range(_product, _factors_first(x, tuple(sorted(axes))))


def _change_of_the_others(x: Symbol, _: Lazy, direction: Lazy, axes: Axes) -> Lazy:
    """The others' product is that of the earlier factors times that of the later ones, so nothing is divided."""
    order = [*axes, *[axis for axis in range(x.ndim) if axis not in axes]]
    moved = tuple(x.shape[axis] for axis in order)
    factors, direction = (
        reshaped(Node("Transpose", term, perm=order), (term_count(x.shape, axes), *moved[len(axes) :]))
        for term in (x, direction)
    )

    def through_one_side(reverse: bool) -> Lazy:
        other_side = Node("CumProd", factors, 0, exclusive=True, reverse=not reverse)
        return Node("CumProdGradient", factors, 0, direction * other_side, exclusive=True, reverse=reverse)

    change = reshaped(through_one_side(False) + through_one_side(True), moved)
    return Node("Transpose", change, perm=[order.index(axis) for axis in range(x.ndim)])


@reduction_gradient("ReduceProd", reads="X", curvature=_change_of_the_others, work=4096, scratch=18)
def reduce_prod_gradient(x: Array, dy: Array, axes: Axes) -> Array:
    """dY times the product of the other elements along the reduced axes, which is right even if some are 0."""
    if _may_be_quick(x, axes):
        dx, product = _quick_gradient(x, dy, axes=axes)
        if product.all() and np.isfinite(product).all():
            return np.asarray(dx)
    axes = tuple(sorted(axes))
    factors, seed = _factors_first(x, axes), _factors_first(dy, axes)
    dx = _in_range(_times_the_others, factors, seed)
    if not (seed.all() and np.isfinite(seed).all()) and (undefined := np.isnan(dx)).any():
        dx = np.where(undefined, chain_product(_in_range(_times_the_others, factors, np.ones_like(seed)), seed), dx)
    return np.moveaxis(dx.reshape(*[x.shape[axis] for axis in axes], *dx.shape[1:]), range(len(axes)), axes)

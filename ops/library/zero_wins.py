"""The chain rule's products inside a kernel, where an exact 0 times an infinite or NaN factor is 0."""

from collections.abc import Callable

import numpy as np

from ops import Array
from ops.library.reduction.stretching import stretch

Multiply = Callable[[Array, Array], Array]


def chain_product(a: Array, b: Array) -> Array:
    return np.where((a == 0) | (b == 0), 0, a * b)


def times_upstream(slopes: Array, dy: Array) -> Array:
    """Multiply the slopes in place by a smaller tensor. Only that one is searched, unless it holds 0, ∞ or NaN."""
    flat = None if np.isfinite(dy).all() else slopes == 0
    stretch(np.multiply, slopes, dy, slopes)
    if flat is not None:
        slopes[flat] = 0
    if not dy.all() and _holds_nan(slopes):
        np.copyto(slopes, 0, where=dy == 0)
    return slopes


def with_chain_products(compute: Callable[[Multiply], Array]) -> Array:
    """`compute(multiply)`, done again with `chain_product` only if plain products give a NaN."""
    result = compute(np.multiply)
    return compute(chain_product) if _holds_nan(result) else result


def _holds_nan(x: Array) -> bool:
    return bool(np.isnan(x.max(initial=0)))

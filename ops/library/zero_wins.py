"""The chain rule's product for a kernel that works on whole arrays."""

from collections.abc import Callable

import numpy as np

from ops import Array
from ops.formula import fused, times

Multiply = Callable[[Array, Array], Array]

chain_product: Multiply = fused(times)


def with_chain_products(compute: Callable[[Multiply], Array]) -> Array:
    """`compute(multiply)`, done again with zero winning only if plain products give a NaN.

    For a kernel that learns of overflow from NumPy's own products.
    """
    result = compute(np.multiply)
    return compute(times) if np.isnan(result.max(initial=0)) else result

"""Zero wins in a sum of products that a library computes: a matrix product, a convolution, a contraction."""

import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from ops.runtime.acts import do
from ops.runtime.budget import checkpoint
from opserve.dtypes import FLOATS, Array

Kernel = Callable[..., Array]


def with_zero_winning(
    planned: Kernel, kernel: Kernel, factors: Collection[int], addends: Collection[int], in_place: bool = False
) -> Kernel:
    """The kernel, with each term that has a factor of 0 left out. That costs one look at a result without NaN.

    `planned` computes that result, and may hold its own copy of a factor. `kernel` serves any other operands.
    With `in_place`, that result is known to be a new array.
    """

    def run(*arrays: Array | None) -> Array:
        result = np.asarray(planned(*arrays))
        if not in_place:
            return mended(result, arrays)
        do(mend, result, arrays)
        return result

    def mend(result: Array, arrays: Sequence[Array | None]) -> None:
        if (better := mended(result, arrays)) is not result:
            result[...] = better

    def mended(result: Array, arrays: Sequence[Array | None]) -> Array:
        flat = result.ravel("K")
        if result.dtype not in FLOATS or not math.isnan(flat.dot(flat)):
            return result
        operands = {k: x for k, x in enumerate(arrays) if x is not None and k in factors}
        silenced = [x if x is None or k not in addends else np.zeros_like(x) for k, x in enumerate(arrays)]

        def product(others: Sequence[Array | None], replace: Callable[[int, Array], Array]) -> Array:
            checkpoint()
            return kernel(
                *[replace(k, operands[k]).astype(result.dtype) if k in operands else x for k, x in enumerate(others)]
            )

        def unbounded_terms(weigh: Callable[[Array], Array], kind: Callable[[Array], Array]) -> Array:
            """The summed weights of the terms whose first factor that is not finite is of this kind."""
            total = np.zeros_like(result)
            for first in [k for k, x in operands.items() if kind(x).any()]:
                total += product(
                    silenced,
                    lambda k, x, first=first: (
                        weigh(x) * (np.isfinite(x) if k < first else kind(x) if k == first else 1)
                    ),  # type: ignore[misc]
                )
            return total

        count = abs(unbounded_terms(lambda x: x != 0, lambda x: ~np.isfinite(x)))
        balance = unbounded_terms(lambda x: np.nan_to_num(np.sign(x)), np.isinf)
        finite = product(arrays, lambda _, x: np.where(np.isfinite(x), x, 0))
        unbounded = np.where(abs(balance) > count * (1 - 1e-6), balance * np.inf, np.nan)
        return np.where(np.isnan(result), np.where(count == 0, finite, finite + unbounded), result)

    return run

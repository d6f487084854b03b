"""How far a careful kernel's results may lie from ours."""

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from ops.core.sample import Draw
from opserve.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FLOATS, HALVES, Array, DType, cast

# Room for another implementation's order of summation, which matters more than its last digit.
RELATIVE = {FLOAT64: 1e-9, FLOAT32: 1e-4, FLOAT16: 1e-2, BFLOAT16: 5e-2}
# How many times the effect of rounding its inputs a kernel may lose. Half precision is computed in float32.
_ROUNDINGS = {FLOAT64: 256, FLOAT32: 16, FLOAT16: 1, BFLOAT16: 1}
_MOST_RAISED = 8
_JUMP = 0.02
_limits: Callable[[DType], Any] = ml_dtypes.finfo


@np.errstate(all="ignore")
def nudged(x: Array, draw: Draw) -> Array:
    """Each float moved by about one unit in the last place, one way or the other."""
    if x.dtype not in FLOATS:
        return x
    moved = x.astype(FLOAT64) * (1 + draw.rng.choice([-1, 1], x.shape) * float(_limits(x.dtype).eps))
    return cast(np.asarray(moved), x.dtype)


@np.errstate(all="ignore")
def tolerance(results: Sequence[Array], others: Sequence[Sequence[Array]], is_elementwise: bool) -> dict[str, float]:
    """`others` are the results for nudged inputs. They show where a result is a small difference of large terms.

    An elementwise op gets no more absolute room than that, so its tails must be right in their own digits.
    """
    floats = [k for k, y in enumerate(results) if y.dtype in FLOATS]
    if not floats:
        return {"rtol": 0.0, "atol": 0.0}
    dtype = max((results[k].dtype for k in floats), key=RELATIVE.__getitem__)
    usual, limits = RELATIVE[dtype], _limits(dtype)

    def flat(arrays: Sequence[Array]) -> Array:
        pairs = [(arrays[k], results[k]) for k in floats]
        return np.concatenate([(y if y.shape == own.shape else own).astype(FLOAT64).ravel() for y, own in pairs])

    exact = flat(results)
    moves = np.nan_to_num([abs(flat(other) - exact) for other in others], nan=0, posinf=0).max(0)
    sizes, needs = abs(exact[np.isfinite(exact)]), _ROUNDINGS[dtype] * moves[np.isfinite(exact)]
    relative = needs <= _MOST_RAISED * usual * sizes
    rtol = np.max(needs / sizes, initial=usual, where=relative & (sizes > 0) & (dtype not in HALVES))
    # A nudge may also cross a jump, which is no reason to let everything pass.
    needs = needs[(needs > rtol * sizes) & (moves[np.isfinite(exact)] < _JUMP * np.maximum(sizes, 1))]
    underflow = float(limits.smallest_normal) / (1 if dtype == FLOAT16 else float(limits.eps))
    atol = np.max(needs, initial=underflow if is_elementwise else usual)
    return {"rtol": float(f"{rtol:.2g}"), "atol": float(f"{atol:.2g}")}

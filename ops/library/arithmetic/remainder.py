"""Remainders of division."""

import numpy as np

from ops import GO, Array, I, Node, Sample, Spec, pointwise
from ops.library.arithmetic.basic import require_nonzero_divisor
from ops.library.arithmetic.broadcasting import broadcast_size
from opserve.dtypes import FLOAT32, FLOAT64, FLOATS, NUMBERS, widened

# Below this, a whole quotient of float32 values and its product with the divisor are exact in float64.
_EXACT_QUOTIENT = 2.0**28


def _work(*inputs: Spec) -> int:
    """The C library takes a round for each bit of a float's quotient, so the worst case is far slower than most."""
    return {FLOAT32: 8000, FLOAT64: 64_000}.get(widened(inputs[0].dtype), 1000) * broadcast_size(*inputs)


def _float32_remainder(a: Array, b: Array, fmod: bool, out: Array) -> bool:
    """The remainder by vector arithmetic in float64. Returns whether that was exact."""
    divisor = b.astype(FLOAT64)
    whole = a / divisor
    if not (whole.min() > -_EXACT_QUOTIENT and whole.max() < _EXACT_QUOTIENT):
        return False
    (np.trunc if fmod else np.floor)(whole, out=whole)
    whole *= divisor
    out[...] = np.subtract(a, whole, out=whole)
    if np.abs(out).min() > 0:
        return True
    np.copysign(out, a if fmod else b, out=out)
    return not np.isnan(out).any()


@pointwise(
    "Mod(A, B) -> C",
    types={"T": NUMBERS},
    onnx=True,
    broadcast=True,
    inplace=[(0, 0)],
    work=_work,
    gradient=[GO(0), Node("ModDivisorGradient", GO(0), I(0), I(1))],
    domain={"A": (-8.0, 8.0), "B": (0.5, 2.0)},
    example=Sample([7.0, -7.0, 7.5], [3.0, 3.0, -2.0]),
)
def mod(a: Array, b: Array, *, out: Array, fmod: bool = False) -> None:
    """The remainder of A / B, with broadcasting. Dividing integers by 0 is an error.

    fmod: Round the quotient towards 0, which gives the sign of A. Otherwise it rounds down, for the sign of B.
    """
    if out.dtype not in FLOATS:
        require_nonzero_divisor(b)
    if out.dtype != FLOAT32 or not _float32_remainder(a, b, fmod, out):
        (np.fmod if fmod else np.remainder)(a, b, out=out)


@pointwise(
    "ModDivisorGradient(dC, A, B) -> dB",
    broadcast=True,
    flops=3,
    work=_work,
    inplace=[(0, 0)],
    gradient_of="Mod",
)
def mod_divisor_gradient(dc: Array, a: Array, b: Array, *, out: Array, fmod: bool = False) -> None:
    """−dC times the whole quotient of A / B, before any sum over broadcast axes.

    fmod: Round the quotient towards 0 and not down.
    """
    quotient = a / b
    (np.trunc if fmod else np.floor)(quotient, out=out)
    # A quotient that looks whole may have been rounded up to that, so there the remainder decides.
    if (doubtful := out == quotient).any():
        a, b = a[doubtful], b[doubtful]
        out[doubtful] = np.copysign(np.abs(a) // np.abs(b), quotient[doubtful]) if fmod else a // b
    out *= dc
    np.negative(out, out=out)

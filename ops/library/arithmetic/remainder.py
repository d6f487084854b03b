"""Remainders of division."""

import numpy as np

from ops import GO, I, Node, Sample, Spec, Values, pointwise
from ops.formula.powers import whole_quotient
from ops.library.arithmetic.basic import require_nonzero_divisor
from ops.library.arithmetic.broadcasting import broadcast_size
from opserve.dtypes import FLOAT32, FLOAT64, FLOATS, NUMBERS, widened


def _work(*inputs: Spec) -> int:
    """The C library takes a round for each bit of a float's quotient, so the worst case is far slower than most."""
    return {FLOAT32: 8000, FLOAT64: 64_000}.get(widened(inputs[0].dtype), 1000) * broadcast_size(*inputs)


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
def mod(a: Values, b: Values, *, fmod: bool = False) -> Values:
    """The remainder of A / B, with broadcasting. Dividing integers by 0 is an error.

    fmod: Round the quotient towards 0, which gives the sign of A. Otherwise it rounds down, for the sign of B.
    """
    if a.dtype not in FLOATS:
        require_nonzero_divisor(b)
    return np.fmod(a, b) if fmod else a % b


@pointwise(
    "ModDivisorGradient(dC, A, B) -> dB",
    broadcast=True,
    flops=3,
    work=_work,
    inplace=[(0, 0)],
    gradient_of="Mod",
)
def mod_divisor_gradient(dc: Values, a: Values, b: Values, *, fmod: bool = False) -> Values:
    """−dC times the whole quotient of A / B, before any sum over broadcast axes.

    fmod: Round the quotient towards 0 and not down.
    """
    return -dc * whole_quotient(a, b, towards_zero=fmod)
